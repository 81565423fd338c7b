"""Turn a program from `torch.export` into a `Model`, with torch's own ONNX exporter.

The weights never pass through protobuf, so a model may be past its limit of 2 GiB.
"""

import ast
import logging
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from onnx_ir import Shape
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from flowrt import errors
from flowrt.formats.load import load_model
from flowrt.graph import Weight
from flowrt.graph.model import Model
from flowrt_kernels.dtypes import Array

_SCOPES = "pkg.torch.onnx.name_scopes"
_SYMBOL = re.compile(r"\bs\d+\b")


@contextmanager
def exporting() -> Iterator[None]:
    """Silence the exporter's advice to its developers, and cut its errors down to their cause."""
    log = logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), torch.inference_mode(False), torch.no_grad():
            yield
    except errors.FlowrtError:
        raise
    except Exception as error:
        raise errors.NotImplemented(f"torch cannot export it: {root_cause(error)}") from error
    finally:
        log.setLevel(level)


def root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    lines = str(error).strip().splitlines()
    return ": ".join([type(error).__name__, *lines[:1]])


def to_model(
    program: ExportedProgram, output_names: Sequence[str] | None = None, dynamic_shapes: Any = None
) -> Model:
    """A model with its own copy of the program's weights. `dynamic_shapes` only names sizes."""
    with exporting():
        # flowrt's own rewrites do the optimizer's work, and keep track of the nodes' names.
        exported = torch.onnx.export(
            program,
            output_names=output_names,
            dynamic_shapes=dynamic_shapes,
            optimize=False,
            verbose=False,
        )
        _refuse_strides(exported.exported_program)
    _refuse_writes(exported.exported_program)
    graph, weights = exported.model.graph, {}
    _name_sizes(graph)
    for name in [*graph.initializers]:
        graph.inputs.append(value := graph.initializers.pop(name))
        weights[name], value.const_value = value.const_value.numpy().copy(), None
    _name_nodes(graph)
    return with_weights(load_model(exported.model_proto), weights)


def with_weights(model: Model, weights: Mapping[str, Array]) -> Model:
    """The model with these inputs as constants."""
    graph = model.graph.copy()
    graph.inputs = [name for name in graph.inputs if name not in weights]
    graph.constants.update({name: Weight.of(array) for name, array in weights.items()})
    return replace(model, graph=graph, inputs={name: model.inputs[name] for name in graph.inputs})


def _refuse_writes(program: ExportedProgram) -> None:
    """The exporter would drop them without a word."""
    for spec in program.graph_signature.output_specs:
        if spec.kind == OutputKind.USER_INPUT_MUTATION:
            raise errors.NotImplemented(f"it writes to {spec.target!r} in place")
        if spec.kind != OutputKind.USER_OUTPUT:
            raise errors.NotImplemented(
                f"it changes {spec.target!r} as it runs; if it is in training mode, call eval()"
            )


def _refuse_strides(program: ExportedProgram) -> None:
    """The exporter takes every tensor to be in C order, at the start of its memory."""
    strided = torch.ops.aten.as_strided.default
    for node in program.graph.find_nodes(op="call_function", target=strided):
        base, offset = node.args[0].meta["val"], node.args[3:]
        if not base.is_contiguous() or (offset and base.storage_offset()):
            raise errors.NotImplemented("it calls as_strided on a transposed or sliced tensor")


def _name_nodes(graph: Any) -> None:
    """A Conv in the module `layer1.0.conv` becomes ``layer1.0.conv.Conv``."""
    counts = Counter[str]()
    for node in graph.all_nodes():
        modules = ast.literal_eval(node.metadata_props.get(_SCOPES, "[]"))[:-1]
        name = ".".join(filter(None, [*modules[-1:], node.op_type]))
        node.name = f"{name}_{counts[name]}" if counts[name] else name
        counts[name] += 1
        node.metadata_props.clear()


def _name_sizes(graph: Any) -> None:
    """torch calls a free size `s34` or the like. It becomes `batch`, or `ids_1` for that axis."""
    names: dict[str, str] = {}
    is_taken = any(str(size) == "batch" for value in graph.inputs for size in value.shape or ())
    for index, value in enumerate(graph.inputs):
        for axis, size in enumerate(map(str, value.shape or ())):
            if _SYMBOL.fullmatch(size):
                is_batch = not (index or axis or is_taken)
                names.setdefault(size, "batch" if is_batch else f"{value.name}_{axis}")
    for value in (*graph.inputs, *(v for node in graph.all_nodes() for v in node.outputs)):
        if value.shape is not None:
            value.shape = Shape(
                _SYMBOL.sub(lambda found: names.get(found[0], found[0]), str(size))
                if _SYMBOL.search(str(size))
                else size
                for size in value.shape
            )

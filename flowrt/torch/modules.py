"""A session for a `torch.nn.Module`."""

import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.fx.experimental import _config as shapes_config
from torch.utils._pytree import tree_leaves

from flowrt import errors
from flowrt.api.options import SessionOptions
from flowrt.api.session import InferenceSession
from flowrt.torch.export import exporting, to_model

# A guard that two inputs have one batch size. The model declares that, by naming both alike.
_SAME_BATCH = re.compile(r"L\S+\.size\(\)\[0\] == L\S+\.size\(\)\[0\]")


def session(
    module: torch.nn.Module,
    example_inputs: torch.Tensor | Sequence[Any] | Mapping[str, Any],
    options: SessionOptions | None = None,
    *,
    dynamic_shapes: Any = None,
) -> InferenceSession:
    """Export the module with its weights as they are now, and open a session on it.

    The example is one tensor, the positional arguments or the keyword arguments. Each tensor's
    first size is free if the module takes any, unless `torch.export`'s `dynamic_shapes` is given.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    args, kwargs = _arguments(example_inputs)
    if dynamic_shapes is None:
        program = _with_free_batch(module, args, kwargs) or _export(module, args, kwargs, None)
    else:
        program = _export(module, args, kwargs, dynamic_shapes)
    if isinstance(dynamic_shapes, ShapesCollection):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, kwargs)
    return InferenceSession(to_model(program, output_names(program), dynamic_shapes), options)


def output_names(program: ExportedProgram) -> list[str] | None:
    """The keys, if the module returns a dict of tensors. Otherwise the exporter names them."""
    layout, results = program.call_spec.out_spec, program.graph_signature.user_outputs
    if layout is None or not all(isinstance(name, str) for name in results):
        return None
    returned = layout.unflatten([*range(len(results))])
    named = isinstance(returned, Mapping) and [*returned.values()] == [*range(len(results))]
    taken = {node.name for node in program.graph.nodes}
    usable = named and all(type(key) is str and key not in taken for key in returned)
    return [*returned] if usable else None


def _arguments(example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(example, Mapping):
        return (), dict(example)
    if not isinstance(example, torch.Tensor | tuple | list):
        raise TypeError(
            f"example_inputs must be a tensor, a tuple or a dict, got {type(example).__name__}"
        )
    return ((example,) if isinstance(example, torch.Tensor) else tuple(example)), {}


def _export(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: Any
) -> ExportedProgram:
    # As in torch's ONNX exporter. Otherwise a size that is 1 in the example is fixed at 1.
    with exporting(), shapes_config.patch(backed_size_oblivious=True):
        return torch.export.export(module, args, kwargs, dynamic_shapes=shapes)


def _with_free_batch(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> ExportedProgram | None:
    """None if the module takes another path for some batch sizes, which a model could not check."""
    shapes = ShapesCollection()
    for leaf in tree_leaves((args, kwargs)):
        if isinstance(leaf, torch.Tensor) and leaf.ndim:
            shapes[leaf] = {0: Dim.AUTO}
    try:
        program = _export(module, args, kwargs, shapes)
    except errors.NotImplemented:
        return None
    return program if _takes_any_size(program) else None


def _takes_any_size(program: ExportedProgram) -> bool:
    ranges = program.range_constraints.values()
    unbounded = all(r.lower <= 1 and r.upper > sys.maxsize for r in ranges)
    return unbounded and all(map(_SAME_BATCH.fullmatch, program._guards_code))

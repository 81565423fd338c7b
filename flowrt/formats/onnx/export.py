"""Save a model that an `Assembly` made as an ONNX file."""

from pathlib import Path

import onnx
from onnx import helper, numpy_helper

from flowrt.formats.assembly import OPSET
from flowrt.formats.limits import MAX_PROTOBUF_BYTES
from flowrt.graph.model import Model
from flowrt.version import __version__
from flowrt_kernels import dtypes, sizes
from flowrt_kernels.specs import Spec

_IR_VERSION = 10


def save_onnx(source: Model, path: Path) -> None:
    """Weights that protobuf cannot hold go to `<path>.data`."""
    model, graph = to_proto(source), source.graph
    large = sum(weight.nbytes for weight in graph.constants.values()) > 0.9 * MAX_PROTOBUF_BYTES
    data = path.with_name(f"{path.name}.data")
    if large:
        data.unlink(missing_ok=True)  # onnx would append to it
    onnx.save_model(model, path, "protobuf", save_as_external_data=large, location=data.name)


def to_proto(source: Model) -> onnx.ModelProto:
    graph = source.graph
    nodes = [
        helper.make_node(node.op, node.inputs, node.outputs, node.name, **node.attributes)
        for node in graph.ordered()
    ]
    body = helper.make_graph(
        nodes,
        graph.name or "graph",
        [_declaration(*item) for item in source.inputs.items()],
        [_declaration(*item) for item in zip(graph.outputs, source.outputs.values(), strict=True)],
    )
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(body, opset_imports=opsets, ir_version=_IR_VERSION)
    model.producer_name, model.producer_version = "flowrt", __version__
    for name, weight in graph.constants.items():
        model.graph.initializer.append(numpy_helper.from_array(weight.read(), name))
    return model


def _declaration(name: str, spec: Spec) -> onnx.ValueInfoProto:
    shape = [
        dim if isinstance(dim, int) else None if sizes.is_unknown(dim) else str(dim)
        for dim in spec.shape or ()
    ]
    code = onnx.TensorProto.UNDEFINED if spec.dtype is None else dtypes.to_code(spec.dtype)
    return helper.make_tensor_value_info(name, code, shape)

"""flowrt as an `onnx.backend`. Pass this module wherever ONNX's tools ask for a back end."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, helper
from onnx.backend.base import BackendRep, namedtupledict

from flowrt.api.options import SessionOptions
from flowrt.api.session import InferenceSession
from flowrt.errors import InvalidArgument
from flowrt.formats import ModelSource
from flowrt.formats.onnx.versions import NEWEST_IR_VERSION, NEWEST_OPSETS
from flowrt_kernels import dtypes
from flowrt_kernels.specs import Value

__all__ = ["PreparedModel", "prepare", "run_model", "run_node", "supports_device"]

Inputs = Mapping[str, Value] | Sequence[Value] | dtypes.Array


class PreparedModel(BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session
        self._input_names = [value.name for value in session.get_inputs()]
        self._outputs = namedtupledict("Outputs", [value.name for value in session.get_outputs()])

    def run(self, inputs: Inputs, **kwargs: Any) -> tuple[Value, ...]:
        """Inputs come by name, in order, or as one array. Outputs go by position or by name."""
        return self._outputs(*self.session.run(None, _by_name(self._input_names, inputs)))


def supports_device(device: str) -> bool:
    return device in ("CPU", "CPU:0")


def prepare(
    model: ModelSource, device: str = "CPU", options: SessionOptions | None = None, **kwargs: Any
) -> PreparedModel:
    """Keywords that name fields of `SessionOptions` set them.

    Others are ignored, because ONNX's test runner passes its tolerances here.
    """
    if not supports_device(device):
        raise InvalidArgument(f"the device must be 'CPU', got {device!r}")
    chosen = copy.copy(options or SessionOptions())
    for name, value in kwargs.items():
        if hasattr(chosen, name):
            setattr(chosen, name, value)
    return PreparedModel(InferenceSession(model, chosen))


def run_model(
    model: ModelSource, inputs: Inputs, device: str = "CPU", **kwargs: Any
) -> tuple[Value, ...]:
    prepared = prepare(model, device, **kwargs)
    with prepared.session:
        return prepared.run(inputs)


def run_node(
    node: NodeProto,
    inputs: Inputs,
    device: str = "CPU",
    outputs_info: object = None,
    *,
    opset_version: int | None = None,
    **kwargs: Any,
) -> tuple[Value, ...]:
    """Run one node, by default at its domain's newest opset. Omitted inputs take no place.

    Output types are inferred, so `outputs_info` is not needed.
    """
    feeds = _by_name([name for name in node.input if name], inputs)
    return run_model(_model_of(node, feeds, opset_version), feeds, device, **kwargs)


def _by_name(names: Sequence[str], inputs: Inputs) -> dict[str, Value]:
    if isinstance(inputs, Mapping):
        return dict(inputs)
    values = [inputs] if isinstance(inputs, np.ndarray | np.generic) else inputs
    if len(values) != len(names):
        raise InvalidArgument(f"expected {len(names)} inputs, {list(names)}, got {len(values)}")
    return dict(zip(names, values, strict=True))


def _model_of(node: NodeProto, feeds: Mapping[str, Value], opset: int | None) -> ModelProto:
    inputs = [_declare(name, value) for name, value in feeds.items()]
    outputs = [ValueInfoProto(name=name) for name in node.output if name]
    model = helper.make_model(
        helper.make_graph([node], node.op_type, inputs, outputs),
        ir_version=NEWEST_IR_VERSION,
        opset_imports=[helper.make_opsetid("", NEWEST_OPSETS[""])],
    )
    if opset is not None:
        if node.domain in ("", "ai.onnx"):
            model.ClearField("opset_import")
        model.opset_import.add(domain=node.domain, version=opset)
    return model


def _declare(name: str, value: Value) -> ValueInfoProto:
    """A list is a sequence of tensors, and anything else is a tensor."""
    if isinstance(value, list):
        code = _element_code(value[0]) if value else dtypes.to_code(dtypes.FLOAT32)
        return helper.make_tensor_sequence_value_info(name, code, None)
    return helper.make_tensor_value_info(name, _element_code(value), np.shape(value))


def _element_code(value: Value) -> int:
    dtype = np.asarray(value).dtype
    return dtypes.to_code(dtypes.STRING if dtype.kind in "US" else dtype.newbyteorder("="))

"""Attributes as plain Python, and Constant nodes as weights. A bad one raises ValueError."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import AttributeProto

from flowrt.formats.onnx.declarations import read_type
from flowrt.formats.onnx.tensors import Locate, decode, read_sparse_tensor, read_tensor
from flowrt.graph import Weight
from flowrt_kernels.dtypes import FLOAT32, INT64, STRING

_CONSTANT_KINDS = {
    "value": AttributeProto.TENSOR,
    "sparse_value": AttributeProto.SPARSE_TENSOR,
    "value_float": AttributeProto.FLOAT,
    "value_floats": AttributeProto.FLOATS,
    "value_int": AttributeProto.INT,
    "value_ints": AttributeProto.INTS,
    "value_string": AttributeProto.STRING,
    "value_strings": AttributeProto.STRINGS,
}
_CONSTANT_DTYPES = {"value_float": FLOAT32, "value_int": INT64, "value_string": STRING}


class AttributeReader:
    """Caches tensors and lists, so that inlining a function many times reads them once."""

    def __init__(self, locate: Locate) -> None:
        self._locate = locate
        # Keyed by identity. Holding the message keeps its identity from being reused.
        self._values: dict[int, tuple[AttributeProto, Any]] = {}

    def plain(self, attribute: AttributeProto) -> Any:
        value = self._value(attribute)
        return value.read() if isinstance(value, Weight) else value

    def constant(self, attributes: Mapping[str, AttributeProto]) -> Weight:
        """The value of a Constant node."""
        if len(attributes) != 1 or not attributes.keys() <= _CONSTANT_KINDS.keys():
            raise ValueError(
                f"it needs exactly one of {', '.join(_CONSTANT_KINDS)}, got {list(attributes)}"
            )
        ((name, attribute),) = attributes.items()
        require_kind(name, attribute, _CONSTANT_KINDS[name])
        value = self._value(attribute)
        if isinstance(value, Weight):
            return value
        return Weight.of(np.array(value, _CONSTANT_DTYPES[name.removesuffix("s")]))

    def _value(self, attribute: AttributeProto) -> Any:
        if id(attribute) not in self._values:
            self._values[id(attribute)] = attribute, _read(attribute, self._locate)
        return self._values[id(attribute)][1]


def _read(attribute: AttributeProto, locate: Locate) -> Any:
    match attribute.type:
        case AttributeProto.INT:
            return attribute.i
        case AttributeProto.INTS:
            return tuple(attribute.ints)
        case AttributeProto.FLOAT:
            return attribute.f
        case AttributeProto.FLOATS:
            return tuple(attribute.floats)
        case AttributeProto.STRING:
            return decode(attribute.s)
        case AttributeProto.STRINGS:
            return tuple(map(decode, attribute.strings))
        case AttributeProto.TENSOR:
            return read_tensor(attribute.t, locate)
        case AttributeProto.TENSORS:
            return tuple(read_tensor(tensor, locate).read() for tensor in attribute.tensors)
        case AttributeProto.SPARSE_TENSOR:
            return read_sparse_tensor(attribute.sparse_tensor, locate)
        case AttributeProto.SPARSE_TENSORS:
            return tuple(read_sparse_tensor(t, locate).read() for t in attribute.sparse_tensors)
        case AttributeProto.TYPE_PROTO:
            return read_type(attribute.tp)
        case AttributeProto.TYPE_PROTOS:
            return tuple(map(read_type, attribute.type_protos))
    kind = _kind_name(attribute.type)
    raise ValueError(f"the attribute {attribute.name!r} has the unsupported type {kind}")


def require_kind(name: str, attribute: AttributeProto, kind: int) -> None:
    if attribute.type != kind:
        raise ValueError(
            f"the attribute {name!r} must be {_kind_name(kind)}, got {_kind_name(attribute.type)}"
        )


def _kind_name(kind: int) -> str:
    return str(AttributeProto.AttributeType.Name(kind)).lower()

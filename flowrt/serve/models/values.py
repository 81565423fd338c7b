"""Values that the protocol has no tensor for. Each of their items travels as a text of JSON."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pydantic_core import to_json

from flowrt.errors import InvalidArgument
from flowrt.serve.bodies import read_json
from flowrt.serve.tensors import DATATYPES, TensorInfo
from flowrt_kernels.dtypes import FLOAT32, STRING, Array, DType, storable
from flowrt_kernels.specs import Spec


def dump_json(value: Any) -> bytes:
    """Arrays become lists. A value that may hold bytes goes through `with_base64` first."""
    return to_json(value, bytes_mode="base64", fallback=lambda array: np.asarray(array).tolist())


def with_base64(value: Any) -> Any:
    """pydantic's own base64 is the URL kind, whose - and _ most decoders drop without an error."""
    if isinstance(value, bytes | bytearray):
        return base64.b64encode(value).decode()
    if isinstance(value, np.ndarray) and value.dtype.kind in "OS":
        return with_base64(value.tolist())
    if isinstance(value, Mapping):
        return {key: with_base64(item) for key, item in value.items()}
    if isinstance(value, list | tuple) and not set(map(type, value)) <= {str, int, float}:
        return [*map(with_base64, value)]
    return value


def tensor_info(spec: Spec, shape: Sequence[object], *, optional: bool = False) -> TensorInfo:
    if spec.kind == "optional":
        inner = spec.element or Spec()
        return tensor_info(inner, inner.shape or (), optional=True)
    if spec.kind != "tensor":
        return TensorInfo(STRING, [-1 if spec.kind == "sequence" else 1], optional)
    sizes = [size if isinstance(size, int) else -1 for size in shape]
    unranked = spec.shape is None and not sizes
    return TensorInfo(_sent_type(spec.dtype), [-1] if unranked else sizes, optional)


def _sent_type(dtype: DType | None) -> DType | None:
    if dtype is not None and dtype.kind == "c":
        raise InvalidArgument(f"the Open Inference Protocol has no datatype for {dtype}")
    return dtype if dtype is None or dtype in DATATYPES else FLOAT32


def to_feed(name: str, spec: Spec, tensor: Array) -> Any:
    if spec.kind == "optional":
        return to_feed(name, spec.element or Spec(), tensor)
    if spec.kind != "tensor":
        return [read_json(item, f"an element of input {name!r}") for item in tensor.reshape(-1)]
    if spec.dtype is None or spec.dtype in DATATYPES:
        return tensor
    with np.errstate(all="ignore"):
        narrow = tensor.astype(spec.dtype)
    if not np.array_equal(storable(narrow), tensor, equal_nan=True):
        raise InvalidArgument(f"input {name!r} has a value that {spec.dtype} cannot hold exactly")
    return narrow


def to_tensor(value: Any) -> Array:
    """A session's output or a pipeline's column."""
    if isinstance(value, np.ndarray) and value.dtype.kind not in "OUS":
        return value if value.dtype in DATATYPES else storable(value)
    if isinstance(value, np.ndarray):
        items, shape = value.reshape(-1).tolist(), value.shape
    else:
        items = [value] if isinstance(value, Mapping) else list(value)
        shape = (len(items),)
        if items and all(isinstance(item, int | float | np.number) for item in items):
            return np.array(items)
    texts = [
        item if isinstance(item, str | bytes) else dump_json(with_base64(item)).decode()
        for item in items
    ]
    return np.array(texts, STRING).reshape(shape)

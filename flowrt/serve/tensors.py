"""The Open Inference Protocol's tensors, as JSON values or as raw bytes."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowrt.errors import InvalidArgument
from flowrt.serve.failures import quoted
from flowrt_kernels.dtypes import BFLOAT16, BOOL, STRING, Array, DType

DTYPES: dict[str, DType] = {
    "BOOL": BOOL,
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": BFLOAT16,
    "BYTES": STRING,
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}

_LENGTH = struct.Struct("<I")
# Each element of a BYTES tensor is a Python object, which takes far more time than a number.
_BYTES_PER_STRING = 256
_JSON_TYPES: dict[str, tuple[set[type], str]] = {
    "b": ({bool}, "true or false"),
    "i": ({int}, "whole numbers"),
    "u": ({int}, "whole numbers"),
    "O": ({str}, "strings"),
}


@dataclass(frozen=True)
class TensorInfo:
    """An input or an output, as a client sees it."""

    dtype: DType | None
    """None if only a run can tell."""
    shape: Sequence[int]
    """A free size is -1."""
    optional: bool = False
    any_type: bool = False
    """A pipeline does not declare its columns' types, so `dtype` is only the usual one."""

    @property
    def datatype(self) -> str:
        return "INVALID" if self.dtype is None else DATATYPES[self.dtype]


def weight(dtype: DType, shape: Sequence[int]) -> int:
    """The bytes that a tensor counts for. A size of 0 excuses no other size."""
    each = _BYTES_PER_STRING if dtype == STRING else dtype.itemsize
    return each * math.prod(max(size, 1) for size in shape)


def from_values(data: list[Any], dtype: DType, shape: tuple[int, ...]) -> Array:
    """A tensor from JSON's flat or nested list. No value is truncated or read from a string."""
    try:
        # Left to choose a type, NumPy would widen every element to the longest string.
        values = np.array(data, object)
    except ValueError:
        raise InvalidArgument("its data has rows of unequal length") from None
    allowed, wanted = _JSON_TYPES.get(dtype.kind, ({int, float}, "numbers"))
    flat = values.reshape(-1)
    if wrong := set(map(type, flat)) - allowed:
        if list in wrong:
            raise InvalidArgument("its data has rows of unequal length, or is nested too deeply")
        stray = next(value for value in flat if type(value) in wrong)
        raise InvalidArgument(f"{DATATYPES[dtype]} data must be {wanted}, got {quoted(stray)}")
    if flat.size != (count := math.prod(shape)):
        raise InvalidArgument(f"shape {list(shape)} needs {count:,} values, got {flat.size:,}")
    if count and values.ndim > 1 and values.shape != shape:
        raise InvalidArgument(f"its shape is {list(shape)}, but its data is {list(values.shape)}")
    try:
        with np.errstate(over="raise"):
            numbers = flat.astype(np.float64) if float in allowed else flat
            return numbers.astype(dtype).reshape(shape)
    except (OverflowError, FloatingPointError):
        raise InvalidArgument(f"a value is out of range for {DATATYPES[dtype]}") from None


def from_bytes(data: memoryview, dtype: DType, shape: tuple[int, ...]) -> Array:
    """The elements of a BYTES tensor stay bytes, since they may be images."""
    count = math.prod(shape)
    if dtype == STRING:
        return np.array(_split_strings(data, count), object).reshape(shape)
    if len(data) != count * dtype.itemsize:
        raise InvalidArgument(
            f"{DATATYPES[dtype]}{list(shape)} takes {count * dtype.itemsize:,} bytes, "
            f"but its binary_data_size is {len(data):,}"
        )
    # Kernels rely on a boolean's byte being 0 or 1.
    flat = np.frombuffer(data, np.uint8) != 0 if dtype == BOOL else np.frombuffer(data, dtype)
    tensor: Array = flat.reshape(shape)
    return tensor


def _split_strings(data: memoryview, count: int) -> list[bytes]:
    strings: list[bytes] = []
    end = 0
    while len(strings) < count and end + _LENGTH.size <= len(data):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        strings.append(bytes(data[start:end]))
    if len(strings) != count or end != len(data):
        raise InvalidArgument(
            f"its {len(data):,} bytes are not {count:,} elements, each with its length first"
        )
    return strings


def to_values(tensor: Array) -> list[Any]:
    values: list[Any] = tensor.reshape(-1).tolist()
    return values


def to_bytes(tensor: Array) -> bytes:
    if tensor.dtype != STRING:
        return tensor.tobytes()
    strings = (item.encode() if isinstance(item, str) else item for item in tensor.reshape(-1))
    return b"".join(_LENGTH.pack(len(string)) + string for string in strings)

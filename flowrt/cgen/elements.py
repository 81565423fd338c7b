"""How C stores each element type, computes with it and writes its literals."""

import math
from typing import NamedTuple

import numpy as np

from flowrt_kernels.dtypes import FLOAT32, DType, display_name
from flowrt_kernels.ops.common.precision import NARROW_FLOATS, is_float

FLOAT64: DType = np.dtype(np.float64)
INT32: DType = np.dtype(np.int32)
UINT64: DType = np.dtype(np.uint64)


class Unsupported(Exception):
    """Why a node cannot be written in C. The exporter gathers these into one error."""


class Element(NamedTuple):
    storage: str
    working: str
    load: str
    """Turns a stored element into the working type."""
    store: str


def _native(name: str) -> Element:
    return Element(name, name, "{}", f"({name})({{}})")


def _encoded(name: str, storage: str, working: str) -> Element:
    """A type that C lacks. templates/helpers.h converts it."""
    return Element(storage, working, f"from_{name}({{}})", f"to_{name}({{}})")


_SMALL_FLOATS = (
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float4_e2m1fn",
)
_ELEMENTS = {
    "bool": Element("bool", "bool", "{}", "{}"),
    "float32": _native("float"),
    "float64": _native("double"),
    **{f"{u}int{n}": _native(f"{u}int{n}_t") for u in ("", "u") for n in (8, 16, 32, 64)},
    **{name: _encoded(name, "uint16_t", "float") for name in ("float16", "bfloat16")},
    **{name: _encoded(name, "uint8_t", "float") for name in _SMALL_FLOATS},
    **{name: _encoded(name, "uint8_t", "int8_t") for name in ("int4", "uint4", "int2", "uint2")},
}


def element(dtype: DType) -> Element:
    if dtype.name not in _ELEMENTS:
        raise Unsupported(f"C export has no type for {display_name(dtype)}")
    return _ELEMENTS[dtype.name]


def wide(dtype: DType) -> DType:
    """The type of a node's intermediate values, so that narrow floats are rounded only once."""
    return FLOAT32 if dtype in NARROW_FLOATS else dtype


def literal(value: np.generic) -> str:
    """The value in its working type."""
    if is_float(value.dtype):
        return _float_literal(value.astype(wide(value.dtype)))
    if value.dtype.kind == "b":
        return "true" if value else "false"
    return integer_literal(int(value.item()))


def integer_literal(number: int) -> str:
    if number == -(2**63):
        return "INT64_MIN"
    return f"{number}u" if number >= 2**63 else str(number)


def _float_literal(value: np.generic) -> str:
    number = value.item()
    if math.isnan(number):
        return "NAN"
    if math.isinf(number):
        return "INFINITY" if number > 0 else "-INFINITY"
    if value.dtype == FLOAT64:
        return repr(number)
    # The shortest digits that give this float32, whatever NumPy's print options are.
    return f"{float(np.format_float_scientific(np.float32(number)))!r}f"


def lowest(dtype: DType) -> np.generic:
    return _limit(dtype, -1)


def highest(dtype: DType) -> np.generic:
    return _limit(dtype, 1)


def _limit(dtype: DType, sign: int) -> np.generic:
    if is_float(dtype):
        return np.float32(sign * math.inf)
    if dtype.kind == "b":
        return np.bool_(sign > 0)
    limit: np.generic = dtype.type(np.iinfo(dtype).max if sign > 0 else np.iinfo(dtype).min)
    return limit

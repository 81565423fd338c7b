"""ONNX's element types as NumPy dtypes. Strings are object arrays of `str`."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from flowrt_kernels.locks import after_fork, renew_cached_properties

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]

_TYPES: list[tuple[int, str, Any]] = [
    (1, "float", np.float32),
    (2, "uint8", np.uint8),
    (3, "int8", np.int8),
    (4, "uint16", np.uint16),
    (5, "int16", np.int16),
    (6, "int32", np.int32),
    (7, "int64", np.int64),
    (8, "string", object),
    (9, "bool", np.bool_),
    (10, "float16", np.float16),
    (11, "double", np.float64),
    (12, "uint32", np.uint32),
    (13, "uint64", np.uint64),
    (14, "complex64", np.complex64),
    (15, "complex128", np.complex128),
    (16, "bfloat16", ml_dtypes.bfloat16),
    (17, "float8e4m3fn", ml_dtypes.float8_e4m3fn),
    (18, "float8e4m3fnuz", ml_dtypes.float8_e4m3fnuz),
    (19, "float8e5m2", ml_dtypes.float8_e5m2),
    (20, "float8e5m2fnuz", ml_dtypes.float8_e5m2fnuz),
    (21, "uint4", ml_dtypes.uint4),
    (22, "int4", ml_dtypes.int4),
    (23, "float4e2m1", ml_dtypes.float4_e2m1fn),
    (24, "float8e8m0", ml_dtypes.float8_e8m0fnu),
    (25, "uint2", ml_dtypes.uint2),
    (26, "int2", ml_dtypes.int2),
    (27, "float6e2m3", ml_dtypes.float6_e2m3fn),
    (28, "float6e3m2", ml_dtypes.float6_e3m2fn),
]
_BY_CODE: dict[int, DType] = {code: np.dtype(scalar) for code, _, scalar in _TYPES}
_CODES = {dtype: code for code, dtype in _BY_CODE.items()}
_ONNX_NAMES: dict[DType, str] = {np.dtype(scalar): name for _, name, scalar in _TYPES}

FLOAT32: DType = np.dtype(np.float32)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
INT64: DType = np.dtype(np.int64)
BOOL: DType = np.dtype(np.bool_)
STRING: DType = np.dtype(object)
BYTE_TYPES: tuple[DType, ...] = np.dtype(np.uint8), np.dtype(np.int8)


def from_code(code: int) -> DType:
    """The dtype for a `TensorProto.DataType` number."""
    if code not in _BY_CODE:
        raise ValueError(f"{code} is not an ONNX element type")
    return _BY_CODE[code]


def to_code(dtype: DType) -> int:
    return _CODES[dtype]


def onnx_name(dtype: DType) -> str:
    """The type's name in ONNX's type strings, such as `float` in `tensor(float)`."""
    return _ONNX_NAMES[dtype]


def from_onnx_name(name: str) -> DType:
    for dtype, known in _ONNX_NAMES.items():
        if known == name:
            return dtype
    raise ValueError(f"{name!r} is not an ONNX element type")


def storable(values: Array) -> Array:
    """File formats have no bfloat16, float8 or 4-bit types, and float32 holds them all exactly."""
    return values.astype(FLOAT32) if values.dtype.type.__module__ == "ml_dtypes" else values


def display_name(dtype: DType) -> str:
    return "string" if dtype == STRING else dtype.name


after_fork(lambda: renew_cached_properties(np.finfo))

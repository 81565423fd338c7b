"""Linear quantization: real = (code - zero point) * scale, per tensor, per axis or per block."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

import ml_dtypes
import numpy as np

from flowrt_kernels.dtypes import FLOAT32, Array, DType, display_name, from_code
from flowrt_kernels.ops.common.precision import is_float, narrow, widen
from flowrt_kernels.ops.common.row_rules import axes_except, first_input, given, outside_axis
from flowrt_kernels.ops.common.shape_rules import normalize_axis
from flowrt_kernels.registry import BatchAxis, Call, op
from flowrt_kernels.specs import Spec

UINT8: DType = np.dtype(np.uint8)
_CODE_TYPES = frozenset(map(from_code, (2, 3, 4, 5, 17, 18, 19, 20, 21, 22, 23, 25, 26, 27, 28)))
_EXPONENT_ONLY = from_code(24)


@cache
def _code_range(dtype: DType) -> tuple[float, float]:
    if dtype not in _CODE_TYPES:
        raise ValueError(f"{display_name(dtype)} is not a type that values are quantized to")
    limits = ml_dtypes.finfo(dtype) if is_float(dtype) else ml_dtypes.iinfo(dtype)
    return float(limits.min), float(limits.max)


def encode(steps: Array, zero: Array | None, dtype: DType, *, saturate: bool = True) -> Array:
    """The codes of values that are already divided by their scale. NaN is the lowest integer."""
    low, high = _code_range(dtype)
    if is_float(dtype):
        shifted = steps if zero is None else steps + zero.astype(steps.dtype)
        return narrow(np.clip(shifted, low, high) if saturate else shifted, dtype)
    # Ties go to even before the zero point is added, since it may be odd.
    codes: Array = np.asarray(np.rint(steps))
    if zero is not None:
        codes += zero.astype(codes.dtype)
    np.fmin(np.fmax(codes, low, out=codes), high, out=codes)
    return codes.astype(dtype)


def centered(codes: Array, zero: Array | None, dtype: DType = FLOAT32) -> Array:
    """A new array of `codes - zero`, as floats."""
    values = codes.astype(dtype)
    if zero is not None:
        values -= zero.astype(dtype)
    return values


def single(parameter: Array, name: str) -> Array:
    """A scale or zero point that must hold for the whole tensor, as a scalar."""
    if parameter.size != 1:
        raise ValueError(f"{name} must be one number, got shape {list(parameter.shape)}")
    return parameter.reshape(())


def spread(parameter: Array, shape: tuple[int, ...], axis: int, block_size: int = 0) -> Array:
    """A scale or zero point, arranged to broadcast against a tensor of `shape`."""
    if block_size < 0:
        raise ValueError(f"block_size must not be negative, got {block_size}")
    if parameter.size == 1 and parameter.ndim <= 1 and not (block_size and parameter.ndim):
        return parameter.reshape(())
    axis = normalize_axis(axis, len(shape))
    before, length, after = shape[:axis], shape[axis], shape[axis + 1 :]
    wanted = (*before, -(-length // block_size), *after) if block_size else (length,)
    if parameter.shape != wanted:
        each = f"block of {block_size}" if block_size else "index"
        raise ValueError(
            f"a scale or zero point for each {each} of axis {axis} must have shape "
            f"{list(wanted)}, got {list(parameter.shape)}"
        )
    if block_size:
        return parameter.take(np.arange(length) // block_size, axis)
    return parameter.reshape(length, *(1,) * len(after))


def _code_type(zero: DType | None, output_dtype: int) -> DType:
    if not output_dtype:
        return UINT8 if zero is None else zero
    chosen = from_code(output_dtype)
    if zero is not None and zero != chosen:
        raise ValueError(f"output_dtype is {chosen}, but the zero point is {zero}")
    return chosen


def infer_quantize(call: Call) -> Spec:
    zero, output_dtype = call.optional(2), call.attributes.get("output_dtype", 0)
    if zero is not None and zero.dtype is None and not output_dtype:
        return Spec(None, call[0].shape)
    return Spec(_code_type(None if zero is None else zero.dtype, output_dtype), call[0].shape)


def quantization_rows(call: Call) -> Iterator[BatchAxis]:
    if call.attributes.get("block_size"):
        return axes_except(call, [call.attributes["axis"]], inputs=given(call, range(3)))
    return first_input(call) if call[1].size == 1 else outside_axis(call)


@op("QuantizeLinear", since=23, infer=infer_quantize, rows=quantization_rows, kind="elementwise")
def quantize_linear(
    x: Array,
    scale: Array,
    zero: Array | None = None,
    /,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    dtype = _code_type(None if zero is None else zero.dtype, output_dtype)
    division = from_code(precision) if precision else scale.dtype
    if division == _EXPONENT_ONLY:
        division = FLOAT32
    elif not is_float(division):
        division = np.dtype(np.float64)
    divisor = spread(scale.astype(division, copy=False), x.shape, axis, block_size)
    steps = widen(np.asarray(x.astype(division, copy=False) / divisor))
    zero = None if zero is None else spread(zero, x.shape, axis, block_size)
    return encode(steps, zero, dtype, saturate=bool(saturate))


@op("QuantizeLinear", since=10, infer=infer_quantize, rows=quantization_rows, kind="elementwise")
def quantize_in_float32(
    x: Array,
    scale: Array,
    zero: Array | None = None,
    /,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Array:
    """Before opset 23 the scale's type does not limit the precision of the division."""
    return quantize_linear(
        x,
        widen(scale),
        zero,
        axis=axis,
        block_size=block_size,
        output_dtype=output_dtype,
        saturate=saturate,
    )


def infer_dequantize(call: Call) -> Spec:
    output_dtype = call.attributes.get("output_dtype", 0)
    return Spec(from_code(output_dtype) if output_dtype else call[1].dtype, call[0].shape)


@op(
    "DequantizeLinear", since=10, infer=infer_dequantize, rows=quantization_rows, kind="elementwise"
)
def dequantize_linear(
    x: Array,
    scale: Array,
    zero: Array | None = None,
    /,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Array:
    if zero is not None and zero.dtype != x.dtype:
        raise ValueError(f"the zero point must be {x.dtype} like the input, got {zero.dtype}")
    values = centered(x, None if zero is None else spread(zero, x.shape, axis, block_size))
    values *= spread(widen(scale), x.shape, axis, block_size)
    return narrow(values, from_code(output_dtype) if output_dtype else scale.dtype)


def _infer_dynamic(call: Call) -> list[Spec]:
    return [Spec(UINT8, call[0].shape), Spec(FLOAT32, ()), Spec(UINT8, ())]


@op("DynamicQuantizeLinear", since=11, infer=_infer_dynamic)
def dynamic_quantize_linear(x: Array, /) -> tuple[Array, Array, Array]:
    low, high = x.min(initial=0), x.max(initial=0)
    scale = np.asarray(1 if low == high else (high - low) / np.float32(255), FLOAT32)
    zero = encode(-low / scale, None, UINT8)
    return encode(x / scale, zero, UINT8), scale, zero

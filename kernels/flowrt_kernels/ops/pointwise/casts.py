"""Conversions between element types, by value and by bit pattern."""

from __future__ import annotations

import math
from collections.abc import Callable

import ml_dtypes
import numpy as np

from flowrt_kernels.dtypes import BOOL, FLOAT32, STRING, Array, DType, display_name, from_code
from flowrt_kernels.ops.common.elementwise import SIZE_TYPES, with_content
from flowrt_kernels.ops.common.precision import NARROW_FLOATS, is_float, widen
from flowrt_kernels.ops.common.row_rules import first_input
from flowrt_kernels.registry import Call, op
from flowrt_kernels.specs import Spec

_SATURATING = frozenset(map(from_code, (17, 18, 19, 20)))
_UNSIGNED_ZERO = frozenset(map(from_code, (18, 20)))
_SUB_BYTE_INTEGERS = frozenset(map(from_code, (21, 22, 25, 26)))
_POWER_OF_TWO = np.dtype(ml_dtypes.float8_e8m0fnu)
_POWER_BIAS = 127
_POWER_NAN = 255


def convert(x: Array, dtype: DType, saturate: bool = True, round_mode: str = "up") -> Array:
    """`x` as `dtype`, by Cast's rules."""
    if x.dtype == dtype:
        return x
    if x.dtype == STRING:
        x = _parse(x, dtype)
    elif x.dtype in _SUB_BYTE_INTEGERS:
        x = x.astype(np.int8)
    else:
        x = widen(x)
    if dtype == STRING:
        return np.array([_format_number(n) for n in x.ravel().tolist()], STRING).reshape(x.shape)
    if dtype == _POWER_OF_TWO:
        return _to_power_of_two(x, saturate, round_mode)
    if dtype in _SUB_BYTE_INTEGERS and x.dtype.kind == "f":
        # Unlike the wider integers, these round. Out of range, they keep the low bits.
        x = np.where(np.abs(x) < 2.0**63, np.rint(x), 0).astype(np.int64)
    elif dtype in NARROW_FLOATS and dtype != np.float16:
        x = _round_to_odd(x)
        if saturate and dtype in _SATURATING:
            largest = float(ml_dtypes.finfo(dtype).max)
            x = np.asarray(x.clip(-largest, largest))
    return x.astype(dtype, copy=False)


def _round_to_odd(x: Array) -> Array:
    """`x` in float32, with the last bit set if inexact, so that rounding again is harmless."""
    nearest = x.astype(FLOAT32, copy=False)
    if np.can_cast(x.dtype, FLOAT32):
        return nearest
    toward_zero = nearest.view(np.uint32) - (np.abs(nearest) > np.abs(x.astype(np.float64)))
    return np.asarray(toward_zero | (nearest != x)).view(FLOAT32)


def _to_power_of_two(x: Array, saturate: bool, round_mode: str) -> Array:
    size = np.abs(x.astype(np.float64))
    inside = size.clip(2.0**-_POWER_BIAS, 2.0**_POWER_BIAS)
    fraction, exponent = np.frexp(inside)  # the fraction is in [0.5, 1)
    rounds_up = {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": False}
    if round_mode not in rounds_up:
        raise ValueError(f"round_mode must be up, down or nearest, got {round_mode!r}")
    lost = np.isnan(size) if saturate else size != inside
    code = np.where(lost, _POWER_NAN, exponent - 1 + rounds_up[round_mode] + _POWER_BIAS)
    return np.asarray(code.astype(np.uint8).view(_POWER_OF_TWO))


def _format_number(number: float) -> str:
    if isinstance(number, int):
        return str(int(number))
    if math.isnan(number):
        return "NaN"
    # Eight digits, as ONNX Runtime writes: models look such strings up as categories.
    return f"{number:.8g}".replace("inf", "INF")


def _parse(texts: Array, dtype: DType) -> Array:
    """The numbers in `texts` as float64, or as 64 exact bits if `dtype` is an integer type."""
    whole = not is_float(dtype) and dtype != BOOL
    numbers: list[float] = []
    for text in texts.ravel().tolist():
        try:
            numbers.append(_parse_integer(text) % 2**64 if whole else float(text))
        except (ValueError, OverflowError):
            raise ValueError(f"cannot read {text[:40]!r} as {display_name(dtype)}") from None
    return np.array(numbers, np.uint64 if whole else np.float64).reshape(texts.shape)


def _parse_integer(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        return int(float(text))


def _converted(source: Spec, dtype: DType | None) -> Spec:
    spec = Spec(dtype, source.shape)
    if source.dims is None or source.dtype not in SIZE_TYPES or dtype not in SIZE_TYPES:
        return spec
    return with_content(spec, source.dims)


def _convert_before_24(x: Array, dtype: DType, saturate: bool, round_mode: str) -> Array:
    """Until opset 24, even saturation turned infinity into NaN in the two FNUZ types."""
    converted = convert(x, dtype, saturate, round_mode)
    if dtype not in _UNSIGNED_ZERO:
        return converted
    return np.where(np.isinf(convert(x, np.dtype(np.float64))), dtype.type(np.nan), converted)


def _declare_casts(since: int, conversion: Callable[[Array, DType, bool, str], Array]) -> None:
    @op(
        "Cast",
        since=since,
        infer=lambda call: _converted(call[0], from_code(call.attributes["to"])),
        rows=first_input,
        kind="elementwise",
    )
    def cast(x: Array, /, *, to: int, saturate: int = 1, round_mode: str = "up") -> Array:
        return conversion(x, from_code(to), bool(saturate), round_mode)

    @op(
        "CastLike",
        since=max(since, 15),
        infer=lambda call: _converted(call[0], call[1].dtype),
        rows=first_input,
        kind="elementwise",
    )
    def cast_like(x: Array, like: Array, /, *, saturate: int = 1, round_mode: str = "up") -> Array:
        return conversion(x, like.dtype, bool(saturate), round_mode)


_declare_casts(6, _convert_before_24)
_declare_casts(24, convert)


def _bit_width(dtype: DType) -> int:
    if dtype == STRING:
        raise ValueError("strings have no bit pattern")
    if dtype in _SUB_BYTE_INTEGERS:
        return int(ml_dtypes.iinfo(dtype).bits)
    return int(ml_dtypes.finfo(dtype).bits) if dtype in NARROW_FLOATS else 8 * dtype.itemsize


def _bit_cast_type(source: DType | None, to: int) -> DType:
    target = from_code(to)
    if source is not None and _bit_width(source) != _bit_width(target):
        raise ValueError(f"{source} and {target} must have the same number of bits")
    return target


def _infer_bit_cast(call: Call) -> Spec:
    return Spec(_bit_cast_type(call[0].dtype, call.attributes["to"]), call[0].shape)


@op("BitCast", since=26, infer=_infer_bit_cast, rows=first_input, kind="elementwise")
def bit_cast(x: Array, /, *, to: int) -> Array:
    target = _bit_cast_type(x.dtype, to)
    if (bits := _bit_width(target)) < 8:  # the rest of each element's byte may hold anything
        x = np.asarray(x.view(np.uint8) & (2**bits - 1))
    return x.view(target)

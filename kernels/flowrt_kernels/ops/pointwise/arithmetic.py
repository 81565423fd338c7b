"""Arithmetic, rounding and the elementary functions.

NumPy and ml_dtypes compute one ufunc on narrow floats in float32, so only kernels of several
steps widen their inputs.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import ml_dtypes
import numpy as np

from flowrt_kernels import sizes
from flowrt_kernels.dtypes import Array
from flowrt_kernels.interrupts import import_whole
from flowrt_kernels.ops.common.elementwise import (
    Element,
    common_type,
    declare_axis_broadcast,
    declare_binary,
    declare_unary,
    elementwise_op,
    like_float_input,
    propagating,
    same_type_broadcast,
    type_of,
)
from flowrt_kernels.ops.common.operands import scalar
from flowrt_kernels.ops.common.precision import is_float, narrow, widen, widened
from flowrt_kernels.ops.common.row_rules import first_input
from flowrt_kernels.ops.common.shape_rules import broadcasting, like_input
from flowrt_kernels.registry import Call
from flowrt_kernels.sizes import Dim
from flowrt_kernels.specs import Spec

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_INT32_MAX = 2**31 - 1


def _require_divisor(a: Array, b: Array) -> None:
    if b.dtype.kind in "iu" and a.size and not b.all():
        raise ValueError("integer division by zero")


def divide(a: Array, b: Array) -> Any:
    """Integers round toward zero."""
    if a.dtype.kind not in "iu":
        return np.divide(a, b)
    _require_divisor(a, b)
    return (a - np.fmod(a, b)) // b


def _without_overflow(function: Element) -> Element:
    """Do not compute with the huge integers that exporters write for "no end": sums would wrap."""

    def element(*operands: Dim) -> Dim | None:
        huge = any(isinstance(dim, int) and abs(dim) >= _INT32_MAX for dim in operands)
        return None if huge else function(*operands)

    return element


def _floored_quotient(a: Dim, b: Dim) -> Dim | None:
    return None if b == 0 else a // b


def _truncated_quotient(a: Dim, b: Dim) -> Dim | None:
    quotient = _floored_quotient(a, b)
    if quotient is None or min(sizes.least(a), sizes.least(b)) >= 0 or quotient * b == a:
        return quotient
    return None


_BINARY: dict[str, tuple[Callable[[Array, Array], Any], Element]] = {
    "Add": (np.add, _without_overflow(operator.add)),
    "Sub": (np.subtract, _without_overflow(operator.sub)),
    "Mul": (np.multiply, _without_overflow(operator.mul)),
    "Div": (divide, _truncated_quotient),
}
for _name, (_function, _element) in _BINARY.items():
    declare_axis_broadcast(_name, _function)
    declare_binary(_name, _function, propagating(_element))


def _infer_mod(call: Call) -> Spec:
    def remainder(a: Dim, b: Dim) -> Dim | None:
        quotient = (_truncated_quotient if call.attributes["fmod"] else _floored_quotient)(a, b)
        return None if quotient is None else a - quotient * b

    return propagating(remainder)(call)


@elementwise_op("Mod", since=10, infer=_infer_mod)
def mod(a: Array, b: Array, /, *, fmod: int = 0) -> Array:
    if fmod not in (0, 1):
        raise ValueError(f"fmod must be 0 or 1, got {fmod}")
    common_type(a.dtype, b.dtype)
    _require_divisor(a, b)
    return narrow((np.fmod if fmod else np.mod)(widen(a), widen(b)), a.dtype)


@elementwise_op("Pow", since=7, infer=broadcasting)
@widened
def power(x: Array, y: Array, /) -> Any:
    if x.dtype.kind in "iu" and y.dtype.kind in "iu":
        return _integer_power(x, y)
    if y.size == 1 and y.ndim <= x.ndim and (exponent := y.item()) in (2, 3):
        return x * x if exponent == 2 else x * x * x
    return np.power(x, y)


def _integer_power(x: Array, y: Array) -> Array:
    """Exact where float64 is not. A negative power truncates to 0, except of 1 and -1."""
    negative = y < 0
    # Unsigned products wrap to the same bits as signed ones, and hold every exponent.
    powers = np.power(x.astype(np.uint64), np.where(negative, y & 1, y).astype(np.uint64))
    return np.where(negative & (np.abs(x) != 1), 0, powers)


declare_axis_broadcast("Pow", power)


def _fold(function: np.ufunc, inputs: tuple[Array, ...]) -> Array:
    common_type(*(x.dtype for x in inputs))
    return np.asarray(reduce(function, map(widen, inputs)))


@elementwise_op("Max", infer=propagating(lambda *dims: reduce(sizes.maximum, dims)))
def maximum(first: Array, /, *rest: Array) -> Array:
    return narrow(_fold(np.maximum, (first, *rest)), first.dtype)


@elementwise_op("Min", infer=propagating(lambda *dims: reduce(sizes.minimum, dims)))
def minimum(first: Array, /, *rest: Array) -> Array:
    return narrow(_fold(np.minimum, (first, *rest)), first.dtype)


@elementwise_op("Sum", infer=same_type_broadcast)
def total(first: Array, /, *rest: Array) -> Array:
    return narrow(_fold(np.add, (first, *rest)), first.dtype)


@elementwise_op("Mean", infer=same_type_broadcast)
def mean(first: Array, /, *rest: Array) -> Array:
    terms = (first, *rest)
    y = _fold(np.add, terms) / len(terms)
    if (overflowed := ~np.isfinite(y)).any():
        y = np.where(overflowed, sum(widen(x) / len(terms) for x in terms), y)
    return narrow(y, first.dtype)


@elementwise_op("Clip", infer=like_input, rows=first_input, epilogue=("min", "max"))
@widened
def clip_by_attributes(
    x: Array, /, *, min: float = -_FLOAT32_MAX, max: float = _FLOAT32_MAX
) -> Array:
    return x.clip(min, max)


def _infer_clip(call: Call) -> Spec:
    return Spec(type_of(*call.inputs), call[0].shape)


@elementwise_op("Clip", since=11, infer=_infer_clip, rows=first_input, epilogue=("min", "max"))
def clip(x: Array, low: Array | None = None, high: Array | None = None, /) -> Array:
    """A missing bound is the type's finite limit. Where the bounds cross, `high` wins."""
    lowest = _limits(x).min if low is None else scalar(low, "min")
    highest = _limits(x).max if high is None else scalar(high, "max")
    wide = widen(x)
    return narrow(wide.clip(wide.dtype.type(lowest), wide.dtype.type(highest)), x.dtype)


def _limits(x: Array) -> Any:
    return ml_dtypes.finfo(x.dtype) if is_float(x.dtype) else np.iinfo(x.dtype)


@elementwise_op("Erf", since=9, infer=like_input)
@widened
def erf(x: Array, /) -> Any:
    return import_whole("scipy.special").erf(x)


declare_unary("Neg", np.negative, propagating(operator.neg))
declare_unary("Abs", np.abs, propagating(lambda dim: sizes.maximum(dim, -dim)))
declare_unary("Sign", np.sign, since=9)

_FLOAT_FUNCTIONS: dict[str, tuple[np.ufunc, int]] = {
    "Reciprocal": (np.reciprocal, 1),
    "Sqrt": (np.sqrt, 1),
    "Exp": (np.exp, 1),
    "Expm1": (np.expm1, 29),
    "Log": (np.log, 1),
    "Log1p": (np.log1p, 29),
    "Floor": (np.floor, 1),
    "Ceil": (np.ceil, 1),
    "Round": (np.rint, 11),
    "Sin": (np.sin, 7),
    "Cos": (np.cos, 7),
    "Tan": (np.tan, 7),
    "Asin": (np.arcsin, 7),
    "Acos": (np.arccos, 7),
    "Atan": (np.arctan, 7),
    "Sinh": (np.sinh, 9),
    "Cosh": (np.cosh, 9),
    "Asinh": (np.arcsinh, 9),
    "Acosh": (np.arccosh, 9),
    "Atanh": (np.arctanh, 9),
}
for _name, (_ufunc, _since) in _FLOAT_FUNCTIONS.items():
    declare_unary(_name, _ufunc, like_float_input, _since)

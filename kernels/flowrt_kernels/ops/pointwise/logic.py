"""Comparisons, Boolean and bitwise operators, and selection by a condition."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from flowrt_kernels import sizes
from flowrt_kernels.dtypes import BOOL, Array, display_name
from flowrt_kernels.ops.common.elementwise import (
    common_type,
    declare_axis_broadcast,
    declare_binary,
    declare_unary,
    elementwise_op,
    propagating,
    same_type_broadcast,
)
from flowrt_kernels.ops.common.precision import widen
from flowrt_kernels.ops.common.shape_rules import broadcast_shapes, like_input_as
from flowrt_kernels.registry import Call
from flowrt_kernels.sizes import Dim
from flowrt_kernels.specs import Spec

_like_input_as_bool = like_input_as(BOOL)


def _infer_predicate(call: Call) -> Spec:
    return Spec(BOOL, same_type_broadcast(call).shape)


def _is_less(a: Dim, b: Dim) -> bool | None:
    if sizes.least(b - a) > 0:
        return True
    return False if sizes.least(a - b) >= 0 else None


def _is_equal(a: Dim, b: Dim) -> bool | None:
    if a == b:
        return True
    return False if _is_less(a, b) or _is_less(b, a) else None


_COMPARISONS: dict[str, tuple[np.ufunc, Callable[[Dim, Dim], bool | None], int]] = {
    "Equal": (np.equal, _is_equal, 7),
    "Less": (np.less, _is_less, 7),
    "Greater": (np.greater, lambda a, b: _is_less(b, a), 7),
    "LessOrEqual": (np.less_equal, lambda a, b: _is_less(a, b + 1), 12),
    "GreaterOrEqual": (np.greater_equal, lambda a, b: _is_less(b, a + 1), 12),
}
for _name, (_function, _decide, _since) in _COMPARISONS.items():
    declare_binary(_name, _function, propagating(_decide, _infer_predicate), _since)
    if _since == 7:
        declare_axis_broadcast(_name, _function, _like_input_as_bool)

for _name, _function in (("And", np.logical_and), ("Or", np.logical_or), ("Xor", np.logical_xor)):
    declare_axis_broadcast(_name, _function, _like_input_as_bool)
    declare_binary(_name, _function, _infer_predicate)

declare_unary("Not", np.logical_not, _like_input_as_bool)
declare_unary("IsNaN", np.isnan, _like_input_as_bool, since=9)
declare_unary("BitwiseNot", np.invert, since=18)
declare_binary("BitwiseAnd", np.bitwise_and, same_type_broadcast, since=18)
declare_binary("BitwiseOr", np.bitwise_or, same_type_broadcast, since=18)
declare_binary("BitwiseXor", np.bitwise_xor, same_type_broadcast, since=18)


@elementwise_op("BitShift", since=11, infer=same_type_broadcast)
def bit_shift(x: Array, y: Array, /, *, direction: str) -> Array:
    """NumPy, like ONNX, shifts every bit out when the count is negative or too large."""
    if direction not in ("LEFT", "RIGHT"):
        raise ValueError(f"direction must be LEFT or RIGHT, got {direction!r}")
    common_type(x.dtype, y.dtype)
    return np.asarray(x << y if direction == "LEFT" else x >> y)


@elementwise_op("IsInf", since=10, infer=_like_input_as_bool)
def is_inf(x: Array, /, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    x = widen(x)
    return np.asarray(np.isinf(x) & np.where(x < 0, bool(detect_negative), bool(detect_positive)))


def _infer_where(call: Call) -> Spec:
    shape = broadcast_shapes(call[0].shape, call[1].shape, call[2].shape)
    return Spec(common_type(call[1].dtype, call[2].dtype), shape)


@elementwise_op(
    "Where", since=9, infer=propagating(lambda chosen, x, y: x if chosen else y, _infer_where)
)
def where(condition: Array, x: Array, y: Array, /) -> Array:
    if condition.dtype != BOOL:
        raise ValueError(f"the condition must be bool, got {display_name(condition.dtype)}")
    if x.dtype != y.dtype:
        common_type(x.dtype, y.dtype)
    return np.where(condition, x, y)

"""Operators that combine the elements along axes: totals, extremes and running totals."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np

from flowrt_kernels import sizes
from flowrt_kernels.dtypes import BOOL, INT64, Array
from flowrt_kernels.ops.common import summation
from flowrt_kernels.ops.common.elementwise import SIZE_TYPES, with_content
from flowrt_kernels.ops.common.operands import fixed, given_dims, scalar
from flowrt_kernels.ops.common.precision import narrow, widen, widened
from flowrt_kernels.ops.common.row_rules import axes_except, outside_axis, rank_of
from flowrt_kernels.ops.common.shape_rules import like_input, normalize_axis, unknown_shape
from flowrt_kernels.ops.pointwise.activations import infer_along_axis
from flowrt_kernels.ops.pointwise.arithmetic import divide
from flowrt_kernels.registry import BatchAxis, Call, op
from flowrt_kernels.sizes import Dim, Shape
from flowrt_kernels.specs import Spec

_Axes = tuple[int, ...]
_Reducer = Callable[[Array, _Axes], Any]
"""A reduction that keeps the reduced axes, with size 1."""
_OfSizes = Callable[[Shape], Dim]


def _chosen_axes(axes: Sequence[int] | None, rank: int, none_if_empty: int = 0) -> _Axes:
    if not axes:
        return () if none_if_empty else tuple(range(rank))
    return tuple({normalize_axis(axis, rank) for axis in axes})


def _reduced_shape(shape: Shape, axes: _Axes, keepdims: int) -> Shape:
    return tuple(1 if i in axes else d for i, d in enumerate(shape) if keepdims or i not in axes)


def _infer_reduction(call: Call, of_sizes: _OfSizes | None) -> Spec:
    x, given, keepdims = call[0], call.optional(1), call.attributes["keepdims"]
    none_if_empty = call.attributes.get("noop_with_empty_axes", 0)
    if given is None or given.size == 0:
        axes = call.attributes.get("axes")
    elif given.constant is not None:
        axes = given.dims
    else:
        return Spec(x.dtype, _shape_for_unknown_axes(x.shape, given, keepdims))
    if x.shape is None:
        return Spec(x.dtype, None if axes or none_if_empty or keepdims else ())
    chosen = _chosen_axes(axes, len(x.shape), none_if_empty)
    spec = Spec(x.dtype, _reduced_shape(x.shape, chosen, keepdims))
    if of_sizes and x.dims and x.dtype in SIZE_TYPES and spec.size == 1:
        return with_content(spec, [of_sizes(x.dims)])
    return spec


def _shape_for_unknown_axes(shape: Shape | None, axes: Spec, keepdims: int) -> Shape | None:
    if shape is None:
        return None
    if keepdims:
        return tuple(1 if dim == 1 else sizes.unknown() for dim in shape)
    # Of several axes, some may be the same.
    return unknown_shape(len(shape) - 1) if axes.size == 1 and shape else None


def _kept_axes(call: Call, reduced: _Axes) -> Iterator[BatchAxis]:
    kept = [axis for axis in range(rank_of(call)) if axis not in reduced]
    for place, axis in enumerate(kept):
        yield BatchAxis({0: axis}, axis if call.attributes["keepdims"] else place)


def _reduction_rows(call: Call) -> Iterator[BatchAxis]:
    axes = fixed(given_dims(call, 1, "axes", default=()))
    if axes is not None:
        none_if_empty = call.attributes.get("noop_with_empty_axes", 0)
        yield from _kept_axes(call, _chosen_axes(axes, rank_of(call), none_if_empty))


def _reduction(
    name: str, of_sizes: _OfSizes | None = None, axes_input_since: int = 18
) -> Callable[[_Reducer], _Reducer]:
    """Declare both forms of a reduction: with `axes` as an attribute, and as an input."""

    def infer(call: Call) -> Spec:
        return _infer_reduction(call, of_sizes)

    def declare(reducer: _Reducer) -> _Reducer:
        def run(x: Array, axes: _Axes, keepdims: int) -> Array:
            y = narrow(reducer(widen(x), axes), x.dtype)
            return y if keepdims else y.squeeze(axes)

        @op(name, infer=infer, rows=_reduction_rows)
        def by_attribute(x: Array, /, *, axes: _Axes | None = None, keepdims: int = 1) -> Array:
            return run(x, _chosen_axes(axes, x.ndim), keepdims)

        @op(name, since=axes_input_since, infer=infer, rows=_reduction_rows)
        def by_input(
            x: Array,
            axes: Array | None = None,
            /,
            *,
            keepdims: int = 1,
            noop_with_empty_axes: int = 0,
        ) -> Array:
            listed = None if axes is None else axes.ravel().tolist()
            return run(x, _chosen_axes(listed, x.ndim, noop_with_empty_axes), keepdims)

        return reducer

    return declare


def _bounds(x: Array) -> tuple[float, float]:
    """The identities of max and min."""
    if x.dtype.kind == "f":
        return -np.inf, np.inf
    return (False, True) if x.dtype == BOOL else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)


def _as_float(x: Array) -> Array:
    return x if x.dtype.kind == "f" else x.astype(np.float64)


@_reduction("ReduceSum", sum, axes_input_since=13)
def _sum(x: Array, axes: _Axes) -> Any:
    return summation.signed_sum(x, axes) if x.dtype.kind == "f" else x.sum(axes, keepdims=True)


@_reduction("ReduceProd", math.prod)
def _product(x: Array, axes: _Axes) -> Any:
    return x.prod(axes, np.float64 if x.dtype.kind == "f" else None, keepdims=True)


@_reduction("ReduceMax", lambda dims: reduce(sizes.maximum, dims))
def _max(x: Array, axes: _Axes) -> Any:
    return x.max(axes, keepdims=True, initial=_bounds(x)[0])


@_reduction("ReduceMin", lambda dims: reduce(sizes.minimum, dims))
def _min(x: Array, axes: _Axes) -> Any:
    return x.min(axes, keepdims=True, initial=_bounds(x)[1])


@_reduction("ReduceMean")
def _mean(x: Array, axes: _Axes) -> Any:
    count = summation.term_count(x, axes)
    if not count:  # ONNX leaves the mean of nothing undefined. It is 0 in ONNX Runtime.
        return _sum(x, axes)
    if x.dtype.kind == "f":
        return summation.mean(x, axes)
    if max(int(x.max(initial=0)), -int(x.min(initial=0))) * count >= 2**63:
        total = _sum(x.astype(object), axes)
        return np.sign(total) * (abs(total) // count)
    total = _sum(x, axes)
    return divide(total, np.asarray(count, total.dtype))


@_reduction("ReduceL1")
def _l1(x: Array, axes: _Axes) -> Any:
    return summation.plain_sum(np.abs(x), axes)


@_reduction("ReduceSumSquare")
def _sum_square(x: Array, axes: _Axes) -> Any:
    if x.dtype.kind != "f":
        return _sum(np.square(x), axes)
    total, exponent = summation.power_sum(x, axes, 2)
    return np.ldexp(total, 2 * exponent)


@_reduction("ReduceL2")
def _l2(x: Array, axes: _Axes) -> Any:
    total, exponent = summation.power_sum(_as_float(x), axes, 2)
    return np.ldexp(np.sqrt(total), exponent)


@_reduction("ReduceLogSum")
def _log_sum(x: Array, axes: _Axes) -> Any:
    x = _as_float(x)
    y = np.log(_sum(x, axes))
    if not (overflowed := y == np.inf).any():
        return y
    return np.where(overflowed, np.log(_mean(x, axes)) + math.log(summation.term_count(x, axes)), y)


@_reduction("ReduceLogSumExp")
def _log_sum_exp(x: Array, axes: _Axes) -> Any:
    x = _as_float(x)
    peak = _max(x, axes)
    shift = np.where(np.isfinite(peak), peak, 0)
    return np.log(summation.plain_sum(np.exp(x - shift), axes)) + shift


def _infer_position(call: Call) -> Spec:
    shape = call[0].shape
    if shape is None:
        return Spec(INT64)
    axis = normalize_axis(call.attributes["axis"], len(shape))
    return Spec(INT64, _reduced_shape(shape, (axis,), call.attributes["keepdims"]))


def _position_rows(call: Call) -> Iterator[BatchAxis]:
    return _kept_axes(call, (normalize_axis(call.attributes["axis"], rank_of(call)),))


def _declare_position(name: str, find: Callable[..., Any]) -> None:
    @op(name, infer=_infer_position, rows=_position_rows)
    def kernel(
        x: Array, /, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Array:
        length = x.shape[normalize_axis(axis, x.ndim)]
        if length == 0:
            raise ValueError(f"axis {axis} is empty, so it has no extreme")
        ordered = np.flip(x, axis) if select_last_index else x
        found = find(widen(ordered), axis, keepdims=bool(keepdims))
        return narrow(length - 1 - found if select_last_index else found, INT64)


_declare_position("ArgMax", np.ndarray.argmax)
_declare_position("ArgMin", np.ndarray.argmin)


def _running_rows(call: Call) -> Iterable[BatchAxis]:
    axes = fixed(call[1].dims)
    return [] if axes is None else axes_except(call, axes)


def _declare_running(name: str, since: int, combine: np.ufunc) -> None:
    @op(name, since=since, infer=like_input, rows=_running_rows)
    @widened
    def kernel(x: Array, axis: Array, /, *, exclusive: int = 0, reverse: int = 0) -> Array:
        along = normalize_axis(scalar(axis, "axis"), x.ndim)
        drifts = x.dtype.kind == "f" and x.shape[along] > summation.LONGEST_RUN
        result = np.empty(x.shape, np.float64 if drifts else x.dtype)
        source, target = x.swapaxes(0, along), result.swapaxes(0, along)
        if reverse:
            source, target = source[::-1], target[::-1]
        if exclusive:
            target[:1] = combine.identity
            source, target = source[:-1], target[1:]
        combine.accumulate(source, 0, result.dtype, target)
        return result


_declare_running("CumSum", 11, np.add)
_declare_running("CumProd", 26, np.multiply)


@op("LogCumSumExp", since=29, infer=infer_along_axis, rows=outside_axis)
@widened
def log_cum_sum_exp(x: Array, /, *, axis: int = 0) -> Array:
    # In float32, a long prefix would stop growing once each term fell below its last bit.
    return np.logaddexp.accumulate(x, normalize_axis(axis, x.ndim), np.float64)

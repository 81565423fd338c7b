"""Totals, extremes, running totals and the softmax family."""

import math
from collections.abc import Sequence

import numpy as np

from flowrt.cgen.elements import FLOAT64, highest, lowest, wide
from flowrt.cgen.emitter import Emitter
from flowrt.cgen.lowering import Op, lowers
from flowrt.cgen.ops.pointwise import binary_formula
from flowrt.cgen.ops.statistics import long_integer_mean, mean, rescaled, term_count
from flowrt.cgen.tensor import Gathered, Tensor, positions
from flowrt_kernels.dtypes import INT64, DType
from flowrt_kernels.ops.common.operands import scalar
from flowrt_kernels.ops.common.precision import is_float
from flowrt_kernels.ops.common.shape_rules import normalize_axis
from flowrt_kernels.ops.common.summation import LONGEST_RUN

# For each operator: the term to sum, and the formula that finishes the total.
_FLOAT_SUMS = {
    "ReduceSum": ("x", "total"),
    "ReduceL1": ("fabs(x)", "total"),
    "ReduceSumSquare": ("(real)x * x", "total"),
}
# The results of these may be in range even where their sums overflow.
_RESCALED_SUMS = {
    "ReduceL2": ("(real)x * x", "sqrt(total) * unit"),
    "ReduceLogSum": ("x", "isinf(total * unit) ? log(total) + log(unit) : log(total * unit)"),
}
_INTEGER_SUMS = {
    "ReduceSum": ("x", "total"),
    "ReduceMean": ("x", "(int64_t)total / count"),
    "ReduceL1": ("x > 0 ? (uint64_t)x : 0 - (uint64_t)x", "total"),
    "ReduceSumSquare": ("(uint64_t)x * (uint64_t)x", "total"),
}
_UNSIGNED_SUMS = {
    **_INTEGER_SUMS,
    "ReduceMean": ("x", "total / count"),
    "ReduceL1": ("x", "total"),
}


def extreme(
    emit: Emitter, x: Tensor | Gathered, axes: Sequence[int], largest: bool = True
) -> Tensor:
    start = (lowest if largest else highest)(x.dtype)
    update = f"{'larger' if largest else 'smaller'}(total, x)"
    if not is_float(x.dtype):
        update = f"x {'>' if largest else '<'} total ? x : total"
    start = start.astype(wide(x.dtype))
    return emit.fold(axes, start, update, x.dtype, x=x)


@lowers(
    *_FLOAT_SUMS,
    *_RESCALED_SUMS,
    "ReduceLogSumExp",
    "ReduceMax",
    "ReduceMean",
    "ReduceMin",
    "ReduceProd",
)
def reduce(emit: Emitter, op: Op, x: Tensor, axes: Tensor | None = None) -> Tensor:
    listed = (
        axes.as_const("axes").ravel().tolist() if axes and axes.size else op.attributes.get("axes")
    )
    if not listed:
        listed = () if op.attributes.get("noop_with_empty_axes") else range(x.rank)
    chosen = sorted({normalize_axis(axis, x.rank) for axis in listed})
    return emit.reshape(_reduced(emit, op.name, x, chosen), op.shape)


def _reduced(emit: Emitter, name: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    if name in ("ReduceMax", "ReduceMin"):
        return extreme(emit, x, axes, name == "ReduceMax")
    if name == "ReduceProd":
        one = (FLOAT64 if is_float(x.dtype) else emit.accumulator(x.dtype)).type(1)
        return emit.fold(axes, one, "total * x", x.dtype, x=x)
    sums = _UNSIGNED_SUMS if x.dtype.kind == "u" else _INTEGER_SUMS
    if not is_float(x.dtype) and name not in sums:
        return emit.cast(_reduced(emit, name, emit.cast(x, FLOAT64), axes), x.dtype)
    if name == "ReduceLogSumExp":
        shift = emit.map("isfinite(x) ? x : 0", x.dtype, x=extreme(emit, x, axes))
        return emit.sum(axes, "exp(x - shift)", x.dtype, "log(total) + shift", x=x, shift=shift)
    if name == "ReduceMean" and is_float(x.dtype):
        return mean(emit, x, axes, x.dtype)
    if name == "ReduceMean" and x.dtype.itemsize == 8:
        return long_integer_mean(emit, x, axes)
    if name in _RESCALED_SUMS:
        term, finish = _RESCALED_SUMS[name]
        x, unit = rescaled(emit, x, axes)
        return emit.sum_in_double(axes, term, x.dtype, finish, x=x, unit=unit)
    term, finish = (_FLOAT_SUMS if is_float(x.dtype) else sums)[name]
    count = max(term_count(x, axes), 1)
    return emit.sum(axes, term, x.dtype, finish, x=x, count=count)


def _position(emit: Emitter, x: Tensor, axis: int, largest: bool, last: bool) -> Tensor:
    """The index of the first or last extreme along an axis. NaN counts as an extreme."""
    found = "x == peak || isnan(x)" if is_float(x.dtype) else "x == peak"
    return emit.fold(
        [axis],
        np.int64(-1),
        f"({found}){'' if last else ' && total < 0'} ? position : total",
        INT64,
        x=x,
        peak=extreme(emit, x, [axis], largest),
        position=positions(x.shape[axis]).unsqueeze(x.rank - 1 - axis),
    )


@lowers("ArgMax", "ArgMin")
def arg_extreme(emit: Emitter, op: Op, x: Tensor) -> Tensor:
    axis = normalize_axis(op["axis"], x.rank)
    if not x.shape[axis]:
        raise ValueError(f"axis {axis} is empty, so it has no extreme")
    found = _position(emit, x, axis, op.name == "ArgMax", op["select_last_index"])
    return emit.reshape(found, op.shape)


def softmax(emit: Emitter, x: Tensor, axis: int, dtype: DType) -> Tensor:
    weights = emit.map("exp(x - peak)", wide(x.dtype), x=x, peak=extreme(emit, x, [axis]))
    total = emit.sum([axis], "x", weights.dtype, x=weights)
    result = weights if dtype == weights.dtype else emit.empty(x.shape, dtype, weights.order)
    emit.assign(result, "x / total", x=weights, total=total)
    return result


def log_softmax(emit: Emitter, x: Tensor, axis: int, dtype: DType) -> Tensor:
    # The maximum's own term, 1, is left out of the sum, where it would absorb tiny terms.
    both = {"x": x, "peak": extreme(emit, x, [axis])}
    ties = emit.sum([axis], "x == peak", wide(x.dtype), "total - 1", **both)
    term = "exp(x - peak) - (x == peak)"
    rest = emit.sum([axis], term, wide(x.dtype), "log1p(total + ties)", **both, ties=ties)
    return emit.map("x - peak - rest", dtype, **both, rest=rest)


def _hardmax(emit: Emitter, x: Tensor, axis: int, dtype: DType) -> Tensor:
    places = positions(x.shape[axis]).unsqueeze(x.rank - 1 - axis)
    best = _position(emit, x, axis, largest=True, last=False)
    return emit.map("place == best", dtype, place=places, best=best)


def flattened_from(emit: Emitter, x: Tensor, axis: int) -> Tensor:
    """Before opset 13, every axis from `axis` onwards counts as one."""
    return emit.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))


@lowers("Softmax", "LogSoftmax", "Hardmax")
def softmax_family(emit: Emitter, op: Op, x: Tensor) -> Tensor:
    axis = normalize_axis(op["axis"], x.rank)
    if op.since < 13:
        x = flattened_from(emit, x, axis)
    function = {"Softmax": softmax, "LogSoftmax": log_softmax, "Hardmax": _hardmax}[op.name]
    return emit.reshape(function(emit, x, axis, op.dtype), op.shape)


@lowers("CumSum", "CumProd", "LogCumSumExp")
def running(emit: Emitter, op: Op, x: Tensor, axis: Tensor | None = None) -> Tensor:
    along = normalize_axis(scalar(axis.as_const("axis"), "axis") if axis else op["axis"], x.rank)
    if op.name == "LogCumSumExp":
        formula, dtype = "log_add(a, b)", FLOAT64
    else:
        formula = binary_formula("Add" if op.name == "CumSum" else "Mul", x.dtype)
        total = FLOAT64 if x.shape[along] > LONGEST_RUN else emit.accumulator(x.dtype)
        dtype = total if is_float(x.dtype) else x.dtype
    result = emit.empty(x.shape, dtype)
    direction = -1 if op.attributes.get("reverse") else 1
    source, target = (tensor.swap(0, along)[::direction] for tensor in (x, result))
    if op.attributes.get("exclusive"):
        emit.assign(target[:1], "1" if op.name == "CumProd" else "0")
        source, target = source[:-1], target[1:]
    emit.assign(target[:1], "x", x=source[:1])
    emit.assign(target[1:], formula, a=target[:-1], b=source[1:])
    return emit.cast(result, x.dtype)

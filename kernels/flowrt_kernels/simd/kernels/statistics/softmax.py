"""Softmax, and the passes over one row that attention shares with it."""

import math

from flowrt_kernels.simd.compiler.kernel import Kernel, inline, kernel
from flowrt_kernels.simd.compiler.language import (
    LANES,
    Floats,
    Vector,
    at_least,
    largest,
    load,
    pair,
    splat,
    store,
    total,
)
from flowrt_kernels.simd.kernels.movement.copy import as_rows
from flowrt_kernels.simd.kernels.pointwise.functions import (
    LOG2_E,
    exp2_of_negative,
    load_pair,
    store_pair,
)
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import View

_PAIR = 2 * LANES
# A lane sums this many items of a row at most, so that its total does not drift.
PART = 256 * _PAIR


def softmax(tape: Tape, x: View, axis: int = -1) -> View:
    return along_axis(tape, _softmax, x, axis)


def along_axis(tape: Tape, on_rows: Kernel, x: View, axis: int) -> View:
    """The result has `axis` innermost in memory."""
    axes = list(range(x.ndim))
    axes[x.axis(axis)], axes[-1] = axes[-1], x.axis(axis)
    x = x.transpose(axes)
    source, result = as_rows(tape, x), tape.empty(x.shape)
    rows, width = source.shape
    jobs = rows if width else 0
    tape.call(on_rows, jobs, source, source.strides[0], result, width, work=2 * rows * width)
    return result.transpose(axes)


@kernel
def _softmax(lo: int, hi: int, thread: int, x: Floats, stride: int, y: Floats, width: int) -> None:
    for row in range(lo, hi):
        target = y + row * width
        peak = adjust_scores(x + row * stride, 1.0, Floats(0), target, width)
        scale_row(target, width, 1.0 / exponentiate(target, width, peak))


@inline
def adjust_scores(x: Floats, scale: float, bias: Floats, y: Floats, width: int) -> float:
    """`y = x * scale + bias`, where `bias` may be null. Returns the largest that is not NaN."""
    peak = pair(splat(-math.inf), splat(-math.inf))
    whole = width - width % _PAIR
    for at in range(0, whole, _PAIR):
        peak = at_least(peak, _adjust(x, scale, bias, y, at, _PAIR))
    if whole < width:
        peak = at_least(peak, _adjust(x, scale, bias, y, whole, width - whole))
    return largest(peak)


@inline
def _adjust(x: Floats, scale: float, bias: Floats, y: Floats, at: int, count: int) -> Vector:
    score = load_pair(x + at, count, math.nan) * scale
    if bias:
        score += load_pair(bias + at, count)
    store_pair(y + at, score, count)
    return score


@inline
def exponentiate(x: Floats, width: int, peak: float) -> float:
    """`x = exp(x - peak)`. Returns the sum, which is NaN if any item is or `peak` is infinite."""
    whole, result = width - width % _PAIR, 0.0  # A float64, which takes the sums of parts.
    sums = pair(splat(0.0), splat(0.0))
    for at in range(0, whole, _PAIR):
        sums += _exponentiate(x + at, peak, _PAIR)
        if at % PART == PART - _PAIR:
            result, sums = result + total(sums), pair(splat(0.0), splat(0.0))
    if whole < width:
        sums += _exponentiate(x + whole, peak, width - whole)
    return result + total(sums)


@inline
def _exponentiate(x: Floats, peak: float, count: int) -> Vector:
    value = exp2_of_negative((load_pair(x, count, -math.inf) - peak) * LOG2_E)
    store_pair(x, value, count)
    return value


@inline
def scale_row(x: Floats, width: int, factor: float) -> None:
    for at in range(0, width, LANES):
        store(x + at, load(x + at, width - at) * factor, width - at)

"""Sums, means and extremes over whole axes.

A tensor is taken in the order in which it lies in memory, as [outer, count, inner], and reduced
over the middle. Vectors run along `inner`, or along `count` when `inner` is 1.
"""

import math
from collections.abc import Collection

from flowrt_kernels.simd.compiler.kernel import inline, kernel, noinline
from flowrt_kernels.simd.compiler.language import (
    LANES,
    Floats,
    Vector,
    lane,
    load,
    maximum,
    minimum,
    select,
    splat,
    stack,
    store,
    swap_lanes,
    total,
)
from flowrt_kernels.simd.kernels.movement.copy import contiguous
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import Shape, View

# Independent sums, which hide the latency of addition.
_CHAINS = 4
_WIDE = _CHAINS * LANES
# A sum takes this many terms, and then the sums are summed: rounding error grows slowly.
_TERMS = 128

SUM, MEAN, SQUARES, LARGEST, SMALLEST = range(5)
"""The kinds of reduction. NaN comes through all.

`MEAN` is a sum whose quotient is exact if all its terms are equal, since models subtract it from
them and divide by what is left. `SUM` and `SQUARES` take distances from a centre, if given one.
"""

# A mean this near to its first term, relatively, may be that of equal terms with rounding error.
_NEAR = 2e-5

Extent = tuple[int, int, int]


def mean(tape: Tape, x: View, axes: Collection[int], least_count: int = 1) -> View:
    """The reduced axes stay, with size 1. The mean of nothing is `0 / least_count`."""
    count = math.prod([x.shape[axis] for axis in {x.axis(axis) for axis in axes}])
    return reduce(tape, x, axes, MEAN, max(count, least_count))


def reduce(tape: Tape, x: View, axes: Collection[int], kind: int, divisor: int = 1) -> View:
    """The reduced axes stay, with size 1."""
    axes = {x.axis(axis) for axis in axes}
    order = _with_adjacent(x, axes)
    x, extent = contiguous(tape, x, order), _extent(x.shape, order, axes)
    y = tape.empty(tuple(1 if a in axes else n for a, n in enumerate(x.shape)), order=order)
    reduce_middle(tape, kind, x, extent, None, divisor, y)
    return y


def global_average(tape: Tape, x: View) -> View:
    return mean(tape, x, pixel_axes(x), least_count=0)


def global_max(tape: Tape, x: View) -> View:
    return reduce(tape, x, pixel_axes(x), LARGEST)


def pixel_axes(x: View) -> range:
    if x.ndim < 2:
        raise ValueError(f"the input needs a batch axis and a channel axis, got rank {x.ndim}")
    return range(2, x.ndim)


def _with_adjacent(x: View, axes: Collection[int]) -> list[int]:
    """The order of the axes in memory, with `axes` gathered at the innermost of them."""
    order = x.order
    last = max((at for at, a in enumerate(order) if a in axes and x.shape[a] > 1), default=0)
    outer, inner = ([a for a in part if a not in axes] for part in (order[:last], order[last:]))
    return [*outer, *(a for a in order if a in axes), *inner]


def _extent(shape: Shape, order: list[int], axes: Collection[int]) -> Extent:
    first = min(map(order.index, axes), default=0)
    sizes, end = [shape[axis] for axis in order], first + len(axes)
    return math.prod(sizes[:first]), math.prod(sizes[first:end]), math.prod(sizes[end:])


def reduce_middle(
    tape: Tape, kind: int, x: View, extent: Extent, centres: View | None, divisor: float, y: View
) -> None:
    """Fill the [outer, inner] `y` with the results over `divisor`. `centres` is shaped like it."""
    outer, count, inner = extent
    terms = (x if kind == MEAN and count else None), count
    while True:
        parts = max(-(-count // (_TERMS * _WIDE if inner == 1 else _TERMS)), 1)
        partial = y if parts == 1 else tape.empty((outer, parts, inner))
        tape.call(
            _reduce,
            outer * parts * -(-inner // _WIDE),
            (kind, x, (outer, count, inner), parts, centres, partial),
            (divisor, terms) if parts == 1 else (1.0, None, 0),
            work=outer * count * inner // 2,
        )
        if parts == 1:
            return
        kind, x, count, centres = SUM if kind == SQUARES else kind, partial, parts, None


@kernel
def _reduce(
    lo: int,
    hi: int,
    thread: int,
    kind: int,
    x: Floats,
    extent: Extent,
    parts: int,
    centres: Floats,
    y: Floats,
    divisor: float,
    terms: Floats,
    term_count: int,
) -> None:
    """A job is one of the `parts` of the middle axis, for `_WIDE` columns.

    `terms` is the tensor whose mean this call completes, or null.
    """
    _, count, inner = extent
    across, length = -(-inner // _WIDE), -(-count // parts)
    for job in range(lo, hi):
        result, column = job // across, job % across * _WIDE
        outer, first = result // parts, result % parts * length
        source, rows = x + (outer * count + first) * inner + column, min(length, count - first)
        centre = centres + outer * inner + column if centres else centres
        target = y + result * inner + column
        if inner == 1:
            target[0] = _along(kind, source, rows, centre) / divisor
        else:
            _down(kind, source, inner, rows, inner - column, centre, divisor, target)
        if terms:
            start = terms + outer * term_count * inner + column
            _correct_means(start, inner, term_count, min(_WIDE, inner - column), target)


@inline
def _correct_means(x: Floats, stride: int, count: int, width: int, means: Floats) -> None:
    """Add the mean distance from each mean that is near to its first term but not equal.

    One that is not finite is worked out again, since only its sum may have overflowed.
    """
    for at in range(0, width, LANES):
        first, found = load(x + at, width - at), load(means + at, width - at)
        gap = abs(found - first)
        suspect = (gap > 0.0) & (gap < abs(first) * _NEAR)
        if total(select(suspect, 1.0, 0.0)) > 0:
            error = _mean_distance(x + at, stride, count, width - at, means + at)
            store(means + at, select(suspect, found + error, found), width - at)
        if total(found * 0.0) != 0:
            for column in range(at, min(at + LANES, width)):
                if not math.isfinite(means[column]):
                    means[column] = _float64_mean(x + column, stride, count)


@noinline
def _float64_mean(x: Floats, stride: int, count: int) -> float:
    result = 0.0
    for row in range(count):
        result += x[row * stride]
    return result / count


@noinline
def _mean_distance(x: Floats, stride: int, count: int, width: int, centres: Floats) -> Vector:
    result, centre = splat(0.0), load(centres, width)
    step = _TERMS * _WIDE if stride == 1 else _TERMS
    for first in range(0, count, step):
        part, end = splat(0.0), min(first + step, count)
        if stride == 1:
            part = splat(_along(SUM, x + first, end - first, centres))
        else:
            for row in range(first, end):
                part += load(x + row * stride, width) - centre
        result += part
    return result / count


@inline
def _neutral(kind: int) -> float:
    return -math.inf if kind == LARGEST else math.inf if kind == SMALLEST else 0.0


@inline
def _merge(kind: int, a: Vector, b: Vector) -> Vector:
    if kind <= SQUARES:
        return a + b
    return maximum(a, b) if kind == LARGEST else minimum(a, b)


@inline
def _term(kind: int, x: Vector, centre: Vector) -> Vector:
    return (x - centre) * (x - centre) if kind == SQUARES else x - centre


@inline
def _along(kind: int, x: Floats, count: int, centre: Floats) -> float:
    chains, fill = stack(_CHAINS), centre[0] if centre else _neutral(kind)
    middle = splat(centre[0] if centre else 0.0)
    for i in range(_CHAINS):
        chains[i] = splat(_neutral(kind))
    for at in range(0, count, _WIDE):
        for i in range(_CHAINS):
            value = load(x + at + i * LANES, count - at - i * LANES, fill)
            chains[i] = _merge(kind, chains[i], _term(kind, value, middle))
    merged = _merge(kind, _merge(kind, chains[0], chains[1]), _merge(kind, chains[2], chains[3]))
    bit = LANES // 2
    while bit:
        merged, bit = _merge(kind, merged, swap_lanes(merged, bit)), bit // 2
    return lane(merged, 0)


@inline
def _down(
    kind: int,
    x: Floats,
    stride: int,
    rows: int,
    width: int,
    centre: Floats,
    divisor: float,
    target: Floats,
) -> None:
    chains, middles = stack(_CHAINS), stack(_CHAINS)
    for i in range(_CHAINS):
        chains[i] = splat(_neutral(kind))
        middles[i] = load(centre + i * LANES, width - i * LANES) if centre else splat(0.0)
    for row in range(rows):
        for i in range(_CHAINS):
            value = load(x + row * stride + i * LANES, width - i * LANES)
            chains[i] = _merge(kind, chains[i], _term(kind, value, middles[i]))
    for i in range(_CHAINS):
        store(target + i * LANES, chains[i] / divisor, width - i * LANES)

"""Resampling, an axis at a time and in any layout. `ops.resize` says which cells to read."""

import math

import numpy as np

from flowrt_kernels.dtypes import FLOAT32, INT64
from flowrt_kernels.ops.spatial.interpolation import Taps
from flowrt_kernels.simd.compiler.kernel import inline, kernel
from flowrt_kernels.simd.compiler.language import LANES, Floats, Ints, fma, lane, load, splat, store
from flowrt_kernels.simd.kernels.movement.copy import contiguous
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import View

# A job's results take half of the 32 KiB first-level cache.
_BLOCK_FLOATS = 4096


def resample(tape: Tape, x: View, axis: int, taps: Taps) -> View:
    """Cell `i` along `axis` is the weighted sum of the cells `taps.cells[:, i]`.

    A cell whose weight is zero is not read, so an infinity there makes no NaN.
    """
    axis, order, (count, new) = x.axis(axis), x.order, taps.cells.shape
    old = x.shape[axis]
    cells = np.ascontiguousarray(taps.cells.T, INT64)
    weights = np.ascontiguousarray(taps.weights.T, FLOAT32)
    if weights.shape != cells.shape or (cells.size and not 0 <= cells.min() <= cells.max() < old):
        raise ValueError(f"the taps do not suit axis {axis} of {x}")
    x = contiguous(tape, x, order)
    y = tape.empty((*x.shape[:axis], new, *x.shape[axis + 1 :]), order=order)
    inner = math.prod([x.shape[later] for later in order[order.index(axis) + 1 :]])
    rows, length = y.size // max(inner, 1), -(-_BLOCK_FLOATS // max(inner, 1))
    copies = count == 1 and bool((weights == 1).all())
    tape.call(
        _resample,
        -(-rows // length),
        (x, y, old, new, inner, rows, length),
        (tape.own_constant(cells), None if copies else tape.own_constant(weights), count),
        work=y.size * count,
    )
    return y


@kernel
def _resample(
    lo: int,
    hi: int,
    thread: int,
    x: Floats,
    y: Floats,
    old: int,
    new: int,
    inner: int,
    rows: int,
    length: int,
    cells: Ints,
    weights: Floats,
    taps: int,
) -> None:
    """A job is `length` rows of `inner` results. Without weights, rows are copied."""
    source, cell = x + lo * length // new * old * inner, lo * length % new
    for row in range(lo * length, min(hi * length, rows)):
        if weights:
            _blend(source, inner, cells + cell * taps, weights + cell * taps, taps, y + row * inner)
        else:
            _copy(source + cells[cell] * inner, inner, y + row * inner)
        cell += 1
        if cell == new:
            source, cell = source + old * inner, 0


@inline
def _copy(source: Floats, width: int, target: Floats) -> None:
    whole = width // LANES * LANES
    for at in range(0, whole, LANES):
        store(target + at, load(source + at))
    for at in range(whole, width):
        target[at] = source[at]


@inline
def _blend(x: Floats, width: int, cells: Ints, weights: Floats, taps: int, target: Floats) -> None:
    for at in range(0, width, LANES):
        value = splat(0.0)
        for tap in range(taps):
            if weights[tap] != 0:
                # The product is rounded as in NumPy, so that resized bytes round alike.
                value += fma(load(x + cells[tap] * width + at, width - at), weights[tap], 0.0)
        if width == 1:
            target[0] = lane(value, 0)
        else:
            store(target + at, value, width - at)

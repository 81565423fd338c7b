"""The largest code of each window, and averages of codes over windows or whole axes.

Sums are exact, and are only then divided and scaled, as in the NumPy kernels.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

from flowrt_kernels.ops.spatial.windows import Window
from flowrt_kernels.simd.compiler.integers import (
    ByteVector,
    Int32Vector,
    integer_total,
    larger,
    load_bytes,
    load_integers,
    store_bytes,
    store_integers,
    to_floats,
)
from flowrt_kernels.simd.compiler.kernel import inline, kernel
from flowrt_kernels.simd.compiler.language import (
    LANES,
    Bytes,
    Floats,
    Int32s,
    Ints,
    Vector,
    load,
    stack,
)
from flowrt_kernels.simd.kernels.convolution.windows import (
    CHANNELS_LAST,
    Axis,
    axes_of,
    channels_last,
)
from flowrt_kernels.simd.kernels.movement.copy import contiguous, reshape
from flowrt_kernels.simd.kernels.quantized.requantize import Encoding, encode, sign_flip
from flowrt_kernels.simd.kernels.spatial.pool import taps_within
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import View

MOST_CELLS = 2**23
"""The sum of this many codes fits 32 bits. No window that is averaged may have more."""

# A job's results take a part of the 32 KiB first-level cache.
_BLOCK_BYTES = 4096
_LARGEST, _MEAN, _MEAN_WITH_PADDING = range(3)


class Averaging(NamedTuple):
    """The input's `zero` point, its scale over the result's, and the result's encoding."""

    zero: int
    ratio: float
    encoding: Encoding


class _Cells(NamedTuple):
    """The part of a window that lies inside the image."""

    start: Bytes
    height: int
    row_step: int
    width: int
    column_step: int


def max_pool(tape: Tape, x: View, window: Window) -> View:
    return _launch(tape, x, window, _LARGEST, Averaging(0, 0, Encoding(0, 0, 0)))


def global_max_of_codes(tape: Tape, x: View) -> View:
    """An empty image gets a cell of padding, and so the lowest code."""
    cells = math.prod(x.shape[2:])
    window = Window.of((max(cells, 1),), pads=(0, int(not cells)))
    y = max_pool(tape, reshape(tape, x, (*x.shape[:2], cells)), window)
    return reshape(tape, y, x.shape[:2] + (1,) * (x.ndim - 2))


def average_pool(
    tape: Tape, x: View, window: Window, averaging: Averaging, count_padding: bool = False
) -> View:
    return _launch(tape, x, window, _MEAN_WITH_PADDING if count_padding else _MEAN, averaging)


def _launch(tape: Tape, x: View, window: Window, kind: int, averaging: Averaging) -> View:
    x, grid = channels_last(tape, x), window.place(x.shape[2:])
    y = tape.empty(x.shape[:2] + grid.output, x.dtype, CHANNELS_LAST[x.ndim])
    (rows, columns), channels = axes_of(x, window, grid), x.shape[1]
    width = -(-_BLOCK_BYTES // max(channels, 1))
    cells = math.prod(map(min, window.kernel, x.shape[2:]))
    tape.call(
        _pool,
        x.shape[0] * rows.windows * -(-columns.windows // width),
        (kind, x, x.strides[0], rows, columns, (0, *grid.after)[-2:]),
        (y, channels, width, sign_flip(x.dtype), averaging),
        work=y.size * (1 + cells // 4),
    )
    return y


def mean(tape: Tape, x: View, axes: Collection[int], averaging: Averaging) -> View:
    """The reduced `axes` are kept, with size 1. The mean of no codes is zero."""
    long = [axis for axis in x.order if x.shape[axis] != 1]
    reduced = [axis for axis in long if axis in axes]
    before = long[: long.index(reduced[0])] if reduced else long
    after = [axis for axis in long if axis not in before and axis not in reduced]
    order = [*(axis for axis in x.order if axis not in long), *before, *reduced, *after]
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    y = tape.empty(shape, x.dtype, order)
    outer, count, inner = (math.prod(x.shape[a] for a in part) for part in (before, reduced, after))
    jobs = -(-outer // LANES) if inner == 1 else outer * -(-inner // LANES)
    ends, sizes = (contiguous(tape, x, order), y), (outer, count, inner)
    tape.call(_mean, jobs, ends, sizes, sign_flip(x.dtype), averaging, work=x.size // 4)
    return y


@kernel
def _pool(
    lo: int,
    hi: int,
    thread: int,
    kind: int,
    x: Bytes,
    image_step: int,
    rows: Axis,
    columns: Axis,
    padding_after: tuple[int, int],
    y: Bytes,
    channels: int,
    block: int,
    flip: int,
    averaging: Averaging,
) -> None:
    """A job is `block` pixels of one line."""
    across = -(-columns.windows // block)
    row_step, column_step = rows.dilation * rows.step, columns.dilation * columns.step
    # Whole windows that lie one pixel apart, without gaps, are as one window of many channels.
    is_dense = columns.stride == 1 and columns.step == channels
    inner_stop = columns.size + columns.before - (columns.taps - 1) * columns.dilation
    for job in range(lo, hi):
        line, first = job // across, job % across * block
        image, row = line // rows.windows, line % rows.windows
        top, height = taps_within(rows, row, 0, rows.size)
        padded_height = taps_within(rows, row, -rows.before, rows.size + padding_after[0])[1]
        column, stop = first, min(first + block, columns.windows)
        while column < stop:
            left, width = taps_within(columns, column, 0, columns.size)
            start = x + image * image_step + top * rows.step + left * columns.step
            cells = _Cells(start, height, row_step, width, column_step)
            target = y + (line * columns.windows + column) * channels
            pixels = min(stop, inner_stop) - column if is_dense and width == columns.taps else 1
            if kind == _LARGEST:
                _largest(cells, flip, target, pixels * channels)
            else:
                divisor = height * width
                if kind == _MEAN_WITH_PADDING:
                    low, high = -columns.before, columns.size + padding_after[1]
                    divisor = padded_height * taps_within(columns, column, low, high)[1]
                _average(cells, flip, divisor, averaging, target, pixels * channels)
            column += pixels


@inline
def _average(
    cells: _Cells, flip: int, divisor: int, averaging: Averaging, target: Bytes, channels: int
) -> None:
    offset = cells.height * cells.width * (averaging.zero + flip)
    for at in range(0, channels, LANES):
        sums = to_floats(_sums(cells, flip, at, channels - at) - offset)
        store_integers(target + at, _averaged(sums, divisor, averaging), channels - at)


@inline
def _largest(cells: _Cells, flip: int, target: Bytes, channels: int) -> None:
    for at in range(0, channels, 4 * LANES):
        peak = ByteVector(0)
        for row in range(cells.height):
            cell = cells.start + at + row * cells.row_step
            for _ in range(cells.width):
                peak = larger(peak, load_bytes(cell, channels - at) ^ flip)
                cell += cells.column_step
        store_bytes(target + at, peak ^ flip, channels - at)


@inline
def _sums(cells: _Cells, flip: int, at: int, count: int) -> Int32Vector:
    """Of the codes made unsigned, for `count` channels from `at` on."""
    sums = Int32Vector(0)
    for row in range(cells.height):
        cell = cells.start + at + row * cells.row_step
        for _ in range(cells.width):
            sums += load_integers(cell, count) ^ flip
            cell += cells.column_step
    return sums


@inline
def _averaged(sums: Vector, divisor: int, averaging: Averaging) -> Int32Vector:
    return encode(sums / divisor * averaging.ratio, averaging.encoding)


@kernel
def _mean(
    lo: int,
    hi: int,
    thread: int,
    x: Bytes,
    y: Bytes,
    sizes: tuple[int, int, int],
    flip: int,
    averaging: Averaging,
) -> None:
    """A job is a vector of results, from [outer, count, inner]. Totals have 64 bits."""
    outer, count, inner = sizes
    totals, part, staged = Ints(stack(2)), Int32s(stack(1)), Floats(stack(1))
    across = -(-inner // LANES)
    for job in range(lo, hi):
        if inner == 1:
            first, results = job * LANES, min(LANES, outer - job * LANES)
            for i in range(results):
                totals[i] = _row_total(x + (first + i) * count, count, flip)
        else:
            image, at = job // across, job % across * LANES
            first, results = image * inner + at, min(LANES, inner - at)
            for i in range(LANES):
                totals[i] = 0
            for row in range(0, count, MOST_CELLS):
                start, length = x + (image * count + row) * inner, min(MOST_CELLS, count - row)
                store_integers(part, _sums(_Cells(start, 1, 0, length, inner), flip, at, results))
                for i in range(LANES):
                    totals[i] += part[i]
        for i in range(results):
            staged[i] = totals[i] - count * (averaging.zero + flip)
        codes = _averaged(load(staged, results), max(count, 1), averaging)
        store_integers(y + first, codes, results)


@inline
def _row_total(x: Bytes, count: int, flip: int) -> int:
    total, vectors, part = 0, count // LANES, MOST_CELLS // LANES
    for first in range(0, vectors, part):
        cells = _Cells(x + first * LANES, 1, 0, min(part, vectors - first), LANES)
        total += integer_total(_sums(cells, flip, 0, LANES))
    for at in range(vectors * LANES, count):
        total += x[at] ^ flip
    return total

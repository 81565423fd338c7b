"""The largest or the average value of each window, over channels-last sequences and images.

Only the cells that exist are visited, so a window may be far larger than its image.
"""

import math
from typing import NamedTuple

from flowrt_kernels.ops.spatial.windows import Window
from flowrt_kernels.simd.compiler.kernel import inline, kernel
from flowrt_kernels.simd.compiler.language import (
    LANES,
    Floats,
    Vectors,
    load,
    maximum,
    splat,
    stack,
    store,
)
from flowrt_kernels.simd.kernels.convolution.windows import (
    Axis,
    axes_of,
    channels_last,
    empty_images,
)
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import View

# A job's results take half of the 32 KiB first-level cache.
_BLOCK_FLOATS = 4096
# Independent chains of additions or comparisons, which hide each other's latency.
_CHAINS = 4
# A window is summed in parts of this many cells, so that its total does not drift.
_TERMS = 512

_LARGEST, _MEAN, _MEAN_WITH_PADDING = range(3)


class _Cells(NamedTuple):
    """The part of a window that lies inside the image."""

    start: Floats
    height: int
    row_step: int
    width: int
    column_step: int


def max_pool(tape: Tape, x: View, window: Window) -> View:
    """A NaN anywhere in a window is its result."""
    return _launch(tape, x, window, _LARGEST)


def average_pool(tape: Tape, x: View, window: Window, count_padding: bool = False) -> View:
    return _launch(tape, x, window, _MEAN_WITH_PADDING if count_padding else _MEAN)


def _launch(tape: Tape, x: View, window: Window, kind: int) -> View:
    x, grid = channels_last(tape, x), window.place(x.shape[2:])
    y = empty_images(tape, x.shape[:2] + grid.output)
    channels, cells = x.shape[1], math.prod(map(min, window.kernel, x.shape[2:]))
    pixels = y.size // max(channels, 1)
    block = max(_BLOCK_FLOATS // max(channels * (1 + cells // 16), 1), 1)
    tape.call(
        _pool,
        -(-pixels // block),
        (kind, x, x.strides[0], axes_of(x, window, grid), (0, *grid.after)[-2:]),
        (y, pixels, channels, block),
        work=y.size * (1 + cells // 4),
    )
    return y


@kernel
def _pool(
    lo: int,
    hi: int,
    thread: int,
    kind: int,
    x: Floats,
    image_step: int,
    rows: Axis,
    columns: Axis,
    padding_after: tuple[int, int],
    y: Floats,
    pixels: int,
    channels: int,
    block: int,
) -> None:
    """A job is `block` pixels."""
    whole = channels // (_CHAINS * LANES) * (_CHAINS * LANES)
    row_step, column_step = rows.dilation * rows.step, columns.dilation * columns.step
    pixel, end = lo * block, min(hi * block, pixels)
    while pixel < end:
        line, first = pixel // columns.windows, pixel % columns.windows
        image, row = line // rows.windows, line % rows.windows
        top, height = taps_within(rows, row, 0, rows.size)
        padded_height = taps_within(rows, row, -rows.before, rows.size + padding_after[0])[1]
        for column in range(first, min(first + end - pixel, columns.windows)):
            left, width = taps_within(columns, column, 0, columns.size)
            start = x + image * image_step + top * rows.step + left * columns.step
            cells, target = (
                _Cells(start, height, row_step, width, column_step),
                y + pixel * channels,
            )
            divisor = 1.0 * height * width
            if kind == _MEAN_WITH_PADDING:
                low, high = -columns.before, columns.size + padding_after[1]
                divisor = 1.0 * padded_height * taps_within(columns, column, low, high)[1]
            for channel in range(0, whole, _CHAINS * LANES):
                _combine(_CHAINS, kind, cells, channel, LANES, divisor, target)
            for channel in range(whole, channels, LANES):
                _combine(1, kind, cells, channel, channels - channel, divisor, target)
            pixel += 1


@inline
def taps_within(axis: Axis, window: int, low: int, high: int) -> tuple[int, int]:
    """The first cell of a window that lies in `range(low, high)`, and how many do."""
    start = window * axis.stride - axis.before
    if start >= low and start + (axis.taps - 1) * axis.dilation < high:
        return start, axis.taps
    first = max(-((start - low) // axis.dilation), 0)
    stop = min(-((start - high) // axis.dilation), axis.taps)
    return start + first * axis.dilation, max(stop - first, 0)


@inline
def _combine(
    vectors: int, kind: int, cells: _Cells, channel: int, count: int, divisor: float, target: Floats
) -> None:
    values = stack(_CHAINS)
    if kind == _LARGEST:
        _largest(vectors, cells, channel, count, values)
    else:
        _average(vectors, cells, channel, count, divisor, values)
    for i in range(vectors):
        store(target + channel + i * LANES, values[i], count)


@inline
def _largest(vectors: int, cells: _Cells, channel: int, count: int, values: Vectors) -> None:
    for i in range(vectors):
        values[i] = splat(-math.inf)
    for row in range(cells.height):
        cell = cells.start + channel + row * cells.row_step
        for _ in range(cells.width):
            for i in range(vectors):
                values[i] = maximum(values[i], load(cell + i * LANES, count))
            cell += cells.column_step


@inline
def _average(
    vectors: int, cells: _Cells, channel: int, count: int, divisor: float, values: Vectors
) -> None:
    part, terms = stack(_CHAINS), 0
    for i in range(vectors):
        values[i] = part[i] = splat(0.0)
    for row in range(cells.height):
        cell = cells.start + channel + row * cells.row_step
        for _ in range(cells.width):
            for i in range(vectors):
                part[i] += load(cell + i * LANES, count)
            cell, terms = cell + cells.column_step, terms + 1
            if terms % _TERMS == 0:
                for i in range(vectors):
                    values[i], part[i] = values[i] + part[i], splat(0.0)
    for i in range(vectors):
        values[i] = (values[i] + part[i]) / divisor

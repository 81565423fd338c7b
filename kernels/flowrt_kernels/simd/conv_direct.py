"""Any convolution, as a matrix product whose rows are read in place, a tap at a time."""

import numpy as np

from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.windows import Placement, Window
from flowrt_kernels.simd import memory
from flowrt_kernels.simd.activation import activate_late
from flowrt_kernels.simd.conv_windows import (
    Axis,
    Sweep,
    axes_of,
    block_pixels,
    channels_last,
    locate,
    table_scratch,
)
from flowrt_kernels.simd.gemm import Packed, pack, packed_size, product_work
from flowrt_kernels.simd.kernel import inline, kernel, outline
from flowrt_kernels.simd.language import (
    LANES,
    LINE,
    Floats,
    Ints,
    Vectors,
    fma,
    pinned,
    prefetch,
    splat,
    stack,
)
from flowrt_kernels.simd.panel import (
    PANEL,
    TILE_ROWS,
    Epilogue,
    finish_tile,
    next_row,
    prefetch_tile,
    shifted,
)
from flowrt_kernels.simd.tape import Argument, Scratch, Tape, own
from flowrt_kernels.simd.view import View

# A block's input meets every panel in turn, so it should stay in half of a 512 KiB L2 cache.
_BLOCK_FLOATS = 65_536
_LEAST_BLOCK, _MOST_BLOCK = 60, 204
_ENOUGH_JOBS = 48

# With fewer channels, a tap is too short a loop, and a whole row of taps is taken as one.
_FEW_CHANNELS = 16

_SUMS = 2 * TILE_ROWS
_UNROLL = 4


def pack_direct(w: Array, groups: int) -> Packed:
    """Each group's [taps * channels, filters] matrix, one after another."""
    columns, depth = len(w) // groups, w[0].size
    size = packed_size(depth, columns)
    panels = memory.aligned(groups * size)
    for group, part in enumerate(np.split(np.moveaxis(w, 1, -1), groups)):
        pack(part.reshape(columns, depth).T, panels[group * size : (group + 1) * size])
    return Packed(panels, depth, columns)


def convolve_directly(
    tape: Tape,
    x: View,
    y: View,
    weights: Packed,
    window: Window,
    placement: Placement,
    zeros: View,
    epilogue: Argument,
) -> None:
    """Fill the dense, channels-last `y`. `zeros` is as long as a row of a window."""
    _direct.load()
    channels, filters = x.shape[1], y.shape[1]
    groups, pixels = filters // weights.columns, y.size // filters
    if groups == 1 and channels < _FEW_CHANNELS and window.spans[-1] == window.kernel[-1] > 1:
        x, image_step, rows, columns = _join_taps(tape, x, *axes_of(x, window, placement))
    else:
        x = channels_last(tape, x)
        image_step, (rows, columns) = x.strides[0], axes_of(x, window, placement)
    taps = rows.taps * columns.taps
    panels = groups * -(-weights.columns // PANEL)
    fitting = _BLOCK_FLOATS // (channels * min(taps, rows.stride * columns.stride + 1))
    wanted = min(fitting, _MOST_BLOCK, pixels * panels // _ENOUGH_JOBS)
    height = block_pixels(taps, max(wanted, _LEAST_BLOCK))
    blocks, pitch = -(-pixels // height), height + 1
    tape.call(
        _direct,
        blocks * panels,
        (x, zeros, image_step, rows, columns),
        (tape.constant(weights.panels), y, pixels, blocks),
        (weights.depth // taps, groups, weights.columns),
        (table_scratch(tape, taps, pitch), pitch, epilogue),
        work=product_work(pixels, weights.depth, panels * PANEL),
    )


def _join_taps(tape: Tape, x: View, rows: Axis, columns: Axis) -> tuple[View, int, Axis, Axis]:
    """Make each row of a window one tap. That needs dense rows, with their padding in place."""
    batch, channels = x.shape[:2]
    width = (columns.windows - 1) * columns.stride + columns.taps
    joined = Axis(width, channels, columns.windows, 1, columns.stride, 1, 0)
    dense = columns.step == channels and (x.strides[1] == 1 or channels == 1)
    if dense and not columns.before and width <= columns.size:
        return x, x.strides[0], rows, joined
    padded = tape.empty((batch, rows.size, width, channels))
    tape.call(
        _pad_rows,
        batch * rows.size,
        (x, x.strides[:2], channels, rows, columns, padded, width),
        work=2 * padded.size,
    )
    return padded, padded.strides[0], rows._replace(step=width * channels), joined


@kernel
def _pad_rows(
    lo: int,
    hi: int,
    thread: int,
    x: Floats,
    steps: tuple[int, int],
    channels: int,
    rows: Axis,
    columns: Axis,
    padded: Floats,
    width: int,
) -> None:
    first, end = min(columns.before, width), min(columns.before + columns.size, width)
    for line in range(lo, hi):
        source = x + line // rows.size * steps[0] + line % rows.size * rows.step
        target = padded + line * width * channels
        for at in range(first * channels):
            target[at] = 0.0
        for channel in range(channels):
            read, write = source + channel * steps[1], target + first * channels + channel
            for cell in range(end - first):
                write[cell * channels] = read[cell * columns.step]
        for at in range(end * channels, width * channels):
            target[at] = 0.0


@kernel
def _direct(
    lo: int,
    hi: int,
    thread: int,
    sweep: Sweep,
    weights: Floats,
    y: Floats,
    pixels: int,
    blocks: int,
    run: int,
    groups: int,
    columns: int,
    scratch: Scratch,
    pitch: int,
    epilogue: Epilogue,
) -> None:
    """A job is one block of pixels times one panel. A group has `columns` filters."""
    table, taps = Ints(own(scratch, thread)), sweep.rows.taps * sweep.columns.taps
    across, filters = -(-columns // PANEL), groups * columns
    for job in range(lo, hi):
        block, panel = job // (groups * across), job % (groups * across)
        first, end = pixels * block // blocks, pixels * (block + 1) // blocks
        if job == lo or panel == 0:
            locate(sweep, first, end - first, table, pitch)
        group, column = panel // across, panel % across * PANEL
        channel = group * columns + column
        _multiply(
            (table, pitch, taps, group * run, run),
            weights + panel * taps * run * PANEL,
            y + first * filters + channel,
            filters,
            end - first,
            min(PANEL, columns - column),
            shifted(epilogue, first, channel),
        )


Rows = tuple[Ints, int, int, int, int]
"""A table, its pitch and its taps, and the start and length of the part of each run to read."""


@outline
def _multiply(
    a: Rows, panel: Floats, c: Floats, stride: int, rows: int, width: int, epilogue: Epilogue
) -> None:
    """As `multiply_panel`. A tile may read one more row of the table than it stores."""
    table, pitch, taps, start, run = a
    sums = stack(_SUMS)
    tiles = -(-rows // TILE_ROWS)
    ahead, pace = panel + taps * run * PANEL, min(-(-_UNROLL * PANEL // tiles), 2 * LINE)
    row = 0
    for tile in range(tiles):
        height = (rows + tile) // tiles
        part, target = shifted(epilogue, row, 0), c + row * stride
        prefetch_tile(target, stride, height, part)
        a = table + row, pitch, taps, start, run
        if width <= LANES and height >= TILE_ROWS - 1:
            _sum_tile(TILE_ROWS, False, a, panel, ahead, pace, sums)
        elif TILE_ROWS > 6 and height >= 11:
            _sum_tile(12, True, a, panel, ahead, pace, sums)
        elif TILE_ROWS > 6 and height >= 9:
            _sum_tile(10, True, a, panel, ahead, pace, sums)
        elif TILE_ROWS > 6 and height >= 7:
            _sum_tile(8, True, a, panel, ahead, pace, sums)
        elif height == 6:
            _sum_tile(6, True, a, panel, ahead, pace, sums)
        elif height == 5:
            _sum_tile(5, True, a, panel, ahead, pace, sums)
        elif height >= 3:
            _sum_tile(4, True, a, panel, ahead, pace, sums)
        else:
            _sum_tile(2, True, a, panel, ahead, pace, sums)
        finish_tile(sums, target, stride, height, width, part)
        activate_late(target, stride, height, width, epilogue.activation)
        row += height
        ahead += taps * (run // _UNROLL) * pace


@inline
def _sum_tile(
    height: int, wide: bool, a: Rows, panel: Floats, ahead: Floats, pace: int, result: Vectors
) -> None:
    table, pitch, taps, start, run = a
    sums, sources = stack(_SUMS), Ints(stack(TILE_ROWS))
    for i in range(2 * height):
        sums[i] = splat(0.0)
    for _ in range(taps):
        for row in range(height):  # A copy stays in registers.
            sources[row] = table[row]
        at = start
        for _ in range(run // _UNROLL):
            prefetch(ahead)
            for k in range(_UNROLL):
                panel = pinned(panel)
                _add_products(height, wide, sources, at + k, panel + k * PANEL, sums)
            at, panel, ahead = at + _UNROLL, panel + _UNROLL * PANEL, ahead + pace
        for k in range(run % _UNROLL):
            _add_products(height, wide, sources, at + k, panel, sums)
            panel += PANEL
        table += pitch
    for i in range(2 * height):
        result[i] = sums[i]


@inline
def _add_products(
    height: int, wide: bool, sources: Ints, at: int, b: Floats, sums: Vectors
) -> None:
    left, right = next_row(b)
    for row in range(height):
        value = Floats(sources[row])[at]
        sums[2 * row] = fma(value, left, sums[2 * row])
        if wide:
            sums[2 * row + 1] = fma(value, right, sums[2 * row + 1])

"""Any convolution, as a matrix product whose rows are read in place, a tap at a time."""

from typing import NamedTuple

import numpy as np

from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.spatial.windows import Window, WindowGrid
from flowrt_kernels.simd.compiler.kernel import Kernel, inline, kernel, noinline
from flowrt_kernels.simd.compiler.language import (
    LANES,
    LINE,
    AnyFloats,
    Floats,
    Ints,
    Vectors,
    address_of,
    load,
    pinned,
    prefetch,
    splat,
    stack,
)
from flowrt_kernels.simd.kernels.convolution.windows import (
    Axis,
    SlidingWindows,
    all_are,
    axes_of,
    block_pixels,
    channels_last,
    locate,
    table_scratch,
)
from flowrt_kernels.simd.kernels.pointwise.activation import activate_late
from flowrt_kernels.simd.kernels.products.gemm import (
    EpilogueViews,
    Packed,
    pack,
    packed_size,
    product_work,
    slice_epilogue,
)
from flowrt_kernels.simd.kernels.products.panel import (
    PANEL,
    TILE_ROWS,
    Epilogue,
    finish_tile,
    multiply_add,
    next_row,
    prefetch_tile,
    shifted,
)
from flowrt_kernels.simd.runtime import memory
from flowrt_kernels.simd.runtime.tape import Scratch, Tape, thread_scratch
from flowrt_kernels.simd.runtime.view import View

# A block of input is multiplied by every panel, so it should fit half of a 512 KiB L2 cache.
_BLOCK_FLOATS = 65_536
_LEAST_BLOCK, _MOST_BLOCK = 60, 204
_ENOUGH_JOBS = 48

# Two panels of this depth fill the other half. Deeper filters take several calls, some taps each.
_MOST_DEPTH = 1536

# With fewer channels, a tap is too short a loop, and a whole row of taps is taken as one.
_FEW_CHANNELS = 16
_COLOURS = 3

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
    skips_padding: bool,
    tape: Tape,
    x: View,
    y: View,
    weights: Packed,
    window: Window,
    grid: WindowGrid,
    zeros: View,
    epilogue: EpilogueViews,
    multiply: Kernel | None = None,
) -> None:
    """Fill the channels-last `y`. `zeros` is as long as a row of a window.

    `multiply` takes the place of `_direct`.
    """
    _direct.expect()
    channels, filters = x.shape[1], y.shape[1]
    groups, pixels = filters // weights.columns, y.size // filters
    # Joining copies padded rows, whose length would follow a huge stride and not the data.
    joinable = (
        window.spans[-1] == window.kernel[-1] > 1 and window.strides[-1] <= 2 * window.kernel[-1]
    )
    if groups == 1 and channels < _FEW_CHANNELS and joinable:
        x, image_step, rows, columns = _join_taps(tape, x, *axes_of(x, window, grid))
    else:
        x = channels_last(tape, x)
        image_step, (rows, columns) = x.strides[0], axes_of(x, window, grid)
    taps = rows.taps * columns.taps
    panels = groups * -(-weights.columns // PANEL)
    run, slices = weights.depth // taps, min(taps, -(-weights.depth // _MOST_DEPTH))
    # Neighbouring windows share most of their input, unless they are strided or dilated.
    apart = rows.stride * columns.stride * rows.dilation * columns.dilation
    fitting = _BLOCK_FLOATS // (channels * min(-(-taps // slices), apart + 1))
    wanted = min(fitting, _MOST_BLOCK, pixels * panels // _ENOUGH_JOBS)
    height = block_pixels(taps, max(wanted, _LEAST_BLOCK))
    blocks, pitch = -(-pixels // height), height + 1
    for part in range(slices):
        first, end = taps * part // slices, taps * (part + 1) // slices
        tape.call(
            multiply or _direct,
            blocks * panels,
            (tape.constant(weights.panels), x, zeros, image_step, rows, columns),
            (y, y.strides[-1], pixels, blocks),
            (first, end - first, run, groups, weights.columns, skips_padding),
            (table_scratch(tape, taps, pitch), pitch),
            slice_epilogue(epilogue, y, y.strides[-1], part, slices),
            work=product_work(pixels, (end - first) * run, panels * PANEL),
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
        write = target + first * channels
        if channels == _COLOURS and columns.step == 1:  # With constant sizes, LLVM uses vectors.
            _interleave(source, steps[1], 1, _COLOURS, write, end - first)
        else:
            _interleave(source, steps[1], columns.step, channels, write, end - first)
        for at in range(end * channels, width * channels):
            target[at] = 0.0


@inline
def _interleave(
    source: Floats, channel_step: int, step: int, channels: int, target: Floats, cells: int
) -> None:
    for cell in range(cells):
        for channel in range(channels):
            target[cell * channels + channel] = source[cell * step + channel * channel_step]


class Layer(NamedTuple):
    """Some `taps` of a convolution, each `run` deep. A group has `columns`."""

    sweep: SlidingWindows
    y: Floats
    y_stride: int
    pixels: int
    blocks: int
    first_tap: int
    taps: int
    run: int
    groups: int
    columns: int
    skips_padding: bool
    scratch: Scratch
    pitch: int
    epilogue: Epilogue


@kernel
def _direct(lo: int, hi: int, thread: int, weights: Floats, layer: Layer) -> None:
    convolve_blocks(lo, hi, thread, weights, layer, False)


@inline
def convolve_blocks(
    lo: int, hi: int, thread: int, weights: AnyFloats, layer: Layer, paired: bool
) -> None:
    """A job is one block of pixels times one panel."""
    sweep, y, y_stride, pixels, blocks, first_tap, taps, run, groups, columns = layer[:10]
    table, pitch = Ints(thread_scratch(layer.scratch, thread)), layer.pitch
    across, start = -(-columns // PANEL), weights + first_tap * run * PANEL
    panel_items = sweep.rows.taps * sweep.columns.taps * run * PANEL
    skipped = address_of(sweep.padding) if layer.skips_padding else 0
    for job in range(lo, hi):
        block, panel = job // (groups * across), job % (groups * across)
        first, end = pixels * block // blocks, pixels * (block + 1) // blocks
        if job == lo or panel == 0:
            locate(sweep, first, end - first, table, pitch)
        group, column = panel // across, panel % across * PANEL
        channel, width = group * columns + column, min(PANEL, columns - column)
        a = _TapRows(table + first_tap * pitch, pitch, taps, group * run, run, skipped)
        b = start + panel * panel_items
        ahead = start + (panel + 1) % (groups * across) * panel_items
        c, ending = y + first * y_stride + channel, shifted(layer.epilogue, first, channel)
        if paired:
            _multiply_paired(a, b, ahead, _Block(c, y_stride, end - first, width, ending))
        else:
            _multiply_plain(a, b, ahead, _Block(c, y_stride, end - first, width, ending))


class _TapRows(NamedTuple):
    """A table of addresses. From each, `run` floats are read, beginning at offset `start`."""

    table: Ints
    pitch: int
    taps: int
    start: int
    run: int
    skipped: int  # A tap is left out of a tile whose rows all have this address for it.


class _Block(NamedTuple):
    c: Floats
    stride: int
    rows: int
    width: int
    epilogue: Epilogue


@noinline
def _multiply_plain(a: _TapRows, panel: AnyFloats, ahead: AnyFloats, block: _Block) -> None:
    _multiply(a, panel, ahead, block, False)


@noinline
def _multiply_paired(a: _TapRows, panel: AnyFloats, ahead: AnyFloats, block: _Block) -> None:
    _multiply(a, panel, ahead, block, True)


@inline
def _multiply(a: _TapRows, panel: AnyFloats, ahead: AnyFloats, block: _Block, paired: bool) -> None:
    """As `multiply_panel`. A tile may read one more row of the table than it stores."""
    c, stride, rows, width, epilogue = block
    table, pitch, taps, start, run, skipped = a
    sums = stack(_SUMS)
    tiles = -(-rows // TILE_ROWS)
    pace = min(-(-_UNROLL * PANEL // tiles), 2 * LINE)
    short, tall_tiles, row = rows // tiles, rows % tiles, 0
    for tile in range(tiles):
        height = short + (tile < tall_tiles)
        part, target = shifted(epilogue, row, 0), c + row * stride
        prefetch_tile(target, stride, height, part)
        a = _TapRows(table + row, pitch, taps, start, run, skipped)
        if width <= LANES and height >= TILE_ROWS - 1:
            _sum_tile(TILE_ROWS, False, a, panel, ahead, pace, sums, paired)
        elif TILE_ROWS > 6 and height >= 11:
            _sum_tile(12, True, a, panel, ahead, pace, sums, paired)
        elif TILE_ROWS > 6 and height >= 9:
            _sum_tile(10, True, a, panel, ahead, pace, sums, paired)
        elif TILE_ROWS > 6 and height >= 7:
            _sum_tile(8, True, a, panel, ahead, pace, sums, paired)
        elif height == 6:
            _sum_tile(6, True, a, panel, ahead, pace, sums, paired)
        elif height == 5:
            _sum_tile(5, True, a, panel, ahead, pace, sums, paired)
        elif height >= 3:
            _sum_tile(4, True, a, panel, ahead, pace, sums, paired)
        else:
            _sum_tile(2, True, a, panel, ahead, pace, sums, paired)
        finish_tile(sums, target, stride, height, width, part)
        activate_late(target, stride, height, width, epilogue.activation)
        row += height
        ahead += taps * (run // _UNROLL) * pace


@inline
def _sum_tile(
    height: int,
    wide: bool,
    a: _TapRows,
    panel: AnyFloats,
    ahead: AnyFloats,
    pace: int,
    result: Vectors,
    paired: bool,
) -> None:
    table, pitch, taps, start, run, skipped = a
    sums, sources = stack(_SUMS), Ints(stack(TILE_ROWS))
    for i in range(2 * height):
        sums[i] = splat(0.0)
    for _ in range(taps):
        if all_are(skipped, table, height):
            table, panel = table + pitch, panel + run * PANEL
            continue
        for row in range(height):  # A copy stays in registers.
            sources[row] = table[row] if wide else address_of(Floats(table[row]) + start)
        at = start if wide else 0
        for _ in range(run // _UNROLL):
            if wide:
                prefetch(ahead)
            for k in range(_UNROLL):
                panel = pinned(panel)
                _add_products(height, wide, sources, at + k, panel + k * PANEL, sums, paired)
            panel, ahead = panel + _UNROLL * PANEL, ahead + pace
            if wide:
                at += _UNROLL
            else:  # With no index in its address, an FMA reads its own value in one step.
                for row in range(height):
                    sources[row] = address_of(pinned(Floats(sources[row]) + _UNROLL))
        for k in range(run % _UNROLL):
            _add_products(height, wide, sources, at + k, panel, sums, paired)
            panel += PANEL
        table += pitch
    for i in range(2 * height):
        result[i] = sums[i]


@inline
def _add_products(
    height: int, wide: bool, sources: Ints, at: int, b: AnyFloats, sums: Vectors, paired: bool
) -> None:
    left, right = next_row(b) if wide else (load(b), load(b))
    for row in range(height):
        value = Floats(sources[row])[at]
        sums[2 * row] = multiply_add(value, left, sums[2 * row], paired)
        if wide:
            sums[2 * row + 1] = multiply_add(value, right, sums[2 * row + 1], paired)

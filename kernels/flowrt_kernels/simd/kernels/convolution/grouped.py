"""Convolution in groups so narrow that one vector holds several, as in ResNeXt and RegNet.

A group has as many filters as channels. For each `turn`, lane `c` sums what channel `c` gives to
filter `c ^ turn`, as a depthwise convolution would. At the end, the sums are swapped into place.
"""

import numpy as np

from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.spatial.windows import Window, WindowGrid
from flowrt_kernels.simd.compiler.kernel import inline, kernel
from flowrt_kernels.simd.compiler.language import (
    LANES,
    Floats,
    Ints,
    Vectors,
    fma,
    load,
    splat,
    stack,
    swap_lanes,
)
from flowrt_kernels.simd.kernels.convolution.windows import (
    SlidingWindows,
    axes_of,
    block_pixels,
    channels_last,
    locate,
    table_scratch,
)
from flowrt_kernels.simd.kernels.pointwise.activation import activate_late
from flowrt_kernels.simd.kernels.products.gemm import Packed, pack
from flowrt_kernels.simd.kernels.products.panel import (
    PANEL,
    SHORT_TILE,
    TILE_ROWS,
    Epilogue,
    finish_tile,
    shifted,
)
from flowrt_kernels.simd.runtime.tape import Argument, Scratch, Tape, thread_scratch
from flowrt_kernels.simd.runtime.view import Shape, View

# A panel's weights stay in the first-level cache while they multiply a block's pixels.
_BLOCK_PIXELS = 48
_SUMS = 2 * TILE_ROWS
_RESULTS = 2 * SHORT_TILE


def has_narrow_groups(shape: Shape, groups: int) -> bool:
    size = shape[1]
    return groups > 1 and shape[0] == groups * size and size in (2, 4, 8) and size <= LANES


def pack_grouped(w: Array) -> Packed:
    """A [taps * turns, channels] matrix."""
    channels, size = np.arange(len(w)), w.shape[1]
    by_turn = np.stack([w[channels ^ turn, channels % size] for turn in range(size)], axis=-1)
    return pack(by_turn.reshape(len(w), -1).T)


def convolve_grouped(
    tape: Tape,
    x: View,
    y: View,
    weights: Packed,
    window: Window,
    grid: WindowGrid,
    zeros: View,
    epilogue: Argument,
) -> None:
    """Fill the channels-last `y`. `zeros` is as long as a pixel."""
    x, channels = channels_last(tape, x), weights.columns
    rows, columns = axes_of(x, window, grid)
    taps, pixels = rows.taps * columns.taps, y.size // channels
    height = block_pixels(taps, _BLOCK_PIXELS)
    tape.call(
        _grouped,
        -(-pixels // height) * -(-channels // PANEL),
        (x, zeros, x.strides[0], rows, columns),
        (tape.constant(weights.panels), y, y.strides[-1], pixels, channels, weights.depth // taps),
        (table_scratch(tape, taps, height), height, epilogue),
        work=y.size * (1 + weights.depth // LANES),
    )


@kernel
def _grouped(
    lo: int,
    hi: int,
    thread: int,
    sweep: SlidingWindows,
    weights: Floats,
    y: Floats,
    y_stride: int,
    pixels: int,
    channels: int,
    size: int,
    scratch: Scratch,
    pitch: int,
    epilogue: Epilogue,
) -> None:
    """A job is a block of `pitch` pixels times one panel. A group has `size` channels."""
    table, taps = Ints(thread_scratch(scratch, thread)), sweep.rows.taps * sweep.columns.taps
    across, results = -(-channels // PANEL), stack(_RESULTS)
    for job in range(lo, hi):
        first, channel = job // across * pitch, job % across * PANEL
        count, width = min(pitch, pixels - first), min(PANEL, channels - channel)
        if job == lo or channel == 0:
            locate(sweep, first, count, table, pitch)
        for pixel in range(first, first + count, SHORT_TILE):
            for half in range(0, width, LANES):
                source = table + (pixel - first), pitch, taps, channel + half
                panel, sums = weights + channel * taps * size + half, results + half // LANES
                if width - half >= LANES:
                    _sum_any_size(size, source, panel, LANES, sums)
                else:
                    _sum_any_size(size, source, panel, width - half, sums)
            target, height = y + pixel * y_stride + channel, min(SHORT_TILE, pixels - pixel)
            finish_tile(results, target, y_stride, height, width, shifted(epilogue, pixel, channel))
            activate_late(target, y_stride, height, width, epilogue.activation)


_Source = tuple[Ints, int, int, int]
"""A table, its pitch and its taps, and the first channel to read."""


@inline
def _sum_any_size(size: int, source: _Source, panel: Floats, count: int, results: Vectors) -> None:
    """Each size has its own code, in which the sums are registers."""
    if size == 2:
        _sum_tile(2, source, panel, count, results)
    elif LANES == 4 or size == 4:
        _sum_tile(4, source, panel, count, results)
    else:
        _sum_tile(8, source, panel, count, results)


@inline
def _sum_tile(size: int, source: _Source, panel: Floats, count: int, results: Vectors) -> None:
    """Set every other one of `results`, as many pixels at a time as the registers hold."""
    table, pitch, taps, channel = source
    sums, height = stack(_SUMS), min(SHORT_TILE, _SUMS // size)
    for first in range(0, SHORT_TILE, height):
        for i in range(height * size):
            sums[i] = splat(0.0)
        for tap in range(taps):
            for row in range(height):
                x = load(Floats(table[tap * pitch + first + row]) + channel, count)
                for turn in range(size):
                    w = load(panel + (tap * size + turn) * PANEL)
                    sums[row * size + turn] = fma(x, w, sums[row * size + turn])
        for row in range(height):
            own_sums = sums + row * size
            _fold(own_sums, 4, size)
            _fold(own_sums, 2, size)
            _fold(own_sums, 1, size)
            results[2 * (first + row)] = own_sums[0]


@inline
def _fold(sums: Vectors, bit: int, size: int) -> None:
    """Add the sums of the turns that have this bit to those that do not."""
    for turn in range(bit if bit < size else 0):
        sums[turn] += swap_lanes(sums[turn + bit], bit)

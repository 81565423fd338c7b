"""Convolution in which each channel has one filter of its own, so that lanes are channels."""

from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.spatial.windows import Window, WindowGrid
from flowrt_kernels.simd.compiler.kernel import inline, kernel
from flowrt_kernels.simd.compiler.language import (
    LANES,
    Floats,
    Ints,
    address_of,
    fma,
    load,
    splat,
    stack,
)
from flowrt_kernels.simd.kernels.convolution import sliding
from flowrt_kernels.simd.kernels.convolution.windows import (
    SlidingWindows,
    all_are,
    axes_of,
    block_pixels,
    channels_last,
    locate,
    table_scratch,
)
from flowrt_kernels.simd.kernels.pointwise.activation import activate_late
from flowrt_kernels.simd.kernels.products.gemm import EpilogueViews, Packed, pack
from flowrt_kernels.simd.kernels.products.panel import (
    PANEL,
    SHORT_TILE,
    Epilogue,
    finish_tile,
    shifted,
)
from flowrt_kernels.simd.runtime.tape import Scratch, Tape, thread_scratch
from flowrt_kernels.simd.runtime.view import View

# A block's results are still in the 32 KiB first-level cache when the activation returns to them.
_BLOCK_FLOATS = 4096
_SUMS = 2 * SHORT_TILE


def pack_depthwise(w: Array) -> Packed:
    return pack(w.reshape(len(w), -1).T)


def convolve_depthwise(
    skips_padding: bool,
    tape: Tape,
    x: View,
    y: View,
    weights: Packed,
    window: Window,
    grid: WindowGrid,
    zeros: View,
    epilogue: EpilogueViews,
) -> None:
    """Fill the channels-last `y`. `zeros` is as long as a pixel."""
    x, taps, channels = channels_last(tape, x), weights.depth, weights.columns
    bias, residual, _, activation = epilogue
    if skips_padding and residual is None and channels % LANES == 0 and sliding.suits(window):
        sliding.slide(tape, x, y, window, grid, sliding.Stage(weights, bias, activation))
        return
    pixels, height = y.size // channels, block_pixels(taps, _BLOCK_FLOATS // channels)
    tape.call(
        _depthwise,
        -(-pixels // height),
        (x, zeros, x.strides[0], axes_of(x, window, grid)),
        (tape.constant(weights.panels), y, y.strides[-1], pixels, channels, skips_padding),
        (table_scratch(tape, taps, height), height, epilogue),
        work=y.size * (1 + taps // LANES),
    )


@kernel
def _depthwise(
    lo: int,
    hi: int,
    thread: int,
    sweep: SlidingWindows,
    weights: Floats,
    y: Floats,
    y_stride: int,
    pixels: int,
    channels: int,
    skips_padding: bool,
    scratch: Scratch,
    pitch: int,
    epilogue: Epilogue,
) -> None:
    """A job is a block of `pitch` pixels."""
    table, taps = Ints(thread_scratch(scratch, thread)), sweep.rows.taps * sweep.columns.taps
    skipped = address_of(sweep.padding) if skips_padding else 0
    for first in range(lo * pitch, hi * pitch, pitch):
        count = min(pitch, pixels - first)
        locate(sweep, first, count, table, pitch)
        for pixel in range(first, first + count, SHORT_TILE):
            height = min(SHORT_TILE, pixels - pixel)
            for channel in range(0, channels, PANEL):
                source = table + (pixel - first), pitch, taps, channel, skipped
                panel, target = weights + channel * taps, y + pixel * y_stride + channel
                part, width = shifted(epilogue, pixel, channel), channels - channel
                if width >= PANEL and height == SHORT_TILE:
                    _tile(source, panel, target, y_stride, SHORT_TILE, PANEL, part)
                elif width == LANES:
                    _tile(source, panel, target, y_stride, height, LANES, part)
                else:
                    _tile(source, panel, target, y_stride, height, min(width, PANEL), part)
        activate_late(y + first * y_stride, y_stride, count, channels, epilogue.activation)


@inline
def _tile(
    source: tuple[Ints, int, int, int, int],
    panel: Floats,
    target: Floats,
    stride: int,
    height: int,
    width: int,
    epilogue: Epilogue,
) -> None:
    table, pitch, taps, channel, skipped = source
    sums, result = stack(_SUMS), stack(_SUMS)
    for i in range(_SUMS):
        sums[i] = splat(0.0)
    for _ in range(taps):
        if all_are(skipped, table, SHORT_TILE):
            table, panel = table + pitch, panel + PANEL
            continue
        left, right = load(panel), load(panel + LANES)
        for row in range(SHORT_TILE):
            cell = Floats(table[row]) + channel
            sums[2 * row] = fma(load(cell, width), left, sums[2 * row])
            sums[2 * row + 1] = fma(load(cell + LANES, width - LANES), right, sums[2 * row + 1])
        table, panel = table + pitch, panel + PANEL
    for i in range(_SUMS):
        result[i] = sums[i]
    finish_tile(result, target, stride, height, width, epilogue)

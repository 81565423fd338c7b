"""Integer convolution in which each channel has one filter of its own, so lanes are channels.

A product instruction sums the items of a lane's word. So each row of the input is first copied
into words that hold a cell and its neighbours to the left: four of 8 bits, or two of 16.
One instruction then does that many taps.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.quantization.products import INT32
from flowrt_kernels.ops.spatial.windows import Window, WindowGrid
from flowrt_kernels.simd.compiler.integers import (
    HAS_BYTE_PRODUCTS,
    ByteVector,
    Int16Vector,
    Int32Vector,
    Int32Vectors,
    add_byte_products,
    add_int16_products,
    load_integers,
)
from flowrt_kernels.simd.compiler.kernel import inline, kernel
from flowrt_kernels.simd.compiler.language import LANES, Int32s, stack
from flowrt_kernels.simd.kernels.products.panel import PANEL
from flowrt_kernels.simd.kernels.quantized.patches import CodeWindows, code_windows, unsigned_zero
from flowrt_kernels.simd.kernels.quantized.requantize import Output, OutputViews, store_tile
from flowrt_kernels.simd.runtime import memory
from flowrt_kernels.simd.runtime.tape import Scratch, Tape, thread_scratch
from flowrt_kernels.simd.runtime.view import View

# A job takes this many rows and columns of the result. For a 3x3 kernel, the three copied rows
# and the sums of one then fill half of a 32 KiB first-level cache.
_BAND, _STRIP = 16, 32
_PIXELS = 4
_SUMS, _STRIP_SUMS = 2 * _PIXELS, 2 * _STRIP

# Windows that are spread over more cells than this go to `direct`, which copies only their taps.
_MOST_COPIED_CELLS = 16_384


@dataclass(frozen=True, slots=True)
class PackedTaps:
    """For each panel of channels: words of `bits`-bit weights, and then each channel's `-sum`."""

    panels: Array
    bits: int


def is_depthwise(w: Array, window: Window, groups: int) -> bool:
    rows, columns = (1, *window.spans)[-2:]
    cells = rows * (columns + _STRIP * window.strides[-1])
    return w.shape[:2] == (groups, 1) and groups > 1 and cells <= _MOST_COPIED_CELLS


def pack_depthwise(w: Array, zero: Array) -> PackedTaps:
    """The weights lose their zero points here. A row's taps go from right to left."""
    channels, taps = len(w), w.shape[-1]
    centered = w.reshape(channels, -1, taps).astype(np.int16) - zero.reshape(-1, 1, 1)
    fits_bytes = HAS_BYTE_PRODUCTS and np.array_equal(centered, centered.astype(np.int8))
    item = np.dtype(np.int8 if fits_bytes else np.int16)
    width = memory.round_up(channels, PANEL)
    items = np.zeros((width, centered.shape[1], memory.round_up(taps, 4 // item.itemsize)), item)
    items[:channels, :, :taps] = centered[..., ::-1]
    words = np.column_stack([items.view(INT32).reshape(width, -1), -items.sum((1, 2), INT32)])
    panels = memory.aligned(words.size, INT32)
    panels[:] = words.reshape(width // PANEL, PANEL, -1).transpose(0, 2, 1).ravel()
    return PackedTaps(panels, 8 * item.itemsize)


def convolve_depthwise(
    weights: PackedTaps,
    tape: Tape,
    x: View,
    zero: View | None,
    window: Window,
    grid: WindowGrid,
    bias: View | None,
    output: OutputViews,
) -> None:
    (batch, channels), (rows, columns) = x.shape[:2], (1, *grid.output)[-2:]
    bands, strips, spans = -(-rows // _BAND), -(-columns // _STRIP), (1, *window.spans)[-2:]
    cells = memory.round_up(-(-columns // strips), _PIXELS) * window.strides[-1] + spans[1]
    tape.call(
        _depthwise,
        batch * bands * strips * -(-channels // PANEL),
        (code_windows(x, zero, window, grid), channels, bands, strips),
        (tape.constant(weights.panels), weights.bits, bias, output.arguments),
        (tape.scratch(spans[0] * cells * PANEL), cells),
        work=output.result.size + x.size // 2,
    )


class _Ring(NamedTuple):
    """The copies of the last `rows` rows of the input. A row is two vectors for each cell."""

    words: Int32Vectors
    rows: int
    cells: int
    bits: int


@kernel
def _depthwise(
    lo: int,
    hi: int,
    thread: int,
    windows: CodeWindows,
    channels: int,
    bands: int,
    strips: int,
    weights: Int32s,
    bits: int,
    bias: Int32s,
    output: Output,
    scratch: Scratch,
    cells: int,
) -> None:
    """A job is one panel of channels, in one band of rows and one strip of columns."""
    rows, columns, across = windows.rows, windows.columns, -(-channels // PANEL)
    span, words = (rows.taps - 1) * rows.dilation + 1, rows.taps * -(-columns.taps * bits // 32)
    ring = _Ring(Int32Vectors(thread_scratch(scratch, thread)), span, cells, bits)
    sums, zero = Int32Vectors(stack(_STRIP_SUMS)), unsigned_zero(windows)
    for job in range(lo, hi):
        channel, strip = job % across * PANEL, job // across % strips
        band, image = job // (across * strips) % bands, job // (across * strips * bands)
        first = columns.windows * strip // strips
        count, width = columns.windows * (strip + 1) // strips - first, channels - channel
        panel, width = weights + channel * (words + 1), min(width, PANEL)
        left = load_integers(panel + words * PANEL) * zero
        right = load_integers(panel + words * PANEL + LANES) * zero
        if bias:
            left += load_integers(bias + channel, width)
            right += load_integers(bias + channel + LANES, width - LANES)
        copied = 0
        for row in range(rows.windows * band // bands, rows.windows * (band + 1) // bands):
            top = row * rows.stride
            for y in range(max(copied, top), top + span):
                offset = image * windows.image_step + (y - rows.before) * rows.step + channel
                is_inside, target = (
                    0 <= y - rows.before < rows.size,
                    ring.words + y % span * 2 * cells,
                )
                _copy_row(windows, offset, is_inside, first, count, width, bits, target)
            copied = top + span
            if bits == 8:
                _sum_row(8, windows, ring, top % span, count, panel, left, right, sums)
            else:
                _sum_row(16, windows, ring, top % span, count, panel, left, right, sums)
            pixel = (image * rows.windows + row) * columns.windows + first
            store_tile(sums, output, pixel, channel, count, width)


@inline
def _copy_row(
    windows: CodeWindows,
    offset: int,
    is_inside: bool,
    first: int,
    count: int,
    width: int,
    bits: int,
    target: Int32Vectors,
) -> None:
    """The words for `count` windows. Each is the one a tap before, with a new cell shifted in."""
    columns, flip, padding = windows.columns, windows.flip, Int32Vector(unsigned_zero(windows))
    start, gap = first * columns.stride - columns.before, columns.dilation
    cells = (count - 1) * columns.stride + (columns.taps - 1) * gap + 1
    size = columns.size if is_inside else 0
    # Lanes past `width` meet weights of zero, so they may be read wherever the buffer has them.
    farthest = offset + max((size - 1) * columns.step, 0)
    readable = windows.extent - farthest
    for phase in range(min(gap, cells)):
        left = right = padding
        at, source = phase, windows.x + offset + (start + phase) * columns.step
        while at < cells:
            left, right = left << bits, right << bits
            if not 0 <= start + at < size:
                left, right = left | padding, right | padding
            elif readable >= PANEL:
                left |= load_integers(source) ^ flip
                right |= load_integers(source + LANES) ^ flip
            else:
                left |= load_integers(source, width) ^ flip
                right |= load_integers(source + LANES, width - LANES) ^ flip
            target[2 * at], target[2 * at + 1] = left, right
            at, source = at + gap, source + gap * columns.step


@inline
def _sum_row(
    bits: int,
    windows: CodeWindows,
    ring: _Ring,
    top: int,
    count: int,
    panel: Int32s,
    left: Int32Vector,
    right: Int32Vector,
    result: Int32Vectors,
) -> None:
    rows, columns = windows.rows, windows.columns
    sums = Int32Vectors(stack(_SUMS))
    for first in range(0, count, _PIXELS):
        for pixel in range(_PIXELS):
            sums[2 * pixel], sums[2 * pixel + 1] = left, right
        weights, slot = panel, top
        for _ in range(rows.taps):
            line, tap = ring.words + 2 * (slot * ring.cells + first * columns.stride), columns.taps
            while tap > 0:
                cell = line + 2 * (tap - 1) * columns.dilation
                low, high = load_integers(weights), load_integers(weights + LANES)
                for pixel in range(_PIXELS):
                    sums[2 * pixel] = _add_products(bits, sums[2 * pixel], cell[0], low)
                    sums[2 * pixel + 1] = _add_products(bits, sums[2 * pixel + 1], cell[1], high)
                    cell += 2 * columns.stride
                weights, tap = weights + PANEL, tap - 32 // bits
            slot += rows.dilation
            slot -= ring.rows if slot >= ring.rows else 0
        for i in range(_SUMS):
            result[2 * first + i] = sums[i]


@inline
def _add_products(bits: int, sums: Int32Vector, a: Int32Vector, b: Int32Vector) -> Int32Vector:
    if HAS_BYTE_PRODUCTS and bits == 8:
        return add_byte_products(sums, ByteVector(a), ByteVector(b))
    return add_int16_products(sums, Int16Vector(a), Int16Vector(b))

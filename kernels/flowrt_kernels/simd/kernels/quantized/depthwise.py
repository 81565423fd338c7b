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
from flowrt_kernels.simd.compiler.language import LANES, Int32s, pinned, prefetch_near, stack
from flowrt_kernels.simd.kernels.products.panel import PANEL
from flowrt_kernels.simd.kernels.quantized.patches import CodeWindows, code_windows, unsigned_zero
from flowrt_kernels.simd.kernels.quantized.requantize import (
    Output,
    OutputViews,
    prefetch_output,
    store_tile,
)
from flowrt_kernels.simd.runtime import memory
from flowrt_kernels.simd.runtime.tape import Scratch, Tape, thread_scratch
from flowrt_kernels.simd.runtime.view import View

# A job takes this many rows and columns of the result. For a 3x3 kernel, the three copied rows
# and the sums of one then fill half of a 32 KiB first-level cache.
_BAND, _STRIP = 16, 32
_PIXELS = 4
_SUMS, _STRIP_SUMS = 2 * _PIXELS, 2 * _STRIP

# The usual kernel, of three by three, gets unrolled code.
_BITS, _WORDS_OF_THREE = (8, 1) if HAS_BYTE_PRODUCTS else (16, 2)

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


def pack_depthwise(centered: Array) -> PackedTaps:
    """Pack [channels, rows, taps], less their zero points. A row's taps go from right to left."""
    channels, _, taps = centered.shape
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
    spans = (1, *window.spans)[-2:]
    bands, strips = -(-rows // _BAND), -(-columns // (_STRIP if spans[0] <= 3 else _STRIP // 2))
    halved = int(window.strides[-1] % 2 == 0 and window.dilations[-1] == 1)
    cells = (
        memory.round_up(-(-columns // strips), _PIXELS) * window.strides[-1] + spans[1] >> halved
    )
    tape.call(
        _depthwise,
        batch * bands * strips * -(-channels // PANEL),
        (code_windows(x, zero, window, grid), channels, bands, strips),
        (tape.constant(weights.panels), weights.bits, bias, output.arguments),
        (tape.scratch(spans[0] * cells * PANEL), cells, halved),
        work=output.result.size + x.size // 2,
    )


class _Ring(NamedTuple):
    """The copies of the last `rows` rows of the input. Each has `cells` words of two vectors.

    With an even stride, every other word may go unread. If `halved` is 1, those are left out.
    """

    words: Int32Vectors
    rows: int
    cells: int
    halved: int


class _Strip(NamedTuple):
    """Some `cells` of a row, from `start` on, of which `width` channels are wanted."""

    start: int
    cells: int
    width: int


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
    halved: int,
) -> None:
    """A job is one panel of channels, in one band of rows and one strip of columns."""
    rows, columns, across = windows.rows, windows.columns, -(-channels // PANEL)
    span, row_words = (rows.taps - 1) * rows.dilation + 1, -(-columns.taps * bits // 32)
    ring = _Ring(Int32Vectors(thread_scratch(scratch, thread)), span, cells, halved)
    sums, zero = Int32Vectors(stack(_STRIP_SUMS)), unsigned_zero(windows)
    words = rows.taps * row_words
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
        # Halved cells are taken in pairs, the last of which ends with the last tap.
        reach = (count - 1) * columns.stride + (columns.taps - 1) * columns.dilation + 1
        spare = reach & halved
        part = _Strip(first * columns.stride - columns.before - spare, reach + spare, width)
        copied, oldest = -rows.before, 0
        for row in range(rows.windows * band // bands, rows.windows * (band + 1) // bands):
            top = row * rows.stride - rows.before
            pixel = (image * rows.windows + row) * columns.windows + first
            prefetch_output(output, pixel, channel, count)
            for y in range(max(copied, top), top + span):
                offset = image * windows.image_step + y * rows.step + channel
                target = ring.words + 2 * oldest * cells
                if not 0 <= y < rows.size:
                    for at in range(2 * (part.cells >> halved)):
                        target[at] = Int32Vector(zero * (0x01010101 if bits == 8 else 0x00010001))
                elif halved:
                    _copy_row(True, bits, windows, offset, part, target)
                else:
                    _copy_row(False, bits, windows, offset, part, target)
                oldest = oldest + 1 if oldest + 1 < span else 0
            copied, operands = top + span, (ring, oldest, count, panel, left, right)
            if bits == _BITS and rows.taps == 3 and row_words == _WORDS_OF_THREE:
                _sum_row(_BITS, 3, _WORDS_OF_THREE, windows, operands, sums)
            elif bits == 8:
                _sum_row(8, rows.taps, row_words, windows, operands, sums)
            else:
                _sum_row(16, rows.taps, row_words, windows, operands, sums)
            store_tile(sums, output, pixel, channel, count, width)


@inline
def _copy_row(
    halved: bool, bits: int, windows: CodeWindows, offset: int, strip: _Strip, target: Int32Vectors
) -> None:
    """Each word is the one a tap before it, with a new cell shifted in."""
    columns, flip, padding = windows.columns, windows.flip, Int32Vector(unsigned_zero(windows))
    start, cells, width = strip
    gap, shift = (1, 1) if halved else (columns.dilation, 0)
    # Lanes past `width` meet weights of zero, so they may be read wherever the buffer has them.
    is_whole = offset + max((columns.size - 1) * columns.step, 0) + PANEL <= windows.extent
    end, step = min(cells, columns.size - start) - shift if is_whole else 0, gap * columns.step
    for phase in range(min(gap, cells)):
        left = right = padding
        at, source = phase, windows.x + offset + (start + phase) * columns.step
        while at < cells:
            word = target + 2 * (at >> shift)
            if -start <= at < end and not at & shift:
                while at < end:
                    for _ in range(1 + shift):
                        prefetch_near(source + windows.rows.step)
                        left = left << bits | load_integers(source) ^ flip
                        right = right << bits | load_integers(source + LANES) ^ flip
                        at, source = at + gap, source + step
                    word[0], word[1] = left, right
                    word += 2 * gap
                continue
            low = high = padding
            if 0 <= start + at < columns.size:
                low = load_integers(source, width) ^ flip
                high = load_integers(source + LANES, width - LANES) ^ flip
            left, right = left << bits | low, right << bits | high
            word[0], word[1] = left, right
            at, source = at + gap, source + step


@inline
def _sum_row(
    bits: int,
    tap_rows: int,
    row_words: int,
    windows: CodeWindows,
    operands: tuple[_Ring, int, int, Int32s, Int32Vector, Int32Vector],
    result: Int32Vectors,
) -> None:
    ring, top, count, panel, left, right = operands
    columns, sums = windows.columns, Int32Vectors(stack(_SUMS))
    last = 2 * ((columns.taps - 1) * columns.dilation >> ring.halved)
    back = 2 * (32 // bits * columns.dilation >> ring.halved)
    step = 2 * (columns.stride >> ring.halved)
    for first in range(0, count, _PIXELS):
        for pixel in range(_PIXELS):
            sums[2 * pixel], sums[2 * pixel + 1] = left, right
        weights, slot = panel, top
        for _ in range(tap_rows):
            cells = ring.words + 2 * slot * ring.cells + first * step + last
            for _ in range(row_words):
                cell = pinned(cells)
                low, high = load_integers(weights), load_integers(weights + LANES)
                for pixel in range(_PIXELS):
                    sums[2 * pixel] = _add_products(bits, sums[2 * pixel], cell[0], low)
                    sums[2 * pixel + 1] = _add_products(bits, sums[2 * pixel + 1], cell[1], high)
                    cell += step
                weights, cells = weights + PANEL, cells - back
            slot += windows.rows.dilation
            slot -= ring.rows if slot >= ring.rows else 0
        for i in range(_SUMS):
            result[2 * first + i] = sums[i]


@inline
def _add_products(bits: int, sums: Int32Vector, a: Int32Vector, b: Int32Vector) -> Int32Vector:
    if HAS_BYTE_PRODUCTS and bits == 8:
        return add_byte_products(sums, ByteVector(a), ByteVector(b))
    return add_int16_products(sums, Int16Vector(a), Int16Vector(b))

"""The usual depthwise convolutions, 3x3 and 5x5 from codes to codes, worked out in registers.

A vector of bytes is never widened. Its channel `4 * i + j` is summed in lane `i` of the vector
`j` of four, and shifts put the codes back in order. A word holds four rows of one column, and the
kernel walks along a line, adding each column to all the windows that it lies in.
"""

from typing import NamedTuple

import numpy as np

from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.quantization.products import INT32
from flowrt_kernels.ops.spatial.windows import Window, WindowGrid
from flowrt_kernels.simd.compiler.integers import (
    HAS_BYTE_PRODUCTS,
    ByteVector,
    Int32Vector,
    Int32Vectors,
    add_byte_products,
    load_bytes,
    store_bytes,
    to_floats,
)
from flowrt_kernels.simd.compiler.kernel import inline, kernel
from flowrt_kernels.simd.compiler.language import (
    LANES,
    Bytes,
    Floats,
    Int32s,
    Ints,
    Vectors,
    address_of,
    load_strided,
    prefetch_near,
    stack,
)
from flowrt_kernels.simd.kernels.convolution.windows import Axis
from flowrt_kernels.simd.kernels.quantized.patches import CodeWindows, code_windows, unsigned_zero
from flowrt_kernels.simd.kernels.quantized.requantize import Encoding, Output, OutputViews, encode
from flowrt_kernels.simd.kernels.quantized.tile import VECTOR_BYTES
from flowrt_kernels.simd.runtime import memory
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import View

_BAND = 7
_MOST_SIDE = 5
_SUMS = 4 * _MOST_SIDE


def pack_small_depthwise(centered: Array, window: Window) -> Array | None:
    """For each panel, the words of [rows / 4, columns] and then `-sum`. None if unsuited."""
    is_square = window.kernel in ((3, 3), (5, 5)) and window.dilations[-1] == 1
    if not (HAS_BYTE_PRODUCTS and is_square and window.strides[-1] <= 2):
        return None
    if not np.array_equal(centered, centered.astype(np.int8)):
        return None
    channels, side = centered.shape[:2]
    starts = [_first_channel(at, channels) for at in range(-(-channels // VECTOR_BYTES))]
    order = np.add.outer(starts, np.arange(VECTOR_BYTES).reshape(LANES, 4).T.ravel())
    items = np.zeros((*order.shape, side, memory.round_up(side, 4)), np.int8)
    items[..., :side] = centered.transpose(0, 2, 1).take(order, 0, mode="clip")
    words = items.view(INT32).transpose(0, 3, 2, 1).reshape(len(starts), -1, VECTOR_BYTES)
    words = np.concatenate([words, -items.sum((2, 3), INT32)[:, None]], axis=1)
    panels = memory.aligned(words.size, INT32)
    panels[:] = words.ravel()
    return panels


@inline
def _first_channel(panel: int, channels: int) -> int:
    """The last panel overlaps the one before it, so that its vectors are whole."""
    return max(min(panel * VECTOR_BYTES, channels - VECTOR_BYTES), 0)


def convolve_small_depthwise(
    weights: Array,
    tape: Tape,
    x: View,
    zero: View | None,
    window: Window,
    grid: WindowGrid,
    bias: View | None,
    output: OutputViews,
) -> None:
    """The output must be codes, with no residual."""
    (batch, channels), bands = x.shape[:2], -(-grid.output[0] // _BAND)
    tape.call(
        _small_depthwise,
        batch * bands * -(-channels // VECTOR_BYTES),
        (code_windows(x, zero, window, grid), channels, bands),
        (tape.constant(weights), bias, output.arguments),
        work=output.result.size,
    )


class _Line(NamedTuple):
    """What one line of the result is made from, in `width` channels."""

    rows: Ints  # The address of each row of the windows, or 0 if it is padding.
    ahead: Bytes  # A row that the next line needs.
    padding: Bytes
    flip: int
    columns: Axis
    width: int
    panel: Int32Vectors
    initial: Int32Vectors
    factors: Vectors
    output: Output
    target: Bytes


@kernel
def _small_depthwise(
    lo: int,
    hi: int,
    thread: int,
    windows: CodeWindows,
    channels: int,
    bands: int,
    weights: Int32s,
    bias: Int32s,
    output: Output,
) -> None:
    """A job is one panel of channels in one band of rows."""
    rows, columns, across = windows.rows, windows.columns, -(-channels // VECTOR_BYTES)
    words, width = 4 * columns.taps * -(-rows.taps // 4), min(channels, VECTOR_BYTES)
    initial, factors, padding = Int32Vectors(stack(4)), stack(4), Bytes(stack(1))
    lines, zero = Ints(stack(_MOST_SIDE)), unsigned_zero(windows)
    store_bytes(padding, ByteVector(zero ^ windows.flip))
    for job in range(lo, hi):
        channel = _first_channel(job % across, channels)
        panel = Int32Vectors(weights) + job % across * (words + 4)
        band, image = job // across % bands, job // (across * bands)
        for j in range(4):
            count = (width - j + 3) // 4
            factors[j] = load_strided(output.factors + channel + j, 4, count)
            initial[j] = panel[words + j] * zero
            if bias:
                initial[j] += Int32Vector(load_strided(Floats(bias + channel + j), 4, count))
        for row in range(rows.windows * band // bands, rows.windows * (band + 1) // bands):
            start = windows.x + image * windows.image_step + channel
            for i in range(rows.taps):
                y = row * rows.stride + i * rows.dilation - rows.before
                lines[i] = address_of(start + y * rows.step) if 0 <= y < rows.size else 0
            target = output.result + (image * rows.windows + row) * columns.windows * output.stride
            ahead = start + (y + rows.stride) * rows.step
            line = _Line(
                lines,
                ahead,
                padding,
                windows.flip,
                columns,
                width,
                panel,
                initial,
                factors,
                output,
                target + channel,
            )
            if rows.taps == 3 and columns.stride == 1:
                _walk_line(3, 1, line)
            elif rows.taps == 3:
                _walk_line(3, 2, line)
            elif columns.stride == 1:
                _walk_line(5, 1, line)
            else:
                _walk_line(5, 2, line)


@inline
def _walk_line(side: int, stride: int, line: _Line) -> None:
    """The windows that a column lies in take turns at four registers each.

    The turns are written out, so that no sum ever moves.
    """
    turns, sums = -(-side // stride), Int32Vectors(stack(_SUMS))
    for i in range(4 * turns):
        sums[i] = line.initial[i % 4]
    pixel = 1 - turns
    while _step(side, stride, 0, pixel, line, sums) and _step(
        side, stride, 1, pixel + 1, line, sums
    ):
        if turns > 2 and not _step(side, stride, 2, pixel + 2, line, sums):
            break
        if turns > 3 and not _step(side, stride, 3, pixel + 3, line, sums):
            break
        if turns > 4 and not _step(side, stride, 4, pixel + 4, line, sums):
            break
        pixel += turns


@inline
def _step(side: int, stride: int, turn: int, pixel: int, line: _Line, sums: Int32Vectors) -> bool:
    """Read the last `stride` columns of a pixel's window, and store it. False ends the line."""
    turns, columns = -(-side // stride), line.columns
    cells, words = Int32Vectors(stack(_MOST_SIDE)), Int32Vectors(stack(8))
    for tap in range(side - stride, side):
        cell = pixel * stride + tap - columns.before
        is_inside, offset = (cell >= 0) & (cell < columns.size), cell * columns.step
        for i in range(side):
            source = (
                Bytes(line.rows[i]) + offset if is_inside & (line.rows[i] != 0) else line.padding
            )
            cells[i] = Int32Vector(load_bytes(source, line.width) ^ line.flip)
        prefetch_near(line.ahead + offset)
        _interleave(side, cells, words)
        for later in range(turns):
            window = sums + 4 * ((turn + later) % turns)
            for group in range(-(-side // 4) if tap >= later * stride else 0):
                taps = line.panel + 4 * (group * side + tap - later * stride)
                for j in range(4):
                    codes = ByteVector(words[4 * group + j])
                    window[j] = add_byte_products(window[j], codes, ByteVector(taps[j]))
    if pixel >= 0:
        codes = _codes(sums + 4 * turn, line.factors, line.output)
        store_bytes(line.target + pixel * line.output.stride, codes, line.width)
    for j in range(4):
        sums[4 * turn + j] = line.initial[j]
    return pixel + 1 < columns.windows


@inline
def _interleave(side: int, rows: Int32Vectors, words: Int32Vectors) -> None:
    """Byte `j` of each row's lane goes to `words[j]`. Past the last row, any byte will do."""
    even, odd = _join(rows[0], rows[1] << 8, 8), _join(rows[0] >> 8, rows[1], 8)
    next_even, next_odd = rows[2], rows[2] >> 8
    if side > 3:
        next_even, next_odd = _join(next_even, rows[3] << 8, 8), _join(next_odd, rows[3], 8)
        for j in range(4):
            words[4 + j] = rows[4] >> 8 * j
    words[0], words[2] = _join(even, next_even << 16, 16), _join(even >> 16, next_even, 16)
    words[1], words[3] = _join(odd, next_odd << 16, 16), _join(odd >> 16, next_odd, 16)


@inline
def _join(even: Int32Vector, odd: Int32Vector, bits: int) -> Int32Vector:
    """Fields of 8 or 16 `bits`, from each vector in turn."""
    mask = 0x00FF_00FF if bits == 8 else 0x0000_FFFF
    return even & mask | odd & ~mask


@inline
def _codes(sums: Int32Vectors, factors: Vectors, output: Output) -> ByteVector:
    """The zero point is added last, to all the bytes at once."""
    zero, low, high = output.encoding
    steps = Int32Vectors(stack(4))
    for j in range(4):
        steps[j] = encode(to_floats(sums[j]) * factors[j], Encoding(0, low, high))
    first, second = _join(steps[0], steps[1] << 8, 8), _join(steps[2], steps[3] << 8, 8)
    return ByteVector(_join(first, second << 16, 16)) + zero

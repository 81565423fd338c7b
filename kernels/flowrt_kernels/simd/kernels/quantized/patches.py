"""Copies the windows of channels-last images into rows of unsigned codes, a few at a time.

A copy moves a vector of codes in the time that the tile multiplies four, so it costs little. It
leaves the tile nothing to know of borders, strides, signs or channels that fill no whole word.
"""

from typing import NamedTuple

from flowrt_kernels.ops.spatial.windows import Window, WindowGrid
from flowrt_kernels.simd.compiler.integers import ByteVector, load_bytes, store_bytes
from flowrt_kernels.simd.compiler.kernel import inline, noinline
from flowrt_kernels.simd.compiler.language import Bytes, Ints, address_of, pinned
from flowrt_kernels.simd.kernels.convolution.windows import Axis, axes_of
from flowrt_kernels.simd.kernels.quantized.requantize import sign_flip
from flowrt_kernels.simd.kernels.quantized.tile import VECTOR_BYTES, CodeRows
from flowrt_kernels.simd.runtime.tape import Argument
from flowrt_kernels.simd.runtime.view import View


class CodeWindows(NamedTuple):
    """Windows over a batch of images, in whose buffer `extent` bytes can be read from `x` on."""

    x: Bytes
    extent: int
    zero: Bytes
    flip: int
    image_step: int
    rows: Axis
    columns: Axis


def code_windows(x: View, zero: View | None, window: Window, grid: WindowGrid) -> Argument:
    extent = x.buffer.size - x.offset
    return x, extent, zero, sign_flip(x.dtype), x.strides[0], axes_of(x, window, grid)


@inline
def unsigned_zero(windows: CodeWindows) -> int:
    return (windows.zero[0] if windows.zero else 0) ^ windows.flip


@noinline
def copy_patches(
    windows: CodeWindows, channel: int, channels: int, first: int, count: int, patches: CodeRows
) -> None:
    """Give `count` pixels from `first` on a row each: these `channels` of each tap in turn.

    Whole vectors are written, and the next tap overwrites what was too much.
    """
    rows, columns, length = windows.rows, windows.columns, windows.columns.taps * channels
    line, column = first // columns.windows, first % columns.windows
    image, row = line // rows.windows, line % rows.windows
    is_dense, target = columns.step * columns.dilation == channels, patches.start
    while count:
        # Pixels go together if none of their taps lie past the ends of the line.
        cell = column * columns.stride - columns.before
        room = columns.size - 1 - cell - (columns.taps - 1) * columns.dilation
        begin, end, pixels = 0, columns.taps, 1
        if cell < 0:
            begin = min(-(cell // columns.dilation), end)
        if room < 0:
            end = max(end + room // columns.dilation, begin)
        elif cell >= 0:
            pixels = min(count, columns.windows - column, room // columns.stride + 1)
        joined = max(end - begin, 1) if is_dense else 1
        for i in range(rows.taps):
            y = row * rows.stride + i * rows.dilation - rows.before
            start, place = image * windows.image_step + y * rows.step + channel, target + i * length
            if not 0 <= y < rows.size:
                _fill(place, patches, pixels, length)
                continue
            _fill(place, patches, 1, begin * channels)
            j = begin
            while j < end:
                offset = start + (cell + j * columns.dilation) * columns.step
                _copy(windows, offset, place + j * channels, patches, pixels, joined * channels)
                j += joined
            _fill(place + end * channels, patches, 1, length - end * channels)
        target, count, column = target + pixels * patches.pitch, count - pixels, column + pixels
        if column == columns.windows:
            column, row = 0, row + 1
            if row == rows.windows:
                image, row = image + 1, 0


@inline
def _copy(
    windows: CodeWindows, offset: int, target: Bytes, patches: CodeRows, pixels: int, length: int
) -> None:
    """The loops are short, and `pinned` keeps the optimizer from unrolling them at great cost."""
    step, flip = windows.columns.stride * windows.columns.step, windows.flip
    source, pitch = windows.x + offset, patches.pitch
    if offset + max((pixels - 1) * step, 0) + length + VECTOR_BYTES > windows.extent:
        for _ in range(pixels):
            readable = address_of(windows.x) + windows.extent - address_of(source)
            for at in range(0, length, VECTOR_BYTES):
                store_bytes(target + at, load_bytes(pinned(source + at), readable - at) ^ flip)
            source, target = source + step, target + pitch
    elif length <= 16:
        _copy_short(2, source, step, target, pitch, pixels, flip)
    elif length <= 24 < VECTOR_BYTES:
        _copy_short(3, source, step, target, pitch, pixels, flip)
    else:
        for _ in range(pixels):
            for at in range(0, length, VECTOR_BYTES):
                store_bytes(target + at, load_bytes(pinned(source + at)) ^ flip)
            source, target = source + step, target + pitch


@inline
def _copy_short(
    moves: int, source: Bytes, step: int, target: Bytes, pitch: int, pixels: int, flip: int
) -> None:
    """Eight bytes at a time, since a whole vector would nearly always cross a cache line."""
    for _ in range(pixels):
        for at in range(moves):
            Ints(target)[at] = Ints(source)[at] ^ flip * 0x0101_0101_0101_0101
        source, target = pinned(source + step), pinned(target + pitch)


@inline
def _fill(target: Bytes, patches: CodeRows, pixels: int, length: int) -> None:
    for pixel in range(pixels):
        for at in range(0, length, VECTOR_BYTES):
            store_bytes(pinned(target + pixel * patches.pitch + at), ByteVector(patches.zero))

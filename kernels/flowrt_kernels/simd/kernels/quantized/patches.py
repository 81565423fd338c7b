"""Copies the windows of channels-last images into rows of unsigned codes, a few at a time.

A copy moves a vector of codes in the time that the tile multiplies four, so it costs little. It
leaves the tile nothing to know of borders, strides, signs or channels that fill no whole word.
"""

from typing import NamedTuple

from flowrt_kernels.ops.spatial.windows import Window, WindowGrid
from flowrt_kernels.simd.compiler.integers import ByteVector, load_bytes, store_bytes
from flowrt_kernels.simd.compiler.kernel import inline, noinline
from flowrt_kernels.simd.compiler.language import Bytes, address_of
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
    rows, columns = windows.rows, windows.columns
    line, column = first // columns.windows, first % columns.windows
    image, row = line // rows.windows, line % rows.windows
    # Between these two pixels of a line, no window reaches the padding at its ends.
    inner = -(-columns.before // columns.stride)
    outer = columns.size + columns.before - (columns.taps - 1) * columns.dilation
    outer = -(-outer // columns.stride)
    is_dense = columns.step * columns.dilation == channels
    target = patches.start
    while count:
        is_inside = inner <= column < outer
        pixels = min(count, min(outer, columns.windows) - column) if is_inside else 1
        joined = columns.taps if is_inside and is_dense else 1
        place, length = target, joined * channels
        for i in range(rows.taps):
            y = row * rows.stride + i * rows.dilation - rows.before
            start = image * windows.image_step + y * rows.step + channel
            for j in range(0, columns.taps, joined):
                cell = column * columns.stride + j * columns.dilation - columns.before
                if 0 <= y < rows.size and 0 <= cell < columns.size:
                    _copy(windows, start + cell * columns.step, place, patches, pixels, length)
                else:
                    _fill(place, patches, pixels, length)
                place += length
        target, count, column = target + pixels * patches.pitch, count - pixels, column + pixels
        if column == columns.windows:
            column, row = 0, row + 1
            if row == rows.windows:
                image, row = image + 1, 0


@inline
def _copy(
    windows: CodeWindows, offset: int, target: Bytes, patches: CodeRows, pixels: int, length: int
) -> None:
    step, flip = windows.columns.stride * windows.columns.step, windows.flip
    source, pitch = windows.x + offset, patches.pitch
    if offset + max((pixels - 1) * step, 0) + length + VECTOR_BYTES > windows.extent:
        for _ in range(pixels):
            readable = address_of(windows.x) + windows.extent - address_of(source)
            for at in range(0, length, VECTOR_BYTES):
                store_bytes(target + at, load_bytes(source + at, readable - at) ^ flip)
            source, target = source + step, target + pitch
    elif length <= VECTOR_BYTES:
        for pixel in range(pixels):
            store_bytes(target + pixel * pitch, load_bytes(source + pixel * step) ^ flip)
    else:
        for _ in range(pixels):
            for at in range(0, length, VECTOR_BYTES):
                store_bytes(target + at, load_bytes(source + at) ^ flip)
            source, target = source + step, target + pitch


@inline
def _fill(target: Bytes, patches: CodeRows, pixels: int, length: int) -> None:
    for pixel in range(pixels):
        for at in range(0, length, VECTOR_BYTES):
            store_bytes(target + pixel * patches.pitch + at, ByteVector(patches.zero))

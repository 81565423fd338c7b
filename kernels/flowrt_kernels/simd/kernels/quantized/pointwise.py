"""Quantizing, dequantizing, arithmetic and tables, item by item and in any layout.

They take the same float32 steps as their NumPy kernels, division included, and so round alike.
"""

from typing import NamedTuple

import numpy as np

from flowrt_kernels.dtypes import FLOAT32, DType
from flowrt_kernels.simd.compiler import integers
from flowrt_kernels.simd.compiler.integers import (
    ByteVector,
    Int32Vector,
    as_floats,
    load_bytes,
    load_integers,
    store_bytes,
    store_integers,
    to_floats,
    to_integers,
)
from flowrt_kernels.simd.compiler.kernel import inline, kernel
from flowrt_kernels.simd.compiler.language import (
    LANES,
    Bytes,
    Floats,
    Int16s,
    Int32s,
    Vector,
    at_least,
    at_most,
    load,
    pinned,
    rint,
    splat,
    stack,
    store,
)
from flowrt_kernels.simd.kernels.pointwise.blocks import (
    Block,
    Size,
    Tensors,
    block_of,
    divide,
    locate,
    row_of,
)
from flowrt_kernels.simd.kernels.quantized.requantize import Encoding, encode, rounded_product
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import View

# A job's floats take half of the 32 KiB first-level cache.
_BLOCK = 4096
# A job of `quantize_images` writes a cache line or more of each of these, which all fit that cache.
_PIXELS = 256
_PIXEL_VECTORS = _PIXELS // LANES
# A byte that is put in the low bits of this float32 is added to it.
_TWO_TO_23, _TWO_TO_23_BITS = 2**23, 0x4B000000


class CodeType(NamedTuple):
    """Integers of one or two bytes. XOR with `-lowest` makes them count from 0."""

    size: int
    lowest: int


class Decoding(NamedTuple):
    """How bytes become real values."""

    lowest: int
    zero: int
    scale: float


def code_type(dtype: DType) -> CodeType:
    return CodeType(dtype.itemsize, int(np.iinfo(dtype).min))


def quantize(tape: Tape, x: View, scale: View, zero: View) -> View:
    """Codes of the zero point's type. The scale and the zero point broadcast to `x`."""
    y, jobs, tensors = divide(tape, [x, scale, zero], zero.dtype, _BLOCK)
    tape.call(_quantize, jobs, tensors, code_type(zero.dtype), work=y.size)
    return y


def dequantize(tape: Tape, x: View, scale: View, zero: View) -> View:
    y, jobs, tensors = divide(tape, [x, scale, zero], FLOAT32, _BLOCK)
    tape.call(_dequantize, jobs, tensors, code_type(x.dtype), work=y.size)
    return y


def quantize_images(tape: Tape, x: View, scale: float, encoding: Encoding, dtype: DType) -> View:
    """Bytes with their channels last, from floats [batch, channels, pixels] with dense rows."""
    y = tape.empty(x.shape, dtype, (0, 2, 1))
    batch, channels, pixels = x.shape
    jobs = batch * -(-pixels // _PIXELS) if channels else 0
    sizes = channels, pixels
    tape.call(_quantize_images, jobs, x, x.strides[:2], y, sizes, scale, encoding, work=y.size)
    return y


def combine(
    tape: Tape,
    a: View,
    b: View,
    decodings: tuple[Decoding, Decoding],
    scale: float,
    encoding: Encoding,
    multiply: bool,
) -> View:
    """The codes of the sum or the product of two tensors' real values, in the type of `a`."""
    y, jobs, tensors = divide(tape, [a, b], a.dtype, _BLOCK)
    tape.call(_combine, jobs, tensors, decodings, scale, encoding, multiply, work=y.size)
    return y


def look_up(tape: Tape, x: View, table: View) -> View:
    if table.shape != (256,) or not table.is_contiguous:
        raise ValueError(f"a table has 256 entries side by side, got {table}")
    y, jobs, tensors = divide(tape, [x], table.dtype, 4 * _BLOCK)
    tape.call(_look_up, jobs, tensors, table, work=y.size // 4)
    return y


@inline
def _floats(block: Block, repeats: bool, row: int, at: int, count: int) -> Vector:
    items = Floats(row_of(block, row))
    return splat(items[0]) if repeats else load(items + at, count)


@inline
def _from_lowest(
    kind: CodeType, block: Block, repeats: bool, row: int, at: int, count: int
) -> Int32Vector:
    """How far each code lies above its type's lowest."""
    items = row_of(block, row)
    if kind.size == 2:
        wide = Int16s(items)
        codes = (Int32Vector(wide[0]) if repeats else load_integers(wide + at, count)) & 0xFFFF
    else:
        codes = Int32Vector(items[0]) if repeats else load_integers(items + at, count)
    return codes ^ -kind.lowest


_Blocks = tuple[Block, Block, Block, Block]


@inline
def _conversion(tensors: Tensors, job: int) -> tuple[_Blocks, Size, bool]:
    """The blocks and their size, and whether each row is dense with one scale and zero point."""
    at, size = block_of(tensors, job)
    x, scale, zero = locate(tensors, 0, at), locate(tensors, 1, at), locate(tensors, 2, at)
    is_plain = scale.repeats and zero.repeats and not x.repeats
    return (x, scale, zero, locate(tensors, 3, at)), size, is_plain


@kernel
def _quantize(lo: int, hi: int, thread: int, tensors: Tensors, kind: CodeType) -> None:
    for job in range(lo, hi):
        blocks, size, is_plain = _conversion(tensors, job)
        if is_plain and kind.size == 1:
            _quantize_block(True, CodeType(1, kind.lowest), blocks, size)
        else:
            _quantize_block(False, kind, blocks, size)


@inline
def _quantize_block(is_plain: bool, kind: CodeType, blocks: _Blocks, size: Size) -> None:
    x, scales, zeros, y = blocks
    highest = (1 << 8 * kind.size) - 1
    for row in range(size[0]):
        scale = _floats(scales, True, row, 0, 1)
        zero = to_floats(_from_lowest(kind, zeros, True, row, 0, 1))
        for at in range(0, size[1], LANES):
            count = size[1] - at
            if not is_plain:
                scale = _floats(scales, scales.repeats, row, at, count)
                zero = to_floats(_from_lowest(kind, zeros, zeros.repeats, row, at, count))
            steps = rint(_floats(x, x.repeats and not is_plain, row, at, count) / scale) + zero
            codes = to_integers(at_most(at_least(splat(0.0), steps), highest)) + kind.lowest
            if kind.size == 2:
                store_integers(Int16s(row_of(y, row)) + at, codes, count)
            else:
                store_integers(row_of(y, row) + at, codes, count)


@kernel
def _dequantize(lo: int, hi: int, thread: int, tensors: Tensors, kind: CodeType) -> None:
    for job in range(lo, hi):
        blocks, size, is_plain = _conversion(tensors, job)
        if is_plain and kind.size == 1:
            _dequantize_block(True, CodeType(1, kind.lowest), blocks, size)
        else:
            _dequantize_block(False, kind, blocks, size)


@inline
def _dequantize_block(is_plain: bool, kind: CodeType, blocks: _Blocks, size: Size) -> None:
    x, scales, zeros, y = blocks
    for row in range(size[0]):
        scale, zero = _floats(scales, True, row, 0, 1), _from_lowest(kind, zeros, True, row, 0, 1)
        for at in range(0, size[1], LANES):
            count = size[1] - at
            if not is_plain:
                scale = _floats(scales, scales.repeats, row, at, count)
                zero = _from_lowest(kind, zeros, zeros.repeats, row, at, count)
            codes = _from_lowest(kind, x, x.repeats and not is_plain, row, at, count)
            store(Floats(row_of(y, row)) + at, to_floats(codes - zero) * scale, count)


@kernel
def _quantize_images(
    lo: int,
    hi: int,
    thread: int,
    x: Floats,
    strides: tuple[int, int],
    y: Bytes,
    sizes: tuple[int, int],
    scale: float,
    encoding: Encoding,
) -> None:
    """Four channels of a pixel make a word, which is stored at once."""
    channels, pixels = sizes
    words, across = Int32s(stack(_PIXEL_VECTORS)), -(-pixels // _PIXELS)
    for job in range(lo, hi):
        image, start = job // across, job % across * _PIXELS
        count = min(_PIXELS, pixels - start)
        # A pixel's last word may reach into the next pixels, so it is stored before theirs.
        whole = max(count + -3 // channels, 0)
        for first in range((channels - 1) // 4 * 4, -1, -4):
            filled = min(4, channels - first)
            for i in range(filled):
                source = x + image * strides[0] + (first + i) * strides[1] + start
                for at in range(0, count, LANES):
                    codes = encode(load(source + at, count - at) / scale, encoding) & 255
                    word = load_integers(words + at) | codes << 8 * i if i else codes
                    store_integers(words + at, word)
            target = y + (image * pixels + start) * channels + first
            for pixel in range(whole):
                Int32s(pinned(target + pixel * channels))[0] = words[pixel]
            for pixel in range(whole, count):
                for i in range(filled):
                    target[pixel * channels + i] = Bytes(words + pixel)[i]


@kernel
def _combine(
    lo: int,
    hi: int,
    thread: int,
    tensors: Tensors,
    decodings: tuple[Decoding, Decoding],
    scale: float,
    encoding: Encoding,
    multiply: bool,
) -> None:
    for job in range(lo, hi):
        place, (rows, columns) = block_of(tensors, job)
        a, b, y = locate(tensors, 0, place), locate(tensors, 1, place), locate(tensors, 2, place)
        # The usual cases get loops with nothing to decide inside.
        whole = 0 if a.repeats or b.repeats else columns // LANES * LANES
        for row in range(rows):
            left, right, target = row_of(a, row), row_of(b, row), row_of(y, row)
            for at in range(0, whole if multiply else 0, LANES):
                u, v = load_integers(left + at), load_integers(right + at)
                store_integers(target + at, _combined(u, v, True, decodings, scale, encoding))
            for at in range(0, 0 if multiply else whole, LANES):
                u, v = load_integers(left + at), load_integers(right + at)
                store_integers(target + at, _combined(u, v, False, decodings, scale, encoding))
            for at in range(whole, columns, LANES):
                u = Int32Vector(left[0]) if a.repeats else load_integers(left + at, columns - at)
                v = Int32Vector(right[0]) if b.repeats else load_integers(right + at, columns - at)
                codes = _combined(u, v, multiply, decodings, scale, encoding)
                store_integers(target + at, codes, columns - at)


@inline
def _combined(
    a: Int32Vector,
    b: Int32Vector,
    multiply: bool,
    decodings: tuple[Decoding, Decoding],
    scale: float,
    encoding: Encoding,
) -> Int32Vector:
    left, right = _real(a, decodings[0]), _real(b, decodings[1])
    return encode((left * right if multiply else left + right) / scale, encoding)


@inline
def _real(codes: Int32Vector, decoding: Decoding) -> Vector:
    raised = as_floats(codes ^ (_TWO_TO_23_BITS - decoding.lowest))
    return rounded_product(raised - (_TWO_TO_23 + decoding.zero - decoding.lowest), decoding.scale)


@kernel
def _look_up(lo: int, hi: int, thread: int, tensors: Tensors, table: Bytes) -> None:
    for job in range(lo, hi):
        place, (rows, columns) = block_of(tensors, job)
        x, y = locate(tensors, 0, place), locate(tensors, 1, place)
        for row in range(rows):
            source, target = row_of(x, row), row_of(y, row)
            for at in range(0, columns, 4 * LANES):
                codes = (
                    ByteVector(source[0]) if x.repeats else load_bytes(source + at, columns - at)
                )
                store_bytes(target + at, integers.look_up(table, codes), columns - at)

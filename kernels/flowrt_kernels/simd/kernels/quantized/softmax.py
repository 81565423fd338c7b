"""Softmax of codes. A code lies at most 255 below its row's largest, so `exp` is a table.

The table's weights have 24 bits, and are looked up as three planes of bytes.
"""

import numpy as np

from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.microsoft.qlinear import softmax_weights
from flowrt_kernels.simd.compiler.integers import (
    ByteVector,
    Int32Vector,
    add_byte_products,
    integer_total,
    larger,
    load_bytes,
    load_integers,
    look_up,
    store_bytes,
    store_integers,
    to_floats,
)
from flowrt_kernels.simd.compiler.kernel import inline, kernel
from flowrt_kernels.simd.compiler.language import LANES, Bytes, largest, single
from flowrt_kernels.simd.kernels.movement.copy import as_rows
from flowrt_kernels.simd.kernels.quantized.requantize import Encoding, encode, sign_flip
from flowrt_kernels.simd.runtime.memory import round_up
from flowrt_kernels.simd.runtime.tape import Scratch, Tape, thread_scratch
from flowrt_kernels.simd.runtime.view import View

_STEP = 4 * LANES
# A plane is summed in parts of this many bytes, whose total fits 32 bits.
_PART = 2**20


def weight_planes(scale: Array) -> Array:
    """The low, middle and high bytes of the weights, for an input of this positive scale."""
    return np.array([softmax_weights(scale) >> bits for bits in (0, 8, 16)]).astype(np.uint8)


def softmax(tape: Tape, x: View, planes: View, axis: int, scale: float, encoding: Encoding) -> View:
    """`scale` and `encoding` are the result's, which has `axis` innermost in memory."""
    axes = list(range(x.ndim))
    axes[x.axis(axis)], axes[-1] = axes[-1], x.axis(axis)
    x = x.transpose(axes)
    source, result = as_rows(tape, x), tape.empty(x.shape, x.dtype)
    rows, width = source.shape
    pitch = round_up(width, _STEP)
    tape.call(
        _softmax,
        rows if width else 0,
        (source, source.strides[0], sign_flip(x.dtype), result, width),
        (planes, scale, encoding, tape.scratch(3 * pitch // 4), pitch),
        work=rows * pitch,
    )
    return result.transpose(axes)


@kernel
def _softmax(
    lo: int,
    hi: int,
    thread: int,
    x: Bytes,
    stride: int,
    flip: int,
    y: Bytes,
    width: int,
    planes: Bytes,
    scale: float,
    encoding: Encoding,
    scratch: Scratch,
    pitch: int,
) -> None:
    staged = Bytes(thread_scratch(scratch, thread))
    # All ones in the lanes of a row's last vector that hold codes.
    store_bytes(staged, ByteVector(255))
    tail = load_bytes(staged, width - (pitch - _STEP))
    for row in range(lo, hi):
        source, total = x + row * stride, 0
        peak = _peak(source, width, flip, tail)
        for plane in range(3):
            table, target = planes + 256 * plane, staged + plane * pitch
            total += _weigh(source, width, flip, tail, peak, table, target) << 8 * plane
        factor = single(1) / (single(total) * scale)
        for at in range(0, width, LANES):
            weights = load_integers(staged + at) | load_integers(staged + pitch + at) << 8
            weights |= load_integers(staged + 2 * pitch + at) << 16
            codes = encode(to_floats(weights) * factor, encoding)
            store_integers(y + row * width + at, codes, width - at)


@inline
def _peak(x: Bytes, width: int, flip: int, tail: ByteVector) -> ByteVector:
    """The largest code, made unsigned, in every lane."""
    last = (width - 1) // _STEP * _STEP
    peak = (load_bytes(x + last, width - last) ^ flip) & tail
    for at in range(0, last, _STEP):
        peak = larger(peak, load_bytes(x + at) ^ flip)
    peak = larger(peak, ByteVector(Int32Vector(peak) >> 16))
    peak = larger(peak, ByteVector(Int32Vector(peak) >> 8))
    return ByteVector(int(largest(to_floats(Int32Vector(peak) & 255))))


@inline
def _weigh(
    x: Bytes, width: int, flip: int, tail: ByteVector, peak: ByteVector, table: Bytes, plane: Bytes
) -> int:
    """Store one byte of each code's weight, and return the sum of those bytes."""
    total = 0
    for start in range(0, width, _PART):
        sums = Int32Vector(0)
        for at in range(start, min(start + _PART, width), _STEP):
            weights = look_up(table, peak - (load_bytes(x + at, width - at) ^ flip))
            if width - at < _STEP:
                weights &= tail
            store_bytes(plane + at, weights)
            sums = add_byte_products(sums, weights, ByteVector(1))
        total += integer_total(sums)
    return total

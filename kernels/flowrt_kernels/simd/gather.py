"""Gather, on items of any type."""

import math

from flowrt_kernels.simd.copy import contiguous
from flowrt_kernels.simd.kernel import kernel
from flowrt_kernels.simd.language import Bytes, Ints, copy_bytes
from flowrt_kernels.simd.tape import Tape
from flowrt_kernels.simd.view import View

# Single items are taken in runs of this many bytes, so that a job is worth claiming.
_JOB_BYTES = 4096


def select(x: View, axis: int, index: int) -> View:
    """One position of an axis, which goes away."""
    axis = x.axis(axis)
    size = x.shape[axis]
    if not -size <= index < size:
        raise IndexError(f"index {index} is out of range for axis {axis}, of size {size}")
    shape, strides = (dims[:axis] + dims[axis + 1 :] for dims in (x.shape, x.strides))
    return x.restrided(shape, strides, index % size * x.strides[axis])


def gather(tape: Tape, x: View, indices: View, axis: int) -> View:
    """`indices` are int64, and count from the end where negative."""
    axis = x.axis(axis)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    result = tape.empty((*before, *indices.shape, *after), x.dtype)
    count, piece = indices.size, math.prod(after) * x.dtype.itemsize
    pieces = math.prod(before) * count
    run = max(1, _JOB_BYTES // max(piece, 1))
    tape.call(
        _gather,
        -(-pieces // run),
        (contiguous(tape, x), contiguous(tape, indices), result),
        (size, count, piece, pieces, run),
        work=result.size + pieces,
        problem=f"indices on axis {axis} must lie in [{-size}, {size - 1}]",
    )
    return result


@kernel
def _gather(
    lo: int,
    hi: int,
    thread: int,
    x: Bytes,
    indices: Ints,
    result: Bytes,
    size: int,
    count: int,
    piece: int,
    pieces: int,
    run: int,
) -> bool:
    outer, position = lo * run // count, lo * run % count
    for number in range(lo * run, min(hi * run, pieces)):
        index = indices[position]
        if index < -size or index >= size:
            return True
        source = x + (outer * size + (index + size if index < 0 else index)) * piece
        if piece == 4:  # A constant size makes it one move.
            copy_bytes(source, result + number * 4, 4)
        else:
            copy_bytes(source, result + number * piece, piece)
        position += 1
        if position == count:
            outer, position = outer + 1, 0
    return False

"""Gather and GatherElements, on items of any type."""

import math

from flowrt_kernels.dtypes import INT64
from flowrt_kernels.ops.tensor.gather import check_element_indices
from flowrt_kernels.simd.compiler.kernel import inline, kernel
from flowrt_kernels.simd.compiler.language import Bytes, Int32s, Ints, copy_bytes
from flowrt_kernels.simd.kernels.movement.copy import Loop, contiguous, offsets_at
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import View, merge_axes
from flowrt_kernels.specs import Spec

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
    """`indices` count from the end where negative."""
    axis, indices = x.axis(axis), as_int64(tape, indices)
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
        problem=out_of_range(axis, size),
    )
    return result


def gather_elements(tape: Tape, x: View, indices: View, axis: int) -> View:
    """Each index chooses along `axis`, and keeps its own place on the other axes."""
    axis, indices = x.axis(axis), as_int64(tape, indices)
    check_element_indices(Spec(x.dtype, x.shape), Spec(indices.dtype, indices.shape), axis)
    result, itemsize = tape.empty(indices.shape, x.dtype), x.dtype.itemsize
    steps = tuple([0 if a == axis else x.strides[a] * itemsize for a in range(x.ndim)])
    *outer, row = merge_axes(indices.shape, indices.strides, steps) or [(1, 0, 0)]
    tape.call(
        _gather_elements,
        math.prod([loop[0] for loop in outer]),
        (x, indices, result, itemsize, x.shape[axis], x.strides[axis] * itemsize, row),
        (tape.table([number for loop in reversed(outer) for number in loop]), len(outer)),
        work=2 * result.size,
        problem=out_of_range(axis, x.shape[axis]),
    )
    return result


def as_int64(tape: Tape, indices: View) -> View:
    """They may be int32."""
    if indices.dtype == INT64:
        return indices
    source, result = contiguous(tape, indices), tape.empty(indices.shape, INT64)
    tape.call(_widen, result.size, source, result, work=result.size)
    return result


def out_of_range(axis: int, size: int) -> str:
    if not size:
        return f"axis {axis} is empty, so no index is in range"
    return f"indices on axis {axis} must lie in [{-size}, {size - 1}]"


@kernel
def _widen(lo: int, hi: int, thread: int, source: Int32s, target: Ints) -> None:
    for i in range(lo, hi):
        target[i] = source[i]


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
        _move(source, result + number * piece, piece)
        position += 1
        if position == count:
            outer, position = outer + 1, 0
    return False


@kernel
def _gather_elements(
    lo: int,
    hi: int,
    thread: int,
    x: Bytes,
    indices: Ints,
    result: Bytes,
    itemsize: int,
    size: int,
    step: int,
    row: Loop,
    outer: Ints,
    outer_count: int,
) -> bool:
    """A job is one `row`. A loop is a count, the indices' stride, and that of `x` in bytes."""
    for job in range(lo, hi):
        first_index, first_byte = offsets_at(outer, outer_count, job)
        chosen, source = indices + first_index, x + first_byte
        for i in range(row[0]):
            index = chosen[i * row[1]]
            if index < -size or index >= size:
                return True
            item = source + i * row[2] + (index + size if index < 0 else index) * step
            _move(item, result + (job * row[0] + i) * itemsize, itemsize)
    return False


@inline
def _move(source: Bytes, target: Bytes, count: int) -> None:
    if count == 4:  # A constant size makes it one move.
        copy_bytes(source, target, 4)
    else:
        copy_bytes(source, target, count)

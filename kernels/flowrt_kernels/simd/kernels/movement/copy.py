"""Strided copies, made only when a view is not already laid out as a kernel needs."""

import math
from collections.abc import Sequence
from functools import lru_cache

from flowrt_kernels.simd.compiler.kernel import inline, kernel
from flowrt_kernels.simd.compiler.language import (
    LANES,
    Bytes,
    Floats,
    Ints,
    copy_bytes,
    load,
    store,
    transpose_square,
)
from flowrt_kernels.simd.runtime.tape import Argument, Tape
from flowrt_kernels.simd.runtime.view import Shape, View, dense_strides, merge_axes

# A job moves a block of about this many items, which fits the first-level cache twice.
_BLOCK_ITEMS = 4096
_BLOCK_SIDE = 64
_SHORT_LOOP = 16


def contiguous(tape: Tape, x: View, order: Sequence[int] | None = None) -> View:
    """`x` without gaps, with its axes in memory in `order`, outermost first. C's by default."""
    _copy.expect()
    if (x if order is None else x.transpose(order)).is_contiguous:
        strides = dense_strides(x.shape, order)
        return x if strides == x.strides else View(x.buffer, x.offset, x.shape, strides, x.dtype)
    result = tape.empty(x.shape, x.dtype, order)
    copy(tape, x, result)
    return result


def reshape(tape: Tape, x: View, shape: Shape) -> View:
    _copy.expect()
    return x.reshaped(shape) or contiguous(tape, x).restrided(shape, dense_strides(shape))


def as_rows(tape: Tape, x: View) -> View:
    """`x` as a matrix whose rows are its last axis. Each row is contiguous, at any stride."""
    if not x.shape:
        raise ValueError(f"expected at least one axis, got {x}")
    return reshape(tape, with_dense_rows(tape, x), (math.prod(x.shape[:-1]), x.shape[-1]))


def with_dense_rows(tape: Tape, x: View) -> View:
    """`x` with its last axis contiguous. The other strides may be anything."""
    _copy.expect()
    return x if x.strides[-1] == 1 or x.shape[-1] < 2 else contiguous(tape, x)


def copy(tape: Tape, source: View, target: View) -> None:
    """Write `source`, broadcast, into `target`. They must not overlap."""
    _copy.expect()
    if source.dtype != target.dtype:
        raise ValueError(f"cannot copy {source} into {target}")
    source = source.broadcast_to(target.shape)
    if 0 in target.shape:
        return
    jobs, outer, block = _plan(target.shape, source.strides, target.strides, target.order)
    ends = source, target, source.dtype.itemsize
    tape.call(_copy, jobs, ends, tape.table(outer), len(outer) // 3, block, work=target.size)


@lru_cache(maxsize=256)
def _plan(shape: Shape, source: Shape, target: Shape, order: Shape) -> tuple[int, Shape, Argument]:
    """The jobs, the outer loops, and the two inner loops with the sides of a job's block."""
    loops = merge_axes(*[tuple([dims[axis] for axis in order]) for dims in (shape, source, target)])
    columns = loops.pop() if loops else (1, 1, 1)
    # Pairing the target's innermost loop with the source's keeps both within a few cache lines.
    across = [loop for loop in loops if loop[1] == 1 and columns[1] > 1]
    rows = (across or loops or [(1, 0, 0)])[-1]
    if loops:
        loops.remove(rows)
    width = min(columns[0], _BLOCK_SIDE if across else _BLOCK_ITEMS)
    height = max(_BLOCK_ITEMS // width // LANES * LANES, _BLOCK_ITEMS // width % LANES)
    jobs = math.prod([loop[0] for loop in loops]) * -(-rows[0] // height) * -(-columns[0] // width)
    outer = tuple([number for loop in reversed(loops) for number in loop])
    return jobs, outer, (rows, columns, height, width)


Loop = tuple[int, int, int]
"""A count, and the strides of the source and the target."""


@kernel
def _copy(
    lo: int,
    hi: int,
    thread: int,
    source: Bytes,
    target: Bytes,
    itemsize: int,
    outer: Ints,
    outer_count: int,
    rows: Loop,
    columns: Loop,
    height: int,
    width: int,
) -> None:
    blocks_across, blocks_down = -(-columns[0] // width), -(-rows[0] // height)
    for job in range(lo, hi):
        column, rest = job % blocks_across * width, job // blocks_across
        row, rest = rest % blocks_down * height, rest // blocks_down
        read, write = offsets_at(outer, outer_count, rest)
        read += row * rows[1] + column * columns[1]
        write += row * rows[2] + column * columns[2]
        down = min(height, rows[0] - row), rows[1], rows[2]
        along = min(width, columns[0] - column), columns[1], columns[2]
        _copy_block(source + read * itemsize, target + write * itemsize, itemsize, down, along)


@inline
def offsets_at(loops: Ints, count: int, turn: int) -> tuple[int, int]:
    """The offsets of two tensors at this iteration of nested `Loop`s, innermost first."""
    first = second = 0
    for level in range(count):
        loop = loops + 3 * level
        index, turn = turn % loop[0], turn // loop[0]
        first += index * loop[1]
        second += index * loop[2]
    return first, second


@inline
def _copy_block(source: Bytes, target: Bytes, itemsize: int, rows: Loop, columns: Loop) -> None:
    if itemsize == 4:
        copy_floats(Floats(source), Floats(target), rows, columns)
        return
    if columns[1] != 1 and columns[0] < min(rows[0], _SHORT_LOOP):  # As for an image's colours.
        rows, columns = columns, rows
    for row in range(rows[0]):
        read, write = source + row * rows[1] * itemsize, target + row * rows[2] * itemsize
        if columns[1] == 1 and columns[2] == 1:
            copy_bytes(read, write, columns[0] * itemsize)
        elif itemsize == 8:  # A constant size makes each item one move.
            _copy_items(read, write, 8, columns)
        elif itemsize == 2:
            _copy_items(read, write, 2, columns)
        elif itemsize == 1:
            _copy_items(read, write, 1, columns)
        else:
            _copy_items(read, write, itemsize, columns)


@inline
def _copy_items(source: Bytes, target: Bytes, itemsize: int, loop: Loop) -> None:
    for index in range(loop[0]):
        at = index * itemsize
        copy_bytes(source + at * loop[1], target + at * loop[2], itemsize)


@inline
def copy_floats(source: Floats, target: Floats, rows: Loop, columns: Loop) -> None:
    """Copy a matrix, by vectors if it is contiguous in the target and either way in the source."""
    height, width = rows[0], columns[0]
    if columns[1] == 1 and columns[2] == 1:
        for row in range(height):
            read, write = source + row * rows[1], target + row * rows[2]
            for at in range(0, width, LANES):
                store(write + at, load(read + at, width - at), width - at)
    elif rows[1] == 1 and columns[2] == 1 and min(height, width) >= LANES:
        for column in range(0, width, LANES):
            for row in range(0, height, LANES):
                # The last square overlaps the one before it.
                i, j = min(row, height - LANES), min(column, width - LANES)
                read, write = source + i + j * columns[1], target + i * rows[2] + j
                transpose_square(read, columns[1], write, rows[2])
    else:
        for row in range(height):
            _copy_items(Bytes(source + row * rows[1]), Bytes(target + row * rows[2]), 4, columns)

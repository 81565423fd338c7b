"""Matrix products whose right side is computed too, so that it cannot be packed beforehand."""

import math
from typing import NamedTuple

from flowrt_kernels.simd.compiler.kernel import inline, kernel, noinline
from flowrt_kernels.simd.compiler.language import (
    LANES,
    Floats,
    Ints,
    fma,
    load,
    splat,
    stack,
    store,
    total,
)
from flowrt_kernels.simd.kernels.movement.copy import contiguous, reshape, with_dense_rows
from flowrt_kernels.simd.kernels.products.gemm import FEW_ROWS, product_work, row_blocks
from flowrt_kernels.simd.kernels.products.panel import (
    LONGEST_SUM,
    PANEL,
    adding_to,
    multiply_panel,
    pack_panel,
)
from flowrt_kernels.simd.runtime.tape import Scratch, Tape, thread_scratch
from flowrt_kernels.simd.runtime.view import View, broadcast_shapes, merge_axes

# A lone row keeps this many sums in registers: enough to hide the latency of two FMA units.
_ROW_SUMS = 8
_STRIP = _ROW_SUMS * LANES


class Matrix(NamedTuple):
    start: Floats
    row_stride: int
    column_stride: int


def batched_matmul(tape: Tape, a: View, b: View) -> View:
    """`a @ b` as NumPy defines it, in float32."""
    if not a.shape or not b.shape or a.shape[-1] != b.shape[-min(2, b.ndim)]:
        raise ValueError(f"inner dimensions must match, got {a} and {b}")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    result = tape.empty(batch + a.shape[-2:-1] + (b.shape[-1:] if b.ndim > 1 else ()))
    a = with_dense_rows(tape, a if a.ndim > 1 else reshape(tape, a, (1, *a.shape)))
    b = dense_either_way(tape, b if b.ndim > 1 else reshape(tape, b, (*b.shape, 1)))
    rows, (depth, columns) = a.shape[-2], b.shape[-2:]
    a, b = a.broadcast_to((*batch, rows, depth)), b.broadcast_to((*batch, depth, columns))
    loops = merge_axes(batch, a.strides[:-2], b.strides[:-2])
    count, blocks = math.prod(batch), row_blocks(rows, depth)
    scratch = tape.scratch(min(depth, LONGEST_SUM) * PANEL if rows > FEW_ROWS else 0)
    tape.call(
        _batched,
        count * blocks * -(-columns // _STRIP),
        (a, a.strides[-2], b, _matrix_strides(b), result),
        (tape.table([number for loop in reversed(loops) for number in loop]), len(loops)),
        (rows, depth, columns, blocks, scratch),
        work=count * product_work(rows, depth, columns),
    )
    return result


def dense_either_way(tape: Tape, x: View) -> View:
    """`x` with a stride of 1 in one of its last two axes, as `multiply_row` needs."""
    return x if 1 in x.strides[-2:] else contiguous(tape, x)


def _matrix_strides(b: View) -> tuple[int, int]:
    """A lone contiguous column is best read along its length, whatever its other stride says."""
    return (1, 0) if b.shape[-1] == 1 == b.strides[-2] else (b.strides[-2], b.strides[-1])


@kernel
def _batched(
    lo: int,
    hi: int,
    thread: int,
    a: Floats,
    a_stride: int,
    b: Matrix,
    c: Floats,
    loops: Ints,
    loop_count: int,
    rows: int,
    depth: int,
    columns: int,
    blocks: int,
    scratch: Scratch,
) -> None:
    """A job is one matrix's block of rows times a strip of columns."""
    panel, strips = thread_scratch(scratch, thread), -(-columns // _STRIP)
    for job in range(lo, hi):
        column, block, index = (
            job % strips * _STRIP,
            job // strips % blocks,
            job // strips // blocks,
        )
        row, width = rows * block // blocks, min(_STRIP, columns - column)
        height = rows * (block + 1) // blocks - row
        left, right = a + row * a_stride, b.start + column * b.column_stride
        target = c + (index * rows + row) * columns + column
        for axis in range(loop_count):
            loop = loops + 3 * axis
            left, right = left + index % loop[0] * loop[1], right + index % loop[0] * loop[2]
            index //= loop[0]
        if rows <= FEW_ROWS:
            strip = Matrix(right, b.row_stride, b.column_stride)
            for i in range(height):
                multiply_row(left + i * a_stride, strip, target + i * columns, depth, width)
            continue
        for at in range(0, width, PANEL):
            part, into = min(PANEL, width - at), target + at
            for k in range(0, max(depth, 1), LONGEST_SUM):
                source = right + at * b.column_stride + k * b.row_stride
                terms, ending = min(LONGEST_SUM, depth - k), adding_to(into, columns, k > 0)
                pack_panel(source, b.row_stride, b.column_stride, terms, part, panel)
                multiply_panel(
                    left + k, a_stride, panel, into, columns, height, terms, part, ending
                )


@noinline
def multiply_row(a: Floats, b: Matrix, c: Floats, depth: int, columns: int) -> None:
    """`c = a @ b` for one row, reading `b` where it lies. One of its strides must be 1."""
    for k in range(0, max(depth, 1), LONGEST_SUM):
        rows, terms = b.start + k * b.row_stride, min(LONGEST_SUM, depth - k)
        left, column, adds = a + k, 0, k > 0
        if b.column_stride == 1:
            stride = b.row_stride
            while column + _STRIP <= columns:
                _combine_rows(
                    _ROW_SUMS, left, rows + column, stride, terms, c + column, _STRIP, adds
                )
                column += _STRIP
            for at in range(column, columns, PANEL):
                _combine_rows(2, left, rows + at, stride, terms, c + at, columns - at, adds)
        else:
            stride = b.column_stride
            while column + _ROW_SUMS <= columns:
                _dot_columns(
                    _ROW_SUMS, left, rows + column * stride, stride, terms, c + column, adds
                )
                column += _ROW_SUMS
            for at in range(column, columns):
                _dot_columns(1, left, rows + at * stride, stride, terms, c + at, adds)


@inline
def _combine_rows(
    vectors: int, a: Floats, b: Floats, stride: int, depth: int, c: Floats, width: int, adds: bool
) -> None:
    sums = stack(_ROW_SUMS)
    for i in range(vectors):
        sums[i] = splat(0.0)
    for k in range(depth):
        for i in range(vectors):
            sums[i] = fma(a[k], load(b + k * stride + i * LANES, width - i * LANES), sums[i])
    for i in range(vectors):
        at, count = c + i * LANES, width - i * LANES
        store(at, sums[i] + load(at, count) if adds else sums[i], count)


@inline
def _dot_columns(
    columns: int, a: Floats, b: Floats, stride: int, depth: int, c: Floats, adds: bool
) -> None:
    sums = stack(_ROW_SUMS)
    whole = depth - depth % LANES
    for i in range(columns):
        sums[i] = splat(0.0)
    for k in range(0, whole, LANES):
        for i in range(columns):
            sums[i] = fma(load(a + k), load(b + i * stride + k), sums[i])
    if whole < depth:
        tail = load(a + whole, depth - whole)
        for i in range(columns):
            sums[i] = fma(tail, load(b + i * stride + whole, depth - whole), sums[i])
    for i in range(columns):
        c[i] = total(sums[i]) + c[i] if adds else total(sums[i])

"""`softmax(q @ k.T * scale + bias) @ v`, a block at a time, so the scores stay in cache.

This is the online softmax of FlashAttention. Keys are taken in spans. Each query keeps its largest
score so far, and when that rises, its earlier sums are scaled down to match.
"""

from typing import NamedTuple

import numpy as np

from flowrt_kernels.simd.compiler.kernel import inline, kernel, noinline
from flowrt_kernels.simd.compiler.language import (
    LANES,
    LINE,
    Floats,
    load,
    prefetch,
    single,
    splat,
    stack,
    store,
)
from flowrt_kernels.simd.kernels.movement.copy import copy_floats, with_dense_rows
from flowrt_kernels.simd.kernels.pointwise.functions import exp_of_negative
from flowrt_kernels.simd.kernels.products.batched import Matrix, dense_either_way, multiply_row
from flowrt_kernels.simd.kernels.products.gemm import FEW_ROWS, odd_lines, packed_size, product_work
from flowrt_kernels.simd.kernels.products.panel import (
    PANEL,
    TILE_ROWS,
    adding_to,
    multiply_panel,
    pack_panel,
)
from flowrt_kernels.simd.kernels.statistics.softmax import adjust_scores, exponentiate, scale_row
from flowrt_kernels.simd.runtime.memory import round_up
from flowrt_kernels.simd.runtime.tape import Scratch, Tape, thread_scratch
from flowrt_kernels.simd.runtime.view import View, broadcast_shapes

# A block of scores takes little over half of a 512 KiB L2 cache, and keys and values stream past.
_BLOCK_ROWS, _BLOCK_KEYS = 144, 512
_ROW_VECTORS = _BLOCK_ROWS // LANES

# With more blocks than this, threads share a head, so its keys and values are packed beforehand.
_FEW_BLOCKS = 2

# Where a row's peak starts. From minus infinity, a span that is all masked would give NaN.
_LOWEST = float(np.finfo(np.float32).min)


class _Heads(NamedTuple):
    """A matrix for each sample and head."""

    start: Floats
    batch_stride: int
    head_stride: int
    row_stride: int
    column_stride: int


class _Plan(NamedTuple):
    """A block of scores is `height` queries by `span` keys, and its rows lie `pitch` apart."""

    heads: int
    queries: int
    keys: int
    depth: int
    width: int
    height: int
    span: int
    pitch: int
    key_floats: int  # Of one span's panels, which those of its values follow.
    span_floats: int  # Of both.
    spans: int


def attention(
    tape: Tape, q: View, k: View, v: View, bias: View | None, scale: float, guarded: bool = False
) -> View:
    """q [B,H,Sq,D], k [B,H,Sk,D] and v [B,H,Sk,Dv] give [B,H,Sq,Dv], laid out as [B,Sq,H,Dv].

    B and H broadcast among the three, and `bias` to [B,H,Sq,Sk]. A row whose scores are all minus
    infinity gives NaN, as Softmax does. If `guarded`, weights that would be NaN are zero.
    """
    if not q.ndim == k.ndim == v.ndim == 4 or q.shape[3] != k.shape[3] or k.shape[2] != v.shape[2]:
        raise ValueError(
            f"attention needs [B,H,Sq,D], [B,H,Sk,D] and [B,H,Sk,Dv], got {q}, {k} and {v}"
        )
    batch, heads = broadcast_shapes(q.shape[:2], k.shape[:2], v.shape[:2])
    queries, depth, keys, width = q.shape[2], q.shape[3], v.shape[2], v.shape[3]
    q = with_dense_rows(tape, q).broadcast_to((batch, heads, queries, depth))
    k = dense_either_way(tape, k).broadcast_to((batch, heads, keys, depth))
    v = dense_either_way(tape, v).broadcast_to((batch, heads, keys, width))
    if bias is not None:
        bias = with_dense_rows(tape, bias.broadcast_to((*bias.shape[:-1], keys)))
        bias = bias.broadcast_to((batch, heads, queries, keys))
    result = tape.empty((batch, heads, queries, width), order=(0, 2, 1, 3))

    plan = _plan(heads, queries, keys, depth, width)
    blocks = -(-queries // plan.height) if result.size else 0
    operands = [(x, x.strides if x else (0, 0, 0, 0)) for x in (k, v, q, bias, result)]
    packed, head_floats = None, plan.spans * plan.span_floats
    if blocks > _FEW_BLOCKS:
        packed, head_floats = tape.empty((batch * heads * head_floats,)), 0
        tape.call(_pack, batch * heads * plan.spans, *operands[:2], plan, packed, work=packed.size)
    tape.call(
        _attend,
        batch * heads * blocks,
        *operands,
        (plan, scale, guarded, packed, tape.scratch(plan.height * plan.pitch + head_floats)),
        work=batch * heads * (product_work(queries, depth + width, keys) + queries * keys),
    )
    return result


def _plan(heads: int, queries: int, keys: int, depth: int, width: int) -> _Plan:
    sizes = heads, queries, keys, depth, width
    if queries <= FEW_ROWS:  # Keys and values are read once, where they lie.
        return _Plan(*sizes, FEW_ROWS, keys, odd_lines(keys), 0, 0, 1)
    height, span = even_part(queries, _BLOCK_ROWS, TILE_ROWS), even_part(keys, _BLOCK_KEYS, PANEL)
    key_floats = packed_size(depth, span)
    span_floats = key_floats + packed_size(span, width)
    spans = max(1, -(-keys // span))
    return _Plan(*sizes, height, span, odd_lines(span), key_floats, span_floats, spans)


def even_part(size: int, most: int, multiple: int) -> int:
    """The length that cuts `size` into the fewest parts of `most` or less, as evenly as it can."""
    parts = max(1, -(-size // most))
    return round_up(max(1, -(-size // parts)), multiple)


@inline
def _matrix(x: _Heads, plan: _Plan, number: int, row: int) -> Matrix:
    """One head's matrix from this row on. Null stays null, since its strides are zero."""
    start = x.start + number // plan.heads * x.batch_stride + number % plan.heads * x.head_stride
    return Matrix(start + row * x.row_stride, x.row_stride, x.column_stride)


@inline
def _span(k: _Heads, v: _Heads, plan: _Plan, head: int, span: int) -> tuple[Matrix, Matrix, int]:
    """Its keys as columns, its values as rows, and how many there are."""
    first = span * plan.span
    keys = Matrix(_matrix(k, plan, head, first).start, k.column_stride, k.row_stride)
    return keys, _matrix(v, plan, head, first), min(plan.span, plan.keys - first)


@kernel
def _pack(lo: int, hi: int, thread: int, k: _Heads, v: _Heads, plan: _Plan, packed: Floats) -> None:
    """A job is one head's span."""
    for job in range(lo, hi):
        keys, values, count = _span(k, v, plan, job // plan.spans, job % plan.spans)
        _pack_span(keys, values, count, plan, packed + job * plan.span_floats)


@inline
def _pack_span(keys: Matrix, values: Matrix, count: int, plan: _Plan, panels: Floats) -> None:
    pack_matrix(keys, plan.depth, count, panels)
    pack_matrix(values, count, plan.width, panels + plan.key_floats)


@inline
def pack_matrix(b: Matrix, depth: int, columns: int, panels: Floats) -> None:
    for at in range(0, columns, PANEL):
        source, width = b.start + at * b.column_stride, min(PANEL, columns - at)
        pack_panel(source, b.row_stride, b.column_stride, depth, width, panels + at * depth)


@kernel
def _attend(
    lo: int,
    hi: int,
    thread: int,
    k: _Heads,
    v: _Heads,
    q: _Heads,
    bias: _Heads,
    result: _Heads,
    plan: _Plan,
    scale: float,
    guarded: bool,
    packed: Floats,
    scratch: Scratch,
) -> None:
    """A job is one head's block of queries."""
    scores, blocks = (
        Matrix(thread_scratch(scratch, thread), plan.pitch, 1),
        -(-plan.queries // plan.height),
    )
    peaks, sums = Floats(stack(_ROW_VECTORS)), Floats(stack(_ROW_VECTORS))
    by_panels, factors = plan.queries > FEW_ROWS, Floats(stack(1))
    for job in range(lo, hi):
        head, row = job // blocks, job % blocks * plan.height
        rows = min(plan.height, plan.queries - row)
        query, shift = _matrix(q, plan, head, row), _matrix(bias, plan, head, row)
        target = _matrix(result, plan, head, row)
        coming = (
            _matrix(q, plan, head + 1, row),
            _matrix(k, plan, head + 1, row),
            _matrix(v, plan, head + 1, row),
        )
        for first in range(0, rows, LANES):
            store(peaks + first, splat(_LOWEST))
            store(sums + first, splat(0.0))
        panels = scores.start + plan.height * plan.pitch
        if packed:
            panels = packed + head * plan.spans * plan.span_floats
        for span in range(plan.spans):
            keys, values, count = _span(k, v, plan, head, span)
            if by_panels and not packed and (job == lo or row == 0):
                _pack_span(keys, values, count, plan, panels)
            _multiply(by_panels, query, keys, panels, scores, (rows, plan.depth, count), False)
            terms = shift.start + span * plan.span * shift.column_stride
            for first in range(0, rows, LANES):  # These rows stay in the first-level cache.
                end, before = min(first + LANES, rows), load(peaks + first)
                for i in range(first, end):
                    line, added = _row(scores, i), terms + i * shift.row_stride
                    peaks[i] = max(peaks[i], adjust_scores(line, scale, added, line, count))
                store(factors, exp_of_negative(before - load(peaks + first)))
                for i in range(first, end):
                    weight = exponentiate(_row(scores, i), count, peaks[i])
                    sums[i] = sums[i] * factors[i - first] + weight
                    if span:
                        scale_row(_row(target, i), plan.width, factors[i - first])
                    else:  # Memory is idle here, and the next head's rows lie far apart.
                        _prefetch_rows(coming, i, plan.depth)
            sizes = rows, count, plan.width
            _multiply(by_panels, scores, values, panels + plan.key_floats, target, sizes, span > 0)
            panels += plan.span_floats
        for i in range(rows if plan.keys else 0):  # There are fewer results than weights.
            scale_row(_row(target, i), plan.width, 1.0 / sums[i])
        if guarded:
            _guard(target, rows, sums, _matrix(v, plan, head, 0), plan)


@inline
def _row(x: Matrix, row: int) -> Floats:
    return x.start + row * x.row_stride


@inline
def _prefetch_rows(matrices: tuple[Matrix, Matrix, Matrix], row: int, length: int) -> None:
    for at in range(0, length, LINE):
        for x in matrices:
            prefetch(_row(x, row) + at)


@noinline
def _guard(target: Matrix, rows: int, sums: Floats, values: Matrix, plan: _Plan) -> None:
    """Give a row with no valid weights the values times zero, through which a NaN still comes."""
    blank = Floats(0)
    for i in range(rows):
        if sums[i] > 0:
            continue
        if blank:
            copy_floats(blank, _row(target, i), (1, 0, 0), (plan.width, 1, 1))
            continue
        blank = _row(target, i)
        for column in range(plan.width):
            blank[column] = 0.0
        for key in range(plan.keys):
            for column in range(plan.width):
                blank[column] += single(0) * _row(values, key)[column * values.column_stride]


@inline
def _multiply(
    by_panels: bool,
    a: Matrix,
    b: Matrix,
    panels: Floats,
    c: Matrix,
    sizes: tuple[int, int, int],
    adds: bool,
) -> None:
    """`c = a @ b`. Through the panels of `b`, it can add to `c` instead."""
    rows, depth, columns = sizes
    if not by_panels:
        for i in range(rows):
            multiply_row(_row(a, i), b, _row(c, i), depth, columns)
        return
    multiply_packed(a, panels, c, sizes, adds)


@inline
def multiply_packed(
    a: Matrix, panels: Floats, c: Matrix, sizes: tuple[int, int, int], adds: bool
) -> None:
    """`c = a @ b`, or `c += a @ b`, for the panels of `b` from `pack_matrix`."""
    rows, depth, columns = sizes
    for at in range(0, columns, PANEL):
        panel, width, target = panels + at * depth, min(PANEL, columns - at), c.start + at
        ending = adding_to(target, c.row_stride, adds)
        multiply_panel(
            a.start,
            a.row_stride,
            panel,
            target,
            c.row_stride,
            rows,
            depth,
            width,
            ending,
            near=True,
        )

"""Attention over a key-value cache, with grouped heads, a causal mask and a sliding window.

The query heads that share a key head are rows of one block, so the cache is read once for all of
them. A job takes a block through a part of the keys that it can see, with the online softmax of
`products.attention`. A second kernel merges the parts. Keys that no row sees are not read.
"""

import math
from typing import NamedTuple

import numpy as np

from flowrt_kernels.ops.internal.cached_attention import GUARD_ALL, GUARD_MASKED
from flowrt_kernels.simd.compiler.kernel import inline, kernel, noinline
from flowrt_kernels.simd.compiler.language import (
    LANES,
    LINE,
    Bytes,
    Float16s,
    Floats,
    Ints,
    address_of,
)
from flowrt_kernels.simd.kernels.decoding.cache import (
    TYPICAL_LENGTH,
    Cache,
    CacheRows,
    append,
    cache_rows,
    carry,
    carry_rows,
    convert_rows,
    present_rows,
    stored_rows,
)
from flowrt_kernels.simd.kernels.decoding.masks import (
    Bias,
    Scoring,
    bias_row,
    bias_rows,
    bounded,
    is_masked,
    unhidden_end,
    window,
)
from flowrt_kernels.simd.kernels.decoding.rows import (
    add_scaled,
    cap_scores,
    clear,
    multiply_rows,
    row_at,
    scalar_exp,
)
from flowrt_kernels.simd.kernels.movement.copy import with_dense_rows
from flowrt_kernels.simd.kernels.products.attention import even_part, multiply_packed, pack_matrix
from flowrt_kernels.simd.kernels.products.batched import Matrix
from flowrt_kernels.simd.kernels.products.gemm import odd_lines, packed_size, product_work
from flowrt_kernels.simd.kernels.products.panel import TILE_ROWS
from flowrt_kernels.simd.kernels.statistics.softmax import adjust_scores, exponentiate, scale_row
from flowrt_kernels.simd.runtime.memory import round_up
from flowrt_kernels.simd.runtime.tape import Scratch, Tape, thread_scratch
from flowrt_kernels.simd.runtime.view import View

# Packing keys and values into panels costs as much as it saves for this many rows.
_FEW_ROWS = 12
# A block is short, so that a causal mask hides little of what it computes.
_BLOCK_ROWS = 96
# Keys at a time. They, their values and a block's scores stay in the L2 cache.
_SPAN = 256
_PITCH = odd_lines(_SPAN)
# Keys are divided into parts until a sample has this many jobs, or a part has only so many keys.
_JOBS, _LEAST_PART = 16, 64

# Where a row's peak starts. From minus infinity, a span that is all masked would give NaN.
_LOWEST = float(np.finfo(np.float32).min)


class _Plan(NamedTuple):
    """Row `token * group + member` of a key head is that token's query for one of its heads."""

    heads: int
    group: int
    rows: int
    depth: int
    width: int
    height: int
    blocks: int
    parts: int
    least_part: int
    sum_pitch: int  # A row of sums is `width` weighted values, the peak, and the total weight.


def cached_attention(
    tape: Tape,
    q: View,
    keys: Cache,
    values: Cache,
    extents: View,
    scoring: Scoring,
    bias: View | None = None,
    sinks: View | None = None,
) -> View:
    """Fill the caches, and attend to them. They must be `checked`, and `extents` made from them.

    q is [B,H,S,D], and the result [B,H,S,Dv] laid out as [B,S,H,Dv]. `bias` broadcasts to the
    scores. `sinks` has a further score for each head, whose value is zero.
    """
    k, v = keys.present, values.present
    fits = q.ndim == 4 and k.shape[:2] == v.shape[:2] and q.shape[::3] == k.shape[::3]
    if not fits or not k.shape[1] or q.shape[1] % k.shape[1]:
        raise ValueError(
            "queries, keys and values must be [batch, n * heads, queries, width], "
            f"[batch, heads, keys, width] and [batch, heads, keys, any], got {q}, {k} and {v}"
        )
    batch, heads, queries, depth = q.shape
    if sinks and sinks.shape != (heads,):
        raise ValueError(f"head_sink must have shape [{heads}], got {sinks}")
    plan = _plan(k.shape[1], heads // k.shape[1], queries, depth, v.shape[3])
    q, result = with_dense_rows(tape, q), tape.empty((batch, queries, heads, plan.width))
    for cache in (keys, values):
        append(tape, cache, extents)
        if plan.blocks != 1:  # A lone block does this as it reads.
            carry(tape, cache, extents)
    sums = tape.empty((batch * plan.heads, plan.parts, plan.rows, plan.sum_pitch))
    widest = max(depth, plan.width)
    panels = max(packed_size(depth, _SPAN), packed_size(_SPAN, plan.width))
    floats = plan.height * (_PITCH + round_up(depth, LINE)) + panels + _SPAN * widest
    seen = max(TYPICAL_LENGTH, queries)
    tape.call(
        _attend,
        batch * plan.heads * plan.blocks * plan.parts,
        (q, q.strides[:3], bias_rows(tape, bias, q)),
        (cache_rows(tape, keys), cache_rows(tape, values)),
        (extents, bounded(scoring), plan, sums, tape.scratch(floats)),
        work=batch * plan.heads * product_work(plan.rows, depth + plan.width, seen),
    )
    tape.call(
        _merge,
        batch * queries,
        (sums, sinks, sinks.strides[0] if sinks else 0, scoring.guard, plan, result),
        work=result.size,
    )
    return result.transpose((0, 2, 1, 3))


def _plan(heads: int, group: int, queries: int, depth: int, width: int) -> _Plan:
    rows = group * queries
    height, least_part = max(rows, 1), _LEAST_PART
    if rows > _FEW_ROWS:
        height, least_part = even_part(rows, _BLOCK_ROWS, TILE_ROWS), _SPAN
    blocks = -(-rows // height)
    parts = -(-_JOBS // max(1, heads * blocks))
    pitch = round_up(width + 2, LINE)
    return _Plan(heads, group, rows, depth, width, height, blocks, parts, least_part, pitch)


@kernel
def _attend(
    lo: int,
    hi: int,
    thread: int,
    q: Floats,
    q_strides: tuple[int, int, int],
    bias: Bias,
    bias_strides: tuple[int, int, int],
    keys: CacheRows,
    values: CacheRows,
    extents: Ints,
    scoring: Scoring,
    plan: _Plan,
    all_sums: Floats,
    scratch: Scratch,
) -> None:
    """A job is one key head's block of rows, with one part of the keys."""
    scores = Matrix(thread_scratch(scratch, thread), _PITCH, 1)
    query = Matrix(scores.start + plan.height * _PITCH, -(-plan.depth // LINE) * LINE, 1)
    room = query.start + plan.height * query.row_stride
    for job in range(lo, hi):
        head, part = job // (plan.parts * plan.blocks), job % plan.parts
        row = job // plan.parts % plan.blocks * plan.height
        rows, sample = min(plan.height, plan.rows - row), head // plan.heads
        start, length = extents[2 * sample], extents[2 * sample + 1]
        low = high = window(scoring, start + row // plan.group, length)[0]
        for i in range(row, row + rows):
            terms = bias_row(bias, _offset(bias_strides, plan, head, i))
            high = max(high, unhidden_end(terms, window(scoring, start + i // plan.group, length)))
        share = max(plan.least_part, -(-(high - low) // (plan.parts * LANES)) * LANES)
        begin, end = low + part * share, min(high, low + (part + 1) * share)
        if plan.blocks == 1:
            for cache in (keys, values):
                _carry_share(cache, head, start, 0, low, part, plan.parts)
                _carry_share(cache, head, start, high, cache.capacity[0], part, plan.parts)
        at = (head * plan.parts + part) * plan.rows + row
        sums = Matrix(all_sums + at * plan.sum_pitch, plan.sum_pitch, 1)
        for i in range(rows):
            row_at(sums, i)[plan.width] = _LOWEST if begin < end else -math.inf
            if begin < end:
                clear(row_at(sums, i), plan.width)
                row_at(sums, i)[plan.width + 1] = 0.0
                source = q + _offset(q_strides, plan, head, row + i)
                add_scaled(source, scoring.scale, row_at(query, i), plan.depth, False)
        for first in range(begin, end, _SPAN):
            count = min(_SPAN, end - first)
            if plan.blocks == 1:
                carry_rows(keys, head, start, first, first + count)
            coming = stored_rows(values, head, first)
            _multiply(query, rows, keys, head, (first, count), True, scores, plan, room, coming)
            for i in range(rows):
                seen = window(scoring, start + (row + i) // plan.group, length)
                terms = bias_row(bias, _offset(bias_strides, plan, head, row + i))
                _weigh(
                    row_at(scores, i),
                    (first, count),
                    seen,
                    terms,
                    scoring,
                    row_at(sums, i),
                    plan.width,
                )
            if plan.blocks == 1:
                carry_rows(values, head, start, first, first + count)
            coming = stored_rows(keys, head, first + count)
            _multiply(scores, rows, values, head, (first, count), False, sums, plan, room, coming)


@inline
def _offset(strides: tuple[int, int, int], plan: _Plan, head: int, row: int) -> int:
    """Of a key head's row, in a tensor whose axes are sample, query head and token."""
    member = head % plan.heads * plan.group + row % plan.group
    return head // plan.heads * strides[0] + member * strides[1] + row // plan.group * strides[2]


@inline
def _carry_share(
    cache: CacheRows, head: int, start: int, first: int, end: int, part: int, parts: int
) -> None:
    count = end - first
    if count:
        carry_rows(
            cache, head, start, first + count * part // parts, first + count * (part + 1) // parts
        )


@noinline
def _multiply(
    a: Matrix,
    rows: int,
    cache: CacheRows,
    head: int,
    span: tuple[int, int],
    are_keys: bool,
    c: Matrix,
    plan: _Plan,
    room: Floats,
    coming: Bytes,
) -> None:
    """`c = a @ keys.T` or `c += a @ values`, for a span of the cache. It may prefetch `coming`."""
    first, count = span
    source: Bytes = present_rows(cache, head) + first * cache.strides[2]
    size = plan.depth if are_keys else plan.width
    stride = cache.strides[2] // (2 if cache.is_half else 4)
    if plan.rows <= _FEW_ROWS:
        ahead, sizes = address_of(coming) - address_of(source), (rows, count, size)
        if cache.is_half:
            multiply_rows(a, Float16s(source), stride, c, sizes, are_keys, ahead)
        else:
            multiply_rows(a, Floats(source), stride, c, sizes, are_keys, ahead)
        return
    wide, panels = Floats(source), room + _SPAN * max(plan.depth, plan.width)
    if cache.is_half:
        convert_rows(Float16s(source), stride, room, count, size)
        wide, stride = room, size
    b = Matrix(wide, 1, stride) if are_keys else Matrix(wide, stride, 1)
    depth, columns = (size, count) if are_keys else (count, size)
    pack_matrix(b, depth, columns, panels)
    multiply_packed(a, panels, c, (rows, depth, columns), not are_keys)


@noinline
def _weigh(
    line: Floats,
    span: tuple[int, int],
    seen: tuple[int, int],
    bias: Bias,
    scoring: Scoring,
    sums: Floats,
    width: int,
) -> None:
    """Turn one row's scores for a span into weights, and scale its earlier sums to match."""
    first, count = span
    begin = min(count, max(0, seen[0] - first))
    end = max(begin, min(count, seen[1] - first))
    scores, size, terms = line + begin, end - begin, Floats(0)
    if scoring.softcap > 0:
        cap_scores(scores, size, scoring.softcap)
    if bias.start and bias.length[0] == 1:
        for at in range(size):
            scores[at] += bias.start[0]
    elif bias.start:
        terms = bias.start + first + begin
    before = sums[width]
    peak = max(before, adjust_scores(scores, 1.0, terms, scores, size))
    weight = exponentiate(scores, size, peak)
    if not weight >= 0:
        is_blank = scoring.guard == GUARD_MASKED and is_masked(bias, seen)
        peak, weight, end = before, 0.0 if is_blank else weight, begin
    clear(line, begin)
    clear(line + end, count - end)
    if peak > before and sums[width + 1] > 0:
        factor = scalar_exp(before - peak)
        scale_row(sums, width, factor)
        sums[width + 1] *= factor
    sums[width] = peak
    sums[width + 1] += weight


@kernel
def _merge(
    lo: int,
    hi: int,
    thread: int,
    all_sums: Floats,
    sinks: Floats,
    sink_stride: int,
    guard: int,
    plan: _Plan,
    result: Floats,
) -> None:
    """A job is one token."""
    heads, tokens, width = plan.heads * plan.group, plan.rows // plan.group, plan.width
    for job in range(lo, hi):
        for head in range(heads):
            key_head = job // tokens * plan.heads + head // plan.group
            at = key_head * plan.parts * plan.rows + job % tokens * plan.group + head % plan.group
            sums = Matrix(all_sums + at * plan.sum_pitch, plan.rows * plan.sum_pitch, 1)
            sink = sinks[head * sink_stride] if sinks else -math.inf
            parts, peak = 0, max(_LOWEST, sink)
            while parts < plan.parts and row_at(sums, parts)[width] != -math.inf:
                parts, peak = parts + 1, max(peak, row_at(sums, parts)[width])
            weight = scalar_exp(sink - peak) if sinks else 0.0
            for part in range(parts):
                weight += row_at(sums, part)[width + 1] * scalar_exp(
                    row_at(sums, part)[width] - peak
                )
            is_blank = guard == GUARD_ALL or (guard == GUARD_MASKED and weight == 0)
            factor = 1 / weight if weight > 0 else 0.0 if is_blank else math.nan
            target = result + (job * heads + head) * width
            for i in range(width if parts == 0 else 0):
                target[i] = 0.0 if weight >= 0 else factor
            for part in range(parts):
                share = factor * scalar_exp(row_at(sums, part)[width] - peak)
                add_scaled(row_at(sums, part), share, target, width, part > 0)

"""Attention over a cache of pages. `ops.internal.paged_attention` describes the operands.

A query takes a softmax over each page by itself, and folds the pages' sums together in order. So
its result is the same to the last bit whatever else is in the call: alone or in a batch, in a
prompt's chunk or as a new token. Keys are stored transposed, so neither product packs anything.
"""

import math
from typing import NamedTuple

import numpy as np

from flowrt_kernels.ops.internal.paged_attention import PAGE
from flowrt_kernels.simd.compiler.kernel import inline, kernel
from flowrt_kernels.simd.compiler.language import (
    LANES,
    LINE,
    Floats,
    Ints,
    address_of,
    at_least,
    fma,
    lane,
    largest,
    load,
    select,
    splat,
    store,
    total,
)
from flowrt_kernels.simd.kernels.decoding.cache import convert_rows
from flowrt_kernels.simd.kernels.decoding.masks import (
    Bias,
    Scoring,
    bias_row,
    bias_rows,
    bounded,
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
from flowrt_kernels.simd.kernels.movement.copy import contiguous, with_dense_rows
from flowrt_kernels.simd.kernels.pointwise.functions import LOG2_E, exp2_of_negative
from flowrt_kernels.simd.kernels.products.batched import Matrix
from flowrt_kernels.simd.kernels.products.gemm import product_work
from flowrt_kernels.simd.runtime.memory import round_up
from flowrt_kernels.simd.runtime.tape import Scratch, Tape, thread_scratch
from flowrt_kernels.simd.runtime.view import View

# A block's queries, scores and sums share the L1 cache with half a page.
_BLOCK_ROWS = 24

# Where a row's peak starts. From minus infinity, a page that is all masked would give NaN.
_LOWEST = float(np.finfo(np.float32).min)


class _Cache(NamedTuple):
    pages: Floats
    page_count: int
    page_size: int
    offset: int
    tables: Ints
    table_length: int
    starts: Ints
    heads: int
    added: int
    depth: int
    width: int


class _Plan(NamedTuple):
    """Row `token * group + member` of a key head is that token's query for one of its heads."""

    all_heads: int  # The key heads of all samples.
    group: int
    rows: int
    blocks: int
    parts: int  # A lone block would leave threads idle, so there each page is a job.
    pitch: int  # A row of sums is `width` weighted values, the peak, and the total weight.


def paged_attention(
    tape: Tape,
    q: View,
    k: View,
    v: View,
    pages: View,
    tables: View,
    starts: View,
    scoring: Scoring,
    bias: View | None = None,
    sinks: View | None = None,
    offset: int = 0,
) -> View:
    """It writes to `pages`, which is dense. The result is [B,H,S,Dv], laid out as [B,S,H,Dv]."""
    _check_shapes(q, k, v, tables, starts, sinks)
    (batch, heads, added, depth), width, group = k.shape, v.shape[3], q.shape[1] // k.shape[1]
    if pages.ndim != 2 or not 0 <= offset <= pages.shape[1] - heads * (depth + width) * PAGE:
        raise ValueError(f"{pages} have no room for {k} and {v} from {offset} on")
    q, k, v = (with_dense_rows(tape, x) for x in (q, k, v))
    places = contiguous(tape, tables), tables.shape[1], contiguous(tape, starts)
    cache = pages, pages.shape, offset, places, (heads, added, depth, width)
    tape.call(
        _append,
        batch * heads,
        (cache, k, k.strides[:3], v, v.strides[:3]),
        tape.length(bias, -1) if bias and bias.shape else None,
        work=k.size * (16 if added == 1 else 4),  # A lone token misses the cache for each float.
        problem="each sample's table must list pages for all its tokens, and a bias cover them",
    )
    rows = group * added
    blocks = -(-rows // _BLOCK_ROWS)
    parts = tables.shape[1] if blocks == 1 else 1
    plan = _Plan(batch * heads, group, rows, blocks, parts, round_up(width + 2, LINE))
    sums = tape.empty((batch * heads, parts, rows, plan.pitch))
    scratch = tape.scratch(_BLOCK_ROWS * (PAGE + round_up(depth, LINE) + plan.pitch + 6))
    tape.call(
        _attend,
        batch * heads * blocks * parts,
        (q, q.strides[:3], bias_rows(tape, bias, q)),
        (cache, bounded(scoring), plan, sums, scratch),
        work=batch * heads * product_work(rows, depth + width, tables.shape[1] * PAGE),
    )
    result = tape.empty((batch, added, heads * group, width))
    tape.call(
        _merge,
        batch * added,
        (sums, sinks and contiguous(tape, sinks), cache, plan, result),
        work=result.size * parts,
    )
    return result.transpose((0, 2, 1, 3))


def _check_shapes(
    q: View, k: View, v: View, tables: View, starts: View, sinks: View | None
) -> None:
    if q.ndim == k.ndim == v.ndim == 4 and tables.ndim == 2:
        batch, heads, added, depth = k.shape
        if (
            heads
            and q.shape == (batch, q.shape[1] // heads * heads, added, depth)
            and v.shape[:3] == k.shape[:3]
            and starts.shape == tables.shape[:1] == (batch,)
            and (sinks is None or sinks.shape == q.shape[1:2])
        ):
            return
    raise ValueError(f"{q}, {k} and {v} do not fit each other, {tables} and {starts}")


@inline
def _keys(cache: _Cache, head: int, index: int) -> Floats:
    """In the page that a sample has at `index`. `head` counts through all samples."""
    page = cache.tables[head // cache.heads * cache.table_length + index]
    size = (cache.depth + cache.width) * PAGE
    return cache.pages + page * cache.page_size + cache.offset + head % cache.heads * size


@kernel
def _append(
    lo: int,
    hi: int,
    thread: int,
    cache: _Cache,
    k: Floats,
    k_strides: tuple[int, int, int],
    v: Floats,
    v_strides: tuple[int, int, int],
    bias_length: Ints,
) -> bool:
    """The other kernels trust the tables and starts, so every check of them is here."""
    for head in range(lo, hi):
        sample, own = head // cache.heads, head % cache.heads
        start = cache.starts[sample]
        if not 0 <= start <= cache.table_length * PAGE - cache.added:
            return True
        if bias_length and bias_length[0] != 1 and bias_length[0] < start + cache.added:
            return True
        for index in range(-(-(start + cache.added) // PAGE)):
            if not 0 <= cache.tables[sample * cache.table_length + index] < cache.page_count:
                return True
        for token in range(cache.added):
            keys, place = _keys(cache, head, (start + token) // PAGE), (start + token) % PAGE
            key = k + sample * k_strides[0] + own * k_strides[1] + token * k_strides[2]
            for i in range(cache.depth):
                keys[i * PAGE + place] = key[i]
            value = v + sample * v_strides[0] + own * v_strides[1] + token * v_strides[2]
            convert_rows(value, 0, keys + cache.depth * PAGE + place * cache.width, 1, cache.width)
    return False


@kernel
def _attend(
    lo: int,
    hi: int,
    thread: int,
    q: Floats,
    q_strides: tuple[int, int, int],
    bias: Bias,
    bias_strides: tuple[int, int, int],
    cache: _Cache,
    scoring: Scoring,
    plan: _Plan,
    all_sums: Floats,
    scratch: Scratch,
) -> None:
    """A job is one key head's block of rows, with all of its pages or with one."""
    depth, width = cache.depth, cache.width
    scores = Matrix(thread_scratch(scratch, thread), PAGE, 1)
    page_sums = Matrix(row_at(scores, _BLOCK_ROWS), plan.pitch, 1)
    query = Matrix(row_at(page_sums, _BLOCK_ROWS), -(-depth // LINE) * LINE, 1)
    # For each row: the first key that it sees, the end of those, and its row of the bias.
    masks = Ints(row_at(query, _BLOCK_ROWS))
    for job in range(lo, hi):
        head, part = job // (plan.parts * plan.blocks), job % plan.parts
        row = job // plan.parts % plan.blocks * _BLOCK_ROWS
        rows, start = min(_BLOCK_ROWS, plan.rows - row), cache.starts[head // cache.heads]
        length = start + cache.added
        if part * PAGE >= length:
            continue
        at = (head * plan.parts + part) * plan.rows + row
        sums = Matrix(all_sums + at * plan.pitch, plan.pitch, 1)
        low = high = window(scoring, start + row // plan.group, length)[0]
        for i in range(rows):
            terms = _terms(bias, _offset(bias_strides, cache, plan, head, row + i), length)
            seen = window(scoring, start + (row + i) // plan.group, length)
            masks[3 * i], masks[3 * i + 1] = seen
            masks[3 * i + 2] = address_of(terms.start)
            high = max(high, unhidden_end(terms, seen))
            source = q + _offset(q_strides, cache, plan, head, row + i)
            add_scaled(source, scoring.scale, row_at(query, i), depth, False)
            clear(row_at(sums, i), width)
            row_at(sums, i)[width], row_at(sums, i)[width + 1] = _LOWEST, 0.0
        pages = -(-high // PAGE)
        end = min(pages, part + 1) if plan.parts > 1 else pages
        for index in range(max(part, low // PAGE), end):
            keys, first = _keys(cache, head, index), index * PAGE
            values, count = keys + depth * PAGE, min(PAGE, high - first)
            clear(scores.start, rows * PAGE)
            multiply_rows(query, keys, PAGE, scores, (rows, depth, PAGE), False, 4 * depth * PAGE)
            clear(page_sums.start, rows * plan.pitch)
            for i in range(rows):
                span = masks[3 * i] - first, masks[3 * i + 1] - first
                terms = Bias(Floats(masks[3 * i + 2]), bias.length)
                totals = row_at(page_sums, i) + width
                _weigh(row_at(scores, i), first, span, terms, scoring.softcap, totals)
            coming = _keys(cache, min(head + 1, plan.all_heads - 1), 0)
            if index + 1 < pages:
                coming = _keys(cache, head, index + 1)
            ahead = address_of(coming) - address_of(values)
            multiply_rows(scores, values, width, page_sums, (rows, count, width), False, ahead)
            for i in range(rows):
                _fold(row_at(sums, i), row_at(page_sums, i), width)


@inline
def _offset(strides: tuple[int, int, int], cache: _Cache, plan: _Plan, head: int, row: int) -> int:
    """Of a key head's row, in a tensor whose axes are sample, query head and token."""
    member = head % cache.heads * plan.group + row % plan.group
    return head // cache.heads * strides[0] + member * strides[1] + row // plan.group * strides[2]


@inline
def _terms(bias: Bias, row: int, length: int) -> Bias:
    """A row of the bias, without the padding before a sample of this length."""
    terms = bias_row(bias, row)
    if terms.start and terms.length[0] > 1:
        return Bias(terms.start + terms.length[0] - length, terms.length)
    return terms


@inline
def _weigh(
    line: Floats, first: int, seen: tuple[int, int], bias: Bias, softcap: float, totals: Floats
) -> None:
    """Turn one row's scores for the page at `first` into weights, and note their peak and total.

    `seen` counts from the start of the page.
    """
    if softcap > 0:
        cap_scores(line, PAGE, softcap)
    begin = min(PAGE, max(0, seen[0]))
    end = max(begin, min(PAGE, seen[1]))
    if bias.start and bias.length[0] == 1:
        for at in range(PAGE):
            line[at] += bias.start[0]
    elif bias.start:
        add_scaled(bias.start + first + begin, 1.0, line + begin, end - begin, True)
    for at in range(0, begin, LANES):
        store(line + at, splat(-math.inf), begin - at)
    for at in range(end, PAGE, LANES):
        store(line + at, splat(-math.inf), PAGE - at)
    peaks = splat(_LOWEST)
    for at in range(0, PAGE, LANES):
        peaks = at_least(peaks, load(line + at))
    peak, weights = largest(peaks), splat(0.0)
    for at in range(0, PAGE, LANES):
        weight = exp2_of_negative((load(line + at) - peak) * LOG2_E)
        store(line + at, weight)
        weights += weight
    totals[0], totals[1] = peak, total(weights)


@inline
def _fold(sums: Floats, more: Floats, width: int) -> None:
    """Add a later page's sums. Those with the lower peak are scaled down to the higher.

    Every step is written out, so that both kernels round alike.
    """
    before, now = splat(sums[width]), splat(more[width])
    factor, rises = exp2_of_negative(-abs(before - now) * LOG2_E), now > before
    old, new = select(rises, factor, 1.0), select(rises, 1.0, factor)
    weight = fma(more[width + 1], new, old * sums[width + 1])
    for at in range(0, width, LANES):
        store(sums + at, fma(load(more + at), new, load(sums + at) * old))
    sums[width], sums[width + 1] = lane(at_least(before, now), 0), lane(weight, 0)


@kernel
def _merge(
    lo: int,
    hi: int,
    thread: int,
    all_sums: Floats,
    sinks: Floats,
    cache: _Cache,
    plan: _Plan,
    result: Floats,
) -> None:
    """A job is one token. A row that sees no key gives zeros."""
    heads, width = cache.heads * plan.group, cache.width
    for job in range(lo, hi):
        sample, token = job // cache.added, job % cache.added
        parts = min(plan.parts, -(-(cache.starts[sample] + cache.added) // PAGE))
        for head in range(heads):
            key_head = sample * cache.heads + head // plan.group
            at = key_head * plan.parts * plan.rows + token * plan.group + head % plan.group
            sums = all_sums + at * plan.pitch
            for part in range(1, parts):
                _fold(sums, sums + part * plan.rows * plan.pitch, width)
            share, weight = 1.0, sums[width + 1]
            if sinks:
                peak = max(sums[width], sinks[head])
                share = scalar_exp(sums[width] - peak)
                weight = weight * share + scalar_exp(sinks[head] - peak)
            factor = share / weight if weight != 0 else 0.0
            add_scaled(sums, factor, result + (job * heads + head) * width, width, False)

"""A key-value cache: adding new tokens to it, and carrying the old ones into a new buffer.

Kernels read a cache's length as data, so one recording serves a cache of any length.
"""

from typing import NamedTuple

import numpy as np

from flowrt_kernels.dtypes import FLOAT32
from flowrt_kernels.simd.compiler.kernel import inline, kernel, noinline
from flowrt_kernels.simd.compiler.language import (
    LANES,
    AnyFloats,
    Bytes,
    Float16s,
    Floats,
    Ints,
    address_of,
    copy_bytes,
    load,
    store,
)
from flowrt_kernels.simd.kernels.movement.copy import contiguous, with_dense_rows
from flowrt_kernels.simd.runtime.tape import Argument, Tape
from flowrt_kernels.simd.runtime.view import View

CACHE_TYPES = FLOAT32, np.dtype(np.float16)

TYPICAL_LENGTH = 512
"""Work is estimated for this many cached tokens, since the real number is not known yet."""


class Cache(NamedTuple):
    """Keys or values, as [batch, heads, tokens, width].

    Without `new`, attention only reads `present`. With it, `present` gets each sample's tokens from
    `past`, then the new ones, then zeros. If `present` is `past` itself, it only gets the new ones.
    """

    present: View
    past: View | None = None
    new: View | None = None


class CacheRows(NamedTuple):
    """The parameter type for what `cache_rows` gives. Strides count bytes."""

    past: Bytes
    held: Ints
    present: Bytes
    capacity: Ints
    strides: tuple[int, int, int]
    heads: int
    added: int  # Negative for a cache that is only read. Any other is dense, and may grow.
    is_half: bool


def checked(tape: Tape, cache: Cache) -> Cache:
    """The cache, laid out as the kernels need it."""
    present, past, new = cache
    given = [view for view in cache if view]
    if any(x.ndim != 4 for x in given) or len({(*x.shape[:2], x.shape[3]) for x in given}) > 1:
        raise ValueError(
            f"a cache and its new tokens must agree as [batch, heads, any, width], got {given[1:]}"
        )
    if present.dtype not in CACHE_TYPES or (past and past.dtype != present.dtype):
        raise ValueError(f"a cache must be float32 or float16, got {given}")
    if new is None:
        return Cache(with_dense_rows(tape, present))
    return Cache(present, past and contiguous(tape, past), with_dense_rows(tape, new))


def cache_rows(tape: Tape, cache: Cache) -> Argument:
    present, past, new = cache
    _, heads, _, width = present.shape
    strides = present.strides[:3] if new is None else (heads * width, width, width)
    return (
        (past, tape.length(past, 2) if past else tape.table([0])),
        (present, tape.length(present, 2)),
        tuple(stride * present.dtype.itemsize for stride in strides),
        (heads, new.shape[2] if new else -1, present.dtype != FLOAT32),
    )


@inline
def present_rows(cache: CacheRows, head: int) -> Bytes:
    """`head` counts through all samples."""
    offset = head // cache.heads * cache.strides[0] + head % cache.heads * cache.strides[1]
    return cache.present + (offset if cache.added < 0 else offset * cache.capacity[0])


@inline
def past_rows(cache: CacheRows, head: int) -> Bytes:
    return cache.past + head * cache.held[0] * cache.strides[2]


@inline
def stored_rows(cache: CacheRows, head: int, first: int) -> Bytes:
    """Where old tokens lie before they are carried."""
    rows = past_rows(cache, head) if is_carried(cache) else present_rows(cache, head)
    return rows + first * cache.strides[2]


@inline
def is_carried(cache: CacheRows) -> bool:
    return cache.added >= 0 and address_of(cache.past) != address_of(cache.present)


def append(tape: Tape, cache: Cache, extents: View) -> None:
    """Write the new tokens, from each sample's `extents[sample, 0]` on, as far as there is room."""
    if (new := cache.new) is not None:
        batch, heads, _, width = new.shape
        arguments = cache_rows(tape, cache), extents, new, new.strides[:3], width
        tape.call(_append, batch * heads, *arguments, work=new.size)


@kernel
def _append(
    lo: int,
    hi: int,
    thread: int,
    cache: CacheRows,
    extents: Ints,
    new: Floats,
    strides: tuple[int, int, int],
    width: int,
) -> None:
    for head in range(lo, hi):
        sample = head // cache.heads
        start = extents[2 * sample]
        source = new + sample * strides[0] + head % cache.heads * strides[1]
        target = present_rows(cache, head) + start * cache.strides[2]
        count = min(cache.added, cache.capacity[0] - start)
        if cache.is_half:
            convert_rows(source, strides[2], Float16s(target), count, width)
        else:
            convert_rows(source, strides[2], Floats(target), count, width)


@inline
def convert_rows(source: AnyFloats, stride: int, target: AnyFloats, rows: int, width: int) -> None:
    """Copy rows that lie `stride` apart to a dense matrix, which may be of another type."""
    for row in range(rows):
        for at in range(0, width, LANES):
            value = load(source + row * stride + at, width - at)
            store(target + row * width + at, value, width - at)


def carry(tape: Tape, cache: Cache, extents: View) -> None:
    """Write all of `present` but the new tokens."""
    if cache.new is not None:
        batch, heads, _, width = cache.present.shape
        work = batch * heads * TYPICAL_LENGTH * width
        tape.call(_carry, batch * heads, cache_rows(tape, cache), extents, work=work)


@kernel
def _carry(lo: int, hi: int, thread: int, cache: CacheRows, extents: Ints) -> None:
    for head in range(lo, hi):
        carry_rows(cache, head, extents[2 * (head // cache.heads)], 0, cache.capacity[0])


@noinline
def carry_rows(cache: CacheRows, head: int, start: int, first: int, end: int) -> None:
    """As `carry`, for one head's rows from `first` to `end`. Its new tokens are at `start`."""
    if not is_carried(cache):
        return
    size, target = cache.strides[2], present_rows(cache, head)
    if first < min(end, start):
        source = past_rows(cache, head) + first * size
        copy_bytes(source, target + first * size, (min(end, start) - first) * size)
    for at in range(max(first, start + cache.added) * size, end * size):
        target[at] = 0

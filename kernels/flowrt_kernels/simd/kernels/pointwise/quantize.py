"""Dynamic quantization: find the range of some floats, then turn them into bytes."""

import math
from typing import NamedTuple

from flowrt_kernels.ops.quantization.quantize import UINT8
from flowrt_kernels.simd.compiler.integers import store_integers
from flowrt_kernels.simd.compiler.kernel import inline, kernel
from flowrt_kernels.simd.compiler.language import (
    LANES,
    Bytes,
    Floats,
    at_least,
    at_most,
    high_half,
    is_nan,
    lane,
    largest,
    load,
    low_half,
    pair,
    rint,
    select,
    single,
    splat,
    total,
)
from flowrt_kernels.simd.kernels.movement.copy import contiguous
from flowrt_kernels.simd.kernels.pointwise.functions import load_pair
from flowrt_kernels.simd.kernels.quantized.requantize import Encoding, encode
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import View, merge_axes

_JOB_ITEMS = 4096
# Reading shorter runs where they lie would cost more than a copy that closes their gaps.
_SHORTEST_RUN = 128
_PAIR = 2 * LANES


def dynamic_quantize(tape: Tape, x: View) -> list[View]:
    """DynamicQuantizeLinear: the codes, in the order of `x`, their scale and their zero point."""
    order, jobs = x.order, max(1, -(-x.size // _JOB_ITEMS))
    ordered = x.transpose(order)
    loops = merge_axes(ordered.shape, ordered.strides)
    if len(loops) == 2 and loops[1][1] == 1 and loops[1][0] >= _SHORTEST_RUN:
        source = x, x.size, loops[1][0], loops[0][1]
    else:
        source = contiguous(tape, x, order), x.size, _JOB_ITEMS, _JOB_ITEMS
    ends, scale, zero = tape.empty((jobs, 2)), tape.empty(()), tape.empty((), UINT8)
    codes = tape.empty(x.shape, UINT8, order)
    tape.call(_find_ends, jobs, source, ends, work=x.size)
    tape.call(_choose_scale, 1, ends, jobs, scale, zero, work=0)
    tape.call(_encode, jobs, source, scale, zero, codes, work=x.size)
    return [codes, scale, zero]


@inline
def range_of(x: Floats, count: int) -> tuple[float, float]:
    """The least and the greatest of the items and zero. Both are NaN if any item is."""
    low = high = spoiled = pair(splat(0.0), splat(0.0))
    for at in range(0, count, _PAIR):
        value = load_pair(x + at) if at + _PAIR <= count else load_pair(x + at, count - at)
        low, high = at_most(low, value), at_least(high, value)
        spoiled = select(is_nan(value), 1.0, spoiled)
    if total(low_half(spoiled) + high_half(spoiled)) > 0:
        return single(math.nan), single(math.nan)
    least = -largest(-at_most(low_half(low), high_half(low)))
    return least, largest(at_least(low_half(high), high_half(high)))


@inline
def scale_and_zero(x: Floats, count: int) -> tuple[float, int]:
    """As DynamicQuantizeLinear chooses them."""
    low, high = range_of(x, count)
    scale = single(1) if low == high else (high - low) / single(255)
    steps = rint(splat(-low) / scale)
    return scale, int(lane(at_most(select(steps > 0.0, steps, 0.0), 255.0), 0))


@inline
def unsigned_encoding(zero: int) -> Encoding:
    return Encoding(zero, single(-zero), single(255 - zero))


@inline
def quantize(x: Floats, count: int, scale: float, zero: int, codes: Bytes) -> None:
    encoding, whole = unsigned_encoding(zero), count - count % LANES
    for at in range(0, whole, LANES):
        store_integers(codes + at, encode(load(x + at) / scale, encoding))
    if whole < count:
        last = encode(load(x + whole, count - whole) / scale, encoding)
        store_integers(codes + whole, last, count - whole)


class _Source(NamedTuple):
    """`size` items, in runs of `width` that begin `stride` apart."""

    start: Floats
    size: int
    width: int
    stride: int


@inline
def _run_at(x: _Source, item: int, end: int) -> tuple[Floats, int]:
    """Where an item lies, and how many lie side by side from there, up to the `end`."""
    run, at = item // x.width, item % x.width
    return x.start + run * x.stride + at, min(x.width - at, end - item)


@kernel
def _find_ends(lo: int, hi: int, thread: int, x: _Source, ends: Floats) -> None:
    for job in range(lo, hi):
        item, end = job * _JOB_ITEMS, min((job + 1) * _JOB_ITEMS, x.size)
        low = high = single(0)
        while item < end and low == low:
            start, count = _run_at(x, item, end)
            least, greatest = range_of(start, count)
            low, high = low if low < least else least, high if high > greatest else greatest
            item += count
        ends[2 * job], ends[2 * job + 1] = low, high


@kernel
def _choose_scale(
    lo: int, hi: int, thread: int, ends: Floats, jobs: int, scale: Floats, zero: Bytes
) -> None:
    scale[0], zero[0] = scale_and_zero(ends, 2 * jobs)


@kernel
def _encode(
    lo: int, hi: int, thread: int, x: _Source, scale: Floats, zero: Bytes, codes: Bytes
) -> None:
    item, end = lo * _JOB_ITEMS, min(hi * _JOB_ITEMS, x.size)
    while item < end:
        start, count = _run_at(x, item, end)
        quantize(start, count, scale[0], zero[0], codes + item)
        item += count

"""DynamicQuantizeLinear: find a tensor's range, then turn it into bytes."""

import math

from flowrt_kernels.ops.quantization.quantize import UINT8
from flowrt_kernels.simd.compiler.kernel import inline, kernel
from flowrt_kernels.simd.compiler.language import (
    LANES,
    Bytes,
    Floats,
    Vector,
    at_least,
    at_most,
    is_nan,
    lane,
    largest,
    load,
    rint,
    select,
    single,
    splat,
    stack,
    store,
    total,
)
from flowrt_kernels.simd.kernels.movement.copy import contiguous
from flowrt_kernels.simd.kernels.pointwise.formula import narrow
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import View

_JOB_ITEMS = 8192
_STAGED_VECTORS = 16


def dynamic_quantize(tape: Tape, x: View) -> list[View]:
    """The codes, laid out like `x`, their scale and their zero point."""
    x = contiguous(tape, x, x.order)
    jobs = max(1, -(-x.size // _JOB_ITEMS))
    ends, scale, zero = tape.empty((jobs, 2)), tape.empty(()), tape.empty((), UINT8)
    codes = tape.empty(x.shape, UINT8, x.order)
    tape.call(_find_ends, jobs, x, x.size, ends, work=x.size // 2)
    tape.call(_choose_scale, 1, ends, jobs, scale, zero, work=0)
    tape.call(_encode, jobs, x, x.size, scale, zero, codes, work=x.size)
    return [codes, scale, zero]


@inline
def _ends(x: Floats, count: int) -> tuple[float, float]:
    """The least and the greatest of the items and zero. Both are NaN if any item is."""
    low = high = spoiled = splat(0.0)
    for at in range(0, count, LANES):
        value = load(x + at, count - at)
        low, high = at_most(low, value), at_least(high, value)
        spoiled = select(is_nan(value), 1.0, spoiled)
    if total(spoiled) > 0:
        return single(math.nan), single(math.nan)
    return -largest(-low), largest(high)


@kernel
def _find_ends(lo: int, hi: int, thread: int, x: Floats, size: int, ends: Floats) -> None:
    for job in range(lo, hi):
        start = job * _JOB_ITEMS
        ends[2 * job], ends[2 * job + 1] = _ends(x + start, min(_JOB_ITEMS, size - start))


@inline
def _saturated(steps: Vector) -> Vector:
    return at_most(select(steps > 0.0, steps, 0.0), 255.0)


@kernel
def _choose_scale(
    lo: int, hi: int, thread: int, ends: Floats, jobs: int, scale: Floats, zero: Bytes
) -> None:
    low, high = _ends(ends, 2 * jobs)
    scale[0] = single(1) if low == high else (high - low) / single(255)
    zero[0] = int(lane(_saturated(rint(splat(-low) / scale[0])), 0))


@kernel
def _encode(
    lo: int, hi: int, thread: int, x: Floats, size: int, scale: Floats, zero: Bytes, codes: Bytes
) -> None:
    staged, step, offset = Floats(stack(_STAGED_VECTORS)), scale[0], single(zero[0])
    end = min(hi * _JOB_ITEMS, size)
    for start in range(lo * _JOB_ITEMS, end, _STAGED_VECTORS * LANES):
        count = min(_STAGED_VECTORS * LANES, end - start)
        for at in range(0, count, LANES):
            store(staged + at, _saturated(rint(load(x + start + at, count - at) / step) + offset))
        narrow(staged, codes + start, count)

"""LogSoftmax, which keeps the digits of a result that is nearly zero."""

import math

from flowrt_kernels.simd.compiler.kernel import inline, kernel
from flowrt_kernels.simd.compiler.language import (
    LANES,
    Floats,
    equal,
    lane,
    load,
    pair,
    select,
    splat,
    store,
    total,
)
from flowrt_kernels.simd.kernels.pointwise.functions import exp_of_negative, load_pair, log1p
from flowrt_kernels.simd.kernels.statistics.softmax import PART, adjust_scores, along_axis
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import View


def log_softmax(tape: Tape, x: View, axis: int = -1) -> View:
    return along_axis(tape, _log_softmax, x, axis)


@kernel
def _log_softmax(
    lo: int, hi: int, thread: int, x: Floats, stride: int, y: Floats, width: int
) -> None:
    for row in range(lo, hi):
        target = y + row * width
        peak = adjust_scores(x + row * stride, 1.0, Floats(0), target, width)
        shift = lane(log1p(splat(_sum_beside_peak(target, width, peak))), 0)
        for at in range(0, width, LANES):
            store(target + at, load(target + at, width - at) - peak - shift, width - at)


@inline
def _sum_beside_peak(x: Floats, width: int, peak: float) -> float:
    """`sum(exp(x - peak)) - 1`. The peak's own term stays out, since it would swallow tiny ones."""
    others, peaks = 0.0, -1.0
    for first in range(0, width, PART):
        sums = ties = pair(splat(0.0), splat(0.0))
        for at in range(first, min(first + PART, width), 2 * LANES):
            shifted = load_pair(x + at, width - at, -math.inf) - peak
            sums += select(equal(shifted, 0.0), 0.0, exp_of_negative(shifted))
            ties += select(equal(shifted, 0.0), 1.0, 0.0)
        others, peaks = others + total(sums), peaks + total(ties)
    return others + peaks

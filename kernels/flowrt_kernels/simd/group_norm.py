"""Instance and group normalization, with the channels either first or last in memory."""

import math

from flowrt_kernels.ops.normalization import check_groups
from flowrt_kernels.simd.conv import per_channel
from flowrt_kernels.simd.copy import contiguous, reshape
from flowrt_kernels.simd.kernel import kernel
from flowrt_kernels.simd.language import LANES, Floats, load, single, splat, store
from flowrt_kernels.simd.norm import fits_float32, float64_statistics
from flowrt_kernels.simd.reduction import MEAN, SQUARES, Extent, mean, pixel_axes, reduce_middle
from flowrt_kernels.simd.tape import Tape
from flowrt_kernels.simd.view import View

# A job's results take half of the 32 KiB first-level cache.
_BLOCK_FLOATS = 4096


def group_norm(
    tape: Tape, x: View, scale: View, bias: View, *, epsilon: float, groups: int | None = None
) -> View:
    """`scale` and `bias` have a value for each channel. By default each channel is a group."""
    pixels = pixel_axes(x)
    batch, channels = x.shape[:2]
    if groups is not None:
        check_groups(channels, groups)
    scales, biases = (
        per_channel(tape, "scale", scale, channels),
        per_channel(tape, "B", bias, channels),
    )
    order = (0, *pixels, 1) if x.strides[1] == 1 else (0, 1, *pixels)
    x, y = contiguous(tape, x, order), tape.empty(x.shape, order=order)
    area = math.prod(x.shape[2:])
    extent = (batch, area, channels) if order[-1] == 1 else (batch * channels, area, 1)

    members = 1 if groups is None else channels // groups
    means, variances, gains = (tape.empty((batch, channels)) for _ in range(3))
    reduce_middle(tape, MEAN, x, extent, None, area, means)
    if members > 1:
        grouped = reshape(tape, means, (batch, channels // members, members))
        means = contiguous(tape, mean(tape, grouped, [2]).broadcast_to(grouped.shape))
    reduce_middle(tape, SQUARES, x, extent, means, area, variances)
    jobs, statistics = batch * channels // max(members, 1), (means, variances, gains)
    tape.call(_gains, jobs, x, extent, channels, members, statistics, scales, epsilon, work=jobs)
    rows = -(-_BLOCK_FLOATS // max(extent[2], 1))
    jobs = extent[0] * -(-area // rows)
    tape.call(_normalize, jobs, x, y, extent, rows, means, gains, biases, channels, work=y.size)
    return y


@kernel
def _gains(
    lo: int,
    hi: int,
    thread: int,
    x: Floats,
    extent: Extent,
    channels: int,
    members: int,
    means: Floats,
    variances: Floats,
    gains: Floats,
    scale: Floats,
    epsilon: float,
) -> None:
    """A job is one sample's group of `members` channels, whose variances it pools."""
    _, area, inner = extent
    for first in range(lo * members, hi * members, members):
        variance = 0.0
        for own in range(first, first + members):
            variance += variances[own]
        variance = variance / members + epsilon
        middle, inverse = means[first], single(1.0 / math.sqrt(variance))
        if not fits_float32(variance):
            start, rows, width = first * area, 1, members * area
            if inner > 1:
                start, rows, width = first // inner * area * inner + first % inner, area, members
            middle, inverse = float64_statistics(x + start, rows, inner, width, epsilon, True)
        for own in range(first, first + members):
            means[own], gains[own] = middle, scale[own % channels] * inverse


@kernel
def _normalize(
    lo: int,
    hi: int,
    thread: int,
    x: Floats,
    y: Floats,
    extent: Extent,
    rows: int,
    means: Floats,
    gains: Floats,
    bias: Floats,
    channels: int,
) -> None:
    """A job is `rows` cells of the middle axis."""
    _, count, inner = extent
    parts = -(-count // rows)
    for job in range(lo, hi):
        outer, first = job // parts, job % parts * rows
        start = (outer * count + first) * inner
        end = start + min(rows, count - first) * inner
        if inner == 1:
            middle, offset = splat(means[outer]), splat(bias[outer % channels])
            gain = splat(gains[outer])
            for at in range(start, end, LANES):
                store(y + at, (load(x + at, end - at) - middle) * gain + offset, end - at)
            continue
        for channel in range(0, inner, LANES):
            own, width = outer * inner + channel, inner - channel
            middle, offset = load(means + own, width), load(bias + channel, width)
            gain = load(gains + own, width)
            for at in range(start + channel, end, inner):
                store(y + at, (load(x + at, width) - middle) * gain + offset, width)

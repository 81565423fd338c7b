"""Instance and group normalization, with the channels either first or last in memory."""

import math
from typing import NamedTuple

from flowrt_kernels.ops.statistics.normalization import check_groups
from flowrt_kernels.simd.compiler.kernel import inline, kernel
from flowrt_kernels.simd.compiler.language import LANES, Floats, load, splat, store
from flowrt_kernels.simd.kernels.convolution.windows import per_channel
from flowrt_kernels.simd.kernels.movement.copy import contiguous, reshape
from flowrt_kernels.simd.kernels.statistics.norm import fits_float32, standardize_in_float64
from flowrt_kernels.simd.kernels.statistics.reduction import (
    MEAN,
    SQUARES,
    Extent,
    mean,
    pixel_axes,
    reduce_middle,
)
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import View

# A job's results take half of the 32 KiB first-level cache.
_BLOCK_FLOATS = 4096
# The rounding of a float32 mean that is this many standard deviations from 0 would show.
_MOST_DEVIATIONS = 500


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

    members = 1 if groups is None else max(channels // groups, 1)
    means, variances, gains = (tape.empty((batch, channels)) for _ in range(3))
    reduce_middle(tape, MEAN, x, extent, None, area, means)
    if members > 1:
        grouped = reshape(tape, means, (batch, channels // members, members))
        means = contiguous(tape, mean(tape, grouped, [2]).broadcast_to(grouped.shape))
    reduce_middle(tape, SQUARES, x, extent, means, area, variances)
    sets, rows = batch * channels // members, -(-_BLOCK_FLOATS // max(extent[2], 1))
    grouping, jobs = (channels, members, means, variances, epsilon), extent[0] * -(-area // rows)
    tape.call(_gains, sets, grouping, scales, gains, work=sets)
    tape.call(_normalize, jobs, x, y, extent, rows, means, gains, biases, channels, work=y.size)
    tape.call(
        _redo_in_float64, sets if area else 0, x, y, extent, grouping, scales, biases, work=sets
    )
    return y


class _Groups(NamedTuple):
    """Sets of `members` channels. Each channel has its group's mean, and its own variance."""

    channels: int
    members: int
    means: Floats
    variances: Floats
    epsilon: float


@inline
def _variance(groups: _Groups, first: int) -> float:
    variance = 0.0
    for own in range(first, first + groups.members):
        variance += groups.variances[own]
    return variance / groups.members


@kernel
def _gains(lo: int, hi: int, thread: int, groups: _Groups, scale: Floats, gains: Floats) -> None:
    """A job is one sample's group."""
    for first in range(lo * groups.members, hi * groups.members, groups.members):
        inverse = 1.0 / math.sqrt(_variance(groups, first) + groups.epsilon)
        for own in range(first, first + groups.members):
            gains[own] = scale[own % groups.channels] * inverse


@kernel
def _redo_in_float64(
    lo: int,
    hi: int,
    thread: int,
    x: Floats,
    y: Floats,
    extent: Extent,
    groups: _Groups,
    scale: Floats,
    bias: Floats,
) -> None:
    """A job is one sample's group. Nearly always, float32 was enough and nothing is done."""
    (_, area, inner), members = extent, groups.members
    for first in range(lo * members, hi * members, members):
        variance, centre = _variance(groups, first), groups.means[first]
        coarse = variance > 0 and abs(centre) > _MOST_DEVIATIONS * math.sqrt(
            variance + groups.epsilon
        )
        if fits_float32(variance + groups.epsilon) and not coarse:
            continue
        start, rows, width = first * area, 1, members * area
        if inner > 1:
            start, rows, width = first // inner * area * inner + first % inner, area, members
        standardize_in_float64(x + start, y + start, rows, inner, width, groups.epsilon, True)
        for member in range(members):
            channel = (first + member) % groups.channels
            cells = y + start + member * (1 if inner > 1 else area)
            for at in range(0, area * inner, inner):
                cells[at] = cells[at] * scale[channel] + bias[channel]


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

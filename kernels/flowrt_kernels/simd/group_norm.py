"""Instance and group normalization, with the channels either first or last in memory."""

import math

from flowrt_kernels.ops.normalization import check_groups
from flowrt_kernels.simd.conv import per_channel
from flowrt_kernels.simd.copy import contiguous, reshape
from flowrt_kernels.simd.kernel import kernel
from flowrt_kernels.simd.language import LANES, Floats, load, splat, sqrt, store
from flowrt_kernels.simd.reduction import SQUARES, SUM, Extent, mean, pixel_axes, reduce_middle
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
    terms = per_channel(tape, "scale", scale, channels), per_channel(tape, "B", bias, channels)
    order = (0, *pixels, 1) if x.strides[1] == 1 else (0, 1, *pixels)
    x, y = contiguous(tape, x, order), tape.empty(x.shape, order=order)
    area = math.prod(x.shape[2:])
    extent = (batch, area, channels) if order[-1] == 1 else (batch * channels, area, 1)

    def moment(kind: int, centres: View | None) -> View:
        """For each channel, the mean over its group."""
        means = tape.empty((batch, channels))
        reduce_middle(tape, kind, x, extent, centres, area, means)
        if groups is None:
            return means
        grouped = reshape(tape, means, (batch, groups, channels // groups))
        return contiguous(tape, mean(tape, grouped, [2]).broadcast_to(grouped.shape))

    means = moment(SUM, None)
    rows = -(-_BLOCK_FLOATS // max(extent[2], 1))
    statistics = means, moment(SQUARES, means), terms, channels, epsilon
    tape.call(_normalize, extent[0] * -(-area // rows), x, y, extent, rows, statistics, work=y.size)
    return y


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
    variances: Floats,
    scale: Floats,
    bias: Floats,
    channels: int,
    epsilon: float,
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
            gain = scale[outer % channels] / sqrt(splat(variances[outer]) + epsilon)
            for at in range(start, end, LANES):
                store(y + at, (load(x + at, end - at) - middle) * gain + offset, end - at)
            continue
        for channel in range(0, inner, LANES):
            own, width = outer * inner + channel, inner - channel
            middle, offset = load(means + own, width), load(bias + channel, width)
            gain = load(scale + channel, width) / sqrt(load(variances + own, width) + epsilon)
            for at in range(start + channel, end, inner):
                store(y + at, (load(x + at, width) - middle) * gain + offset, width)

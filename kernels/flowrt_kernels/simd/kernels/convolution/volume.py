"""3-D convolution, as a 2-D one over slices whose taps along the depth are stacked as channels."""

from dataclasses import dataclass, replace

import numpy as np

from flowrt_kernels.dtypes import FLOAT32, Array
from flowrt_kernels.ops.spatial.convolution import check_filters
from flowrt_kernels.ops.spatial.windows import Window, WindowGrid
from flowrt_kernels.simd.kernels.convolution.conv import (
    Filters,
    convolve,
    pack_filters,
)
from flowrt_kernels.simd.kernels.convolution.windows import place_windows
from flowrt_kernels.simd.kernels.convolution.winograd import suits, tile_side
from flowrt_kernels.simd.kernels.movement.copy import copy, reshape
from flowrt_kernels.simd.kernels.movement.gather import select
from flowrt_kernels.simd.kernels.pointwise.activation import NONE, Activation
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import Shape, View

_CHANNELS_LAST, _CHANNELS_FIRST = (0, 2, 3, 4, 1), (0, 4, 1, 2, 3)
_ZERO = np.zeros((), FLOAT32)


@dataclass(frozen=True, slots=True)
class VolumeFilters:
    shape: Shape
    window: Window
    flat: Filters


def pack_volume(w: Array, window: Window, winograd: bool, output: Shape | None) -> VolumeFilters:
    """Pack ungrouped [filters, channels, *kernel]. `output` is the result's size, if known."""
    stacked = w.swapaxes(1, 2).reshape(len(w), -1, *w.shape[3:])
    flat = replace(
        window,
        kernel=window.kernel[1:],
        strides=window.strides[1:],
        dilations=window.dilations[1:],
        pads=window.pads[1:3] + window.pads[4:],
    )
    side = tile_side(stacked.shape, flat, output and output[1:]) if winograd and suits(w) else 0
    return VolumeFilters(w.shape, window, pack_filters(stacked, flat, 1, side))


def convolve_volume(
    tape: Tape,
    x: View,
    filters: VolumeFilters,
    *,
    bias: View | None = None,
    residual: View | None = None,
    activation: Activation = NONE,
) -> View:
    """As `conv.convolve`."""
    check_filters(x.shape, filters.shape, 1)
    grid = place_windows(x, filters.window)
    shape = (x.shape[0], filters.shape[0], *grid.output)
    if 0 in shape:
        return tape.empty(shape)
    slices = _stack_taps(tape, x.transpose(_CHANNELS_LAST), filters.window, grid)
    residual = residual and _as_images(tape, residual.broadcast_to(shape).transpose(_CHANNELS_LAST))
    images = _as_images(tape, slices)
    y = convolve(tape, images, filters.flat, bias=bias, residual=residual, activation=activation)
    volumes = reshape(tape, y.transpose((0, 2, 3, 1)), (shape[0], *shape[2:], shape[1]))
    return volumes.transpose(_CHANNELS_FIRST)


def _as_images(tape: Tape, x: View) -> View:
    """From [batch, depth, height, width, channels] to [batch * depth, channels, height, width]."""
    return reshape(tape, x, (x.shape[0] * x.shape[1], *x.shape[2:])).transpose((0, 3, 1, 2))


def _stack_taps(tape: Tape, x: View, window: Window, grid: WindowGrid) -> View:
    """For each slice of the result, the slices of the channels-last `x` that it reads."""
    batch, depth, height, width, channels = x.shape
    taps, stride, count = window.kernel[0], window.strides[0], grid.output[0]
    stacked, zero = tape.empty((batch, count, height, width, taps, channels)), tape.constant(_ZERO)
    for tap in range(taps):
        target, start = select(stacked, 4, tap), tap * window.dilations[0] - grid.before[0]
        first = min(len(range(start, 0, stride)), count)
        end = min(len(range(start, depth, stride)), count)
        source = x.slice(1, start + first * stride, None, stride).slice(1, 0, end - first)
        copy(tape, zero, target.slice(1, 0, first))
        copy(tape, source, target.slice(1, first, end))
        copy(tape, zero, target.slice(1, end, None))
    return reshape(tape, stacked, (batch, count, height, width, taps * channels))

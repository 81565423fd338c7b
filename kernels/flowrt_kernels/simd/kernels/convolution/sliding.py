"""Depthwise convolution with the usual windows, which slide along a row in registers.

Neighbouring results share most of their input, so each vector is loaded once for all of them.
The input may be the result of a pointwise convolution, the expansion of MobileNet's blocks. That is
then computed here, a band of rows at a time, and never leaves this core's cache.
"""

from typing import NamedTuple

import numpy as np

from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.spatial.convolution import check_filters
from flowrt_kernels.ops.spatial.windows import Window, WindowGrid
from flowrt_kernels.simd.compiler.kernel import inline, kernel, noinline
from flowrt_kernels.simd.compiler.language import (
    LANES,
    Floats,
    Vector,
    Vectors,
    fma,
    load,
    splat,
    stack,
    store,
)
from flowrt_kernels.simd.kernels.convolution.windows import (
    CHANNELS_LAST,
    Axis,
    axes_of,
    empty_images,
    place_windows,
)
from flowrt_kernels.simd.kernels.movement.copy import as_rows
from flowrt_kernels.simd.kernels.pointwise.activation import (
    Activation,
    activate_early,
    activate_late,
)
from flowrt_kernels.simd.kernels.products.gemm import Packed, product_work
from flowrt_kernels.simd.kernels.products.panel import PANEL, Epilogue, multiply_panel
from flowrt_kernels.simd.runtime.tape import Argument, Scratch, Tape, thread_scratch
from flowrt_kernels.simd.runtime.view import View

# Seven sums, seven weights and an input fit AVX2's 16 registers, and 7 divides the usual widths.
_TILE = _MOST_TAPS = 7
# A band of input, for all channels or for one expanded panel, takes a quarter of the L2 cache.
_BAND_FLOATS = 4096 * LANES
# Bands overlap, and shared rows are expanded twice. A band is this many times as tall as those.
_OVERLAPS_PER_BAND = 6


def suits(window: Window) -> bool:
    if window.rank != 2 or window.dilations != (1, 1):
        return False
    return (window.kernel[1], window.strides[1]) in ((3, 1), (3, 2), (5, 1), (5, 2), (7, 1))


class Stage(NamedTuple):
    """One convolution. A depthwise one's weights must be finite, as padding is skipped."""

    weights: Packed
    bias: View | None
    activation: Activation


def slide(tape: Tape, x: View, y: View, window: Window, grid: WindowGrid, stage: Stage) -> None:
    """Both are channels-last, with whole vectors of channels."""
    rows, columns = axes_of(x, window, grid)
    bands = -(-rows.windows // max(1, _BAND_FLOATS // (rows.stride * x.shape[1] * x.shape[3] or 1)))
    jobs = y.shape[0] * bands * -(-y.shape[1] // PANEL)
    layer = rows, columns, bands, _as_argument(tape, stage), y, y.strides[-1], y.shape[1]
    tape.call(_slide, jobs, layer, x, x.strides[0], work=_work(y, stage))


def pad_bias(bias: Array) -> Array:
    return np.pad(bias, (0, -len(bias) % PANEL))


def expand_and_slide(tape: Tape, x: View, window: Window, expansion: Stage, stage: Stage) -> View:
    """The expansion's bias comes from `pad_bias`. There may be any number of channels."""
    depth, channels = expansion.weights.depth, expansion.weights.columns
    check_filters(x.shape, (channels, depth, 1, 1), 1)
    (batch, _, height, width), grid = x.shape, place_windows(x, window)
    y = empty_images(tape, (batch, channels, *grid.output))
    if 0 in y.shape:
        return y
    pixels = as_rows(tape, x.transpose(CHANNELS_LAST[4]))
    rows, columns = axes_of(x, window, grid)
    rows, columns = rows._replace(step=width * PANEL), columns._replace(step=PANEL)
    least = max(1, _OVERLAPS_PER_BAND * (rows.taps - rows.stride) // rows.stride)
    fitting = max(1, _BAND_FLOATS // (rows.stride * rows.step or 1))
    # Two bands let two threads keep to the rows that they have in other layers.
    bands = min(max(-(-rows.windows // fitting), 2 // batch), rows.windows // least) or 1
    tallest = min(height, (-(-rows.windows // bands) - 1) * rows.stride + rows.taps)
    tape.call(
        _expand_and_slide,
        batch * bands * -(-channels // PANEL),
        (rows, columns, bands, _as_argument(tape, stage), y, y.strides[-1], channels),
        (pixels, pixels.strides[0], depth, _as_argument(tape, expansion)),
        tape.scratch(tallest * rows.step),
        work=product_work(pixels.shape[0], depth, channels) + _work(y, stage),
    )
    return y


def _as_argument(tape: Tape, stage: Stage) -> Argument:
    return tape.constant(stage.weights.panels), stage.bias, stage.activation


def _work(y: View, stage: Stage) -> int:
    return y.size * (1 + stage.weights.depth // LANES)


class _Layer(NamedTuple):
    rows: Axis
    columns: Axis
    bands: int
    weights: Floats
    bias: Floats
    activation: Activation
    y: Floats
    y_stride: int
    channels: int


class _Expansion(NamedTuple):
    x: Floats
    stride: int
    depth: int
    panels: Floats
    bias: Floats
    activation: Activation


class _Job(NamedTuple):
    """One panel of channels, for the rows of results from `first` up to `end`."""

    image: int
    first: int
    end: int
    channel: int


@inline
def _job(layer: _Layer, number: int) -> _Job:
    across, bands, rows = -(-layer.channels // PANEL), layer.bands, layer.rows.windows
    image, band = number // across // bands, number // across % bands
    return _Job(image, rows * band // bands, rows * (band + 1) // bands, number % across * PANEL)


@kernel
def _slide(lo: int, hi: int, thread: int, layer: _Layer, x: Floats, image_step: int) -> None:
    for number in range(lo, hi):
        job = _job(layer, number)
        _slide_band(layer, job, x + job.image * image_step + job.channel)


@kernel
def _expand_and_slide(
    lo: int, hi: int, thread: int, layer: _Layer, expansion: _Expansion, scratch: Scratch
) -> None:
    x, stride, depth, panels, bias, activation = expansion
    rows, width, band = layer.rows, layer.columns.size, thread_scratch(scratch, thread)
    for number in range(lo, hi):
        job = _job(layer, number)
        top = max(job.first * rows.stride - rows.before, 0)
        bottom = min((job.end - 1) * rows.stride - rows.before + rows.taps, rows.size)
        a, b = x + (job.image * rows.size + top) * width * stride, panels + job.channel * depth
        ending, count = (
            Epilogue(bias + job.channel, Floats(0), 0, activation),
            (bottom - top) * width,
        )
        multiply_panel(
            a, stride, b, band, PANEL, count, depth, PANEL, ending, 0, number == lo, True
        )
        _slide_band(layer, job, band - top * rows.step)


@noinline
def _slide_band(layer: _Layer, job: _Job, x: Floats) -> None:
    """Each window has its own code, in which the sums and a row's weights are registers."""
    rows, columns = layer.rows, layer.columns
    width = min(PANEL, layer.channels - job.channel)
    for row in range(job.first, job.end):
        line = (job.image * rows.windows + row) * columns.windows
        y = layer.y + line * layer.y_stride + job.channel
        if columns.taps == 7:
            _slide_row(7, 1, layer, job.channel, row, x, y)
        elif columns.taps == 5 and columns.stride == 1:
            _slide_row(5, 1, layer, job.channel, row, x, y)
        elif columns.taps == 5:
            _slide_row(5, 2, layer, job.channel, row, x, y)
        elif columns.stride == 1:
            _slide_row(3, 1, layer, job.channel, row, x, y)
        else:
            _slide_row(3, 2, layer, job.channel, row, x, y)
        activate_late(y, layer.y_stride, columns.windows, width, layer.activation)


@inline
def _slide_row(
    taps: int, stride: int, layer: _Layer, channel: int, row: int, x: Floats, y: Floats
) -> None:
    rows, columns, _, panels, biases, activation, _, y_stride, channels = layer
    sums, weights = stack(_TILE), stack(_MOST_TAPS)
    top, reach = row * rows.stride - rows.before, (_TILE - 1) * stride + taps
    first_tap, end_tap = max(0, -top), min(rows.taps, rows.size - top)
    for column in range(0, columns.windows, _TILE):
        left = column * stride - columns.before
        inside = left >= 0 and left + reach <= columns.size
        for half in range(0, min(PANEL, channels - channel), LANES):
            count = channels - channel - half
            bias = load(biases + channel + half, count) if biases else splat(0.0)
            for i in range(_TILE):
                sums[i] = bias
            for tap in range(first_tap, end_tap):
                source = x + (top + tap) * rows.step + left * columns.step + half
                for j in range(taps):
                    weights[j] = load(
                        panels + (channel * rows.taps + tap * PANEL) * taps + j * PANEL + half
                    )
                if inside:
                    for i in range(reach):
                        _add_cell(taps, stride, i, load(source + i * columns.step), weights, sums)
                else:
                    for i in range(reach):
                        if (left + i >= 0) & (left + i < columns.size):
                            _add_cell(
                                taps, stride, i, load(source + i * columns.step), weights, sums
                            )
            target = y + column * y_stride + half
            for i in range(_TILE):
                if column + i < columns.windows:
                    store(target + i * y_stride, activate_early(sums[i], activation), count)


@inline
def _add_cell(
    taps: int, stride: int, cell: int, x: Vector, weights: Vectors, sums: Vectors
) -> None:
    """Add one cell of a tile's input to each result whose window has it."""
    for i in range(_TILE):
        if 0 <= cell - i * stride < taps:
            sums[i] = fma(x, weights[cell - i * stride], sums[i])

"""Operators that read an image at positions which another tensor gives."""

import math
from collections.abc import Iterator

import numpy as np

from flowrt_kernels.dtypes import INT64, Array
from flowrt_kernels.ops.common import flop_rules
from flowrt_kernels.ops.common.operands import integers, listed_dims, require_choice, require_shape
from flowrt_kernels.ops.common.precision import widen, widened
from flowrt_kernels.ops.common.row_rules import leading
from flowrt_kernels.ops.common.shape_rules import unknown_shape
from flowrt_kernels.ops.spatial.convolution import (
    add_bias,
    blocks,
    check_filters,
    infer_conv,
    kernel_of,
)
from flowrt_kernels.ops.spatial.interpolation import Sampler, Taps, blendable, filter_taps, saturate
from flowrt_kernels.ops.spatial.windows import Ints, Window
from flowrt_kernels.registry import BatchAxis, Call, op
from flowrt_kernels.specs import Spec


def _clamp(positions: Array, size: int) -> Array:
    """Clamp far and infinite positions to where they are still out of every filter's reach."""
    near: Array = np.clip(positions, -3, size + 2)
    return near


def _grid_taps(unit: Array, size: int, mode: str, padding: str, align_corners: int) -> Taps:
    """The taps for coordinates along one axis, of which -1 and 1 are the image's ends."""
    positions = (unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2
    period = max(2 * (size - 1), 1) if align_corners else 2 * size
    positions = np.fmod(positions, period) if padding == "reflection" else _clamp(positions, size)
    if mode == "nearest":
        cells, weights = np.rint(positions).astype(INT64)[None], np.ones_like(positions)[None]
    else:
        cells, weights = filter_taps(positions, mode)
    if padding == "border":
        cells = np.clip(cells, 0, size - 1)
    elif padding == "reflection":
        cells %= period
        cells = np.minimum(cells, period - cells - (0 if align_corners else 1))
    return Taps(cells, weights)


def _infer_grid_sample(call: Call) -> Spec:
    x, grid = call[0], call[1]
    image, points = x.shape or unknown_shape(grid.rank), grid.shape or unknown_shape(x.rank)
    return Spec(x.dtype, image[:2] + points[1:-1] if image and points else None)


@op("GridSample", since=16, infer=_infer_grid_sample, rows=leading(0, 1))
def grid_sample(
    x: Array,
    grid: Array,
    /,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Array:
    require_choice("mode", mode, ("linear", "nearest", "cubic", "bilinear", "bicubic"))
    require_choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    mode, rank = mode.removeprefix("bi"), x.ndim - 2
    if rank < 1 or grid.ndim != x.ndim or (len(grid), grid.shape[-1]) != (len(x), rank):
        raise ValueError(
            "an input [N, C, *spatial] needs a grid [N, *output, spatial rank] of its own rank, "
            f"got {list(x.shape)} and {list(grid.shape)}"
        )
    sampler = Sampler(x if mode == "nearest" else blendable(x))
    points = widen(grid).reshape(len(x), math.prod(grid.shape[1:-1]), rank)[..., ::-1]
    y = np.empty((*x.shape[:2], points.shape[1]), x.dtype)
    for images, part in blocks(points.shape[:2], x.shape[1] + 8 * rank):
        numbers = np.arange(images.start, images.stop)[:, None]
        taps = [
            _grid_taps(points[images, part, axis], size, mode, padding_mode, align_corners)
            for axis, size in enumerate(x.shape[2:])
        ]
        if mode == "nearest":
            values = sampler.read(numbers, [cells[0] for cells, _ in taps])
        else:
            values = saturate(sampler.blend(numbers, taps), x.dtype)
        y[images, :, part] = values.swapaxes(1, 2)
    return y.reshape(x.shape[:2] + grid.shape[1:-1])


def _infer_affine_grid(call: Call) -> Spec:
    size = listed_dims(call[1])
    return Spec(call[0].dtype, (size[0], *size[2:], len(size) - 2) if size else None)


def _grid_rows(call: Call) -> Iterator[BatchAxis]:
    yield BatchAxis({0: 0}, 0, stated=[(1, 0)])


@op("AffineGrid", since=20, infer=_infer_affine_grid, rows=_grid_rows)
@widened
def affine_grid(theta: Array, size: Array, /, *, align_corners: int = 0) -> Array:
    shape = integers(size, "size")
    rank = len(shape) - 2
    if rank not in (2, 3) or min(shape) < 0 or theta.shape != (shape[0], rank, rank + 1):
        raise ValueError(
            "theta must be [N, 2, 3] for a size [N, C, H, W] or [N, 3, 4] for [N, C, D, H, W], "
            f"got {list(theta.shape)} and {shape}"
        )
    lines = [np.arange(1 - n, n, 2) / max(n - bool(align_corners), 1) for n in shape[2:]]
    coordinates = np.meshgrid(*lines, indexing="ij")[::-1]
    points = np.stack([*coordinates, np.ones(shape[2:])], axis=-1).reshape(-1, rank + 1)
    grid: Array = points @ theta.swapaxes(1, 2)
    return grid.reshape(shape[0], *shape[2:], rank)


def _tap_positions(window: Window, counts: Ints) -> Array:
    """[tap, axis, window]: where an undeformed convolution reads."""
    taps = np.indices(window.kernel).reshape(window.rank, -1).T * window.dilations
    starts = np.indices(counts).reshape(window.rank, -1).T * window.strides
    positions: Array = taps[:, :, None] + (starts - window.pads[: window.rank]).T
    return positions


@op("DeformConv", since=19, infer=infer_conv, rows=leading(0, 2, 4), flops=flop_rules.conv)
@widened
def deform_conv(
    x: Array,
    w: Array,
    offset: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    /,
    *,
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    offset_group: int = 1,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    check_filters(x.shape, w.shape, group)
    window = Window.of(kernel_of(w, kernel_shape), strides, dilations, pads)
    batch, channels, *shape = x.shape
    if offset_group < 1 or channels % offset_group:
        raise ValueError(f"offset_group must divide the {channels} channels, got {offset_group}")
    counts = window.place(x.shape[2:]).output
    taps, places = math.prod(window.kernel), math.prod(counts)
    for name, given, each in (("offset", offset, window.rank), ("mask", mask, 1)):
        require_shape(given, name, (batch, offset_group * taps * each, *counts))
    sampler = Sampler(x.reshape(batch * offset_group, channels // offset_group, *shape))
    numbers = np.arange(batch * offset_group).reshape(batch, offset_group, 1, 1)
    positions = offset.reshape(batch, offset_group, taps, window.rank, places)
    positions = positions + _tap_positions(window, counts).astype(x.dtype)
    matrices = w.reshape(group, len(w) // group, w.shape[1] * taps)
    y = np.empty((batch, *matrices.shape[:2], places), x.dtype)
    for images, part in blocks((batch, places), channels * taps):
        axes = [
            filter_taps(_clamp(positions[images, :, :, axis, part], size), "linear")
            for axis, size in enumerate(shape)
        ]
        columns = np.moveaxis(sampler.blend(numbers[images], axes), -1, 2)
        if mask is not None:
            columns *= mask.reshape(batch, offset_group, 1, taps, places)[images, ..., part]
        columns = columns.reshape(len(columns), group, matrices.shape[2], columns.shape[-1])
        y[images, ..., part] = matrices @ columns
    return add_bias(y.reshape(batch, len(w), *counts), bias)

"""Linear GridSample over channels-last images, as in deformable attention and optical flow."""

import math
from typing import NamedTuple

import numpy as np

from flowrt_kernels.dtypes import FLOAT32
from flowrt_kernels.simd.compiler.kernel import inline, kernel
from flowrt_kernels.simd.compiler.language import (
    LANES,
    Floats,
    Ints,
    address_of,
    load,
    splat,
    stack,
    store,
)
from flowrt_kernels.simd.kernels.convolution.windows import channels_last, empty_images
from flowrt_kernels.simd.kernels.movement.copy import contiguous
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import View

_CORNERS = 4


class _Axis(NamedTuple):
    """Coordinate `u` lies at cell `u * scale + (size - 1) / 2`."""

    size: int
    step: int
    scale: float
    clamps: bool


def grid_sample(tape: Tape, x: View, grid: View, *, align_corners: bool, border: bool) -> View:
    """`grid` is [batch, height, width, 2]. Outside the image is zero, or else its `border`."""
    if x.ndim != 4 or grid.ndim != 4 or (grid.shape[0], grid.shape[3]) != (x.shape[0], 2):
        raise ValueError(f"images [N,C,H,W] need a grid [N,height,width,2], got {x} and {grid}")
    x, channels = channels_last(tape, x), x.shape[1]
    y, area = empty_images(tape, x.shape[:2] + grid.shape[1:3]), math.prod(grid.shape[1:3])
    rows, columns = (
        (size, step, (size - align_corners) / 2, border and size > 0)
        for size, step in zip(x.shape[2:], x.strides[2:], strict=True)
    )
    tape.call(
        _sample,
        x.shape[0] * area,
        (x, tape.own_constant(np.zeros(channels, FLOAT32)), x.strides[0], rows, columns),
        (contiguous(tape, grid), y, area, channels),
        work=x.shape[0] * area * (channels + 32),
    )
    return y


@kernel
def _sample(
    lo: int,
    hi: int,
    thread: int,
    x: Floats,
    zeros: Floats,
    image_step: int,
    rows: _Axis,
    columns: _Axis,
    grid: Floats,
    y: Floats,
    area: int,
    channels: int,
) -> None:
    """A job is one point of the grid."""
    cells, weights = Ints(stack(_CORNERS)), stack(_CORNERS)
    for point in range(lo, hi):
        image = x + point // area * image_step
        for corner in range(_CORNERS):
            column, across = _neighbour(grid[2 * point], columns, corner % 2)
            row, down = _neighbour(grid[2 * point + 1], rows, corner // 2)
            inside = 0 <= row < rows.size and 0 <= column < columns.size
            cell = image + row * rows.step + column * columns.step
            cells[corner] = address_of(cell if inside else zeros)
            weights[corner] = splat(across * down)
        for at in range(0, channels, LANES):
            value = splat(0.0)
            for corner in range(_CORNERS):
                value += load(Floats(cells[corner]) + at, channels - at) * weights[corner]
            store(y + point * channels + at, value, channels - at)


@inline
def _neighbour(unit: float, axis: _Axis, after: int) -> tuple[int, float]:
    """The cell before a coordinate, or the one `after` it, and its weight. NaN weighs NaN."""
    position = unit * axis.scale + (axis.size - 1) / 2
    if position < -3 or position > axis.size + 2:  # Farther out, the results are the same.
        position = -3.0 if position < 0 else axis.size + 2.0
    cell = 0 if math.isnan(position) else int(position + 3) - 3 + after
    weight = 1 - abs(position - cell)
    return min(max(cell, 0), axis.size - 1) if axis.clamps else cell, weight

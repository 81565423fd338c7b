"""3x3 convolution by Winograd's minimal filtering, with up to a quarter of the multiplications.

The image is cut into tiles of `side` by `side` results, where `side` is 2 or 4. Each tile's input
is transformed into `(side + 2) ** 2` planes. Each plane is multiplied by a matrix of its own, and
the products are transformed back. One NaN, infinity or huge value spoils its whole tile.

Each result carries rounding error from the other cells of its tile. Models that divide by a result
or compare it would magnify that, so a window of zeros is given exactly 0, and filters that count
or average cells are left to direct convolution.
"""

from typing import NamedTuple

import numpy as np

from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.spatial.windows import Window, WindowGrid
from flowrt_kernels.simd.compiler.kernel import inline, kernel, noinline
from flowrt_kernels.simd.compiler.language import (
    LANES,
    Floats,
    Ints,
    Vectors,
    address_of,
    load,
    load_strided,
    splat,
    stack,
    store,
    total,
)
from flowrt_kernels.simd.kernels.convolution.windows import SlidingWindows, axes_of, channels_last
from flowrt_kernels.simd.kernels.convolution.winograd_transforms import (
    filter_transform,
    input_transform,
    output_transform,
)
from flowrt_kernels.simd.kernels.pointwise.activation import activate_early, activate_late
from flowrt_kernels.simd.kernels.products.gemm import (
    CONFLICT_STRIDE,
    Packed,
    odd_lines,
    packed_size,
    product_work,
)
from flowrt_kernels.simd.kernels.products.panel import (
    PANEL,
    TILE_ROWS,
    Epilogue,
    multiply_panel,
    plain,
)
from flowrt_kernels.simd.runtime import memory
from flowrt_kernels.simd.runtime.tape import Argument, Scratch, Tape, thread_scratch
from flowrt_kernels.simd.runtime.view import Shape, View

# Below this the transforms cost more than they save.
_LEAST_CHANNELS, _LEAST_PAIRS, _LEAST_PIXELS = 16, 24 * 32, 36
# Reading a weight from main memory takes as long as using it on about this many tiles.
_TILES_PER_READ = 12
_LARGE_IMAGE = (28, 28)
_MOST_WEIGHTS = 2**24

# A thread's planes should stay in half of a 512 KiB L2 cache, while weights stream from the L3.
_BLOCK_FLOATS = 65_536
_STREAMED_WEIGHTS = 2**20
_LEAST_JOBS = 16
# Planes that all threads share should stay in 8 MiB of the L3 cache.
_SHARED_FLOATS = 2**21
_LEAST_SHARED_TILES = 8 * TILE_ROWS

_CELLS = 36

# A trained filter has about as many magnitudes as weights. One with this few was designed.
_FEW_MAGNITUDES = 8
# A larger share of exact zeros is a mask. One masked tap of nine passes this.
_MOST_ZEROS = 0.1
# Training leaves dead filters this small, with most of their weights zero.
_DEAD = 1e-20


class Planes(NamedTuple):
    """A matrix for each cell of a tile, `step` floats apart. A tile's row is `pitch` floats."""

    start: Floats
    step: int
    pitch: int


class Layer(NamedTuple):
    sweep: SlidingWindows
    weights: Floats
    y: Floats
    y_stride: int
    side: int
    channels: int
    filters: int
    epilogue: Epilogue


def tile_side(shape: Shape, window: Window, output: Shape | None, paired: bool = False) -> int:
    """The fastest side for ungrouped weights of this shape, or 0 if direct convolution is.

    Direct convolution is twice as fast if it may multiply bfloat16 values that are `paired`.
    """
    if window.kernel != (3, 3) or window.strides != (1, 1) or window.dilations != (1, 1):
        return 0
    height, width = output or _LARGE_IMAGE
    pairs = shape[0] * shape[1]
    if min(shape[:2]) < _LEAST_CHANNELS or pairs < _LEAST_PAIRS or height * width < _LEAST_PIXELS:
        return 0
    costs = {0: (0.33 if paired else 0.75) * 9 * height * width}  # Transforms cost time too.
    for side in (2, 4):
        cells, tiles = (side + 2) ** 2, -(-height // side) * -(-width // side)
        if cells * pairs <= _MOST_WEIGHTS:
            costs[side] = cells * max(tiles, _TILES_PER_READ)
    return min(costs, key=costs.__getitem__)


def suits(w: Array) -> bool:
    """False if a filter's weights are whole numbers, of one sign, or a few values repeated.

    False also for masked or pruned weights, and if one is infinite or NaN, which times a window of
    zeros must give NaN.
    """
    if np.count_nonzero(w == 0) > _MOST_ZEROS * w.size:
        return False

    def are_regular(rows: Array) -> Array:
        magnitudes = 1 + np.count_nonzero(np.diff(np.sort(abs(rows))), axis=1)
        one_sign = (rows >= 0).all(axis=1) | (rows <= 0).all(axis=1)
        whole = (rows == np.rint(rows)).all(axis=1)
        return np.asarray(one_sign | whole | (magnitudes <= _FEW_MAGNITUDES))

    with np.errstate(invalid="ignore"):
        # The first few channels clear nearly all filters, at little cost.
        suspects = w[are_regular(w[:, :4].reshape(len(w), -1))].reshape(-1, w[0].size)
        designed = are_regular(suspects) & (abs(suspects) > _DEAD).any(axis=1)
    return not designed.any() and bool(np.isfinite(w).all())


def pack_winograd(w: Array, side: int) -> Packed:
    """Each plane's [channels, filters] matrix, one after another."""
    filters, channels = w.shape[:2]
    step = packed_size(channels, filters)
    panels = memory.aligned((side + 2) ** 2 * step)
    tape = Tape()
    source = tape.constant(w)
    tape.call(
        _transform_filters,
        -(-filters // PANEL),
        (source, source.strides, side, channels, filters, tape.constant(panels), step),
        work=panels.size,
    )
    tape.finish([]).run([])
    return Packed(panels, channels, filters)


def convolve_winograd(
    side: int,
    tape: Tape,
    x: View,
    y: View,
    weights: Packed,
    window: Window,
    grid: WindowGrid,
    zeros: View,
    epilogue: Argument,
) -> None:
    """Fill the channels-last `y`. `zeros` is as long as a pixel."""
    x, channels, filters = channels_last(tape, x), weights.depth, weights.columns
    sweep = x, zeros, x.strides[0], axes_of(x, window, grid)
    layer = (
        sweep,
        tape.constant(weights.panels),
        y,
        y.strides[-1],
        side,
        channels,
        filters,
        epilogue,
    )
    cells, tiles = (side + 2) ** 2, y.shape[0] * -(-y.shape[2] // side) * -(-y.shape[3] // side)
    pitch, jobs = _pitch(max(channels, filters)), -(-tiles // TILE_ROWS)
    if weights.panels.size <= _STREAMED_WEIGHTS and jobs >= _LEAST_JOBS:
        height = max(_BLOCK_FLOATS // (cells * pitch * TILE_ROWS), 2) * TILE_ROWS
        step = odd_lines(height * pitch)
        scratch, work = tape.scratch((cells + 1) * step), product_work(tiles, channels, filters)
        tape.call(_all_steps, jobs, layer, tiles, height, scratch, step, pitch, work=cells * work)
        return
    parts = -(-tiles // max(_SHARED_FLOATS // (2 * cells * pitch), _LEAST_SHARED_TILES))
    for part in range(parts):
        first, end = tiles * part // parts, tiles * (part + 1) // parts
        _step_by_step(tape, layer, weights, cells, first, end - first)


def _pitch(width: int) -> int:
    """A plane's rows are whole panels wide, and wide ones are spaced out over the cache's sets."""
    pitch = memory.round_up(width, PANEL)
    return odd_lines(pitch) if pitch % CONFLICT_STRIDE == 0 else pitch


def _step_by_step(
    tape: Tape, layer: Argument, weights: Packed, cells: int, first: int, tiles: int
) -> None:
    """With few tiles or many weights, threads divide the weights, and each is read once."""

    def planes(width: int) -> Argument:
        pitch = _pitch(width)
        step = odd_lines(tiles * pitch)
        return tape.empty((cells, step)), step, pitch

    channels, filters = weights.depth, weights.columns
    inputs, products = planes(channels), planes(filters)
    jobs, work = cells * -(-filters // PANEL), cells * product_work(tiles, channels, filters)
    tape.call(_input_step, tiles, layer, first, inputs, work=cells * tiles * channels)
    tape.call(_multiply_step, jobs, layer, tiles, inputs, products, work=work)
    tape.call(_output_step, tiles, layer, first, products, work=cells * tiles * filters)


@kernel
def _transform_filters(
    lo: int,
    hi: int,
    thread: int,
    w: Floats,
    strides: tuple[int, int, int, int],
    side: int,
    channels: int,
    filters: int,
    panels: Floats,
    step: int,
) -> None:
    half = Floats(stack(_CELLS))
    for first in range(lo * PANEL, hi * PANEL, PANEL):
        for at in range(0, channels * PANEL, LANES):
            channel, number = at // PANEL, first + at % PANEL
            for j in range(3):
                tap = w + number * strides[0] + channel * strides[1] + j * strides[3]
                a = load_strided(tap, strides[0], filters - number)
                b = load_strided(tap + strides[2], strides[0], filters - number)
                c = load_strided(tap + 2 * strides[2], strides[0], filters - number)
                filter_transform(side, a, b, c, half + j * LANES, 3 * LANES)
            for i in range(side + 2):
                row = Vectors(half) + 3 * i
                target = panels + i * (side + 2) * step + first * channels + at
                filter_transform(side, row[0], row[1], row[2], target, step)


@kernel
def _all_steps(
    lo: int,
    hi: int,
    thread: int,
    layer: Layer,
    tiles: int,
    height: int,
    scratch: Scratch,
    step: int,
    pitch: int,
) -> None:
    """A job is `TILE_ROWS` tiles. Each plane's product replaces the plane before it."""
    products = Planes(thread_scratch(scratch, thread), step, pitch)
    inputs = Planes(products.start + step, step, pitch)
    jobs = (layer.side + 2) ** 2 * -(-layer.filters // PANEL)
    blocks = -(-(hi - lo) * TILE_ROWS // height)
    for block in range(blocks):
        first = (lo + (hi - lo) * block // blocks) * TILE_ROWS
        count = min((lo + (hi - lo) * (block + 1) // blocks) * TILE_ROWS, tiles) - first
        _transform_inputs(layer, first, 0, count, inputs)
        _multiply(layer, count, 0, jobs, inputs, products)
        _transform_outputs(layer, first, 0, count, products)


@kernel
def _input_step(lo: int, hi: int, thread: int, layer: Layer, first: int, inputs: Planes) -> None:
    _transform_inputs(layer, first, lo, hi, inputs)


@kernel
def _multiply_step(
    lo: int, hi: int, thread: int, layer: Layer, tiles: int, inputs: Planes, products: Planes
) -> None:
    _multiply(layer, tiles, lo, hi, inputs, products)


@kernel
def _output_step(lo: int, hi: int, thread: int, layer: Layer, first: int, products: Planes) -> None:
    _transform_outputs(layer, first, lo, hi, products)


@inline
def _multiply(layer: Layer, tiles: int, lo: int, hi: int, inputs: Planes, products: Planes) -> None:
    """A job is one plane times one panel."""
    depth, across = layer.channels, -(-layer.filters // PANEL)
    for job in range(lo, hi):
        cell, column = job // across, job % across * PANEL
        a, c = inputs.start + cell * inputs.step, products.start + cell * products.step + column
        panel = layer.weights + job * depth * PANEL
        multiply_panel(a, inputs.pitch, panel, c, products.pitch, tiles, depth, PANEL, plain())


@inline
def _corner(layer: Layer, tile: int) -> tuple[int, int, int]:
    """The image, row and column of a tile's first result."""
    side = layer.side
    down, across = -(-layer.sweep.rows.windows // side), -(-layer.sweep.columns.windows // side)
    return tile // across // down, tile // across % down * side, tile % across * side


@noinline
def _transform_inputs(layer: Layer, first: int, lo: int, hi: int, planes: Planes) -> None:
    """Fill rows `lo` to `hi - 1` of the planes, whose row 0 is tile `first`."""
    x, padding, image_step, rows, columns = layer.sweep
    cells, span = Ints(stack(_CELLS)), layer.side + 2
    whole = layer.channels // LANES * LANES
    for tile in range(lo, hi):
        image, top, left = _corner(layer, first + tile)
        for i in range(span):
            for j in range(span):
                row, column = top + i - rows.before, left + j - columns.before
                cell = x + image * image_step + row * rows.step + column * columns.step
                inside = 0 <= row < rows.size and 0 <= column < columns.size
                cells[j * span + i] = address_of(cell if inside else padding)
        target = planes.start + tile * planes.pitch
        for channel in range(0, whole, LANES):
            if layer.side == 4:
                _input_tile(4, cells, channel, LANES, target, planes.step)
            else:
                _input_tile(2, cells, channel, LANES, target, planes.step)
        if whole < layer.channels:
            _input_tile(layer.side, cells, whole, layer.channels - whole, target, planes.step)


@inline
def _input_tile(
    side: int, cells: Ints, channel: int, count: int, target: Floats, step: int
) -> None:
    line, half, span = stack(6), stack(_CELLS), side + 2
    for j in range(span):
        for i in range(span):
            line[i] = load(Floats(cells[j * span + i]) + channel, count)
        input_transform(side, line, Floats(half + j), span * LANES)
    for i in range(span):
        input_transform(side, half + i * span, target + i * span * step + channel, step)


@noinline
def _transform_outputs(layer: Layer, first: int, lo: int, hi: int, planes: Planes) -> None:
    """Store the results of rows `lo` to `hi - 1` of the planes, whose row 0 is tile `first`."""
    side, filters, epilogue = layer.side, layer.filters, layer.epilogue
    down, across = layer.sweep.rows.windows, layer.sweep.columns.windows
    for tile in range(lo, hi):
        image, top, left = _corner(layer, first + tile)
        pixel, source = (image * down + top) * across + left, planes.start + tile * planes.pitch
        height, width = min(side, down - top), min(side, across - left)
        for channel in range(0, filters, LANES):
            count, products = filters - channel, (source + channel, planes.step)
            if count >= LANES and side == 4:
                _output_tile(4, layer, products, pixel, channel, height, width, LANES)
            else:
                _output_tile(side, layer, products, pixel, channel, height, width, count)
        if _may_have_zero_window(layer, image, top, left):
            _redo_zero_windows(layer, image, top, left, height, width)
        for i in range(height):
            line = layer.y + (pixel + i * across) * layer.y_stride
            activate_late(line, layer.y_stride, width, filters, epilogue.activation)


@inline
def _is_zero(layer: Layer, image: int, row: int, column: int) -> bool:
    """Whether all channels of a cell of the padded input are zero."""
    x, _, image_step, rows, columns = layer.sweep
    row, column = row - rows.before, column - columns.before
    if 0 <= row < rows.size and 0 <= column < columns.size:
        cell = x + image * image_step + row * rows.step + column * columns.step
        for channel in range(0, layer.channels, LANES):
            if total(abs(load(cell + channel, layer.channels - channel))) != 0:
                return False
    return True


@inline
def _may_have_zero_window(layer: Layer, image: int, top: int, left: int) -> bool:
    """Every window of a tile holds one of these cells."""
    for i in range(2, 2 + layer.side // 2):
        for j in range(2, 2 + layer.side // 2):
            if _is_zero(layer, image, top + i, left + j):
                return True
    return False


@noinline
def _redo_zero_windows(
    layer: Layer, image: int, top: int, left: int, height: int, width: int
) -> None:
    bias, residual, residual_stride, activation = layer.epilogue
    for row in range(top, top + height):
        for column in range(left, left + width):
            tap = 0
            while tap < 9 and _is_zero(layer, image, row + tap // 3, column + tap % 3):
                tap += 1
            pixel = (image * layer.sweep.rows.windows + row) * layer.sweep.columns.windows + column
            for channel in range(0, layer.filters if tap == 9 else 0, LANES):
                count = layer.filters - channel
                value = load(bias + channel, count) if bias else splat(0.0)
                if residual:
                    value += load(residual + pixel * residual_stride + channel, count)
                target = layer.y + pixel * layer.y_stride + channel
                store(target, activate_early(value, activation), count)


@inline
def _output_tile(
    side: int,
    layer: Layer,
    products: tuple[Floats, int],
    pixel: int,
    channel: int,
    height: int,
    width: int,
    count: int,
) -> None:
    (source, step), (bias, residual, residual_stride, activation) = products, layer.epilogue
    line, half, span = stack(4), stack(_CELLS), side + 2
    for j in range(span):
        output_transform(side, source + j * step, span * step, half + j, span)
    offset = load(bias + channel, count) if bias else splat(0.0)
    for i in range(height):
        output_transform(side, Floats(half + i * span), LANES, line, 1)
        for j in range(side):
            if j < width:
                value = line[j] + offset
                if residual:
                    value += load(residual + (pixel + j) * residual_stride + channel, count)
                target = layer.y + (pixel + j) * layer.y_stride + channel
                store(target, activate_early(value, activation), count)
        pixel += layer.sweep.columns.windows

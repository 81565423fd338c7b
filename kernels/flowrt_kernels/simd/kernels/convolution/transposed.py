"""Transposed convolution: a plain one makes each pixel's window, and the overlaps are summed.

No multiplication is spent on the zeros that a stride would put between the pixels. Where the kernel
is a whole number of strides, the plain convolution sums the overlaps itself, and its windows tile
the result.
"""

import operator
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.spatial.convolution import check_filters
from flowrt_kernels.ops.spatial.windows import Window
from flowrt_kernels.simd.compiler.kernel import inline, kernel
from flowrt_kernels.simd.compiler.language import LANES, Floats, load, store
from flowrt_kernels.simd.kernels.convolution.conv import (
    Filters,
    check_weights,
    convolve,
    pack_filters,
)
from flowrt_kernels.simd.kernels.convolution.windows import Axis, axes_of, empty_images, per_channel
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import Shape, View

# Every tap adds to a job's results, which stay in half of the 32 KiB first-level cache.
_BLOCK_FLOATS = 4096


@dataclass(frozen=True, slots=True)
class TransposedFilters:
    shape: Shape
    window: Window
    plain: Filters
    """Its results are ordered by group, then tap of `spread`, then filter."""
    spread: Window


def pack_transposed(w: Array, window: Window, groups: int = 1) -> TransposedFilters:
    """Pack [channels, filters / groups, *kernel]."""
    check_weights(w, window, groups)
    kernel, rank, depth = window.kernel, window.rank, len(w) // groups
    whole = not any(map(operator.mod, kernel, window.strides)) and set(window.dilations) == {1}
    # The plain convolution pads its input, and zero times an infinite weight is NaN.
    side = window.strides if whole and np.isfinite(w).all() else kernel
    taps = tuple(map(operator.floordiv, kernel, side))
    split = w.reshape(groups, depth, w.shape[1], *chain(*zip(taps, side, strict=True)))
    tap_axes, side_axes = range(3, 3 + 2 * rank, 2), range(4, 3 + 2 * rank, 2)
    turned = np.flip(split, tuple(tap_axes)).transpose(0, *side_axes, 2, 1, *tap_axes)
    padded = Window.of(taps, pads=tuple(size - 1 for size in taps) * 2)
    plain = pack_filters(turned.reshape(-1, depth, *taps), padded, groups)
    return TransposedFilters(w.shape, window, plain, replace(window, kernel=side))


def convolve_transposed(
    tape: Tape,
    x: View,
    filters: TransposedFilters,
    *,
    bias: View | None = None,
    output_padding: Shape | None = None,
    output_shape: Shape | None = None,
) -> View:
    """`output_shape` has the spatial sizes only."""
    window, groups, width = filters.window, filters.plain.groups, filters.shape[1]
    check_filters(x.shape, filters.shape, groups, transposed=True)
    grid = window.place_transposed(x.shape[2:], output_padding, output_shape)
    bias = per_channel(tape, "the bias", bias, groups * width)
    windows = convolve(tape, x, filters.plain)
    y = empty_images(tape, (x.shape[0], groups * width, *grid.output))
    rows, columns = axes_of(windows, filters.spread, grid)
    length = -(-_BLOCK_FLOATS // y.shape[1])
    tape.call(
        _overlap,
        y.shape[0] * rows.windows * -(-columns.windows // length),
        (windows, windows.strides[0], rows, columns),
        (groups, width, bias, y, length),
        work=windows.size + y.size,
    )
    return y


@kernel
def _overlap(
    lo: int,
    hi: int,
    thread: int,
    windows: Floats,
    image_step: int,
    rows: Axis,
    columns: Axis,
    groups: int,
    width: int,
    bias: Floats,
    y: Floats,
    length: int,
) -> None:
    """A job is `length` pixels of one row of results. An axis's `windows` count the results."""
    pieces, filters, taps = -(-columns.windows // length), groups * width, rows.taps * columns.taps
    for job in range(lo, hi):
        line, first = job // pieces, job % pieces * length
        count = min(length, columns.windows - first)
        target = y + (line * columns.windows + first) * filters
        _start_from_bias(target, count, filters, bias)
        for i in range(rows.taps):
            reach = line % rows.windows + rows.before - i * rows.dilation
            if reach % rows.stride or not 0 <= reach // rows.stride < rows.size:
                continue
            row = windows + line // rows.windows * image_step + reach // rows.stride * rows.step
            for j in range(columns.taps):
                # Input cell `n` falls on the job's pixel `n * stride - shift`.
                shift = first + columns.before - j * columns.dilation
                start = max(-(-shift // columns.stride), 0)
                end = min(-(-(shift + count) // columns.stride), columns.size)
                for group in range(groups):
                    tap = (group * taps + i * columns.taps + j) * width
                    read = row + start * columns.step + tap
                    write = target + (start * columns.stride - shift) * filters + group * width
                    _add(read, columns.step, write, columns.stride * filters, end - start, width)


@inline
def _start_from_bias(target: Floats, pixels: int, filters: int, bias: Floats) -> None:
    for at in range(pixels * filters):
        target[at] = 0.0
    if bias:
        _add(bias, 0, target, filters, pixels, filters)


@inline
def _add(source: Floats, step: int, target: Floats, stride: int, rows: int, width: int) -> None:
    whole = width // LANES * LANES
    for row in range(rows if whole else 0):
        read, write = source + row * step, target + row * stride
        for at in range(0, whole, LANES):
            store(write + at, load(write + at) + load(read + at))
    for at in range(whole, width):
        for row in range(rows):
            target[row * stride + at] += source[row * step + at]

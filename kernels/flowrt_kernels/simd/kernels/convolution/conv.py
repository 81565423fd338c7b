"""`activation(conv(x, w) + bias + residual)` over sequences and images, in float32.

Shapes are ONNX's, with the channels second. In memory, results have their channels last,
perhaps with gaps between pixels.
The method is chosen when the weights are packed, and then serves inputs of every size.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from flowrt_kernels.dtypes import FLOAT16, FLOAT32, Array
from flowrt_kernels.ops.spatial.convolution import check_filters
from flowrt_kernels.ops.spatial.windows import Window, WindowGrid
from flowrt_kernels.simd.kernels.convolution.bfloat16 import convolve_pairs
from flowrt_kernels.simd.kernels.convolution.depthwise import convolve_depthwise, pack_depthwise
from flowrt_kernels.simd.kernels.convolution.direct import convolve_directly, pack_direct
from flowrt_kernels.simd.kernels.convolution.grouped import (
    convolve_grouped,
    has_narrow_groups,
    pack_grouped,
)
from flowrt_kernels.simd.kernels.convolution.narrow import direct_float16
from flowrt_kernels.simd.kernels.convolution.windows import (
    CHANNELS_LAST,
    per_channel,
    place_windows,
)
from flowrt_kernels.simd.kernels.convolution.winograd import convolve_winograd, pack_winograd
from flowrt_kernels.simd.kernels.movement.concat import ConcatSlice, images_in
from flowrt_kernels.simd.kernels.pointwise.activation import NONE, Activation
from flowrt_kernels.simd.kernels.products import bfloat16, narrow, storage
from flowrt_kernels.simd.kernels.products.gemm import EpilogueViews, Packed, as_epilogue
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import Shape, View

_Method = Callable[[Tape, View, View, Packed, Window, WindowGrid, View, EpilogueViews], None]


@dataclass(frozen=True, slots=True)
class Filters:
    """Packed weights, and the method that reads them."""

    shape: Shape
    window: Window
    groups: int
    method: _Method
    weights: Packed
    zeros: Array
    matmul: Callable[..., View] = narrow.matmul
    """What reads the weights in place of `method`, if the window is one pixel."""
    arithmetic: float = 1.0
    """The share of a direct convolution's multiplications that the method does."""


def check_weights(w: Array, window: Window, groups: int) -> None:
    if w.dtype != FLOAT32 or w.ndim not in CHANNELS_LAST or not w.size:
        raise ValueError(f"expected float32 filters of rank 3 or 4, got {w.dtype}{list(w.shape)}")
    if w.shape[2:] != window.kernel:
        raise ValueError(f"the kernel is {list(window.kernel)} but the weights are {list(w.shape)}")
    if groups < 1 or len(w) % groups:
        raise ValueError(f"group must divide the weights' first size, {len(w)}; got {groups}")


def pack_filters(w: Array, window: Window, groups: int = 1, winograd_side: int = 0) -> Filters:
    """Pack [filters, channels / groups, *kernel]. `winograd.tile_side` advises on the side."""
    check_weights(w, window, groups)
    method: _Method
    if winograd_side:
        spacing = {*window.strides, *window.dilations, groups}
        if winograd_side not in (2, 4) or window.kernel != (3, 3) or spacing != {1}:
            raise ValueError("Winograd needs a side of 2 or 4, and a plain 3x3 convolution")
        method, weights = partial(convolve_winograd, winograd_side), pack_winograd(w, winograd_side)
    elif w.shape[:2] == (groups, 1) and groups > 1:
        method, weights = partial(convolve_depthwise, _skips_padding(w, window)), pack_depthwise(w)
    elif has_narrow_groups(w.shape, groups):
        method, weights = convolve_grouped, pack_grouped(w)
    else:
        weights = pack_direct(w, groups)
        weights = replace(weights, panels=storage.narrowest(weights.panels, [FLOAT16]))
        multiply = direct_float16 if weights.panels.dtype == FLOAT16 else None
        method = partial(convolve_directly, _skips_padding(w, window), multiply=multiply)
    zeros = np.zeros(groups * w.shape[1] * w.shape[-1], FLOAT32)
    arithmetic = ((winograd_side + 2) / (3 * winograd_side)) ** 2 if winograd_side else 1.0
    return Filters(w.shape, window, groups, method, weights, zeros, arithmetic=arithmetic)


def pack_bfloat16_filters(w: Array, window: Window) -> Filters:
    """As `pack_filters` without groups, for products in bfloat16."""
    check_weights(w, window, 1)
    method = partial(convolve_pairs, _skips_padding(w, window))
    weights, zeros = pack_direct(bfloat16.pair_weights(w, 1), 1), np.zeros(w[0].size, FLOAT32)
    multiply = partial(bfloat16.matmul, depth=w.shape[1])
    return Filters(w.shape, window, 1, method, weights, zeros, multiply)


def convolve(
    tape: Tape,
    x: View,
    filters: Filters,
    *,
    bias: View | None = None,
    residual: View | None = None,
    activation: Activation = NONE,
    slot: ConcatSlice | None = None,
) -> View:
    """`bias` has a value for each filter, and `residual` broadcasts to the result."""
    check_filters(x.shape, filters.shape, filters.groups)
    window, order = filters.window, CHANNELS_LAST[x.ndim]
    grid = place_windows(x, window)
    shape = (x.shape[0], filters.shape[0], *grid.output)
    bias = per_channel(tape, "the bias", bias, shape[1])
    if residual is not None:
        residual = residual.broadcast_to(shape).transpose(order)
    y = images_in(tape, shape, slot)
    if 0 in shape:
        return y
    if filters.groups == 1 and _is_pointwise(window):
        x, weights, pixels = x.transpose(order), filters.weights, _as_pixels(y)
        filters.matmul(
            tape, x, weights, bias=bias, residual=residual, activation=activation, into=pixels
        )
        return y
    epilogue = as_epilogue(tape, (shape[0], *shape[2:], shape[1]), bias, residual, activation)
    zeros = tape.constant(filters.zeros)
    filters.method(tape, x, y, filters.weights, window, grid, zeros, epilogue)
    return y


def _skips_padding(w: Array, window: Window) -> bool:
    """Taps in the padding can be left out, unless zero times a weight is NaN."""
    return not _is_pointwise(window) and bool(np.isfinite(w).all())


def _as_pixels(y: View) -> View:
    return y.restrided((y.size // y.shape[1], y.shape[1]), (y.strides[-1], 1))


def _is_pointwise(window: Window) -> bool:
    return math.prod(window.kernel + window.strides) == 1 and not any(window.pads)

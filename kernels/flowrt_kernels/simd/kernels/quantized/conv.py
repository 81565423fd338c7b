"""Convolution of 8-bit sequences and images with constant 8-bit filters.

Shapes are ONNX's, with the channels second. In memory, results have their channels last.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.spatial.convolution import check_filters
from flowrt_kernels.ops.spatial.windows import Window, WindowGrid
from flowrt_kernels.simd.kernels.convolution.windows import (
    CHANNELS_LAST,
    channels_last,
    per_channel,
    place_windows,
)
from flowrt_kernels.simd.kernels.quantized.depthwise import (
    convolve_depthwise,
    is_depthwise,
    pack_depthwise,
)
from flowrt_kernels.simd.kernels.quantized.direct import convolve_directly, pack_direct
from flowrt_kernels.simd.kernels.quantized.requantize import OutputViews, sums_output
from flowrt_kernels.simd.kernels.quantized.small_depthwise import (
    convolve_small_depthwise,
    pack_small_depthwise,
)
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import Shape, View

_Method = Callable[[Tape, View, View | None, Window, WindowGrid, View | None, OutputViews], None]


@dataclass(frozen=True, slots=True)
class CodeFilters:
    """A method holds its packed weights. `to_codes` serves for codes that have no residual."""

    shape: Shape
    window: Window
    groups: int
    method: _Method
    to_codes: _Method


def pack_code_filters(w: Array, zero: Array, window: Window, groups: int = 1) -> CodeFilters:
    """Pack [filters, channels / groups, *kernel]. `zero` is one code, or one for each filter."""
    method: _Method
    if not is_depthwise(w, window, groups):
        method = partial(convolve_directly, pack_direct(w, zero, groups))
        return CodeFilters(w.shape, window, groups, method, method)
    centered = w.reshape(groups, -1, w.shape[-1]).astype(np.int16) - zero.reshape(-1, 1, 1)
    method = partial(convolve_depthwise, pack_depthwise(centered))
    small = pack_small_depthwise(centered, window)
    to_codes = method if small is None else partial(convolve_small_depthwise, small)
    return CodeFilters(w.shape, window, groups, method, to_codes)


def convolve_codes(
    tape: Tape,
    x: View,
    filters: CodeFilters,
    zero: View | None = None,
    bias: View | None = None,
    residual: View | None = None,
    make_output: Callable[..., OutputViews] = sums_output,
) -> View:
    """The sums, with an int32 `bias` for each filter, go to `make_output(tape, shape)`.

    If there is a `residual`, that function gets it as a keyword, with its channels last.
    """
    check_filters(x.shape, filters.shape, filters.groups)
    if zero is not None and (zero.size != 1 or zero.dtype != x.dtype):
        raise ValueError(f"the zero point of {x} must be one {x.dtype}, got {zero}")
    grid, x = place_windows(x, filters.window), channels_last(tape, x)
    batch, channels = x.shape[0], filters.shape[0]
    bias = per_channel(tape, "the bias", bias, channels)
    if residual is not None:
        residual = residual.broadcast_to((batch, channels, *grid.output))
        residual = residual.transpose(CHANNELS_LAST[x.ndim])
        make_output = partial(make_output, residual=residual)
    output = make_output(tape, (batch, *grid.output, channels))
    if output.result.size:
        tape.may_overwrite(output.result, residual, x)
        is_plain = output.result.dtype.itemsize == 1 and residual is None
        method = filters.to_codes if is_plain else filters.method
        method(tape, x, zero, filters.window, grid, bias, output)
    return output.result.transpose((0, x.ndim - 1, *range(1, x.ndim - 1)))

"""Convolution, pooling and resizing. The geometry comes from the code that the CPU uses."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from flowrt.backends.torch.lowerings.movement import framed
from flowrt.backends.torch.lowerings.registry import lowering
from flowrt.backends.torch.run_state import RunState
from flowrt.backends.torch.tensors import widened
from flowrt.graph import Graph, Node
from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.spatial import resize as resizing
from flowrt_kernels.ops.spatial.convolution import spatial_part
from flowrt_kernels.ops.spatial.pooling import cells_per_window
from flowrt_kernels.ops.spatial.windows import Ints, Window, WindowGrid

_CONV = {1: functional.conv1d, 2: functional.conv2d, 3: functional.conv3d}
_TRANSPOSED = {
    1: functional.conv_transpose1d,
    2: functional.conv_transpose2d,
    3: functional.conv_transpose3d,
}
_MAX_POOL = {1: functional.max_pool1d, 2: functional.max_pool2d, 3: functional.max_pool3d}
_AVERAGE_POOL = {1: functional.avg_pool1d, 2: functional.avg_pool2d, 3: functional.avg_pool3d}


def _refuse_rank(graph: Graph, node: Node) -> str | None:
    rank = graph.spec(node.outputs[0]).rank
    return None if rank in (3, 4, 5) else "torch's windows have one, two or three axes"


def _channels_last(w: Tensor) -> Tensor:
    """oneDNN and tensor cores work in this order. A convolution's result follows its weights."""
    pays = w.is_cpu or (w.is_cuda and w.element_size() == 2)
    return w.contiguous(memory_format=torch.channels_last) if pays and w.ndim == 4 else w


def _with_sizes(x: Tensor, before: Ints, sizes: Sequence[int], fill: float = 0) -> Tensor:
    """`x`, padded or cropped to these spatial sizes."""
    axes = zip(before, sizes, x.shape[2:], strict=True)
    return framed(x, [(0, 0), (0, 0), *((low, new - old - low) for low, new, old in axes)], fill)


def _pads_itself(window: Window, grid: WindowGrid) -> bool:
    """torch's pools pad both ends alike, by at most half a window."""
    small = all(low <= size // 2 for low, size in zip(grid.before, window.kernel, strict=True))
    return small and grid.before == grid.after and not window.ceil_mode


@lowering(
    "Conv-1",
    floats=True,
    ignores=["kernel_shape"],
    layouts={1: _channels_last},
    refuses=_refuse_rank,
)
def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    /,
    *,
    auto_pad: str,
    dilations: Ints | None,
    group: int,
    pads: Ints | None,
    strides: Ints | None,
) -> Tensor:
    window = Window.of(tuple(w.shape[2:]), strides, dilations, pads, auto_pad)
    before, after, output = window.place(tuple(x.shape[2:]))
    if not x.numel() or not w.numel():
        return _plus_bias(x.new_zeros(len(x), len(w), *output), bias)
    if before != after:
        x, before = _with_sizes(x, before, window.reach(output)), (0,) * window.rank
    return _CONV[window.rank](x, w, bias, window.strides, before, window.dilations, group)


def _plus_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias.view(-1, *[1] * (y.ndim - 2))


@lowering("ConvTranspose-1", floats=True, ignores=["kernel_shape"], refuses=_refuse_rank)
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    /,
    *,
    auto_pad: str,
    dilations: Ints | None,
    group: int,
    output_padding: Ints | None,
    output_shape: Ints | None,
    pads: Ints | None,
    strides: Ints | None,
) -> Tensor:
    window = Window.of(tuple(w.shape[2:]), strides, dilations, pads, auto_pad)
    wanted = spatial_part(output_shape, x.ndim)
    before, _, output = window.place_transposed(tuple(x.shape[2:]), output_padding, wanted)
    full = _TRANSPOSED[window.rank](x, w, None, window.strides, 0, 0, group, window.dilations)
    return _plus_bias(_with_sizes(full, tuple(-low for low in before), output), bias)


@lowering("MaxPool-1", floats=True, ignores=["storage_order"], refuses=_refuse_rank)
def max_pool(
    x: Tensor,
    /,
    *,
    kernel_shape: Ints,
    auto_pad: str,
    ceil_mode: int,
    dilations: Ints | None,
    pads: Ints | None,
    strides: Ints | None,
) -> Tensor:
    window = Window.of(kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    before, _, output = grid = window.place(tuple(x.shape[2:]))
    if 0 in (shape := (*x.shape[:2], *output)):
        return x.new_empty(shape)
    if not _pads_itself(window, grid):
        x, before = _with_sizes(x, before, window.reach(output), -math.inf), (0,) * window.rank
    return _MAX_POOL[window.rank](x, window.kernel, window.strides, before, window.dilations)


def _refuse_dilation(graph: Graph, node: Node) -> str | None:
    dilated = any(gap != 1 for gap in node.attribute("dilations") or ())
    return "torch has no dilated average" if dilated else _refuse_rank(graph, node)


@lowering("AveragePool-1", floats=True, ignores=["dilations"], refuses=_refuse_dilation)
def average_pool(
    x: Tensor,
    /,
    *,
    kernel_shape: Ints,
    auto_pad: str,
    ceil_mode: int,
    count_include_pad: int,
    pads: Ints | None,
    strides: Ints | None,
    run: RunState,
) -> Tensor:
    window = Window.of(kernel_shape, strides, None, pads, auto_pad, ceil_mode)
    pool, sizes = _AVERAGE_POOL[window.rank], tuple(x.shape[2:])
    before, _, output = grid = window.place(sizes)
    if 0 in (shape := (*x.shape[:2], *output)):
        return x.new_empty(shape)
    if _pads_itself(window, grid) and window.rank < 3:  # In 3-D, the image must hold a window.
        return pool(x, window.kernel, window.strides, before, False, bool(count_include_pad))
    means = pool(_with_sizes(x, before, window.reach(output)), window.kernel, window.strides)
    share = cells_per_window(window, sizes, bool(count_include_pad)) / math.prod(window.kernel)
    return means.div_(_factors(share, x, run))


def _factors(values: Array, like: Tensor, run: RunState) -> Tensor:
    return run.upload(values.astype(np.float64 if like.dtype == torch.float64 else np.float32))


@lowering("GlobalAveragePool-1", floats=True)
def global_average_pool(x: Tensor, /) -> Tensor:
    return x.mean([*range(2, x.ndim)], True) if x.ndim > 2 else x


@lowering("GlobalMaxPool-1")
def global_max_pool(x: Tensor, /) -> Tensor:
    return x.amax([*range(2, x.ndim)], True) if x.ndim > 2 else x


@lowering("LRN-1", floats=True)
def lrn(x: Tensor, /, *, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    """torch's own centres a window of even size the other way."""
    squares = widened(x).square().movedim(1, -1)
    means = functional.pad(squares, ((size - 1) // 2, size // 2)).unfold(-1, size, 1).mean(-1)
    return (x / (bias + alpha * means.movedim(-1, 1)) ** beta).to(x.dtype)


def _refuse_crop(graph: Graph, node: Node) -> str | None:
    crops = node.attribute("coordinate_transformation_mode") == resizing.CROP
    return f"its mode is {resizing.CROP}" if crops else None


@lowering(
    "Resize-11", host=[1, 2, 3], floats=True, ignores=["extrapolation_value"], refuses=_refuse_crop
)
def resize(
    x: Tensor,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    /,
    *,
    antialias: int,
    axes: Ints | None,
    coordinate_transformation_mode: str,
    cubic_coeff_a: float,
    exclude_outside: int,
    keep_aspect_ratio_policy: str,
    mode: str,
    nearest_mode: str,
    run: RunState,
) -> Tensor:
    filtering = cubic_coeff_a, bool(exclude_outside), bool(antialias)
    method = resizing.Method(mode, coordinate_transformation_mode, nearest_mode, *filtering)
    shape, policy = tuple(x.shape), keep_aspect_ratio_policy
    plan = resizing.plan_axes(shape, roi, scales, sizes, axes, policy, method)
    return _resample(x, plan, method, run)


@lowering("Resize-10", "Upsample-9", host=[1], floats=True)
def upsample(x: Tensor, scales: Array, /, *, mode: str, run: RunState) -> Tensor:
    method = resizing.Method(mode.removeprefix("bi"), "asymmetric", None)
    plan = resizing.plan_axes(tuple(x.shape), None, scales, None, None, "stretch", method)
    return _resample(x, plan, method, run)


def _resample(x: Tensor, plan: dict[int, Any], method: resizing.Method, run: RunState) -> Tensor:
    """`interpolate` has few of ONNX's modes, and rounds positions its own way."""
    shape = [plan[axis].new if axis in plan else size for axis, size in enumerate(x.shape)]
    if 0 in shape:
        return x.new_empty(shape)
    y = x
    for axis, taps in resizing.passes(tuple(x.shape), plan, method):
        terms = (y.index_select(axis, cells) for cells in run.upload(taps.cells))
        if method.mode == "nearest":
            y = next(terms)
            continue
        weights = _factors(taps.weights, x, run).unflatten(1, (-1, *[1] * (x.ndim - 1 - axis)))
        # An infinity that is given no weight must not make a NaN.
        y = sum(t.masked_fill_(w == 0, 0) * w for t, w in zip(terms, weights, strict=True))
    return y.to(x.dtype)

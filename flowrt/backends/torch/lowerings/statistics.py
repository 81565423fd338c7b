"""Reductions, softmax, sorting and normalization."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

from flowrt.backends.torch.lowerings.registry import lowering
from flowrt.backends.torch.tensors import widened
from flowrt.graph import Graph, Node
from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.common.operands import scalar
from flowrt_kernels.ops.common.shape_rules import normalize_axis

_Reducer = Callable[[Tensor, list[int]], Tensor]
"""It is given one axis or more, and keeps them."""


def _extreme(x: Tensor, axes: list[int], *, greatest: bool) -> Tensor:
    if x.numel():
        return x.amax(axes, True) if greatest else x.amin(axes, True)
    bounds: tuple[float, float] = (-math.inf, math.inf)
    if x.dtype == torch.bool:
        bounds = (False, True)
    elif not x.is_floating_point():
        bounds = (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return x.new_full(shape, bounds[not greatest])


_REDUCERS: dict[str, _Reducer] = {
    "ReduceSum-1/13": lambda x, axes: x.sum(axes, True),
    "ReduceProd-1/18": lambda x, axes: reduce(lambda y, axis: y.prod(axis, True), axes, widened(x)),
    "ReduceMax-1/18": lambda x, axes: _extreme(x, axes, greatest=True),
    "ReduceMin-1/18": lambda x, axes: _extreme(x, axes, greatest=False),
    "ReduceL1-1/18": lambda x, axes: x.abs().sum(axes, True),
    "ReduceSumSquare-1/18": lambda x, axes: widened(x).square().sum(axes, True),
}
_FLOAT_REDUCERS: dict[str, _Reducer] = {
    "ReduceMean-1/18": lambda x, axes: x.mean(axes, True) if x.numel() else x.sum(axes, True),
    "ReduceL2-1/18": lambda x, axes: widened(x).square().sum(axes, True).sqrt(),
    "ReduceLogSum-1/18": lambda x, axes: widened(x).sum(axes, True).log(),
    "ReduceLogSumExp-1/18": lambda x, axes: widened(x).logsumexp(axes, True),
}


def _reduction(reducer: _Reducer) -> Callable[..., Tensor]:
    def function(
        x: Tensor,
        listed: Array | None = None,
        /,
        *,
        keepdims: int,
        axes: Sequence[int] | None = None,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        given = axes if listed is None else listed.ravel().tolist()
        everything = () if noop_with_empty_axes else range(x.ndim)
        chosen = sorted({normalize_axis(axis, x.ndim) for axis in given or everything})
        if not chosen:  # torch would reduce over every axis.
            return reducer(x[None], [0])[0].to(x.dtype)
        y = reducer(x, chosen).to(x.dtype)
        return y if keepdims else y.squeeze(chosen)

    return function


for _name, _reducer in (_REDUCERS | _FLOAT_REDUCERS).items():
    lowering(_name, host=[1], floats=_name in _FLOAT_REDUCERS)(_reduction(_reducer))


def _position(find: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def function(x: Tensor, /, *, axis: int, keepdims: int, select_last_index: int) -> Tensor:
        x = x.byte() if x.dtype == torch.bool else x
        if select_last_index:
            return x.shape[axis] - 1 - find(x.flip(axis), axis, bool(keepdims))
        return find(x, axis, bool(keepdims))

    return function


lowering("ArgMax-1")(_position(torch.argmax))
lowering("ArgMin-1")(_position(torch.argmin))


@lowering("CumSum-11", host=[1])
def cumulative_sum(x: Tensor, axis: Array, /, *, exclusive: int, reverse: int) -> Tensor:
    along = normalize_axis(scalar(axis, "axis"), x.ndim)
    y = widened(x.flip(along) if reverse else x).cumsum(along).to(x.dtype)
    if exclusive and y.numel():
        y = y.roll(1, along)
        y.select(along, 0).zero_()
    return y.flip(along) if reverse else y


@lowering("TopK-10", host=[1], outputs=2, ignores=["sorted"])
def top_k(x: Tensor, k: Array, /, *, axis: int, largest: int) -> tuple[Tensor, ...]:
    """Ties go to the lower index, which `torch.topk` does not promise."""
    ranked = x.sort(dim=axis, descending=bool(largest), stable=True)
    return tuple(part.narrow(axis, 0, scalar(k, "k")) for part in ranked)


@lowering("Softmax-13")
def softmax(x: Tensor, /, *, axis: int) -> Tensor:
    return x.softmax(axis)


@lowering("Softmax-1")
def flattening_softmax(x: Tensor, /, *, axis: int) -> Tensor:
    return x.flatten(axis).softmax(-1).reshape(x.shape)


def _refuse_training(graph: Graph, node: Node) -> str | None:
    return "it is in training mode" if len(node.outputs) > 1 else None


@lowering(
    "BatchNormalization-1/14",
    floats=True,
    ignores=("momentum", "is_test", "consumed_inputs"),
    refuses=_refuse_training,
)
def batch_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, /, *, epsilon: float
) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    parameters = (values.to(wide) for values in (mean, variance, scale, bias))
    images = x if x.ndim > 1 else x[:, None]
    return functional.batch_norm(images, *parameters, eps=epsilon).reshape(x.shape)


@lowering("InstanceNormalization-1", "GroupNormalization-21", floats=True)
def group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, /, *, epsilon: float, num_groups: int = 0
) -> Tensor:
    return torch.group_norm(x, num_groups or x.shape[1], scale, bias, epsilon)


@lowering("LayerNormalization-1", floats=True)
def layer_normalization(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, /, *, axis: int = -1, epsilon: float
) -> Tensor:
    shape = x.shape[normalize_axis(axis, x.ndim) :]
    if scale.shape == shape and (bias is None or bias.shape == shape):
        return functional.layer_norm(x, shape, scale, bias, epsilon)
    y = functional.layer_norm(widened(x), shape, eps=epsilon).mul_(scale)
    return (y if bias is None else y.add_(bias)).to(x.dtype)


@lowering("RMSNormalization-23", "SimplifiedLayerNormalization-1", floats=True)
def rms_normalization(x: Tensor, scale: Tensor, /, *, axis: int = -1, epsilon: float) -> Tensor:
    shape = x.shape[normalize_axis(axis, x.ndim) :]
    if (scale.shape, scale.dtype) == (shape, x.dtype):
        return functional.rms_norm(x, shape, scale, epsilon)
    return functional.rms_norm(widened(x), shape, eps=epsilon).mul_(scale).to(scale.dtype)


def _refuse_statistics(graph: Graph, node: Node) -> str | None:
    return "it gives its statistics" if any(node.outputs[1:3]) else None


@lowering("com.microsoft.SkipLayerNormalization-1", outputs=4, refuses=_refuse_statistics)
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    /,
    *,
    epsilon: float,
) -> tuple[Tensor | None, ...]:
    total = x + skip if bias is None else x + skip + bias
    return layer_normalization(total, gamma, beta, epsilon=epsilon), None, None, total


@lowering("com.microsoft.SkipSimplifiedLayerNormalization-1", outputs=4, refuses=_refuse_statistics)
def skip_rms_normalization(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, /, *, epsilon: float
) -> tuple[Tensor | None, ...]:
    total = x + skip if bias is None else x + skip + bias
    return rms_normalization(total, gamma, epsilon=epsilon), None, None, total


@lowering("LogSoftmax-13")
def log_softmax(x: Tensor, /, *, axis: int) -> Tensor:
    """torch's own takes the log of 1 + tiny, and so rounds a likely class's result to 0."""
    if not x.numel():
        return x
    shifted = widened(x) - x.amax(axis, True)
    peaks = (shifted == 0).to(shifted.dtype)
    others = (shifted.exp() - peaks).sum(axis, True) + (peaks.sum(axis, True) - 1)
    return (shifted - others.log1p()).to(x.dtype)


@lowering("LpNormalization-1", floats=True)
def lp_normalization(x: Tensor, /, *, axis: int, p: int) -> Tensor:
    norm = torch.linalg.vector_norm(widened(x), p, axis, keepdim=True)
    return (x / norm.masked_fill(norm == 0, 1)).to(x.dtype)

"""Operators that rescale a tensor by its own statistics, or by stored ones."""

from collections.abc import Iterable

import numpy as np

from flowrt_kernels.dtypes import Array, from_code
from flowrt_kernels.ops.common.elementwise import check_broadcast
from flowrt_kernels.ops.common.operands import channel_count, require_shape
from flowrt_kernels.ops.common.precision import widen
from flowrt_kernels.ops.common.row_rules import axes_except, before_axis, leading, outside_axis
from flowrt_kernels.ops.common.shape_rules import like_input, normalize_axis
from flowrt_kernels.ops.common.summation import Standardized, standardize, unit_vectors
from flowrt_kernels.ops.spatial.windows import Ints
from flowrt_kernels.registry import BatchAxis, Call, op
from flowrt_kernels.sizes import Shape
from flowrt_kernels.specs import Spec

# Sums of the squares of larger numbers may overflow float32.
_LARGEST_SQUARABLE = 1e16


def standardize_from(x: Array, axis: int, epsilon: float, centre: bool = True) -> Standardized:
    """Standardize over the axes from `axis` on."""
    axes = tuple(range(normalize_axis(axis, x.ndim), x.ndim))
    return standardize(np.ascontiguousarray(x), axes, epsilon, centre)


def _stashed(x: Array, stash_type: int) -> Array:
    """`x` in the precision of its statistics: at least its own, and at least float32."""
    return x.astype(np.float64, copy=False) if from_code(stash_type) == np.float64 else widen(x)


def _per_channel(name: str, values: Array, shape: Ints, rank: int) -> Array:
    """A parameter that must have `shape`, lined up with axis 1 of a tensor of this rank."""
    require_shape(values, name, shape)
    return widen(values).reshape(shape + (1,) * (rank - 1 - len(shape)))


def _infer_batch_normalization(call: Call) -> list[Spec]:
    return [like_input(call)] + [Spec(call[3].dtype, call[3].shape)] * (call.output_count - 1)


def _batch_normalize(
    x: Array,
    parameters: tuple[Array, Array, Array, Array],
    epsilon: float,
    momentum: float,
    training: bool,
    spatial: bool = True,
) -> tuple[Array, ...]:
    """The result; in training also the running mean and variance, and then the batch's own."""
    shape = (x.shape[1:2] if spatial else x.shape[1:]) or (1,)
    scale, bias, mean, variance = (
        _per_channel(name, values, shape, x.ndim)
        for name, values in zip(("scale", "B", "mean", "var"), parameters, strict=True)
    )
    wide, statistics = widen(x), []
    if training:
        y, *own, _ = standardize(wide, (0, *range(1 + len(shape), x.ndim)), epsilon)
        own = [values.reshape(mean.shape) for values in own]
        for old, new in zip((mean, variance), own, strict=True):
            statistics.append(old * momentum + new * (1 - momentum))
        statistics += own
        y *= scale
    else:
        y = wide - mean
        y *= scale / np.sqrt(variance + epsilon)
    y += bias
    stored = (values.reshape(shape).astype(parameters[2].dtype) for values in statistics)
    return y.astype(x.dtype, copy=False), *stored


def _batch_normalization_rows(call: Call) -> Iterable[BatchAxis]:
    training = call.attributes.get("training_mode") or call.output_count > 1
    return [] if training else leading(0)(call)


@op("BatchNormalization", infer=_infer_batch_normalization, rows=_batch_normalization_rows)
def batch_normalization_1(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    /,
    *,
    consumed_inputs: Ints = (),
    epsilon: float = 1e-5,
    is_test: int = 0,
    momentum: float = 0.9,
    spatial: int = 1,
    output_count: int = 1,
) -> Array | tuple[Array, ...]:
    """Before opset 14 a node is in training mode if it outputs the statistics."""
    if is_test and output_count > 1:
        raise ValueError(f"with is_test=1 there is one output, got {output_count}")
    per_channel = bool(spatial) or scale.ndim == 1
    parameters = (scale, bias, mean, variance)
    results = _batch_normalize(x, parameters, epsilon, momentum, output_count > 1, per_channel)
    return results if output_count > 1 else results[0]


@op(
    "BatchNormalization", since=14, infer=_infer_batch_normalization, rows=_batch_normalization_rows
)
def batch_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    /,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    output_count: int = 1,
) -> Array | tuple[Array, ...]:
    if output_count > 1 and not training_mode:
        raise ValueError(f"without training_mode there is one output, got {output_count}")
    parameters = (scale, bias, mean, variance)
    results = _batch_normalize(x, parameters, epsilon, momentum, bool(training_mode))
    return results[:3] if output_count > 1 else results[0]


def _normalize_groups(
    x: Array, scale: Array, bias: Array, groups: int, epsilon: float, scales: int
) -> Array:
    """Standardize `groups` runs of channels, then scale and shift `scales` runs of them."""
    if not x.size:
        return x
    y = standardize_from(x.reshape(len(x), groups, -1), 2, epsilon).y.reshape(len(x), scales, -1)
    y *= _per_channel("scale", scale, (scales,), 3)
    y += _per_channel("the bias", bias, (scales,), 3)
    return y.reshape(x.shape)


@op("InstanceNormalization", infer=like_input, rows=leading(0))
def instance_normalization(
    x: Array, scale: Array, bias: Array, /, *, consumed_inputs: Ints = (), epsilon: float = 1e-5
) -> Array:
    y = _normalize_groups(widen(x), scale, bias, channel_count(x), epsilon, channel_count(x))
    return y.astype(x.dtype, copy=False)


def check_groups(channels: int, groups: int) -> None:
    if groups < 1 or channels % groups:
        raise ValueError(f"num_groups must divide the {channels} channels, got {groups}")


@op("GroupNormalization", since=18, infer=like_input, rows=leading(0))
def group_normalization_18(
    x: Array, scale: Array, bias: Array, /, *, num_groups: int, epsilon: float = 1e-5
) -> Array:
    """The scale and the bias have a value for each group, not for each channel."""
    check_groups(channel_count(x), num_groups)
    y = _normalize_groups(widen(x), scale, bias, num_groups, epsilon, num_groups)
    return y.astype(x.dtype, copy=False)


@op("GroupNormalization", since=21, infer=like_input, rows=leading(0))
def group_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    /,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Array:
    check_groups(channel_count(x), num_groups)
    y = _normalize_groups(
        _stashed(x, stash_type), scale, bias, num_groups, epsilon, channel_count(x)
    )
    return y.astype(x.dtype, copy=False)


def _broadcastable(name: str, values: Array, x: Array) -> Array:
    check_broadcast(name, values.shape, x.shape)
    return widen(values)


def statistic_shape(shape: Shape | None, axis: int) -> Shape | None:
    """The shape of a mean over the axes from `axis` on."""
    if shape is None:
        return None
    axis = normalize_axis(axis, len(shape))
    return shape[:axis] + (1,) * (len(shape) - axis)


def _infer_layer_normalization(call: Call) -> list[Spec]:
    shape = statistic_shape(call[0].shape, call.attributes["axis"])
    statistic = Spec(from_code(call.attributes["stash_type"]), shape)
    return [like_input(call), statistic, statistic][: call.output_count]


@op("LayerNormalization", infer=_infer_layer_normalization, rows=before_axis)
def layer_normalization(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    /,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    output_count: int = 1,
) -> Array | tuple[Array, ...]:
    """Standard from opset 17. ONNX Runtime's optimizer also writes it into older models."""
    y, mean, _, inverse = standardize_from(_stashed(x, stash_type), axis, epsilon)
    y *= _broadcastable("the scale", scale, x)
    if bias is not None:
        y += _broadcastable("the bias", bias, x)
    y = y.astype(x.dtype, copy=False)
    if output_count == 1:
        return y
    return y, *(values.astype(from_code(stash_type)) for values in (mean, inverse))


@op(
    "RMSNormalization",
    since=23,
    infer=lambda call: Spec(call[1].dtype, call[0].shape),
    rows=before_axis,
)
def rms_normalization(
    x: Array, scale: Array, /, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    y = standardize_from(_stashed(x, stash_type), axis, epsilon, centre=False).y
    y *= _broadcastable("the scale", scale, x)
    return y.astype(scale.dtype, copy=False)


@op("LpNormalization", infer=like_input, rows=outside_axis)
def lp_normalization(x: Array, /, *, axis: int = -1, p: int = 2) -> Array:
    if p not in (1, 2):
        raise ValueError(f"p must be 1 or 2, got {p}")
    y: Array = unit_vectors(widen(x), (normalize_axis(axis, x.ndim),), p)
    return y.astype(x.dtype, copy=False)


def _standardized_rows(call: Call) -> Iterable[BatchAxis]:
    axes = call.attributes["axes"]
    return axes_except(call, axes) if axes else []


@op("MeanVarianceNormalization", since=9, infer=like_input, rows=_standardized_rows)
def mean_variance_normalization(
    x: Array, /, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9
) -> Array:
    over = tuple({normalize_axis(axis, x.ndim) for axis in axes} or range(x.ndim))
    if not x.size:
        return x
    y, _, _, inverse = standardize(widen(x), over, 0.0)
    # Here epsilon is added to the standard deviation, not to the variance.
    return np.asarray(y / (1 + epsilon * inverse) if epsilon else y, x.dtype)


@op("LRN", infer=like_input, rows=leading(0))
def lrn(
    x: Array, /, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Array:
    if size < 1:
        raise ValueError(f"size must be at least 1, got {size}")
    channels, wide = channel_count(x), widen(x)
    if np.abs(wide).max(initial=0) > _LARGEST_SQUARABLE:
        wide = wide.astype(np.float64)
    squares = np.square(wide)
    sums = squares.copy()
    for distance in range(1, min(size // 2 + 1, channels)):
        sums[:, :-distance] += squares[:, distance:]
        if distance <= (size - 1) // 2:
            sums[:, distance:] += squares[:, :-distance]
    y: Array = wide / (bias + alpha / size * sums) ** beta
    return y.astype(x.dtype, copy=False)

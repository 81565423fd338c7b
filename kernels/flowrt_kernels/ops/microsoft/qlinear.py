"""The QLinear operators: each dequantizes, applies a standard operator and quantizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from flowrt_kernels.dtypes import FLOAT32, Array, DType
from flowrt_kernels.ops.common.row_rules import aligned, axes_except, first_input, leading, rank_of
from flowrt_kernels.ops.common.shape_rules import broadcast_shapes, like_input, normalize_axis
from flowrt_kernels.ops.microsoft.domain import infer_as, microsoft_op
from flowrt_kernels.ops.pointwise import activations
from flowrt_kernels.ops.pointwise.logic import where
from flowrt_kernels.ops.quantization import quantize
from flowrt_kernels.ops.quantization.quantize import centered, encode, single
from flowrt_kernels.ops.spatial.pooling import cells_per_window, window_sums
from flowrt_kernels.ops.spatial.windows import Ints, Window
from flowrt_kernels.ops.tensor.slicing import concat
from flowrt_kernels.registry import BatchAxis, Call, require_operator
from flowrt_kernels.specs import Spec

_quantization_op = partial(microsoft_op, rows=quantize.quantization_rows, kind="elementwise")


@_quantization_op("QuantizeLinear", infer=quantize.infer_quantize)
def quantize_linear(
    x: Array, scale: Array, zero: Array | None = None, /, *, axis: int = 1
) -> Array:
    return quantize.quantize_in_float32(x, scale, zero, axis=axis)


@_quantization_op("DequantizeLinear", infer=quantize.infer_dequantize)
def dequantize_linear(
    x: Array, scale: Array, zero: Array | None = None, /, *, axis: int = 1
) -> Array:
    return quantize.dequantize_linear(x, scale, zero, axis=axis)


def real_values(codes: Array | None, scale: Array | None, zero: Array | None) -> Array:
    """Dequantize. The inputs are checked here, as required ones follow an optional zero point."""
    if codes is None or scale is None:
        raise ValueError("each quantized input and its scale are required")
    zero = None if zero is None else single(zero, "a zero point")
    return quantize.dequantize_linear(codes, single(scale, "a scale"), zero)


def _codes(values: Array, scale: Array | None, zero: Array | None, dtype: DType) -> Array:
    return _encode(values / _output_scale(scale), zero, dtype)


def _output_scale(scale: Array | None) -> Array:
    if scale is None:
        raise ValueError("the output's scale is required")
    return single(scale, "the output's scale")


def _encode(steps: Array, zero: Array | None, dtype: DType) -> Array:
    return encode(steps, None if zero is None else single(zero, "the output's zero point"), dtype)


def _declare_binary(name: str, function: np.ufunc) -> None:
    def infer(call: Call) -> Spec:
        return Spec(call[0].dtype, broadcast_shapes(call[0].shape, call[3].shape))

    @microsoft_op(name, infer=infer, rows=aligned(0, 3))
    def kernel(
        a: Array,
        a_scale: Array,
        a_zero: Array | None = None,
        b: Array | None = None,
        b_scale: Array | None = None,
        b_zero: Array | None = None,
        c_scale: Array | None = None,
        c_zero: Array | None = None,
        /,
    ) -> Array:
        values = function(real_values(a, a_scale, a_zero), real_values(b, b_scale, b_zero))
        return _codes(values, c_scale, c_zero, a.dtype)


_declare_binary("QLinearAdd", np.add)
_declare_binary("QLinearMul", np.multiply)

_Parameters = tuple[Array, Array | None, Array | None, Array | None]


def _through(function: Callable[[Array], Any], x: Array, parameters: _Parameters) -> Array:
    x_scale, x_zero, y_scale, y_zero = parameters
    return _codes(function(real_values(x, x_scale, x_zero)), y_scale, y_zero, x.dtype)


def _by_table(function: Callable[[Array], Any], x: Array, parameters: _Parameters) -> Array:
    """Apply an elementwise function to 8-bit codes through a table of its 256 results."""
    if x.dtype not in (np.uint8, np.int8):
        raise ValueError(f"the input must be uint8 or int8, got {x.dtype}")
    table = _through(function, np.arange(256, dtype=np.uint8).view(x.dtype), parameters)
    return np.asarray(table.take(x.view(np.uint8)))


@microsoft_op("QLinearSigmoid", infer=like_input, rows=first_input, kind="elementwise")
def qlinear_sigmoid(
    x: Array,
    x_scale: Array,
    x_zero: Array | None = None,
    y_scale: Array | None = None,
    y_zero: Array | None = None,
    /,
) -> Array:
    return _by_table(activations.sigmoid, x, (x_scale, x_zero, y_scale, y_zero))


@microsoft_op("QLinearLeakyRelu", infer=like_input, rows=first_input, kind="elementwise")
def qlinear_leaky_relu(
    x: Array,
    x_scale: Array,
    x_zero: Array | None = None,
    y_scale: Array | None = None,
    y_zero: Array | None = None,
    /,
    *,
    alpha: float = 0.01,
) -> Array:
    function = partial(activations.leaky_relu, alpha=alpha)
    return _by_table(function, x, (x_scale, x_zero, y_scale, y_zero))


def softmax_weights(scale: Array) -> Array:
    """`exp(-gap * scale)` for each gap below a row's largest code, as a whole number of 24 bits."""
    weights: Array = np.rint(np.exp(-np.arange(256) * abs(float(scale))) * (2**24 - 1))
    return weights.astype(np.int32)


def _softmax_rows(call: Call) -> Iterable[BatchAxis]:
    axis = normalize_axis(call.attributes["axis"], rank_of(call))
    return axes_except(call, _softmax_axes(axis, rank_of(call), call.attributes["opset"]))


def _softmax_axes(axis: int, rank: int, opset: int) -> Ints:
    return (axis,) if opset >= 13 else tuple(range(axis, rank))


@microsoft_op("QLinearSoftmax", infer=like_input, rows=_softmax_rows)
def qlinear_softmax(
    x: Array,
    x_scale: Array,
    x_zero: Array | None = None,
    y_scale: Array | None = None,
    y_zero: Array | None = None,
    /,
    *,
    opset: int,
    axis: int = -1,
) -> Array:
    """`opset` is that of the Softmax that was quantized, whose `axis` changed meaning at 13."""
    if x.dtype not in (np.uint8, np.int8):
        raise ValueError(f"the input must be uint8 or int8, got {x.dtype}")
    axes = _softmax_axes(normalize_axis(axis, x.ndim), x.ndim, opset)
    x_scale, y_scale = single(x_scale, "a scale"), _output_scale(y_scale)
    # Whole weights have an exact sum, so the result does not depend on the order of adding.
    ranks = x.astype(np.int16) * np.int16(-1 if x_scale < 0 else 1)
    weights = softmax_weights(x_scale)[ranks.max(axes, keepdims=True, initial=-256) - ranks]
    totals = weights.sum(axes, np.int64, keepdims=True).astype(FLOAT32)
    return _encode(weights.astype(FLOAT32) * (1 / (totals * y_scale)), y_zero, x.dtype)


def _averaged(average: Callable[[Array], Array], x: Array, parameters: _Parameters) -> Array:
    """The codes are averaged before they are scaled, so that their sums are exact."""
    x_scale, x_zero, y_scale, y_zero = parameters
    ratio = single(x_scale, "a scale") / _output_scale(y_scale)
    means = average(centered(x, None if x_zero is None else single(x_zero, "a zero point")))
    return _encode(means * ratio, y_zero, x.dtype)


def _mean(whole: Array, axes: Ints, keepdims: bool = True) -> Array:
    """The mean of no codes is zero, as ReduceMean's is."""
    sums = np.asarray(whole.sum(axes, np.float64, keepdims=keepdims), FLOAT32)
    return np.asarray(sums / np.float32(math.prod(whole.shape[axis] for axis in axes) or 1))


def _infer_mean(call: Call) -> Spec:
    return infer_as("ReduceMean", [call[0]], **call.attributes)


def _mean_rows(call: Call) -> Iterable[BatchAxis]:
    rule = require_operator("ReduceMean", opset=13).rows
    return rule(Call([call[0]], call.attributes, 1)) if callable(rule) else []


@microsoft_op("QLinearReduceMean", infer=_infer_mean, rows=_mean_rows)
def qlinear_reduce_mean(
    x: Array,
    x_scale: Array,
    x_zero: Array | None = None,
    y_scale: Array | None = None,
    y_zero: Array | None = None,
    /,
    *,
    axes: Ints,
    keepdims: int = 1,
) -> Array:
    chosen = tuple({normalize_axis(axis, x.ndim) for axis in axes or range(x.ndim)})
    mean = partial(_mean, axes=chosen, keepdims=bool(keepdims))
    return _averaged(mean, x, (x_scale, x_zero, y_scale, y_zero))


def infer_in_layout(standard: str, call: Call) -> Spec:
    """The shape rule of a standard operator on images, which may have their channels last."""
    x, channels_last = call[0], call.attributes["channels_last"]
    if channels_last and x.shape:
        x = Spec(x.dtype, (x.shape[0], x.shape[-1], *x.shape[1:-1]))
    y = infer_as(standard, [x, *call.inputs[1:]], **call.attributes)
    if channels_last and y.shape:
        return Spec(y.dtype, (y.shape[0], *y.shape[2:], y.shape[1]))
    return y


def _in_layout(pool: Callable[[Array], Array], channels_last: int) -> Callable[[Array], Array]:
    return (lambda x: np.moveaxis(pool(np.moveaxis(x, -1, 1)), 1, -1)) if channels_last else pool


@microsoft_op(
    "QLinearGlobalAveragePool", infer=partial(infer_in_layout, "GlobalAveragePool"), rows=leading(0)
)
def qlinear_global_average_pool(
    x: Array,
    x_scale: Array,
    x_zero: Array,
    y_scale: Array,
    y_zero: Array,
    /,
    *,
    channels_last: int = 0,
) -> Array:
    pool = _in_layout(partial(_mean, axes=tuple(range(2, x.ndim))), channels_last)
    return _averaged(pool, x, (x_scale, x_zero, y_scale, y_zero))


@microsoft_op("QLinearAveragePool", infer=partial(infer_in_layout, "AveragePool"), rows=leading(0))
def qlinear_average_pool(
    x: Array,
    x_scale: Array,
    x_zero: Array | None = None,
    y_scale: Array | None = None,
    y_zero: Array | None = None,
    /,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    window = Window.of(kernel_shape, strides, None, pads, auto_pad, ceil_mode)

    def pool(whole: Array) -> Array:
        sums = window_sums(whole.astype(np.float64), window).astype(FLOAT32)
        cells = (
            cells_per_window(window, whole.shape[2:], bool(count_include_pad)) if sums.size else 1
        )
        return np.asarray(sums / np.asarray(cells, FLOAT32))

    return _averaged(_in_layout(pool, channels_last), x, (x_scale, x_zero, y_scale, y_zero))


def _infer_concat(call: Call) -> Spec:
    # Only the shape carries over: the codes change.
    joined = infer_as("Concat", call.inputs[2::3], **call.attributes)
    return Spec(call[1].dtype, joined.shape)


@microsoft_op("QLinearConcat", infer=_infer_concat)
def qlinear_concat(y_scale: Array, y_zero: Array, /, *triples: Array, axis: int) -> Array:
    if not triples or len(triples) % 3:
        raise ValueError("each input must come with its scale and its zero point")
    parts = [
        _by_table(np.asarray, x, (scale, zero, y_scale, y_zero))
        for x, scale, zero in zip(triples[::3], triples[1::3], triples[2::3], strict=True)
    ]
    return concat(*parts, axis=axis)


def _infer_where(call: Call) -> Spec:
    return Spec(call[1].dtype, broadcast_shapes(call[0].shape, call[1].shape, call[4].shape))


@microsoft_op("QLinearWhere", infer=_infer_where, rows=aligned(0, 1, 4))
def qlinear_where(
    condition: Array,
    x: Array,
    x_scale: Array,
    x_zero: Array,
    y: Array,
    y_scale: Array,
    y_zero: Array,
    z_scale: Array,
    z_zero: Array,
    /,
) -> Array:
    chosen = where(condition, real_values(x, x_scale, x_zero), real_values(y, y_scale, y_zero))
    return _codes(chosen, z_scale, z_zero, x.dtype)

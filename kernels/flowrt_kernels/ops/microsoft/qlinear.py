"""The QLinear operators: each dequantizes, applies a standard operator and quantizes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from flowrt_kernels.dtypes import Array, DType
from flowrt_kernels.ops.common.row_rules import aligned, first_input, leading
from flowrt_kernels.ops.common.shape_rules import broadcast_shapes, like_input
from flowrt_kernels.ops.microsoft.domain import infer_as, microsoft_op
from flowrt_kernels.ops.pointwise import activations
from flowrt_kernels.ops.pointwise.logic import where
from flowrt_kernels.ops.quantization import quantize
from flowrt_kernels.ops.quantization.quantize import encode, single
from flowrt_kernels.ops.spatial.pooling import average_pool, global_average_pool
from flowrt_kernels.ops.spatial.windows import Ints
from flowrt_kernels.ops.tensor.slicing import concat
from flowrt_kernels.registry import Call, require_operator
from flowrt_kernels.specs import Spec


@microsoft_op(
    "QuantizeLinear",
    infer=quantize.infer_quantize,
    rows=quantize.quantization_rows,
    kind="elementwise",
)
def quantize_linear(
    x: Array, scale: Array, zero: Array | None = None, /, *, axis: int = 1
) -> Array:
    return quantize.quantize_in_float32(x, scale, zero, axis=axis)


@microsoft_op(
    "DequantizeLinear",
    infer=quantize.infer_dequantize,
    rows=quantize.quantization_rows,
    kind="elementwise",
)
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
    if scale is None:
        raise ValueError("the output's scale is required")
    zero = None if zero is None else single(zero, "the output's zero point")
    return encode(values / single(scale, "the output's scale"), zero, dtype)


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


@microsoft_op("QLinearSoftmax", infer=like_input)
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
    function = partial(require_operator("Softmax", opset=opset).kernel, axis=axis)
    return _through(function, x, (x_scale, x_zero, y_scale, y_zero))


def _pooling_rule(standard: str) -> Callable[[Call], Spec]:
    def infer(call: Call) -> Spec:
        x, channels_last = call[0], call.attributes["channels_last"]
        if channels_last and x.shape:
            x = Spec(x.dtype, (x.shape[0], x.shape[-1], *x.shape[1:-1]))
        y = infer_as(standard, [x], **call.attributes)
        if channels_last and y.shape:
            return Spec(y.dtype, (y.shape[0], *y.shape[2:], y.shape[1]))
        return y

    return infer


def _in_layout(pool: Callable[[Array], Array], channels_last: int) -> Callable[[Array], Array]:
    return (lambda x: np.moveaxis(pool(np.moveaxis(x, -1, 1)), 1, -1)) if channels_last else pool


@microsoft_op("QLinearGlobalAveragePool", infer=_pooling_rule("GlobalAveragePool"), rows=leading(0))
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
    pool = _in_layout(global_average_pool, channels_last)
    return _through(pool, x, (x_scale, x_zero, y_scale, y_zero))


@microsoft_op("QLinearAveragePool", infer=_pooling_rule("AveragePool"), rows=leading(0))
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
    pool = partial(
        average_pool,
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        pads=pads,
        strides=strides,
    )
    return _through(_in_layout(pool, channels_last), x, (x_scale, x_zero, y_scale, y_zero))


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

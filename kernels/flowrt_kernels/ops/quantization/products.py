"""Exact 8-bit matrix products and convolutions, computed in floats so that BLAS does them.

NumPy's integer product is a plain loop. A float sum of whole numbers is exact, in any order, as
long as every partial sum fits in the significand, and the weights bound those sums.
"""

from __future__ import annotations

import numpy as np

from flowrt_kernels.dtypes import FLOAT32, Array, DType
from flowrt_kernels.ops.common import flop_rules
from flowrt_kernels.ops.common.elementwise import check_broadcast
from flowrt_kernels.ops.common.precision import is_float, widen
from flowrt_kernels.ops.common.row_rules import leading, matrix_product
from flowrt_kernels.ops.linalg.matrices import matmul, matmul_shape
from flowrt_kernels.ops.quantization.quantize import centered, encode, single, spread
from flowrt_kernels.ops.quantization.weight_cache import Once, weights_at
from flowrt_kernels.ops.spatial.convolution import add_bias, conv, conv_shape
from flowrt_kernels.ops.spatial.windows import Ints
from flowrt_kernels.registry import Call, op
from flowrt_kernels.specs import Spec

INT32: DType = np.dtype(np.int32)
_FLOAT32_WHOLE_NUMBERS = 2**24
_LARGEST_CENTERED_CODE = 255


def _centered_bytes(codes: Array, zero: Array | None, dtype: DType = FLOAT32) -> Array:
    if codes.dtype.itemsize != 1:
        raise ValueError(f"quantized operands must have 8 bits, got {codes.dtype}")
    if zero is not None and zero.dtype != codes.dtype:
        raise ValueError(f"the zero point of {codes.dtype} codes must not be {zero.dtype}")
    return centered(codes, zero, dtype)


def _exact_weights(codes: Array, zero: Array | None, summed: Ints) -> Array:
    """Centered weights, in the narrowest float in which any sum over these axes is exact."""
    weights = _centered_bytes(codes, zero)
    largest = np.abs(weights).sum(summed, np.float64).max(initial=0) * _LARGEST_CENTERED_CODE
    return weights if largest <= _FLOAT32_WHOLE_NUMBERS else weights.astype(np.float64)


def _as_int32(sums: Array) -> Array:
    """Sums wrap at 32 bits, which only those in float64 can reach."""
    return (sums if sums.dtype == FLOAT32 else sums.astype(np.int64)).astype(INT32)


def per_row(parameter: Array, a: Array) -> Array:
    if parameter.size == 1:
        return parameter.reshape(())
    parameter = parameter[:, None] if parameter.ndim == 1 else parameter
    check_broadcast("a scale or zero point for each row", parameter.shape, (*a.shape[:-1], 1))
    return parameter


def per_column(parameter: Array, b: Array) -> Array:
    if parameter.size == 1:
        return parameter.reshape(())
    columns = (*b.shape[:-2], 1, b.shape[-1]) if b.ndim > 1 else ()
    check_broadcast("a scale or zero point for each column", parameter.shape, columns)
    return parameter


def matrix_weights(b: Array, zero: Array | None) -> Array:
    """The right operand, as `exact_product` takes it."""
    zero = None if zero is None else per_column(zero, b)
    return _exact_weights(b, zero, (max(b.ndim - 2, 0),))


def exact_product(a: Array, zero: Array | None, weights: Array) -> Array:
    """A new array of the sums, as floats."""
    zero = None if zero is None else per_row(zero, a)
    return matmul(_centered_bytes(a, zero, weights.dtype), weights)


def rescaled(sums: Array, factor: Array, bias: Array | None = None) -> Array:
    """`(sums + bias) * factor` in float32. It may overwrite `sums`."""
    if bias is not None:
        sums = _as_int32(sums) + bias
    values = sums.astype(FLOAT32, copy=False)
    values *= factor
    return values


def _infer_matmul_integer(call: Call) -> Spec:
    return Spec(INT32, matmul_shape(call[0].shape, call[1].shape))


@op(
    "MatMulInteger",
    since=10,
    infer=_infer_matmul_integer,
    prepared=True,
    rows=matrix_product(scalars=[2], columns=[3]),
    flops=flop_rules.matmul,
)
@weights_at(1, 3)
def matmul_integer(
    once: Once, a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None, /
) -> Array:
    return _as_int32(exact_product(a, a_zero, once(lambda: matrix_weights(b, b_zero))))


def _infer_qlinear_matmul(call: Call) -> Spec:
    return Spec(call[7].dtype, matmul_shape(call[0].shape, call[3].shape))


@op(
    "QLinearMatMul",
    since=10,
    infer=_infer_qlinear_matmul,
    prepared=True,
    rows=matrix_product(3, scalars=[1, 2, 6, 7], columns=[4, 5]),
    flops=flop_rules.matmul,
)
@weights_at(3, 5)
def qlinear_matmul(
    once: Once,
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    y_scale: Array,
    y_zero: Array,
    /,
) -> Array:
    weights = once(lambda: matrix_weights(b, b_zero))
    if is_float(a.dtype) or is_float(b.dtype):  # float8 codes are not whole numbers
        weights = weights.astype(np.float64, copy=False)
    sums = exact_product(a, a_zero, weights)
    factor = per_row(widen(a_scale), a) * per_column(widen(b_scale), b)
    factor = factor / single(widen(y_scale), "y_scale")
    # The product has no axis for an operand that is a vector.
    if b.ndim == 1 and factor.ndim:
        factor = factor[..., 0]
    elif a.ndim == 1 and factor.ndim > 1:
        factor = factor[..., 0, :]
    return encode(rescaled(sums, factor), single(y_zero, "y_zero_point"), y_zero.dtype)


def _filters(w: Array, zero: Array | None) -> Array:
    zero = None if zero is None else spread(zero, w.shape, 0)
    return _exact_weights(w, zero, tuple(range(1, w.ndim)))


def conv_integer(
    once: Once,
    x: Array,
    w: Array,
    x_zero: Array | None = None,
    w_zero: Array | None = None,
    /,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    filters = once(lambda: _filters(w, w_zero))
    zero = None if x_zero is None else single(x_zero, "x_zero_point")
    # Centering comes first, so that padding stands for the real number zero.
    sums = conv(
        _centered_bytes(x, zero, filters.dtype),
        filters,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return _as_int32(sums)


op(
    "ConvInteger",
    since=10,
    infer=lambda call: Spec(INT32, conv_shape(call)),
    prepared=True,
    rows=leading(0),
    flops=flop_rules.conv,
)(weights_at(1, 3)(conv_integer))


def infer_qlinear_conv(call: Call) -> Spec:
    return Spec(call[7].dtype, conv_shape(call, weights=3))


@op(
    "QLinearConv",
    since=10,
    infer=infer_qlinear_conv,
    prepared=True,
    rows=leading(0),
    flops=lambda node: flop_rules.conv(node, weights=3),
)
@weights_at(3, 5)
def qlinear_conv(
    once: Once,
    x: Array,
    x_scale: Array,
    x_zero: Array,
    w: Array,
    w_scale: Array,
    w_zero: Array,
    y_scale: Array,
    y_zero: Array,
    bias: Array | None = None,
    /,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    sums = conv_integer(
        once,
        x,
        w,
        x_zero,
        w_zero,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    factor = single(x_scale, "x_scale") * spread(w_scale, sums.shape, 1)
    steps = rescaled(add_bias(sums, bias), factor / single(y_scale, "y_scale"))
    return encode(steps, single(y_zero, "y_zero_point"), y_zero.dtype)

"""Exact 8-bit matrix products, fused with the quantizing and scaling around them."""

from __future__ import annotations

import numpy as np

from flowrt_kernels.dtypes import FLOAT32, Array
from flowrt_kernels.ops.attention.core import dims_of
from flowrt_kernels.ops.common import flop_rules
from flowrt_kernels.ops.common.elementwise import check_broadcast
from flowrt_kernels.ops.common.precision import narrow, widen
from flowrt_kernels.ops.common.row_rules import general_product, matrix_product
from flowrt_kernels.ops.linalg.matrices import matmul_shape
from flowrt_kernels.ops.microsoft.domain import microsoft_op
from flowrt_kernels.ops.quantization.products import (
    exact_product,
    matrix_weights,
    per_column,
    rescaled,
)
from flowrt_kernels.ops.quantization.quantize import dynamic_quantize_linear, encode, single
from flowrt_kernels.ops.quantization.weight_cache import Once, weights_at
from flowrt_kernels.registry import Call
from flowrt_kernels.specs import Spec


def real_product(
    a: Array, a_zero: Array | None, weights: Array, scales: Array, bias: Array | None
) -> Array:
    """The product in float32. `scales` is the product of the two operands' scales."""
    sums = exact_product(a, a_zero, weights)
    scales = scales.reshape(()) if scales.size == 1 else scales
    check_broadcast("the scales", scales.shape, sums.shape)
    y = rescaled(sums, scales)
    if bias is not None:
        check_broadcast("the bias", bias.shape, y.shape)
        y += widen(bias)
    return y


def dynamic_product(a: Array, weights: Array, scale: Array, bias: Array | None = None) -> Array:
    codes, a_scale, a_zero = dynamic_quantize_linear(a)
    return real_product(codes, a_zero, weights, a_scale * scale, bias)


def _infer_real_product(call: Call) -> Spec:
    return Spec(call[2].dtype, matmul_shape(call[0].shape, call[1].shape))


@microsoft_op(
    "MatMulIntegerToFloat",
    infer=_infer_real_product,
    prepared=True,
    rows=matrix_product(scalars=[2, 4], columns=[3, 5, 6]),
    flops=flop_rules.matmul,
)
@weights_at(1, 5)
def matmul_integer_to_float(
    once: Once,
    a: Array,
    b: Array,
    a_scale: Array,
    b_scale: Array,
    a_zero: Array | None = None,
    b_zero: Array | None = None,
    bias: Array | None = None,
    /,
) -> Array:
    weights = once(lambda: matrix_weights(b, b_zero))
    y = real_product(a, a_zero, weights, widen(a_scale) * widen(b_scale), bias)
    return narrow(y, a_scale.dtype)


@microsoft_op(
    "DynamicQuantizeMatMul", infer=_infer_real_product, prepared=True, flops=flop_rules.matmul
)
@weights_at(1, 3)
def dynamic_quantize_matmul(
    once: Once,
    a: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array | None = None,
    bias: Array | None = None,
    /,
) -> Array:
    return dynamic_product(a, once(lambda: matrix_weights(b, b_zero)), b_scale, bias)


def _infer_qgemm(call: Call) -> Spec:
    a, b, y_zero = dims_of(call[0], 2), dims_of(call[3], 2), call.optional(8)
    shape = matmul_shape(
        a[::-1] if call.attributes["transA"] else a, b[::-1] if call.attributes["transB"] else b
    )
    return Spec(FLOAT32 if y_zero is None else y_zero.dtype, shape)


@microsoft_op(
    "QGemm", infer=_infer_qgemm, prepared=True, rows=general_product(6), flops=flop_rules.matmul
)
@weights_at(3, 5)
def qgemm(
    once: Once,
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    c: Array | None = None,
    y_scale: Array | None = None,
    y_zero: Array | None = None,
    /,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    if a.ndim != 2 or b.ndim != 2:
        raise ValueError(f"A and B must be matrices, got ranks {a.ndim} and {b.ndim}")
    weights = once(lambda: matrix_weights(b.T if transB else b, b_zero))
    sums = exact_product(a.T if transA else a, single(a_zero, "a_zero_point"), weights)
    if c is not None:
        check_broadcast("C", c.shape, sums.shape)
    factor = np.float32(alpha) * single(a_scale, "a_scale") * per_column(b_scale, weights)
    if y_scale is None and y_zero is None:
        return rescaled(sums, factor, c)
    if y_scale is None or y_zero is None:
        raise ValueError("y_scale and y_zero_point must be given together")
    steps = rescaled(sums, factor / single(y_scale, "y_scale"), c)
    return encode(steps, single(y_zero, "y_zero_point"), y_zero.dtype)

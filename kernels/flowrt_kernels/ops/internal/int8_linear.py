"""The product of `precision="int8"`, which quantizes float32 operands by itself."""

import numpy as np

from flowrt_kernels.dtypes import FLOAT32, Array
from flowrt_kernels.ops.common import flop_rules
from flowrt_kernels.ops.common.row_rules import aligned
from flowrt_kernels.ops.internal.fused import Params, finish, infer_linear
from flowrt_kernels.ops.internal.portable import internal_op
from flowrt_kernels.ops.quantization.products import exact_product, matrix_weights
from flowrt_kernels.ops.quantization.quantize import UINT8, encode

LEAST_SCALE = float(np.finfo(FLOAT32).tiny)
"""The inverse of a smaller scale could overflow, so values that close to zero count as zero."""

MOST_DEPTH = 2**31 // (255 * 127)
"""A longer sum of products could overflow."""


def _usable(scales: Array) -> Array:
    """NaN for values that are not all finite, so that none of their results looks plausible."""
    return np.where(scales < LEAST_SCALE, 1, np.where(np.isfinite(scales), scales, np.nan))


def quantize_columns(w: Array) -> tuple[Array, Array]:
    """Signed codes with no zero point, and a scale for each column."""
    scales = _usable(np.maximum(w.max(0, initial=0), -w.min(0, initial=0)) / np.float32(127))
    steps = w / scales
    steps[:, np.isnan(scales)] = 0
    return np.rint(steps, out=steps).astype(np.int8), scales


def quantize_rows(x: Array) -> tuple[Array, Array, Array]:
    """Unsigned codes, with a scale and a zero point for each row."""
    low, high = x.min(-1, keepdims=True, initial=0), x.max(-1, keepdims=True, initial=0)
    scales = _usable(high / np.float32(255) - low / np.float32(255))
    inverse = 1 / scales
    zeros = encode(-low * inverse, None, UINT8)
    return encode(x * inverse, zeros, UINT8), scales, zeros


@internal_op("Int8Linear", infer=infer_linear, rows=aligned(0, 3, core=1), flops=flop_rules.matmul)
def int8_linear(
    x: Array,
    w: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    /,
    *,
    transposed: int = 0,
    activation: str = "",
    activation_params: Params = (),
) -> Array:
    """As Linear, on the codes of each row of `x` and each column of `w`."""
    codes, row_scales, zeros = quantize_rows(x)
    weights, column_scales = quantize_columns(w.T if transposed else w)
    y = exact_product(codes, zeros, matrix_weights(weights, None)).astype(FLOAT32)
    y = y * column_scales * row_scales
    return finish(y if bias is None else y + bias, residual, activation, activation_params)

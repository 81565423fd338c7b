"""The product of `precision="int8"`, which quantizes float32 operands by itself."""

import numpy as np

from flowrt_kernels.dtypes import FLOAT32, Array
from flowrt_kernels.ops.common import flop_rules
from flowrt_kernels.ops.common.row_rules import aligned
from flowrt_kernels.ops.internal.fused import Params, finish, infer_linear
from flowrt_kernels.ops.internal.portable import internal_op
from flowrt_kernels.ops.quantization.quantize import UINT8, centered, encode

LEAST_SCALE = float(np.finfo(FLOAT32).tiny)
"""The inverse of a smaller scale could overflow, so values that close to zero count as zero."""

MOST_OUTLIER = 2**15
"""The largest code of a row's outlier."""

MOST_DEPTH = (2**31 // 127 - MOST_OUTLIER) // 255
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


def quantize_rows(x: Array) -> tuple[Array, Array]:
    """Codes less their row's zero point, as floats, and a scale for each row.

    In a transformer, one value of a row often dwarfs the others. So each row's largest value, its
    outlier, has a wider code, and the 8 bits span only the rest.
    """
    place, rest = np.abs(x).argmax(-1, keepdims=True), x.copy()
    outliers = np.take_along_axis(x, place, -1)
    np.put_along_axis(rest, place, 0, -1)
    low, high = rest.min(-1, keepdims=True), rest.max(-1, keepdims=True)
    spans = high / np.float32(255) - low / np.float32(255)
    scales = _usable(np.maximum(spans, np.abs(outliers) / np.float32(MOST_OUTLIER)))
    inverse = 1 / scales
    zeros = encode(-low * inverse, None, UINT8)
    codes = centered(encode(rest * inverse, zeros, UINT8), zeros)
    np.put_along_axis(codes, place, np.rint(outliers * inverse), -1)
    return codes, scales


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
    codes, row_scales = quantize_rows(x)
    weights, column_scales = quantize_columns(w.T if transposed else w)
    sums = codes.astype(np.float64) @ weights.astype(np.float64)
    y = sums.astype(FLOAT32) * column_scales * row_scales
    return finish(y if bias is None else y + bias, residual, activation, activation_params)

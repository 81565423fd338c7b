"""Linear quantization, with a scale for the whole tensor or for each block along any axes."""

from collections.abc import Callable

import ml_dtypes
import numpy as np

from flowrt.formats.assembly import Term
from flowrt.formats.webnn.datatypes import BYTES, FLOATS, NIBBLES, QUANTIZED
from flowrt.formats.webnn.operation import operation
from flowrt.formats.webnn.ops.checks import require_shape
from flowrt_kernels.dtypes import FLOAT32, DType
from flowrt_kernels.ops.common.elementwise import differ


@operation(FLOATS, zero_point=QUANTIZED)
def quantize_linear(input: Term, scale: Term, zero_point: Term) -> Term:
    if _suits_onnx(input, scale, zero_point):
        return input.apply("QuantizeLinear", scale.reshaped([]), zero_point.reshaped([]))
    limits, exact = ml_dtypes.iinfo(zero_point.dtype), _exact_float(zero_point.dtype)

    def quantized(x: Term, step: Term, zero: Term) -> Term:
        steps = (x / step).apply("Round").cast(exact)
        return (steps + zero).apply("Clip", limits.min, limits.max)

    y = _by_blocks(quantized, input.cast(FLOAT32), scale.cast(FLOAT32), zero_point.cast(exact))
    return y.cast(zero_point.dtype)


@operation(QUANTIZED, scale=FLOATS)
def dequantize_linear(input: Term, scale: Term, zero_point: Term) -> Term:
    if _suits_onnx(input, scale, zero_point):
        return input.apply("DequantizeLinear", scale.reshaped([]), zero_point.reshaped([]))
    exact = _exact_float(input.dtype)
    operands = (term.cast(exact) for term in (input, scale, zero_point))
    return _by_blocks(lambda x, step, zero: (x - zero) * step, *operands).cast(scale.dtype)


def _suits_onnx(x: Term, scale: Term, zero_point: Term) -> bool:
    """Check the shapes, and say whether ONNX's own operator does the job in every runtime."""
    require_shape(scale.shape, zero_point=zero_point)
    pairs = zip(reversed(x.shape), reversed(scale.shape), strict=False)
    if scale.rank > x.rank or any(n == 0 or differ(size % n, 0) for size, n in pairs):
        raise ValueError(f"each size of scale must divide the input's, got {scale} for {x}")
    return scale.spec.size == 1 and scale.dtype == FLOAT32 and zero_point.dtype in BYTES


def _exact_float(integers: DType) -> DType:
    return FLOAT32 if integers in BYTES + NIBBLES else np.dtype(np.float64)


def _by_blocks(
    compute: Callable[[Term, Term, Term], Term], x: Term, scale: Term, zero: Term
) -> Term:
    """Split each blocked axis in two, so that a block's scale broadcasts over it."""
    counts = (1,) * (x.rank - scale.rank) + scale.shape
    blocked, per_block = [], []
    for size, count in zip(x.shape, counts, strict=True):
        whole = count in (1, size)
        blocked += [size] if whole else [count, size // count]
        per_block += [count] if whole else [count, 1]
    y = compute(x.reshaped(blocked), scale.reshaped(per_block), zero.reshaped(per_block))
    return y.reshaped(x.shape)

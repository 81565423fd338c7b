"""A float32 product that is worked out in 8 bits, with a scale for each row and each column."""

import math
from dataclasses import dataclass

import numpy as np

from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.internal.int8_linear import LEAST_SCALE, quantize_columns
from flowrt_kernels.simd.compiler.integers import store_integers
from flowrt_kernels.simd.compiler.kernel import kernel
from flowrt_kernels.simd.compiler.language import (
    LANES,
    Bytes,
    Floats,
    Int32s,
    lane,
    load,
    rint,
    single,
    splat,
)
from flowrt_kernels.simd.kernels.movement.copy import as_rows
from flowrt_kernels.simd.kernels.pointwise.activation import NONE, Activation
from flowrt_kernels.simd.kernels.pointwise.quantize import range_of, unsigned_encoding
from flowrt_kernels.simd.kernels.products.integer_gemm import LeftSide, multiply, prepared_matrix
from flowrt_kernels.simd.kernels.quantized.packing import PackedCodes, pack_matrix
from flowrt_kernels.simd.kernels.quantized.requantize import encode, floats_output
from flowrt_kernels.simd.kernels.quantized.tile import ROW_SCALE, ROW_ZERO, CodeRows, prepare_rows
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import View


@dataclass(frozen=True, slots=True)
class Int8Weights:
    codes: PackedCodes
    scales: Array


def pack_int8(w: Array) -> Int8Weights:
    """Quantize and pack a [depth, columns] matrix."""
    codes, scales = quantize_columns(w)
    return Int8Weights(pack_matrix(codes, np.zeros((), np.int8)), scales)


def int8_matmul(
    tape: Tape,
    x: View,
    weights: Int8Weights,
    bias: View | None = None,
    residual: View | None = None,
    activation: Activation = NONE,
) -> View:
    depth, columns = weights.codes.depth, weights.codes.columns
    if x.shape[-1:] != (depth,):
        raise ValueError(f"inner dimensions must match, got {x} and float32[{depth},{columns}]")
    rows = as_rows(tape, x)
    codes = prepared_matrix(tape, rows.shape[0], depth)
    target = codes, codes.strides[0]
    tape.call(_quantize_rows, rows.shape[0], rows, rows.strides[0], depth, target, work=x.size)
    shape, scales = (*x.shape[:-1], columns), tape.constant(weights.scales)
    output = floats_output(tape, shape, scales, bias, residual, activation)
    panels = tape.constant(weights.codes.panels)
    return multiply(tape, LeftSide(codes, has_scales=True), panels, depth, output)


@kernel
def _quantize_rows(
    lo: int, hi: int, thread: int, x: Floats, stride: int, depth: int, codes: Bytes, pitch: int
) -> None:
    words, whole = -(-depth // 4), depth - depth % LANES
    for row in range(lo, hi):
        source, target = x + row * stride, codes + row * pitch
        low, high = range_of(source, depth)
        scale = high / single(255) - low / single(255)
        scale = single(1) if scale < LEAST_SCALE else scale
        is_finite = scale < math.inf
        inverse = single(1) / scale
        zero = int(lane(rint(splat(-low * inverse)), 0)) if is_finite else 0
        encoding = unsigned_encoding(zero)
        for at in range(0, whole, LANES):
            store_integers(target + at, encode(load(source + at) * inverse, encoding))
        last = encode(load(source + whole, depth - whole) * inverse, encoding)
        store_integers(target + whole, last, depth - whole)
        prepare_rows(CodeRows(target, pitch, words, 0, False), 1, depth)
        Int32s(target)[words + ROW_ZERO] = zero
        Floats(target)[words + ROW_SCALE] = scale if is_finite else single(math.nan)

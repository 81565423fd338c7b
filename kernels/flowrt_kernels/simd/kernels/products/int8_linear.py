"""A float32 product that is worked out in 8 bits, with a scale for each row and each column."""

import math
from dataclasses import dataclass

import numpy as np

from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.internal.int8_linear import LEAST_SCALE, MOST_OUTLIER, quantize_columns
from flowrt_kernels.simd.compiler.integers import store_integers
from flowrt_kernels.simd.compiler.kernel import inline, kernel
from flowrt_kernels.simd.compiler.language import (
    LANES,
    Bytes,
    Floats,
    Int32s,
    at_least,
    lane,
    largest,
    load,
    rint,
    select,
    single,
    splat,
    stack,
    store,
)
from flowrt_kernels.simd.kernels.movement.copy import as_rows
from flowrt_kernels.simd.kernels.pointwise.activation import NONE, Activation
from flowrt_kernels.simd.kernels.pointwise.quantize import range_of, unsigned_encoding
from flowrt_kernels.simd.kernels.products.integer_gemm import LeftSide, multiply, prepared_matrix
from flowrt_kernels.simd.kernels.quantized.packing import PackedCodes, pack_matrix
from flowrt_kernels.simd.kernels.quantized.requantize import encode, floats_output
from flowrt_kernels.simd.kernels.quantized.tile import (
    ROW_OUTLIER,
    ROW_OUTLIER_AT,
    ROW_SCALE,
    ROW_ZERO,
    CodeRows,
    prepare_rows,
)
from flowrt_kernels.simd.runtime import memory
from flowrt_kernels.simd.runtime.tape import Scratch, Tape, thread_scratch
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
    target = codes, codes.strides[0], tape.scratch(memory.round_up(depth, LANES))
    tape.call(_quantize_rows, rows.shape[0], rows, rows.strides[0], depth, target, work=2 * x.size)
    shape, scales = (*x.shape[:-1], columns), tape.constant(weights.scales)
    output = floats_output(tape, shape, scales, bias, residual, activation)
    panels = tape.constant(weights.codes.panels)
    return multiply(tape, LeftSide(codes, has_scales=True), panels, depth, output)


@kernel
def _quantize_rows(
    lo: int,
    hi: int,
    thread: int,
    x: Floats,
    stride: int,
    depth: int,
    codes: Bytes,
    pitch: int,
    scratch: Scratch,
) -> None:
    words, rest = -(-depth // 4), thread_scratch(scratch, thread)
    for row in range(lo, hi):
        target, place = codes + row * pitch, _copy_and_find_largest(x + row * stride, depth, rest)
        outlier, rest[place] = rest[place], 0
        low, high = range_of(rest, depth)
        scale, least = high / single(255) - low / single(255), abs(outlier) / single(MOST_OUTLIER)
        is_finite = scale + least < math.inf
        scale = max(scale, least) if is_finite and max(scale, least) >= LEAST_SCALE else single(1)
        inverse = single(1) / scale
        zero = _nearest(-low * inverse) if is_finite else 0
        encoding = unsigned_encoding(zero)
        for at in range(0, depth, LANES):
            store_integers(target + at, encode(load(rest + at) * inverse, encoding))
        prepare_rows(CodeRows(target, pitch, words, 0, False), 1, depth)
        own = Int32s(target) + words
        own[ROW_ZERO], own[ROW_OUTLIER_AT] = zero, place
        own[ROW_OUTLIER] = _nearest(outlier * inverse) if is_finite else 0
        Floats(own)[ROW_SCALE] = scale if is_finite else single(math.nan)


@inline
def _nearest(x: float) -> int:
    return int(lane(rint(splat(x)), 0))


@inline
def _copy_and_find_largest(x: Floats, count: int, copy: Floats) -> int:
    """The place of the first of the largest magnitudes. The copy is padded to whole vectors."""
    numbers = Floats(stack(1))
    for index in range(LANES):
        numbers[index] = index
    current = places = load(numbers)
    best = splat(0.0)
    for at in range(0, count, LANES):
        value = load(x + at) if at + LANES <= count else load(x + at, count - at)
        store(copy + at, value)
        places = select(abs(value) > best, current, places)
        best, current = at_least(best, abs(value)), current + LANES
    return -int(largest(select(best < largest(best), -math.inf, -places)))

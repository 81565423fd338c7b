"""Matrix products of operands that are rounded to bfloat16, with sums in float32.

The processor multiplies pairs: two neighbours along the depth, which fill 32 bits. So a matrix of
pairs is packed, tiled and addressed as a float32 matrix half as deep, and only the instruction that
multiplies differs. Such matrices have float32 as their type here, but hold no float32 numbers.
"""

from typing import Any

import numpy as np

from flowrt_kernels.dtypes import BFLOAT16, FLOAT32, Array
from flowrt_kernels.simd.compiler.kernel import kernel
from flowrt_kernels.simd.compiler.language import LANES, BFloat16s, Floats, load, store
from flowrt_kernels.simd.kernels.movement.copy import as_rows, reshape
from flowrt_kernels.simd.kernels.products import gemm
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import View

# With fewer columns or less depth, rounding the left side costs what the products save.
_LEAST_COLUMNS, _LEAST_DEPTH, _LEAST_WEIGHTS = 32, 32, 64 * 64


def pays(depth: int, columns: int) -> bool:
    return depth >= _LEAST_DEPTH and columns >= _LEAST_COLUMNS and depth * columns >= _LEAST_WEIGHTS


def pair_weights(w: Array, axis: int) -> Array:
    """Pairs along `axis`. If its size is odd, a zero completes the last."""
    rounded = np.moveaxis(w.astype(BFLOAT16).view(np.uint16), axis, 0)
    pairs = rounded[::2].astype(np.uint32)
    pairs[: len(rounded) // 2] |= rounded[1::2].astype(np.uint32) << 16
    return np.moveaxis(pairs.view(FLOAT32), 0, axis)


def pair_rows(tape: Tape, x: View) -> View:
    """As `pair_weights`, along the last axis. There may be gaps between the result's rows."""
    source = as_rows(tape, x)
    rows, depth = source.shape
    pairs = gemm.padded_rows(tape, (rows, -(-depth // 2)))
    ends = source, source.strides[0], pairs, pairs.strides[0]
    tape.call(_round_rows, rows, ends, depth, work=source.size // 2)
    return reshape(tape, pairs, (*x.shape[:-1], pairs.shape[1]))


def matmul(tape: Tape, x: View, weights: gemm.Packed, *, depth: int, **ending: Any) -> View:
    """As `gemm.matmul`, for packed `pair_weights` of a matrix with `depth` rows."""
    gemm.check_depth(x, depth, weights.columns)
    return gemm.matmul(tape, pair_rows(tape, x), weights, kernels=(_gemv, _gemm), **ending)


@kernel
def _round_rows(
    lo: int, hi: int, thread: int, x: Floats, x_stride: int, y: Floats, y_stride: int, depth: int
) -> None:
    for row in range(lo, hi):
        source, target = x + row * x_stride, BFloat16s(y + row * y_stride)
        for at in range(0, depth, LANES):
            store(target + at, load(source + at, depth - at), depth + depth % 2 - at)


@kernel
def _gemv(lo: int, hi: int, thread: int, pairs: Floats, product: gemm.Operands) -> None:
    gemm.multiply_rows(lo, hi, pairs, product, True)


@kernel
def _gemm(lo: int, hi: int, thread: int, pairs: Floats, product: gemm.Blocks) -> None:
    gemm.multiply_blocks(lo, hi, thread, pairs, product, True)

"""Float32 matrix products of weights that `storage` keeps in 16 bits, and widens in registers.

The kernels have a module of their own, so that only the models that need them compile them.
"""

import math
from dataclasses import replace
from typing import Any

from flowrt_kernels.dtypes import BFLOAT16, FLOAT16, Array
from flowrt_kernels.ops.internal.fused import Term
from flowrt_kernels.simd.compiler.kernel import kernel
from flowrt_kernels.simd.compiler.language import BFloat16s, Float16s
from flowrt_kernels.simd.kernels.pointwise.elementwise import evaluate
from flowrt_kernels.simd.kernels.pointwise.formula import assemble
from flowrt_kernels.simd.kernels.products import gemm, storage
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import View

MANY_ROWS = 512
"""Widening in registers slows a tile by a few percent. From here on, one pass before is cheaper."""

# That pass takes working memory, of up to 16 MiB.
_MOST_WIDENED = 2**22


def pack(weights: Array) -> gemm.Packed:
    """As `gemm.pack`, but in 16 bits if that loses nothing."""
    packed = gemm.pack(weights)
    return replace(packed, panels=storage.narrowest(packed.panels))


def matmul(tape: Tape, x: View, weights: gemm.Packed, **ending: Any) -> View:
    """As `gemm.matmul`, for panels of any type that `pack` gives."""
    panels, kernels = weights.panels, _KERNELS.get(weights.panels.dtype)
    if kernels and math.prod(x.shape[:-1]) >= MANY_ROWS and panels.size <= _MOST_WIDENED:
        widen = assemble([Term("ToFloat", (0,))], [panels.dtype])
        wide = evaluate(tape, widen, [tape.constant(panels)])
        return gemm.matmul(tape, x, weights, panels=wide, **ending)
    return gemm.matmul(tape, x, weights, kernels=kernels, **ending)


@kernel
def _gemv_float16(lo: int, hi: int, thread: int, b: Float16s, product: gemm.Operands) -> None:
    gemm.multiply_rows(lo, hi, b, product, False)


@kernel
def _gemv_bfloat16(lo: int, hi: int, thread: int, b: BFloat16s, product: gemm.Operands) -> None:
    gemm.multiply_rows(lo, hi, b, product, False)


@kernel
def _gemm_float16(lo: int, hi: int, thread: int, b: Float16s, product: gemm.Blocks) -> None:
    gemm.multiply_blocks(lo, hi, thread, b, product, False)


@kernel
def _gemm_bfloat16(lo: int, hi: int, thread: int, b: BFloat16s, product: gemm.Blocks) -> None:
    gemm.multiply_blocks(lo, hi, thread, b, product, False)


_KERNELS = {FLOAT16: (_gemv_float16, _gemm_float16), BFLOAT16: (_gemv_bfloat16, _gemm_bfloat16)}

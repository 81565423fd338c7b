"""Embeddings from packed block-quantized weights, which an output layer can then share."""

from flowrt_kernels.simd.compiler.kernel import kernel
from flowrt_kernels.simd.compiler.language import LANES, Floats, Ints, lane, single
from flowrt_kernels.simd.kernels.movement.copy import contiguous
from flowrt_kernels.simd.kernels.products.block_weights import (
    Blocks,
    PackedBlocks,
    code_shift,
    codes_at,
    scales_at,
    zeros_at,
)
from flowrt_kernels.simd.kernels.products.panel import PANEL
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import View


def block_gather(tape: Tape, weights: PackedBlocks, indices: View) -> View:
    """Decode a column for each index, which counts from the end if negative.

    An index out of range gives zeros.
    """
    result = tape.empty((*indices.shape, weights.depth))
    operands = weights.argument(tape), weights.columns, contiguous(tape, indices), result
    tape.call(_gather, indices.size, operands, work=8 * result.size)
    return result


@kernel
def _gather(
    lo: int, hi: int, thread: int, weights: Blocks, columns: int, indices: Ints, result: Floats
) -> None:
    depth, size, bits = weights.depth, weights.block_size, weights.bits
    for job in range(lo, hi):
        index, target = indices[job], result + job * depth
        if index < -columns or index >= columns:
            for k in range(depth):
                target[k] = 0.0
            continue
        place = index % columns % PANEL
        column = index % columns - place
        for block in range(weights.blocks):
            scales, zeros = scales_at(weights, column, block), zeros_at(weights, column, block)
            scale = lane(scales[0] if place < LANES else scales[1], place % LANES)
            zero = lane(zeros[0] if place < LANES else zeros[1], place % LANES)
            for k in range(block * size, min((block + 1) * size, depth), 32 // bits):
                word = codes_at(weights, column, k)[place]
                for field in range(min(32 // bits, depth - k)):
                    code = word >> code_shift(field, bits) & (1 << bits) - 1
                    target[k + field] = (single(code) - zero) * scale

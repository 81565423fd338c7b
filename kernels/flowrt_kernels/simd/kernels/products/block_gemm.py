"""Products with block-quantized weights, which become float32 only in registers or in cache."""

from flowrt_kernels.simd.compiler.integers import as_floats, load_integers
from flowrt_kernels.simd.compiler.kernel import inline, kernel
from flowrt_kernels.simd.compiler.language import (
    LANES,
    Floats,
    Int32s,
    Vector,
    Vectors,
    fma,
    splat,
    stack,
    store,
)
from flowrt_kernels.simd.kernels.movement.copy import as_rows, reshape
from flowrt_kernels.simd.kernels.pointwise.activation import NONE, Activation, activate_late
from flowrt_kernels.simd.kernels.products.block_integer_gemm import multiply_rounded
from flowrt_kernels.simd.kernels.products.block_weights import (
    Blocks,
    PackedBlocks,
    code_values,
    codes_at,
    level_values,
    prefetch_codes,
    scales_at,
    zeros_at,
)
from flowrt_kernels.simd.kernels.products.gemm import (
    FEW_ROWS,
    MOST_DEPTH,
    EpilogueViews,
    as_epilogue,
    padded_rows,
    partial_epilogue,
    product_work,
    row_blocks,
)
from flowrt_kernels.simd.kernels.products.panel import (
    PANEL,
    Epilogue,
    finish_tile,
    multiply_panel,
    shifted,
)
from flowrt_kernels.simd.runtime.tape import Scratch, Tape, thread_scratch
from flowrt_kernels.simd.runtime.view import View

# Independent sums for each half of a panel, which hide the latency of FMA.
_CHAINS = 2
_SUMS = 2 * _CHAINS


def block_matmul(
    tape: Tape,
    x: View,
    weights: PackedBlocks,
    *,
    int8_rows: bool = False,
    bias: View | None = None,
    residual: View | None = None,
    activation: Activation = NONE,
) -> View:
    """As `gemm.matmul`. With `int8_rows`, each block of each row of `x` is rounded to int8."""
    depth, columns = weights.depth, weights.columns
    if x.shape[-1:] != (depth,):
        raise ValueError(f"inner dimensions must match, got {x} and [{depth},{columns}]")
    if int8_rows and not weights.are_integers:
        raise ValueError("int8 rows need weights that are whole numbers times a scale")
    shape = (*x.shape[:-1], columns)
    a = as_rows(tape, x)
    result = padded_rows(tape, (a.shape[0], columns))
    epilogue = as_epilogue(tape, shape, bias, residual, activation)
    (multiply_rounded if int8_rows else _multiply)(tape, a, weights, result, epilogue)
    return reshape(tape, result, shape)


def _multiply(tape: Tape, a: View, weights: PackedBlocks, c: View, epilogue: EpilogueViews) -> None:
    (rows, depth), columns, size = a.shape, weights.columns, weights.block_size
    operands = a, a.strides[0], weights.argument(tape), c, c.strides[0], rows, columns, epilogue
    across, work = -(-columns // PANEL), product_work(rows, depth, columns)
    if rows <= FEW_ROWS and weights.are_integers:
        tape.call(_row_by_row, across, operands, work=work)
    else:
        step = max(MOST_DEPTH // size, 1) * size
        blocks, room = row_blocks(rows, min(step, depth)), tape.scratch(step * PANEL)
        tape.call(_by_tiles, blocks * across, operands, blocks, step, room, work=work)


@kernel
def _row_by_row(
    lo: int,
    hi: int,
    thread: int,
    a: Floats,
    a_stride: int,
    weights: Blocks,
    c: Floats,
    c_stride: int,
    rows: int,
    columns: int,
    epilogue: Epilogue,
) -> None:
    """A job is every row times one panel."""
    sums = stack(2)
    for column in range(lo * PANEL, hi * PANEL, PANEL):
        width = min(PANEL, columns - column)
        for row in range(rows):
            if weights.bits == 4:
                sums[0], sums[1] = _sum_row(4, a + row * a_stride, weights, column)
            elif weights.bits == 8:
                sums[0], sums[1] = _sum_row(8, a + row * a_stride, weights, column)
            else:
                sums[0], sums[1] = _sum_row(2, a + row * a_stride, weights, column)
            target = c + row * c_stride + column
            finish_tile(sums, target, 0, 1, width, shifted(epilogue, row, column))
        activate_late(c + column, c_stride, rows, width, epilogue.activation)


@inline
def _sum_row(bits: int, a: Floats, weights: Blocks, column: int) -> tuple[Vector, Vector]:
    per_word, sums = 32 // bits, stack(_SUMS)
    left = right = splat(0.0)
    words = codes_at(weights, column, 0)
    for block in range(weights.blocks):
        count = min(weights.block_size, weights.depth - block * weights.block_size)
        zeros = zeros_at(weights, column, block)
        for i in range(_SUMS):
            sums[i] = splat(0.0)
        for _ in range(count // per_word):
            prefetch_codes(words, 1)
            for field in range(8 // bits):
                _add_field(bits, field, a, words, zeros[0], sums)
                _add_field(bits, field, a, words + LANES, zeros[1], sums + 1)
            a, words = a + per_word, words + PANEL
        for k in range(count % per_word):
            sums[0] = fma(a[k], code_values(words, k, bits) - zeros[0], sums[0])
            sums[1] = fma(a[k], code_values(words + LANES, k, bits) - zeros[1], sums[1])
        scales = scales_at(weights, column, block)
        left = fma(sums[0] + sums[2], scales[0], left)
        right = fma(sums[1] + sums[3], scales[1], right)
    return left, right


@inline
def _add_field(
    bits: int, field: int, a: Floats, words: Int32s, zero: Vector, sums: Vectors
) -> None:
    """Add the products of one field of each byte, for a zero point that is a whole number.

    A code is not shifted down and converted. It is given the exponent at which its lowest bit is
    worth 1, which makes `2 ** exponent + code` in one instruction.
    """
    shift = field * bits
    exponent, mask = 23 - shift, (1 << bits) - 1 << shift
    offset = zero + (1 << exponent)
    for byte in range(4):
        code = as_floats(load_integers(words) >> 8 * byte & mask | 127 + exponent << 23)
        at = byte % _CHAINS * 2
        sums[at] = fma(a[4 * field + byte], code - offset, sums[at])


@kernel
def _by_tiles(
    lo: int,
    hi: int,
    thread: int,
    a: Floats,
    a_stride: int,
    weights: Blocks,
    c: Floats,
    c_stride: int,
    rows: int,
    columns: int,
    epilogue: Epilogue,
    blocks: int,
    step: int,
    scratch: Scratch,
) -> None:
    """A job is one block of rows times one panel, which is decoded `step` rows at a time."""
    across, panel = -(-columns // PANEL), thread_scratch(scratch, thread)
    for block in range(lo // across, (hi - 1) // across + 1):
        row, end = rows * block // blocks, rows * (block + 1) // blocks
        first, last = max(lo - block * across, 0), min(hi - block * across, across)
        for start in range(0, weights.depth, step):
            count = min(step, weights.depth - start)
            is_last = start + count == weights.depth
            ending = partial_epilogue(epilogue, c, c_stride, start == 0, is_last)
            for column in range(first * PANEL, last * PANEL, PANEL):
                if weights.levels:
                    _decode(4, True, weights, column, start, count, panel)
                elif weights.bits == 4:  # The usual width gets constant shifts.
                    _decode(4, False, weights, column, start, count, panel)
                else:
                    _decode(weights.bits, False, weights, column, start, count, panel)
                multiply_panel(
                    a + row * a_stride + start,
                    a_stride,
                    panel,
                    c + row * c_stride + column,
                    c_stride,
                    end - row,
                    count,
                    min(PANEL, columns - column),
                    shifted(ending, row, column),
                    gap=-count * PANEL,
                )


@inline
def _decode(
    bits: int, by_level: bool, weights: Blocks, column: int, start: int, count: int, panel: Floats
) -> None:
    size, words = weights.block_size, codes_at(weights, column, start)
    for block in range(start // size, -(-(start + count) // size)):
        scales, zeros = scales_at(weights, column, block), zeros_at(weights, column, block)
        for _ in range(size * bits // 32):
            prefetch_codes(words, 1)
            for k in range(32 // bits):
                if by_level:
                    left = level_values(words, k, weights.levels)
                    right = level_values(words + LANES, k, weights.levels)
                else:
                    left = code_values(words, k, bits) - zeros[0]
                    right = code_values(words + LANES, k, bits) - zeros[1]
                store(panel, left * scales[0])
                store(panel + LANES, right * scales[1])
                panel += PANEL
            words += PANEL

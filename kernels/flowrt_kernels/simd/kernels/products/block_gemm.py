"""Products with 4-bit or 8-bit weights that have a scale for each block of the depth.

The weights stay small in memory, and become float32 only in registers or in cache.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flowrt_kernels.dtypes import FLOAT32, Array
from flowrt_kernels.simd.compiler.kernel import inline, kernel
from flowrt_kernels.simd.compiler.language import (
    LANES,
    LINE,
    Floats,
    Vector,
    Vectors,
    bit_field,
    fma,
    load,
    prefetch,
    splat,
    stack,
    store,
)
from flowrt_kernels.simd.kernels.movement.copy import as_rows
from flowrt_kernels.simd.kernels.pointwise.activation import NONE, Activation, activate_late
from flowrt_kernels.simd.kernels.products.gemm import (
    FEW_ROWS,
    MOST_DEPTH,
    as_epilogue,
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
from flowrt_kernels.simd.runtime import memory
from flowrt_kernels.simd.runtime.tape import Scratch, Tape, thread_scratch
from flowrt_kernels.simd.runtime.view import View

# Independent sums for each half of a panel, which hide the latency of FMA.
_CHAINS = 2
_SUMS = 2 * _CHAINS
_FLOATS_AHEAD = 64 * LINE


@dataclass(frozen=True, slots=True)
class PackedBlocks:
    """Panels, each a run of blocks. A block is a row of scales, one of zero points, and rows of
    words that each hold `32 // bits` codes of one column.
    """

    panels: Array
    depth: int
    columns: int
    bits: int
    block_size: int


def pack_blocks(codes: Array, scales: Array, zeros: Array, depth: int, bits: int) -> PackedBlocks:
    """`codes` are bytes [columns, blocks, bytes of a block], and the others [columns, blocks]."""
    columns, blocks, length = codes.shape
    table = np.zeros((memory.round_up(columns, PANEL), blocks, 2 + length // 4), np.uint32)
    table[:columns, :, 0] = scales.astype(FLOAT32).view(np.uint32)
    table[:columns, :, 1] = zeros.astype(FLOAT32).view(np.uint32)
    table[:columns, :, 2:] = np.ascontiguousarray(codes).view("<u4")
    panels = memory.aligned(table.size)
    by_panel = table.reshape(len(table) // PANEL, PANEL, -1).transpose(0, 2, 1)
    panels.view(np.uint32).reshape(by_panel.shape)[...] = by_panel
    return PackedBlocks(panels, depth, columns, bits, length * 8 // bits)


def block_matmul(
    tape: Tape,
    x: View,
    weights: PackedBlocks,
    *,
    bias: View | None = None,
    residual: View | None = None,
    activation: Activation = NONE,
) -> View:
    """As `gemm.matmul`."""
    _row_by_row.load()
    depth, columns, size = weights.depth, weights.columns, weights.block_size
    if x.shape[-1:] != (depth,):
        raise ValueError(f"inner dimensions must match, got {x} and [{depth},{columns}]")
    shape = (*x.shape[:-1], columns)
    a, result = as_rows(tape, x), tape.empty(shape)
    rows, across = a.shape[0], -(-columns // PANEL)
    codes = tape.constant(weights.panels), depth, weights.bits, size
    operands = a, a.strides[0], codes, result, rows, columns
    epilogue = as_epilogue(tape, shape, bias, residual, activation)
    work = product_work(rows, depth, columns)
    if rows <= FEW_ROWS:
        tape.call(_row_by_row, across, operands, epilogue, work=work)
    else:
        step = max(MOST_DEPTH // size, 1) * size
        blocks, room = row_blocks(rows, min(step, depth)), tape.scratch(step * PANEL)
        tape.call(_by_tiles, blocks * across, operands, epilogue, blocks, step, room, work=work)
    return result


class _Codes(NamedTuple):
    panels: Floats
    depth: int
    bits: int
    block_size: int


@inline
def _block_at(codes: _Codes, column: int, k: int) -> Floats:
    panels, depth, bits, size = codes
    rows, blocks = 2 + size * bits // 32, -(-depth // size)
    return panels + (column * blocks + k // size * PANEL) * rows


@kernel
def _row_by_row(
    lo: int,
    hi: int,
    thread: int,
    a: Floats,
    a_stride: int,
    codes: _Codes,
    c: Floats,
    rows: int,
    columns: int,
    epilogue: Epilogue,
) -> None:
    """A job is every row times one panel."""
    sums = stack(2)
    for column in range(lo * PANEL, hi * PANEL, PANEL):
        block, width = _block_at(codes, column, 0), min(PANEL, columns - column)
        for row in range(rows):
            if codes.bits == 4:
                _sum_row(4, a + row * a_stride, block, codes, Floats(sums))
            else:
                _sum_row(8, a + row * a_stride, block, codes, Floats(sums))
            target = c + row * columns + column
            finish_tile(sums, target, 0, 1, width, shifted(epilogue, row, column))
        activate_late(c + column, columns, rows, width, epilogue.activation)


@inline
def _sum_row(bits: int, a: Floats, block: Floats, codes: _Codes, result: Floats) -> None:
    per_word, sums = 32 // bits, stack(_SUMS)
    left = right = splat(0.0)
    for start in range(0, codes.depth, codes.block_size):
        count, words = min(codes.block_size, codes.depth - start), block + 2 * PANEL
        for i in range(_SUMS):
            sums[i] = splat(0.0)
        for k in range(start, start + count - per_word + 1, per_word):
            _add_word(bits, per_word, a + k, block, words, sums)
            words += PANEL
        for field in range(count % per_word):
            value = a[start + count - count % per_word + field]
            sums[0] = fma(value, _centered(bits, block, words, 0, field), sums[0])
            sums[1] = fma(value, _centered(bits, block, words, 1, field), sums[1])
        left = fma(sums[0] + sums[2], load(block), left)
        right = fma(sums[1] + sums[3], load(block + LANES), right)
        block += (2 + codes.block_size // per_word) * PANEL
    store(result, left)
    store(result + LANES, right)


@inline
def _add_word(
    bits: int, fields: int, a: Floats, block: Floats, words: Floats, sums: Vectors
) -> None:
    for line in range(0, PANEL, LINE):
        prefetch(words + _FLOATS_AHEAD + line)
    for field in range(fields):
        for half in range(2):
            at = field % _CHAINS * 2 + half
            sums[at] = fma(a[field], _centered(bits, block, words, half, field), sums[at])


@inline
def _centered(bits: int, block: Floats, words: Floats, half: int, field: int) -> Vector:
    code = bit_field(load(words + half * LANES), field * bits, bits)
    return code - load(block + PANEL + half * LANES)


@kernel
def _by_tiles(
    lo: int,
    hi: int,
    thread: int,
    a: Floats,
    a_stride: int,
    codes: _Codes,
    c: Floats,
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
        for start in range(0, codes.depth, step):
            count = min(step, codes.depth - start)
            ending = partial_epilogue(
                epilogue, c, columns, start == 0, start + count == codes.depth
            )
            for column in range(first * PANEL, last * PANEL, PANEL):
                _decode(codes, column, start, count, panel)
                multiply_panel(
                    a + row * a_stride + start,
                    a_stride,
                    panel,
                    c + row * columns + column,
                    columns,
                    end - row,
                    count,
                    min(PANEL, columns - column),
                    shifted(ending, row, column),
                )


@inline
def _decode(codes: _Codes, column: int, start: int, count: int, panel: Floats) -> None:
    bits, size = codes.bits, codes.block_size
    for first in range(0, count, size):
        block = _block_at(codes, column, start + first)
        words, target = block + 2 * PANEL, panel + first * PANEL
        for _ in range(size * bits // 32):
            prefetch(words + _FLOATS_AHEAD)
            for field in range(32 // bits):
                for half in range(2):
                    scale = load(block + half * LANES)
                    store(target + half * LANES, _centered(bits, block, words, half, field) * scale)
                target += PANEL
            words += PANEL

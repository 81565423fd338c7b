"""Block-quantized weights times rows that are first rounded to int8, by byte products.

Each block of each row has a scale of its own, so no row affects another. A block's sum is exact:
`sum(a * (w - zero)) = sum(a * w) - zero * sum(a)`. It is then scaled, and added up in float32.
"""

import math

import numpy as np

from flowrt_kernels.simd.compiler.integers import (
    HAS_BYTE_PRODUCTS,
    HAS_PAIR_PRODUCTS,
    ByteVector,
    Int16Vector,
    Int32Vector,
    Int32Vectors,
    add_byte_products,
    add_int16_products,
    add_small_byte_products,
    byte_pair_products,
    integer_total,
    load_integers,
    splat_word,
    store_integers,
    to_floats,
    to_integers,
)
from flowrt_kernels.simd.compiler.kernel import inline, kernel, noinline
from flowrt_kernels.simd.compiler.language import (
    LANES,
    Bytes,
    Floats,
    Int32s,
    at_least,
    at_most,
    fma,
    largest,
    load,
    single,
    splat,
    stack,
    store,
)
from flowrt_kernels.simd.kernels.pointwise.activation import activate_late
from flowrt_kernels.simd.kernels.products.block_weights import (
    Blocks,
    PackedBlocks,
    code_shift,
    codes_at,
    prefetch_codes,
    scales_at,
    zeros_at,
)
from flowrt_kernels.simd.kernels.products.gemm import EpilogueViews, product_work, row_blocks
from flowrt_kernels.simd.kernels.products.panel import PANEL, Epilogue, finish_tile, shifted
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import View

# Eight integer sums hide the latency of byte products, and a taller tile is no faster. The eight
# float32 totals change once a block, so they can wait in memory where there are only 16 registers.
_ROWS = 4
_SUMS = 2 * _ROWS

# Rounded rows lie in tiles of `_ROWS`, and those left over in tiles of one. For each block, a tile
# holds a header for each row and then their codes, `_STEP` of each row in turn.
_HEADER = 8  # Bytes: the scale, and what the sum starts from.
_STEP = 16  # The smallest block.

# Without VNNI, it takes a second multiplication to widen products to 32 bits. So those of small
# codes are summed in 16 bits first. Two steps put 16 in a lane, and 16 * 15 * 127 < 2**15.
_SUMS_IN_INT16 = HAS_PAIR_PRODUCTS and not HAS_BYTE_PRODUCTS


def multiply_rounded(
    tape: Tape, a: View, weights: PackedBlocks, c: View, epilogue: EpilogueViews
) -> None:
    """`c = epilogue(a @ weights)`, for matrices. Zero points must be whole numbers."""
    (rows, depth), columns, size = a.shape, weights.columns, weights.block_size
    pitch = -(-depth // size) * (size + _HEADER)
    rounded = tape.empty((rows, pitch), np.dtype(np.int8))
    zero = 2 ** (weights.bits - 1) if weights.zeros is None else 1
    source = a, a.strides[0], rows, depth
    tape.call(_round_rows, rows, source, size, zero, rounded, pitch, work=2 * a.size)
    blocks = row_blocks(rows, pitch // 4)
    tape.call(
        _multiply,
        blocks * -(-columns // PANEL),
        (rounded, pitch, weights.argument(tape)),
        (c, c.strides[0], rows, columns, blocks),
        epilogue,
        work=product_work(rows, depth // 2, columns),
    )


@kernel
def _round_rows(
    lo: int,
    hi: int,
    thread: int,
    a: Floats,
    stride: int,
    rows: int,
    depth: int,
    size: int,
    zero: int,
    rounded: Bytes,
    pitch: int,
) -> None:
    """Each header gets `-zero * sum(codes)`. A block with a NaN or an infinity has a NaN scale."""
    for row in range(lo, hi):
        place, height = (row % _ROWS, _ROWS) if row < rows - rows % _ROWS else (0, 1)
        tile = rounded + (row - place) * pitch
        for start in range(0, depth, size):
            x, count, peaks = a + row * stride + start, depth - start, splat(0.0)
            for k in range(0, size, LANES):
                peaks = at_least(peaks, at_most(splat(math.inf), abs(load(x + k, count - k))))
            peak, sums = largest(peaks), Int32Vector(0)
            divisor, target = peak if peak > 0 else single(1), tile + height * _HEADER
            for k in range(0, size, LANES):
                codes = to_integers(load(x + k, count - k) / divisor * 127.0)
                store_integers(target + (k // _STEP * height + place) * _STEP + k % _STEP, codes)
                sums += codes
            header = tile + place * _HEADER
            Floats(header)[0] = peak / single(127) if peak < math.inf else single(math.nan)
            Int32s(header)[1] = -zero * integer_total(sums)
            tile += height * (size + _HEADER)


@kernel
def _multiply(
    lo: int,
    hi: int,
    thread: int,
    a: Bytes,
    pitch: int,
    weights: Blocks,
    c: Floats,
    stride: int,
    rows: int,
    columns: int,
    blocks: int,
    epilogue: Epilogue,
) -> None:
    """A job is one block of rows times one panel."""
    across, tiles = -(-columns // PANEL), -(-rows // _ROWS)
    sums = stack(_SUMS)
    for job in range(lo, hi):
        block, column = job // across, job % across * PANEL
        row, width = tiles * block // blocks * _ROWS, min(PANEL, columns - column)
        end = min(tiles * (block + 1) // blocks * _ROWS, rows)
        while row < end:
            height, target = _ROWS if end - row >= _ROWS else 1, c + row * stride + column
            _sum_any_tile(height, a + row * pitch, weights, column, Floats(sums))
            finish_tile(sums, target, stride, height, width, shifted(epilogue, row, column))
            activate_late(target, stride, height, width, epilogue.activation)
            row += height


@noinline
def _sum_any_tile(height: int, a: Bytes, weights: Blocks, column: int, result: Floats) -> None:
    if height == 1:
        _sum_tile_of(1, a, weights, column, result)
    else:
        _sum_tile_of(_ROWS, a, weights, column, result)


@inline
def _sum_tile_of(height: int, a: Bytes, weights: Blocks, column: int, result: Floats) -> None:
    size = weights.block_size
    if _SUMS_IN_INT16 and weights.bits == 4 and size == 32:  # The usual form, with no inner loops.
        _sum_tile(height, 4, 32, a, weights, column, result)
    elif weights.bits == 4:
        _sum_tile(height, 4, size, a, weights, column, result)
    elif weights.bits == 8:
        _sum_tile(height, 8, size, a, weights, column, result)
    else:
        _sum_tile(height, 2, size, a, weights, column, result)


@inline
def _sum_tile(
    height: int, bits: int, size: int, a: Bytes, weights: Blocks, column: int, result: Floats
) -> None:
    totals, sums = stack(_SUMS), Int32Vectors(stack(_SUMS))
    for i in range(2 * height):
        totals[i] = splat(0.0)
    words = codes_at(weights, column, 0)
    for block in range(weights.blocks):
        headers, a = a, a + height * _HEADER
        for i in range(2 * height):
            sums[i] = Int32Vector(splat_word(headers + i // 2 * _HEADER + 4))
        if weights.zeros.start:
            left, right = zeros_at(weights, column, block)
            for row in range(height):
                sums[2 * row] *= to_integers(left)
                sums[2 * row + 1] *= to_integers(right)
        _add_block(height, bits, size // _STEP, a, words, sums)
        a, words = a + height * size, words + size * bits // 32 * PANEL
        left, right = scales_at(weights, column, block)
        for row in range(height):
            scale, at = Floats(headers + row * _HEADER)[0], 2 * row
            totals[at] = fma(to_floats(sums[at]), left * scale, totals[at])
            totals[at + 1] = fma(to_floats(sums[at + 1]), right * scale, totals[at + 1])
    for i in range(2 * height):
        store(result + i * LANES, totals[i])


@inline
def _add_block(
    height: int, bits: int, steps: int, a: Bytes, words: Int32s, sums: Int32Vectors
) -> None:
    if bits == 8 or not _SUMS_IN_INT16:
        _add_steps(height, bits, steps, a, words, sums)
        return
    narrow = Int32Vectors(stack(_SUMS))
    for step in range(0, steps, 2):
        for i in range(2 * height):
            narrow[i] = Int32Vector(0)
        codes = words + step * _STEP * bits // 32 * PANEL
        _add_steps(height, bits, min(2, steps - step), a + step * height * _STEP, codes, narrow)
        for i in range(2 * height):
            sums[i] = add_int16_products(sums[i], Int16Vector(narrow[i]), Int16Vector(1))


@inline
def _add_steps(
    height: int, bits: int, steps: int, a: Bytes, words: Int32s, sums: Int32Vectors
) -> None:
    for _ in range(steps):
        prefetch_codes(words, _STEP * bits // 32)
        # Written out, because LLVM will not unroll a loop this long.
        _add_four(height, bits, 0, a, words, sums)
        _add_four(height, bits, 4, a, words, sums)
        _add_four(height, bits, 8, a, words, sums)
        _add_four(height, bits, 12, a, words, sums)
        a, words = a + height * _STEP, words + _STEP * bits // 32 * PANEL


@inline
def _add_four(height: int, bits: int, k: int, a: Bytes, words: Int32s, sums: Int32Vectors) -> None:
    """Add the products of four steps of the depth, from `k` on."""
    words += k * bits // 32 * PANEL
    shift, mask = code_shift(k % (32 // bits), bits), ((1 << bits) - 1) * 0x01010101
    left = ByteVector(load_integers(words) >> shift & mask)
    right = ByteVector(load_integers(words + LANES) >> shift & mask)
    for row in range(height):
        codes = splat_word(a + row * _STEP + k)
        sums[2 * row] = _add(bits, sums[2 * row], left, codes)
        sums[2 * row + 1] = _add(bits, sums[2 * row + 1], right, codes)


@inline
def _add(bits: int, sums: Int32Vector, w: ByteVector, a: ByteVector) -> Int32Vector:
    if bits == 8:
        return add_byte_products(sums, w, a)
    if _SUMS_IN_INT16:
        return Int32Vector(Int16Vector(sums) + byte_pair_products(w, a))
    return add_small_byte_products(sums, w, a)

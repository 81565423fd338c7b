"""Exact products of 8-bit codes with a constant matrix, four steps of the depth at a time.

The kernel multiplies unsigned rows by signed columns as they are. Zero points are taken out of
the sums afterwards: `sum((a - p) * (w - q)) = sum(a * w) - q * sum(a) - p * sum(w - q)`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flowrt_kernels.dtypes import FLOAT32, Array, DType
from flowrt_kernels.ops.quantization.products import INT32
from flowrt_kernels.simd.compiler.integers import (
    ByteVector,
    Int32Vector,
    Int32Vectors,
    add_byte_products,
    add_small_byte_products,
    as_floats,
    load_bytes,
    load_integers,
    splat_word,
    to_floats,
)
from flowrt_kernels.simd.compiler.kernel import inline, kernel
from flowrt_kernels.simd.compiler.language import (
    LANES,
    LINE,
    Bytes,
    Floats,
    Int32s,
    load,
    pinned,
    prefetch,
    splat,
    stack,
)
from flowrt_kernels.simd.kernels.movement.copy import as_rows
from flowrt_kernels.simd.kernels.pointwise.activation import NONE, Activation, activate_late
from flowrt_kernels.simd.kernels.products.gemm import (
    as_epilogue,
    odd_lines,
    per_column,
    product_work,
    row_blocks,
)
from flowrt_kernels.simd.kernels.products.panel import PANEL, Epilogue, finish_tile, shifted
from flowrt_kernels.simd.runtime import memory
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import View

INT8: DType = np.dtype(np.int8)
BYTE_TYPES = (INT8, np.dtype(np.uint8))

# Byte products need spare registers for their partial results, so a tile is short.
_ROWS = 8 if LANES == 16 else 4
_SUMS = 2 * _ROWS

# Two weights whose positive or negative parts add up to this, times 255 each, fit in 16 bits.
_SMALL_PAIR = 128


@dataclass(frozen=True, slots=True)
class PackedCodes:
    """Panels of words, each holding four rows of one column. They end with two more rows:
    `-sum(w - q)` and `-q` for each column.
    """

    panels: Array
    depth: int
    columns: int
    small: bool


def pack_codes(w: Array, zero: Array | None) -> PackedCodes:
    """Pack a [depth, columns] matrix of bytes. `zero` is one code, or one for each column."""
    depth, columns = w.shape
    words, width = -(-depth // 4), memory.round_up(columns, PANEL)
    shift = 0 if w.dtype == INT8 else 128
    signed = np.zeros((4 * words, width), INT8)
    signed[:depth, :columns] = (w ^ w.dtype.type(shift)).view(INT8)
    zeros = np.zeros(width, np.int64)
    zeros[:columns] = (0 if zero is None else zero.astype(np.int64).ravel()) - shift
    table = np.empty((words + 2, width), INT32)
    quads = signed.reshape(words, 4, width).transpose(0, 2, 1)
    table[:words].view(INT8).reshape(words, width, 4)[...] = quads
    table[words:] = np.stack([depth * zeros - signed.sum(0, np.int64), -zeros]).astype(INT32)
    panels = memory.aligned(table.size, INT32)
    panels[:] = table.reshape(words + 2, -1, PANEL).transpose(1, 0, 2).ravel()
    pairs = signed[::2].astype(np.int16) + signed[1::2]
    return PackedCodes(panels, depth, columns, bool(np.abs(pairs).max(initial=0) <= _SMALL_PAIR))


def integer_matmul(
    tape: Tape,
    x: View,
    weights: PackedCodes,
    zero: View | None = None,
    *,
    scale: View | None = None,
    bias: View | None = None,
    residual: View | None = None,
    activation: Activation = NONE,
) -> View:
    """The int32 sums or, given a `scale`, `activation(sums * scale + bias + residual)`."""
    depth, columns = weights.depth, weights.columns
    if x.shape[-1:] != (depth,) or x.dtype not in BYTE_TYPES:
        raise ValueError(f"expected bytes that multiply [{depth},{columns}], got {x}")
    if zero is not None and (zero.size != 1 or zero.dtype != x.dtype):
        raise ValueError(f"the zero point of {x} must be one {x.dtype}, got {zero}")
    shape = (*x.shape[:-1], columns)
    a, words = as_rows(tape, x), -(-depth // 4)
    rows, pitch = a.shape[0], odd_lines(words + 2)
    staged = tape.empty((memory.round_up(rows, _ROWS), pitch))
    flip = 128 if x.dtype == INT8 else 0
    source = a, a.strides[0], rows, depth
    tape.call(_stage, staged.shape[0], source, zero, flip, staged, pitch, work=a.size // 4)
    result = tape.empty(shape, INT32 if scale is None else FLOAT32)
    blocks = row_blocks(rows, words)
    tape.call(
        _multiply,
        blocks * -(-columns // PANEL),
        (staged, pitch, tape.constant(weights.panels), words, weights.small),
        (result, rows, columns, blocks, scale and per_column(tape, scale, columns)),
        as_epilogue(tape, shape, bias, residual, activation),
        work=product_work(rows, depth // 2, columns),
    )
    return result


@kernel
def _stage(
    lo: int,
    hi: int,
    thread: int,
    a: Bytes,
    stride: int,
    rows: int,
    depth: int,
    zero: Bytes,
    flip: int,
    staged: Floats,
    pitch: int,
) -> None:
    """Each row as unsigned bytes in whole words, then its zero point, then its sum."""
    words = -(-depth // 4)
    for row in range(lo, hi):
        source, target = a + row * stride, Bytes(staged + row * pitch)
        count, total = depth if row < rows else 0, np.int32(0)
        for k in range(count):
            code = np.uint8(source[k] ^ flip)
            target[k] = code  # type: ignore[assignment]
            total = np.int32(total + code)
        for k in range(count, 4 * words):
            target[k] = 0
        Int32s(target)[words] = (zero[0] if zero else 0) ^ flip
        Int32s(target)[words + 1] = total  # type: ignore[assignment]


class _Operands(NamedTuple):
    a: Floats
    pitch: int
    panel: Bytes
    words: int
    small: bool


@kernel
def _multiply(
    lo: int,
    hi: int,
    thread: int,
    operands: _Operands,
    c: Bytes,
    rows: int,
    columns: int,
    blocks: int,
    scale: Floats,
    epilogue: Epilogue,
) -> None:
    """A job is one block of rows times one panel."""
    a, pitch, panels, words, small = operands
    across, tiles = -(-columns // PANEL), -(-rows // _ROWS)
    for job in range(lo, hi):
        block, column = job // across, job % across * PANEL
        first = tiles * block // blocks * _ROWS
        end = min(tiles * (block + 1) // blocks * _ROWS, rows)
        panel, width = panels + 4 * column * (words + 2), min(PANEL, columns - column)
        factors, row = scale + column if scale else scale, first
        while row < end:
            # A whole tile is quicker than more than a few rows taken one by one.
            height = min(_ROWS, end - row) if end - row > _ROWS // 4 else 1
            part = _Operands(a + row * pitch, pitch, panel, words, small)
            target, ending = Floats(c) + row * columns + column, shifted(epilogue, row, column)
            _tile(part, row == first, factors, target, columns, height, width, ending)
            row += height
        corner = Floats(c) + first * columns + column
        activate_late(corner, columns, end - first, width, epilogue.activation)


@inline
def _tile(
    operands: _Operands,
    is_first: bool,
    scale: Floats,
    c: Floats,
    stride: int,
    height: int,
    width: int,
    epilogue: Epilogue,
) -> None:
    a, pitch, panel, words, small = operands
    sums = stack(_SUMS)
    ahead = (words + 2) * PANEL if is_first else 0
    if height == 1:
        _sum_tile(1, False, operands, ahead, Int32Vectors(sums))
    elif small:
        _sum_tile(_ROWS, True, operands, ahead, Int32Vectors(sums))
    else:
        _sum_tile(_ROWS, False, operands, ahead, Int32Vectors(sums))
    for half in range(2):
        last = Int32s(panel) + words * PANEL + half * LANES
        factor = load(scale + half * LANES, width - half * LANES) if scale else splat(0.0)
        for row in range(height):
            zero, total = Int32s(a)[row * pitch + words], Int32s(a)[row * pitch + words + 1]
            exact = Int32Vectors(sums)[2 * row + half] + load_integers(last) * zero
            exact += load_integers(last + PANEL) * total
            sums[2 * row + half] = to_floats(exact) * factor if scale else as_floats(exact)
    finish_tile(sums, c, stride, height, width, epilogue)


@inline
def _sum_tile(
    height: int, small: bool, operands: _Operands, ahead: int, result: Int32Vectors
) -> None:
    a, pitch, b = operands.a, operands.pitch, Floats(operands.panel)
    sums = Int32Vectors(stack(_SUMS))
    for i in range(2 * height):
        sums[i] = Int32Vector(0)
    top, bottom = a, a + 4 * pitch
    for _ in range(operands.words):
        for line in range(0, PANEL, LINE):
            prefetch(b + ahead + line)
        left, right = load_bytes(b), load_bytes(b + LANES)
        for row in range(height):
            codes = splat_word(top + row * pitch if row < 4 else bottom + (row - 4) * pitch)
            sums[2 * row] = _add(small, sums[2 * row], codes, left)
            sums[2 * row + 1] = _add(small, sums[2 * row + 1], codes, right)
        top, bottom, b = pinned(top + 1), pinned(bottom + 1), b + PANEL
    for i in range(2 * height):
        result[i] = sums[i]


@inline
def _add(small: bool, sums: Int32Vector, a: ByteVector, b: ByteVector) -> Int32Vector:
    return add_small_byte_products(sums, a, b) if small else add_byte_products(sums, a, b)

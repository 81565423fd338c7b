"""Exact matrix products of 8-bit codes, whose right side is packed beforehand or on each run."""

import math
from collections.abc import Callable
from typing import NamedTuple

from flowrt_kernels.dtypes import BYTE_TYPES
from flowrt_kernels.ops.quantization.products import INT32
from flowrt_kernels.ops.quantization.quantize import UINT8
from flowrt_kernels.simd.compiler.integers import load_bytes, store_bytes
from flowrt_kernels.simd.compiler.kernel import kernel
from flowrt_kernels.simd.compiler.language import Bytes, Int32s
from flowrt_kernels.simd.kernels.movement.copy import as_rows
from flowrt_kernels.simd.kernels.products.gemm import per_column, product_work
from flowrt_kernels.simd.kernels.products.panel import PANEL
from flowrt_kernels.simd.kernels.quantized.packing import (
    EXTRA_ROWS,
    PackedCodes,
    pack_panels,
    panel_words,
)
from flowrt_kernels.simd.kernels.quantized.requantize import (
    Output,
    OutputViews,
    sign_flip,
    sums_output,
)
from flowrt_kernels.simd.kernels.quantized.tile import (
    VECTOR_BYTES,
    CodeRows,
    multiply_panel,
    needs_preparing,
    prepare_rows,
    prepared_pitch,
)
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import Shape, View, broadcast_shapes

MakeOutput = Callable[[Tape, Shape], OutputViews]

# A block of rows is multiplied by every panel, so it should fit half of a 512 KiB L2 cache. Short
# blocks let each thread keep to the rows that it has just written, but each block reads all of B.
_BLOCK_BYTES = 262_144
_LEAST_BLOCK_ROWS, _MOST_BLOCK_ROWS = 48, 100

# At a multiple of this stride, a tile's rows share one or two sets of the L1 cache.
_CONFLICT_STRIDE = 2048


class LeftSide(NamedTuple):
    """A matrix of unsigned codes, laid out as `multiply_panel` reads it."""

    codes: View
    zero: View | None = None
    flip: int = 0
    """What makes `zero` unsigned."""
    has_totals: bool = False
    has_scales: bool = False


def integer_matmul(
    tape: Tape,
    a: View,
    b: PackedCodes,
    zero: View | None = None,
    bias: View | None = None,
    output: MakeOutput = sums_output,
) -> View:
    """The `output` of `(a - zero) @ b + bias`, from [..., depth] to [..., columns]."""
    if a.shape[-1:] != (b.depth,):
        raise ValueError(f"inner dimensions must match, got {a} and [{b.depth},{b.columns}]")
    left = _left_side(tape, a, zero, needs_preparing(b), b.has_zero_points)
    result = output(tape, (*a.shape[:-1], b.columns))
    return multiply(tape, left, tape.constant(b.panels), b.depth, result, bias)


def batched_integer_matmul(
    tape: Tape,
    a: View,
    b: View,
    a_zero: View | None = None,
    b_zero: View | None = None,
    bias: View | None = None,
    output: MakeOutput = sums_output,
) -> View:
    """The same for matrices, or stacks of them that broadcast. `b_zero` may be a row."""
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-2]:
        raise ValueError(f"expected matrices whose inner dimensions match, got {a} and {b}")
    if b.dtype not in BYTE_TYPES or (b_zero and b_zero.dtype != b.dtype):
        raise ValueError(f"expected bytes with a zero point of their type, got {b} and {b_zero}")
    batch, (depth, columns) = broadcast_shapes(a.shape[:-2], b.shape[:-2]), b.shape[-2:]
    if math.prod(b.shape[:-2]) != 1:
        b = b.broadcast_to((*batch, depth, columns))
    count, stack = math.prod(b.shape[:-2]), b.shape[:-2]
    panels = tape.empty((count * panel_words(depth, columns),), INT32)
    filters = b.restrided((*stack, columns, depth, 1), (*b.strides[:-2], *b.strides[:-3:-1], 0))
    pack_panels(tape, filters, b_zero and b_zero.broadcast_to((*stack, columns)), panels)
    has_totals = b_zero is not None or b.dtype == UINT8
    left = _left_side(tape, a.broadcast_to((*batch, *a.shape[-2:])), a_zero, True, has_totals)
    result = output(tape, (*batch, a.shape[-2], columns))
    return multiply(tape, left, panels, depth, result, bias, count)


def _left_side(tape: Tape, a: View, zero: View | None, prepare: bool, has_totals: bool) -> LeftSide:
    if a.dtype not in BYTE_TYPES or (zero and (zero.size != 1 or zero.dtype != a.dtype)):
        raise ValueError(f"expected bytes with one zero point of their type, got {a} and {zero}")
    rows, flip = as_rows(tape, a), sign_flip(a.dtype)
    (count, depth), stride = rows.shape, rows.strides[0]
    if not (prepare or flip or (stride % _CONFLICT_STRIDE == 0 and count > 8)):
        return LeftSide(rows, zero)
    copy = prepared_matrix(tape, count, depth)
    target = copy, copy.strides[0], has_totals
    tape.call(_prepare, count, rows, stride, depth, flip, target, work=copy.size // 4)
    return LeftSide(copy, zero, flip, has_totals)


def prepared_matrix(tape: Tape, rows: int, depth: int) -> View:
    return tape.empty((rows, prepared_pitch(depth)), UINT8)


def multiply(
    tape: Tape,
    left: LeftSide,
    panels: View,
    depth: int,
    output: OutputViews,
    bias: View | None = None,
    matrices: int = 1,
) -> View:
    """Each of the packed `matrices` multiplies an equal share of the rows."""
    codes, columns = left.codes, output.result.shape[-1]
    rows = codes.shape[0] // max(matrices, 1)
    height = min(_MOST_BLOCK_ROWS, max(_LEAST_BLOCK_ROWS, _BLOCK_BYTES // max(depth, 1)))
    blocks = -(-rows // height)
    tape.call(
        _multiply,
        matrices * blocks * -(-columns // PANEL),
        (left, codes.strides[0], panels, bias and per_column(tape, bias, columns)),
        (rows, -(-depth // 4), columns, blocks, output.arguments),
        work=matrices * product_work(rows, depth // 2, columns),
    )
    return output.result


@kernel
def _prepare(
    lo: int,
    hi: int,
    thread: int,
    a: Bytes,
    stride: int,
    depth: int,
    flip: int,
    copy: Bytes,
    pitch: int,
    has_totals: bool,
) -> None:
    for row in range(lo, hi):
        source, target = a + row * stride, copy + row * pitch
        for at in range(0, depth, VECTOR_BYTES):
            store_bytes(target + at, load_bytes(source + at, depth - at) ^ flip)
    prepare_rows(CodeRows(copy + lo * pitch, pitch, -(-depth // 4), 0, has_totals), hi - lo, depth)


class _LeftSide(NamedTuple):
    codes: Bytes
    zero: Bytes
    flip: int
    has_totals: bool
    has_scales: bool


@kernel
def _multiply(
    lo: int,
    hi: int,
    thread: int,
    left: _LeftSide,
    pitch: int,
    panels: Int32s,
    bias: Int32s,
    rows: int,
    words: int,
    columns: int,
    blocks: int,
    output: Output,
) -> None:
    """A job is one block of a matrix's rows times one panel."""
    across, pairs, size = -(-columns // PANEL), -(-rows // 2), (words + EXTRA_ROWS) * PANEL
    zero = (left.zero[0] if left.zero else 0) ^ left.flip
    for job in range(lo, hi):
        matrix, block, index = job // across // blocks, job // across % blocks, job % across
        first = pairs * block // blocks * 2
        count = min(pairs * (block + 1) // blocks * 2, rows) - first
        row, own = matrix * rows + first, panels + matrix * across * size
        multiply_panel(
            CodeRows(left.codes + row * pitch, pitch, words, zero, left.has_totals),
            count,
            own + index * size,
            own + (index + 1) % across * size,
            bias,
            output,
            (row, index * PANEL),
            min(PANEL, columns - index * PANEL),
            left.has_scales,
        )

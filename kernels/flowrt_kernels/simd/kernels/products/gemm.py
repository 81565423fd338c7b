"""`activation(x @ weights + bias + residual)` in float32, on weights that are packed once."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from flowrt_kernels.dtypes import FLOAT32, Array
from flowrt_kernels.simd.compiler.kernel import Kernel, inline, kernel
from flowrt_kernels.simd.compiler.language import (
    LANES,
    LINE,
    AnyFloats,
    Floats,
)
from flowrt_kernels.simd.kernels.movement.copy import as_rows, contiguous, copy_floats, reshape
from flowrt_kernels.simd.kernels.pointwise.activation import NONE, Activation
from flowrt_kernels.simd.kernels.products.panel import (
    PANEL,
    SHORT_TILE,
    STREAMS,
    TILE_ROWS,
    Epilogue,
    has_cache_conflicts,
    multiply_panel,
    multiply_panels,
    pack_panel,
    plain,
    shifted,
)
from flowrt_kernels.simd.runtime import memory
from flowrt_kernels.simd.runtime.tape import Scratch, Tape, thread_scratch
from flowrt_kernels.simd.runtime.view import Shape, View

# A block of A is multiplied by every panel, so it should fit half of the L2 cache.
# That cache has 512 KiB on many processors, and at least 1 MiB on those with AVX-512.
_BLOCK_FLOATS = 102_400 if LANES == 16 else 49_152
_LEAST_BLOCK_ROWS, _MOST_BLOCK_ROWS = 48, 204

# A panel this deep and the one being prefetched take a fifth of that cache.
MOST_DEPTH = 768

# Rows whose stride is a multiple of this cause conflicts: they share a quarter of the L1's sets.
CONFLICT_STRIDE = 256

# Copying a block of A to pad its rows pays if it is then multiplied by this many panels.
_PANELS_PER_COPY = 4

EpilogueViews = tuple[View | None, View | None, int, Activation]
"""The argument for an `Epilogue` parameter."""

FEW_ROWS = 2
"""Up to this many rows, the time goes into reading B, and each row is multiplied by itself."""


@dataclass(frozen=True, slots=True)
class Packed:
    """A `depth` by `columns` matrix as panels, one after another.

    The layout depends on the vector width, so it must not leave the process.
    """

    panels: Array
    depth: int
    columns: int

    def __reduce__(self) -> str:
        raise TypeError("packed weights suit one processor: send the matrix and pack it there")


def packed_size(depth: int, columns: int) -> int:
    return depth * memory.round_up(columns, PANEL)


def pack(weights: Array, into: Array | None = None) -> Packed:
    """Pack a [depth, columns] matrix, perhaps transposed. `into` holds `packed_size` floats."""
    if weights.ndim != 2 or weights.dtype != FLOAT32:
        raise ValueError(f"expected a float32 matrix, got {weights.dtype}{list(weights.shape)}")
    depth, columns = weights.shape
    size = packed_size(depth, columns)
    panels = memory.aligned(size) if into is None else into
    if panels.shape != (size,) or not (panels.flags.c_contiguous and panels.flags.writeable):
        raise ValueError(f"packing needs {size} contiguous floats, got {list(panels.shape)}")
    tape = Tape()
    b = tape.constant(weights)
    jobs = -(-columns // PANEL)
    tape.call(_pack, jobs, b, b.strides, depth, columns, tape.constant(panels), work=size)
    tape.finish([]).run([])
    return Packed(panels, depth, columns)


def matmul(
    tape: Tape,
    x: View,
    weights: Packed,
    *,
    bias: View | None = None,
    residual: View | None = None,
    activation: Activation = NONE,
    into: View | None = None,
    kernels: tuple[Kernel, Kernel] | None = None,
    panels: View | None = None,
) -> View:
    """[..., depth] to [..., columns]. `bias` broadcasts to a row, `residual` to the result.

    There may be gaps between the result's rows. `into` is a matrix that is to hold it.
    `kernels` take the place of `_gemv` and `_gemm`, and `panels` that of the weights' own.
    """
    depth, columns = weights.depth, weights.columns
    check_depth(x, depth, columns)
    for_few, for_many = kernels or (_gemv, _gemm)
    shape = (*x.shape[:-1], columns)
    a = as_rows(tape, x)
    rows, panels = a.shape[0], panels or tape.constant(weights.panels)
    result = into or padded_rows(tape, (rows, columns))
    epilogue = as_epilogue(tape, shape, bias, residual, activation)
    tape.may_overwrite(result, epilogue[1], a, epilogue[0])
    if rows <= FEW_ROWS:
        operands = panels, a, a.strides[0], result, result.strides[0], rows, depth, columns
        jobs = -(-columns // (STREAMS * PANEL))
        tape.call(for_few, jobs, operands, epilogue, work=product_work(rows, depth, columns))
    else:
        _multiply_in_slices(tape, for_many, a, panels, result, epilogue)
    return reshape(tape, result, shape)


def check_depth(x: View, depth: int, columns: int) -> None:
    if x.shape[-1:] != (depth,):
        raise ValueError(f"inner dimensions must match, got {x} and float32[{depth},{columns}]")


def padded_rows(tape: Tape, shape: Shape) -> View:
    """A new tensor, with its rows padded if their stride would cause cache conflicts."""
    *leading, columns = shape
    if columns % CONFLICT_STRIDE or math.prod(leading) <= SHORT_TILE:
        return tape.empty(shape)
    return tape.empty((*leading, odd_lines(columns))).slice(-1, 0, columns)


def _multiply_in_slices(
    tape: Tape, multiply: Kernel, a: View, panels: View, c: View, epilogue: EpilogueViews
) -> None:
    """A call takes one slice of the depth, so a thread keeps its block of A from job to job."""
    (rows, depth), columns = a.shape, c.shape[1]
    most = max(MOST_DEPTH, min(_BLOCK_FLOATS // rows, 2 * MOST_DEPTH))
    slices = max(1, -(-depth // most))
    for part in range(slices):
        start, stop = depth * part // slices, depth * (part + 1) // slices
        blocks = row_blocks(rows, stop - start)
        block_floats = -(-rows // blocks) * odd_lines(stop - start)
        tape.call(
            multiply,
            blocks * -(-columns // PANEL),
            (panels.slice(0, start * PANEL, None), a.slice(1, start, stop), a.strides[0]),
            (c, c.strides[0], rows, stop - start, columns),
            slice_epilogue(epilogue, c, c.strides[0], part, slices),
            (depth, blocks, tape.scratch(block_floats if has_cache_conflicts(a.strides[0]) else 0)),
            work=product_work(rows, stop - start, columns),
        )


def slice_epilogue(
    whole: EpilogueViews, c: View, stride: int, part: int, slices: int
) -> EpilogueViews:
    """The epilogue for one slice of the depth: later slices add to what the earlier ones left."""
    bias, residual, residual_stride, activation = (
        whole if part == 0 else (None, c, stride, whole[3])
    )
    return bias, residual, residual_stride, activation if part == slices - 1 else NONE


def per_column(tape: Tape, values: View, columns: int) -> View:
    """One value, or one row of them, as a dense row."""
    if values.shape == (columns,) and values.strides == (1,):
        return values
    return contiguous(tape, reshape(tape, values, values.shape[-1:]).broadcast_to((columns,)))


def as_epilogue(
    tape: Tape, shape: Shape, bias: View | None, residual: View | None, activation: Activation
) -> EpilogueViews:
    """For a result of this shape."""
    if bias is not None:
        bias = per_column(tape, bias, shape[-1])
    if residual is None:
        return bias, None, 0, activation
    residual = as_rows(tape, residual.broadcast_to(shape))
    return bias, residual, residual.strides[0], activation


def product_work(rows: int, depth: int, columns: int) -> int:
    """The `work` of a matrix product. With few rows, the time goes into reading B."""
    return (rows + TILE_ROWS) * (depth + LANES) * columns // LANES


def row_blocks(rows: int, depth: int) -> int:
    height = min(_MOST_BLOCK_ROWS, max(_LEAST_BLOCK_ROWS, _BLOCK_FLOATS // max(depth, 1)))
    return -(-rows // height)


@kernel
def _pack(
    lo: int,
    hi: int,
    thread: int,
    b: Floats,
    strides: tuple[int, int],
    depth: int,
    columns: int,
    panels: Floats,
) -> None:
    for column in range(lo * PANEL, hi * PANEL, PANEL):
        source, width = b + column * strides[1], min(PANEL, columns - column)
        pack_panel(source, strides[0], strides[1], depth, width, panels + column * depth)


class Operands(NamedTuple):
    """All of a product but its panels, whose type depends on the kernel."""

    a: Floats
    a_stride: int
    c: Floats
    c_stride: int
    rows: int
    depth: int
    columns: int
    epilogue: Epilogue


class Blocks(NamedTuple):
    """One slice of a product's `whole_depth`, with its rows in a `number` of blocks."""

    operands: Operands
    whole_depth: int
    number: int
    scratch: Scratch


@kernel
def _gemv(lo: int, hi: int, thread: int, panels: Floats, product: Operands) -> None:
    multiply_rows(lo, hi, panels, product, False)


@kernel
def _gemm(lo: int, hi: int, thread: int, panels: Floats, product: Blocks) -> None:
    multiply_blocks(lo, hi, thread, panels, product, False)


@inline
def multiply_rows(lo: int, hi: int, panels: AnyFloats, product: Operands, paired: bool) -> None:
    """A job is every row times `STREAMS` panels."""
    a, a_stride, c, c_stride, rows, depth, columns, epilogue = product
    for job in range(lo, hi):
        column = job * STREAMS * PANEL
        b, width = panels + column * depth, min(STREAMS * PANEL, columns - column)
        for row in range(rows):
            target, ending = c + row * c_stride + column, shifted(epilogue, row, column)
            multiply_panels(a + row * a_stride, b, target, depth, width, ending, paired)


@inline
def multiply_blocks(
    lo: int, hi: int, thread: int, panels: AnyFloats, product: Blocks, paired: bool
) -> None:
    """A job is one block of rows times `depth` rows of one panel."""
    operands, whole_depth, blocks, scratch = product
    a, a_stride, c, c_stride, rows, depth, columns, epilogue = operands
    across = -(-columns // PANEL)
    for block in range(lo // across, (hi - 1) // across + 1):
        row, end = rows * block // blocks, rows * (block + 1) // blocks
        first, last = max(lo - block * across, 0), min(hi - block * across, across)
        source, stride = a + row * a_stride, a_stride
        if has_cache_conflicts(stride) and last - first >= _PANELS_PER_COPY:
            spaced, pitch = thread_scratch(scratch, thread), odd_lines(depth)
            copy_floats(source, spaced, (end - row, stride, pitch), (depth, 1, 1))
            source, stride = spaced, pitch
        for column in range(first * PANEL, last * PANEL, PANEL):
            following = column + PANEL if column + PANEL < columns else 0
            multiply_panel(
                source,
                stride,
                panels + column * whole_depth,
                c + row * c_stride + column,
                c_stride,
                end - row,
                depth,
                min(PANEL, columns - column),
                shifted(epilogue, row, column),
                gap=(following - column) * whole_depth - depth * PANEL,
                cold=column == 0 and stride == a_stride,
                paired=paired,
            )


@inline
def partial_epilogue(
    epilogue: Epilogue, c: Floats, stride: int, is_first: bool, is_last: bool
) -> Epilogue:
    """The epilogue for one slice of the depth: later slices add to what the earlier ones left."""
    activation = epilogue.activation if is_last else plain().activation
    if is_first:
        return Epilogue(epilogue.bias, epilogue.residual, epilogue.residual_stride, activation)
    return Epilogue(Floats(0), c, stride, activation)


@inline
def odd_lines(floats: int) -> int:
    """Rounded up to an odd number of cache lines, a stride that spreads over the cache's sets."""
    return (-(-floats // LINE) | 1) * LINE

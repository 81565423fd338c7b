"""Keep a large matrix from being held twice: pack it in parts, and read embeddings from it."""

from collections.abc import Iterable

import numpy as np

from flowrt_kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32
from flowrt_kernels.simd.compiler.kernel import inline, kernel
from flowrt_kernels.simd.compiler.language import (
    AnyFloats,
    BFloat16s,
    Bytes,
    Float16s,
    Floats,
    Ints,
)
from flowrt_kernels.simd.kernels.movement.copy import contiguous
from flowrt_kernels.simd.kernels.movement.gather import out_of_range
from flowrt_kernels.simd.kernels.products.gemm import Packed, packed_size
from flowrt_kernels.simd.kernels.products.panel import PANEL
from flowrt_kernels.simd.kernels.products.storage import narrowest
from flowrt_kernels.simd.runtime import memory
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import View


def join_parts(parts: Iterable[Packed], depth: int, columns: int) -> Packed:
    """The parts follow one another along the depth, or else in whole panels along the columns."""
    whole, row, panel, widened = None, 0, 0, False
    for part in parts:
        if (part.depth, part.columns) == (depth, columns):
            return part
        source = part.panels.reshape(-1, part.depth, PANEL)
        if whole is None:
            whole = memory.aligned(packed_size(depth, columns), source.dtype)
        with np.errstate(all="ignore"):
            other = whole.dtype not in (source.dtype, FLOAT32)
            if other and (source.astype(whole.dtype).astype(FLOAT32) != source).any():
                narrow, whole, widened = whole, memory.aligned(whole.size), True
                whole[...] = narrow
            target = whole.reshape(-1, depth, PANEL)
            target[panel : panel + len(source), row : row + part.depth] = source
        row, panel = (0, panel + len(source)) if part.depth == depth else (row + part.depth, 0)
    if whole is None:
        raise ValueError("there are no parts to join")
    return Packed(narrowest(whole) if widened else whole, depth, columns)


def gather_columns(tape: Tape, weights: Packed, indices: View) -> View:
    """As a Gather of rows from the transposed matrix."""
    result, dtype = tape.empty((*indices.shape, weights.depth)), weights.panels.dtype
    tape.call(
        _gather,
        indices.size,
        (tape.constant(weights.panels), dtype == FLOAT16, dtype == BFLOAT16),
        (weights.depth, weights.columns, contiguous(tape, indices), result),
        work=8 * result.size,
        problem=out_of_range(0, weights.columns),
    )
    return result


@kernel
def _gather(
    lo: int,
    hi: int,
    thread: int,
    panels: Bytes,
    is_float16: bool,
    is_bfloat16: bool,
    depth: int,
    columns: int,
    indices: Ints,
    result: Floats,
) -> bool:
    for job in range(lo, hi):
        index, target = indices[job], result + job * depth
        if index < -columns or index >= columns:
            return True
        place = index % columns % PANEL
        start = (index % columns - place) * depth + place
        if is_float16:
            _copy_column(Float16s(panels) + start, target, depth)
        elif is_bfloat16:
            _copy_column(BFloat16s(panels) + start, target, depth)
        else:
            _copy_column(Floats(panels) + start, target, depth)
    return False


@inline
def _copy_column(column: AnyFloats, target: Floats, depth: int) -> None:
    for k in range(depth):
        target[k] = column[k * PANEL]

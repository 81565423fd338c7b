"""Sliding windows as a view, which convolutions and pools then sum over."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from flowrt.cgen.elements import INT32
from flowrt.cgen.emitter import Emitter
from flowrt.cgen.step import Operand
from flowrt.cgen.tensor import Gathered, Shape, Tensor, constant, gathered
from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.spatial.windows import Line, Window


def channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def slide(x: Tensor, window: Window, counts: Shape) -> Tensor:
    """[..., *counts, *kernel], from a tensor whose last axes hold all the windows."""
    lead = x.rank - window.rank
    moves = zip(x.strides[lead:] * 2, window.strides + window.dilations, strict=True)
    strides = (*x.strides[:lead], *(stride * step for stride, step in moves))
    return replace(x, shape=x.shape[:lead] + counts + window.kernel, strides=strides)


def patches(
    emit: Emitter, x: Tensor, window: Window, fill: Operand, order: Sequence[int] | None = None
) -> Tensor:
    """The windows over the last axes. Padding is written out, so inner loops have no branch."""
    spatial = x.shape[x.rank - window.rank :]
    placement = window.place(spatial)
    if window.mostly_gaps(spatial, placement.before, placement.output):
        lines = window.lines(spatial, placement.before, placement.output)
        return emit.map("x", x.dtype, x=scattered(_with_spare_cell(emit, x, window, fill), lines))
    axes = zip(placement.before, spatial, window.reach(placement.output), strict=True)
    borders = [(before, max(reach - before - size, 0)) for before, size, reach in axes]
    padded = emit.pad(x, [(0, 0)] * (x.rank - window.rank) + borders, fill, order)
    return slide(padded, window, placement.output)


def pool_patches(emit: Emitter, x: Tensor, window: Window, fill: Operand) -> Tensor | Gathered:
    """Like `patches`, but a window that is mostly padding lists only the cells that it covers."""
    before, _, counts = window.place(x.shape[2:])
    lines = window.lines(x.shape[2:], before, counts)
    if all(line.kernel <= 2 * _most_cells(line) for line in lines):
        return patches(emit, x, window, fill)
    return _by_tables(_with_spare_cell(emit, x, window, fill), list(map(_covered_cells, lines)))


def scattered(x: Tensor, lines: Sequence[Line]) -> Gathered:
    """Like `slide`, for windows far apart. The last cell of each axis is the padding."""
    return _by_tables(x, list(map(_all_taps, lines)))


def _with_spare_cell(emit: Emitter, x: Tensor, window: Window, fill: Operand) -> Tensor:
    return emit.pad(x, [(0, 0)] * (x.rank - window.rank) + [(0, 1)] * window.rank, fill)


def _by_tables(x: Tensor, tables: Sequence[Array]) -> Gathered:
    """Gather the last axes, each through a table of indices with the shape [window, tap]."""
    rank = len(tables)
    indices = {}
    for axis, table in enumerate(tables):
        shape = [1] * (2 * rank)
        shape[axis], shape[rank + axis] = table.shape
        indices[x.rank - rank + axis] = constant(table.reshape(shape), INT32, "cells")
    return gathered(x.unsqueeze(rank), indices)


def _all_taps(line: Line) -> Array:
    table = np.full((line.windows, line.kernel), line.size)
    for tap, windows, cells in line.by_tap():
        table[windows, tap] = range(line.size)[cells]
    return table


def _covered_cells(line: Line) -> Array:
    table = np.full((line.windows, _most_cells(line)), line.size)
    for window, row in enumerate(table):
        cells = range(line.size)[line.cells(window)]
        row[: len(cells)] = cells
    return table


def _most_cells(line: Line) -> int:
    return max(min(line.kernel, -(-line.size // line.dilation)), 1)

"""Packs blocks, in their order, into rows that wind back and forth across the fabric.

This decides whether blocks fit, and gives annealing its starting points.
"""

import bisect
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from flowrt.backends.wse.placer.curves import Curves
from flowrt.backends.wse.placer.interface import PlacedBlock
from flowrt.backends.wse.placer.problem import X, Y
from flowrt.backends.wse.placer.shape_table import Integers

_IMPOSSIBLE = 1 << 40
_LOOSER_PACKINGS = 5


class RowPacking(NamedTuple):
    """Rows run along `axis`. Each holds the blocks from one index in `breaks` up to the next."""

    axis: int
    breaks: tuple[int, ...]
    overflow: int

    def serpentine(self) -> list[range]:
        rows = [range(start, stop) for start, stop in itertools.pairwise(self.breaks)]
        return [row[::-1] if number % 2 else row for number, row in enumerate(rows)]


def fitting_prefix(curves: Curves) -> int:
    """How many leading blocks fit."""
    counts = []
    for axis in _distinct_axes(curves):
        total, _ = _tightest(_row_depths(curves, axis))
        counts.append(np.count_nonzero(total[1:] <= curves.problem.fabric[1 - axis]))
    return int(max(counts))


def packings(curves: Curves) -> Iterator[RowPacking]:
    """The tightest packing, and looser ones with fewer rows and so shorter wires.

    Some may overflow the fabric.
    """
    for axis in _distinct_axes(curves):
        depths = _row_depths(curves, axis)
        total, previous = _tightest(depths)
        if total[-1] >= _IMPOSSIBLE:
            continue
        tightest = _breaks(itertools.repeat(previous), len(curves.problem))
        fewer = itertools.islice(_with_few_rows(depths, len(tightest) - 2), _LOOSER_PACKINGS)
        for breaks in dict.fromkeys([*fewer, tightest]):
            depth = int(depths[breaks[1:], breaks[:-1]].sum())
            yield RowPacking(axis, breaks, max(depth - curves.problem.fabric[1 - axis], 0))


def lay_out(curves: Curves, rows: RowPacking) -> list[PlacedBlock]:
    """Rows that fit are made as short as the fabric's depth allows, since wires run along them."""
    problem, axis, serpentine = curves.problem, rows.axis, rows.serpentine()
    extents = curves.of_blocks(axis)[:, : problem.fabric[1 - axis] + 1]
    lengths = np.stack([extents[row].sum(axis=0) for row in serpentine])

    def depths(length: int) -> Integers:
        return np.asarray((lengths > length).sum(axis=1))

    length = bisect.bisect_left(
        range(problem.fabric[axis]), True, key=lambda n: depths(n).sum() <= problem.fabric[1 - axis]
    )
    placed, floor = {}, 0
    for row, depth in zip(serpentine, depths(length).tolist(), strict=True):
        start = (length - int(extents[row, depth].sum())) // 2
        for block, extent in zip(row, extents[row, depth].tolist(), strict=True):
            box = (start, floor, extent, depth) if axis == X else (floor, start, depth, extent)
            pose = curves.pose[problem.kind_of[block], axis, depth]
            placed[block] = problem.kind(block).centred(pose, box)
            start += extent
        floor += depth
    return [placed[block] for block in range(len(problem))]


def _row_depths(curves: Curves, axis: int) -> Integers:
    """The least depth of a row, indexed by the block after its last, then by its first."""
    length, room = curves.problem.fabric[axis], curves.problem.fabric[1 - axis]
    breaks = len(curves.problem) + 1
    extents = curves.of_blocks(axis)[:, : room + 1].T
    # One cumulative sum and one search serve all depths. A gap longer than a row separates them.
    steps = np.pad(extents, ((0, 0), (1, 0)), constant_values=length + 1)
    ends = steps.cumsum()
    out_of_reach = np.searchsorted(ends, ends + length, side="right").reshape(steps.shape)
    out_of_reach -= breaks * np.arange(room + 1)[:, None]
    tally = np.bincount(
        (out_of_reach * breaks + np.arange(breaks)).ravel(), minlength=breaks * (breaks + 1)
    )
    too_shallow = tally.reshape(breaks + 1, breaks)[:breaks].cumsum(axis=0)
    return np.where(too_shallow > room, _IMPOSSIBLE, too_shallow)


def _tightest(depths: Integers) -> tuple[Integers, Integers]:
    """For each prefix of the blocks: the least depth of all its rows, and the last row's start."""
    total, previous = np.zeros((2, len(depths)), np.int64)
    for stop in range(1, len(depths)):
        options = total[:stop] + depths[stop, :stop]
        previous[stop] = options.argmin()
        total[stop] = options[previous[stop]]
    return total, previous


def _with_few_rows(depths: Integers, most: int) -> Iterator[tuple[int, ...]]:
    """The tightest breaks for each count of rows, from the least that is possible up to `most`."""
    total = np.where(np.arange(len(depths)), _IMPOSSIBLE, 0)
    forward = np.where(np.tri(len(depths), k=-1, dtype=bool), depths, _IMPOSSIBLE)
    layers: list[Integers] = []
    for _ in range(most):
        options = total + forward
        total = options.min(axis=1)
        layers.insert(0, options.argmin(axis=1))
        if total[-1] < _IMPOSSIBLE:
            yield _breaks(iter(layers), len(depths) - 1)


def _breaks(row_starts: Iterator[Integers], blocks: int) -> tuple[int, ...]:
    """Follows the start of each row back from the last block to the first."""
    breaks = [blocks]
    while breaks[-1]:
        breaks.append(int(next(row_starts)[breaks[-1]]))
    return tuple(breaks[::-1])


def _distinct_axes(curves: Curves) -> tuple[int, ...]:
    width, height = curves.problem.fabric
    symmetric = width == height and np.array_equal(curves.extent[:, X], curves.extent[:, Y])
    return (X,) if symmetric else (X, Y)

"""Packs blocks, in their order, into rows that wind back and forth across the fabric.

This decides whether blocks fit, and gives annealing its starting points.
"""

import bisect
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from flowrt.backends.wse.placer.catalogue import Integers
from flowrt.backends.wse.placer.curves import Curves
from flowrt.backends.wse.placer.problem import Spot
from flowrt.backends.wse.placer.task import X, Y

_IMPOSSIBLE = 1 << 40
_LOOSER_PACKINGS = 5


class RowPacking(NamedTuple):
    """Rows run along `axis`, and each holds the blocks from one cut up to the next."""

    axis: int
    cuts: tuple[int, ...]
    overflow: int

    def winding(self) -> list[range]:
        rows = [range(start, stop) for start, stop in itertools.pairwise(self.cuts)]
        return [row[::-1] if number % 2 else row for number, row in enumerate(rows)]


def fitting_prefix(curves: Curves) -> int:
    """How many leading blocks fit."""
    counts = []
    for axis in _distinct_axes(curves):
        total, _ = _tightest(_row_depths(curves, axis))
        counts.append(np.count_nonzero(total[1:] <= curves.task.fabric[1 - axis]))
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
        tightest = _cuts(itertools.repeat(previous), len(curves.task))
        fewer = itertools.islice(_with_few_rows(depths, len(tightest) - 2), _LOOSER_PACKINGS)
        for cuts in dict.fromkeys([*fewer, tightest]):
            depth = int(depths[cuts[1:], cuts[:-1]].sum())
            yield RowPacking(axis, cuts, max(depth - curves.task.fabric[1 - axis], 0))


def lay_out(curves: Curves, rows: RowPacking) -> list[Spot]:
    """Rows that fit are made as short as the fabric's depth allows, since wires run along them."""
    task, axis, winding = curves.task, rows.axis, rows.winding()
    extents = curves.of_blocks(axis)[:, : task.fabric[1 - axis] + 1]
    lengths = np.stack([extents[row].sum(axis=0) for row in winding])

    def depths(length: int) -> Integers:
        return np.asarray((lengths > length).sum(axis=1))

    length = bisect.bisect_left(
        range(task.fabric[axis]), True, key=lambda n: depths(n).sum() <= task.fabric[1 - axis]
    )
    spots, floor = {}, 0
    for row, depth in zip(winding, depths(length).tolist(), strict=True):
        start = (length - int(extents[row, depth].sum())) // 2
        for block, extent in zip(row, extents[row, depth].tolist(), strict=True):
            box = (start, floor, extent, depth) if axis == X else (floor, start, depth, extent)
            pose = curves.pose[task.kind_of[block], axis, depth]
            spots[block] = task.kind(block).spot_within(pose, box)
            start += extent
        floor += depth
    return [spots[block] for block in range(len(task))]


def _row_depths(curves: Curves, axis: int) -> Integers:
    """The least depth of a row, indexed by the block after its last, then by its first."""
    length, room = curves.task.fabric[axis], curves.task.fabric[1 - axis]
    cuts = len(curves.task) + 1
    extents = curves.of_blocks(axis)[:, : room + 1].T
    # Each depth is a run of one rising sequence, closed by a gap that no row can span.
    steps = np.pad(extents, ((0, 0), (1, 0)), constant_values=length + 1)
    ends = steps.cumsum()
    out_of_reach = np.searchsorted(ends, ends + length, side="right").reshape(steps.shape)
    out_of_reach -= cuts * np.arange(room + 1)[:, None]
    tally = np.bincount(
        (out_of_reach * cuts + np.arange(cuts)).ravel(), minlength=cuts * (cuts + 1)
    )
    too_shallow = tally.reshape(cuts + 1, cuts)[:cuts].cumsum(axis=0)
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
    """The tightest cuts for each count of rows, from the least that is possible up to `most`."""
    total = np.where(np.arange(len(depths)), _IMPOSSIBLE, 0)
    forward = np.where(np.tri(len(depths), k=-1, dtype=bool), depths, _IMPOSSIBLE)
    layers: list[Integers] = []
    for _ in range(most):
        options = total + forward
        total = options.min(axis=1)
        layers.insert(0, options.argmin(axis=1))
        if total[-1] < _IMPOSSIBLE:
            yield _cuts(iter(layers), len(depths) - 1)


def _cuts(row_starts: Iterator[Integers], blocks: int) -> tuple[int, ...]:
    """Follows the start of each row back from the last block to the first."""
    cuts = [blocks]
    while cuts[-1]:
        cuts.append(int(next(row_starts)[cuts[-1]]))
    return tuple(cuts[::-1])


def _distinct_axes(curves: Curves) -> tuple[int, ...]:
    width, height = curves.task.fabric
    symmetric = width == height and np.array_equal(curves.extent[:, X], curves.extent[:, Y])
    return (X,) if symmetric else (X, Y)

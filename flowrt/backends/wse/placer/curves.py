"""Shape curves: how short a block can be along one axis, given its room across that axis.

Curves are dense tables, so blocks that lie side by side combine by addition. A curve's last index
is also its value for "does not fit".
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from flowrt.backends.wse.placer.problem import Kind, Problem, X, Y
from flowrt.backends.wse.placer.shape_table import Integers
from flowrt_kernels.locks import cached_property


@dataclass(frozen=True, eq=False)
class Curves:
    """The best poses within a limit on cycles, indexed by kind, axis and room across the axis."""

    problem: Problem
    extent: NDArray[np.int16]
    pose: NDArray[np.int32]

    @classmethod
    def of(cls, problem: Problem, limit: float) -> Curves:
        # The margin lets annealing pass through floorplans that overflow the fabric a little.
        points = max(problem.fabric) * 9 // 8 + 16
        extent = np.empty((len(problem.kinds), 2, points), np.int16)
        pose = np.empty(extent.shape, np.int32)
        for number, kind in enumerate(problem.kinds):
            for axis in (X, Y):
                extent[number, axis], pose[number, axis] = _curve(kind, limit, axis, points)
        return cls(problem, extent, pose)

    @property
    def points(self) -> int:
        return int(self.extent.shape[-1])

    @cached_property
    def tags(self) -> NDArray[np.int32]:
        """The input and output layout tags of each entry of `pose`."""
        count = self.problem.tag_count if self.problem.objective.adapter else 0
        tags = np.zeros((*self.pose.shape, 2, count), np.int32)
        for number, kind in enumerate(self.problem.kinds if count else ()):
            shapes = kind.shape[self.pose[number]]
            for side, table in enumerate(kind.shapes.tags):
                tags[number, :, :, side, : table.shape[1]] = table[shapes]
        return tags

    def of_blocks(self, axis: int) -> Integers:
        return self.extent[list(self.problem.kind_of), axis].astype(np.int64)


def _curve(kind: Kind, limit: float, axis: int, points: int) -> tuple[Integers, Integers]:
    count = kind.count_within(limit)
    along, across = kind.size[axis, :count], kind.size[1 - axis, :count]
    # One minimum finds the shortest pose, then the narrowest of those, then the fastest.
    keys = (along << 48) | (across << 32) | np.arange(count)
    best = np.full(points, (points - 1) << 48)
    np.minimum.at(best, across, keys)
    best = np.minimum.accumulate(best)
    return best >> 48, best & 0x7FFF_FFFF

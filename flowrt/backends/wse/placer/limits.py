"""Chooses limits on the slowest block's cycles. With a limit fixed, placement is only packing."""

import bisect
from collections import Counter

import numpy as np

from flowrt.backends.wse.placer.curves import Curves
from flowrt.backends.wse.placer.problem import Problem, X, Y
from flowrt.backends.wse.placer.rows import fitting_prefix
from flowrt.backends.wse.placer.shape_table import Reals

_FIRST_STEP = 0.003
_STEP_GROWTH = 0.1
_ZOOM = 6


class Limits:
    """The limits under which the blocks' smallest areas add up to no more than the fabric's."""

    def __init__(self, problem: Problem) -> None:
        self._task = problem
        cycles = np.unique(np.concatenate([kind.cycles for kind in problem.kinds]))
        cycles = cycles[cycles >= max(kind.cycles[0] for kind in problem.kinds)]
        area = _least_area(problem, cycles)
        possible = area <= problem.fabric[X] * problem.fabric[Y]
        self.least_area = int(area[-1])
        self.cycles: Reals = cycles[possible]
        self._area = area[possible]

    def tightest_in_rows(self) -> float | None:
        def fits(limit: float) -> bool:
            return fitting_prefix(Curves.of(self._task, limit)) == len(self._task)

        index = bisect.bisect_left(self.cycles, True, key=fits)
        return float(self.cycles[index]) if index < len(self.cycles) else None

    def promising(self, near: float | None = None) -> list[float]:
        """A sample of the limits: from each range, the one with the least cycles times area.

        The ranges widen as the limits rise, but stay narrow around `near`.
        """
        waste = self.cycles * self._area
        chosen, start, step = [], 0, _FIRST_STEP
        while start < len(self.cycles):
            low = self.cycles[start]
            close = near is not None and near / (1 + 2 * step) <= low <= near * (1 + step)
            share = max(step / _ZOOM, _FIRST_STEP) if close else step
            stop = int(np.searchsorted(self.cycles, low * (1 + share), side="right"))
            chosen.append(float(self.cycles[start + waste[start:stop].argmin()]))
            start, step = stop, step + _STEP_GROWTH * share
        return chosen


def _least_area(problem: Problem, limits: Reals) -> Reals:
    """The cores that all blocks need under each limit."""
    change = np.zeros(len(limits))
    for number, copies in Counter(problem.kind_of).items():
        kind = problem.kinds[number]
        least = np.minimum.accumulate(kind.size[X] * kind.size[Y])
        np.add.at(change, np.searchsorted(limits, kind.cycles), copies * np.diff(least, prepend=0))
    return change.cumsum()

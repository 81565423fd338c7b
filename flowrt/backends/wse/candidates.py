"""The shapes that the placer may choose for a stage: the Pareto front of its splits over cores."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from flowrt.backends.wse.kernels.base import Kernel
from flowrt.backends.wse.layout import Count, Grid, Ints, Layout, ceil_div
from flowrt.backends.wse.machine import Machine
from flowrt.backends.wse.placer import Shape
from flowrt_kernels.dtypes import Array

# Part counts are tried at this many steps per doubling, or fewer if that gives too many grids.
_FINEST_STEPS = 5
_MOST_GRIDS = 150_000
# A rectangle is offered only if it is this much faster than every one that fits inside it.
_LEAST_GAIN = 0.99


@dataclass(frozen=True)
class Workload:
    """The work of a stage: a kernel, then elementwise work on the kernel's output."""

    kernel: Kernel
    streamed: tuple[bool, ...]
    """For each of `layouts`, whether it arrives with every sample. If not, it is resident."""
    operands: tuple[Ints, ...] = ()
    """The shapes of the elementwise work's other inputs."""
    sweeps: int = 0
    functions: int = 0
    spare_tiles: int = 0
    """Results that must be kept while later ones are computed."""
    turns: int = 1
    """How many such stages take turns on the same cores, each with resident operands of its own."""

    def layouts(self, grid: Grid) -> list[Layout]:
        return [*self.kernel.inputs(grid), *map(self.kernel.output(grid).operand, self.operands)]

    def core_bytes(self, grid: Grid, machine: Machine) -> Count:
        results = (1 + self.spare_tiles) * self.kernel.output(grid).cells
        operands = zip(self.layouts(grid), self.streamed, strict=True)
        cells = results + sum(x.cells * (1 if streamed else self.turns) for x, streamed in operands)
        return cells * machine.dtype.itemsize + self.kernel.scratch_bytes(grid, machine)

    def cycles(self, grid: Grid, machine: Machine) -> Count:
        """To take one sample in, compute and send the result: a core does these in turn."""
        cells = self.kernel.output(grid).cells
        tail = self.sweeps * machine.sweep(cells) + self.functions * machine.function(cells)
        cycles = self.kernel.cycles(grid, machine) + tail + machine.wavelets(cells)
        for layout, streamed in zip(self.layouts(grid), self.streamed, strict=True):
            if streamed:
                arriving = machine.wavelets(math.prod(layout.shape))
                cycles = cycles + machine.wavelets(layout.cells) + machine.relayout(arriving, grid)
        return cycles


class Candidates(NamedTuple):
    shapes: tuple[Shape, ...]
    """Empty if the stage fits nowhere."""
    grids: Grid
    """Its counts are arrays, in the order of `shapes`."""
    least_bytes: int
    """What the fullest core needs in the most frugal split that the fabric has room for."""

    @property
    def fewest_cores(self) -> int:
        return int((self.grids.width * self.grids.height).min())

    def grid(self, index: int) -> Grid:
        rows, columns = (
            {dim: int(counts[index]) for dim, counts in side.items()}
            for side in (self.grids.rows, self.grids.columns)
        )
        return Grid(rows, columns)


@lru_cache(maxsize=512)
def fits(workload: Workload, machine: Machine) -> bool:
    """Whether it has any candidates. Splits in powers of two usually settle that quickly."""
    needed = workload.core_bytes(_grids_inside(workload.kernel, machine, steps=1), machine)
    memory = machine.profile.memory_bytes
    return needed.min() <= memory or bool(candidates(workload, machine).shapes)


@lru_cache(maxsize=512)
def candidates(workload: Workload, machine: Machine) -> Candidates:
    grids = _grids_inside(workload.kernel, machine, _FINEST_STEPS)
    needed = workload.core_bytes(grids, machine)
    grids = _select(grids, needed <= machine.profile.memory_bytes)
    cycles = np.ceil(workload.cycles(grids, machine))
    best = _pareto_front(grids.width, grids.height, cycles)
    sides = (column[best].tolist() for column in (grids.width, grids.height, cycles))
    return Candidates(tuple(map(Shape, *sides)), _select(grids, best), int(needed.min()))


def _grids_inside(kernel: Kernel, machine: Machine, steps: int) -> Grid:
    """The kernel's grids that fit the fabric in either orientation."""
    short, long = sorted((machine.profile.width, machine.profile.height))
    grids = _all_grids(kernel.finest_grid(), short, long, steps)
    inside = np.minimum(grids.width, grids.height) <= short
    return _select(grids, inside & kernel.allows(grids))


def _all_grids(finest: Grid, short: int, long: int, most_steps: int) -> Grid:
    for steps in range(most_steps, 0, -1):
        rows, columns = (
            _combinations([_part_counts(most, short, long, steps) for most in side.values()], long)
            for side in (finest.rows, finest.columns)
        )
        if len(rows) * len(columns) <= _MOST_GRIDS:
            break
    return Grid(
        dict(zip(finest.rows, np.repeat(rows.T, len(columns), axis=1), strict=True)),
        dict(zip(finest.columns, np.tile(columns.T, len(rows)), strict=True)),
    )


def _part_counts(extent: int, short: int, long: int, steps: int) -> list[int]:
    """Part counts in geometric steps, and near the fabric's sides. None leaves a part empty."""
    exponents = range(math.ceil(steps * math.log2(min(extent, long))))
    wanted = [short, long, *(int(2 ** (n / steps)) for n in exponents)]
    return sorted({ceil_div(extent, ceil_div(extent, count)) for count in wanted})


def _combinations(counts: list[list[int]], most: int) -> Array:
    """Every choice of one count from each list whose product is at most `most`, one to a row."""
    choices = np.stack(np.meshgrid(*counts, indexing="ij"), axis=-1).reshape(-1, len(counts))
    kept: Array = choices[choices.prod(axis=1) <= most]
    return kept


def _select(grids: Grid, which: Array) -> Grid:
    return Grid(
        {dim: counts[which] for dim, counts in grids.rows.items()},
        {dim: counts[which] for dim, counts in grids.columns.items()},
    )


def _pareto_front(widths: Array, heights: Array, cycles: Array) -> Array:
    """The candidates that are faster than all that fit inside them, in either orientation."""
    _, short = np.unique(np.minimum(widths, heights), return_inverse=True)
    _, long = np.unique(np.maximum(widths, heights), return_inverse=True)
    order = np.lexsort((cycles, long, short))
    fastest = np.full(long.max(initial=0) + 1, np.inf)
    kept = []
    for row in np.split(order, np.flatnonzero(np.diff(short[order])) + 1):
        for index in row[cycles[row] < _LEAST_GAIN * fastest[long[row]]].tolist():
            if cycles[index] < _LEAST_GAIN * fastest[long[index]]:
                np.minimum(fastest[long[index] :], cycles[index], out=fastest[long[index] :])
                kept.append(index)
    return np.array(kept, np.intp)

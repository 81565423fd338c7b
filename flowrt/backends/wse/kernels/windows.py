"""Kernels with sliding windows: the image is tiled over cores, and neighbours exchange halos."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flowrt.backends.wse import cores
from flowrt.backends.wse.kernels.base import Kernel
from flowrt.backends.wse.layout import Count, Cut, Grid, Ints, Layout, ceil_div, scatter
from flowrt.backends.wse.machine import WAVELET_BYTES, Machine
from flowrt_kernels.dtypes import FLOAT32, Array
from flowrt_kernels.ops.spatial.pooling import cells_per_window
from flowrt_kernels.ops.spatial.windows import Window

MAX_SPATIAL_AXES = 3


@dataclass(frozen=True)
class Windowed(Kernel):
    x: Ints
    window: Window

    @property
    def _image(self) -> dict[str, int]:
        """The output's spatial sizes, by the grid dimension that splits each."""
        sizes = self.window.place(self.x[2:]).output
        return dict(zip("dhw"[-len(sizes) :], sizes, strict=True))

    def _grid(self, rows: dict[str, int], columns: dict[str, int], **inner: int) -> Grid:
        if self.window.rank == 1:
            # Audio's one long axis gets a side, or it would share one with the filters.
            return Grid({"n": self.x[0], **self._image, **rows}, {**columns, **inner})
        *vertical, (across, width) = self._image.items()
        return Grid({"n": self.x[0], **dict(vertical), **rows}, {**columns, across: width, **inner})

    def _counts(self, grid: Grid) -> tuple[Count, ...]:
        return tuple(ceil_div(size, grid[dim]) for dim, size in self._image.items())

    def _input_cuts(self, grid: Grid) -> list[Cut]:
        window, before = self.window, self.window.place(self.x[2:]).before
        axes = zip(self._image, self._counts(grid), window.strides, window.spans, strict=True)
        return [
            Cut(2 + axis, dim, count * stride, before[axis], max(span - stride, 0))
            for axis, (dim, count, stride, span) in enumerate(axes)
        ]

    def _input(self, grid: Grid, channels: Sequence[Cut], fill: float = 0.0) -> Layout:
        cuts = (self._batch(grid), *channels, *self._input_cuts(grid))
        return Layout(self.x, unmerged(self.x), cuts, fill=fill)

    def _output(self, grid: Grid, count: int, channels: Sequence[Cut]) -> Layout:
        shape = (self.x[0], count, *self._image.values())
        axes = zip(self._image, self._counts(grid), strict=True)
        image = [Cut(2 + axis, dim, tile) for axis, (dim, tile) in enumerate(axes)]
        return Layout(shape, unmerged(shape), (self._batch(grid), *channels, *image))

    def _batch(self, grid: Grid) -> Cut:
        return Cut(0, "n", ceil_div(self.x[0], grid["n"]))

    def _halo_cycles(self, grid: Grid, machine: Machine) -> Count:
        layout, cycles = self.inputs(grid)[0], 0
        for cut in layout.cuts:
            if cut.halo:
                wavelets = machine.wavelets(layout.cells // layout.tile[cut.axis] * cut.halo)
                delay = ceil_div(cut.halo, cut.tile) * machine.profile.hop_cycles
                exchange = (wavelets + delay) * grid.spacing(cut.dim) + machine.profile.step_cycles
                cycles += (grid[cut.dim] > 1) * exchange
        return cycles


@dataclass(frozen=True)
class Pool(Windowed):
    average: bool = False
    """Otherwise the largest cell of each window."""
    count_padding: bool = False

    def finest_grid(self) -> Grid:
        return self._grid({"c": self.x[1]}, {"c2": self.x[1]})

    def allows(self, grid: Grid) -> Count:
        return grid["c"] * grid["c2"] <= self.x[1]

    def _channel_cuts(self, grid: Grid) -> list[Cut]:
        held = ceil_div(self.x[1], grid["c"])
        return [Cut(1, "c", held), Cut(1, "c2", ceil_div(held, grid["c2"]))]

    def inputs(self, grid: Grid) -> list[Layout]:
        return [self._input(grid, self._channel_cuts(grid), 0.0 if self.average else -np.inf)]

    def output(self, grid: Grid) -> Layout:
        return self._output(grid, self.x[1], self._channel_cuts(grid))

    def scratch_bytes(self, grid: Grid, machine: Machine) -> Count:
        divisors = math.prod(self._counts(grid))
        return self.average * (divisors + machine.narrow * self.output(grid).cells) * WAVELET_BYTES

    def cycles(self, grid: Grid, machine: Machine) -> Count:
        passes = math.prod(self.window.kernel) + self.average
        return self._halo_cycles(grid, machine) + passes * machine.sweep(self.output(grid).cells)

    def run(self, tiles: Sequence[Array], grid: Grid, machine: Machine) -> Array:
        patches = self.window.patches(tiles[0], self._counts(grid))
        leading = (slice(None),) * (grid.first_local_axis + 2)
        taps = (patches[leading + tap] for tap in np.ndindex(self.window.kernel))
        if not self.average:
            return cores.chain(taps, np.maximum)
        divisors = cells_per_window(self.window, self.x[2:], self.count_padding).astype(FLOAT32)
        held = scatter(divisors[None], self.output(grid).operand(divisors.shape), grid)
        means: Array = cores.chain(taps) / held
        return means


def unmerged(shape: Ints) -> tuple[Ints, ...]:
    return tuple((axis,) for axis in range(len(shape)))

"""Convolution, and its transpose."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flowrt.backends.wse import cores
from flowrt.backends.wse.kernels.windows import Windowed, unmerged
from flowrt.backends.wse.layout import Count, Cut, Grid, Ints, Layout, ceil_div
from flowrt.backends.wse.machine import WAVELET_BYTES, Machine
from flowrt_kernels.dtypes import Array


@dataclass(frozen=True)
class Conv(Windowed):
    """Weights stay on their cores. Inputs are broadcast along k, and sums chained along c."""

    filters: int
    groups: int = 1
    biased: bool = False

    @property
    def _weights(self) -> Ints:
        return (self.filters, self.x[1] // self.groups, *self.window.kernel)

    @property
    def multiply_adds(self) -> int:
        return self.x[0] * math.prod(self._image.values()) * math.prod(self._weights)

    def finest_grid(self) -> Grid:
        groups = {"group": self.groups}
        return self._grid({"c": self._weights[1]}, groups, k=self.filters // self.groups)

    def allows(self, grid: Grid) -> Count:
        """A core has whole groups, or a part of one."""
        return (grid["group"] == self.groups) | (grid["c"] * grid["k"] == 1)

    def _groups_each(self, grid: Grid) -> Count:
        return ceil_div(self.groups, grid["group"])

    def _channel_cuts(self, grid: Grid, axis: int, total: int, dim: str) -> list[Cut]:
        held = self._groups_each(grid) * (total // self.groups)
        return [Cut(axis, "group", held), Cut(axis, dim, ceil_div(held, grid[dim]))]

    def inputs(self, grid: Grid) -> list[Layout]:
        image = self._input(grid, self._channel_cuts(grid, 1, self.x[1], "c"))
        layouts = [image, self._filters(grid)]
        if self.biased:
            layouts.append(self.output(grid).operand((self.filters, *(1,) * self.window.rank)))
        return layouts

    def _filters(self, grid: Grid) -> Layout:
        depth = Cut(1, "c", ceil_div(self._weights[1], grid["c"]))
        cuts = (*self._channel_cuts(grid, 0, self.filters, "k"), depth)
        return Layout(self._weights, unmerged(self._weights), cuts)

    def _positions(self, grid: Grid) -> Count:
        """The number of positions in one image at which a core applies its filters."""
        return math.prod(self._counts(grid))

    def output(self, grid: Grid) -> Layout:
        return self._output(grid, self.filters, self._channel_cuts(grid, 1, self.filters, "k"))

    def scratch_bytes(self, grid: Grid, machine: Machine) -> Count:
        return machine.narrow * self.output(grid).cells * WAVELET_BYTES

    def cycles(self, grid: Grid, machine: Machine) -> Count:
        result, groups = self.output(grid), self._groups_each(grid)
        images, filters = result.tile[:2]
        depth = self._filters(grid).cells // filters
        products = (
            images * groups * machine.product(self._positions(grid), depth, filters // groups)
        )
        finish = machine.reduce(result.cells, grid, "c") + self.biased * machine.sweep(result.cells)
        return self._halo_cycles(grid, machine) + products + finish

    def run(self, tiles: Sequence[Array], grid: Grid, machine: Machine) -> Array:
        parts = zip(*(cores.each(operand, grid, "c") for operand in tiles[:2]), strict=True)
        y = cores.chain(self._convolve(x, w, grid) for x, w in parts)
        return y + tiles[2] if self.biased else y

    def _convolve(self, x: Array, w: Array, grid: Grid) -> Array:
        local, groups, counts = grid.first_local_axis, self._groups_each(grid), self._counts(grid)
        patches = self.window.patches(x, counts)
        patches = patches.reshape(*x.shape[: local + 1], groups, -1, math.prod(counts))
        filters = w.reshape(*w.shape[:local], 1, groups, -1, patches.shape[-2])
        y = cores.multiply(filters, patches)
        return y.reshape(*y.shape[: local + 1], -1, *counts)


@dataclass(frozen=True)
class ConvTranspose(Conv):
    """Each input cell on a core corresponds to `stride` cells of that core's output tile.

    The halo holds the preceding input cells whose windows reach into that tile.
    """

    result: Ints = ()
    """The output's spatial shape."""

    @property
    def kind(self) -> str:
        return "Conv"

    @property
    def _image(self) -> dict[str, int]:
        """How many strides cover the output, with the padding that is cropped from its start."""
        axes = zip(self.result, self.window.pads, self.window.strides, strict=False)
        sizes = [ceil_div(size + before, stride) for size, before, stride in axes]
        return dict(zip("dhw"[-len(sizes) :], sizes, strict=True))

    @property
    def _halos(self) -> Ints:
        axes = zip(self.window.spans, self.window.strides, strict=True)
        return tuple((span - 1) // stride for span, stride in axes)

    @property
    def multiply_adds(self) -> int:
        return self.x[0] * math.prod(self.x[2:]) * math.prod(self._weights)

    def _input_cuts(self, grid: Grid) -> list[Cut]:
        axes = enumerate(zip(self._image, self._counts(grid), self._halos, strict=True))
        return [Cut(2 + axis, dim, count, halo, halo) for axis, (dim, count, halo) in axes]

    def _filters(self, grid: Grid) -> Layout:
        shape = (self.x[1], self.filters // self.groups, *self.window.kernel)
        own = Cut(1, "k", ceil_div(shape[1], grid["k"]))
        return Layout(shape, unmerged(shape), (*self._channel_cuts(grid, 0, self.x[1], "c"), own))

    def output(self, grid: Grid) -> Layout:
        window, shape = self.window, (self.x[0], self.filters, *self.result)
        image = [
            Cut(2 + axis, dim, count * window.strides[axis], window.pads[axis])
            for axis, (dim, count) in enumerate(zip(self._image, self._counts(grid), strict=True))
        ]
        channels = self._channel_cuts(grid, 1, self.filters, "k")
        return Layout(shape, unmerged(shape), (self._batch(grid), *channels, *image))

    def _positions(self, grid: Grid) -> Count:
        return math.prod(self.inputs(grid)[0].tile[2:])

    def _convolve(self, x: Array, w: Array, grid: Grid) -> Array:
        window, local, groups = self.window, grid.first_local_axis, self._groups_each(grid)
        held = x.shape[local + 2 :]
        cells = x.reshape(*x.shape[: local + 1], groups, -1, math.prod(held))
        filters = w.reshape(*w.shape[:local], 1, groups, cells.shape[-2], -1).swapaxes(-1, -2)
        patches = cores.multiply(filters, cells)
        patches = patches.reshape(*patches.shape[: local + 1], -1, *window.kernel, *held)
        axes = zip(self._halos, held, window.strides, strict=True)
        own = [slice(halo * stride, count * stride) for halo, count, stride in axes]
        reach = [max(part.stop, end) for part, end in zip(own, window.reach(held), strict=True)]
        y = np.zeros((*patches.shape[: local + 2], *reach), patches.dtype)
        window.add_patches(y, patches)
        return y[(slice(None),) * (local + 2) + tuple(own)]

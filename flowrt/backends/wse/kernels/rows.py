"""Kernels that see a tensor as rows: softmax, normalization, reductions and elementwise work.

Rows are distributed over two grid dimensions, and each row's cells over a third.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from flowrt.backends.wse import cores
from flowrt.backends.wse.kernels.base import Kernel
from flowrt.backends.wse.layout import Count, Grid, Ints, Layout, even_layout
from flowrt.backends.wse.machine import WAVELET_BYTES, Machine
from flowrt_kernels.dtypes import Array

_ROW_DIMS = "rows rows2"


@dataclass(frozen=True)
class _Rows(Kernel):
    shape: Ints
    axes: Ints
    """The axes that make up one row."""

    @property
    def _length(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes)

    @property
    def _count(self) -> int:
        return math.prod(self.shape) // self._length

    def finest_grid(self) -> Grid:
        return Grid({"rows": self._count}, {"rows2": self._count, "cells": self._length})

    def allows(self, grid: Grid) -> Count:
        return grid["rows"] * grid["rows2"] <= self._count

    def _layout(self, grid: Grid) -> Layout:
        others = tuple(axis for axis in range(len(self.shape)) if axis not in self.axes)
        return even_layout(self.shape, (others, self.axes), grid, _ROW_DIMS, "cells")

    def inputs(self, grid: Grid) -> list[Layout]:
        return [self._layout(grid)]

    def output(self, grid: Grid) -> Layout:
        return self._layout(grid)

    def scratch_bytes(self, grid: Grid, machine: Machine) -> Count:
        return 2 * self._layout(grid).tile[0] * WAVELET_BYTES

    def _cycles(self, grid: Grid, machine: Machine, *, passes: int, all_reduces: int) -> Count:
        """The cost of `passes` over the cells, `all_reduces` along a row, and one division."""
        rows, cells = self._layout(grid).tile
        totals = all_reduces * machine.all_reduce(rows, grid, "cells")
        return passes * machine.sweep(rows * cells, rows) + totals + machine.function(rows)

    def _total(self, tiles: Array, grid: Grid) -> Array:
        return cores.reduce_rows(self._masked(tiles, grid, 0.0), grid, "cells")

    def _max(self, tiles: Array, grid: Grid) -> Array:
        return cores.reduce_rows(self._masked(tiles, grid, -np.inf), grid, "cells", np.maximum)

    def _mean(self, tiles: Array, grid: Grid) -> Array:
        """Clamped to the row's range, so that the mean of a constant row is exact."""
        mean = self._total(tiles, grid) / self._length
        return mean.clip(-self._max(-tiles, grid), self._max(tiles, grid))

    def _rescaled(self, tiles: Array, grid: Grid, least: float = 0.0) -> tuple[Array, Array]:
        """`tiles / 2**e` and each row's `e`, such that sums and squares stay in range."""
        peaks = self._max(np.where(np.isfinite(tiles), np.abs(tiles), 0), grid)
        exponent = np.frexp(np.maximum(peaks, least))[1]
        return np.ldexp(tiles, -exponent), exponent

    def _masked(self, tiles: Array, grid: Grid, neutral: float) -> Array:
        return np.where(cores.positions(tiles, grid, "cells") < self._length, tiles, neutral)


@dataclass(frozen=True)
class Elementwise(_Rows):
    """Only lays the tensor out. The stage's `tail` does the arithmetic, as after any kernel."""

    def inputs(self, grid: Grid) -> list[Layout]:
        return []

    def scratch_bytes(self, grid: Grid, machine: Machine) -> Count:
        return 0

    def cycles(self, grid: Grid, machine: Machine) -> Count:
        return 0.0

    def run(self, tiles: Sequence[Array], grid: Grid, machine: Machine) -> Array:
        return np.empty(0, np.float32)


@dataclass(frozen=True)
class Softmax(_Rows):
    logarithm: bool = False

    def cycles(self, grid: Grid, machine: Machine) -> Count:
        exponentials = machine.function(self._layout(grid).cells)
        return exponentials + self._cycles(grid, machine, passes=4, all_reduces=2)

    def run(self, tiles: Sequence[Array], grid: Grid, machine: Machine) -> Array:
        shifted = tiles[0] - self._max(tiles[0], grid)
        weights = np.exp(shifted)
        total = self._total(weights, grid)
        y: Array = shifted - np.log(total) if self.logarithm else weights / total
        return y


@dataclass(frozen=True)
class Norm(_Rows):
    """Gives each row a mean square of one, then applies a scale and perhaps a bias."""

    parameters: tuple[Ints, ...]
    """The shapes of the scale and the bias, as they broadcast."""
    epsilon: float
    centred: bool

    def inputs(self, grid: Grid) -> list[Layout]:
        layout = self._layout(grid)
        return [layout, *map(layout.operand, self.parameters)]

    def cycles(self, grid: Grid, machine: Machine) -> Count:
        passes = 3 + 2 * self.centred + len(self.parameters)
        return self._cycles(grid, machine, passes=passes, all_reduces=1 + self.centred)

    def run(self, tiles: Sequence[Array], grid: Grid, machine: Machine) -> Array:
        x, scale, *bias = tiles
        x, exponent = self._rescaled(x, grid, math.sqrt(abs(self.epsilon)))
        if self.centred:
            x = x - self._mean(x, grid)
            # Centre again: the rounding error of a large mean can exceed a small spread.
            x -= self._total(x, grid) / self._length
        epsilon = np.ldexp(np.float32(self.epsilon), -2 * exponent)
        root = np.sqrt(self._total(x * x, grid) / self._length + epsilon)
        y: Array = x / np.where(root == 0, 1, root) * scale
        return y + bias[0] if bias else y


Reduction = Literal["sum", "mean", "max", "min", "length"]


@dataclass(frozen=True)
class Reduce(_Rows):
    reduction: Reduction
    result: Ints
    """The output's shape, with or without the reduced axes."""

    def output(self, grid: Grid) -> Layout:
        return even_layout(self.result, (tuple(range(len(self.result))), ()), grid, _ROW_DIMS, "")

    def cycles(self, grid: Grid, machine: Machine) -> Count:
        chain = machine.reduce(self.output(grid).cells, grid, "cells")
        return chain + self._cycles(grid, machine, passes=1, all_reduces=0)

    def run(self, tiles: Sequence[Array], grid: Grid, machine: Machine) -> Array:
        if self.reduction == "max":
            return self._max(tiles[0], grid)
        if self.reduction == "min":
            return -self._max(-tiles[0], grid)
        x, exponent = self._rescaled(tiles[0], grid)
        match self.reduction:
            case "sum":
                y = self._total(x, grid)
            case "mean":
                y = self._mean(x, grid)
            case "length":
                y = np.sqrt(self._total(x * x, grid))
        return np.asarray(np.ldexp(y, exponent))

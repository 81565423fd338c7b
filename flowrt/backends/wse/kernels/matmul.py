"""Matrix products by SUMMA: panels are broadcast along rows and columns, and sums stay in place.

A deep product is also cut into layers along its depth. Each layer is a SUMMA grid of its own,
and a chain adds their results.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flowrt.backends.wse import cores
from flowrt.backends.wse.kernels.base import Kernel
from flowrt.backends.wse.layout import Count, Grid, Ints, Layout, along, ceil_div, even_layout
from flowrt.backends.wse.machine import WAVELET_BYTES, Machine
from flowrt_kernels.dtypes import Array


@dataclass(frozen=True)
class MatMul(Kernel):
    """alpha * a @ b + beta * addend, with NumPy's rules for vectors and stacks of matrices."""

    a: Ints
    b: Ints
    addend: Ints | None = None
    transpose_a: bool = False
    transpose_b: bool = False
    alpha: float = 1.0
    beta: float = 1.0

    @property
    def _stack(self) -> Ints:
        """The products' leading axes. Against a single matrix, those of `a` are just more rows."""
        return np.broadcast_shapes(self.a[:-2], self.b[:-2]) if len(self.b) > 2 else ()

    @property
    def _rows(self) -> Ints:
        if self.transpose_a:
            return self.a[1:]
        return self.a[-2:-1] if self._stack else self.a[:-1]

    @property
    def _depth(self) -> int:
        return self.a[0 if self.transpose_a else -1]

    @property
    def _columns(self) -> Ints:
        return self.b[:1] if self.transpose_b else self.b[1:][-1:]

    @property
    def multiply_adds(self) -> int:
        return math.prod(self._stack + self._rows + self._columns) * self._depth

    def finest_grid(self) -> Grid:
        rows = {"stack": math.prod(self._stack), "depth": self._depth, "m": math.prod(self._rows)}
        return Grid(rows, {"n": math.prod(self._columns)})

    def inputs(self, grid: Grid) -> list[Layout]:
        depth = (self._depth,)
        a = self._factor(self.a, self._rows, depth, self.transpose_a, grid, "m", "depth n")
        b = self._factor(self.b, depth, self._columns, self.transpose_b, grid, "depth m", "n")
        return [a, b] if self.addend is None else [a, b, self.output(grid).operand(self.addend)]

    def _factor(
        self, own: Ints, rows: Ints, columns: Ints, transposed: bool, grid: Grid, *dims: str
    ) -> Layout:
        if transposed:
            return even_layout(own, ((), (1,), (0,)), grid, "stack", *dims)
        shape = self._stack + rows + columns
        given = (1,) * (len(shape) - len(own)) + own
        return even_layout(
            shape, _axis_groups(self._stack, rows, columns), grid, "stack", *dims, given=given
        )

    def output(self, grid: Grid) -> Layout:
        parts = self._stack, self._rows, self._columns
        return even_layout(sum(parts, ()), _axis_groups(*parts), grid, "stack", "m", "n")

    def _panels(self, grid: Grid) -> tuple[Count, Count]:
        """How many steps a layer takes, and how deep each step's panels are."""
        layer = ceil_div(self._depth, grid["depth"])
        deep = ceil_div(layer, np.minimum(grid["m"], grid["n"]))
        return ceil_div(layer, deep), deep

    def _received(self, grid: Grid) -> Count:
        """The cells of the panels that a core gets from others in one step."""
        _, rows, columns = self.output(grid).tile
        return self._panels(grid)[1] * (rows * (grid["n"] > 1) + columns * (grid["m"] > 1))

    def scratch_bytes(self, grid: Grid, machine: Machine) -> Count:
        _, rows, columns = self.output(grid).tile
        # A result that is finished in one step needs float32 sums for only one vector at a time.
        unfinished = (self._panels(grid)[0] > 1) | (grid["depth"] > 1)
        sums = np.where(unfinished, self.output(grid).cells, np.maximum(rows, columns))
        return self._received(grid) * machine.dtype.itemsize + machine.narrow * sums * WAVELET_BYTES

    def cycles(self, grid: Grid, machine: Machine) -> Count:
        result = self.output(grid)
        stack, rows, columns = result.tile
        steps, deep = self._panels(grid)
        step = machine.product(rows, deep, columns) + machine.wavelets(self._received(grid))
        # Broadcasts are pipelined on a link, so only the first one's latency counts.
        latency = machine.broadcast(0, grid, "m") + machine.broadcast(0, grid, "n")
        passes = (self.alpha != 1) + (self.addend is not None)
        finish = machine.reduce(result.cells, grid, "depth") + passes * machine.sweep(result.cells)
        return steps * (stack * step + machine.profile.step_cycles) + latency + finish

    def run(self, tiles: Sequence[Array], grid: Grid, machine: Machine) -> Array:
        layers = zip(*(cores.each(factor, grid, "depth") for factor in tiles[:2]), strict=True)
        y = cores.chain(self._summa(a, b, grid) for a, b in layers)
        if self.alpha != 1:
            y *= np.float32(self.alpha)
        return y if self.addend is None else y + np.float32(self.beta) * tiles[2]

    def _summa(self, a: Array, b: Array, grid: Grid) -> Array:
        layer = ceil_div(self._depth, grid["depth"])
        deep = int(self._panels(grid)[1])
        spans = [(start, min(start + deep, layer)) for start in range(0, layer, deep)]
        return cores.chain(
            cores.multiply(
                _broadcast_panel(a, grid.axis("n"), a.ndim - 1, *span),
                _broadcast_panel(b, grid.axis("m"), b.ndim - 2, *span),
            )
            for span in spans
        )


def _broadcast_panel(tiles: Array, owners: int, depth: int, start: int, stop: int) -> Array:
    """The cores along the axis `owners` that hold depths `start` to `stop` send them to all."""
    held = tiles.shape[depth]
    first, end = start // held, ceil_div(stop, held)
    pieces = np.moveaxis(along(tiles, owners, first, end), owners, depth - 1)
    joined = pieces.reshape(*pieces.shape[: depth - 1], -1, *pieces.shape[depth + 1 :])
    return along(np.expand_dims(joined, owners), depth, start - first * held, stop - first * held)


def _axis_groups(*parts: Ints) -> tuple[Ints, ...]:
    """The axes that each part takes when they are laid end to end."""
    axes = iter(range(sum(map(len, parts))))
    return tuple(tuple(next(axes) for _ in part) for part in parts)

"""Attention, split over heads, queries and keys. Splitting the keys costs three reductions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flowrt.backends.wse import cores
from flowrt.backends.wse.kernels.base import Kernel
from flowrt.backends.wse.layout import Count, Grid, Ints, Layout, even_layout
from flowrt.backends.wse.machine import WAVELET_BYTES, Machine
from flowrt_kernels.dtypes import Array

_AXES = ((0,), (1,), (2,), (3,))
_GROUPED_AXES = ((0,), (1, 2), (3,), (4,))


@dataclass(frozen=True)
class Attention(Kernel):
    """softmax(scale * q @ k^T + bias) @ v, on [batch, head, position, feature]."""

    q: Ints
    k: Ints
    v: Ints
    bias: Ints | None
    scale: float
    hides: bool = False
    """As in ONNX's Attention: a bias of -inf hides a key, and a query that sees none gives 0."""
    boolean: bool = False
    """The bias is a mask instead, which is true for the keys that may be seen."""
    causal: bool = False

    @property
    def _heads(self) -> Ints:
        batch, heads = zip(self.q[:2], self.k[:2], self.v[:2], strict=True)
        return max(batch), max(heads)

    @property
    def multiply_adds(self) -> int:
        batch, heads = self._heads
        return batch * heads * self.q[2] * self.k[2] * (self.q[3] + self.v[3])

    def finest_grid(self) -> Grid:
        batch, heads = self._heads
        return Grid({"n": batch, "query": self.q[2]}, {"head": heads, "key": self.k[2]})

    def _layout(self, grid: Grid, shape: Ints, rows: str, columns: str = "") -> Layout:
        return even_layout(self._heads + shape[2:], _AXES, grid, "n", "head", rows, columns)

    def _factor(self, grid: Grid, shape: Ints, rows: str) -> Layout:
        """Grouped-query attention: a key or value head serves consecutive query heads."""
        batch, heads = self._heads
        full, given = (batch, shape[1], heads // shape[1], *shape[2:]), (*shape[:2], 1, *shape[2:])
        return even_layout(full, _GROUPED_AXES, grid, "n", "head", rows, "", given=given)

    def _scores(self, grid: Grid) -> Layout:
        return self._layout(grid, (*self._heads, self.q[2], self.k[2]), "query", "key")

    def inputs(self, grid: Grid) -> list[Layout]:
        layouts = [self._factor(grid, self.q, "query")]
        layouts += [self._factor(grid, shape, "key") for shape in (self.k, self.v)]
        return layouts if self.bias is None else [*layouts, self._scores(grid).operand(self.bias)]

    def output(self, grid: Grid) -> Layout:
        return self._layout(grid, (*self._heads, self.q[2], self.v[3]), "query")

    def scratch_bytes(self, grid: Grid, machine: Machine) -> Count:
        sums = self._scores(grid).cells + machine.narrow * self.output(grid).cells
        return sums * WAVELET_BYTES

    def cycles(self, grid: Grid, machine: Machine) -> Count:
        scores = self._scores(grid)
        batch, heads, queries, keys = scores.tile
        products = machine.product(queries, self.q[3], keys)
        products += machine.product(queries, keys, self.v[3])
        rows = batch * heads * queries
        passes = 5 + (self.bias is not None) + self.causal
        softmax = passes * machine.sweep(scores.cells, rows) + machine.function(scores.cells + rows)
        chains = 2 * machine.all_reduce(rows, grid, "key")
        chains += machine.reduce(self.output(grid).cells, grid, "key")
        return batch * heads * products + softmax + chains

    def run(self, tiles: Sequence[Array], grid: Grid, machine: Machine) -> Array:
        q, k, v = tiles[:3]
        scores = cores.multiply(q, k.swapaxes(-1, -2)) * np.float32(self.scale)
        scores = self._masked(scores, tiles[3] if self.bias is not None else None, grid)
        peaks = cores.reduce_rows(scores, grid, "key", np.maximum)
        weights = np.exp(scores - peaks)
        weights = machine.round(weights / cores.reduce_rows(weights, grid, "key"))
        if self.hides:
            weights = np.where(peaks == -np.inf, 0, weights)
        parts = zip(cores.each(weights, grid, "key"), cores.each(v, grid, "key"), strict=True)
        return cores.chain(cores.multiply(*part) for part in parts)

    def _masked(self, scores: Array, bias: Array | None, grid: Grid) -> Array:
        keys = cores.positions(scores, grid, "key")
        seen = keys < self.k[2]
        if self.causal:
            seen = seen & (keys <= cores.positions(scores, grid, "query", axis=-2))
        if bias is not None and self.hides:
            seen = seen & (bias != (0 if self.boolean else -np.inf))
        return np.where(seen, scores if bias is None or self.boolean else scores + bias, -np.inf)

"""Attention, split over heads, queries and keys. Splitting the keys costs three reductions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from flowrt.backends.wse import cores
from flowrt.backends.wse.kernels.base import Kernel
from flowrt.backends.wse.layout import Count, Grid, Ints, Layout, even_layout, scatter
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
    _key_dims: ClassVar[str] = "key"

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
        return self._layout(grid, (*self._heads, self.q[2], self.k[2]), "query", self._key_dims)

    def inputs(self, grid: Grid) -> list[Layout]:
        layouts = [self._factor(grid, self.q, "query")]
        layouts += [self._factor(grid, shape, self._key_dims) for shape in (self.k, self.v)]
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
        chains = sum(
            2 * machine.all_reduce(rows, grid, dim)
            + machine.reduce(self.output(grid).cells, grid, dim)
            for dim in self._key_dims.split()
        )
        return batch * heads * products + softmax + chains

    def run(self, tiles: Sequence[Array], grid: Grid, machine: Machine) -> Array:
        q, k, v = tiles[:3]
        scores = cores.multiply(q, k.swapaxes(-1, -2)) * np.float32(self.scale)
        scores = self._masked(scores, tiles[3] if self.bias is not None else None, grid)
        peaks = self._over_keys(scores, grid, np.maximum)
        weights = np.exp(scores - peaks)
        weights = machine.round(weights / self._over_keys(weights, grid, np.add))
        if self.hides:
            weights = np.where(peaks == -np.inf, 0, weights)
        return _weighted_sum(weights, v, grid, self._key_dims.split())

    def _over_keys(self, tiles: Array, grid: Grid, combine: np.ufunc) -> Array:
        for dim in self._key_dims.split():
            tiles = cores.reduce_rows(tiles, grid, dim, combine)
        return tiles

    def _masked(self, scores: Array, bias: Array | None, grid: Grid) -> Array:
        keys = cores.positions(scores, grid, "key")
        seen = keys < self.k[2]
        if self.causal:
            seen = seen & (keys <= cores.positions(scores, grid, "query", axis=-2))
        if bias is not None and self.hides:
            seen = seen & (bias != (0 if self.boolean else -np.inf))
        return np.where(seen, scores if bias is None or self.boolean else scores + bias, -np.inf)


@dataclass(frozen=True)
class CachedAttention(Attention):
    """Attention to a cache of shapes `k` and `v`, and to the keys and values of `new` tokens.

    With few queries the keys are all that can be split, so they spread over both sides of the
    rectangle. The new tokens go to all those cores, as the queries do, so whichever has room can
    keep them. One core counts them.
    """

    new: int = 1
    _key_dims: ClassVar[str] = "key key2"

    @property
    def kind(self) -> str:
        return "Attention"

    @property
    def multiply_adds(self) -> int:
        return super().multiply_adds // self.k[2] * (self.k[2] + self.new)

    def finest_grid(self) -> Grid:
        (batch, heads), keys = self._heads, self.k[2]
        return Grid({"n": batch, "query": self.q[2], "key": keys}, {"head": heads, "key2": keys})

    def allows(self, grid: Grid) -> Count:
        return grid["key"] * grid["key2"] <= self.k[2]

    def _scores(self, grid: Grid) -> Layout:
        scores = super()._scores(grid)
        return replace(scores, cuts=(*scores.cuts[:-1], scores.cuts[-1]._replace(halo=self.new)))

    def inputs(self, grid: Grid) -> list[Layout]:
        q, *cache = super().inputs(grid)
        new = [self._factor(grid, (*x[:2], self.new, x[3]), "") for x in (self.k, self.v)]
        return [q, *new, *cache]

    def run(self, tiles: Sequence[Array], grid: Grid, machine: Machine) -> Array:
        q, new_k, new_v, k, v = tiles
        return super().run([q, _appended(k, new_k), _appended(v, new_v)], grid, machine)

    def _masked(self, scores: Array, bias: Array | None, grid: Grid) -> Array:
        keys = super()._scores(grid).operand(self.k[2:3])
        cached = scatter(np.ones((1, self.k[2]), bool), keys, grid)
        first = [cores.positions(scores[..., :1], grid, dim) == 0 for dim in ("key", "key2")]
        old, new = np.split(scores, [-self.new], axis=-1)
        parts = np.where(cached, old, -np.inf), np.where(first[0] & first[1], new, -np.inf)
        return np.concatenate(parts, axis=-1)


def _weighted_sum(weights: Array, v: Array, grid: Grid, dims: Sequence[str]) -> Array:
    if not dims:
        return cores.multiply(weights, v)
    parts = zip(cores.each(weights, grid, dims[0]), cores.each(v, grid, dims[0]), strict=True)
    return cores.chain(_weighted_sum(*part, grid, dims[1:]) for part in parts)


def _appended(cache: Array, new: Array) -> Array:
    leading = np.broadcast_shapes(cache.shape[:-2], new.shape[:-2])
    return np.concatenate([np.broadcast_to(x, leading + x.shape[-2:]) for x in (cache, new)], -2)

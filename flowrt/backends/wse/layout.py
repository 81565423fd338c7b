"""How a tensor's elements, called cells, are tiled over a rectangle of cores.

Tiles are one array, [sample, *grid dimensions, *local axes]. A grid dimension of length 1 means
that all cores along it hold the same tile, as after a broadcast.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from flowrt_kernels.dtypes import Array
from flowrt_kernels.locks import cached_property

Ints: TypeAlias = tuple[int, ...]
# A number, or an array with a number for each candidate grid: one formula costs them all.
Count: TypeAlias = Any


def ceil_div(total: Count, parts: Count) -> Count:
    return -(-total // parts)


@dataclass(frozen=True)
class Grid:
    """A rectangle of cores. Each side is a product of named dimensions, outermost first."""

    rows: Mapping[str, Count]
    columns: Mapping[str, Count]

    @cached_property
    def counts(self) -> dict[str, Count]:
        return {**self.rows, **self.columns}

    def __getitem__(self, dim: str) -> Count:
        return self.counts[dim]

    @cached_property
    def height(self) -> Count:
        return math.prod(self.rows.values())

    @cached_property
    def width(self) -> Count:
        return math.prod(self.columns.values())

    @property
    def first_local_axis(self) -> int:
        return 1 + len(self.counts)

    def axis(self, dim: str) -> int:
        """The dimension's axis in an array of tiles."""
        return 1 + list(self.counts).index(dim)

    def spacing(self, dim: str) -> Count:
        """The hops between neighbours along `dim`, which is also how many flows share a link."""
        side = self.rows if dim in self.rows else self.columns
        return math.prod(list(side.values())[list(side).index(dim) + 1 :])

    def __str__(self) -> str:
        def split(side: Mapping[str, Count]) -> str:
            return " x ".join(f"{count} {dim}" for dim, count in side.items() if count > 1) or "1"

        return f"({split(self.rows)}) by ({split(self.columns)})"


class Cut(NamedTuple):
    """Core `i` along `dim` owns `tile` cells of a local axis, from `i * tile - lead`."""

    axis: int
    dim: str
    tile: Count
    lead: int = 0
    halo: int = 0
    """How many further cells it gets from the cores that follow it."""


@dataclass(frozen=True)
class Layout:
    shape: Ints
    """The tensor's shape, after any broadcasting."""
    groups: tuple[Ints, ...]
    """For each local axis, the tensor's axes that are merged into it."""
    cuts: tuple[Cut, ...]
    given: Ints | None = None
    """The shape to read the tensor as, before it is broadcast to `shape`."""
    fill: float = 0.0
    """What cells beyond the tensor hold."""

    @property
    def lengths(self) -> list[int]:
        return merged(self.shape, self.groups)

    @cached_property
    def tile(self) -> list[Count]:
        """The shape that one core holds, halos included."""
        tile = self.lengths
        for cut in self.cuts:
            tile[cut.axis] = cut.tile + cut.halo
        return tile

    @cached_property
    def cells(self) -> Count:
        return math.prod(self.tile)

    def operand(self, shape: Ints) -> Layout:
        """The layout of a tensor that broadcasts to this one, with each cell on the same core."""
        given = (1,) * (len(self.shape) - len(shape)) + shape
        varying = [index for index, n in enumerate(merged(given, self.groups)) if n > 1]
        full = {axis for index in varying for axis in self.groups[index]}
        spread = tuple(size if axis in full else 1 for axis, size in enumerate(self.shape))
        return Layout(spread, self.groups, tuple(c for c in self.cuts if c.axis in varying), given)


def merged(shape: Ints, groups: Iterable[Ints]) -> list[int]:
    return [math.prod(shape[axis] for axis in group) for group in groups]


def even_layout(
    shape: Ints, groups: tuple[Ints, ...], grid: Grid, *dims: str, given: Ints | None = None
) -> Layout:
    """Split each local axis evenly over the grid dimensions in its string: "a b", or ""."""
    cuts = []
    for axis, (length, names) in enumerate(zip(merged(shape, groups), dims, strict=True)):
        for dim in names.split():
            length = ceil_div(length, grid[dim])
            cuts.append(Cut(axis, dim, length))
    return Layout(shape, groups, tuple(cuts), given)


def scatter(samples: Array, layout: Layout, grid: Grid) -> Array:
    """The tiles of a tensor, whose first axis counts samples."""
    count = len(samples)
    x = samples.reshape(count, *(layout.given or layout.shape))
    x = np.broadcast_to(x, (count, *layout.shape)).transpose(_order(layout))
    x = x.reshape(count, *(1,) * len(grid.counts), *layout.lengths)
    for cut in layout.cuts:
        local = grid.first_local_axis + cut.axis
        # The last core has no neighbour, so its halo arrives with the input, as further tiles.
        parts = grid[cut.dim] + ceil_div(cut.halo, cut.tile)
        x = _fit(x, local, cut.lead, parts * cut.tile, layout.fill)
        x = x.reshape(*x.shape[:local], parts, cut.tile, *x.shape[local + 1 :])
        x = x.swapaxes(grid.axis(cut.dim), local).squeeze(local)
    for cut in layout.cuts:
        if cut.halo:
            x = _with_halo(x, cut, grid)
    return x


def gather(tiles: Array, layout: Layout, grid: Grid) -> Array:
    """The tensor that the tiles hold. The layout has no halos."""
    lengths, before = layout.lengths, []
    for cut in layout.cuts:
        before.append(lengths[cut.axis])
        lengths[cut.axis] = cut.tile
    x = tiles
    for cut, length in reversed(list(zip(layout.cuts, before, strict=True))):
        local = grid.first_local_axis + cut.axis
        x = np.expand_dims(x, local).swapaxes(grid.axis(cut.dim), local)
        x = x.reshape(*x.shape[:local], -1, *x.shape[local + 2 :])
        x = along(x, local, cut.lead, cut.lead + length)
    order = _order(layout)
    x = x.reshape(len(x), *(layout.shape[axis - 1] for axis in order[1:]))
    return x.transpose(np.argsort(order))


def along(x: Array, axis: int, start: int, stop: int) -> Array:
    return x[(slice(None),) * axis + (slice(start, stop),)]


def from_neighbour(tiles: Array, cut: Cut, grid: Grid, hops: int) -> Array:
    """What each core receives from the one that is `hops` further along the cut."""
    theirs = along(tiles, grid.axis(cut.dim), hops, hops + grid[cut.dim])
    return along(theirs, grid.first_local_axis + cut.axis, 0, cut.halo - (hops - 1) * cut.tile)


def _with_halo(tiles: Array, cut: Cut, grid: Grid) -> Array:
    own = along(tiles, grid.axis(cut.dim), 0, grid[cut.dim])
    reach = range(1, ceil_div(cut.halo, cut.tile) + 1)
    received = [from_neighbour(tiles, cut, grid, hops) for hops in reach]
    return np.concatenate([own, *received], axis=grid.first_local_axis + cut.axis)


def _order(layout: Layout) -> list[int]:
    return [0, *(axis + 1 for group in layout.groups for axis in group)]


def _fit(x: Array, axis: int, lead: int, length: int, fill: float) -> Array:
    """`x` after `lead` cells of padding, padded or cropped to `length` along the axis."""
    kept = along(x, axis, 0, max(length - lead, 0))
    if kept.shape[axis] == length:
        return kept
    fitted = np.full((*x.shape[:axis], length, *x.shape[axis + 1 :]), fill, x.dtype)
    along(fitted, axis, lead, lead + kept.shape[axis])[...] = kept
    return fitted

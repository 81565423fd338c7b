"""Simulates the operations that all cores of a rectangle perform at once, on arrays of tiles."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from flowrt.backends.wse.layout import Grid, along
from flowrt_kernels.dtypes import Array
from flowrt_kernels.locks import kernel_lock
from flowrt_kernels.ops.common.summation import plain_sum


def multiply(a: Array, b: Array) -> Array:
    """Each core's own matrix product, over the last two axes.

    Cores that share a tile are stacked into one product, which is far quicker than a call each.
    """
    leading = range(a.ndim - 2)
    only_a = [axis for axis in leading if b.shape[axis] == 1]
    only_b = [axis for axis in leading if a.shape[axis] == 1 < b.shape[axis]]
    both = [axis for axis in leading if axis not in only_a + only_b]
    rows, columns = a.ndim - 2, a.ndim - 1
    stacks, depth = math.prod(a.shape[axis] for axis in both), a.shape[-1]
    left = a.transpose(*both, *only_b, *only_a, rows, columns).reshape(stacks, -1, depth)
    right = b.transpose(*both, *only_a, rows, *only_b, columns).reshape(stacks, depth, -1)
    from_a, from_b = [*both, *only_a, rows], [*only_b, columns]
    shape = [a.shape[axis] for axis in from_a] + [b.shape[axis] for axis in from_b]
    with kernel_lock():
        product: Array = (left @ right).reshape(shape).transpose(np.argsort(from_a + from_b))
    return product


def each(tiles: Array, grid: Grid, dim: str) -> Iterator[Array]:
    """The tiles at each place along `dim` in turn."""
    axis = grid.axis(dim)
    for place in range(grid[dim]):
        yield tiles if tiles.shape[axis] == 1 else along(tiles, axis, place, place + 1)


def chain(parts: Iterable[Array], combine: np.ufunc = np.add) -> Array:
    """An ordered reduction: each core combines its part with what the one before it sends."""
    remaining = iter(parts)
    total = next(remaining).copy(order="K")
    for part in remaining:
        combine(total, part, out=total)
    return total


def reduce_rows(tiles: Array, grid: Grid, dim: str, combine: np.ufunc = np.add) -> Array:
    """Reduce the last axis on each core, then along `dim`. All those cores get the result."""
    own = plain_sum(tiles, (-1,)) if combine is np.add else combine.reduce(tiles, -1, keepdims=True)
    return chain(each(own, grid, dim), combine)


def positions(tiles: Array, grid: Grid, dim: str, axis: int = -1) -> Array:
    """Each cell's index in the whole tensor, along a local axis that `dim` alone splits."""
    shape = [1] * tiles.ndim
    shape[grid.axis(dim)], shape[axis] = grid[dim], tiles.shape[axis]
    return np.arange(math.prod(shape)).reshape(shape)

"""Routes between rectangles, with a color for each and the load on every link.

One link carries a wavelet a cycle, which is far too little for a tensor. So a route is a bundle
of L-shaped paths, from the cores on one rectangle's diagonal to those on the other's. Between
thin rectangles those paths crowd into a few rows or columns, and then they detour over more.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flowrt.backends.wse.layout import ceil_div
from flowrt.backends.wse.profile import Profile
from flowrt_kernels.dtypes import Array

# The host's traffic takes turns on one color each way. The next four are for use inside kernels.
FROM_HOST, TO_HOST = 0, 1
KERNEL_COLORS = range(2, 6)
_MIN_WAVELETS_PER_PATH = 64
_DETOUR_TRACKS = (4, 16, 64, 256, 1024)
_STEPS = {"east": (1, 0), "west": (-1, 0), "north": (0, 1), "south": (0, -1)}
_DIRECTIONS = tuple(_STEPS)


class Rectangle(NamedTuple):
    x: int
    y: int
    width: int
    height: int


@dataclass(frozen=True, eq=False)
class Route:
    color: int
    paths: Array
    """[path, (start, one or two turns, end), (x, y)]"""
    path_wavelets: int
    peak_wavelets: int
    """The load on its busiest link, which several of its paths may share."""

    @property
    def hops(self) -> int:
        return int(np.abs(np.diff(self.paths, axis=1)).sum(axis=(1, 2)).max())

    def uses(self, link: "Link") -> bool:
        here, step = np.array([link.x, link.y]), _STEPS[link.direction]
        starts, ends = self.paths[:, :-1], self.paths[:, 1:]
        heading = (np.sign(ends - starts) == step).all(axis=-1)
        low, high = np.minimum(starts, ends - step), np.maximum(starts, ends - step)
        return bool((heading & ((low <= here) & (here <= high)).all(axis=-1)).any())


class Link(NamedTuple):
    x: int
    y: int
    direction: str
    wavelets: int

    def __str__(self) -> str:
        return f"the link {self.direction} from core ({self.x}, {self.y})"


class OutOfColorsError(Exception):
    """No route between two rectangles has a color that is free on all its links."""


class _Option(NamedTuple):
    peak: int
    color: int
    paths: Array


class Router:
    """The links of one epoch. Routes detour to keep each link's load within `budget` wavelets."""

    def __init__(self, profile: Profile, budget: float = math.inf) -> None:
        self._profile = profile
        self._budget = budget
        self._shape = (len(_DIRECTIONS), profile.height, profile.width)
        self._loads = np.zeros(np.prod(self._shape), np.int64)
        self._colors = np.zeros(np.prod(self._shape), np.uint32)

    def connect(self, source: Rectangle, target: Rectangle, wavelets: int) -> Route:
        """The route with the least peak load. If no color is free, it retries with fewer paths."""
        count = _path_count(min(max(source[2:]), max(target[2:])), wavelets)
        while count:
            starts, ends = _diagonal(source, count), _diagonal(target, count)
            best = self._best(_bundles(starts, ends), wavelets)
            for tracks in _DETOUR_TRACKS:
                if best is None or best.peak <= self._budget:
                    break
                detour = self._best(self._detours(starts, ends, tracks), wavelets)
                best = detour if detour and detour.peak < best.peak else best
            if best is not None:
                return self._claim(best.paths, best.color, wavelets)
            count //= 2
        raise OutOfColorsError

    def from_host(self, target: Rectangle, wavelets: int) -> Route:
        """Inputs enter at the west edge."""
        edge, inside = self._host_ends(0, target, wavelets)
        return self._claim(_paths(edge, inside, x_first=True), FROM_HOST, wavelets)

    def to_host(self, source: Rectangle, wavelets: int) -> Route:
        """Results leave at the east edge."""
        edge, inside = self._host_ends(self._profile.width - 1, source, wavelets)
        return self._claim(_paths(inside, edge, x_first=False), TO_HOST, wavelets)

    def repeat(self, route: Route) -> None:
        """Send another tensor along a route, at another time."""
        self._claim(route.paths, route.color, route.path_wavelets * len(route.paths))

    def busiest_link(self) -> Link:
        index = int(self._loads.argmax())
        direction, y, x = map(int, np.unravel_index(index, self._shape))
        return Link(x, y, _DIRECTIONS[direction], int(self._loads[index]))

    def _best(self, bundles: Iterable[Array], wavelets: int) -> _Option | None:
        options = [
            _Option(self._peak(paths, wavelets), color, paths)
            for paths in bundles
            if (color := self._free_color(paths)) is not None
        ]
        return min(options, key=lambda option: option[:2], default=None)

    def _detours(self, starts: Array, ends: Array, tracks: int) -> Iterator[Array]:
        """Paths whose middle legs take turns over this many columns, or rows, near the ends."""
        for axis, side in enumerate((self._profile.width, self._profile.height)):
            width = min(tracks, side, len(starts))
            middle = int(starts[:, axis].mean() + ends[:, axis].mean()) // 2
            first = min(max(middle - width // 2, 0), side - width)
            paths = np.stack([starts, starts, ends, ends], axis=1)
            paths[:, 1:3, axis] = first + np.arange(len(starts))[:, None] % width
            yield paths

    def _host_ends(self, x: int, block: Rectangle, wavelets: int) -> tuple[Array, Array]:
        count = _path_count(self._profile.channels, wavelets)
        height = max(count, block.height)
        y = min(max(block.y - (height - block.height) // 2, 0), self._profile.height - height)
        return _diagonal(Rectangle(x, y, 1, height), count), _diagonal(block, count)

    def _links(self, paths: Array) -> Array:
        """Every path's links, each numbered by its direction and the core that it leaves."""
        starts = paths[:, :-1].reshape(-1, 2)
        segments = np.diff(paths, axis=1).reshape(-1, 2)
        lengths, vertical = np.abs(segments).sum(axis=1), segments[:, 1] != 0
        directions = 2 * vertical + (segments.sum(axis=1) < 0)
        firsts = np.ravel_multi_index((directions, starts[:, 1], starts[:, 0]), self._shape)
        strides = np.sign(segments) @ (1, self._profile.width)
        places = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
        links: Array = np.repeat(firsts, lengths) + places * np.repeat(strides, lengths)
        return links

    def _own_loads(self, paths: Array, wavelets: int) -> tuple[Array, Array]:
        links, sharing = np.unique(self._links(paths), return_counts=True)
        return links, sharing * ceil_div(wavelets, len(paths))

    def _peak(self, paths: Array, wavelets: int) -> int:
        links, loads = self._own_loads(paths, wavelets)
        return int((self._loads[links] + loads).max(initial=0))

    def _free_color(self, paths: Array) -> int | None:
        taken = int(np.bitwise_or.reduce(self._colors[self._links(paths)]))
        colors = range(KERNEL_COLORS.stop, self._profile.colors)
        return next((color for color in colors if not taken >> color & 1), None)

    def _claim(self, paths: Array, color: int, wavelets: int) -> Route:
        links, loads = self._own_loads(paths, wavelets)
        self._loads[links] += loads
        self._colors[links] |= np.uint32(1 << color)
        return Route(color, paths, ceil_div(wavelets, len(paths)), int(loads.max(initial=0)))


def _path_count(most: int, wavelets: int) -> int:
    return max(min(most, wavelets // _MIN_WAVELETS_PER_PATH), 1)


def _diagonal(block: Rectangle, count: int) -> Array:
    """Cores spread evenly from the lower left corner to the upper right."""
    steps = 2 * np.arange(count)[:, None] + 1
    cores: Array = block[:2] + steps * block[2:] // (2 * count)
    return cores


def _bundles(starts: Array, ends: Array) -> Iterator[Array]:
    for x_first in (True, False):
        yield _paths(starts, ends, x_first=x_first)
        yield _paths(starts, ends[::-1], x_first=x_first)


def _paths(starts: Array, ends: Array, *, x_first: bool) -> Array:
    turns = np.where((x_first, not x_first), ends, starts)
    return np.stack([starts, turns, ends], axis=1)

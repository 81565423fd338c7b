"""The contest's kernels: the convolutions that each consists of, and the shapes that it can take.

A convolution split h, w, c and k ways is h*w*(c+1) cores high and 3*k wide. The convolutions of
a block lie side by side and share h and w.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flowrt.backends.wse.placer.shape_table import Integers, Reals, ShapeTable
from flowrt_kernels.locks import cached_property

# Forward pass, backward pass and weight update each have a copy.
_COPIES = 3
# A dominated shape is still offered within these factors of the best area and time.
_WASTE, _SLOWDOWN = 1.4, 1.4


class Conv(NamedTuple):
    """In the contest's notation: H, W, C, K, R, S, T and U."""

    height: int
    width: int
    inputs: int
    outputs: int
    filter_height: int = 1
    filter_width: int = 1
    stride_down: int = 1
    stride_across: int = 1

    def time_per_output(self, h: Integers, w: Integers, c: Integers) -> Reals:
        """A split's time is this for each output channel that one core holds."""
        steps = np.ceil(self.height / h) * np.ceil(self.width / w) * np.ceil(self.inputs / c)
        taps = self.filter_height * self.filter_width
        return np.asarray(steps * taps / (self.stride_down * self.stride_across))

    def least_k(self, h: Integers, w: Integers, c: Integers, memory: int) -> Reals:
        """The fewest ways to split the output channels so that a core's share fits."""
        weights = float(self.inputs * self.filter_height * self.filter_width)
        image = float((self.height + self.filter_height - 1) * (self.width + self.filter_width - 1))
        # One division of whole numbers, so that a share which just fits is not rounded up.
        share = (weights * h * w + image * c) * self.outputs / (h * w * c * float(memory))
        return np.asarray(np.ceil(share))


class Kernel(NamedTuple):
    """`sizes` are in the order of a .paint file."""

    op: str
    sizes: tuple[int, ...]

    def convolutions(self) -> list[Conv]:
        if self.op == "conv":
            return [Conv(*self.sizes)]
        height, width, features = self.sizes
        half, quarter = features // 2, features // 4
        if self.op == "dblock":
            return [
                Conv(height, width, features, quarter),
                Conv(height, width, quarter, quarter, 3, 3),
                Conv(height, width, quarter, features),
            ]
        return [
            Conv(height, width, half, quarter),
            Conv(height, width, quarter, quarter, 3, 3, 2, 2),
            Conv(-(-height // 2), -(-width // 2), quarter, features),
            Conv(height, width, half, features, 1, 1, 2, 2),
        ]


@dataclass(frozen=True, eq=False)
class Splits:
    """All ways to split a kernel within `side` cores a side, and `memory` on each core.

    Its convolutions share c too: the greatest sets the height, and a smaller one gains nothing.
    """

    kernel: Kernel
    side: int
    memory: int

    def pareto_front(self) -> ShapeTable:
        """The Pareto front of the shapes, in height, width and time."""
        times = np.full((self.side + 1, self.side // _COPIES + 1), np.inf)
        chosen = np.zeros((*times.shape, 3), np.int64)
        for height, group in self._by_height.items():
            options = self._times(group)
            times[height], chosen[height] = options.min(axis=0), group[options.argmin(axis=0)]
        best = np.minimum.accumulate(np.minimum.accumulate(times, axis=0), axis=1)
        better = times[1:, 1:] < np.minimum(best[:-1, 1:], best[1:, :-1])
        rows, total_k = np.nonzero(np.pad(better, ((1, 0), (1, 0))))
        return _shape_table(chosen[rows, total_k], total_k, times[rows, total_k])

    def near_front(self, pareto_front: ShapeTable, time: float) -> ShapeTable:
        """The front and slightly worse shapes near `time`, whose h, w and c may save an adapter."""
        areas = (pareto_front.width * pareto_front.height)[pareto_front.cycles <= time]
        columns = [(pareto_front.takes, pareto_front.width // _COPIES, pareto_front.cycles)]
        for height, group in self._by_height.items():
            times = self._times(group)
            narrower, now = times[:, :-1], times[:, 1:]
            small = height * _COPIES * np.arange(1, times.shape[1]) <= _WASTE * areas.min()
            wanted = small & (now < narrower) & (narrower > time) & (now <= _SLOWDOWN * time)
            rows, k = np.nonzero(wanted)
            columns.append((group[rows], k + 1, now[rows, k]))
        return _shape_table(*(np.concatenate(column) for column in zip(*columns, strict=True)))

    def k_values(self, split: tuple[int, ...], time: float) -> list[int]:
        """The least k for each convolution that meets `time`."""
        vertical = np.array([split])
        return [
            int(np.argmax(self._times_of(conv, vertical)[0] <= time)) + 1
            for conv in self.kernel.convolutions()
        ]

    @cached_property
    def _by_height(self) -> dict[int, Integers]:
        """The (h, w, c) in which no factor could be one less at no cost in time or memory."""
        splits = _vertical_splits(self.side)
        for lowered in np.eye(3, dtype=np.int64):
            lower = np.maximum(splits - lowered, 1)
            same = (self._demands(lower) == self._demands(splits)).all(axis=0)
            splits = splits[~same | (lower == splits).all(axis=1)]
        heights = _height(splits)
        return {height: splits[heights == height] for height in np.unique(heights).tolist()}

    def _demands(self, splits: Integers) -> Reals:
        h, w, c = splits.T
        convs = self.kernel.convolutions()
        times = [conv.time_per_output(h, w, c) for conv in convs]
        return np.stack(times + [conv.least_k(h, w, c, self.memory) for conv in convs])

    def _times(self, splits: Integers) -> Reals:
        """The least time for each (h, w, c) and each sum of k, or infinity."""
        each = [self._times_of(conv, splits) for conv in self.kernel.convolutions()]
        # The slowest convolution always gets the next k, so times fall in their merged order.
        merged = np.sort(np.concatenate(each, axis=1), axis=1)[:, ::-1]
        floor = np.max([times[:, -1:] for times in each], axis=0)
        padded = np.pad(merged, ((0, 0), (len(each), 0)), constant_values=np.inf)
        return np.asarray(np.maximum(padded[:, : self.side // _COPIES + 1], floor))

    def _times_of(self, conv: Conv, splits: Integers) -> Reals:
        """The time for each (h, w, c) and each k from 1, or infinity where memory is short."""
        h, w, c = splits.T[:, :, None]
        k = np.arange(1, max(self.side // _COPIES, 1) + 1)
        times = conv.time_per_output(h, w, c) * np.ceil(conv.outputs / k)
        return np.where(k >= conv.least_k(h, w, c, self.memory), times, np.inf)


@functools.lru_cache(maxsize=1)
def _vertical_splits(side: int) -> Integers:
    """Each (h, w, c) that is at most `side` cores high."""
    splits = [
        (h, w, c)
        for h in range(1, side // 2 + 1)
        for w in range(1, side // 2 // h + 1)
        for c in range(1, side // (h * w))
    ]
    return np.array(splits, np.int64).reshape(-1, 3)


def _height(splits: Integers) -> Integers:
    h, w, c = splits.T
    return np.asarray(h * w * (c + 1))


def _shape_table(splits: Integers, total_k: Integers, times: Reals) -> ShapeTable:
    return ShapeTable(_COPIES * total_k, _height(splits), times, splits, splits)

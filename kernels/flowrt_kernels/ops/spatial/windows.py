"""The geometry of convolution and pooling windows, shared by every back end.

A cell is one position in the image, and a tap is one position in the kernel.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided

from flowrt_kernels import sizes
from flowrt_kernels.dtypes import Array
from flowrt_kernels.locks import cached_property
from flowrt_kernels.ops.common.operands import require_choice
from flowrt_kernels.sizes import Dim, Shape

Ints: TypeAlias = tuple[int, ...]

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


class WindowGrid(NamedTuple):
    """Windows over an input of one size, by spatial axis.

    Window `i` starts at `i * stride - before`. With `ceil_mode` the last may overhang `after`.
    For a transposed convolution, `before` and `after` are cropped from the full result, and a
    negative one adds cells that no window reaches.
    """

    before: Ints
    after: Ints
    output: Ints


class Line(NamedTuple):
    """Windows along one axis of `size` cells. Its methods leave out the padding."""

    size: int
    windows: int
    kernel: int
    stride: int
    dilation: int
    before: int

    def by_tap(self) -> Iterator[tuple[int, slice, slice]]:
        """Each tap, the windows in which it finds a cell, and those cells."""
        for tap in range(self.kernel):
            windows, cells = self._inside(tap * self.dilation, self.stride, self.windows)
            if windows.start < windows.stop:
                yield tap, windows, cells

    def cells(self, window: int) -> slice:
        return self._inside(window * self.stride, self.dilation, self.kernel)[1]

    def _inside(self, start: int, step: int, count: int) -> tuple[slice, slice]:
        """Which of `count` evenly spaced positions are not padding, and the cells at them."""
        start -= self.before
        first, stop = max(-(start // step), 0), min(-((start - self.size) // step), count)
        if first >= stop:
            return slice(0, 0), slice(0, 0)
        return slice(first, stop), slice(start + first * step, start + (stop - 1) * step + 1, step)


@dataclass(frozen=True)
class Window:
    """A node's window attributes, checked and with their defaults. Shapes here are spatial."""

    kernel: Ints
    strides: Ints
    dilations: Ints
    pads: Ints
    auto_pad: str
    ceil_mode: bool

    @staticmethod
    @lru_cache(maxsize=1024)
    def of(
        kernel: Ints,
        strides: Ints | None = None,
        dilations: Ints | None = None,
        pads: Ints | None = None,
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
    ) -> Window:
        rank = len(kernel)
        auto_pad = auto_pad or "NOTSET"
        if not rank:
            raise ValueError("the kernel must have at least one spatial axis")
        require_choice("auto_pad", auto_pad, _AUTO_PADS)
        return Window(
            per_axis("the kernel shape", kernel, rank, least=1),
            per_axis("strides", strides, rank, least=1),
            per_axis("dilations", dilations, rank, least=1),
            # Converters write both, and ONNX Runtime's pools then go by auto_pad.
            per_axis("pads", pads if auto_pad == "NOTSET" else None, 2 * rank, least=0),
            auto_pad,
            # VALID rounds up too, as in ONNX's shape inference, though not in its prose.
            bool(ceil_mode) and auto_pad in ("NOTSET", "VALID"),
        )

    @staticmethod
    def from_attributes(attributes: Mapping[str, Any], kernel: Ints | None = None) -> Window:
        """`kernel` is the weight's spatial shape, since a convolution may omit `kernel_shape`."""
        get = attributes.get
        return Window.of(
            attributes["kernel_shape"] if kernel is None else kernel,
            get("strides"),
            get("dilations"),
            get("pads"),
            get("auto_pad", "NOTSET"),
            get("ceil_mode", 0),
        )

    @cached_property
    def rank(self) -> int:
        return len(self.kernel)

    @cached_property
    def spans(self) -> Ints:
        """How many cells a window covers, with the gaps that dilation leaves."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True))

    @cached_property
    def _same(self) -> bool:
        return self.auto_pad.startswith("SAME")

    def output_shape(self, shape: Shape) -> Shape:
        """How many windows lie along each axis. Sizes may be symbolic."""
        self._check_rank(shape)
        counts = tuple(self._count(axis, size) for axis, size in enumerate(shape))
        if any(isinstance(count, int) and count < 0 for count in counts):
            raise self.too_large_for(shape)
        return counts

    def transposed_shape(self, shape: Shape, output_padding: Ints | None = None) -> Shape:
        """The result of a transposed convolution. Sizes may be symbolic."""
        full = self._full_shape(shape, output_padding)
        if self._same:
            return tuple(size * stride for size, stride in zip(shape, self.strides, strict=True))
        kept = tuple(size - sum(self.pads[axis :: self.rank]) for axis, size in enumerate(full))
        if any(isinstance(size, int) and size < 0 for size in kept):
            raise ValueError(f"pads {list(self.pads)} crop more than the result's {list(full)}")
        return kept

    def place(self, shape: Ints) -> WindowGrid:
        return _place(self, shape)

    def place_transposed(
        self, shape: Ints, output_padding: Ints | None = None, output_shape: Ints | None = None
    ) -> WindowGrid:
        if output_shape:
            output = per_axis("output_shape", output_shape, self.rank, least=0)
        else:
            output = _fixed(self.transposed_shape(shape, output_padding))
            if not self._same:
                return WindowGrid(self.pads[: self.rank], self.pads[self.rank :], output)
        full = _fixed(self._full_shape(shape, output_padding))
        return self._share([have - want for have, want in zip(full, output, strict=True)], output)

    def too_large_for(self, shape: Shape) -> ValueError:
        return ValueError(
            f"a window of {list(self.spans)} must fit in the input's spatial size, "
            f"got {list(shape)} with pads {list(self.pads)}"
        )

    def reach(self, counts: Sequence[int]) -> Ints:
        """How many cells this many windows cover."""
        axes = zip(counts, self.strides, self.spans, strict=True)
        return tuple(max((count - 1) * stride + span, 0) for count, stride, span in axes)

    def padded_shape(self, shape: Ints, before: Ints, counts: Sequence[int]) -> Ints:
        axes = zip(shape, before, self.reach(counts), strict=True)
        return tuple(max(low + size, reach) for size, low, reach in axes)

    def pad(self, x: Array, grid: WindowGrid, fill: float = 0) -> Array:
        """`x`, of shape [N, C, *spatial], with as much padding as the windows read."""
        shape = x.shape[2:]
        inside = [slice(b, b + size) for b, size in zip(grid.before, shape, strict=True)]
        padded_shape = self.padded_shape(shape, grid.before, grid.output)
        if padded_shape == shape:
            return x
        padded = np.full(x.shape[:2] + padded_shape, fill, x.dtype)
        padded[:, :, *inside] = x
        return padded

    def patches(self, padded: Array, counts: Ints) -> Array:
        """A view [..., *kernel, *counts] of an array whose last axes hold `reach(counts)`."""
        lead = padded.ndim - self.rank
        steps = padded.strides[lead:] * 2
        strides = [a * b for a, b in zip(steps, self.dilations + self.strides, strict=True)]
        shape = padded.shape[:lead] + self.kernel + counts
        return as_strided(padded, shape, (*padded.strides[:lead], *strides))

    def unfold(self, x: Array, grid: WindowGrid) -> Array:
        """[N, C, *kernel, *counts], the windows over `x` with zeros around it."""
        if not self.mostly_gaps(x.shape[2:], grid.before, grid.output):
            return self.patches(self.pad(x, grid), grid.output)
        patches = np.zeros(x.shape[:2] + self.kernel + grid.output, x.dtype)
        for places, cells in self.taps(x.shape[2:], grid.before, grid.output):
            patches[places] = x[cells]
        return patches

    def mostly_gaps(self, shape: Ints, before: Ints, counts: Sequence[int]) -> bool:
        """Whether the padded image would be far larger than the image and all its patches."""
        padded = math.prod(self.padded_shape(shape, before, counts))
        return padded > 2 * (math.prod(shape) + math.prod(self.kernel) * math.prod(counts))

    def taps(
        self, shape: Sequence[int], before: Ints, counts: Sequence[int]
    ) -> Iterator[tuple[Any, Any]]:
        """For each tap, its index into [..., *kernel, *counts] and its cells in the image."""
        lines = self.lines(shape, before, counts)
        for found in product(*(line.by_tap() for line in lines)):
            taps, windows, cells = zip(*found, strict=True)
            yield (..., *taps, *windows), (..., *cells)

    def lines(self, shape: Sequence[int], before: Ints, counts: Sequence[int]) -> list[Line]:
        return list(map(Line, shape, counts, self.kernel, self.strides, self.dilations, before))

    def add_patches(self, padded: Array, patches: Array) -> None:
        """The adjoint of `patches`: sum each into the cells that it covers."""
        target = self.patches(padded, patches.shape[-self.rank :])
        lead = (slice(None),) * (padded.ndim - self.rank)
        for taps in self._disjoint_taps():
            part = target[lead + taps]
            part += patches[lead + taps]

    def _disjoint_taps(self) -> Iterator[tuple[slice, ...]]:
        """Blocks of the kernel within which no two taps, of any windows, touch the same cell."""
        runs = [s // math.gcd(s, d) for s, d in zip(self.strides, self.dilations, strict=True)]
        return tiles(self.kernel, runs)

    def _count(self, axis: int, size: Dim) -> Dim:
        stride = self.strides[axis]
        if self._same:
            return (size + stride - 1) // stride
        before, after = self.pads[axis :: self.rank]
        room = size + before + after - self.spans[axis]
        if not self.ceil_mode:
            return room // stride + 1
        starting_inside = (size + before + stride - 1) // stride
        if after + stride <= self.spans[axis]:  # then no window can start in the right padding
            return (room + stride - 1) // stride + 1
        return sizes.minimum((room + stride - 1) // stride + 1, starting_inside)

    def _full_shape(self, shape: Shape, output_padding: Ints | None) -> Shape:
        self._check_rank(shape)
        extras = per_axis("output_padding", output_padding, self.rank, least=0)
        axes = zip(shape, self.strides, self.spans, extras, strict=True)
        return tuple((size - 1) * stride + span + extra for size, stride, span, extra in axes)

    def _share(self, totals: Sequence[int], output: Ints) -> WindowGrid:
        """Split each axis's padding between its ends. A shortfall goes to the far end."""
        odd_first = self.auto_pad != "SAME_UPPER"
        before = tuple(max(total + odd_first, 0) // 2 for total in totals)
        return WindowGrid(before, tuple(t - b for t, b in zip(totals, before, strict=True)), output)

    def _check_rank(self, shape: Shape) -> None:
        if len(shape) != self.rank:
            raise ValueError(
                f"a kernel of {list(self.kernel)} needs an input with a batch axis, a channel axis "
                f"and {self.rank} more, got {len(shape)} more"
            )


@lru_cache(maxsize=4096)
def _place(window: Window, shape: Ints) -> WindowGrid:
    output = _fixed(window.output_shape(shape))
    if not window._same:
        return WindowGrid(window.pads[: window.rank], window.pads[window.rank :], output)
    totals = [max(r - size, 0) for r, size in zip(window.reach(output), shape, strict=True)]
    return window._share(totals, output)


def _fixed(shape: Shape) -> Ints:
    return tuple(size for size in shape if not isinstance(size, sizes.Size))


def per_axis(name: str, values: Ints | None, count: int, *, least: int) -> Ints:
    """An attribute of `count` values, none below `least`, which is also the default."""
    if not values:
        return (least,) * count
    if len(values) != count or min(values) < least:
        raise ValueError(f"{name} must be {count} values of at least {least}, got {list(values)}")
    return values


def tiles(shape: Sequence[int], tile: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """Slices that cover `shape` in pieces of at most `tile`."""
    cuts = [
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(shape, tile, strict=True)
    ]
    return product(*cuts)

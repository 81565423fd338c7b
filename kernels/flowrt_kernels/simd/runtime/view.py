"""Tensors whose memory does not exist yet. A layout is nothing more than strides."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import TypeAlias

from flowrt_kernels.dtypes import Array, DType

Shape: TypeAlias = tuple[int, ...]

_REMEMBERED = 512


class Buffer:
    """A block of `size` bytes. The tape that made it decides where it lies."""

    __slots__ = ("array", "base", "first_use", "last_use", "replaces", "size", "start")

    def __init__(self, size: int, base: int, start: int = 0, array: Array | None = None) -> None:
        self.size = size
        self.base = base  # Which of a run's addresses `start` counts from.
        self.start = start
        self.array = array  # A constant's contents.
        self.first_use = self.last_use = -1
        self.replaces: Buffer | None = None  # See `Tape.may_overwrite`.


class View:
    """Part of a buffer, seen as a tensor. The offset and strides count items, not bytes.

    A stride may be zero or negative. That of an axis of size 1 means nothing.
    """

    __slots__ = ("buffer", "dtype", "offset", "shape", "strides")

    def __init__(
        self, buffer: Buffer, offset: int, shape: Shape, strides: Shape, dtype: DType
    ) -> None:
        self.buffer = buffer
        self.offset = offset
        self.shape = shape
        self.strides = strides
        self.dtype = dtype

    def __repr__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        """Whether the items lie in C order, without gaps."""
        return _is_contiguous(self.shape, self.strides)

    @property
    def order(self) -> Shape:
        """The axes, from the outermost in memory to the innermost."""
        return _memory_order(self.strides)

    @property
    def layout(self) -> tuple[int, Shape, Shape, DType]:
        """Equal for views that take the same items from their buffers."""
        return self.offset, self.shape, self.strides, self.dtype

    def transpose(self, axes: Sequence[int]) -> View:
        shape, strides = _transposed(self.shape, self.strides, tuple(axes))
        return View(self.buffer, self.offset, shape, strides, self.dtype)

    def slice(self, axis: int, start: int | None, stop: int | None, step: int = 1) -> View:
        """`start:stop:step` along one axis, clamped as Python does."""
        shape, strides = list(self.shape), list(self.strides)
        axis = self.axis(axis)
        kept = range(shape[axis])[start:stop:step]
        offset = self.offset + kept.start * strides[axis] if kept else self.offset
        shape[axis] = len(kept)
        strides[axis] *= step if len(kept) > 1 else 1
        return View(self.buffer, offset, tuple(shape), tuple(strides), self.dtype)

    def split(self, axis: int, sizes: Sequence[int]) -> list[View]:
        if sum(sizes) != self.shape[self.axis(axis)] or min(sizes, default=0) < 0:
            raise ValueError(f"cannot split axis {axis} of {self} into sizes {list(sizes)}")
        parts, start = [], 0
        for size in sizes:
            parts.append(self.slice(axis, start, start + size))
            start += size
        return parts

    def broadcast_to(self, shape: Shape) -> View:
        if shape == self.shape:
            return self
        added = len(shape) - len(self.shape)
        if added < 0 or min(shape) < 0:
            raise ValueError(f"{self} does not broadcast to {list(shape)}")
        strides = [0] * added
        for size, stride, wanted in zip(self.shape, self.strides, shape[added:], strict=True):
            if size != wanted and size != 1:
                raise ValueError(f"{self} does not broadcast to {list(shape)}")
            strides.append(stride if size == wanted else 0)
        return View(self.buffer, self.offset, shape, tuple(strides), self.dtype)

    def reshaped(self, shape: Shape) -> View | None:
        """The same items in another shape, or None if that takes a copy: see `copy.reshape`."""
        if shape == self.shape:
            return self
        strides = _reshaped_strides(self.shape, self.strides, shape)
        return (
            None if strides is None else View(self.buffer, self.offset, shape, strides, self.dtype)
        )

    def restrided(self, shape: Shape, strides: Shape, offset: int = 0) -> View:
        """Any other walk over the same buffer, starting `offset` items on. It is bounds-checked."""
        low = high = offset = self.offset + offset
        for size, stride in zip(shape, strides, strict=True):
            low += min(0, (size - 1) * stride)
            high += max(0, (size - 1) * stride)
        inside = low >= 0 and (high + 1) * self.dtype.itemsize <= self.buffer.size
        if min(shape, default=0) < 0 or not (inside or 0 in shape):
            raise ValueError(f"shape {shape} with strides {strides} reaches outside {self}")
        return View(self.buffer, offset, shape, strides, self.dtype)

    def axis(self, axis: int) -> int:
        """The same axis, counted from the front."""
        rank = len(self.shape)
        if not -rank <= axis < rank:
            raise ValueError(f"{self} has no axis {axis}")
        return axis % rank


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Strides without gaps. `order` lists the axes from the outermost, and is C's by default."""
    return _dense_strides(shape, None if order is None else tuple(order))


# A model's layers repeat a few shapes, so these small caches make recording quicker.
@lru_cache(maxsize=_REMEMBERED)
def _dense_strides(shape: Shape, order: Shape | None) -> Shape:
    strides = [0] * len(shape)
    stride = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = stride
        stride *= shape[axis]
    return tuple(strides)


@lru_cache(maxsize=_REMEMBERED)
def _is_contiguous(shape: Shape, strides: Shape) -> bool:
    expected = 1
    for size, stride in zip(shape[::-1], strides[::-1], strict=True):
        if stride != expected and size != 1:
            return 0 in shape
        expected *= size
    return True


@lru_cache(maxsize=_REMEMBERED)
def _memory_order(strides: Shape) -> Shape:
    return tuple(sorted(range(len(strides)), key=lambda axis: -abs(strides[axis])))


@lru_cache(maxsize=_REMEMBERED)
def _transposed(shape: Shape, strides: Shape, axes: Shape) -> tuple[Shape, Shape]:
    if sorted(axes) != list(range(len(shape))):
        raise ValueError(f"{list(axes)} is not a permutation of the axes of {list(shape)}")
    return tuple([shape[axis] for axis in axes]), tuple([strides[axis] for axis in axes])


@lru_cache(maxsize=_REMEMBERED)
def _reshaped_strides(old: Shape, old_strides: Shape, shape: Shape) -> Shape | None:
    count = math.prod(shape)
    if count != math.prod(old) or (shape and min(shape) < 0):
        raise ValueError(f"cannot reshape {list(old)} to {list(shape)}")
    if count == 0 or _is_contiguous(old, old_strides):
        return dense_strides(shape)
    runs = merge_axes(old, old_strides)
    strides = []
    left = stride = 1
    for size in reversed(shape):
        if left == 1 and size != 1:
            left, stride = runs.pop()
        if left % size:
            return None
        strides.append(stride)
        left //= size
        stride *= size
    return tuple(strides[::-1])


def merge_axes(shape: Shape, *strides: Shape) -> list[Shape]:
    """The fewest loops that walk several views together: (size, *strides), outermost first."""
    loops: list[Shape] = []
    for loop in zip(shape, *strides, strict=True):
        size = loop[0]
        if size == 1:
            continue
        if loops and loops[-1][1:] == tuple([stride * size for stride in loop[1:]]):
            loops[-1] = (loops[-1][0] * size, *loop[1:])
        else:
            loops.append(loop)
    return loops


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1 and size != result[axis]:
                listed = " and ".join(str(list(shape)) for shape in shapes)
                raise ValueError(f"shapes {listed} do not broadcast")
    return tuple(result)

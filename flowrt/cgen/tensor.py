"""Tensors of the C program: strided views of buffers, whose addresses are chosen last.

NumPy computes each view's strides and checks its bounds, on a dummy array that is never read.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from flowrt.cgen.elements import Unsupported, element
from flowrt_kernels.dtypes import INT64, Array, DType

Shape: TypeAlias = tuple[int, ...]

MAX_ELEMENTS = 2**31 - 1
"""So that an index fits the `ptrdiff_t` of a 32-bit target."""


def require_exportable(dtype: DType, size: int) -> None:
    element(dtype)
    if size > MAX_ELEMENTS:
        raise Unsupported(f"a tensor has {size:,} elements, and the limit is {MAX_ELEMENTS:,}")


@dataclass(eq=False)
class Buffer:
    dtype: DType
    size: int
    label: str = ""
    values: Array | None = None
    """A constant's elements, flat."""
    is_iota: bool = False
    """Each element equals its index, so the buffer takes no memory."""
    address: str = ""
    """A C expression. Only the model's inputs have one from the start."""
    created_at: int = -1
    first_use: int = -1
    last_use: int = -1

    def __post_init__(self) -> None:
        require_exportable(self.dtype, self.size)


@dataclass(frozen=True, eq=False)
class Tensor:
    """Strides and the offset count elements."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int = 0
    loop_offsets: tuple[tuple[str, int], ...] = ()
    """The counters of enclosing loops that move the view, each with its stride."""

    @staticmethod
    def over(buffer: Buffer, shape: Shape, order: Sequence[int] | None = None) -> Tensor:
        """All of a buffer. `order` lists the axes from the outermost in memory."""
        strides, stride = [0] * len(shape), 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis] = stride
            stride *= shape[axis]
        return Tensor(buffer, shape, tuple(strides))

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> list[int]:
        """The axes from the outermost in memory."""
        return sorted(range(self.rank), key=lambda axis: -abs(self.strides[axis]))

    @property
    def is_whole(self) -> bool:
        """Whether it is exactly its buffer, in C order."""
        placed = not (self.offset or self.loop_offsets) and self.size == self.buffer.size
        return placed and self._array(np.empty(self.size, np.uint8)).flags.c_contiguous

    @property
    def values(self) -> Array | None:
        known = self.buffer.values
        return None if known is None or self.loop_offsets else self._array(known)

    def as_const(self, role: str) -> Array:
        """The elements of an input that must be constant, such as Reshape's shape."""
        if (values := self.values) is None:
            raise Unsupported(f"{role} must be constant")
        return values

    def views(self, change: Callable[[Array], Sequence[Array]]) -> list[Tensor] | None:
        """What `change` makes of an array laid out like this one, or None if it copies."""
        memory = np.empty(self.buffer.size, np.uint8)
        tensors = []
        for view in change(self._array(memory)):
            if view.size and not np.may_share_memory(view, memory):
                return None
            offset = view.ctypes.data - memory.ctypes.data if view.size else 0
            tensors.append(replace(self, shape=view.shape, strides=view.strides, offset=offset))
        return tensors

    def view(self, change: Callable[[Array], Array]) -> Tensor:
        if (views := self.views(lambda array: [change(array)])) is None:
            raise TypeError("the change must give a view")
        return views[0]

    def __getitem__(self, index: Any) -> Tensor:
        parts = index if isinstance(index, tuple) else (index,)
        # Without an ellipsis, whole numbers alone would give a scalar and not a view.
        return self.view(lambda array: array[parts if ... in parts else (*parts, ...)])

    def along(self, axis: int, index: int | slice) -> Tensor:
        return self[*[slice(None)] * (axis % self.rank), index]

    def transpose(self, *axes: int) -> Tensor:
        return self.view(lambda array: array.transpose(axes))

    def swap(self, first: int = -2, second: int = -1) -> Tensor:
        return self.view(lambda array: array.swapaxes(first, second))

    def move(self, source: int | Sequence[int], target: int | Sequence[int]) -> Tensor:
        return self.view(lambda array: np.moveaxis(array, source, target))

    def broadcast_to(self, shape: Shape) -> Tensor:
        """Unlike in NumPy, an empty result keeps its strides, which an empty reduction needs."""
        if np.broadcast_shapes(self.shape, shape) != shape:
            raise ValueError(f"{list(self.shape)} does not broadcast to {list(shape)}")
        own = zip(self.shape, self.strides, strict=True)
        strides = [0] * (len(shape) - self.rank) + [0 if n == 1 else stride for n, stride in own]
        return replace(self, shape=shape, strides=tuple(strides))

    def reshape(self, *shape: int) -> Tensor:
        """For changes that never copy, such as splitting an axis. `Emitter.reshape` does any."""
        return self.view(lambda array: array.reshape(shape, copy=False))

    def unsqueeze(self, count: int) -> Tensor:
        """With `count` more axes of size 1 at the end."""
        return self.reshape(*self.shape, *(1,) * count)

    def without(self, *axes: int) -> Tensor:
        """Without these axes, whose size is 1."""
        kept = [axis for axis in range(self.rank) if axis not in axes]
        shape, strides = (tuple(of[axis] for axis in kept) for of in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def at(self, counter: str) -> Tensor:
        """The slice of the first axis that a loop's counter picks."""
        loop_offsets = (*self.loop_offsets, (counter, self.strides[0]))
        return Tensor(self.buffer, self.shape[1:], self.strides[1:], self.offset, loop_offsets)

    def _array(self, memory: Array) -> Array:
        if not self.size:
            return np.empty(self.shape, memory.dtype)
        strides = [stride * memory.itemsize for stride in self.strides]
        return np.ndarray(self.shape, memory.dtype, memory, self.offset * memory.itemsize, strides)


class Gathered(NamedTuple):
    """A gather at run time: an element is at the base plus each index times its stride."""

    base: Tensor
    indices: tuple[tuple[Tensor, int], ...]

    @property
    def dtype(self) -> DType:
        return self.base.dtype


class OptionalTensor(NamedTuple):
    """An optional tensor. The value is read only where the flag is known to be set."""

    value: Tensor
    present: Tensor


Value: TypeAlias = Tensor | OptionalTensor


def constant(values: ArrayLike, dtype: DTypeLike | None = None, label: str = "") -> Tensor:
    """A constant whose elements are all equal stores only one, which becomes a C literal."""
    array = np.asarray(values, dtype, order="C")
    element(array.dtype)
    flat = array.reshape(-1)
    bits = flat.view(f"u{flat.itemsize}")
    if flat.size > 1 and (bits == bits[0]).all():
        return Tensor(Buffer(array.dtype, 1, label, flat[:1]), array.shape, (0,) * array.ndim)
    return Tensor.over(Buffer(array.dtype, flat.size, label, flat), array.shape)


def positions(count: int) -> Tensor:
    """0, 1, 2 and so on, which steps read from their loops' counters."""
    return Tensor.over(Buffer(INT64, count, is_iota=True), (count,))


def gathered(x: Tensor, indices: dict[int, Tensor]) -> Gathered:
    """`x`, gathered along some axes. The indices must be in range, and broadcast with the rest."""
    shape = tuple(1 if axis in indices else size for axis, size in enumerate(x.shape))
    moves = tuple((index, x.strides[axis]) for axis, index in indices.items())
    return Gathered(replace(x, shape=shape), moves)

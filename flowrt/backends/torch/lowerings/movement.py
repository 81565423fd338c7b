"""Views, joins, padding and fills.

Where only a shape has to be worked out, the operator's NumPy kernel does it on an array that holds
no bytes. Its rules and its messages are then the same as on the CPU.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from flowrt.backends.cpu.runtime.shape_only import shape_only_array
from flowrt.backends.torch.lowerings.registry import lowering
from flowrt.backends.torch.run_state import RunState
from flowrt.backends.torch.tensors import torch_type
from flowrt_kernels.dtypes import FLOAT32, Array
from flowrt_kernels.ops.common.operands import distinct_axes, integers, scalar
from flowrt_kernels.ops.tensor.slicing import joined_shape, tile_counts

Kernel = Callable[..., Any]


@lowering("Reshape-1/5", "Flatten-1", "Squeeze-1/13", "Unsqueeze-1/13", host=[1])
def reshape(x: Tensor, *parameters: Array, kernel: Kernel) -> Tensor:
    return x.reshape(kernel(shape_only_array(x.shape), *parameters).shape)


@lowering("Expand-8", host=[1])
def expand(x: Tensor, shape: Array, /, *, kernel: Kernel) -> Tensor:
    return x.expand(kernel(shape_only_array(x.shape), shape).shape)


@lowering("Split-1/13", host=[1], outputs=None)
def split(x: Tensor, *lengths: Array, axis: int, kernel: Kernel) -> tuple[Tensor, ...]:
    parts = kernel(shape_only_array(x.shape), *lengths)
    return tuple(x.split([part.shape[axis] for part in parts], axis))


@lowering("Transpose-1")
def transpose(x: Tensor, /, *, perm: Sequence[int] | None) -> Tensor:
    return x.permute(tuple(range(x.ndim)[::-1]) if perm is None else perm)


@lowering("Slice-10", host=[1, 2, 3, 4])
def slice_(
    x: Tensor, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None, /
) -> Tensor:
    chosen = range(starts.size) if axes is None else integers(axes, "axes")
    strides = [1] * starts.size if steps is None else integers(steps, "steps")
    return _sliced(x, integers(starts, "starts"), integers(ends, "ends"), chosen, strides)


@lowering("Slice-1")
def slice_1(
    x: Tensor, /, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] | None
) -> Tensor:
    return _sliced(x, starts, ends, range(len(starts)) if axes is None else axes, [1] * len(starts))


def _sliced(x: Tensor, *lists: Sequence[int]) -> Tensor:
    starts, ends, axes, steps = lists
    index, backwards = [slice(None)] * x.ndim, []
    for axis, start, end, step in zip(
        distinct_axes(axes, x.ndim), starts, ends, steps, strict=True
    ):
        taken = range(x.shape[axis])[max(start, -x.shape[axis]) : end : step]
        if step < 0:  # torch has no negative strides.
            taken = taken[::-1]
            backwards.append(axis)
        stride = taken.step if len(taken) > 1 else 1
        index[axis] = slice(taken[0], taken[-1] + 1, stride) if taken else slice(0)
    return x[tuple(index)].flip(backwards) if backwards else x[tuple(index)]


@lowering("Concat-1/4")
def concat(*parts: Tensor, axis: int) -> Tensor:
    full = [part for part in parts if part.numel()]
    if len(full) == len(parts):
        return torch.cat(parts, axis)
    shape = joined_shape([tuple(part.shape) for part in parts], axis)
    return torch.cat(full, axis) if full else parts[0].new_empty(shape)


@lowering("Tile-6", host=[1])
def tile(x: Tensor, repeats: Array, /) -> Tensor:
    return x.repeat(tile_counts(repeats, x.ndim))


def framed(x: Tensor, borders: Sequence[tuple[int, int]], fill: float = 0) -> Tensor:
    """`x` with these numbers of cells before and after each axis. A negative number crops."""
    axes = [*zip(x.shape, borders, strict=True)]
    if any(size + min(before, 0) + min(after, 0) <= 0 for size, (before, after) in axes):
        # torch refuses to crop more than there is, even if the other end makes up for it.
        return x.new_full([size + sum(border) for size, border in axes], fill)
    return torch.constant_pad_nd(x, [amount for border in borders[::-1] for amount in border], fill)


@lowering("Pad-11", host=[1, 2, 3])
def pad(
    x: Tensor,
    pads: Array,
    value: Array | None = None,
    axes: Array | None = None,
    /,
    *,
    mode: Any,
    run: RunState,
) -> Tensor:
    chosen = distinct_axes(range(x.ndim) if axes is None else integers(axes, "axes"), x.ndim)
    fill = 0 if value is None or not value.size else scalar(value, "constant_value")
    amounts = integers(pads, "pads")
    borders = dict(zip(chosen, zip(amounts, amounts[len(chosen) :], strict=False), strict=True))
    if mode == "constant":
        return framed(x, [borders.get(axis, (0, 0)) for axis in range(x.ndim)], fill)
    for axis, (before, after) in borders.items():
        if before or after:
            kept = np.arange(x.shape[axis])[max(-before, 0) : min(after, 0) or None]
            x = x.index_select(
                axis, run.upload(np.pad(kept, (max(before, 0), max(after, 0)), mode))
            )
    return x


@lowering("Pad-2")
def pad_2(x: Tensor, /, *, pads: Sequence[int], mode: str, value: float, run: RunState) -> Tensor:
    return pad(x, np.array(pads, np.int64), np.array(value), mode=mode, run=run)


@lowering("Trilu-14", host=[1])
def trilu(x: Tensor, k: Array | None = None, /, *, upper: int) -> Tensor:
    diagonal = 0 if k is None else max(-x.shape[-2], min(scalar(k, "k"), x.shape[-1]))
    return x.triu(diagonal) if upper else x.tril(diagonal)


@lowering("DepthToSpace-1")
def depth_to_space(x: Tensor, /, *, blocksize: int, mode: str) -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return functional.pixel_shuffle(x, blocksize)


@lowering("SpaceToDepth-1")
def space_to_depth(x: Tensor, /, *, blocksize: int, mode: str) -> Tensor:
    y = functional.pixel_unshuffle(x, blocksize)
    return y.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2) if mode == "DCR" else y


@lowering("ConstantOfShape-9", host=[0])
def constant_of_shape(shape: Array, /, *, value: Array | None, run: RunState) -> Tensor:
    dtype, fill = (FLOAT32, 0) if value is None else (value.dtype, scalar(value, "value"))
    dims = integers(shape, "the shape")
    return torch.full(dims, fill, dtype=torch_type(dtype), device=run.device)


@lowering("Range-11", host=[0, 1, 2])
def range_(start: Array, limit: Array, delta: Array, /, *, kernel: Kernel, run: RunState) -> Tensor:
    return run.upload(kernel(start, limit, delta))

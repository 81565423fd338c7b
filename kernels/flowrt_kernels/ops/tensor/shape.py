"""Operators that read a tensor's shape, or view its elements under another."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from flowrt_kernels import sizes
from flowrt_kernels.dtypes import INT64, Array
from flowrt_kernels.ops.common.operands import (
    Item,
    distinct_axes,
    fixed,
    given_dims,
    integers,
    listed_dims,
    propagate,
    propagate_reshaped,
    require_sizes,
    with_elements,
)
from flowrt_kernels.ops.common.row_rules import rank_of
from flowrt_kernels.ops.common.shape_rules import broadcast_shapes, normalize_axis, unknown_shape
from flowrt_kernels.registry import IN_ORDER, BatchAxis, Call, op
from flowrt_kernels.sizes import Dim, Size
from flowrt_kernels.specs import Spec, Value


@op("Identity", infer=lambda call: call[0], rows=IN_ORDER, kind="view")
def identity(x: Value, /) -> Value:
    return x


def _infer_shape(call: Call) -> Spec:
    dims = call[0].shape
    if dims is None:
        return Spec(INT64, unknown_shape(1))
    chosen = dims[call.attributes["start"] : call.attributes["end"]]
    return with_elements(INT64, np.array(chosen, object))


@op("Shape", infer=_infer_shape, kind="shape")
def shape_of(x: Array, /, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], INT64)


def _infer_size(call: Call) -> Spec:
    size = call[0].size
    return Spec(INT64, ()) if size is None else with_elements(INT64, np.array(size, object))


@op("Size", infer=_infer_size, kind="shape")
def size_of(x: Array, /) -> Array:
    return np.array(x.size, INT64)


def _infer_flatten(call: Call) -> Spec:
    x = call[0]
    if x.shape is None:
        return Spec(x.dtype, unknown_shape(2))
    outer, inner = _cut(x.shape, call.attributes["axis"])
    return propagate_reshaped(x, (math.prod(outer), math.prod(inner)))


@op("Flatten", infer=_infer_flatten, rows=IN_ORDER, kind="view")
def flatten(x: Array, /, *, axis: int = 1) -> Array:
    outer, inner = _cut(x.shape, axis)
    return x.reshape(math.prod(outer), math.prod(inner))


def _cut(shape: Sequence[Item], axis: int) -> tuple[Sequence[Item], Sequence[Item]]:
    if abs(axis) > len(shape):
        raise ValueError(f"axis {axis} is out of range for rank {len(shape)}")
    return shape[:axis], shape[axis:]


def _infer_squeeze(call: Call) -> Spec:
    x, axes = call[0], given_dims(call, 1, "axes")
    if x.shape is None or (axes is None and call.optional(1) is not None):
        return Spec(x.dtype)
    if not axes:
        if x.static_shape is None and any(_may_be_one(dim) for dim in x.shape):
            return Spec(x.dtype)
        return propagate_reshaped(x, tuple(dim for dim in x.shape if dim != 1))
    known = fixed(axes)
    if known is None:
        # Of several axes, some may be the same.
        return Spec(x.dtype, unknown_shape(len(x.shape) - 1) if len(axes) == 1 else None)
    dropped = {normalize_axis(axis, len(x.shape)) for axis in known}
    for axis in dropped:
        if x.shape[axis] != 1 and not _may_be_one(x.shape[axis]):
            raise ValueError(f"axis {axis} must have size 1 to be removed, got {x.shape[axis]}")
    return propagate_reshaped(x, tuple(d for axis, d in enumerate(x.shape) if axis not in dropped))


def _may_be_one(dim: Dim) -> bool:
    return isinstance(dim, Size) and sizes.least(dim) <= 1


@op("Squeeze", infer=_infer_squeeze, rows=IN_ORDER, kind="view")
def squeeze_1(x: Array, /, *, axes: Sequence[int] | None = None) -> Array:
    """As in ONNX Runtime, an empty list is no list, and an axis may be listed twice."""
    return x.squeeze(tuple({normalize_axis(axis, x.ndim) for axis in axes}) if axes else None)


@op("Squeeze", since=13, infer=_infer_squeeze, rows=IN_ORDER, kind="view")
def squeeze(x: Array, axes: Array | None = None, /) -> Array:
    return squeeze_1(x, axes=None if axes is None else integers(axes, "axes"))


def _infer_unsqueeze(call: Call) -> Spec:
    x, axes = call[0], given_dims(call, 1, "axes")
    if x.shape is None or axes is None:
        return Spec(x.dtype)
    known = fixed(axes)
    if known is None:
        return Spec(x.dtype, unknown_shape(len(x.shape) + len(axes)))
    return propagate_reshaped(x, tuple(_inserted(x.shape, known, 1)))


@op("Unsqueeze", infer=_infer_unsqueeze, rows=IN_ORDER, kind="view")
def unsqueeze_1(x: Array, /, *, axes: Sequence[int]) -> Array:
    return x.reshape(_inserted(x.shape, axes, 1))


@op("Unsqueeze", since=13, infer=_infer_unsqueeze, rows=IN_ORDER, kind="view")
def unsqueeze(x: Array, axes: Array, /) -> Array:
    return x.reshape(_inserted(x.shape, integers(axes, "axes"), 1))


def _inserted(shape: Sequence[Item], axes: Sequence[int], size: Item) -> list[Item]:
    dims = list(shape)
    for axis in sorted(distinct_axes(axes, len(shape) + len(axes))):
        dims.insert(axis, size)
    return dims


def _infer_transpose(call: Call) -> Spec:
    x, perm = call[0], call.attributes["perm"]
    if x.shape is None:
        return Spec(x.dtype, None if perm is None else unknown_shape(len(perm)))
    if perm is None:
        perm = range(len(x.shape))[::-1]
    if len(distinct_axes(perm, len(x.shape))) != len(x.shape):
        raise ValueError(f"perm must list each of {len(x.shape)} axes, got {list(perm)}")
    result = Spec(x.dtype, tuple(x.shape[axis] for axis in perm))
    return propagate(result, lambda content: content.transpose(perm), x)


def _transpose_rows(call: Call) -> Iterator[BatchAxis]:
    rank = rank_of(call)
    perm = distinct_axes(call.attributes["perm"] or range(rank)[::-1], rank)
    return (BatchAxis({0: source}, axis) for axis, source in enumerate(perm))


@op("Transpose", infer=_infer_transpose, rows=_transpose_rows, kind="view")
def transpose(x: Array, /, *, perm: Sequence[int] | None = None) -> Array:
    return x.transpose(perm)


def _infer_expand(call: Call) -> Spec:
    x, target = call[0], listed_dims(call[1])
    require_sizes(target or ())
    result = Spec(x.dtype, broadcast_shapes(x.shape, target))
    return propagate(result, lambda content: np.broadcast_to(content, result.static_shape or ()), x)


def _expand_rows(call: Call) -> Iterator[BatchAxis]:
    target = listed_dims(call[1])
    if target is None:
        return
    own, rank = rank_of(call), max(rank_of(call), len(target))
    for axis in range(rank):
        source = {0: axis - rank + own} if axis >= rank - own else {}
        yield BatchAxis(source, axis, broadcast=[0], stated=[(1, axis - rank + len(target))])


@op("Expand", since=8, infer=_infer_expand, rows=_expand_rows, kind="move")
def expand(x: Array, shape: Array, /) -> Array:
    target = integers(shape, "the shape")
    target[:0] = [1] * (x.ndim - len(target))
    for axis in range(-x.ndim, 0):
        if target[axis] == 1:
            target[axis] = x.shape[axis]
        elif x.shape[axis] not in (1, target[axis]):
            raise ValueError(f"shapes {list(x.shape)} and {shape.tolist()} do not broadcast")
    return x if tuple(target) == x.shape else np.broadcast_to(x, target)

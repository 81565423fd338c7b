"""Reshape. Its target may hold 0 (copy the input's size) and -1 (whatever is left).

A symbolic entry of the target can take either meaning at run time, so the shape rule uses the
entry as it stands only where that is proven to make no difference.
"""

import math
from collections.abc import Sequence

from flowrt_kernels import sizes
from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.common.operands import fixed, given_dims, integers, propagate_reshaped
from flowrt_kernels.ops.common.shape_rules import unknown_shape
from flowrt_kernels.registry import IN_ORDER, Call, op
from flowrt_kernels.sizes import Dim, Shape, Size
from flowrt_kernels.specs import Spec


def _infer_reshape(call: Call) -> Spec:
    x, target = call[0], given_dims(call, 1, "shape")
    if target is None:
        return Spec(x.dtype)
    if any(map(sizes.is_unknown, target)):
        return Spec(x.dtype, unknown_shape(len(target)))
    copies = not call.attributes.get("allowzero")
    _require_valid(target, x.rank, copies)
    if x.shape is None:
        smallest = 1 if copies else 0
        dims = tuple(d if sizes.least(d) >= smallest else sizes.unknown() for d in target)
        return Spec(x.dtype, dims)
    shape, numbers = fixed(x.shape), fixed(target)
    if shape is not None and numbers is not None:
        return propagate_reshaped(x, tuple(_resolve(shape, numbers, copies)))
    return propagate_reshaped(x, _resolve_symbolic(x.shape, target, copies))


@op("Reshape", infer=_infer_reshape, rows=IN_ORDER, kind="view")
def reshape_1(x: Array, /, *, shape: Sequence[int]) -> Array:
    return x.reshape(_resolve(x.shape, shape, copies=True))


@op("Reshape", since=5, infer=_infer_reshape, rows=IN_ORDER, kind="view")
def reshape(x: Array, shape: Array, /, *, allowzero: int = 0) -> Array:
    target = integers(shape, "the shape")
    if target and 0 not in target and min(target) >= -1:
        return x.reshape(target)
    return x.reshape(_resolve(x.shape, target, not allowzero))


def _require_valid(target: Sequence[Dim], rank: int | None, copies: bool) -> None:
    if target.count(-1) > 1 or any(isinstance(dim, int) and dim < -1 for dim in target):
        raise ValueError(f"the only negative size allowed is a single -1, got {list(target)}")
    if copies and rank is not None and 0 in target[rank:]:
        raise ValueError(f"a 0 in {list(target)} copies an axis that rank {rank} does not have")


def _resolve(shape: Sequence[int], target: Sequence[int], copies: bool) -> list[int]:
    _require_valid(target, len(shape), copies)
    dims = [shape[axis] if copies and dim == 0 else dim for axis, dim in enumerate(target)]
    if -1 in target:
        # Copied axes cancel, so that an empty batch still determines the size that is left.
        copied = [axis for axis, dim in enumerate(target) if copies and dim == 0]
        total = math.prod(dim for axis, dim in enumerate(shape) if axis not in copied)
        taken = -math.prod(dim for axis, dim in enumerate(target) if axis not in copied)
        if taken == 0:
            raise ValueError(f"with allowzero, 0 and -1 cannot both appear, got {list(target)}")
        dims[target.index(-1)] = total // taken
    if math.prod(dims) != math.prod(shape):
        raise ValueError(f"cannot reshape {list(shape)} into {list(target)}")
    return dims


def _resolve_symbolic(shape: Shape, target: Shape, copies: bool) -> Shape:
    dims: list[Dim] = []
    total, taken = list(shape), []
    for axis, dim in enumerate(target):
        source = shape[axis] if axis < len(shape) else None
        if dim == source or (copies and dim == 0):
            dims.append(shape[axis])
            total[axis] = 1
        elif copies and source is not None and isinstance(dim, Size) and sizes.least(dim) < 1:
            is_copied = 1 - sizes.minimum(dim, 1)
            same = _zero_together(dim, source)
            dims.append(dim if same else sizes.maximum(dim, source * is_copied))
            total[axis] = source + (1 - source) * is_copied
            taken.append(sizes.maximum(dim, 1))
        else:
            dims.append(dim)
            taken.append(dim)
    if -1 not in target:
        # An entry that turns out to be -1 leaves the other axes as they are.
        return tuple(
            dim if sizes.least(entry) >= 0 or entry in shape else _inferred_size(shape, dims, axis)
            for axis, (dim, entry) in enumerate(zip(dims, target, strict=True))
        )
    divisor = -math.prod(taken)
    if divisor == 0:
        raise ValueError(f"with allowzero, 0 and -1 cannot both appear, got {list(target)}")
    dims[target.index(-1)] = math.prod(total) // divisor
    return tuple(dims)


def _inferred_size(shape: Shape, dims: Sequence[Dim], axis: int) -> Dim:
    """The size of an axis whose entry may be -1, from the number of elements."""
    others = [dim for index, dim in enumerate(dims) if index != axis]
    if any(sizes.least(dim) < 1 for dim in others):
        return sizes.unknown()
    size: Dim = math.prod(shape) // math.prod(others)
    return size


def _zero_together(entry: Size, source: Dim) -> bool:
    """Whether `source` is zero on every run where `entry` is."""
    coefficient = math.gcd(*(coefficient for _, coefficient in entry.terms))
    return source * coefficient % entry == 0

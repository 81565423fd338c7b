"""Operators that read a tensor at given indices."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.common.operands import propagate, replaced, require_indices
from flowrt_kernels.ops.common.row_rules import axes_except, rank_of
from flowrt_kernels.ops.common.shape_rules import normalize_axis
from flowrt_kernels.registry import BatchAxis, Call, op
from flowrt_kernels.sizes import Dim
from flowrt_kernels.specs import Spec, describe


def _infer_gather(call: Call) -> Spec:
    x, indices = call[0], call[1]
    if x.shape is None or indices.shape is None:
        return Spec(x.dtype)
    axis = normalize_axis(call.attributes["axis"], len(x.shape))
    result = Spec(x.dtype, replaced(x.shape, axis, *indices.shape))
    chosen = indices.constant
    if chosen is None:
        return result
    return propagate(result, lambda content: gather(content, chosen, axis=axis), x)


def gather_rows(call: Call) -> Iterator[BatchAxis]:
    rank, added = rank_of(call), rank_of(call, 1)
    chosen = normalize_axis(call.attributes["axis"], rank)
    yield from (BatchAxis({0: axis}, axis) for axis in range(chosen))
    yield from (BatchAxis({1: axis}, chosen + axis) for axis in range(added))
    yield from (BatchAxis({0: axis}, axis + added - 1) for axis in range(chosen + 1, rank))


@op("Gather", infer=_infer_gather, rows=gather_rows, kind="move")
def gather(x: Array, indices: Array, /, *, axis: int = 0) -> Array:
    axis = normalize_axis(axis, x.ndim)
    if indices.dtype.kind != "i" or not x.size:  # NumPy checks the rest
        require_indices(indices, x.shape[axis], axis)
    # `take` is the quicker, but would first copy the whole of a strided input.
    if x.flags.c_contiguous and x.flags.aligned:
        return np.asarray(x.take(indices, axis), x.dtype)
    index: tuple[Any, ...] = (*[slice(None)] * axis, indices, ...)
    return np.asarray(x[index])


def _element_rows(call: Call) -> Iterator[BatchAxis]:
    chosen = normalize_axis(call.attributes["axis"], rank_of(call))
    yield from axes_except(call, [chosen], inputs=(0, 1))
    yield BatchAxis({1: chosen}, chosen)


@op(
    "GatherElements",
    since=11,
    infer=lambda call: Spec(call[0].dtype, call[1].shape),
    rows=_element_rows,
    kind="move",
)
def gather_elements(x: Array, indices: Array, /, *, axis: int = 0) -> Array:
    return x[element_index(x, indices, axis)]


def element_index(x: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    """A NumPy index that takes `indices` on one axis, and each index's own place on the others."""
    axis = normalize_axis(axis, x.ndim)
    check_element_indices(Spec(x.dtype, x.shape), Spec(indices.dtype, indices.shape), axis)
    require_indices(indices, x.shape[axis], axis)
    return replaced(np.indices(indices.shape, sparse=True), axis, indices)


def check_element_indices(x: Spec, indices: Spec, axis: int) -> None:
    """For tensors of known shapes, and an axis that is counted from the front."""
    sizes, taken = x.static_shape or (), indices.static_shape or ()
    if len(taken) != len(sizes) or any(
        taken[other] > sizes[other] for other in range(len(sizes)) if other != axis
    ):
        raise ValueError(
            f"indices must have the data's rank and be no larger except on axis {axis}, "
            f"got {indices!r} for {x!r}"
        )


def _infer_gather_nd(call: Call) -> Spec:
    x, indices, batch_dims = call[0], call[1], call.attributes["batch_dims"]
    if x.shape is None or not indices.shape or not isinstance(indices.shape[-1], int):
        return Spec(x.dtype)
    _require_tuples(x.shape, indices.shape, batch_dims)
    return Spec(x.dtype, indices.shape[:-1] + x.shape[batch_dims + indices.shape[-1] :])


def _tuple_rows(call: Call) -> Iterator[BatchAxis]:
    shared, tuples = call.attributes["batch_dims"], rank_of(call, 1) - 1
    yield from (BatchAxis({0: axis, 1: axis}, axis) for axis in range(shared))
    yield from (BatchAxis({1: axis}, axis) for axis in range(shared, tuples))


@op("GatherND", since=11, infer=_infer_gather_nd, rows=_tuple_rows, kind="move")
def gather_nd(x: Array, indices: Array, /, *, batch_dims: int = 0) -> Array:
    index = tuple_index(x, indices, batch_dims)
    if not index:
        return np.broadcast_to(x, indices.shape[:-1] + x.shape)
    return np.asarray(x[index], x.dtype)


def tuple_index(x: Array, indices: Array, batch_dims: int = 0) -> tuple[Array, ...]:
    """A NumPy index from the coordinates along the last axis of `indices`."""
    _require_tuples(x.shape, indices.shape, batch_dims)
    if x.shape[:batch_dims] != indices.shape[:batch_dims]:
        raise ValueError(
            f"the first {batch_dims} sizes must match, got {describe(x)} and {describe(indices)}"
        )
    coordinates = [indices[..., column] for column in range(indices.shape[-1])]
    for axis, coordinate in enumerate(coordinates, batch_dims):
        require_indices(coordinate, x.shape[axis], axis)
    places = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return (*(np.broadcast_to(place, indices.shape[:-1]) for place in places), *coordinates)


def _require_tuples(shape: Sequence[Dim], indices: Sequence[Dim], batch_dims: int) -> None:
    if not 0 <= batch_dims < min(len(shape), len(indices)):
        raise ValueError(
            f"data and indices must have more than {batch_dims} axes, "
            f"got {list(shape)} and {list(indices)}"
        )
    if isinstance(indices[-1], int) and indices[-1] > len(shape) - batch_dims:
        raise ValueError(
            f"an index may have at most {len(shape) - batch_dims} coordinates, got {indices[-1]}"
        )

"""Operators that make a tensor from attributes, sizes or indices."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from flowrt_kernels import sizes
from flowrt_kernels.dtypes import FLOAT32, INT64, STRING, Array, DType, from_code
from flowrt_kernels.ops.common.operands import (
    integers,
    listed_dims,
    require_sizes,
    scalar,
    scalar_dim,
)
from flowrt_kernels.ops.common.row_rules import rank_of
from flowrt_kernels.ops.common.shape_rules import like_input_or_dtype, normalize_axis
from flowrt_kernels.registry import BatchAxis, Call, op
from flowrt_kernels.sizes import Dim
from flowrt_kernels.specs import Spec, describe


def _infer_constant(call: Call) -> Spec:
    return Spec.of(constant(**call.attributes))


@op("Constant", infer=_infer_constant, kind="fill")
def constant(
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
    value_string: str | None = None,
    value_strings: Sequence[str] | None = None,
) -> Array:
    by_type = {
        None: (value, sparse_value),
        FLOAT32: (value_float, value_floats),
        INT64: (value_int, value_ints),
        STRING: (value_string, value_strings),
    }
    given = [np.asarray(v, t) for t, values in by_type.items() for v in values if v is not None]
    if len(given) != 1:
        raise ValueError(f"exactly one value attribute is required, got {len(given)}")
    return given[0]


def _infer_constant_of_shape(call: Call) -> Spec:
    shape = listed_dims(call[0])
    require_sizes(shape or ())
    return Spec(_fill_value(call.attributes["value"]).dtype, shape)


def _filled_rows(call: Call) -> Iterator[BatchAxis]:
    for axis in range(len(listed_dims(call[0]) or ())):
        yield BatchAxis({}, axis, stated=[(0, axis)])


@op("ConstantOfShape", since=9, infer=_infer_constant_of_shape, rows=_filled_rows, kind="fill")
def constant_of_shape(shape: Array, /, *, value: Array | None = None) -> Array:
    dims = integers(shape, "the shape")
    require_sizes(dims)
    return np.full(dims, _fill_value(value))


def _fill_value(value: Array | None) -> Array:
    if value is not None and value.size != 1:
        raise ValueError(f"value must hold one element, got {describe(value)}")
    return np.zeros((), FLOAT32) if value is None else value.reshape(())


@op("EyeLike", since=9, infer=like_input_or_dtype, kind="fill")
def eye_like(x: Array, /, *, dtype: int | None = None, k: int = 0) -> Array:
    if x.ndim != 2:
        raise ValueError(f"the input must have rank 2, got {describe(x)}")
    return np.eye(x.shape[0], x.shape[1], k, x.dtype if dtype is None else from_code(dtype))


def _infer_range(call: Call) -> Spec:
    start, limit, delta = call[0], call[1], call[2]
    length: Dim = sizes.unknown()
    if start.constant is not None and limit.constant is not None and delta.constant is not None:
        working = _working_type(start.constant.dtype, call.attributes["stash_type"])
        length = _range_length(start.constant, limit.constant, delta.constant, working)
    elif start.dims and limit.dims and delta.dims:
        step = delta.dims[0]
        if isinstance(step, int) and step:
            span = limit.dims[0] - start.dims[0] if step > 0 else start.dims[0] - limit.dims[0]
            length = sizes.maximum((span + abs(step) - 1) // abs(step), 0)
    return Spec(start.dtype, (length,))


@op("Range", since=11, infer=_infer_range, kind="fill")
def range_(start: Array, limit: Array, delta: Array, /, *, stash_type: int = 1) -> Array:
    working = _working_type(start.dtype, stash_type)
    steps = np.arange(_range_length(start, limit, delta, working)).astype(working, copy=False)
    values: Array = steps * delta.astype(working).reshape(()) + start.astype(working).reshape(())
    return values.astype(start.dtype, copy=False)


def _working_type(dtype: DType, stash_type: int) -> DType:
    return from_code(stash_type) if dtype.kind != "i" and dtype.itemsize == 2 else dtype


def _range_length(start: Array, limit: Array, delta: Array, working: DType) -> int:
    first, end, step = scalar(start, "start"), scalar(limit, "limit"), scalar(delta, "delta")
    if step == 0:
        raise ValueError("delta cannot be 0")
    if working.kind in "iu":
        return max(-int((first - end) // step), 0)
    count = float(working.type(end) - working.type(first)) / float(step)
    if not math.isfinite(count):
        raise ValueError(f"the range must be finite, got {first} to {end} by {step}")
    return max(math.ceil(count), 0)


def _infer_one_hot(call: Call) -> Spec:
    shape, depth = call[0].shape, call[1]
    if shape is None:
        return Spec(call[2].dtype)
    axis = normalize_axis(call.attributes["axis"], len(shape) + 1)
    classes = scalar_dim(depth) if depth.constant is None else _depth(depth.constant)
    return Spec(call[2].dtype, (*shape[:axis], classes, *shape[axis:]))


def _one_hot_rows(call: Call) -> Iterator[BatchAxis]:
    rank = rank_of(call)
    classes = normalize_axis(call.attributes["axis"], rank + 1)
    return (BatchAxis({0: axis}, axis + (axis >= classes)) for axis in range(rank))


@op("OneHot", since=9, infer=_infer_one_hot, rows=_one_hot_rows)
def one_hot_9(indices: Array, depth: Array, values: Array, /, *, axis: int = -1) -> Array:
    """A negative index selects no class."""
    if values.size != 2:
        raise ValueError(f"values must be [off_value, on_value], got {describe(values)}")
    axis = normalize_axis(axis, indices.ndim + 1)
    classes = np.arange(_depth(depth)).reshape(-1, *[1] * (indices.ndim - axis))
    hot = np.expand_dims(indices.astype(INT64, copy=False), axis) == classes
    result: Array = values.take(hot.view(np.uint8))
    return result


@op("OneHot", since=11, infer=_infer_one_hot, rows=_one_hot_rows)
def one_hot(indices: Array, depth: Array, values: Array, /, *, axis: int = -1) -> Array:
    whole = indices.astype(INT64, copy=False)
    return one_hot_9(np.where(whole < 0, whole + _depth(depth), whole), depth, values, axis=axis)


def _depth(depth: Array) -> int:
    classes = scalar(depth, "depth")
    if not 0 <= classes < math.inf:
        raise ValueError(f"depth must be a number of classes, got {classes}")
    return int(classes)

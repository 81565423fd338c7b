"""Operators that choose elements by their values."""

import math

import numpy as np

from flowrt_kernels import sizes
from flowrt_kernels.dtypes import BOOL, INT64, STRING, Array
from flowrt_kernels.ops.common.operands import replaced, scalar, scalar_dim
from flowrt_kernels.ops.common.precision import widen
from flowrt_kernels.ops.common.row_rules import outside_axis
from flowrt_kernels.ops.common.shape_rules import normalize_axis
from flowrt_kernels.ops.tensor.gather import gather
from flowrt_kernels.registry import Call, op
from flowrt_kernels.sizes import Dim, Shape
from flowrt_kernels.specs import Spec, describe

# Below this length a full sort is as quick as selecting first.
_SHORT_ROW = 64


def _selected(x: Spec, axis: int | None, count: Dim) -> Shape | None:
    """The shape of `count` slices along an axis, or of `count` elements if there is none."""
    if axis is None:
        return (count,)
    return None if x.shape is None else replaced(x.shape, normalize_axis(axis, len(x.shape)), count)


def _infer_compress(call: Call) -> Spec:
    condition = call[1].constant
    count = sizes.unknown() if condition is None else int(np.count_nonzero(condition))
    return Spec(call[0].dtype, _selected(call[0], call.attributes["axis"], count))


@op("Compress", since=9, infer=_infer_compress)
def compress(x: Array, condition: Array, /, *, axis: int | None = None) -> Array:
    if condition.ndim != 1 or condition.dtype != BOOL:
        raise ValueError(f"the condition must be a list of booleans, got {describe(condition)}")
    return gather(x.ravel() if axis is None else x, np.flatnonzero(condition), axis=axis or 0)


def _infer_non_zero(call: Call) -> Spec:
    x = call[0]
    count = sizes.unknown() if x.constant is None else non_zero(x.constant).shape[1]
    return Spec(INT64, (sizes.unknown() if x.rank is None else x.rank, count))


@op("NonZero", since=9, infer=_infer_non_zero)
def non_zero(x: Array, /) -> Array:
    return np.argwhere(widen(x)).T.astype(INT64, copy=False)


def _infer_top_k(call: Call) -> list[Spec]:
    k = call.attributes["k"] if "k" in call.attributes else scalar_dim(call[1])
    if isinstance(k, int) and k < 0:
        raise ValueError(f"k cannot be negative, got {k}")
    shape = _selected(call[0], call.attributes["axis"], k)
    return [Spec(call[0].dtype, shape), Spec(INT64, shape)]


@op("TopK", infer=_infer_top_k, rows=outside_axis)
def top_k_1(x: Array, /, *, k: int, axis: int = -1) -> tuple[Array, Array]:
    return top_k(x, np.array(k), axis=axis)


@op("TopK", since=10, infer=_infer_top_k, rows=outside_axis)
def top_k(
    x: Array, k: Array, /, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Array, Array]:
    """NaN ranks above every number. The result is sorted even where any order would do."""
    axis, count = normalize_axis(axis, x.ndim), scalar(k, "k")
    if not 0 <= count <= x.shape[axis]:
        raise ValueError(f"k must be from 0 to the axis's size, {x.shape[axis]}, got {count}")
    rows = widen(x).swapaxes(axis, -1)
    candidates = _top_indices(rows, count, bool(largest))
    if candidates is None:
        indices = _ranking(rows, bool(largest))[..., :count]
    else:
        order = _ranking(np.take_along_axis(rows, candidates, -1), bool(largest))
        indices = np.take_along_axis(candidates, order, -1)
    indices = indices.swapaxes(axis, -1).astype(INT64, order="C")
    return np.take_along_axis(x, indices, axis), indices


def _top_indices(rows: Array, count: int, largest: bool) -> Array | None:
    """The indices of each row's top `count`, in index order, unless a tie makes them ambiguous."""
    length = rows.shape[-1]
    if length < _SHORT_ROW or not count:
        return None
    place = length - count if largest else count - 1
    threshold = np.partition(rows, place)[..., place, None]
    chosen = ~(rows < threshold) if largest else rows <= threshold
    if (np.count_nonzero(chosen, axis=-1) != count).any():
        return None
    columns: Array = np.flatnonzero(chosen) % length
    return columns.reshape(*rows.shape[:-1], count)


def _ranking(rows: Array, largest: bool) -> Array:
    """Ties go to the lower index. Negating to sort downwards would overflow integers."""
    if largest:
        from_the_end = rows[..., ::-1].argsort(kind="stable")
        return np.asarray(rows.shape[-1] - 1 - from_the_end[..., ::-1])
    return rows.argsort(kind="stable")


def _infer_unique(call: Call) -> list[Spec]:
    x, axis = call[0], call.attributes["axis"]
    count: Dim = sizes.unknown()
    length: Dim = sizes.unknown()
    if x.shape is not None:
        length = math.prod(x.shape) if axis is None else x.shape[normalize_axis(axis, len(x.shape))]
    per_distinct = Spec(INT64, (count,))
    values = Spec(x.dtype, _selected(x, axis, count))
    return [values, per_distinct, Spec(INT64, (length,)), per_distinct]


@op("Unique", since=11, infer=_infer_unique)
def unique(x: Array, /, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, ...]:
    if axis is None:
        x, axis = x.ravel(), 0
    axis = normalize_axis(axis, x.ndim)
    keys = widen(x)
    if x.ndim > 1 and x.dtype == STRING:  # NumPy compares slices of numbers only
        keys = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    _, first, inverse, counts = np.unique(keys, True, True, True, axis if x.ndim > 1 else None)
    if not sorted:
        order = first.argsort()
        first, inverse, counts = first[order], order.argsort()[inverse], counts[order]
    return x.take(first, axis), *(part.astype(INT64).ravel() for part in (first, inverse, counts))

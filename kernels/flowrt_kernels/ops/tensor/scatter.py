"""Operators that copy a tensor, with updates written or accumulated at given indices."""

from collections.abc import Iterator

import numpy as np

from flowrt_kernels.dtypes import INT64, Array
from flowrt_kernels.ops.common.operands import integers, replaced, require_choice
from flowrt_kernels.ops.common.precision import is_float, narrow, widen
from flowrt_kernels.ops.common.row_rules import axes_except, leading
from flowrt_kernels.ops.common.shape_rules import like_input, normalize_axis
from flowrt_kernels.ops.tensor.gather import element_index, tuple_index
from flowrt_kernels.registry import BatchAxis, Call, op
from flowrt_kernels.specs import describe

_REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def _element_rows(call: Call) -> Iterator[BatchAxis]:
    return axes_except(call, [call.attributes["axis"]], inputs=(0, 1, 2))


@op("Scatter", since=9, infer=like_input, rows=_element_rows)
@op("ScatterElements", since=11, infer=like_input, rows=_element_rows)
def scatter_elements(
    x: Array, indices: Array, updates: Array, /, *, axis: int = 0, reduction: str = "none"
) -> Array:
    _require_updates(updates, x, indices.shape)
    return _scattered(x, element_index(x, indices, axis), updates, reduction)


@op("ScatterND", since=11, infer=like_input)
def scatter_nd(x: Array, indices: Array, updates: Array, /, *, reduction: str = "none") -> Array:
    index = tuple_index(x, indices)
    _require_updates(updates, x, indices.shape[:-1] + x.shape[len(index) :])
    # A leading axis of one gives even an index without coordinates something to address.
    leading = np.zeros((1, *indices.shape[:-1]), INT64)
    return _scattered(x[None], (leading, *index), updates[None], reduction).squeeze(0)


def _require_updates(updates: Array, x: Array, shape: tuple[int, ...]) -> None:
    if updates.shape != shape or updates.dtype != x.dtype:
        raise ValueError(
            f"updates must have the data's type and shape {list(shape)}, got {describe(updates)}"
        )


def _scattered(x: Array, index: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    require_choice("reduction", reduction, ("none", *_REDUCTIONS, "mean"))
    if reduction == "none":
        result = x.copy()
        result[index] = updates
        return result
    if reduction == "mean":
        return _scattered_mean(x, index, updates)
    result = widen(x).copy()
    _REDUCTIONS[reduction].at(result, index, widen(updates))
    return narrow(result, x.dtype)


def _scattered_mean(x: Array, index: tuple[Array, ...], updates: Array) -> Array:
    """The sums are taken in a wider type, since a mean can fit where its sum does not."""
    floating = is_float(x.dtype)
    if not floating and x.dtype.kind not in "iu":
        raise ValueError(f"the reduction 'mean' needs integers or floats, got {describe(x)}")
    wider = (np.float64, np.longdouble) if floating else (np.int64, object)
    totals = x.astype(wider[x.itemsize == 8])
    counts = np.ones(x.shape, totals.dtype)
    np.add.at(totals, index, updates.astype(totals.dtype))
    np.add.at(counts, index, 1)
    return narrow(totals / counts if floating else totals // counts, x.dtype)


@op(
    "TensorScatter", since=24, infer=like_input, rows=leading(0, 1, 2), kind="move", in_place={0: 0}
)
def tensor_scatter(
    cache: Array,
    update: Array,
    write_indices: Array | None = None,
    /,
    *,
    axis: int = -2,
    mode: str = "linear",
    overwrite: tuple[int, ...] = (),
) -> Array:
    require_choice("mode", mode, ("linear", "circular"))
    axis = normalize_axis(axis, cache.ndim)
    if axis == 0:
        raise ValueError("the sequence axis cannot be the batch axis, 0")
    batch, capacity = cache.shape[0], cache.shape[axis]
    length = min(update.shape[axis], capacity) if update.ndim == cache.ndim else capacity
    _require_updates(update, cache, replaced(cache.shape, axis, length))
    starts = [0] * batch if write_indices is None else integers(write_indices, "write_indices")
    if len(starts) != batch:
        raise ValueError(f"write_indices must have {batch} entries, got {len(starts)}")
    if mode == "linear" and not all(0 <= start <= capacity - length for start in starts):
        raise IndexError(f"{length} steps written at {starts} do not fit a cache of {capacity}")
    places = (np.array(starts, INT64)[:, None] % capacity + np.arange(length)) % capacity
    result = cache if overwrite else cache.copy()
    np.moveaxis(result, axis, 1)[np.arange(batch)[:, None], places] = np.moveaxis(update, axis, 1)
    return result

"""Reads and writes at given indices. torch never sees an index that is out of range."""

from collections.abc import Collection

import torch
from torch import Tensor

from flowrt.backends.torch.lowerings.registry import lowering
from flowrt.backends.torch.run_state import RunState
from flowrt.graph import Graph, Node
from flowrt_kernels.ops.common.operands import replaced
from flowrt_kernels.ops.common.shape_rules import normalize_axis

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


def safe_indices(
    indices: Tensor, x: Tensor, axis: int, run: RunState, *, from_end: bool = True
) -> Tensor:
    """Indices into an axis of `x`, counted from its front. One out of range fails the run."""
    size = x.shape[axis]

    def error(index: int) -> Exception:
        return IndexError(f"index {index} is out of range for axis {axis} of size {size}")

    if not size and indices.numel():
        raise IndexError(f"axis {axis} is empty, so no index is in range")
    run.expect(indices, -size if from_end else 0, size - 1, error)
    return indices.long().remainder(size or 1)


@lowering("Gather-1")
def gather(x: Tensor, indices: Tensor, /, *, axis: int, run: RunState) -> Tensor:
    axis = normalize_axis(axis, x.ndim)
    if indices.ndim == 0 and (known := run.known(indices)) is not None:
        return x.select(axis, int(known))
    rows = x.index_select(axis, safe_indices(indices, x, axis, run).flatten())
    return rows.reshape(replaced(x.shape, axis, *indices.shape))


@lowering("GatherElements-11")
def gather_elements(x: Tensor, indices: Tensor, /, *, axis: int, run: RunState) -> Tensor:
    return x.gather(axis, safe_indices(indices, x, normalize_axis(axis, x.ndim), run))


def _coordinates(x: Tensor, indices: Tensor, batch_dims: int, run: RunState) -> tuple[Tensor, ...]:
    if x.shape[:batch_dims] != indices.shape[:batch_dims]:
        raise ValueError(f"the first {batch_dims} sizes of the data and the indices must match")
    places = (
        torch.arange(size, device=run.device).view(size, *[1] * (indices.ndim - 2 - axis))
        for axis, size in enumerate(x.shape[:batch_dims])
    )
    columns = enumerate(indices.unbind(-1), batch_dims)
    return (*places, *(safe_indices(column, x, axis, run) for axis, column in columns))


def _refuse_unknown_coordinates(graph: Graph, node: Node) -> str | None:
    count = (graph.spec(node.inputs[1]).shape or (0,))[-1]
    return None if isinstance(count, int) and count else "an index may have no coordinates"


@lowering("GatherND-11", refuses=_refuse_unknown_coordinates)
def gather_nd(x: Tensor, indices: Tensor, /, *, batch_dims: int, run: RunState) -> Tensor:
    index = _coordinates(x, indices, batch_dims, run)
    # torch reads an index of rank 0 back to the host.
    return x[tuple(part[None] for part in index)][0]


@lowering("ScatterND-11", refuses=_refuse_unknown_coordinates)
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, /, *, run: RunState) -> Tensor:
    if updates.shape != (shape := indices.shape[:-1] + x.shape[indices.shape[-1] :]):
        raise ValueError(f"updates must have shape {list(shape)}, got {list(updates.shape)}")
    return x.index_put([part[None] for part in _coordinates(x, indices, 0, run)], updates[None])


def _refuse_mean(graph: Graph, node: Node) -> str | None:
    reduction = node.attribute("reduction")
    return None if reduction in ("none", *_REDUCTIONS) else f"its reduction is {reduction!r}"


@lowering("ScatterElements-11", refuses=_refuse_mean)
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, /, *, axis: int, reduction: str, run: RunState
) -> Tensor:
    index = safe_indices(indices, x, normalize_axis(axis, x.ndim), run)
    if reduction == "none":
        return x.scatter(axis, index, updates)
    return x.scatter_reduce(axis, index, updates, _REDUCTIONS[reduction])


@lowering("TensorScatter-24")
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    /,
    *,
    axis: int,
    mode: str,
    overwrite: Collection[int],
    run: RunState,
) -> Tensor:
    axis = normalize_axis(axis, cache.ndim)
    capacity, length = cache.shape[axis], update.shape[axis]
    if not axis or update.shape != replaced(cache.shape, axis, min(length, capacity)):
        raise ValueError(f"the update must fit the cache, and may be shorter only on axis {axis}")
    places = torch.arange(length, device=run.device).view(length, *[1] * (cache.ndim - 1 - axis))
    if starts is not None:
        places = places + starts.view(len(cache), *[1] * (cache.ndim - 1))
    if starts is not None and mode == "linear":
        problem = f"{length} steps written at {{}} do not fit a cache of {capacity}"
        run.expect(starts, 0, capacity - length, lambda start: IndexError(problem.format(start)))
    index = places.remainder(capacity or 1).expand_as(update)
    if not overwrite:
        return cache.scatter(axis, index, update)
    if mode == "linear":  # A write that does not fit must leave the caller's cache as it was.
        update = torch.where((index == places).all(), update, cache.gather(axis, index))
    return cache.scatter_(axis, index, update)

"""`session.map_blocks`: Dask arrays in and out, with one task for each block of rows."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, Task, TaskRef

from flowrt.api.batches import Batching, run_batch, unequal, with_location
from flowrt.api.serialized_model import Handle
from flowrt.device.backend import RunContext
from flowrt.device.work import sizes_in, with_sizes
from flowrt.errors import InvalidArgument
from flowrt.schedule.tasks import Run
from flowrt.schedule.threads import task_cancelled
from flowrt_kernels.dtypes import Array, DType
from flowrt_kernels.specs import Spec, Value, describe


@dataclass(frozen=True)
class _Block:
    number: int
    first_row: int
    length: int


@dataclass(frozen=True)
class _Column:
    """The type and shape that every block of one output must have."""

    name: str
    axis: int
    dtype: DType
    row_shape: tuple[int, ...]

    def shape(self, rows: Any) -> tuple[Any, ...]:
        return *self.row_shape[: self.axis], rows, *self.row_shape[self.axis :]


def map_blocks(
    handle: Handle, feeds: Mapping[str, Any], names: Sequence[str] | None
) -> dict[str, da.Array]:
    batching = Batching(handle.engine, names)
    handle.engine.feeds.check_names(feeds)
    arrays, lengths = _in_blocks(handle, batching.input_axes, feeds)
    starts = accumulate(lengths, initial=0)
    blocks = [_Block(number, next(starts), length) for number, length in enumerate(lengths)]
    token = uuid.uuid4().hex
    results = _results(handle, batching, arrays, blocks, names, f"flowrt-block-{token}")
    columns = _inferred(handle, batching, arrays) or _observed(batching, results, blocks[0])
    outputs = {}
    for index, column in enumerate(columns):
        name = f"output{index}-{token}"
        layer: dict[Any, Any] = {}
        for block in blocks:
            key = (name, *_position(column.axis, len(column.row_shape) + 1, block.number))
            source = TaskRef((results.name, block.number))
            layer[key] = Task(key, _take, source, index, DataNode(None, (column, block)))
        graph = _graph(name, layer, results)
        chunks = [size if isinstance(size, tuple) else (size,) for size in column.shape(lengths)]
        outputs[column.name] = da.Array(graph, name, tuple(chunks), column.dtype)
    return outputs


def _in_blocks(
    handle: Handle, axes: Mapping[str, int], feeds: Mapping[str, Any]
) -> tuple[dict[str, da.Array], tuple[int, ...]]:
    """Every feed as a Dask array chunked only by rows, like the first that has several blocks."""
    arrays = {
        name: _as_dask(handle, name, feed) for name, feed in feeds.items() if feed is not None
    }
    cuts = {n: a.chunks[axes[n]] for n, a in arrays.items() if a.ndim > axes.get(n, a.ndim)}
    if not cuts:
        raise InvalidArgument("map_blocks needs an input that has rows; use run or delayed")
    totals = {name: sum(lengths) for name, lengths in cuts.items()}
    if len(set(totals.values())) > 1:
        raise unequal(totals)
    guide = next(
        (lengths for lengths in cuts.values() if len(lengths) > 1), (max(totals.values()),)
    )
    lengths = tuple(filter(None, guide)) or (0,)
    for name, array in arrays.items():
        whole: dict[int, Any] = dict.fromkeys(range(array.ndim), -1)
        arrays[name] = array.rechunk(whole | {axes[name]: lengths} if name in cuts else whole)
    return arrays, lengths


def _as_dask(handle: Handle, name: str, feed: Any) -> da.Array:
    if not isinstance(feed, da.Array):
        dtype = None if hasattr(feed, "__array__") else handle.engine.model.inputs[name].dtype
        # Unhashed, since Dask gives a square array and its transpose one name.
        array: da.Array = da.from_array(np.asarray(feed, dtype), chunks=-1, name=False)
        return array
    if np.isnan(feed.shape).any():
        raise InvalidArgument(
            f"input {name!r} has blocks of unknown size; call its compute_chunk_sizes() first"
        )
    return feed


def _results(
    handle: Handle,
    batching: Batching,
    arrays: Mapping[str, da.Array],
    blocks: Sequence[_Block],
    names: Sequence[str] | None,
    name: str,
) -> da.Array:
    """A Dask array used only for its graph: each block is the list of one batch's outputs."""
    layer: dict[Any, Any] = {handle.key: DataNode(handle.key, handle)}
    for block in blocks:
        sources = [
            TaskRef((array.name, *_position(batching.input_axes.get(n), array.ndim, block.number)))
            for n, array in arrays.items()
        ]
        key, job = (name, block.number), DataNode(None, (names, list(arrays), block))
        layer[key] = Task(key, _run_block, TaskRef(handle.key), job, *sources)
    graph = _graph(name, layer, *arrays.values())
    return da.Array(graph, name, ((1,) * len(blocks),), np.dtype(object))


def _graph(name: str, layer: Mapping[Any, Any], *sources: Any) -> HighLevelGraph:
    return HighLevelGraph.from_collections(name, layer, sources)


def _position(axis: int | None, rank: int, number: int) -> list[int]:
    return [number if index == axis else 0 for index in range(rank)]


def _inferred(
    handle: Handle, batching: Batching, arrays: Mapping[str, da.Array]
) -> list[_Column] | None:
    """The outputs' types and shapes, if inference knows them all."""
    engine, graph = handle.engine, handle.engine.usual.plan.graph
    given = sizes_in(engine.usual.plan.graph, {name: x.shape for name, x in arrays.items()})
    specs = dict(zip(engine.model.outputs, map(graph.spec, graph.outputs), strict=True))
    columns = []
    for name, axis in zip(batching.names, batching.output_axes, strict=True):
        spec = with_sizes(specs.get(name, Spec()), given)
        if spec.dtype is None or (shape := spec.static_shape) is None:
            return None
        columns.append(_column(name, axis, spec.dtype, shape))
    return columns


def _observed(batching: Batching, results: da.Array, first: _Block) -> list[_Column]:
    """The outputs' types and shapes, by computing the first block."""
    values = map(_as_array, results.to_delayed(optimize_graph=False)[first.number].compute())
    parts = zip(batching.names, batching.output_axes, values, strict=True)
    return [_column(name, axis, array.dtype, array.shape) for name, axis, array in parts]


def _column(name: str, axis: int, dtype: DType, shape: tuple[int, ...]) -> _Column:
    if len(shape) <= axis:
        raise InvalidArgument(f"output {name!r} has no rows; leave it out with output_names")
    return _Column(name, axis, dtype, shape[:axis] + shape[axis + 1 :])


def _run_block(
    handle: Handle, job: tuple[Sequence[str] | None, Sequence[str], _Block], *arrays: Array
) -> list[Value]:
    names, inputs, block = job
    batching = Batching(handle.engine, names)
    feeds = batching.arrays(dict(zip(inputs, arrays, strict=True)), copied=False)
    place = block.number, block.first_row, block.length
    return run_batch(
        batching, handle.runner, feeds, *place, Run(RunContext(stopped=task_cancelled()))
    )


def _take(values: Sequence[Value], index: int, expected: tuple[_Column, _Block]) -> Array:
    column, block = expected
    array = _as_array(values[index])
    if array.shape != column.shape(block.length):
        error = InvalidArgument(
            f"output {column.name!r} is {describe(array)}, and a block of its Dask array must have "
            f"shape {list(column.shape(block.length))}; use map, or leave it out with output_names"
        )
        raise with_location(error, block.number, block.first_row, block.length)
    return array


def _as_array(value: Value) -> Array:
    """A sequence, such as a classifier's maps of probabilities, becomes an array of objects."""
    if isinstance(value, list):
        return np.fromiter(value, object, len(value))
    return np.asarray(value)

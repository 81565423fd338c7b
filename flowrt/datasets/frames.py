"""Give results as the kind of DataFrame that came in: pandas, Arrow or Dask."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from flowrt.datasets import sizing
from flowrt.datasets.common import require, require_arrow
from flowrt.datasets.computation import Computation
from flowrt.datasets.job import JobOptions
from flowrt.datasets.tables.dataset import Dataset, open_dataset
from flowrt.datasets.tables.results import ERROR_COLUMN, Result
from flowrt.datasets.tables.transform import Function, Transform
from flowrt_kernels.interrupts import import_whole
from flowrt_kernels.specs import Spec


def is_dask_frame(value: object) -> bool:
    return hasattr(value, "__dask_graph__") and hasattr(value, "columns")


def as_frame(source: Any, dataset: Dataset, results: Callable[[Dataset], Iterable[Result]]) -> Any:
    """The kept columns and the outputs: for Arrow as Arrow, and else as pandas with its index."""
    arrow = require_arrow("A DataFrame")
    is_pandas = import_whole("flowrt.datasets.tables.memory").is_pandas(source)
    # pandas' kept columns are taken as they are, since Arrow cannot hold every one.
    tables = [each.table() for each in results(replace(dataset, kept={}) if is_pandas else dataset)]
    table = arrow.spread(arrow.concatenated(tables), unlabelled=False)
    if not is_pandas:
        return table if hasattr(source, "__arrow_c_stream__") else _to_pandas(table)
    frame, names = _to_pandas(table).set_axis(source.index), list(map(str, source.columns))
    for place, (name, kept) in enumerate(dataset.kept.items()):
        column = source.iloc[:, names.index(kept.column)]
        frame.insert(place, column.name if name == kept.column else name, column)
    return frame


def _to_pandas(table: Any) -> Any:
    pd, arrow = require("pandas", "A DataFrame"), require_arrow("A DataFrame")
    pa = arrow.pa
    # Whether a column may have nulls decides its type, so that all of Dask's partitions agree.
    skips = ERROR_COLUMN in table.column_names
    columns = {}
    for about, column in zip(table.schema, table.columns, strict=True):
        is_whole = pa.types.is_integer(about.type) or pa.types.is_boolean(about.type)
        if is_whole and (column.null_count if arrow.is_kept(about) else skips):
            name = str(about.type).title().replace("Ui", "UI").replace("Bool", "boolean")
            columns[about.name] = pd.Series(pd.api.types.pandas_dtype(name).__from_arrow__(column))
        elif arrow.is_text(about.type):
            columns[about.name] = pd.Series(pd.StringDtype("pyarrow").__from_arrow__(column))
        else:
            columns[about.name] = column.to_pandas()
    return pd.DataFrame(columns)


def map_dask_frame(
    frame: Any, computation: Computation, function: Function, options: JobOptions
) -> Any:
    """It stays lazy, but Dask needs the results' types now, so the first good row is run."""
    specs, sample = computation.inputs, frame._meta
    dataset = _open(sample, 0, specs, options.keep)
    transform = Transform.prepare(
        dataset, function, computation.outputs, options.on_error, computation.labels
    )
    for number in range(frame.npartitions):
        partition = frame.partitions[number]
        if len(found := partition.compute() if transform.skips else partition.head(1)):
            transform = transform.with_example(_open(found, number, specs, options.keep), function)
            sample = found.iloc[:1]
            dataset = _open(sample, number, specs, options.keep)
            if transform.example or not transform.skips:
                break
    size = options.batch_size or sizing.batch_size(computation, 2**62, sizing.RowSize.of(dataset))
    mapper = _Mapper(function, specs, options.keep, transform, size)
    mapper.meta = as_frame(sample, dataset, mapper.results).iloc[:0]
    # As a key of its own, the function reaches a worker once, and Dask does not hash its weights.
    shared = import_whole("dask").delayed(_Opaque(mapper), name=mapper.key, traverse=False)
    return frame.map_partitions(_map_partition, shared, meta=mapper.meta, enforce_metadata=False)


def _open(partition: Any, number: int, specs: Mapping[str, Spec], keep: Sequence[str]) -> Dataset:
    dataset = open_dataset({"": partition}, specs, keep=keep)
    memory = import_whole("flowrt.datasets.tables.memory")
    return replace(dataset, sources=[memory.frame_source(partition, f"partition {number}")])


@dataclass
class _Mapper:
    function: Function
    specs: Mapping[str, Spec]
    keep: Sequence[str]
    transform: Transform
    batch_size: int
    meta: Any = None
    key: str = field(default_factory=lambda: f"flowrt-mapper-{uuid.uuid4().hex}")

    def results(self, dataset: Dataset) -> Iterator[Result]:
        for batch in dataset.split(0, dataset.rows).batches(self.batch_size):
            yield self.transform.apply(self.function, batch)


class _Opaque:
    """Dask takes dataclasses apart, and tokenizes what it finds in them."""

    def __init__(self, mapper: _Mapper) -> None:
        self.mapper = mapper

    def __dask_tokenize__(self) -> str:
        return self.mapper.key


def _map_partition(partition: Any, shared: _Opaque, partition_info: Any = None) -> Any:
    mapper, number = shared.mapper, partition_info["number"] if partition_info else 0
    if not len(partition):
        return mapper.meta
    return as_frame(partition, _open(partition, number, mapper.specs, mapper.keep), mapper.results)

"""Put a pandas, Arrow or Dask DataFrame through a function, and give the same kind back."""

from __future__ import annotations

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from flowrt.datasets.common import require
from flowrt.datasets.tables.dataset import Dataset, open_dataset
from flowrt.datasets.tables.transform import Function, Transform
from flowrt_kernels.interrupts import import_whole
from flowrt_kernels.specs import Spec


def is_dask_frame(value: object) -> bool:
    return hasattr(value, "__dask_graph__") and hasattr(value, "columns")


def is_frame(value: object) -> bool:
    return is_dask_frame(value) or hasattr(value, "iloc") or hasattr(value, "__arrow_c_stream__")


def to_pandas(table: Any) -> Any:
    """A table of results as a DataFrame, with a column for each class."""
    pd, pa = require("pandas", "A DataFrame"), import_whole("pyarrow")
    arrow = import_whole(f"{__package__}.arrow")
    table = arrow.spread(table, unlabelled=False)
    # Whether a column may have nulls decides its type, so that all of Dask's partitions agree.
    skips = "error" in table.column_names
    columns = {}
    for field, column in zip(table.schema, table.columns, strict=True):
        is_whole = pa.types.is_integer(field.type) or pa.types.is_boolean(field.type)
        if is_whole and (column.null_count if arrow.is_kept(field) else skips):
            name = str(field.type).title().replace("Ui", "UI").replace("Bool", "boolean")
            columns[field.name] = pd.Series(pd.api.types.pandas_dtype(name).__from_arrow__(column))
        elif arrow.is_text(field.type):
            columns[field.name] = pd.Series(pd.StringDtype("pyarrow").__from_arrow__(column))
        else:
            columns[field.name] = column.to_pandas()
    return pd.DataFrame(columns)


def map_frame(
    frame: Any,
    function: Function,
    specs: Mapping[str, Spec],
    *,
    outputs: Sequence[str],
    keep: Sequence[str] = (),
    on_error: str = "raise",
    labels: Mapping[str, Sequence[Any]] | None = None,
    batch_size: int = 32,
) -> Any:
    """The kept columns and the outputs, with the frame's index. A Dask DataFrame stays lazy."""
    keep = [str(name) for name in keep]
    sample = frame._meta if is_dask_frame(frame) else frame
    dataset = open_dataset({"": sample}, specs, keep=keep)
    transform = Transform.prepare(
        dataset, function, outputs=outputs, on_error=on_error, labels=labels
    )
    mapper = _Mapper(function, specs, keep, transform, batch_size)
    return _map_dask(frame, mapper) if is_dask_frame(frame) else mapper.results(frame, dataset)


@dataclass(frozen=True)
class _Mapper:
    function: Function
    specs: Mapping[str, Spec]
    keep: Sequence[str]
    transform: Transform
    batch_size: int

    def open(self, partition: Any, number: int) -> Dataset:
        dataset = open_dataset({"": partition}, self.specs, keep=self.keep)
        source = import_whole(f"{__package__}.memory").frame_source(
            partition, f"partition {number}"
        )
        return replace(dataset, sources=[source])

    def results(self, frame: Any, dataset: Dataset) -> Any:
        is_pandas = import_whole(f"{__package__}.memory").is_pandas(frame)
        # pandas' kept columns are taken as they are, since Arrow cannot hold every one.
        read = replace(dataset, kept={}) if is_pandas else dataset
        batches = read.split(0, read.rows).batches(self.batch_size)
        tables = [self.transform.apply(self.function, batch).table() for batch in batches]
        table = import_whole(f"{__package__}.arrow").concatenated(tables)
        if not is_pandas:
            return import_whole(f"{__package__}.arrow").spread(table, unlabelled=False)
        results, names = to_pandas(table).set_axis(frame.index), list(map(str, frame.columns))
        for place, number in enumerate(map(names.index, dataset.kept)):
            results.insert(place, frame.columns[number], frame.iloc[:, number])
        return results


def _map_dask(frame: Any, mapper: _Mapper) -> Any:
    """Dask needs the results' columns and types now, so the first rows are run to learn them."""
    sample, dataset = frame._meta, mapper.open(frame._meta, 0)
    for number in range(frame.npartitions):
        partition = frame.partitions[number]
        found = partition.compute() if mapper.transform.skips else partition.head(1)
        if len(found):
            sample, dataset = found.iloc[:1], mapper.open(found.iloc[:1], number)
            transform = mapper.transform.with_example(mapper.open(found, number), mapper.function)
            mapper = replace(mapper, transform=transform)
            if transform.example or not transform.skips:
                break
    meta = mapper.results(sample, dataset).iloc[:0]
    # As a key of its own, the function reaches a worker once, and Dask does not hash its weights.
    name = f"flowrt-mapper-{uuid.uuid4().hex}"
    shared = import_whole("dask").delayed(_Opaque(mapper, meta), name=name, traverse=False)
    return frame.map_partitions(_map_partition, shared, meta=meta, enforce_metadata=False)


class _Opaque:
    """Dask takes dataclasses apart, and tokenizes what it finds in them."""

    def __init__(self, mapper: _Mapper, meta: Any) -> None:
        self.mapper, self.meta, self._token = mapper, meta, uuid.uuid4().hex

    def __dask_tokenize__(self) -> str:
        return self._token


def _map_partition(partition: Any, shared: _Opaque, partition_info: Any = None) -> Any:
    if not len(partition):
        return shared.meta
    number = partition_info["number"] if partition_info else 0
    return shared.mapper.results(partition, shared.mapper.open(partition, number))

"""Parquet columns as tensors, and back. A row's axes are nested lists."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from flowrt.datasets.common import BLOCK_BYTES
from flowrt.errors import InvalidArgument
from flowrt_kernels.dtypes import STRING, Array, DType
from flowrt_kernels.specs import Spec

_MOST_BLOCK_ROWS = 1024
_PANDAS_INDEX = "__index_level_"


class ParquetSource:
    """One file, or a folder of them in natural order: part-2 comes before part-10."""

    def __init__(self, path: Path, selection: str, name: str, declared: Spec) -> None:
        self.path, self._declared = path, declared
        self._files = sorted(sorted(file.as_posix() for file in _data_files(path)), key=_natural)
        try:
            footers = [pq.read_metadata(file) for file in self._files]
        except pa.ArrowException as error:
            raise InvalidArgument(f"cannot read {str(path)!r} as Parquet: {error}") from error
        if not footers:
            raise InvalidArgument(f"{str(path)!r} is neither Zarr nor a folder of Parquet files")
        for file, footer in zip(self._files, footers, strict=True):
            self._columns = _choose(file, footer.schema.to_arrow_schema().names, selection, name)
            selection = ",".join(self._columns)
        self.selection = selection
        self.rows = sum(footer.num_rows for footer in footers)

    def files(self) -> Iterable[Path]:
        return map(Path, self._files)

    def blocks(self, start: int) -> Iterator[Array]:
        row = 0
        for file in self._files:
            with pq.ParquetFile(file, buffer_size=BLOCK_BYTES, pre_buffer=False) as reader:
                if not self.rows:
                    yield self._tensor(reader.schema_arrow.empty_table(), 0)
                for group in range(reader.num_row_groups):
                    yield from self._group(reader, group, row, start)
                    row += reader.metadata.row_group(group).num_rows

    def _group(self, reader: Any, group: int, row: int, start: int) -> Iterator[Array]:
        about = reader.metadata.row_group(group)
        if row + about.num_rows <= start:
            return
        fitting = BLOCK_BYTES * about.num_rows // max(about.total_byte_size, 1)
        size = max(1, min(fitting, _MOST_BLOCK_ROWS))
        try:
            for batch in reader.iter_batches(size, [group], self._columns, use_threads=False):
                if row + len(batch) > start:
                    yield self._tensor(batch.slice(max(start - row, 0)), max(start, row))
                row += len(batch)
        except (pa.ArrowException, OSError) as error:
            where = f"{str(self.path)!r} from row {row}"
            raise InvalidArgument(f"cannot read {where}: {error}") from error

    def _tensor(self, batch: Any, row: int) -> Array:
        columns = []
        for name in self._columns:
            try:
                columns.append(_converted(_to_numpy(batch.column(name)), self._declared.dtype))
            except ValueError as error:
                rows = f"rows {row} to {row + len(batch) - 1}"
                raise InvalidArgument(f"column {name!r} in {rows}: {error}") from error
        if len({column.shape for column in columns}) > 1:
            raise InvalidArgument(f"the columns {self.selection} differ in shape")
        return _shaped(columns[0] if len(columns) == 1 else np.stack(columns, 1), self._declared)


def _data_files(path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The files that Arrow would find, except that a link back to an outer folder is passed over.

    Arrow follows such a loop, and lists the same files some forty times.
    """
    if path.is_file():
        yield path
    elif path.is_dir():
        real = path.resolve()
        if not any(folder.is_relative_to(real) for folder in above):
            for child in path.iterdir():
                if not child.name.startswith((".", "_")):
                    yield from _data_files(child, (*above, real))


def _natural(file: str) -> list[object]:
    """A sort key that compares runs of digits as numbers."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", file))]


def _choose(file: str, columns: list[str], selection: str, name: str) -> list[str]:
    if not selection:
        data = [column for column in columns if not column.startswith(_PANDAS_INDEX)]
        selection = data[0] if len(data) == 1 else name
    chosen = [selection] if selection in columns else selection.split(",")
    if missing := [column for column in chosen if column not in columns]:
        raise InvalidArgument(
            f"{file!r} has no column {missing[0]!r}; it has {', '.join(map(repr, columns))}. "
            f"Choose with {name}=FILE:COLUMN"
        )
    return chosen


def _to_numpy(column: Any) -> Array:
    """A missing float is NaN, which is how pandas stores NaN."""
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if isinstance(column.type, pa.FixedShapeTensorType) and not column.null_count:
        return np.asarray(column.to_numpy_ndarray())
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if column.null_count and not pa.types.is_floating(column.type):
        raise ValueError("a value is missing")
    if not isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        return np.asarray(column.to_numpy(zero_copy_only=False))
    lengths = pc.unique(pc.list_value_length(column)).to_pylist()
    if len(lengths) > 1:
        raise ValueError(
            f"its lists have {lengths[0]} and {lengths[1]} items; pad them to one length"
        )
    items = _to_numpy(column.flatten())
    length = lengths[0] if lengths else getattr(column.type, "list_size", 0)
    return items.reshape(len(column), length, *items.shape[1:])


def _converted(values: Array, dtype: DType | None) -> Array:
    """Cast to the model's input type, since tables hold 64-bit numbers by default."""
    if dtype is None or dtype == STRING or values.dtype.kind not in "biuf":
        return values
    with np.errstate(all="ignore"):
        converted = values.astype(dtype, copy=False)
    if dtype.kind in "biu" and (converted != values).any():
        raise ValueError(f"{dtype} cannot hold {values[converted != values][0]}")
    return converted


def _shaped(values: Array, declared: Spec) -> Array:
    """A single value or a flat list takes the shape of the model's rows, where that is fixed."""
    row = Spec(shape=declared.shape and declared.shape[1:]).static_shape
    if row is not None and values.ndim <= 2 and math.prod(values.shape[1:]) == math.prod(row):
        return values.reshape(len(values), *row)
    return values


def write_parquet(path: Path, blocks: Iterable[Mapping[str, Array]]) -> None:
    """A column for each name, and a row group for each block."""
    with ExitStack() as stack:
        writer = None
        for block in blocks:
            table = pa.table({name: _to_arrow(values) for name, values in block.items()})
            writer = writer or stack.enter_context(pq.ParquetWriter(path, table.schema))
            writer.write_table(table)


def _to_arrow(values: Array) -> Any:
    if 0 in values.shape[1:] or values.dtype.kind == "c":
        raise InvalidArgument(f"Parquet cannot hold rows of {values.dtype}{list(values.shape[1:])}")
    column = pa.array(values.ravel(), pa.string() if values.dtype == STRING else None)
    for length in reversed(values.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, length)
    return column

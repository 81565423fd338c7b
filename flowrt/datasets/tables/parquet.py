"""Read rows from Parquet."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from flowrt.datasets.common import BLOCK_BYTES
from flowrt.datasets.tables.layout import Block, Layout
from flowrt.datasets.tables.storage import File
from flowrt.errors import InvalidArgument

_MOST_BLOCK_ROWS = 2**16
# A footer does not tell how large dictionary-encoded text is once decoded.
_MOST_TEXT_ROWS = 1024


class Parquet:
    def scan(self, file: File) -> Layout:
        with _opened(file) as reader:
            schema, starts = reader.schema_arrow, _starts(reader)
        index = tuple(name for name in schema.names if name.startswith("__index_level_"))
        types = dict(zip(schema.names, schema.types, strict=True))
        columns = tuple(schema.names)
        return Layout(file, starts[-1], columns, starts[:-1] or [0], types=types, index=index)

    def read(
        self, layout: Layout, start: int, stop: int, types: Mapping[str, Any]
    ) -> Iterator[Block]:
        with _opened(layout.file) as reader:
            if not layout.rows:
                schema = reader.schema_arrow
                yield Block(0, 0, {name: pa.nulls(0, schema.field(name).type) for name in types})
            for group, (row, end) in enumerate(itertools.pairwise(_starts(reader))):
                if end <= max(start, row) or row >= stop:
                    continue
                size = _block_rows(reader.metadata.row_group(group), types)
                for batch in reader.iter_batches(size, [group], list(types), use_threads=False):
                    yield Block(row, len(batch), {name: batch.column(name) for name in types})
                    row += len(batch)


@contextmanager
def _opened(file: File) -> Iterator[Any]:
    with pa.OSFile(file.path) if file.is_local else file.open() as stream:
        try:
            yield pq.ParquetFile(stream, buffer_size=BLOCK_BYTES, pre_buffer=False)
        except (pa.ArrowException, OSError) as error:
            raise InvalidArgument(f"cannot read {file.name!r} as Parquet: {error}") from error


def _starts(reader: Any) -> list[int]:
    """The first row of each row group, and then the number of rows."""
    groups = map(reader.metadata.row_group, range(reader.num_row_groups))
    return [0, *itertools.accumulate(group.num_rows for group in groups)]


def _block_rows(group: Any, names: Collection[str]) -> int:
    chunks = [
        chunk
        for chunk in map(group.column, range(group.num_columns))
        if any(map(names.__contains__, _prefixes(chunk.path_in_schema)))
    ]
    size = sum(max(chunk.total_uncompressed_size, 8 * chunk.num_values) for chunk in chunks)
    has_text = any(chunk.physical_type == "BYTE_ARRAY" for chunk in chunks)
    fitting: int = BLOCK_BYTES * group.num_rows // max(size, 1)
    return max(1, min(fitting, _MOST_TEXT_ROWS if has_text else _MOST_BLOCK_ROWS))


def _prefixes(path: str) -> Iterator[str]:
    """`x`, `x.list` and `x.list.element`. A column's own name may hold dots too."""
    return itertools.accumulate(path.split("."), "{}.{}".format)

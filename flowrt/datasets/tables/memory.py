"""Read rows from a pandas DataFrame or an Arrow table."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from flowrt.datasets.common import BLOCK_BYTES
from flowrt.datasets.tables.arrow import JSON, from_values, hides_booleans, without_views
from flowrt.datasets.tables.layout import Block, Layout
from flowrt.datasets.tables.sources import Source
from flowrt.datasets.tables.storage import File


def is_pandas(value: object) -> bool:
    return any(
        kind.__name__ == "DataFrame" and kind.__module__.partition(".")[0] == "pandas"
        for kind in type(value).__mro__
    )


@dataclass(frozen=True)
class InMemory:
    frame: Any
    _converted: dict[int, Any] = field(default_factory=dict)

    def scan(self, file: File) -> Layout:
        is_arrow, rows = isinstance(self.frame, pa.Table), len(self.frame)
        names = tuple(self.frame.column_names if is_arrow else map(str, self.frame.columns))
        index = tuple(name for name in names if name.startswith("__index_level_"))
        return Layout(file, rows, names, range(max(rows, 1)), index=index)

    def read(
        self, layout: Layout, start: int, stop: int, types: Mapping[str, Any]
    ) -> Iterator[Block]:
        table = pa.table({name: self._column(layout.columns.index(name)) for name in types})
        step = max(1, BLOCK_BYTES * len(table) // max(table.nbytes, 1))
        for first in range(start, max(stop, 1), step):
            part = table.slice(first, min(step, stop - first))
            yield Block(first, len(part), {name: part[name].combine_chunks() for name in types})

    def _column(self, number: int) -> Any:
        if isinstance(self.frame, pa.Table):
            column = self.frame.column(number)
            is_categorical = pa.types.is_dictionary(column.type)
            return column.cast(without_views(column.type)) if is_categorical else column
        # A pandas column is converted whole, so that all its rows get one type.
        if number not in self._converted:
            self._converted[number] = _from_pandas(self.frame.iloc[:, number])
        return self._converted[number]


def _from_pandas(series: Any) -> Any:
    with suppress(pa.ArrowException, ValueError, TypeError, OverflowError, RecursionError):
        column = pa.array(series)
        if series.dtype != object or not hides_booleans(column, series):
            return column
    return from_values(series.astype(object).where(series.notna(), None), JSON)


def frame_source(frame: Any, name: str = "DataFrame") -> Source:
    if not is_pandas(frame):
        # A Series has Arrow's stream interface too, but not as a table.
        if not hasattr(frame, "__arrow_c_stream__") or hasattr(frame, "to_frame"):
            raise TypeError(f"a source is a path, a URL or a DataFrame, got {type(frame).__name__}")
        frame = pa.table(frame)
    file, reader = File(None, "", name), InMemory(frame)
    return Source(file, reader, [reader.scan(file)])

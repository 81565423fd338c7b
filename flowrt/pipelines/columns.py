"""What callers pass to a pipeline, as columns of equal length."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from flowrt.api.batches import unequal
from flowrt.errors import InvalidArgument

Columns = dict[str, Any]
"""A list or an array for each name, with an item for each row."""


class BadRow(InvalidArgument):
    """A step raises this to blame one of the rows that it was given."""

    def __init__(self, reason: str, row: int = 0) -> None:
        super().__init__(reason)
        self.row = row


def as_columns(data: Any, choices: Sequence[Sequence[str]]) -> Columns:
    """The first choice of columns that a mapping or a table has. A list holds rows."""
    if not (isinstance(data, Mapping) or hasattr(data, "columns")):
        data = _from_rows(data, choices)
    # Arrow's `columns` are the values themselves.
    present = list(getattr(data, "column_names", None) or getattr(data, "columns", data))
    names = next((c for c in choices if all(name in present for name in c)), None)
    if names is None:
        wanted = " or ".join(" and ".join(map(repr, choice)) for choice in choices)
        given = ", ".join(map(repr, present[:20])) or "no column"
        raise InvalidArgument(f"the pipeline reads {wanted}, and got {given}")
    columns = {name: _column(data[name]) for name in names if not _is_one_value(data[name])}
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise unequal(lengths)
    rows = max(lengths.values(), default=1)
    return {name: columns[name] if name in columns else [data[name]] * rows for name in names}


def _is_one_value(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return not value.ndim
    single = str, bytes, bytearray, memoryview, os.PathLike, Mapping
    return isinstance(value, single) or not isinstance(value, Iterable)


def _from_rows(data: Any, choices: Sequence[Sequence[str]]) -> Mapping[str, Any]:
    rows = [data] if _is_one_value(data) else _column(data)
    for names in choices:
        if len(rows) and all(isinstance(row, Mapping) and set(names) <= set(row) for row in rows):
            return {name: [row[name] for row in rows] for name in names}
    names = choices[0]
    if len(names) == 1:
        return {names[0]: rows}
    if any(_is_one_value(row) or len(row) != len(names) for row in rows):
        raise InvalidArgument(f"each row must be a tuple ({', '.join(names)})")
    return {name: [row[index] for row in rows] for index, name in enumerate(names)}


def _column(values: Any) -> Any:
    """Numbers stay an array, and anything else becomes a list."""
    if hasattr(values, "to_pylist"):
        return values.to_pylist()
    if hasattr(values, "__array__"):
        array = np.asarray(values)
        return array.tolist() if array.dtype.kind in "OUST" else array
    return list(values)


def row_count(columns: Mapping[str, Any]) -> int:
    return len(next(iter(columns.values()), ()))


def take(column: Any, rows: Sequence[int]) -> Any:
    return column[rows] if isinstance(column, np.ndarray) else [column[row] for row in rows]


def concatenate(parts: Sequence[Mapping[str, Any]]) -> Columns:
    """Arrays stay arrays if their rows have one shape, and otherwise become a list of rows."""
    if len(parts) == 1:
        return dict(parts[0])
    columns: Columns = {}
    for name in parts[0]:
        pieces = [part[name] for part in parts]
        shapes = {p.shape[1:] if isinstance(p, np.ndarray) else None for p in pieces}
        alike = len(shapes) == 1 and None not in shapes
        columns[name] = np.concatenate(pieces) if alike else [row for p in pieces for row in p]
    return columns

"""Rows as columns, which are much smaller in JSON and quicker to parse. `model.js` reads them."""

from collections.abc import Sequence
from typing import Any

Data = dict[str, Any]


def as_columns(rows: Sequence[Data]) -> Data:
    keys = dict.fromkeys(key for row in rows for key in row)
    columns = {key: _column([row.get(key) for row in rows]) for key in keys}
    return {"length": len(rows), "columns": columns}


def _column(values: list[Any]) -> Data:
    """Texts that repeat are listed once, and referred to by position."""
    if {*map(type, values)} <= {str, type(None)}:
        places = {value: place for place, value in enumerate(dict.fromkeys(values))}
        if 2 * len(places) < len(values):
            return {"values": [*places], "places": [places[value] for value in values]}
    return {"values": values}

"""A batch's results: its kept columns, its outputs, and the reasons for its bad rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowrt.datasets.common import BAD_ROWS, require_arrow
from flowrt.datasets.tables.layout import Column
from flowrt.errors import InvalidArgument
from flowrt_kernels.dtypes import STRING, Array

ERROR_COLUMN = "error"


@dataclass(frozen=True)
class Result:
    rows: int
    kept: Mapping[str, Column]
    outputs: Mapping[str, Array]
    """With their rows first. A bad row holds NaN, zero or empty text."""
    labels: Mapping[str, Sequence[Any]]
    errors: Mapping[int, str] | None
    """The reason for each bad row, or None where a bad row would have ended the job."""
    counted: Mapping[str, int]
    """By the function."""

    @property
    def counts(self) -> Counter[str]:
        """Those that are not zero, with the bad rows among them."""
        return +Counter({**self.counted, BAD_ROWS: len(self.errors or ())})

    def _reasons(self) -> Array:
        reasons = np.full(self.rows, "", STRING)
        for row, reason in (self.errors or {}).items():
            reasons[row] = reason
        return reasons

    def arrays(self) -> dict[str, Array]:
        """For destinations that have no nulls. A good row's error is empty."""
        kept = {name: _kept_array(name, column) for name, column in self.kept.items()}
        errors = {} if self.errors is None else {ERROR_COLUMN: self._reasons()}
        return {**kept, **self.outputs, **errors}

    def table(self) -> Any:
        arrow = require_arrow()
        valid = None if self.errors is None else self._reasons() == ""
        table = arrow.to_table(self.outputs, self.labels, valid)
        for number, (name, column) in enumerate(self.kept.items()):
            column = arrow.to_arrow(column) if isinstance(column, np.ndarray) else column
            field = arrow.pa.field(name, column.type, metadata={arrow.KEPT: ""})
            table = table.add_column(number, field, column)
        if valid is None:
            return table
        return table.append_column(ERROR_COLUMN, arrow.to_arrow(self._reasons(), ~valid))


def _kept_array(name: str, column: Column) -> Array:
    advice = f"an array cannot hold the kept column {name!r}; write Parquet, CSV or JSON Lines"
    if isinstance(column, np.ndarray):
        return column.astype(STRING) if column.dtype.kind in "UT" else column
    try:
        values: Array = require_arrow().to_numpy(column, None)
    except ValueError as error:
        raise InvalidArgument(f"{error}, so {advice}") from error
    if values.dtype == STRING and not all(isinstance(value, str) for value in values.flat):
        raise InvalidArgument(advice)
    return values

"""Make an input's tensor from columns, and find the rows for which that fails."""

from __future__ import annotations

import json
import math
import reprlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowrt.datasets.common import require_arrow
from flowrt.datasets.tables.layout import Column
from flowrt_kernels.dtypes import STRING, Array, DType, display_name
from flowrt_kernels.specs import Spec


@dataclass(frozen=True, eq=False)
class PythonValues(Spec):
    """An input that takes a column's values as they are, such as text, bytes, lists or None."""

    aliases: tuple[str, ...] = ()
    """Other names that its column may have."""
    suffixes: tuple[str, ...] = ()
    """Of files that are each one value, such as ".jpg". A folder of those is then a table."""
    lists: tuple[str, ...] = ()
    """The names under which its column holds lists. Text there, as in a CSV, is read as JSON."""


@dataclass(frozen=True)
class Fault:
    """Why a row is bad."""

    reason: str
    columns: Sequence[str] = ()
    cause: Exception | None = None

    def __str__(self) -> str:
        names = [repr(name) for name in self.columns if name]
        if len(names) > 4:
            names = [*names[:2], "...", names[-1]]
        where = f"column{'s' * (len(names) > 1)} {', '.join(names)}: " if names else ""
        return where + self.reason


def converted(values: Array, dtype: DType | None) -> Array:
    """Cast to the model's input type, since tables hold 64-bit numbers by default."""
    if dtype is None or values.dtype == dtype:
        return values
    if values.dtype.kind not in (
        "OUST" if dtype == STRING else "biufc" if dtype.kind == "c" else "biuf"
    ):
        if values.size:
            given = display_name(values.dtype)
            raise ValueError(f"it holds {given}, and the model takes {display_name(dtype)}")
        return np.empty(values.shape, dtype)
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
    if dtype.kind in "biu" and (cast != values).any():
        raise ValueError(f"{dtype} cannot hold {values[cast != values][0]}")
    return cast


def to_tensor(columns: Mapping[str, Column], spec: Spec) -> Array | Fault:
    """One column's rows, or those of several side by side. `spec` has its rows first."""
    if isinstance(spec, PythonValues):
        return _python_values(columns, spec)
    parts = []
    for name, column in columns.items():
        try:
            if not isinstance(column, np.ndarray):
                column = require_arrow().to_numpy(column, spec.dtype)
            parts.append(converted(column, spec.dtype))
        except ValueError as error:
            return Fault(str(error), [name])
    if len({part.shape for part in parts}) > 1:
        return Fault("they differ in shape", list(columns))
    values = parts[0] if len(parts) == 1 else np.stack(parts, 1)
    if not spec.shape:
        return values
    wanted, first = spec.shape[1:], next(iter(columns.values()))
    fixed = [size for size in wanted if isinstance(size, int)]
    is_flat = values.ndim <= 2 and not isinstance(first, np.ndarray)
    if len(fixed) == len(wanted) and is_flat and math.prod(values.shape[1:]) == math.prod(fixed):
        return values.reshape(len(values), *fixed)
    pairs = zip(wanted, values.shape[1:], strict=False)
    if len(wanted) == values.ndim - 1 and all(d == n for d, n in pairs if isinstance(d, int)):
        return values
    if not len(values):
        return np.empty((0, *(d if isinstance(d, int) else 1 for d in wanted)), values.dtype)
    if values.ndim == 1 and values.dtype.kind == "f" and np.isnan(values[0]):
        return Fault("a value is missing", list(columns))
    shapes = f"its values have shape {list(values.shape[1:])}, and the model takes {list(wanted)}"
    advice = "; pad them or cut them to that" if is_flat and values.ndim > len(parts) else ""
    return Fault(shapes + advice, list(columns))


def _python_values(columns: Mapping[str, Column], spec: PythonValues) -> Array | Fault:
    [(name, column)] = columns.items()
    if not isinstance(column, np.ndarray):
        values = require_arrow().to_python(column)
    else:
        values = column.tolist() if column.ndim == 1 else column
    if name.strip().casefold() in spec.lists:
        try:
            values = [_parsed_list(value) if isinstance(value, str) else value for value in values]
        except ValueError as error:
            return Fault(str(error), [name])
    return np.fromiter(values, object, len(column))


def _parsed_list(text: str) -> list[Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(text), list):
            return found
    raise ValueError(f"{reprlib.repr(text)} is not a list in JSON")


def in_runs(columns: Mapping[str, Column], rows: int, spec: Spec) -> Iterator[Array | Fault]:
    """In order, a tensor for each run of good rows, and a fault for each bad row."""
    result = to_tensor(columns, spec)
    if isinstance(result, Fault) and rows > 1:
        half = rows // 2
        yield from in_runs({n: column[:half] for n, column in columns.items()}, half, spec)
        yield from in_runs({n: column[half:] for n, column in columns.items()}, rows - half, spec)
    else:
        yield result


def joined(runs: Sequence[Array | Fault], names: Sequence[str]) -> tuple[Array, dict[int, Fault]]:
    """One tensor, whose bad rows hold anything. A row is bad too if most have another shape."""
    if len(runs) == 1 and not isinstance(runs[0], Fault):
        return runs[0], {}
    good = [run for run in runs if not isinstance(run, Fault)]
    shapes: Counter[tuple[int, ...]] = Counter()
    for run in good:
        shapes[run.shape[1:]] += len(run)
    shape = shapes.most_common(1)[0][0] if good else ()
    dtype = np.result_type(*{run.dtype for run in good}) if good else np.float32
    tensor = np.zeros((shapes.total() + len(runs) - len(good), *shape), dtype)
    faults, row = {}, 0
    for item in runs:
        count = 1 if isinstance(item, Fault) else len(item)
        if isinstance(item, Fault):
            faults[row] = item
        elif item.shape[1:] == shape:
            tensor[row : row + count] = item
        else:
            reason = (
                f"its values have shape {list(item.shape[1:])}, and those of most rows in its "
                f"batch have {list(shape)}; pad them to one length"
            )
            faults |= dict.fromkeys(range(row, row + count), Fault(reason, names))
        row += count
    return tensor, faults

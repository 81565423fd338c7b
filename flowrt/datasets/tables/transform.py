"""Put batches through a function from columns to columns, and deal with their bad rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from flowrt.datasets.tables.dataset import Dataset
from flowrt.datasets.tables.results import ERROR_COLUMN, Result
from flowrt.datasets.tables.splits import Batch
from flowrt.datasets.tables.tensors import Fault
from flowrt.errors import Fail, FlowrtError, InvalidArgument, RuntimeException
from flowrt_kernels.dtypes import STRING, Array, storable
from flowrt_kernels.specs import describe

Arrays = dict[str, Array]


@dataclass(frozen=True)
class Outputs:
    """What a function gives if it finds bad rows itself, or has something to count."""

    columns: Mapping[str, Any]
    """For the good rows only."""
    errors: Mapping[int, str] = field(default_factory=dict)
    """The reason for each bad row, by its index."""
    counts: Mapping[str, int] = field(default_factory=dict)
    """Their names are identifiers."""


Function = Callable[[Arrays], Mapping[str, Any] | Outputs]
"""Takes and gives any number of rows, on the first axis. An output may be a list of str or dict."""

_FIRST_ROWS = 32
_MOST_REASON_LENGTH = 1000


@dataclass(frozen=True)
class Transform:
    """What all batches of a job share. It holds no function, so it can be pickled."""

    names: Sequence[str]
    skips: bool
    labels: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    example: tuple[Arrays, Arrays] | None = None
    """The feeds and the outputs of one good row, where bad ones are skipped."""

    @staticmethod
    def prepare(
        dataset: Dataset,
        function: Function,
        outputs: Sequence[str],
        on_error: str,
        labels: Mapping[str, Sequence[Any]],
    ) -> Transform:
        """To skip bad rows, this runs the first rows, which tell the types of the null outputs."""
        transform = Transform(list(outputs), on_error == "skip", labels)
        names = [*dataset.kept, *outputs, *[ERROR_COLUMN] * transform.skips]
        if twice := [name for name in names if names.count(name) > 1]:
            raise InvalidArgument(
                f"two columns of the results would be named {twice[0]!r}; "
                f"rename the kept one, as with --keep source_{twice[0]}={twice[0]}, "
                "or choose other outputs with --only"
            )
        return transform.with_example(dataset, function)

    def with_example(self, dataset: Dataset, function: Function) -> Transform:
        if self.example or not self.skips or not dataset.rows:
            return self
        for batch in dataset.split(0, dataset.rows).batches(_FIRST_ROWS):
            result = self.apply(function, batch)
            for row in range(len(batch)):
                if row not in (result.errors or ()):
                    example = _take(batch.feeds()[0], [row]), _take(result.outputs, [row])
                    return replace(self, labels=result.labels, example=example)
        return self

    def apply(self, function: Function, batch: Batch) -> Result:
        """A bad row raises an error that names it, or with "skip" gets a reason and no outputs."""
        feeds, faults = batch.feeds()
        if faults and not self.skips:
            raise _located(batch, min(faults), *faults[min(faults)])
        rows = np.delete(np.arange(len(batch)), list(faults)) if faults else np.arange(len(batch))
        labels, runs, counts = dict(self.labels), [], Counter[str]()
        columns = [column for each in batch.inputs.values() for column in each.columns]
        good = _take(feeds, rows) if faults else feeds
        for some, outcome in _outcomes(function, good, rows) if len(rows) or not faults else ():
            if isinstance(outcome, Exception):
                found = {0: Fault(_reason(outcome), columns, outcome)}
            else:
                found = {i: Fault(why, columns) for i, why in outcome.errors.items()}
                counts.update(outcome.counts)
                if len(left := np.delete(some, list(found)) if found else some) or not found:
                    runs.append((left, _as_arrays(outcome.columns, len(left), labels)))
            if found and not self.skips:
                first = min(found)
                raise _located(batch, int(some[first]), 0, found[first]) from found[first].cause
            faults |= {int(some[index]): (0, fault) for index, fault in found.items()}
        if any(fault.cause for _, fault in faults.values()) and self.example:
            function(self.example[0])  # If a good row fails too, no row is to blame.
        outputs = self._gather(runs, len(batch), faults)
        labels = {
            name: found
            for name, found in labels.items()
            if name in outputs and outputs[name].shape[1:] == (len(found),)
        }
        errors = {row: str(_located(batch, row, *fault)) for row, fault in faults.items()}
        return Result(
            len(batch), batch.kept(), outputs, labels, errors if self.skips else None, counts
        )

    def _gather(
        self,
        runs: Sequence[tuple[Array, Arrays]],
        length: int,
        faults: dict[int, tuple[int, Fault]],
    ) -> Arrays:
        """The outputs for all rows. Adds a fault for rows that are unlike the example."""
        if not self.example and not runs:
            return {name: np.full(length, np.nan, np.float32) for name in self.names}
        like = self.example[1] if self.example else runs[0][1]
        fitting = []
        for rows, arrays in runs:
            if odd := [n for n in like if len(rows) and arrays[n].shape[1:] != like[n].shape[1:]]:
                shapes = (list(each[odd[0]].shape[1:]) for each in (arrays, like))
                reason = "output {!r} has shape {}, and earlier rows had {}".format(odd[0], *shapes)
                faults |= dict.fromkeys(rows.tolist(), (0, Fault(reason)))
            elif len(rows) or not self.example:
                fitting.append((rows, arrays))
        if fitting and not faults:
            return fitting[0][1]
        outputs = {}
        for name, one in like.items():
            blank = "" if one.dtype == STRING else np.nan if one.dtype.kind == "f" else 0
            outputs[name] = np.full((length, *one.shape[1:]), blank, one.dtype)
            for rows, arrays in fitting:
                outputs[name][rows] = arrays[name]
        return outputs


def _outcomes(
    function: Function, feeds: Arrays, rows: Array
) -> Iterator[tuple[Array, Outputs | Exception]]:
    """Halve the rows until each failure is down to one row."""
    outcome: Outputs | Exception
    try:
        given = function(feeds)
        outcome = given if isinstance(given, Outputs) else Outputs(given)
    except Exception as error:
        if not len(rows) or not _may_be_a_rows_fault(error):
            raise
        outcome = error
    if not isinstance(outcome, Exception) or len(rows) == 1:
        yield rows, outcome
        return
    failed = False
    for half in (slice(len(rows) // 2), slice(len(rows) // 2, None)):
        for some, found in _outcomes(function, _take(feeds, half), rows[half]):
            failed |= isinstance(found, Exception)
            yield some, found
    if not failed:
        raise outcome  # It takes several rows to fail, so the results of fewer are in doubt.


def _take(arrays: Mapping[str, Array], rows: Any) -> Arrays:
    return {name: values[rows] for name, values in arrays.items()}


def _may_be_a_rows_fault(error: Exception) -> bool:
    """A plain `Fail` is a stopped run or a lost cluster, and a node's failure is not one."""
    if isinstance(error, FlowrtError):
        is_memory = isinstance(error.__cause__, MemoryError)
        return isinstance(error, InvalidArgument | RuntimeException) and not is_memory
    return not isinstance(error, MemoryError | ImportError | ConnectionError | TimeoutError)


def _reason(error: Exception) -> str:
    text = str(error) if isinstance(error, FlowrtError) else f"{type(error).__name__}: {error}"
    return text[:_MOST_REASON_LENGTH]


def _located(batch: Batch, row: int, source: int, fault: Fault) -> FlowrtError:
    kind = type(fault.cause) if isinstance(fault.cause, FlowrtError) else Fail
    message = f"{batch.where(row, source)}{', ' if any(fault.columns) else ': '}{fault}"
    # File names and errors may hold surrogates, which no table can.
    message = message.encode(errors="backslashreplace").decode()
    return kind(message) if fault.cause else InvalidArgument(message)


def _as_arrays(outputs: Mapping[str, Any], length: int, labels: dict[str, Sequence[Any]]) -> Arrays:
    """Adds to `labels` the keys of outputs that have a dict for each row."""
    arrays = {}
    for name, value in outputs.items():
        if isinstance(value, list) and value and all(isinstance(row, str) for row in value):
            value = np.array(value, STRING)
        elif isinstance(value, list) and all(isinstance(row, dict) for row in value):
            if value:
                labels[name] = list(value[0])
            width = [len(labels[name])] if name in labels else []
            value = np.array([[*row.values()] for row in value], np.float32).reshape(
                len(value), *width
            )
        if not isinstance(value, np.ndarray) or value.shape[:1] != (length,):
            raise InvalidArgument(
                f"output {name!r} is {describe(value)} for a batch of {length} rows, so it has no "
                "row for each; choose the other outputs with --only"
            )
        arrays[name] = value.astype(STRING) if value.dtype.kind in "UT" else storable(value)
    return arrays

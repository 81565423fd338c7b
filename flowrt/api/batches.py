"""`session.map`: the batches of a data set, in order, whatever batch size the model has."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from flowrt.api.engine import Engine
from flowrt.api.feeds import USUAL
from flowrt.errors import FlowrtError, InvalidArgument
from flowrt.graph.model import Model
from flowrt.partition.batching.proof import SeparateRows
from flowrt.schedule.overlap import overlapped
from flowrt.schedule.runner import Runner
from flowrt.schedule.sharding import join_results
from flowrt.schedule.tasks import Run
from flowrt_kernels import sizes
from flowrt_kernels.dtypes import Array
from flowrt_kernels.specs import Value, describe

Feeds = Mapping[str, Any]

# A kernel may round a row differently according to its neighbours.
_ROUNDING = 1e-5


class Batching:
    """Where a model's inputs and outputs have their rows, and how to run any number of them."""

    def __init__(self, engine: Engine, names: Sequence[str] | None = None) -> None:
        self._engine = engine
        self._asked = names
        self.names = list(names or engine.model.outputs)
        model = engine.model
        leading = {
            name: spec.shape[0]
            for name, spec in model.inputs.items()
            if spec.kind == "tensor" and spec.shape and name not in model.defaults
        }
        free = {name: dim for name, dim in leading.items() if not isinstance(dim, int)}
        first = next(iter(free.values())) if free else _fixed_batch(model, leading)
        self.fixed = first if isinstance(first, int) and first else None
        """The batch size that the model was exported with, if it is not free."""
        self._tied = [name for name, dim in leading.items() if dim == first]
        unnamed = [name for name, dim in free.items() if sizes.is_unknown(dim)]
        unranked = [n for n, s in model.inputs.items() if s.kind == "tensor" and s.shape is None]
        self.input_axes = dict.fromkeys([*self._tied, *unnamed, *unranked], 0)
        if free and isinstance(rows := engine.usual.rows, SeparateRows):
            self._tied, self.input_axes = list(rows.inputs), dict(rows.inputs)
        proven = self._proven_axes()
        self.rows_are_separate = proven is not None
        self.output_axes = proven or [0] * len(self.names)

    def _proven_axes(self) -> list[int] | None:
        """Where each output has its rows, if these are proven to be separate."""
        variant, picks = self._engine.select(self._asked or (), USUAL, False)
        executable = self._engine.executable(variant)
        rows = executable.fixed_rows if self.fixed else executable.rows
        if not isinstance(rows, SeparateRows) or rows.inputs != self.input_axes:
            return None
        return [rows.outputs[index] for index in picks or range(len(rows.outputs))]

    def length(self, feeds: Feeds) -> int:
        """The number of rows. Inputs that share a batch size in the model must agree on it."""
        self._engine.feeds.check_names(feeds)
        shapes = {name: np.shape(feeds[name]) for name in self.input_axes if name in feeds}
        axes = {name: self.input_axes[name] for name in shapes}
        lengths = {n: shape[axes[n]] for n, shape in shapes.items() if len(shape) > axes[n]}
        if len({lengths[name] for name in self._tied if name in lengths}) > 1:
            raise unequal(lengths)
        return int(next(iter(lengths.values()), 1))

    def arrays(self, feeds: Feeds, *, copied: bool) -> Feeds:
        """The feeds, with an array for each input that has rows."""
        self._engine.feeds.check_names(feeds)
        arrays = dict(feeds)
        for name in filter(feeds.__contains__, self.input_axes):
            feed, dtype = feeds[name], self._engine.model.inputs[name].dtype
            try:
                arrays[name] = np.asarray(feed, None if hasattr(feed, "__array__") else dtype)
            except (ValueError, TypeError, OverflowError) as error:
                raise InvalidArgument(f"input {name!r} is not a tensor: {error}") from error
        return copy.deepcopy(arrays) if copied else arrays

    def run(self, runner: Runner, feeds: Feeds, length: int, run: Run) -> list[Value]:
        if not self.fixed or self.fixed == length or not all(feeds[n].ndim for n in self._tied):
            return self._engine.run_each(self._asked, [feeds], run, runner)[0]
        starts = range(0, max(length, 1), self.fixed)
        pieces = [self._piece(feeds, start, "edge") for start in starts]
        spare = len(pieces) * self.fixed - length
        doubtful = spare and length and not self.rows_are_separate
        if doubtful:
            pieces.append(self._piece(feeds, starts[-1], "constant"))
        results = self._engine.run_each(self._asked, pieces, run, runner)
        self._check_rows(results[0], self.fixed)
        padded = results[len(starts) - 1 :]
        ends = [self._first_rows(outputs, self.fixed - spare) for outputs in padded]
        if doubtful:
            self._check_alike(*ends)
        return join_results(self.output_axes, [*results[: len(starts) - 1], ends[0]])

    def _first_rows(self, outputs: Sequence[Value], count: int) -> list[Value]:
        return [
            value[:count] if isinstance(value, list) else value.take(range(count), axis)
            for value, axis in zip(outputs, self.output_axes, strict=True)
        ]

    def _piece(self, feeds: Feeds, start: int, fill: str) -> Feeds:
        """Exactly the model's number of rows, filled up with the last one or with zeros."""
        size = self.fixed or 0
        return {**feeds, **{n: _filled(feeds[n][start:][:size], size, fill) for n in self._tied}}

    def _check_rows(self, outputs: Sequence[Value], size: int) -> None:
        for name, value, axis in zip(self.names, outputs, self.output_axes, strict=True):
            shape = (len(value),) if isinstance(value, list) else getattr(value, "shape", ())
            if shape[axis : axis + 1] != (size,):
                raise InvalidArgument(
                    f"the model's batch size is fixed at {size}, and its output {name!r} is "
                    f"{describe(value)}, with no row for each input row; feed batches of {size}"
                )

    def _check_alike(self, some: Sequence[Value], others: Sequence[Value]) -> None:
        for name, one, other in zip(self.names, some, others, strict=True):
            if not _alike(one, other):
                raise InvalidArgument(
                    f"the model's batch size is fixed at {self.fixed}, and filling up a shorter "
                    f"batch changes its output {name!r}; feed a multiple of {self.fixed} rows"
                )


def _fixed_batch(model: Model, leading: Mapping[str, sizes.Dim]) -> sizes.Dim | None:
    """The first leading size that an input shares with an output, or else the first input's."""
    of_outputs = {spec.shape[0] for spec in model.outputs.values() if spec.shape}
    return min(leading.values(), key=lambda size: size not in of_outputs, default=None)


def unequal(lengths: Mapping[str, int]) -> InvalidArgument:
    counts = ", ".join(f"{name!r} has {length:,}" for name, length in lengths.items())
    return InvalidArgument(f"the inputs must have equally many rows, but {counts}")


def with_location(
    error: FlowrtError, batch: int, first_row: int, length: int | None
) -> FlowrtError:
    """A copy of the error whose message also names the batch and its rows."""
    rows = f"rows {first_row} to {first_row + length - 1}" if length else f"from row {first_row}"
    return type(error)(f"batch {batch} ({rows}): {error}")


def map_batches(
    batching: Batching, runner: Runner, batches: Iterable[Feeds], run: Run, first_row: int
) -> Iterator[list[Value]]:
    ahead = runner.width() > 1
    jobs = _jobs(batching, runner, batches, first_row, ahead)
    if ahead:
        yield from overlapped(jobs, run, runner.width)
    else:
        for job in jobs:
            yield job(run)


def _jobs(
    batching: Batching, runner: Runner, batches: Iterable[Feeds], row: int, ahead: bool
) -> Iterator[Callable[[Run], list[Value]]]:
    for number, given in enumerate(batches):
        try:
            # A reader may refill its arrays for the next batch, while this one is still under way.
            feeds = batching.arrays(given, copied=ahead)
            length = batching.length(feeds)
        except FlowrtError as error:
            raise with_location(error, number, row, None) from error
        yield partial(run_batch, batching, runner, feeds, number, row, length)
        row += length


def run_batch(
    batching: Batching, runner: Runner, feeds: Feeds, number: int, row: int, length: int, run: Run
) -> list[Value]:
    try:
        return batching.run(runner, feeds, length, run)
    except FlowrtError as error:
        raise with_location(error, number, row, length) from error
    except Exception as error:
        error.add_note(f"in batch {number}, from row {row}")
        raise


def _filled(rows: Array, size: int, fill: Any) -> Array:
    if len(rows) == size:
        return rows
    widths = [(0, size - len(rows))] + [(0, 0)] * (rows.ndim - 1)
    filled: Array = np.pad(rows, widths, fill if len(rows) else "constant")
    return filled


def _alike(one: Value, other: Value) -> bool:
    if isinstance(one, list):
        return all(map(_alike, one, other))
    if isinstance(one, np.ndarray) and one.dtype.kind == "f":
        largest = float(np.abs(one[np.isfinite(one)]).max(initial=0))
        return np.allclose(one, other, rtol=0, atol=_ROUNDING * largest, equal_nan=True)
    return bool(np.all(one == other))

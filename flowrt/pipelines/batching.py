"""Group prepared rows into the batches that a session runs, with little padding."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from flowrt.api.batches import Batching
from flowrt.api.options import RunOptions
from flowrt.api.session import InferenceSession
from flowrt.partition.batching.proof import Interaction
from flowrt.pipelines.columns import BadRow, Columns
from flowrt.pipelines.threads import RunModel, share_threads
from flowrt_kernels.dtypes import STRING, Array, DType, display_name

TOKENS, TRUNCATED = "flowrt.tokens", "flowrt.truncated"
"""`preprocess` may give these: each row's number of tokens, and whether it was cut short."""

# Another run of the model costs about as much as this many more tokens in one.
_TOKENS_PER_RUN = 6
_MOST_PADDING = 0.06


@dataclass(frozen=True, eq=False)
class Request:
    """One caller's rows, checked and ready for the model."""

    rows: int
    inputs: Columns
    settings: Mapping[str, Any] = field(default_factory=dict)
    tokens: int = 0
    truncated: int = 0
    """How many of the rows were cut short."""


Row = tuple[Request, int]
_Result = TypeVar("_Result")


class RowRunner:
    """Runs a session on rows, whatever batch size and batch axes its model has."""

    def __init__(self, session: InferenceSession, outputs: Sequence[str] | None) -> None:
        self._session = session
        self._batching = Batching(session._engine, outputs)
        self.specs = session._engine.model.inputs
        self.batched = self._batching.input_axes
        """The inputs that have rows, and on which axis."""
        self.merge_refusal: str | None = None
        if not self._batching.rows_are_separate:
            proof = session._engine.usual.rows
            reason = f": {proof.reason}" if isinstance(proof, Interaction) else ""
            self.merge_refusal = f"the model's rows may interact{reason}"

    def tensors(self, name: str, column: Any, *, padded: bool) -> Any:
        """An input's rows as arrays, so that a bad one is found before it joins a batch."""
        if isinstance(column, np.ndarray) and column.ndim > padded:
            return column
        rows = []
        for row, values in enumerate(column):
            try:
                rows.append(_tensor(values, self.specs[name].dtype))
            except (ValueError, TypeError, OverflowError) as error:
                raise BadRow(f"input {name!r} is not a tensor: {error}", row) from error
            if padded and not rows[-1].ndim:
                raise BadRow(f"input {name!r} is one value, and must be a list of them", row)
        return rows

    def batches(
        self, requests: Sequence[Request], padding: Mapping[str, Any], budget: int, most_rows: int
    ) -> Iterator[list[Row]]:
        """Rows share a batch if they differ only in the length of inputs that may be padded."""
        groups: defaultdict[Any, list[tuple[int, Row]]] = defaultdict(list)
        for request in requests:
            fed = [name for name in request.inputs if name in self.specs]
            names = [name for name in fed if name in self.batched]
            owner = request if self.merge_refusal or fed != names else None
            padded = [request.inputs[name] for name in names if name in padding]
            forms = [_forms(request.inputs[name], name in padding) for name in names]
            for row, *form in zip(range(request.rows), *forms, strict=True):
                length = len(padded[0][row]) if padded else 0
                groups[owner, *names, *form].append((length, (request, row)))
        for group in groups.values():
            group.sort(key=lambda item: -item[0])
            for start, stop in cut_by_length([length for length, _ in group], budget):
                rows = [row for _, row in group[start:stop]]
                yield from (rows[at : at + most_rows] for at in range(0, len(rows), most_rows))

    def feeds(self, batch: Sequence[Row], padding: Mapping[str, Any]) -> dict[str, Any]:
        """The model's inputs for a batch, with their rows first."""
        feeds = {}
        for name, value in batch[0][0].inputs.items():
            if name in self.batched:
                rows = [request.inputs[name][row] for request, row in batch]
                feeds[name] = self._stack(name, rows, padding.get(name))
            elif name in self.specs:
                feeds[name] = value
        return feeds

    def _stack(self, name: str, rows: Sequence[Array], fill: Any) -> Array:
        if fill is None:
            return np.stack([np.asarray(row, getattr(row, "dtype", STRING)) for row in rows])
        shape = self.specs[name].shape or ()
        stated = next((n for axis, n in enumerate(shape) if axis != self.batched[name]), None)
        length = max(*map(len, rows), stated if isinstance(stated, int) else 1)
        stacked = np.full((len(rows), length, *rows[0].shape[1:]), fill, rows[0].dtype)
        for target, row in zip(stacked, rows, strict=True):
            target[: len(row)] = row
        return stacked

    def map(
        self,
        finish: Callable[[Sequence[Row], Columns, Columns], _Result],
        batches: Sequence[Sequence[Row]],
        padding: Mapping[str, Any],
        options: RunOptions | None,
    ) -> list[_Result]:
        """`finish(batch, feeds, outputs)` for each batch, in any order."""

        def process(batch: Sequence[Row], run: RunModel) -> _Result:
            feeds = self.feeds(batch, padding)
            return finish(batch, feeds, self._outputs(feeds, len(batch), run))

        def tokens(batch: Sequence[Row]) -> int:
            request, row = batch[0]
            padded = self.batched.keys() & padding.keys() & request.inputs.keys()
            return len(batch) * max((len(request.inputs[n][row]) for n in padded), default=1)

        largest_first = sorted(batches, key=tokens, reverse=True)
        return share_threads(self._session, process, largest_first, options)

    def _outputs(self, feeds: Mapping[str, Any], rows: int, run: RunModel) -> Columns:
        """The model's outputs, with their rows first."""
        batching, feeds = self._batching, dict(feeds)
        for name, axis in self.batched.items():
            if axis and name in feeds:
                feeds[name] = np.moveaxis(feeds[name], 0, axis)
        if batching.fixed in (None, rows):
            values = run(batching.names, feeds)
        else:
            [values] = self._session.map([feeds], batching.names)
        found = zip(batching.names, values, batching.output_axes, strict=True)
        return {name: np.moveaxis(value, axis, 0) if axis else value for name, value, axis in found}


def _tensor(values: Any, dtype: DType | None) -> Array:
    """Python's values take the declared type. An array of another is the session's to refuse."""
    if hasattr(values, "__array__") or dtype is None:
        return np.asarray(values)
    if dtype == STRING:
        return np.array(values, dtype)
    # NumPy would read "1" as a number, None as NaN, and 1.5 as the integer 1.
    if (given := np.array(values)).dtype.kind not in "biuf":
        raise TypeError("its values must be numbers")
    with np.errstate(invalid="ignore"):
        tensor = given.astype(dtype, copy=False)
    if tensor is not given and dtype.kind in "biu" and not np.array_equal(tensor, given):
        raise ValueError(f"{display_name(dtype)} cannot hold {given[tensor != given].flat[0]}")
    return tensor


def _forms(column: Any, padded: bool) -> list[Any]:
    """For each row, what must be equal among the rows of a batch."""
    if isinstance(column, np.ndarray):
        return [(column.dtype, column.shape[1 + padded :])] * len(column)
    return [(row.dtype, row.shape[padded:]) for row in column]


def cut_by_length(lengths: Sequence[int], budget: int) -> Iterator[tuple[int, int]]:
    """Cut rows, longest first, into batches of at most `budget` tokens, padding included.

    A batch also ends before its padding grows large, and costs more than another run would.
    """
    start = padding = 0
    for index, length in enumerate(lengths):
        size = (index + 1 - start) * lengths[start]
        padding += lengths[start] - length
        if index > start and (
            size > budget or padding > max(_MOST_PADDING * size, _TOKENS_PER_RUN)
        ):
            yield start, index
            start, padding = index, 0
    if lengths:
        yield start, len(lengths)

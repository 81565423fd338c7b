"""A call in two halves, so that a server can check each caller's rows and then run them together.

`prepare` calls a pipeline's `preprocess`. `run` batches the rows of many requests, runs the model,
and calls `postprocess`.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from flowrt.api.options import RunOptions
from flowrt.display.names import counted
from flowrt.errors import InvalidArgument
from flowrt.pipelines.batching import TOKENS, TRUNCATED, Request, Row
from flowrt.pipelines.columns import BadRow, Columns, as_columns, concatenate, row_count, take
from flowrt_kernels.specs import describe

if TYPE_CHECKING:
    from flowrt.pipelines.base import Pipeline

_Part = tuple[list[int], Columns]
"""The numbers of some of a request's rows, and their results."""


def prepare(pipeline: Pipeline, data: Any, /, **settings: Any) -> Request:
    """Raises for bad input, before it can meet other callers' rows."""
    columns = as_columns(data, pipeline._column_choices())
    try:
        return prepare_columns(pipeline, columns, pipeline._call_settings(settings))
    except BadRow as error:
        raise InvalidArgument(f"row {error.row}: {error}") from error.__cause__


def prepare_columns(pipeline: Pipeline, columns: Columns, settings: Mapping[str, Any]) -> Request:
    if not (rows := row_count(columns)):
        return Request(0, {}, settings)
    inputs, runner = _call(pipeline, "preprocess", settings, columns), pipeline._row_runner
    for name in filter(inputs.__contains__, runner.batched):
        _check_rows(inputs[name], rows, f"preprocess gave {name!r}")
        inputs[name] = runner.tensors(name, inputs[name], padded=name in pipeline.padding)
    tokens, truncated = (int(sum(inputs.get(name, ()))) for name in (TOKENS, TRUNCATED))
    return Request(rows, inputs, settings, tokens, truncated)


def run(
    pipeline: Pipeline, requests: Sequence[Request], options: RunOptions | None = None
) -> list[Columns]:
    """Each request's result. Requests share batches if the model's rows are proven separate."""
    done: dict[Request, list[_Part]] = {each: [] for each in requests}
    runner, padding = pipeline._row_runner, pipeline.padding
    batches = runner.batches(list(done), padding, pipeline.batch_tokens, pipeline.rows_at_once)
    for parts in runner.map(partial(_finish, pipeline), list(batches), padding, options):
        for request, part in parts.items():
            done[request].append(part)
    return [_in_order(done[each]) if each.rows else _no_rows(pipeline, each) for each in requests]


def _finish(
    pipeline: Pipeline, batch: Sequence[Row], feeds: Columns, outputs: Columns
) -> dict[Request, _Part]:
    """Postprocess each request's rows by themselves, so that no step sees two callers' rows."""
    places: dict[Request, list[int]] = {}
    for place, (request, _) in enumerate(batch):
        places.setdefault(request, []).append(place)
    parts = {}
    for request, own in places.items():
        rows, fed, given = [batch[place][1] for place in own], feeds, outputs
        if len(places) > 1:
            fed, given = ({n: take(v, own) for n, v in each.items()} for each in (feeds, outputs))
        inputs = {
            name: take(value, rows) if _has_rows(value, request.rows) else value
            for name, value in request.inputs.items()
            if name not in feeds
        }
        result = _call(pipeline, "postprocess", request.settings, given, inputs | fed)
        for name, column in result.items():
            _check_rows(column, len(rows), f"postprocess gave {name!r}")
        parts[request] = rows, result
    return parts


def _no_rows(pipeline: Pipeline, request: Request) -> Columns:
    """Empty columns, of the usual types and shapes if an example can tell them."""
    if (example := pipeline.example()) is None:
        return {name: [] for name in pipeline.gives}
    [result] = run(pipeline, [prepare(pipeline, example, **request.settings)])
    return {name: column[:0] for name, column in result.items()}


def _call(pipeline: Pipeline, step: str, settings: Mapping[str, Any], *columns: Columns) -> Columns:
    names = keywords(pipeline, step) & settings.keys()
    result = getattr(pipeline, step)(*columns, **{name: settings[name] for name in names})
    if not isinstance(result, Mapping):
        raise TypeError(f"{step} must return a dict, got {type(result).__name__}")
    return dict(result)


def keywords(pipeline: Pipeline, method: str) -> frozenset[str]:
    """A method's optional parameters, and with `**settings` those of the one that it overrides."""
    return _keywords(type(pipeline).__mro__[:-1], method)


@lru_cache
def _keywords(classes: tuple[type, ...], method: str) -> frozenset[str]:
    names: set[str] = set()
    for function in (vars(each)[method] for each in classes if method in vars(each)):
        parameters = inspect.signature(function).parameters.values()
        names |= {
            p.name for p in parameters if p.kind is p.KEYWORD_ONLY or p.default is not p.empty
        }
        if all(p.kind is not p.VAR_KEYWORD for p in parameters):
            break
    return frozenset(names)


def _has_rows(value: Any, rows: int) -> bool:
    shape = (len(value),) if isinstance(value, list | tuple) else getattr(value, "shape", ())
    return tuple(shape[:1]) == (rows,)


def _check_rows(value: Any, rows: int, what: str) -> None:
    if not _has_rows(value, rows):
        got = f"a list of {len(value)}" if isinstance(value, list) else describe(value)
        raise InvalidArgument(
            f"{what} as {got} for {counted(rows, 'row')}; it needs a row for each"
        )


def _in_order(parts: Sequence[_Part]) -> Columns:
    order = np.argsort([row for rows, _ in parts for row in rows]).tolist()
    columns = concatenate([result for _, result in parts])
    return {name: take(column, order) for name, column in columns.items()}

"""`Pipeline`: a step before and a step after a session, to call, map over a data set, or serve."""

from __future__ import annotations

import inspect
import logging
import os
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np

from flowrt.api.options import RunOptions, SessionOptions
from flowrt.api.session import InferenceSession
from flowrt.display.names import counted
from flowrt.errors import InvalidArgument
from flowrt.formats import ModelSource
from flowrt.pipelines.batching import TOKENS, TRUNCATED, Request, Row, RowRunner
from flowrt.pipelines.columns import BadRow, Columns, as_columns, concatenate, row_count, take
from flowrt.pipelines.folder import ModelFolder
from flowrt_kernels.interrupts import import_whole
from flowrt_kernels.specs import describe

if TYPE_CHECKING:
    from PIL.Image import Image

PipelineModel: TypeAlias = ModelSource | ModelFolder | InferenceSession

log = logging.getLogger("flowrt")


class Pipeline:
    """Subclass it, name the columns in `reads` and `gives`, and write the two steps.

    The steps' further parameters are settings. A call may pass them, and the constructor
    takes their defaults. Any number of threads may use one pipeline at once.
    """

    reads: Sequence[str] = ()
    """The columns that `preprocess` gets. By default they are the model's inputs."""
    gives: Sequence[str] = ()
    """The columns that `postprocess` returns. By default they are the model's outputs."""
    padding: Mapping[str, Any] = {}
    """The inputs whose rows may be padded to one length, and the value to pad each with."""
    output_names: Sequence[str] | None = None
    """The model's outputs that `postprocess` needs, if not all."""
    rows_at_once = 32
    """How many rows are prepared at a time, which bounds the memory of a large call."""
    batch_tokens = 1024
    """The most tokens, padding included, in one run of the model."""
    allow_paths = True
    """Whether `load_image` opens paths and URLs. A server turns this off."""

    def __init__(
        self,
        model: PipelineModel,
        options: SessionOptions | None = None,
        *,
        file: str | None = None,
        **settings: Any,
    ) -> None:
        """`model` is a folder, ``hf://owner/repo``, a model file in either, or a session."""
        self.settings: dict[str, Any] = {}
        self.settings = self.call_settings(settings)
        if isinstance(model, str | os.PathLike | ModelFolder):
            self.folder = ModelFolder.open(model)
            self.session = InferenceSession(self.folder.model_source(file), options)
        else:
            self.folder = ModelFolder(None, "the model in memory")
            is_open = isinstance(model, InferenceSession)
            self.session = model if is_open else InferenceSession(model, options)
        self.reads = _names(self.reads) or [arg.name for arg in self.session.get_inputs()]
        self.gives = _names(self.gives)

    def preprocess(self, columns: Columns) -> Mapping[str, Any]:
        """The model's inputs for these rows: for each name, an array or a list with a row each.

        Names that the model does not take are only passed on to `postprocess`.
        """
        return columns

    def postprocess(self, outputs: Columns, inputs: Columns) -> Mapping[str, Any]:
        """The result for some rows, from their outputs and what `preprocess` gave for them."""
        return outputs

    def example(self) -> Any:
        """Data for `warm_up`, or None."""
        return None

    def load_image(self, image: Any) -> Image:
        """A path, a URL, bytes, an array or a Pillow image, as an upright RGB image."""
        images = import_whole("flowrt.pipelines.images")
        loaded: Image = images.load_image(image, allow_paths=self.allow_paths)
        return loaded

    def __call__(self, data: Any, **settings: Any) -> Columns:
        """The result's columns for a list of rows, a mapping of columns, or a DataFrame."""
        if list(self.reads) == ["image"] and self.allow_paths:
            images = import_whole("flowrt.pipelines.images")
            if (paths := images.folder_paths(data)) is not None:
                return {"path": paths, **self(paths, **settings)}
        settings, columns, size = self.call_settings(settings), self._read(data), self.rows_at_once
        rows, parts = row_count(columns), []
        for start in range(0, max(rows, 1), size):
            part = {name: column[start : start + size] for name, column in columns.items()}
            try:
                parts.append(dict(self.compute(part, **settings)))
            except BadRow as error:
                raise InvalidArgument(f"row {start + error.row}: {error}") from error.__cause__
        if truncated := sum(part.pop(TRUNCATED, 0) for part in parts):
            self.warn("%s", truncation_notice(truncated, rows))
        return concatenate(parts)

    def map_dataset(
        self, source: Any, output: str | os.PathLike[str] | None = None, **options: Any
    ) -> Any:
        """As `InferenceSession.map_dataset`, with its keywords and this pipeline's settings.

        On a cluster both steps run on the workers. The same call resumes after a crash.
        """
        return import_whole("flowrt.pipelines.datasets").map_dataset(self, source, output, options)

    def compute(self, columns: Columns, **settings: Any) -> Mapping[str, Any]:
        """Both steps and the model. A pipeline that has a loop of its own overrides this."""
        request = self._prepare(columns, settings)
        [result] = self.run([request])
        return result | {TRUNCATED: request.truncated} if request.truncated else result

    def prepare(self, data: Any, **settings: Any) -> Request:
        """The first half of a call, which finds bad input before it meets other callers' rows."""
        try:
            return self._prepare(self._read(data), self.call_settings(settings))
        except BadRow as error:
            raise InvalidArgument(f"row {error.row}: {error}") from error.__cause__

    def _read(self, data: Any) -> Columns:
        return as_columns(data, self.column_choices())

    def column_choices(self) -> Sequence[Sequence[str]]:
        """The sets of columns that the pipeline can read, best first."""
        return [self.reads]

    def _prepare(self, columns: Columns, settings: Mapping[str, Any]) -> Request:
        if not (rows := row_count(columns)):
            return Request(0, {}, settings)
        inputs = _as_mapping(self.preprocess(columns, **self._taken("preprocess", settings)), "pre")
        for name in filter(inputs.__contains__, self._runner.batched):
            _check_rows(inputs[name], rows, f"preprocess gave {name!r}")
            inputs[name] = self._runner.tensors(name, inputs[name], padded=name in self.padding)
        tokens, truncated = (int(sum(inputs.get(name, ()))) for name in (TOKENS, TRUNCATED))
        return Request(rows, inputs, settings, tokens, truncated)

    def run(
        self, requests: Sequence[Request], run_options: RunOptions | None = None
    ) -> list[Columns]:
        """The second half, for many calls at once. They share batches unless `merge_refusal`."""
        done: dict[Request, list[tuple[list[int], Columns]]] = {each: [] for each in requests}
        for batch in self._runner.batches(
            list(done), self.padding, self.batch_tokens, self.rows_at_once
        ):
            feeds = self._runner.feeds(batch, self.padding)
            outputs = self._runner.run(feeds, len(batch), run_options)
            places: dict[Request, list[int]] = {}
            for place, (request, _) in enumerate(batch):
                places.setdefault(request, []).append(place)
            for request, own in places.items():
                done[request].append(self._finish(batch, own, feeds, outputs))
        return [_in_order(done[each]) if each.rows else self._no_rows(each) for each in requests]

    def _finish(
        self, batch: Sequence[Row], places: list[int], feeds: Columns, outputs: Columns
    ) -> tuple[list[int], Columns]:
        """Postprocess one request's rows of a batch. The steps never see two callers' rows."""
        request, rows = batch[places[0]][0], [batch[place][1] for place in places]
        if len(places) < len(batch):
            feeds = {name: take(value, places) for name, value in feeds.items()}
            outputs = {name: take(value, places) for name, value in outputs.items()}
        inputs = {
            name: take(value, rows) if _has_rows(value, request.rows) else value
            for name, value in request.inputs.items()
            if name not in feeds
        }
        settings = self._taken("postprocess", request.settings)
        result = _as_mapping(self.postprocess(outputs, inputs | feeds, **settings), "post")
        for name, column in result.items():
            _check_rows(column, len(rows), f"postprocess gave {name!r}")
        return rows, result

    def _no_rows(self, request: Request) -> Columns:
        """Empty columns, of the usual types and shapes if an example can tell them."""
        if (example := self.example()) is None:
            return {name: [] for name in self.gives}
        [result] = self.run([self._prepare(self._read(example), request.settings)])
        return {name: column[:0] for name, column in result.items()}

    @cached_property
    def _runner(self) -> RowRunner:
        return RowRunner(self.session, self.output_names)

    @property
    def merge_refusal(self) -> str | None:
        """Why `run` keeps requests apart, or None if the model's rows are proven separate."""
        return self._runner.merge_refusal

    def warm_up(self) -> bool:
        """Run the example, so that the kernels are compiled. False if there is none."""
        if (example := self.example()) is not None:
            self.run([self.prepare(example)])
        return example is not None

    @property
    def setting_names(self) -> frozenset[str]:
        """The settings that a call may pass."""
        return _keywords(type(self), "preprocess") | _keywords(type(self), "postprocess")

    def call_settings(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """A call's settings over the constructor's. None asks for the default."""
        if unknown := given.keys() - self.setting_names:
            fixed = _keywords(type(self), "__init__") - {"options"}
            known = f"its settings are {', '.join(sorted(self.setting_names | fixed)) or 'none'}"
            name = min(unknown)
            reason = "give it when you make the pipeline" if name in fixed else known
            raise InvalidArgument(f"{type(self).__name__} takes no setting {name!r} here; {reason}")
        return self.settings | {name: value for name, value in given.items() if value is not None}

    def _taken(self, step: str, settings: Mapping[str, Any]) -> dict[str, Any]:
        names = _keywords(type(self), step)
        return {name: value for name, value in settings.items() if name in names}

    def warn(self, message: str, *values: object) -> None:
        """Log a warning, unless the session's `log_severity_level` asks for errors only."""
        if self.session.get_session_options().log_severity_level <= 2:
            log.warning(message, *values)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_runner"}

    def close(self) -> None:
        self.session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def truncation_notice(truncated: int, rows: int) -> str:
    verb = "was" if truncated == 1 else "were"
    return f"{truncated:,} of {counted(rows, 'text')} {verb} cut short to fit the model"


def _names(columns: Sequence[str]) -> list[str]:
    return [columns] if isinstance(columns, str) else list(columns)


@lru_cache
def _keywords(kind: type, method: str) -> frozenset[str]:
    """A method's optional parameters, and with `**settings` those of the one that it overrides."""
    names: set[str] = set()
    for function in (vars(each)[method] for each in kind.__mro__[:-1] if method in vars(each)):
        parameters = inspect.signature(function).parameters.values()
        names |= {
            p.name for p in parameters if p.kind is p.KEYWORD_ONLY or p.default is not p.empty
        }
        if all(p.kind is not p.VAR_KEYWORD for p in parameters):
            break
    return frozenset(names)


def _as_mapping(result: Any, step: str) -> Columns:
    if not isinstance(result, Mapping):
        raise TypeError(f"{step}process must return a dict, got {type(result).__name__}")
    return dict(result)


def _has_rows(value: Any, rows: int) -> bool:
    shape = (len(value),) if isinstance(value, list | tuple) else getattr(value, "shape", ())
    return tuple(shape[:1]) == (rows,)


def _check_rows(value: Any, rows: int, what: str) -> None:
    if not _has_rows(value, rows):
        got = f"a list of {len(value)}" if isinstance(value, list) else describe(value)
        raise InvalidArgument(
            f"{what} as {got} for {counted(rows, 'row')}; it needs a row for each"
        )


def _in_order(parts: Sequence[tuple[list[int], Columns]]) -> Columns:
    order = np.argsort([row for rows, _ in parts for row in rows]).tolist()
    columns = concatenate([result for _, result in parts])
    return {name: take(column, order) for name, column in columns.items()}

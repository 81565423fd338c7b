"""`Pipeline`: a step before and a step after a session, to call, map over a data set, or serve."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from flowrt.api.options import SessionOptions
from flowrt.api.session import InferenceSession
from flowrt.display.names import counted
from flowrt.errors import InvalidArgument
from flowrt.formats import ModelSource
from flowrt.pipelines import images, steps
from flowrt.pipelines.batching import TRUNCATED, RowRunner
from flowrt.pipelines.columns import BadRow, Columns, as_columns, concatenate, row_count
from flowrt.pipelines.folder import ModelFolder
from flowrt_kernels.interrupts import import_whole
from flowrt_kernels.locks import cached_property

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
    _list_columns: tuple[str, ...] = ()
    """The columns whose rows are lists, which a table may store as JSON text."""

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
        self.settings = self._call_settings(settings)
        if isinstance(model, str | os.PathLike | ModelFolder):
            self.folder = ModelFolder.open(model)
            self.session = InferenceSession(self.folder.model_source(file), options)
        else:
            self.folder = ModelFolder(None, "the model in memory")
            if not isinstance(model, InferenceSession):
                model = InferenceSession(model, options)
            self.session = model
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
        return images.load_image(image, allow_paths=self.allow_paths)

    def __call__(self, data: Any, **settings: Any) -> Columns:
        """The result's columns for a list of rows, a mapping of columns, or a DataFrame."""
        if list(self.reads) == ["image"]:
            if self.allow_paths and (paths := images.folder_paths(data)) is not None:
                return {"path": paths, **self(paths, **settings)}
            data = [data] if images.is_colour_array(data) else data
        settings, columns = self._call_settings(settings), as_columns(data, self._column_choices())
        rows, size, parts = row_count(columns), self.rows_at_once, []
        for start in range(0, max(rows, 1), size):
            part = {name: column[start : start + size] for name, column in columns.items()}
            try:
                parts.append(dict(self.compute(part, **settings)))
            except BadRow as error:
                raise InvalidArgument(f"row {start + error.row}: {error}") from error.__cause__
        if truncated := sum(part.pop(TRUNCATED, 0) for part in parts):
            self._warn("%s", truncation_notice(truncated, rows))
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
        request = steps.prepare_columns(self, columns, settings)
        [result] = steps.run(self, [request])
        return result | {TRUNCATED: request.truncated} if request.truncated else result

    def warm_up(self) -> bool:
        """Run the example, so that the kernels are compiled. False if there is none."""
        if (example := self.example()) is not None:
            steps.run(self, [steps.prepare(self, example)])
        return example is not None

    # The rest of the underscored names are for flowrt's own pipelines, jobs and server.

    @cached_property
    def _row_runner(self) -> RowRunner:
        return RowRunner(self.session, self.output_names)

    @property
    def _merge_refusal(self) -> str | None:
        """Why callers never share a batch, or None if the model's rows are proven separate."""
        return self._row_runner.merge_refusal

    def _column_choices(self) -> Sequence[Sequence[str]]:
        """The sets of columns that the pipeline can read, best first."""
        return [self.reads]

    @property
    def _setting_names(self) -> frozenset[str]:
        """The settings that a call may pass."""
        return steps.keywords(self, "preprocess") | steps.keywords(self, "postprocess")

    def _call_settings(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """A call's settings over the constructor's. None asks for the default."""
        if unknown := given.keys() - self._setting_names:
            fixed = steps.keywords(self, "__init__") - {"options"}
            known = ", ".join(sorted(self._setting_names | fixed)) or "none"
            name, reason = min(unknown), f"its settings are {known}"
            reason = "give it when you make the pipeline" if name in fixed else reason
            raise InvalidArgument(f"{type(self).__name__} takes no setting {name!r} here; {reason}")
        return self.settings | {name: value for name, value in given.items() if value is not None}

    def _warn(self, message: str, *values: object) -> None:
        """Log a warning, unless the session's `log_severity_level` asks for errors only."""
        if self.session.get_session_options().log_severity_level <= 2:
            log.warning(message, *values)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_row_runner"}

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

"""What `embed`, `classify` and `rerank` share: a model that reads either text or images."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flowrt.api.options import SessionOptions
from flowrt.errors import InvalidArgument
from flowrt.pipelines.base import Pipeline, PipelineModel
from flowrt.pipelines.columns import BadRow, Columns
from flowrt.pipelines.folder import ModelFolder
from flowrt.pipelines.images import pillow
from flowrt.pipelines.pixels import PixelInputs
from flowrt.pipelines.text import TextInputs
from flowrt.pipelines.threads import free_threads, map_on_threads
from flowrt.pipelines.tokenizer import Tokenizer
from flowrt.schedule.tasks import Run
from flowrt_kernels.dtypes import Array

# Sorting this many texts leaves few batches that are short or padded.
_TEXTS_AT_ONCE = 2048


class Encoder(Pipeline):
    """A subclass calls `_use` at the end of its constructor."""

    def __init__(
        self,
        model: PipelineModel,
        options: SessionOptions | None = None,
        *,
        max_length: int | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        preprocessor: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(model, options, **settings)
        self.defaults: list[str] = []
        """The settings that neither the folder nor the caller gave, with their usual values."""
        declared = self.session._engine.model.inputs
        specs = {arg.name: declared[arg.name] for arg in self.session.get_inputs()}
        self._text: TextInputs | None = None
        if "input_ids" in specs:
            _refuse("text", preprocessor=preprocessor)
            found = Tokenizer(ModelFolder.open(tokenizer or self.folder))
            self._text = TextInputs(self.folder, found, specs, max_length, self.defaults)
            self.reads, self.rows_at_once = type(self).reads or ["text"], _TEXTS_AT_ONCE
        elif [spec.rank or 4 for spec in specs.values()] == [4]:
            _refuse("images", max_length=max_length, tokenizer=tokenizer)
            [(self._input, spec)] = specs.items()
            self._pixels = PixelInputs(self.folder, spec, preprocessor or {}, self.defaults)
            self.reads = ["image"]
        else:
            raise InvalidArgument(
                f"the model must take input_ids or one batch of images, and it takes "
                f"{', '.join(map(repr, specs))}; for other inputs, subclass flowrt.Pipeline"
            )

    def _output(self, given: str | None, usual: Sequence[str]) -> str:
        """The named output, or the first of the usual ones that the model has, or its first."""
        names = [arg.name for arg in self.session.get_outputs()]
        return given or next((name for name in usual if name in names), names[0])

    def _use(self, output: str, *, pooled_by_model: bool = True) -> None:
        """Settle on an output, and say which defaults were taken."""
        self.output_names = [output]
        if self._text:
            self.padding = self._text.padding(pooled_by_model=pooled_by_model)
        if self.defaults:
            chosen = ", ".join(self.defaults)
            self._warn("%r does not give all its settings, so using %s", str(self.folder), chosen)

    def preprocess(self, columns: Columns) -> Columns:
        if self._text:
            return self._text(columns)
        images = columns["image"]

        def pixels(row: int, _: Run) -> Array:
            try:
                return self._pixels(self.load_image(images[row]))
            except InvalidArgument as error:
                raise BadRow(str(error), row) from error.__cause__

        # Decoding a photograph can take longer than the model. Pillow releases the GIL for it,
        # but threads cannot share one of its images, which a caller may pass in many rows.
        may_be_shared = any(isinstance(image, pillow().Image) for image in images)
        threads, run = 1 if may_be_shared else free_threads(self.session), self.session._plain_run
        return {self._input: map_on_threads(pixels, range(len(images)), run, threads)}

    def example(self) -> Columns:
        if self._text:
            return {name: ["A few words.", "A few more words."] for name in self.reads}
        return {"image": [np.zeros((224, 224, 3), np.uint8)]}


def _refuse(kind: str, **settings: Any) -> None:
    for name, value in settings.items():
        if value is not None:
            raise InvalidArgument(f"{name} does not apply to this model, which reads {kind}")

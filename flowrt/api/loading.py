"""Load a model as session options ask, and write their `optimized_model_filepath`."""

import os
import warnings
from dataclasses import replace
from pathlib import Path

from flowrt.api.options import SessionOptions
from flowrt.api.overrides import with_overrides
from flowrt.errors import InvalidArgument, ModelLoadCanceled
from flowrt.formats.load import ModelSource, ParsedOnnx, parse_model, to_model
from flowrt.formats.onnx.supplied import with_external_initializers
from flowrt.formats.read_ahead import ReadAhead
from flowrt.graph.model import Model

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_SAVED_DATA_NAME = "session.optimized_model_external_initializers_file_name"
_SAVED_DATA_LEAST = "session.optimized_model_external_initializers_min_size_in_bytes"
_SAVED_FORMAT = "session.save_model_format"


def read_source(
    source: ModelSource, options: SessionOptions, ahead: ReadAhead | None = None
) -> tuple[ParsedOnnx | Model, Model]:
    """The model as its source states it, and as the session will run it."""
    check_not_canceled(options)
    parsed = parse_model(source, options._config_entries.get(_DATA_FOLDER))
    arrays = {name: value.numpy() for name, value in options._external_initializers.items()}
    parsed = with_external_initializers(parsed, arrays)
    model = with_overrides(to_model(_reading_ahead(parsed, ahead)), options)
    check_not_canceled(options)
    return parsed, model


def _reading_ahead(parsed: ParsedOnnx | Model, ahead: ReadAhead | None) -> ParsedOnnx | Model:
    if ahead is None or isinstance(parsed, Model):
        return parsed
    return replace(parsed, locate=lambda tensor, size: ahead.add(parsed.locate(tensor, size)))


def check_not_canceled(options: SessionOptions) -> None:
    if options._load_canceled:
        raise ModelLoadCanceled("loading was canceled through set_load_cancellation_flag")


def save_copy(parsed: ParsedOnnx | Model, model: Model, options: SessionOptions) -> None:
    from flowrt.formats.onnx.resave import DataFile, resave

    path, entries = Path(os.fsdecode(options.optimized_model_filepath)), options._config_entries
    if entries.get(_SAVED_FORMAT, "ORT" if path.suffix.lower() == ".ort" else "") == "ORT":
        warnings.warn(f"{str(path)!r} is not written: flowrt lacks the ORT format", stacklevel=3)
        return
    least = entries.get(_SAVED_DATA_LEAST, str(DataFile.least_bytes))
    if not least.isdecimal():
        raise InvalidArgument(f"{_SAVED_DATA_LEAST} must be a count of bytes, got {least!r}")
    replaced = {name: value.numpy() for name, value in options._initializers.items()}
    resave(parsed, model, replaced, path, DataFile(entries.get(_SAVED_DATA_NAME), int(least)))

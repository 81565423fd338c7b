"""`flowrt.pipeline`: find a pipeline's class by its name, and open a model with it."""

from __future__ import annotations

import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from flowrt.api.options import SessionOptions
from flowrt.errors import InvalidArgument
from flowrt.pipelines.base import Pipeline, PipelineModel
from flowrt_kernels.interrupts import import_whole

_BUILT_IN = {
    "embed": ("embed", "Embed"),
    "classify": ("classify", "Classify"),
    "rerank": ("classify", "Rerank"),
    "generate": ("generation", "Generate"),
}


def pipeline(
    name: str | type[Pipeline],
    model: PipelineModel,
    options: SessionOptions | None = None,
    **settings: Any,
) -> Pipeline:
    """Open a model as "embed", "classify", "rerank", "generate", or your own "module:Class".

    The model is a folder, ``hf://owner/repo``, or an .onnx file in either.
    """
    found = pipeline_class(name) if isinstance(name, str) else name
    if not (isinstance(found, type) and issubclass(found, Pipeline)):
        raise InvalidArgument(f"{name!r} is not a subclass of flowrt.Pipeline")
    return found(model, options, **settings)


def pipeline_class(name: str) -> Any:
    if name in _BUILT_IN:
        module, attribute = _BUILT_IN[name]
        return getattr(import_whole(f"flowrt.pipelines.{module}"), attribute)
    module, _, attribute = name.rpartition(":")
    if not module or (module.startswith(".") and not module.endswith(".py")):
        raise InvalidArgument(
            f"there is no pipeline {name!r}; choose {', '.join(_BUILT_IN)}, or module:Class"
        )
    if (found := getattr(_import(module), attribute, None)) is None:
        raise InvalidArgument(f"the module {module!r} has no class {attribute!r}")
    return found


def _import(module: str) -> ModuleType:
    """A console script does not search the current folder, where users keep their modules."""
    folder, name = Path(), module
    if module.endswith(".py"):
        folder, name = Path(module).parent, Path(module).stem
    if str(folder.resolve()) not in sys.path:
        sys.path.append(str(folder.resolve()))
    try:
        found = importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise InvalidArgument(f"cannot import the pipeline's module {module!r}: {error}") from error
    if name != module and Path(found.__file__ or "").resolve() != Path(module).resolve():
        raise InvalidArgument(f"another module is named {name!r}; rename {module!r}")
    return found

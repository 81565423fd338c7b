"""Find the models of a folder in Triton's layout: NAME/VERSION/model.onnx and NAME/config.pbtxt."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flowrt.errors import InvalidArgument, NoSuchFile
from flowrt.serve.model_config import ModelConfig, read_config

_log = logging.getLogger("flowrt")

_CONFIG = "config.pbtxt"


@dataclass(frozen=True)
class Source:
    """Where one version of a model is, before it is loaded."""

    name: str
    location: str
    version: int = 1
    max_batch_size: int | None = None
    queue: int | None = None


def is_model_folder(folder: Path) -> bool:
    """A folder of numbered folders. Hugging Face's folders have none, not even `1_Pooling`."""
    return folder.is_dir() and ((folder / _CONFIG).is_file() or bool(_versions(folder)))


def is_repository(folder: Path) -> bool:
    return folder.is_dir() and any(map(is_model_folder, _subfolders(folder)))


def find_in_repository(folder: Path) -> list[Source]:
    models = filter(is_model_folder, _subfolders(folder))
    if not (sources := [source for each in models for source in find_versions(each, each.name)]):
        raise InvalidArgument(f"{str(folder)!r} holds no ONNX model")
    return sources


def find_versions(folder: Path, name: str) -> list[Source]:
    """Nothing, for a model of another back end."""
    config = read_config(folder / _CONFIG) if (folder / _CONFIG).is_file() else ModelConfig()
    if not config.is_onnx:
        _log.warning("%s is left out, because it is for %s", name, config.runtime)
        return []
    if config.sequence_batching is not None:
        raise InvalidArgument(f"{name!r} needs sequence_batching, which flowrt does not have")
    if ignored := config.ignored():
        _log.info("%s: %s of its %s have no effect", name, ", ".join(ignored), _CONFIG)
    versions = _versions(folder)
    if not versions:
        raise NoSuchFile(f"{str(folder)!r} has no folder for a version, as in 1/model.onnx")
    chosen = config.version_policy.choose(sorted(versions))
    if missing := [version for version in chosen if version not in versions]:
        raise NoSuchFile(f"{str(folder)!r} lacks version {missing[0]}, which its {_CONFIG} names")
    limits: dict[str, Any] = {
        "max_batch_size": config.max_batch_size or None,
        "queue": config.queue,
    }
    return [
        Source(name, str(_model_file(versions[version], config)), version, **limits)
        for version in chosen
    ]


def _model_file(version: Path, config: ModelConfig) -> Path:
    """A model with external data may be a folder, which is itself named model.onnx."""
    path = version / (config.default_model_filename or "model.onnx")
    return path / "model.onnx" if path.is_dir() else path


def _subfolders(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if p.is_dir() and not p.name.startswith("."))


def _versions(folder: Path) -> dict[int, Path]:
    """As in Triton, a name with a leading zero is no version."""
    numbered = [p for p in _subfolders(folder) if p.name.isascii() and p.name.isdecimal()]
    return {int(p.name): p for p in numbered if p.name == str(int(p.name))}

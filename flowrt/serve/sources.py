"""The command line's `[NAME=]MODEL` arguments, as the models to load."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from flowrt.errors import InvalidArgument
from flowrt.formats import hub, urls
from flowrt.serve.catalog import check_name
from flowrt.serve.repository import (
    Source,
    find_in_repository,
    find_versions,
    is_model_folder,
    is_repository,
)

_SUFFIXES = (".onnx", ".pfm", ".pt2", ".webnn", ".json")


def find_sources(arguments: Sequence[str]) -> list[Source]:
    sources = [source for argument in arguments for source in _sources(*split_name(argument))]
    for (name, _), count in Counter((s.name, s.version) for s in sources).items():
        check_name(name)
        if count > 1:
            raise InvalidArgument(f"two models are named {name!r}; name them, as in NAME=MODEL")
    return sources


def split_name(argument: str) -> tuple[str | None, str]:
    """A path or a URL may hold `=` too."""
    name, _, value = argument.partition("=")
    is_named = name and value and "/" not in name and not Path(argument).exists()
    return (name, value) if is_named else (None, argument)


def _sources(name: str | None, location: str) -> list[Source]:
    path = Path(location)
    if path.is_dir() and not any([*path.glob("*.onnx"), *path.glob("onnx/*.onnx")]):
        if is_model_folder(path):
            return find_versions(path, name or _default_name(location))
        if is_repository(path):
            if name:
                raise InvalidArgument(f"the models in {location!r} are named after their folders")
            return find_in_repository(path)
    return [Source(name or _default_name(location), location)]


def _default_name(location: str) -> str:
    """A file's stem. A folder or a repository keeps its dots, as in Qwen2.5-0.5B."""
    if not urls.scheme(location):
        path = Path(location)
        if not path.is_dir():
            return path.stem
        return path.resolve().name if path.name in ("", "..") else path.name
    last = PurePosixPath(urlsplit(location).path)
    if last.suffix.lower() in _SUFFIXES:
        return last.stem
    return last.name.partition("@")[0] if location.startswith(hub.SCHEME) else last.name

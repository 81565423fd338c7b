"""A model's folder: its ONNX files, and the settings that were saved beside them."""

from __future__ import annotations

import json
import os
import posixpath
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, TypeVar

from flowrt.display.names import shorten
from flowrt.errors import Fail, InvalidArgument, NoSuchFile
from flowrt.formats import hub, urls

MAX_SETTINGS_BYTES = 16 * 2**20

_Kind = TypeVar("_Kind")
_MODEL_SUFFIXES = (".onnx", ".ort", ".pfm", ".webnn")
_JSON_KINDS = {
    dict: "an object",
    list: "a list",
    str: "text",
    bool: "true or false",
    int: "a whole number",
    float: "a number",
}


class Files(Protocol):
    """The files below one folder, by their relative names."""

    def has(self, name: str) -> bool: ...

    def listing(self, folder: str) -> list[str]:
        """The names in one of its folders, or in itself for ""."""

    def source(self, name: str) -> str:
        """The path or URL of a file."""

    def download(self, name: str) -> Path: ...


class _LocalFiles:
    def __init__(self, root: Path) -> None:
        self._root = root.absolute()

    def has(self, name: str) -> bool:
        return (self._root / name).is_file()

    def listing(self, folder: str) -> list[str]:
        return [path.name for path in (self._root / folder).glob("*")]

    def source(self, name: str) -> str:
        return str(self._root / name)

    def download(self, name: str) -> Path:
        return self._root / name


class ModelFolder:
    """Reads files on demand, and remembers them: they travel with a pipeline, and identify it.

    Repositories keep their ONNX files in `onnx/`, and their settings there or one level up. So a
    name is looked for in both.
    """

    def __init__(self, files: Files | None, label: str, file: str | None = None) -> None:
        self._files, self._label = files, label
        self.file = posixpath.basename(file or "") or None
        """The model file that the user named, if any."""
        self._places = ["onnx", ""] if file and posixpath.dirname(file) else ["", "onnx"]
        self.contents: dict[str, bytes | None] = {}
        """What each file that was asked for holds, or None if it is missing."""

    @staticmethod
    def open(location: str | os.PathLike[str] | ModelFolder) -> ModelFolder:
        """A folder, `hf://owner/repo[@revision][/folder]`, a URL, or a model file in one."""
        if isinstance(location, ModelFolder):
            return location
        name = os.fspath(location)
        if urls.scheme(name):
            root, file = name.rstrip("/"), None
            if root.endswith((*_MODEL_SUFFIXES, "/onnx")):
                root, file = _split(root)
            kind = hub.HubFolder if name.startswith(hub.SCHEME) else urls.RemoteFolder
            return ModelFolder(kind(root), urls.shown(root), file)
        path = Path(os.path.abspath(os.path.expanduser(name)))  # noqa: PTH100, PTH111 (keeps links)
        if path.is_dir() and path.name != "onnx":
            return ModelFolder(_LocalFiles(path), name)
        if not path.exists():
            remedy = f"; a repository is named hf://{name}" if name.count("/") == 1 else ""
            raise NoSuchFile(f"there is no folder or file {name!r}{remedy}")
        root, file = _split(path.as_posix())
        return ModelFolder(_LocalFiles(Path(root or "/")), root, file)

    def __str__(self) -> str:
        return self._label

    def has(self, name: str) -> bool:
        return self._find(name) is not None

    def _find(self, name: str) -> str | None:
        paths = (posixpath.join(place, name) for place in self._places)
        return next(filter(self._files.has, paths), None) if self._files else None

    def models(self) -> list[str]:
        """The names of the ONNX files."""
        files = self._files
        names = {name for place in self._places for name in files.listing(place)} if files else ()
        return sorted(name for name in names if name.endswith(".onnx"))

    def model_source(self, name: str | None = None) -> str:
        """What a session opens: the named file, or `model.onnx`, or the only ONNX file."""
        name = name or self.file
        if name is None and not self.has("model.onnx"):
            name = self._only_model()
        path = self._find(name or "model.onnx")
        if path is None or self._files is None:
            others = ", ".join(self.models()) or "none"
            raise NoSuchFile(f"{self._label!r} has no {name!r}; its ONNX files are: {others}")
        return self._files.source(path)

    def _only_model(self) -> str:
        names = self.models()
        if not names:
            raise NoSuchFile(
                f"{self._label!r} has no .onnx file; "
                "`optimum-cli export onnx --model NAME FOLDER` makes one"
            )
        if len(names) > 1:
            raise InvalidArgument(
                f"{self._label!r} has no model.onnx; name one of its files: {', '.join(names)}"
            )
        return names[0]

    def read(self, name: str, limit: int = MAX_SETTINGS_BYTES) -> bytes | None:
        """A file's bytes, or None if it is missing."""
        if name not in self.contents:
            self.contents[name] = self._read(name, limit)
        return self.contents[name]

    def _read(self, name: str, limit: int) -> bytes | None:
        if name.startswith("/") or ".." in name.replace("\\", "/").split("/"):
            raise InvalidArgument(f"{name!r} is outside the model's folder")
        if self._files is None or (path := self._find(name)) is None:
            return None
        try:
            file = self._files.download(path)
            if file.stat().st_size > limit:
                raise InvalidArgument(f"{self.where(name)} is over the limit of {limit:,} bytes")
            content = file.read_bytes()
        except OSError as error:
            raise Fail(f"cannot read {self.where(name)}: {error}") from error
        if content.startswith(b"version https://git-lfs"):
            raise InvalidArgument(f"{self.where(name)} is a Git LFS pointer; run `git lfs pull`")
        return content

    def text(self, name: str, limit: int = MAX_SETTINGS_BYTES) -> str | None:
        content = self.read(name, limit)
        try:
            return None if content is None else content.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise InvalidArgument(f"{self.where(name)} is not UTF-8: {error}") from error

    def json(self, name: str, kind: type[Any] = dict, limit: int = MAX_SETTINGS_BYTES) -> Any:
        """The object, or with `kind=list` the list, in a JSON file. Empty if it is missing."""
        content = self.read(name, limit)
        try:
            found = kind() if content is None else json.loads(content)
        except RecursionError:
            raise InvalidArgument(f"{self.where(name)} is nested too deeply") from None
        except ValueError as error:
            raise InvalidArgument(f"{self.where(name)} is not valid JSON: {error}") from error
        if not isinstance(found, kind):
            raise InvalidArgument(f"{self.where(name)} must hold {_JSON_KINDS[kind]}")
        return found

    def where(self, name: str) -> str:
        return f"{name} in {self._label!r}"


def _split(location: str) -> tuple[str, str]:
    """The location of a model file, or of `onnx/`, as the model's folder and a name in that."""
    root, _, file = location.rpartition("/")
    if file == "onnx":
        return root, "onnx/"
    return (root.removesuffix("/onnx"), f"onnx/{file}") if root.endswith("/onnx") else (root, file)


def setting(config: Mapping[str, Any], key: str, kind: type[_Kind], file: str) -> _Kind | None:
    """A value of this JSON type, or None if it is null or missing. `file` is for the message."""
    value: Any = config.get(key)
    if kind is float and type(value) is int:
        value = float(value)
    if value is None or type(value) is kind:
        return value
    got = shorten(repr(value), 60)
    raise InvalidArgument(f"{key!r} in {file} must be {_JSON_KINDS[kind]}, got {got}")

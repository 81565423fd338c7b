"""Find files from a path, `~`, a glob or an fsspec URL."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import IO, Any
from urllib.parse import unquote

from flowrt.datasets.common import BLOCK_BYTES
from flowrt.errors import Fail, FlowrtError, NoSuchFile
from flowrt.formats import urls
from flowrt_kernels.interrupts import import_whole

_WILDCARD = re.compile(r"[*?\[]")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class File:
    """A file or a folder, which another process can open too."""

    fs: Any
    path: str
    """Absolute, and without a protocol."""
    name: str
    """As the user would write it, for messages."""
    size: int | None = None
    version: str | None = None
    """An object store's ETag or the like. Local files have none."""

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, import_whole("fsspec.implementations.local").LocalFileSystem)

    @property
    def suffixes(self) -> list[str]:
        return PurePosixPath(self.name.partition("::")[0].lower()).suffixes

    def open(self) -> IO[bytes]:
        stream: IO[bytes] = self.fs.open(self.path, "rb", block_size=BLOCK_BYTES)
        return stream

    def child(self, relative: str) -> File:
        path, name = (f"{start.rstrip('/')}/{relative}" for start in (self.path, self.name))
        return File(self.fs, path, name)

    def below(self, root: File) -> str:
        """Its path from a folder above it."""
        return self.path[len(root.path) :].lstrip("/")

    def described(self, info: Mapping[str, Any] | None = None) -> File:
        """The same file with its size and version."""
        info = info or self.fs.info(self.path)
        version = None if self.is_local else urls.version(info)
        return replace(self, size=info.get("size"), version=version)


def locate(location: str | os.PathLike[str]) -> File:
    """The file or folder at a path or URL, which need not exist."""
    name = os.fspath(location)
    if urls.scheme(name):
        return File(*urls.file_system(name), urls.shown(name))
    path = Path(name)
    if not path.exists():
        path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises for an unknown user)
    return File(import_whole("fsspec").filesystem("file"), path.absolute().as_posix(), name)


@contextmanager
def reaching(name: str) -> Iterator[None]:
    """Name the location in the errors of a storage driver, each of which has its own classes."""
    try:
        yield
    except (FlowrtError, MemoryError):
        raise
    except Exception as error:
        raise Fail(f"cannot read {urls.shown(name)!r}: {error}") from error


def split_location(location: str) -> tuple[File, str]:
    """`data.parquet:column` as its file and its column. Both may hold colons themselves."""
    host = re.match(r".*://[^/]*/", location) if urls.scheme(location) else None
    candidates = [location]
    while len(shorter := candidates[-1].rpartition(":")[0]) > (host.end() if host else 0):
        candidates.append(shorter)
    with reaching(location):
        for found in (_exists, _matches):
            for path in candidates:
                if path and found(file := locate(path)):
                    return file, location[len(path) + 1 :]
    raise NoSuchFile(f"the input {urls.shown(location)!r} does not exist")


def _exists(file: File) -> bool:
    file.fs.invalidate_cache()
    try:
        file.fs.info(file.path)  # `exists` would hide a refusal or a wrong address.
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def _fixed_depth(pattern: File) -> int | None:
    """How many parts of the path come before its first wildcard, if it has one.

    A local folder that exists, such as the current one, may have brackets in its name.
    """
    parts = pattern.path.split("/")
    for depth, part in enumerate(parts):
        path = Path("/".join(parts[: depth + 1]))
        if _WILDCARD.search(part) and not (pattern.is_local and path.is_dir()):
            return depth
    return None


def _matches(pattern: File) -> list[str]:
    if (depth := _fixed_depth(pattern)) is None:
        return []
    parts = pattern.path.split("/")
    return list(pattern.fs.glob("/".join([*map(glob.escape, parts[:depth]), *parts[depth:]])))


def list_files(root: File, whole_files: Sequence[str] = ()) -> tuple[File, list[File]]:
    """The folder that a file, folder or glob starts from, and its files in natural order.

    Below that folder, names that begin with `.` or `_` are passed over, as in Hive and Spark.
    But cameras name photos `_DSC0001.JPG`, so files with a suffix in `whole_files` may have a `_`.
    """
    with reaching(root.name):
        if not _exists(root):
            parts = root.path.split("/")
            depth = _fixed_depth(root) or 0
            name = root.name.rsplit("/", len(parts) - depth)
            base = File(root.fs, "/".join(parts[:depth]), name[0] if len(name) > 1 else ".")
            start = os.path.normpath(base.path) if base.is_local else base.path
            matches = root.fs.glob("/".join([glob.escape(start), *parts[depth:]]), detail=True)
            below = {path[len(start) :].lstrip("/"): info for path, info in matches.items()}
            asked = any(part.startswith((".", "_")) for part in parts[depth:])
            files = [
                file
                for path, info in below.items()
                if asked or not _is_hidden(path, whole_files)
                for file in _walk(base.child(path), info, whole_files)
            ]
        else:
            base, files = root, list(_walk(root, root.fs.info(root.path), whole_files))
    distinct = {file.path: file for file in files}
    return base, [distinct[path] for path in sorted(sorted(distinct), key=_natural)]


def _walk(root: File, info: Mapping[str, Any], whole_files: Sequence[str]) -> Iterator[File]:
    if root.is_local:
        return _walk_local(root, (), whole_files)
    if info["type"] != "directory":
        return iter([root.described(info)])
    found = root.fs.find(root.path, detail=True)
    below = {path[len(root.path) :].lstrip("/"): info for path, info in found.items()}
    return (
        root.child(path).described(info)
        for path, info in below.items()
        if path and not path.endswith("/") and not _is_hidden(path, whole_files)
    )


def _walk_local(root: File, above: tuple[Path, ...], whole_files: Sequence[str]) -> Iterator[File]:
    """Follows links, which fsspec does not, except a link back to an outer folder."""
    path = Path(root.path)
    if path.is_file():
        yield replace(root, size=path.stat().st_size)
    elif path.is_dir():
        real = path.resolve()
        if not any(folder.is_relative_to(real) for folder in above):
            for child in path.iterdir():
                if not _is_hidden(child.name, whole_files):
                    yield from _walk_local(root.child(child.name), (*above, real), whole_files)


def _is_hidden(relative: str, whole_files: Sequence[str]) -> bool:
    *folders, name = relative.split("/")
    marks = "." if name.lower().endswith(tuple(whole_files)) else (".", "_")
    return name.startswith(marks) or any(folder.startswith((".", "_")) for folder in folders)


def _natural(path: str) -> list[object]:
    """A sort key that compares runs of digits as numbers."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", path))]


def partitions(base: File, file: File) -> dict[str, str | None]:
    """The values of Hive's `key=value` folders between `base` and the file, as text."""
    folders = file.below(base).split("/")[:-1]
    pairs = [folder.split("=", 1) for folder in folders if "=" in folder]
    return {unquote(key): None if value == _HIVE_NULL else unquote(value) for key, value in pairs}

"""Files named by an fsspec URL, such as `s3://bucket/model.onnx`."""

from __future__ import annotations

import posixpath
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flowrt.errors import Fail, InvalidArgument, NoSuchFile
from flowrt_kernels.interrupts import import_whole, uninterrupted

_URL = re.compile(r"(?:[A-Za-z][\w+.-]+::)*[A-Za-z][\w+.-]+://")
# What fsspec's drivers call the fact that changes when a file is replaced, best first.
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "mtime", "last_modified", "created")

_copies: list[tempfile.TemporaryDirectory[str]] = []


def scheme(name: str) -> str:
    """The `s3://` that a URL begins with, or "" for a path."""
    found = _URL.match(name)
    return found[0] if found else ""


def shown(url: str) -> str:
    """The URL without its password or signed query, for messages."""
    return re.sub(r"(?<=://)[^/@]*:[^/@]*@|\?\w+=.*", "", url) if scheme(url) else url


def file_system(url: str) -> tuple[Any, str]:
    """The fsspec file system of a URL, and the path in it."""
    try:
        fs, path = uninterrupted(import_whole("fsspec").url_to_fs, url)
    except ImportError as error:
        missing = getattr(error.__cause__, "name", None)
        remedy = f"; run `pip install {missing}`" if missing else ""
        raise Fail(f"cannot open {shown(url)!r}: {error}{remedy}") from error
    except ValueError as error:
        raise InvalidArgument(f"cannot open {shown(url)!r}: {error}") from error
    return fs, path


def version(info: Mapping[str, Any]) -> str | None:
    """What changes when a file is replaced, from its fsspec `info`, if the storage tells."""
    return next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), None)


class RemoteModel:
    """Copies a model's files into a temporary folder, which lasts until the process ends."""

    def __init__(self, url: str) -> None:
        self._fs, self._path = file_system(url)
        self._shown = shown(url)
        _copies.append(tempfile.TemporaryDirectory(prefix="flowrt-", ignore_cleanup_errors=True))
        self._folder = Path(_copies[-1].name)

    def download(self) -> Path:
        name = posixpath.basename(self._shown.partition("::")[0]) or "model"
        return self._copy(self._path, name, repr(self._shown))

    def neighbour(self, name: str) -> Path:
        """Another file below the model's folder."""
        path = posixpath.join(posixpath.dirname(self._path), name)
        return self._copy(path, name, f"{name!r}, which {self._shown!r} needs")

    def _copy(self, path: str, name: str, label: str) -> Path:
        copy = self._folder / name
        if copy.is_file():
            return copy
        try:
            self._fs.invalidate_cache()
            copy.parent.mkdir(parents=True, exist_ok=True)
            self._fs.get_file(path, str(copy))
        except FileNotFoundError as error:
            copy.unlink(missing_ok=True)
            raise NoSuchFile(f"cannot fetch {label}: no such file") from error
        except Exception as error:  # Each driver has its own classes.
            raise Fail(f"cannot fetch {label}: {error}") from error
        return copy


class RemoteFolder:
    """The files below a URL, by their relative names."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._fs, self._path = file_system(url)

    def has(self, name: str) -> bool:
        return bool(self._fs.isfile(posixpath.join(self._path, name)))

    def listing(self, folder: str) -> list[str]:
        try:
            paths = self._fs.ls(posixpath.join(self._path, folder), detail=False)
        except FileNotFoundError:
            return []
        except Exception as error:  # Each driver has its own classes.
            raise Fail(f"cannot list {shown(self._url)!r}: {error}") from error
        return [posixpath.basename(path) for path in paths]

    def source(self, name: str) -> str:
        return f"{self._url}/{name}"

    def download(self, name: str) -> Path:
        return RemoteModel(self.source(name)).download()

"""Digests of a job's inputs: of the contents of local files, and of the versions of objects."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from flowrt.datasets.common import require_arrow
from flowrt.datasets.tables.sources import MapFiles, Source
from flowrt.datasets.tables.storage import File, locate
from flowrt.datasets.tasks import local_stamp
from flowrt.errors import InvalidArgument
from flowrt_kernels.interrupts import import_whole

Listing = Callable[[], Iterable[Path]]
"""Gives the files that are read for an input. Some may not exist."""


def _content_digest(file: File) -> bytes:
    stream: Any
    with file.open() as stream:
        return hashlib.file_digest(stream, "blake2b").digest()


def files_digest(root: Path, files: Iterable[Path], map_files: MapFiles = map) -> str:
    """A hash of the files' contents and their paths below `root`, which may be the only file."""
    digest, found = hashlib.blake2b(digest_size=16), sorted(filter(Path.is_file, files))
    contents = map_files(_content_digest, [*map(locate, found)])
    for file, content in zip(found, contents, strict=True):
        digest.update(repr(file.relative_to(root).parts).encode() + content)
    return digest.hexdigest()


class Contents(Protocol):
    """What a job reads from one location."""

    @property
    def name(self) -> str: ...

    def stamps(self) -> object:
        """Quick to take, and different whenever the digest may be. None if the input is gone."""

    def digest(self, map_files: MapFiles) -> str: ...


@dataclass(frozen=True, eq=False)
class LocalFiles:
    path: Path
    files: Listing

    @property
    def name(self) -> str:
        return str(self.path)

    def stamps(self) -> object:
        if not self.path.exists():
            return None
        return [local_stamp(file) for file in self.files() if file.is_file()]

    def digest(self, map_files: MapFiles) -> str:
        return files_digest(self.path, self.files(), map_files)


@dataclass(frozen=True, eq=False)
class Objects:
    """Files in a remote store. Only those that have no version are read."""

    root: File
    files: Callable[[], Iterable[File]]

    @property
    def name(self) -> str:
        return self.root.name

    def stamps(self) -> dict[str, tuple[int | None, str | None]] | None:
        root = self.root
        root.fs.invalidate_cache()
        files = list(self.files())
        found = root.fs.find(root.path, detail=True) if len(files) > 1 else {}
        try:
            current = [file.described(found.get(file.path)) for file in files]
        except FileNotFoundError:
            return None
        return {file.below(root): (file.size, file.version) for file in current}

    def digest(self, map_files: MapFiles) -> str:
        stamps = self.stamps() or {}
        plain = [file for file in self.files() if not file.version]
        facts = sorted(stamps.items()), list(map_files(_content_digest, plain))
        return hashlib.blake2b(repr(facts).encode(), digest_size=16).hexdigest()


@dataclass(frozen=True, eq=False)
class Frame:
    source: Source
    columns: tuple[str, ...]
    name = "DataFrame"

    def stamps(self) -> None:
        return None

    def digest(self, map_files: MapFiles) -> str:
        pa, digest, source = import_whole("pyarrow"), hashlib.blake2b(digest_size=16), self.source
        types, without_views = dict.fromkeys(self.columns), require_arrow().without_views
        for block in source.format.read(source.layouts[0], 0, source.rows, types):
            plain = {name: c.cast(without_views(c.type)) for name, c in block.columns.items()}
            # Taking the rows leaves out whatever else is in their buffers.
            table = pa.table(plain).take(np.arange(block.rows))
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, table.schema) as writer:
                writer.write_table(table)
            digest.update(sink.getvalue())
        return digest.hexdigest()


def contents_of(source: Source | File, columns: Iterable[str] = ()) -> Contents:
    if isinstance(source, File):
        path = Path(source.path)
        if source.is_local:
            return LocalFiles(path, lambda: [path])
        return Objects(source, lambda: [source.described()])
    if source.root.fs is None:
        return Frame(source, tuple(columns))
    if source.path is None:
        return Objects(source.root, source.files)
    return LocalFiles(source.path, source.local_files)


class InputDigests:
    """The digests of a job's inputs, as they were when it began."""

    def __init__(self, inputs: Iterable[Contents], map_files: MapFiles) -> None:
        self._map_files = map_files
        self._stamps = {contents: contents.stamps() for contents in dict.fromkeys(inputs)}
        self.digests = {contents: contents.digest(map_files) for contents in self._stamps}

    def changed(self) -> str | None:
        """An input whose content has changed, if any. Touching or moving one does not count."""
        for contents, stamps in self._stamps.items():
            touched = contents.stamps() not in (None, stamps)
            if touched and contents.digest(self._map_files) != self.digests[contents]:
                return contents.name
        return None


def another_job(
    name: str, stored: Mapping[str, Any], current: Mapping[str, Any]
) -> InvalidArgument | None:
    """The error for resuming the job with the `stored` identity, unless it is the same job."""
    differing = [key for key in {**current, **stored} if stored.get(key) != current.get(key)]
    if not differing:
        return None
    return InvalidArgument(
        f"an unfinished job for {name!r} had another {' and another '.join(differing)}. "
        "Repeat its command to resume it, or pass --overwrite to discard it"
    )

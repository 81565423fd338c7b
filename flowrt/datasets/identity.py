"""Digests of what decides a job's results, by content, so that files may move between runs."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from flowrt.graph import Graph
from flowrt.graph.model import Model
from flowrt_kernels.dtypes import STRING, Array

Listing = Callable[[], Iterable[Path]]
"""Gives the files that are read for an input. Some may not exist."""


def files_digest(root: Path, files: Iterable[Path]) -> str:
    """Of the files' contents and their names below `root`, which may itself be the only file."""
    digest = hashlib.blake2b(digest_size=16)
    for file in sorted(filter(Path.is_file, files)):
        digest.update(repr(file.relative_to(root).parts).encode())
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "blake2b").digest())
    return digest.hexdigest()


def file_digest(path: str | None) -> str | None:
    return path and files_digest(Path(path), [Path(path)])


class Contents:
    """The digests of a job's inputs, as they were when it began."""

    def __init__(self, listings: Mapping[Path, Listing]) -> None:
        self._listings = listings
        self._stamps = {path: _stamps(files()) for path, files in listings.items()}
        self.digests = {path: files_digest(path, files()) for path, files in listings.items()}

    def changed(self) -> Path | None:
        """One that now holds something else. One that was only touched or moved does not count."""
        for path, files in self._listings.items():
            touched = path.exists() and _stamps(files()) != self._stamps[path]
            if touched and files_digest(path, files()) != self.digests[path]:
                return path
        return None


def _stamps(files: Iterable[Path]) -> list[tuple[int, ...]]:
    """A retargeted link, or a copy that keeps times, changes only the inode or its own time."""
    found = map(Path.stat, filter(Path.is_file, files))
    return [(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in found]


def model_digest(model: Model) -> str:
    """The model's file and its weights, which may lie in other files."""
    weights = [weight for graph in _graphs(model.graph) for weight in graph.constants.values()]
    weights += model.defaults.values()
    return _joined([file_digest(model.path) or "", *(_array_digest(w.read()) for w in weights)])


def attributes_digest(model: Model) -> str:
    """The tensors in its nodes' attributes, which may lie in other files too."""
    nodes = [node for graph in _graphs(model.graph) for node in graph]
    values = [value for node in nodes for value in node.attributes.values()]
    items = [item for value in values for item in (value if isinstance(value, tuple) else [value])]
    return _joined(_array_digest(item) for item in items if isinstance(item, np.ndarray))


def _graphs(graph: Graph) -> Iterator[Graph]:
    yield graph
    for node in graph:
        for body in node.subgraphs.values():
            yield from _graphs(body)


def _array_digest(array: Array) -> str:
    array = array.ravel()
    content = repr(array.tolist()).encode() if array.dtype == STRING else array.view("u1").data
    return hashlib.blake2b(content).hexdigest()


def _joined(digests: Iterable[str]) -> str:
    return hashlib.blake2b("".join(digests).encode(), digest_size=16).hexdigest()

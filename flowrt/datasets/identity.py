"""Content hashes of a job's model and inputs. They identify the job even if its files move."""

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
    """A hash of the files' contents and their paths below `root`, which may be the only file."""
    digest = hashlib.blake2b(digest_size=16)
    for file in sorted(filter(Path.is_file, files)):
        digest.update(repr(file.relative_to(root).parts).encode())
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "blake2b").digest())
    return digest.hexdigest()


def file_digest(path: str | None) -> str | None:
    return path and files_digest(Path(path), [Path(path)])


class InputDigests:
    """The digests of a job's inputs, as they were when it began."""

    def __init__(self, listings: Mapping[Path, Listing]) -> None:
        self._listings = listings
        self._stamps = {path: _stamps(files()) for path, files in listings.items()}
        self.digests = {path: files_digest(path, files()) for path, files in listings.items()}

    def changed(self) -> Path | None:
        """An input whose content has changed, if any. Touching or moving one does not count."""
        for path, files in self._listings.items():
            touched = path.exists() and _stamps(files()) != self._stamps[path]
            if touched and files_digest(path, files()) != self.digests[path]:
                return path
        return None


def _stamps(files: Iterable[Path]) -> list[tuple[int, ...]]:
    """Inode and ctime are included to catch a retargeted link, or a copy that keeps its mtime."""
    found = map(Path.stat, filter(Path.is_file, files))
    return [(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in found]


def model_digest(model: Model) -> str:
    """A hash of the model's file and of its weights, which may be in other files."""
    weights = [weight for graph in _graphs(model.graph) for weight in graph.constants.values()]
    weights += model.defaults.values()
    return _joined([file_digest(model.path) or "", *(_array_digest(w.read()) for w in weights)])


def attributes_digest(model: Model) -> str:
    """A hash of the tensors in node attributes, which may be in other files too."""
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

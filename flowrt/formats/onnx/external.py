"""Find a tensor's external data, and never outside the model's folder."""

import os
from collections.abc import Callable
from pathlib import Path, PurePosixPath, PureWindowsPath

from onnx import TensorProto

from flowrt.errors import Fail, InvalidArgument
from flowrt.formats.extents import Bytes, Extent, MemoryBytes, open_file
from flowrt.formats.limits import MAX_COPIED_BYTES
from flowrt.formats.onnx.declarations import text
from flowrt.formats.signatures import LFS_ADVICE, is_lfs_pointer

_HUB_FOLDERS = ("models--", "datasets--", "spaces--", "kernels--")


class ExternalData:
    """One model's data files, each opened once. `fetch` downloads one into `folder`."""

    def __init__(
        self,
        folder: Path | None,
        model: Path | None = None,
        fetch: Callable[[str], object] | None = None,
    ) -> None:
        self._folder = folder and real_path(folder)
        self._model = model and real_path(model)
        self._fetch = fetch
        self._files: dict[str, Bytes] = {}
        self._copy_budget = MAX_COPIED_BYTES

    def extent(self, tensor: TensorProto, needed: int) -> Extent:
        entries = {text(entry.key): text(entry.value) for entry in tensor.external_data}
        location = entries.get("location", "")
        if not location or "\0" in location:
            raise ValueError(f"its external data needs a location, got {location!r}")
        offset, length = _count(entries, "offset"), _count(entries, "length") or needed
        if location not in self._files:
            self._files[location] = self._open(location)
        file = self._files[location]
        if offset + length > file.size:
            raise ValueError(
                f"its external data {location!r} is truncated or belongs to another model: "
                f"it must reach byte {offset + length:,}, but has {file.size:,}"
            )
        return Extent(file, offset, length)

    def _open(self, location: str) -> Bytes:
        if self._folder is None:
            raise InvalidArgument(
                f"the model keeps weights in {location!r}, and a model in memory has no folder "
                "to find that in; pass the model's path instead"
            )
        relative = PurePosixPath(os.path.normpath(location).replace("\\", "/"))
        if PureWindowsPath(location).anchor or ".." in relative.parts:
            raise _outside(location, self._folder)
        if self._fetch:
            self._fetch(str(relative))
        path = real_path(self._folder / relative)
        # If the model file is a symlink, its data may be a symlink into the folder of its target.
        linked = [self._model.parent] if self._model else []
        if not any(map(path.is_relative_to, [*_roots(self._folder), *linked])):
            raise _outside(location, self._folder)
        file = open_file(path, "the external data", copy_up_to=self._copy_budget)
        if is_lfs_pointer(file):
            raise ValueError(f"its external data {location!r} holds no weights: {LFS_ADVICE}")
        if isinstance(file, MemoryBytes):
            self._copy_budget -= file.size
        return file


def _roots(folder: Path) -> list[Path]:
    """The folder, and if it lies in a Hugging Face snapshot, the blobs that its files link to."""
    repositories = [
        parent.parent
        for parent in folder.parents
        if parent.name == "snapshots" and parent.parent.name.startswith(_HUB_FOLDERS)
    ]
    return [folder, *(home / "blobs" for repo in repositories for home in (repo, repo.parent))]


def _outside(location: str, folder: Path) -> Fail:
    return Fail(
        f"the external data {location!r} lies outside the model's folder {str(folder)!r}; "
        "keep it inside, as a file and not a link, under a relative name"
    )


def _count(entries: dict[str, str], key: str) -> int:
    written = entries.get(key) or "0"
    if not written.isdecimal() or len(written) > 20:
        raise ValueError(f"its external data's {key} must be a byte count, got {written[:40]!r}")
    return int(written)


def real_path(path: Path) -> Path:
    # Path.resolve raises on a loop of links, which opening the file reports better.
    return Path(os.path.realpath(path))

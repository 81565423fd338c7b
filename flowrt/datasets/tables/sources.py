"""A source: the files at one location, all in one format, as one table."""

from __future__ import annotations

import itertools
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from flowrt.datasets.common import require, require_arrow
from flowrt.datasets.tables import arrays
from flowrt.datasets.tables.layout import Format, Layout
from flowrt.datasets.tables.storage import File, list_files, partitions, reaching, split_location
from flowrt.datasets.tables.tensors import converted
from flowrt.datasets.tables.text import COMPRESSIONS, TextOptions
from flowrt.errors import InvalidArgument
from flowrt_kernels.dtypes import Array
from flowrt_kernels.interrupts import import_whole
from flowrt_kernels.locks import cached_property
from flowrt_kernels.specs import Spec

__all__ = ["MapFiles", "Source", "TextOptions", "find_source", "read_whole"]

MapFiles = Callable[[Callable[[File], Any], Sequence[File]], Iterable[Any]]
"""Like `map`. It may call the function in other processes."""

_KINDS = {
    **dict.fromkeys([".parquet", ".pq"], "Parquet"),
    **dict.fromkeys([".jsonl", ".ndjson"], "JSON Lines"),
    ".csv": "CSV",
    ".tsv": "TSV",
}
# In a folder these are more often notes and settings, so they are only read when asked for.
_NAMED_KINDS = _KINDS | {".json": "JSON Lines", ".txt": "CSV", ".npy": ".npy", ".npz": ".npz"}


@dataclass(frozen=True)
class Source:
    root: File
    """The file or folder, or the folder that a glob starts from."""
    format: Format
    layouts: Sequence[Layout]
    skipped: Sequence[File] = ()
    """Files in the folder that are not data."""
    has_file_rows: bool = False
    """Whether each row is a whole file."""

    @cached_property
    def edges(self) -> list[int]:
        """The first row of each file, and then the number of rows."""
        return [0, *itertools.accumulate(layout.rows for layout in self.layouts)]

    @property
    def rows(self) -> int:
        return self.edges[-1]

    @property
    def is_array(self) -> bool:
        return isinstance(self.format, arrays.Npy | arrays.Zarr)

    @property
    def path(self) -> Path | None:
        if not self.root.is_local:
            return None
        given = Path(self.root.name)
        return given if given.absolute() == Path(self.root.path) else Path(self.root.path)

    def local_files(self) -> Iterator[Path]:
        """Every file below `path` that reading may open. Zarr's empty chunks do not exist."""
        if isinstance(self.format, arrays.Zarr):
            below: Iterable[str] = arrays.zarr_keys(self.root)
        else:
            below = [file.below(self.root) for file in self.files()]
        return (Path(self.path or "", name) for name in below)

    def files(self) -> list[File]:
        """The files that are read, with their sizes and versions."""
        if not isinstance(self.format, arrays.Zarr):
            return [layout.file for layout in self.layouts]
        root = self.root
        files = map(root.child, arrays.zarr_keys(root))
        if root.is_local:
            return [file.described() for file in files if Path(file.path).is_file()]
        root.fs.invalidate_cache()
        found = root.fs.find(root.path, detail=True)
        return [file.described(found[file.path]) for file in files if file.path in found]

    def type_of(self, column: str) -> Any:
        """The Arrow type that holds a column in all files, or None if they cannot differ."""
        kinds = [layout.types[column] for layout in self.layouts if column in layout.types]
        if not kinds:
            return None
        arrow = require_arrow()
        kind = arrow.common_type(kinds)
        is_long = any(column in layout.long_integers for layout in self.layouts)
        return arrow.JSON if is_long and arrow.pa.types.is_floating(arrow.item_type(kind)) else kind

    def around(self, row: int) -> tuple[int, int]:
        """The nearest rows at which reading can begin: at or before `row`, and after it."""
        number = bisect_right(self.edges, row) - 1
        edge, layout = self.edges[number], self.layouts[number]
        at = bisect_right(layout.starts, row - edge)
        after = layout.starts[at] if at < len(layout.starts) else layout.rows
        return edge + layout.starts[at - 1], edge + after


@dataclass(frozen=True)
class Arrays:
    """An .npy file, an .npz file or Zarr. Each of its arrays is a source of its own."""

    root: File
    members: list[str] | None
    """The names of the arrays, or None if there is just one, without a name."""
    files: Sequence[File] = ()
    """None are listed for Zarr."""

    def source(self, member: str, axis: int, map_files: MapFiles) -> Source:
        if self.files:
            npy = arrays.Npy(member, axis)
            return Source(self.root, npy, list(map_files(npy.scan, self.files)))
        # A member is opened by its own metadata, and not by the group's copy of that.
        zarr, root = arrays.Zarr(member, axis), self.root.child(member) if member else self.root
        return Source(root, zarr, [zarr.scan(root)])


def find_source(
    root: File, options: TextOptions, map_files: MapFiles, whole_files: Sequence[str] = ()
) -> Source | Arrays:
    """Files whose suffixes are in `whole_files` are a row each, unless there is Parquet."""
    with reaching(root.name):
        if arrays.is_zarr(root):
            return Arrays(root, arrays.zarr_members(root))
    base, files = list_files(root, whole_files)
    is_file = [file.path for file in files] == [root.path]
    found = [_KINDS.get(_suffix(file)) for file in files]
    wanted = [file for file in files if "".join(file.suffixes[-1:]) in whole_files]
    if wanted and "Parquet" not in found:
        require("pyarrow", "A folder of files")
        whole = import_whole(f"{__package__}.files").WholeFiles(base)
        return replace(_source(base, whole, map(whole.scan, wanted), files), has_file_rows=True)
    if not any(found) and (is_file or base is not root):
        found = [_NAMED_KINDS.get(_suffix(file)) for file in files]
    kind = _choose_kind(root, set(found), is_file)
    chosen = [file for file, its_kind in zip(files, found, strict=True) if its_kind == kind]
    if kind in (".npy", ".npz"):
        chosen = chosen or files
        return Arrays(base, arrays.npz_members(chosen[0]) if kind == ".npz" else None, chosen)
    reader = _format(kind, options)
    if kind == "Parquet":
        # Hive's files have no suffix, so each file of an unknown kind is looked at.
        chosen = [file for file, its in zip(files, found, strict=True) if its in (kind, None)]
    if layouts := [*filter(None, map_files(partial(_scan, reader, kind), chosen))]:
        return _source(base, reader, layouts, files)
    kinds = ", ".join([*whole_files, "Parquet, CSV or JSON Lines"])
    raise InvalidArgument(f"{root.name!r} is neither Zarr nor a folder of {kinds} files")


def _source(base: File, reader: Format, found: Iterable[Layout], files: Iterable[File]) -> Source:
    layouts = [replace(layout, partitions=partitions(base, layout.file)) for layout in found]
    read = {layout.file.path for layout in layouts}
    return Source(base, reader, layouts, [file for file in files if file.path not in read])


def _suffix(file: File) -> str:
    suffixes = ["", *file.suffixes]
    return suffixes[-2] if suffixes[-1] in COMPRESSIONS else suffixes[-1]


def _choose_kind(root: File, found: set[str | None], is_file: bool) -> str:
    known = sorted(filter(None, found))
    if not known:
        return ".npy" if is_file else "Parquet"
    if len(known) > 1 and "Parquet" not in known:
        raise InvalidArgument(
            f"{root.name!r} has {' and '.join(known)} files; choose with a glob, such as '*.csv'"
        )
    return "Parquet" if "Parquet" in known else known[0]


def _format(kind: str, options: TextOptions) -> Format:
    require("pyarrow", kind)
    if kind == "Parquet":
        reader = import_whole(f"{__package__}.parquet").Parquet()
    elif kind == "JSON Lines":
        reader = import_whole(f"{__package__}.jsonl").JsonLines(options.encoding)
    else:
        separator = options.separator or ("\t" if kind == "TSV" else ",")
        reader = import_whole(f"{__package__}.csv").Csv(separator, options.encoding)
    return cast(Format, reader)


def _scan(reader: Format, kind: str, file: File) -> Layout | None:
    """None for a stray file. One that begins as Parquet does, and is damaged, is not a stray."""
    with reaching(file.name):
        if kind == "Parquet" and _suffix(file) not in _KINDS:
            with file.open() as stream:
                if stream.read(4) not in (b"PAR1", b"PARE"):
                    return None
        return reader.scan(file)


def read_whole(location: str, name: str, spec: Spec) -> Array:
    """Read an input that has no batch axis, and is fed whole with every batch."""
    file, member = split_location(location)
    if _suffix(file) == ".npz":
        member = member or name
        if member not in (members := arrays.npz_members(file)):
            raise InvalidArgument(f"{file.name!r} has no array {member!r}; it has {members}")
    elif member or _suffix(file) in _KINDS or not file.fs.isfile(file.path):
        raise InvalidArgument(
            f"input {name!r} does not have the model's batch size, so it goes whole with every "
            f"batch and must be an .npy or .npz file, not {file.name!r}"
        )
    try:
        return converted(arrays.read_npy(file, member), spec.dtype)
    except ValueError as error:
        raise InvalidArgument(f"{file.name!r}, for input {name!r}: {error}") from error

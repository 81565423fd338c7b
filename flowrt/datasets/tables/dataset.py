"""A data set: sources side by side, with their columns matched to a function's inputs."""

from __future__ import annotations

import itertools
import os
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from flowrt.datasets.common import require
from flowrt.datasets.tables.arrays import Npy
from flowrt.datasets.tables.layout import Layout
from flowrt.datasets.tables.matching import find_column, match_columns, no_column
from flowrt.datasets.tables.sources import Arrays, MapFiles, Source, find_source
from flowrt.datasets.tables.splits import Input, Kept, Reader, Split
from flowrt.datasets.tables.storage import split_location
from flowrt.datasets.tables.tensors import PythonValues
from flowrt.datasets.tables.text import TextOptions
from flowrt.errors import InvalidArgument
from flowrt_kernels.interrupts import import_whole
from flowrt_kernels.locks import cached_property
from flowrt_kernels.specs import Spec


@dataclass(frozen=True)
class Dataset:
    sources: Sequence[Source]
    inputs: Mapping[str, Input]
    kept: Mapping[str, Kept]
    """By their names in the results."""

    @property
    def rows(self) -> int:
        return self.sources[0].rows

    @property
    def source_numbers(self) -> dict[str, int]:
        """Of each input and each kept column."""
        fed = {name: each.source for name, each in self.inputs.items()}
        return fed | {name: each.source for name, each in self.kept.items()}

    def selection(self, name: str) -> str:
        """Which part of its source's files an input reads."""
        source = self.sources[self.inputs[name].source]
        is_whole = source.is_array and not isinstance(source.format, Npy)
        return "" if is_whole else ",".join(self.inputs[name].columns)

    def part_end(self, start: int, rows: int, most_cuts: float) -> int:
        """Where about `rows` rows from `start` end: at an edge of a row group, if one is near.

        To begin inside a row group or a compressed file, a reader decodes all that comes before.
        So one is cut in at most `most_cuts` places.
        """
        if start + rows >= self.rows:
            return self.rows
        low, high = self.sources[0].around(start + rows)
        rows = max(rows, int((high - low) / most_cuts))
        distance, edge = min((abs(e - start - rows), e) for e in (low, high) if e > start)
        return edge if distance <= rows / 2 else min(start + rows, high)

    def is_edge(self, row: int) -> bool:
        """Whether reading can begin at this row without decoding earlier ones."""
        return self.sources[0].around(row)[0] == row

    def split(self, start: int, stop: int) -> Split:
        readers = [
            Reader(source.format, types, list(_spans(source, start, stop)))
            for source, types in zip(self.sources, self._types, strict=True)
        ]
        return Split(start, stop, readers, self.inputs, self.kept)

    def columns(self, source: int) -> list[str]:
        """The columns that are read from a source."""
        fed = [c for each in self.inputs.values() if each.source == source for c in each.columns]
        kept = [each.column for each in self.kept.values() if each.source == source]
        return [*dict.fromkeys([*fed, *kept])]

    @cached_property
    def _types(self) -> list[dict[str, Any]]:
        return [
            {column: source.type_of(column) for column in self.columns(number)}
            for number, source in enumerate(self.sources)
        ]


def _spans(source: Source, start: int, stop: int) -> Iterator[tuple[Layout, int, int]]:
    if not source.rows:
        yield _first_layout(source).from_row(0), 0, 0
    for number in range(bisect_right(source.edges, start) - 1, len(source.layouts)):
        layout, edge = source.layouts[number], source.edges[number]
        first, last = max(start - edge, 0), min(stop - edge, layout.rows)
        if edge >= stop:
            return
        if first < last:
            yield layout.from_row(first), first, last


def _first_layout(source: Source) -> Layout:
    """Spark leaves empty text files, without a header, for partitions that have no rows."""
    return next((layout for layout in source.layouts if layout.columns), source.layouts[0])


def open_dataset(
    locations: Mapping[str, Any],
    specs: Mapping[str, Spec],
    *,
    axes: Mapping[str, int] | None = None,
    keep: Sequence[str] = (),
    keep_paths: bool = False,
    options: TextOptions | None = None,
    map_files: MapFiles = map,
) -> Dataset:
    """Find the rows for the inputs in `specs`.

    `locations` has a path, a URL or a DataFrame for each input, and under "" one for all others. A
    path may end in `:COLUMN,COLUMN`. `axes` says where arrays have their rows, if not first.
    `keep` has columns, or `NAME=COLUMN` to rename one.
    """
    if not specs:
        raise InvalidArgument("none of the model's inputs has rows to divide into batches")
    opener = _Opener(options or TextOptions(), map_files)
    inputs = {}
    for name, spec in specs.items():
        if (location := locations.get(name, locations.get(""))) is None:
            raise InvalidArgument(f"no source is given for the input {name!r}")
        is_alone = name in locations or len(specs.keys() - locations.keys()) == 1
        axis = (axes or {}).get(name, 0)
        if shape := spec.shape:
            spec = replace(spec, shape=(shape[axis], *shape[:axis], *shape[axis + 1 :]))
        inputs[name] = opener.input(location, name, spec, axis, keep, is_alone)
    sources = enumerate(opener.sources.values())
    paths = [("path", Kept(n, "path")) for n, each in sources if keep_paths and each.has_file_rows]
    kept: dict[str, Kept] = {}
    for name, column in [*paths[:1], *map(opener.kept, keep)]:
        if kept.setdefault(name, column) != column:
            raise InvalidArgument(f"two kept columns would be named {name!r}")
    dataset = Dataset(list(opener.sources.values()), inputs, kept)
    _check(dataset)
    return dataset


class _Opener:
    """Opens each location once, however many inputs it feeds."""

    def __init__(self, options: TextOptions, map_files: MapFiles) -> None:
        self._options, self._map_files = options, map_files
        self._found: dict[object, Source | Arrays] = {}
        self.sources: dict[object, Source] = {}

    def _find(self, location: Any, spec: Spec) -> tuple[Source | Arrays, str]:
        if not isinstance(location, str | os.PathLike):
            if id(location) not in self._found:
                require("pyarrow", "A DataFrame")
                frames = import_whole(f"{__package__}.memory")
                self._found[id(location)] = frames.frame_source(location)
            return self._found[id(location)], ""
        root, selection = split_location(os.fspath(location))
        if (key := (root.name, root.path)) not in self._found:
            suffixes = spec.suffixes if isinstance(spec, PythonValues) else ()
            self._found[key] = find_source(root, self._options, self._map_files, suffixes)
        return self._found[key], selection

    def _number(self, found: Source | Arrays, member: str = "", axis: int = 0) -> int:
        if (key := (id(found), member, axis)) not in self.sources:
            self.sources[key] = (
                found if isinstance(found, Source) else found.source(member, axis, self._map_files)
            )
        return list(self.sources).index(key)

    def input(
        self, location: Any, name: str, spec: Spec, axis: int, keep: Sequence[str], is_alone: bool
    ) -> Input:
        found, selection = self._find(location, spec)
        keep = [each if _kept_column(found, each) else each.split("=", 1)[-1] for each in keep]
        if isinstance(found, Source):
            columns = match_columns(_first_layout(found), name, spec, selection, keep, is_alone)
            return Input(self._number(found), columns, spec)
        member = _member(found, name, selection, keep, is_alone)
        return Input(self._number(found, member, axis), (member,), spec)

    def kept(self, asked: str) -> tuple[str, Kept]:
        """Its name in the results, and the column. A column's own name may hold `=` too."""
        name, _, renamed = asked.partition("=")
        choices = [("", asked), (name, renamed)] if name and renamed else [("", asked)]
        for (name, wanted), found in itertools.product(choices, self._found.values()):
            if (column := _kept_column(found, wanted)) is not None:
                member = "" if isinstance(found, Source) else column
                return name or column, Kept(self._number(found, member), column)
        if tables := [found for found in self._found.values() if isinstance(found, Source)]:
            raise no_column(_first_layout(tables[0]), wanted, "--keep takes one column each time")
        raise InvalidArgument(f"no source has a column or an array {wanted!r} to keep")


def _kept_column(found: Source | Arrays, name: str) -> str | None:
    if isinstance(found, Arrays):
        return name if name in (found.members or ()) else None
    layout = _first_layout(found)
    return find_column(name, [*layout.columns, *layout.partitions])


def _member(found: Arrays, name: str, selection: str, keep: Sequence[str], is_alone: bool) -> str:
    root = found.root.name
    if found.members is None:
        if selection:
            raise InvalidArgument(f"{root!r} is one array, so it has no part {selection!r}")
        if not is_alone:
            raise InvalidArgument(f"say which input {root!r} is, as NAME={root}")
        return ""
    others = [member for member in found.members if member not in keep]
    is_only = is_alone and len(others) == 1 and name not in found.members
    member = selection or (others[0] if is_only else name)
    # An array in one of a Zarr group's own groups is not listed.
    if member not in found.members and (found.files or "/" not in member):
        listed = ", ".join(map(repr, found.members)) or "none"
        raise InvalidArgument(f"{root!r} has no array {member!r}; it has {listed}")
    return member


def _check(dataset: Dataset) -> None:
    numbers = dataset.source_numbers
    if len({source.rows for source in dataset.sources}) > 1:
        counts = ", ".join(f"{n!r} has {dataset.sources[s].rows:,}" for n, s in numbers.items())
        raise InvalidArgument(f"the inputs must have equally many rows, but {counts}")
    for number, source in enumerate(dataset.sources):
        columns = dataset.columns(number)
        for layout in filter(lambda layout: layout.columns or layout.rows, source.layouts):
            present = Counter(layout.columns)
            for column in columns:
                if column not in present and column not in layout.partitions:
                    raise no_column(layout, column)
                if present[column] > 1:
                    raise InvalidArgument(f"{layout.file.name!r} has two columns named {column!r}")

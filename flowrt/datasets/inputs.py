"""Identify all that a job reads, and keep the results from being written over it."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

from flowrt.datasets.identity import Contents, InputDigests, contents_of
from flowrt.datasets.tables.dataset import Dataset
from flowrt.datasets.tables.sources import MapFiles, read_whole
from flowrt.datasets.tables.storage import File, split_location
from flowrt.errors import InvalidArgument
from flowrt_kernels.specs import Spec

_log = logging.getLogger("flowrt")

_MOST_NAMES = 3


class Inputs:
    def __init__(
        self, data: Dataset, locations: Mapping[str, Any], whole_inputs: Mapping[str, Spec]
    ) -> None:
        """`locations` has a source for each input, and under "" one for all others."""
        self._dataset = data
        self._locations = [each for each in locations.values() if is_location(each)]
        read = [contents_of(each, data.columns(n)) for n, each in enumerate(data.sources)]
        self.contents: dict[str, Contents] = {n: read[i.source] for n, i in data.inputs.items()}
        self._kept = {name: read[each.source] for name, each in data.kept.items()}
        self._selections = {name: data.selection(name) for name in data.inputs}
        self.whole = {}
        self._whole_files = {}
        for name, spec in whole_inputs.items():
            if not is_location(location := locations.get(name, locations.get(""))):
                raise InvalidArgument(f"input {name!r} has no rows, so give it as an .npy file")
            self.whole[name] = read_whole(os.fspath(location), name, spec)
            self._whole_files[name], self._selections[name] = split_location(os.fspath(location))
            self.contents[name] = contents_of(self._whole_files[name])
        if skipped := [file.name for source in data.sources for file in source.skipped]:
            names = [*map(repr, skipped[:_MOST_NAMES]), *["..."] * (len(skipped) > _MOST_NAMES)]
            _log.warning("passing over files that are not data: %s", ", ".join(names))

    def identify(self, map_files: MapFiles) -> tuple[dict[str, Any], InputDigests]:
        found = InputDigests([*self.contents.values(), *self._kept.values()], map_files)
        fed = {n: [found.digests[each], self._selections[n]] for n, each in self.contents.items()}
        columns = self._dataset.kept
        kept = [[n, columns[n].column, found.digests[each]] for n, each in self._kept.items()]
        return {"input": fed, **({"choice of kept columns": kept} if kept else {})}, found

    def protect(self, targets: Sequence[File]) -> None:
        """Refuse targets that hold an input's files, or lie in a folder that is read whole."""
        written, data = [*map(_resolved, targets)], self._dataset
        given = [_resolved(split_location(os.fspath(each))[0]) for each in self._locations]
        numbers = data.source_numbers
        roots = {name: (file, [file]) for name, file in self._whole_files.items()}
        for number, source in enumerate(data.sources):
            if source.root.fs is not None:
                name = next((n for n, its in numbers.items() if its == number), source.root.name)
                roots[name] = source.root, source.files()
        for name, (root, files) in roots.items():
            # The folder that a glob starts from is not itself an input.
            folders = [f for f in [_resolved(root)] if any(map(f.is_relative_to, given))]
            read = [*folders, *map(_resolved, files)]
            inside = any(target.is_relative_to(folder) for target in written for folder in folders)
            if inside or any(file.is_relative_to(target) for file in read for target in written):
                raise InvalidArgument(f"the results would be written over the input {name!r}")


def is_location(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def _resolved(file: File) -> PurePath:
    if file.is_local:
        return Path(file.path).resolve()
    return PurePosixPath(type(file.fs).__name__, file.path.lstrip("/"))

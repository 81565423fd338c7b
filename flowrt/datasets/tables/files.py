"""Read a folder of files, such as photographs, as a table with a row for each."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from flowrt.datasets.tables.layout import Block, Layout
from flowrt.datasets.tables.storage import File

MOST_FILE_BYTES = 256 * 2**20


@dataclass(frozen=True)
class WholeFiles:
    root: File

    def scan(self, file: File) -> Layout:
        return Layout(file, 1, ("path", "content"), index=("path",))

    def read(
        self, layout: Layout, start: int, stop: int, types: Mapping[str, Any]
    ) -> Iterator[Block]:
        file, content, faults = layout.file, None, {}
        if (file.size or 0) > MOST_FILE_BYTES:
            faults[0] = f"the file is larger than the limit of {MOST_FILE_BYTES // 2**20} MiB"
        elif "content" in types:
            content = file.fs.cat_file(file.path)
        path = file.below(self.root) or file.path.rpartition("/")[2]
        columns = {
            "path": pa.array([path.encode(errors="backslashreplace")], pa.string()),
            "content": pa.array([content], pa.large_binary()),
        }
        yield Block(0, 1, {name: columns[name] for name in types}, faults=faults)

"""Partial results on disk: a file of rows for each output, and a journal of finished batches.

A batch is appended to each file, and then its line to the journal. A line holds the length and the
checksum of what was appended, so whatever a crash or a full disk left half-written is found and cut
off when the job resumes.
"""

from __future__ import annotations

import io
import itertools
import json
import math
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flowrt.datasets.common import changed_form, require_arrow
from flowrt_kernels.dtypes import STRING, Array, DType

JOURNAL = "journal"


@dataclass(frozen=True)
class Column:
    """One output's file: an .npy with its rows first or, for text, a line of JSON for each row."""

    name: str
    path: Path
    dtype: DType
    shape: tuple[int, ...]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def encode(self, rows: Array, *, is_first: bool) -> bytes:
        if error := changed_form(self.name, self.dtype, self.shape[1:], rows):
            raise error
        if self.dtype == STRING:
            return "".join(f"{json.dumps(row)}\n" for row in rows.tolist()).encode()
        header = io.BytesIO()
        if is_first:
            fields = {"descr": self.dtype.str, "fortran_order": False, "shape": self.shape}
            np.lib.format.write_array_header_1_0(header, fields)
        return header.getvalue() + rows.tobytes()

    def fits_header(self) -> bool:
        """False if the file was begun for another number of rows."""
        if self.dtype == STRING:
            return True
        with self.path.open("rb") as file:
            np.lib.format.read_magic(file)
            return np.lib.format.read_array_header_1_0(file)[0] == self.shape

    def blocks(self, size: int) -> Iterator[Array]:
        """All its rows, `size` at a time."""
        with self.path.open("rb") as file:
            if self.dtype != STRING:
                np.lib.format.read_magic(file)
                np.lib.format.read_array_header_1_0(file)
            for first in range(0, max(self.shape[0], 1), size):
                shape = min(size, self.shape[0] - first), *self.shape[1:]
                if self.dtype == STRING:
                    rows = [*map(json.loads, itertools.islice(file, shape[0]))]
                    yield np.array(rows, STRING).reshape(shape)
                else:
                    yield np.fromfile(file, self.dtype, math.prod(shape)).reshape(shape)


class Staging:
    def __init__(self, folder: Path, names: Sequence[str], total_rows: int) -> None:
        self._names, self._total_rows = names, total_rows
        self._journal = folder / JOURNAL
        self._paths = [folder / f"{index}.rows" for index in range(len(names))]
        self.columns: list[Column] = []
        self.rows = self._batches = 0
        self.counts = Counter[str]()
        self._recover()

    @property
    def is_complete(self) -> bool:
        return bool(self._batches) and self.rows == self._total_rows

    def append(self, results: Sequence[Any], counts: Mapping[str, int]) -> None:
        """One batch of each column, with the rows first."""
        entry: dict[str, Any] = {"rows": len(results[0]), "counts": counts}
        pieces = self._encode(results, entry)
        entry["pieces"] = [[len(piece), zlib.crc32(piece)] for piece in pieces]
        line = f"{json.dumps(entry)}\n".encode()
        for path, piece in zip([*self._paths, self._journal], [*pieces, line], strict=True):
            with path.open("ab") as file:
                file.write(piece)
        self._count(entry)

    def _count(self, entry: Mapping[str, Any]) -> None:
        self.rows += entry["rows"]
        self.counts.update(entry.get("counts", {}))
        self._batches += 1

    def _encode(self, results: Sequence[Any], entry: dict[str, Any]) -> list[bytes]:
        if is_first := not self.columns:
            entry["forms"] = [[rows.dtype.str, *rows.shape[1:]] for rows in results]
            self._define(entry["forms"])
        pairs = zip(self.columns, results, strict=True)
        return [column.encode(rows, is_first=is_first) for column, rows in pairs]

    def _define(self, forms: Sequence[Sequence[Any]]) -> None:
        self.columns = [
            Column(name, path, np.dtype(dtype), (self._total_rows, *row))
            for name, path, (dtype, *row) in zip(self._names, self._paths, forms, strict=True)
        ]

    def _recover(self) -> None:
        with ExitStack() as stack:
            files = [
                stack.enter_context(path.open("a+b")) for path in (self._journal, *self._paths)
            ]
            ends = [file.seek(0) for file in files]
            while (entry := _whole_entry(files[0].readline(), files[1:])) is not None:
                if "forms" in entry:
                    self._define(entry["forms"])
                    if not all(column.fits_header() for column in self.columns):
                        self.columns = []
                        break
                self._count(entry)
                ends = [file.tell() for file in files]
            for file, end in zip(files, ends, strict=True):
                file.truncate(end)


class TableStaging(Staging):
    """One file, with an Arrow IPC stream for each batch. `append` takes a list of one table."""

    def __init__(self, folder: Path, names: Sequence[str], total_rows: int) -> None:
        super().__init__(folder, names[:1], total_rows)
        self._arrow = require_arrow()
        self._pa = self._arrow.pa
        self._schema = next(self.tables()).schema if self._batches else None

    def tables(self) -> Iterator[Any]:
        with self._pa.OSFile(str(self._paths[0])) as file:
            for _ in range(self._batches):
                yield self._pa.ipc.open_stream(file).read_all()

    def _encode(self, results: Sequence[Any], entry: dict[str, Any]) -> list[bytes]:
        [table], stream = results, io.BytesIO()
        self._schema = self._schema or table.schema
        self._arrow.check_alike(self._schema, table.schema)
        with self._pa.ipc.new_stream(stream, table.schema) as writer:
            writer.write_table(table)
        return [stream.getvalue()]


def _whole_entry(line: bytes, files: Sequence[io.BufferedRandom]) -> dict[str, Any] | None:
    try:
        entry: dict[str, Any] = json.loads(line)
    except ValueError:
        return None
    for file, (length, checksum) in zip(files, entry["pieces"], strict=True):
        piece = file.read(length)
        if (len(piece), zlib.crc32(piece)) != (length, checksum):
            return None
    return entry if line.endswith(b"\n") else None

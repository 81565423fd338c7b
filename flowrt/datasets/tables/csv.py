"""Read rows from CSV. Every column is text, so that a kept `007` stays `007`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.csv

from flowrt.datasets.tables.layout import Block, Layout
from flowrt.datasets.tables.storage import File
from flowrt.datasets.tables.text import NOT_UTF8, Chunk, read_chunks, text_layout
from flowrt.errors import InvalidArgument

MOST_COLUMNS = 100_000


@dataclass(frozen=True)
class Csv:
    separator: str
    encoding: str

    def scan(self, file: File) -> Layout:
        header: list[str] = []
        chunks = []
        for chunk in read_chunks(file, self.encoding, self.separator):
            chunks.append((len(chunk.records) - (not header), chunk.position))
            header = header or self._header(file, chunk.records[0])
        advice = (
            f"The first line must name the columns, with {self.separator!r} between them, "
            "unless you give another --separator"
        )
        layout = text_layout(file, self.encoding, header, chunks)
        return replace(layout, index=("", "Unnamed: 0"), advice=advice)

    def _header(self, file: File, record: bytes) -> list[str]:
        if record.count(self.separator.encode()) >= MOST_COLUMNS:
            raise InvalidArgument(f"{file.name!r} has over {MOST_COLUMNS:,} columns, the limit")
        if b"\0" in record or record.decode(errors="replace").encode() != record:
            raise InvalidArgument(f"{file.name!r}, in its header: {NOT_UTF8}")
        return [name.decode() for name in self._fields(record)]

    def _fields(self, record: bytes) -> list[bytes]:
        most = min(record.count(self.separator.encode()) + 1, MOST_COLUMNS)
        table = self._parse([record], range(most), {"autogenerate_column_names": True}, [], None)
        return [column[0].as_py() for column in table.columns]

    def read(
        self, layout: Layout, start: int, stop: int, types: Mapping[str, Any]
    ) -> Iterator[Block]:
        if not layout.rows:
            yield Block(0, 0, dict.fromkeys(types, pa.nulls(0, pa.string())))
            return
        row, position = layout.starts[0], layout.positions[0]
        at_header = position == (0, 1)
        for chunk in read_chunks(layout.file, self.encoding, self.separator, position):
            if at_header:
                chunk = replace(chunk, records=chunk.records[1:], lines=chunk.lines[1:])
                at_header = False
            wanted = slice(max(start - row, 0), stop - row)
            if records := chunk.records[wanted]:
                part = replace(chunk, records=records, lines=chunk.lines[wanted])
                yield self._block(part, max(start, row), layout.columns, list(types))
            row += len(chunk.records)

    def _block(self, chunk: Chunk, row: int, header: Sequence[str], names: list[str]) -> Block:
        records, width, faults = list(chunk.records), len(header), {}
        chosen = [header.index(name) for name in names]
        naming = {"column_names": [f"f{index}" for index in range(width)]}

        def note(invalid: Any) -> str:
            faults[invalid.number - 1] = (
                f"it has {invalid.actual_columns} fields, and the header has {width}; "
                f"quote any field that holds the --separator {self.separator!r}"
            )
            return "skip"

        # pyarrow decodes a row's text for `note`, so bytes that are not UTF-8 must not reach it.
        garbled = _make_utf8(records)
        table = self._parse(records, chosen, naming, chosen, note)
        if faults:
            # Parse again with these rows cut or filled to size, so that they keep their ids.
            for index in faults:
                fields = [*self._fields(records[index]), *[b""] * width][:width]
                quoted = [b'"%s"' % field.replace(b'"', b'""') for field in fields]
                records[index] = self.separator.encode().join(quoted) + b"\n"
            table = self._parse(records, chosen, naming, chosen, None)
        columns = {
            name: table[f"f{index}"].combine_chunks().cast(pa.string())
            for name, index in zip(names, chosen, strict=True)
        }
        for index in garbled:
            if any("\ufffd" in column[index].as_py() for column in columns.values()):
                faults[index] = NOT_UTF8
        filler = f"{self.separator} \r\n".encode()
        empty = [index for index, record in enumerate(records) if not record.strip(filler)]
        faults |= dict.fromkeys(empty, "all its fields are empty; delete the row")
        return Block(row, len(records), columns, chunk.lines, faults)

    def _parse(
        self,
        records: Sequence[bytes],
        typed: Sequence[int],
        naming: Mapping[str, Any],
        chosen: Sequence[int],
        on_invalid: Any,
    ) -> Any:
        # The blank line keeps pyarrow from dropping a first field's U+FEFF as a byte order mark.
        content = b"".join([b"\n", *records, b"\n"])
        return pa.csv.read_csv(
            pa.BufferReader(content),
            pa.csv.ReadOptions(use_threads=False, block_size=len(content), **naming),
            pa.csv.ParseOptions(
                delimiter=self.separator, newlines_in_values=True, invalid_row_handler=on_invalid
            ),
            pa.csv.ConvertOptions(
                column_types={f"f{index}": pa.binary() for index in typed},
                include_columns=[f"f{index}" for index in chosen],
            ),
        )


def _make_utf8(records: list[bytes]) -> list[int]:
    """Replace the bytes that are not UTF-8, and tell which records had some."""
    garbled = []
    for index, record in enumerate(records):
        if not record.isascii() and (clean := record.decode(errors="replace").encode()) != record:
            records[index] = clean
            garbled.append(index)
    return garbled

"""Read rows from JSON Lines: an object on each line, whose keys are the columns.

pyarrow's own inference would turn text that looks like a date into a timestamp, and fail a whole
block for one line. So the types are found here, and a block that pyarrow refuses is read by line.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.json

from flowrt.datasets.tables.arrow import (
    JSON,
    common_type,
    from_values,
    has_long_integers,
    hides_booleans,
)
from flowrt.datasets.tables.layout import Block, Layout
from flowrt.datasets.tables.storage import File
from flowrt.datasets.tables.text import NOT_UTF8, read_chunks, text_layout
from flowrt.errors import InvalidArgument

MOST_KEYS = 10_000
MOST_DEPTH = 500


@dataclass(frozen=True)
class JsonLines:
    encoding: str

    def scan(self, file: File) -> Layout:
        types: dict[str, Any] = {}
        chunks, long_integers, advice = [], set(), ""
        for chunk in read_chunks(file, self.encoding, None):
            chunks.append((len(chunk.records), chunk.position))
            objects, faults = _objects(chunk.records)
            if faults and not advice:
                advice = f"On line {chunk.lines[min(faults)]}, {faults[min(faults)]}"
            values: dict[str, list[Any]] = {}
            for found in objects:
                for key, value in found.items():
                    values.setdefault(key, []).append(value)
            if len(types.keys() | values.keys()) > MOST_KEYS:
                raise InvalidArgument(f"{file.name!r} has over {MOST_KEYS:,} keys, the limit")
            for key, column in zip(values, map(from_values, values.values()), strict=True):
                kind = JSON if hides_booleans(column, values[key]) else column.type
                types[key] = common_type([types.get(key, pa.null()), kind])
                if has_long_integers(column):
                    long_integers.add(key)
        layout = text_layout(file, self.encoding, list(types), chunks)
        return replace(layout, types=types, long_integers=frozenset(long_integers), advice=advice)

    def read(
        self, layout: Layout, start: int, stop: int, types: Mapping[str, Any]
    ) -> Iterator[Block]:
        if not layout.rows:
            yield Block(0, 0, {name: from_values([], kind) for name, kind in types.items()})
            return
        row = layout.starts[0]
        for chunk in read_chunks(layout.file, self.encoding, None, layout.positions[0]):
            wanted = slice(max(start - row, 0), stop - row)
            if records := chunk.records[wanted]:
                columns, faults = _parse(records, types)
                yield Block(max(start, row), len(records), columns, chunk.lines[wanted], faults)
            row += len(chunk.records)


def _parse(
    records: Sequence[bytes], types: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[int, str]]:
    if JSON not in types.values() and all(map(_looks_like_object, records)):
        content = b"".join(records)
        try:
            table = pa.json.read_json(
                pa.BufferReader(content),
                pa.json.ReadOptions(use_threads=False, block_size=len(content) + 1),
                pa.json.ParseOptions(
                    explicit_schema=pa.schema(types), unexpected_field_behavior="ignore"
                ),
            )
            table.validate(full=True)
            if len(table) == len(records):
                return {name: table[name].combine_chunks() for name in types}, {}
        except pa.ArrowException:
            pass
    objects, faults = _objects(records)
    columns = {name: from_values([o.get(name) for o in objects], t) for name, t in types.items()}
    return columns, faults


def _looks_like_object(record: bytes) -> bool:
    """pyarrow's parser recurses without a limit, so it gets no line that may be nested deeply."""
    return not _may_be_deep(record) and record.startswith(b"{") and record.rstrip().endswith(b"}")


def _may_be_deep(record: bytes) -> bool:
    return len(record) > MOST_DEPTH and record.count(b"[") + record.count(b"{") > MOST_DEPTH


def _is_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MOST_DEPTH):
        members = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for each in members for item in each if isinstance(item, dict | list)]
    return bool(level)


def _objects(records: Sequence[bytes]) -> tuple[list[dict[str, Any]], dict[int, str]]:
    """Each line's object, which is empty where the line has a fault."""
    objects, faults = [], {}
    for index, record in enumerate(records):
        try:
            found = json.loads(record.decode())
            if not isinstance(found, dict):
                raise ValueError(f"it holds a {type(found).__name__}")
            if _may_be_deep(record) and _is_deep(found):
                raise ValueError(f"it is nested deeper than the limit of {MOST_DEPTH}")
        except (ValueError, RecursionError) as error:
            found = {}
            reason = getattr(error, "msg", error)
            garbled = isinstance(error, UnicodeError) or b"\0" in record
            faults[index] = NOT_UTF8 if garbled else f"the line is not one JSON object: {reason}"
        objects.append(found)
    return objects, faults

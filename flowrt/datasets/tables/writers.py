"""Write tables of results as Parquet, CSV or JSON Lines, to any binary file."""

from __future__ import annotations

import base64
import itertools
import json
import math
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from flowrt.datasets.common import BLOCK_BYTES
from flowrt.datasets.tables.arrow import (
    JSON,
    check_alike,
    concatenated,
    is_kept,
    is_list,
    is_text,
    labels_of,
    spread,
)

# What a spreadsheet takes for the start of a formula, after any blanks, in either width.
_FORMULA = r"^([\t\r\n]|[\s\pZ\pC]*[=+\-@\x{FF1D}\x{FF0B}\x{FF0D}\x{FF20}])"
# Where its separator is not the file's, a spreadsheet begins a cell in the middle of a field.
_INNER_FORMULA = r'([%s\t\r\n][ "]*)([=+\-@][^\s\d]|[=@]|[+\-][\d.]*[^\w\s.,;\])])'
_NUMBER = r"^[+\-]\d+(\.\d+)?$"
_MOST_GROUP_TABLES = 4096


def write_tables(file: IO[bytes], kind: str, tables: Iterable[Any], separator: str = ",") -> None:
    """Write one or more tables that have the same columns, and leave the file open."""
    if kind == "parquet":
        _write_parquet(file, _grouped(tables, 4 * BLOCK_BYTES))
        return
    for number, table in enumerate(_grouped(tables, BLOCK_BYTES // 4)):
        if kind == "csv":
            options = pa.csv.WriteOptions(include_header=not number, delimiter=separator)
            pa.csv.write_csv(_for_csv(table, separator), file, options)
        else:
            file.write(_json_lines(table).encode())


def _grouped(tables: Iterable[Any], size: int) -> Iterator[Any]:
    """Join small tables until they have about `size` bytes."""
    held, held_bytes, schema = [], 0, None
    for table in tables:
        check_alike(schema := schema or table.schema, table.schema)
        held.append(table)
        held_bytes += table.nbytes
        if held_bytes >= size or len(held) >= _MOST_GROUP_TABLES:
            yield concatenated(held)
            held, held_bytes = [], 0
    if held:
        yield concatenated(held)


def _write_parquet(file: IO[bytes], tables: Iterator[Any]) -> None:
    first = next(tables)
    labels = {field.name: found for field in first.schema if (found := labels_of(field))}
    # Only Arrow reads a field's metadata, and every reader can show the file's.
    schema = first.schema.with_metadata({"labels": json.dumps(labels)}) if labels else first.schema
    with pq.ParquetWriter(file, schema) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)


def _for_csv(table: Any, separator: str) -> Any:
    """A column for each value of an output, and no formula but those in kept columns."""
    table = spread(table, unlabelled=True)
    safe_names = _inert(pa.array(table.column_names, pa.string()), separator).to_pylist()
    names, columns = [], []
    for field, safe_name, column in zip(table.schema, safe_names, table.columns, strict=True):
        column = _as_cells(column.combine_chunks())
        names.append(field.name if is_kept(field) else safe_name)
        columns.append(
            _inert(column, separator) if is_text(column.type) and not is_kept(field) else column
        )
    return pa.table(columns, names)


def _inert(text: Any, separator: str) -> Any:
    """Put an apostrophe before text that a spreadsheet would compute. A number is left alone."""
    guarded = pc.replace_substring_regex(text, _FORMULA, r"'\1", max_replacements=1)
    others = ",;".replace(separator, "")
    guarded = pc.replace_substring_regex(guarded, _INNER_FORMULA % others, r"\1'\2")
    return pc.if_else(pc.match_substring_regex(text, _NUMBER), text, guarded)


def _as_cells(column: Any) -> Any:
    """The column in a type that pyarrow writes as CSV. Lists and objects become JSON."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        return _as_cells(column.dictionary_decode())
    if pa.types.is_float16(kind):
        return column.cast(pa.float32())
    if is_text(kind):
        return column.cast(pa.large_string())
    if pa.types.is_primitive(kind) or pa.types.is_decimal(kind):
        return column
    texts = [None if text == "null" else text for text in _json_values(column)]
    cells = [json.loads(text) if text and text.startswith('"') else text for text in texts]
    # JSON can hold half of a surrogate pair, and UTF-8 cannot.
    return pa.array([c and c.encode(errors="backslashreplace") for c in cells], pa.large_string())


def _json_lines(table: Any) -> str:
    """JSON Lines has no metadata, so probabilities are an object with their labels as keys."""
    members = []
    for field, column in zip(table.schema, table.columns, strict=True):
        key, values = _json(field.name), _json_values(column.combine_chunks(), labels_of(field))
        members.append([f"{key}: {value}" for value in values])
    return "".join(f"{{{', '.join(row)}}}\n" for row in zip(*members, strict=True))


def _json_values(column: Any, labels: list[Any] | None = None) -> list[str]:
    """The JSON text of each value."""
    kind = column.type
    if kind == JSON:
        return list(column.storage.fill_null("null").to_pylist())
    if is_list(kind):
        items = iter(_json_values(column.flatten()))
        if labels:
            keys = itertools.cycle([_json(str(label)) for label in labels])
            items = map("{}: {}".format, keys, items)
        form = "{{{}}}" if labels else "[{}]"
        return [
            "null" if length is None else form.format(", ".join(itertools.islice(items, length)))
            for length in pc.list_value_length(column).to_pylist()
        ]
    if pa.types.is_float16(kind) or pa.types.is_float32(kind):
        # By way of text, so that 0.1 is not written as 0.10000000149011612.
        column = column.cast(pa.float32()).cast(pa.string()).cast(pa.float64())
    elif pa.types.is_temporal(kind) and not pa.types.is_interval(kind):
        column = column.cast(pa.string())
    elif getattr(kind, "extension_name", "") == "pandas.period":
        # Arrow holds only the number of periods since 1970.
        column = pa.array(column.to_pandas().astype("string"))
    return list(map(_json, column.to_pylist()))


def _json(value: Any) -> str:
    """JSON has no NaN or infinity. NaN is null, and 1e999 is read back as infinity."""
    if isinstance(value, float) and not math.isfinite(value):
        return "null" if math.isnan(value) else "1e999" if value > 0 else "-1e999"
    if isinstance(value, float | Decimal):
        return str(value)
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_json(key)}: {_json(item)}' for key, item in value.items())}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_json, value))}]"
    return _ENCODER.encode(value)


def _as_text(value: Any) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


_ENCODER = json.JSONEncoder(ensure_ascii=False, default=_as_text)

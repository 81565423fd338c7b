"""Cut CSV and JSON Lines into records, so that any rows can be read alone and named by line.

pyarrow parses the records. Its own readers cannot begin in the middle of a file, or tell a line.
"""

from __future__ import annotations

import codecs
import io
import itertools
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from flowrt.datasets.tables.layout import Layout
from flowrt.datasets.tables.storage import File
from flowrt.errors import InvalidArgument
from flowrt_kernels.interrupts import import_whole

CHUNK_BYTES = 2**20
MOST_RECORD_BYTES = 64 * 2**20
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz"}
NOT_UTF8 = "the text is not UTF-8; give its encoding, as in --encoding cp1252 or --encoding utf-16"


@dataclass(frozen=True)
class TextOptions:
    separator: str | None = None
    """A comma by default, and a tab in a .tsv file. `\\t` and `tab` also mean a tab."""
    encoding: str = "utf-8"

    def __post_init__(self) -> None:
        if self.separator in ("\\t", "tab"):
            object.__setattr__(self, "separator", "\t")
        if self.separator is not None and not re.fullmatch(r"[\x01-\t -!#-~]", self.separator):
            raise InvalidArgument(
                f"--separator must be one ASCII character, and not a quote, got {self.separator!r}"
            )
        try:
            "a".encode(self.encoding)
        except LookupError:
            raise InvalidArgument(f"--encoding {self.encoding!r} is not known") from None


@dataclass(frozen=True)
class Chunk:
    """The records in about `CHUNK_BYTES` of a file, in UTF-8. Blank lines are left out."""

    position: tuple[int, int]
    """The byte offset and the line number from which they can be read again."""
    records: list[bytes]
    lines: Sequence[int]


def _compression(file: File) -> str | None:
    return COMPRESSIONS.get("".join(file.suffixes[-1:]))


def _is_utf8(encoding: str) -> bool:
    return codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")


def text_layout(
    file: File, encoding: str, columns: Sequence[str], chunks: Sequence[tuple[int, tuple[int, int]]]
) -> Layout:
    """`chunks` has the number of rows and the position of each chunk."""
    starts = [0, *itertools.accumulate(rows for rows, _ in chunks)]
    positions = [position for _, position in chunks] or [(0, 1)]
    if _compression(file) or not _is_utf8(encoding):
        positions = [(0, 1)]  # Such a file can only be decoded from its beginning.
    return Layout(file, starts[-1], tuple(columns), starts[: len(positions)], positions)


def _read(file: File, encoding: str, offset: int) -> Iterator[bytes]:
    try:
        with ExitStack() as stack:
            stream = stack.enter_context(file.open())
            if compression := _compression(file):
                unpack = import_whole("fsspec.compression").compr[compression]
                stream = stack.enter_context(unpack(stream, mode="rb"))
            if _is_utf8(encoding):
                if offset:
                    stream.seek(offset)
                yield from iter(lambda: stream.read(CHUNK_BYTES), b"")
            else:
                text = io.TextIOWrapper(stream, encoding, newline="")
                yield from iter(lambda: text.read(CHUNK_BYTES).encode(), b"")
    except UnicodeError as error:
        raise InvalidArgument(f"{file.name!r} is not in --encoding {encoding}: {error}") from error
    except (EOFError, zlib.error) as error:
        raise InvalidArgument(f"{file.name!r} is damaged or cut short: {error}") from error


def read_chunks(
    file: File, encoding: str, separator: str | None, position: tuple[int, int] = (0, 1)
) -> Iterator[Chunk]:
    """With a `separator`, a field may be quoted, and its record may then span lines."""
    (offset, line), rest = position, b""
    blank = b" \t\r\n\x1a".replace((separator or "").encode(), b"")
    for more in itertools.chain(_read(file, encoding, offset), [b""]):
        # After two more line ends, a quote that is still open spans lines, and so is checked.
        content, start = rest + (more or b"\n\n"), (offset, line)
        if not offset and content.startswith(codecs.BOM_UTF8):
            content, offset = content[3:], 3
        is_quoted = separator is not None and b'"' in content
        records = (
            _quoted_records(content, separator or "") if is_quoted else content.splitlines(True)
        )
        rest = records.pop() if more and records else b""
        offset += len(content) - len(rest)
        lines: Sequence[int] = range(line, line + len(records) + 1)
        if is_quoted:
            lines = _lines(file, records, separator or "", line)
        line = lines[-1]
        if len(rest) > MOST_RECORD_BYTES:
            raise InvalidArgument(
                f"{file.name!r}, line {line}: the row is longer than the limit of "
                f"{MOST_RECORD_BYTES // 2**20} MiB; a quote may be left open"
            )
        if filled := [i for i, record in enumerate(records) if record.strip(blank)]:
            yield Chunk(start, [records[i] for i in filled], [lines[i] for i in filled])


def _quoted_records(content: bytes, separator: str) -> list[bytes]:
    """As in pyarrow and Excel, a quote only opens at the start of a field."""
    quoted = rf'(?<![^{re.escape(separator)}\r\n])"(?:[^"]++|"")*+"?'
    record = rf'(?!\Z)(?:[^"\r\n]++|{quoted}|")*+(?:\r\n|\r|\n|\Z)'
    return re.findall(record.encode(), content)


def _lines(file: File, records: Sequence[bytes], separator: str, line: int) -> list[int]:
    """The line on which each record begins, and then the next line."""
    between = re.escape(separator)
    field = rf'(?:"(?:[^"]++|"")*+" *|(?!")[^{between}\r\n]*+)'
    well_formed = re.compile(rf"{field}(?:{between}{field})*+[\r\n]*".encode())
    lines = [line]
    for record in records:
        count = len(record.splitlines())
        # A stray quote would silently join rows, up to the next quote.
        if count > 1 and not well_formed.fullmatch(record):
            raise InvalidArgument(
                f"{file.name!r}, line {lines[-1]}: a quote is not closed at the end of its field; "
                f'write a quote inside a field as "", and check that --separator is {separator!r}'
            )
        lines.append(lines[-1] + count)
    return lines

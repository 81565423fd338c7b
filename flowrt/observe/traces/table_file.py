"""A trace's table of nodes as CSV, in which a name is never a spreadsheet formula."""

import csv
import os
from collections.abc import Iterable
from pathlib import Path

from flowrt.display.names import printable
from flowrt.observe.traces.timings import NodeTime

_TEXT = ("name", "op", "device", "partition")
_NUMBERS = ("seconds", "share", "spread", "flops", "gflops_per_second", "bytes")
_LATER = ("path", "parent", "calls")
_FORMULA_STARTS = ("=", "+", "-", "@")


def write(path: str | os.PathLike[str], rows: Iterable[NodeTime]) -> None:
    # Without the byte-order mark, Excel misreads every name that is not ASCII.
    with Path(path).open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([*_TEXT, *_NUMBERS, "origins", *_LATER])
        for row in rows:
            texts = [_cell(getattr(row, column)) for column in _TEXT]
            numbers = [getattr(row, column) for column in _NUMBERS]
            later = [_cell(str(getattr(row, column))) for column in _LATER]
            writer.writerow([*texts, *numbers, _cell(" | ".join(row.origins)), *later])


def _cell(text: str) -> str:
    plain = printable(text)
    return f"'{plain}" if plain.lstrip().startswith(_FORMULA_STARTS) else plain

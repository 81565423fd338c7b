"""What every format tells about a file, and the rows that it reads from one."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeAlias

from flowrt.datasets.tables.storage import File

Column: TypeAlias = Any
"""An Arrow array, or a NumPy array with its rows first."""


@dataclass(frozen=True)
class Layout:
    """A file's columns, and where its rows are."""

    file: File
    rows: int
    columns: tuple[str, ...]
    starts: Sequence[int] = (0,)
    """The rows at which reading can begin without decoding earlier ones."""
    positions: Sequence[tuple[int, int]] = ()
    """In a text file, the byte offset and the line number of each start."""
    types: Mapping[str, Any] = field(default_factory=dict)
    """The columns' Arrow types, in formats where they can differ between files."""
    long_integers: frozenset[str] = frozenset()
    """The columns with integers that a float would round."""
    index: tuple[str, ...] = ()
    """The columns that hold pandas' index, and are never taken for data."""
    partitions: Mapping[str, str | None] = field(default_factory=dict)
    advice: str = ""
    """What to check when a column is not found."""

    def from_row(self, row: int) -> Layout:
        """As much of the layout as is needed to read from `row` on."""
        at = max(bisect_right(self.starts, row) - 1, 0)
        starts, positions = self.starts[at : at + 1], self.positions[at : at + 1]
        return replace(self, starts=starts, positions=positions, types={}, advice="")


@dataclass(frozen=True)
class Block:
    """Consecutive rows of one file."""

    first_row: int
    rows: int
    columns: Mapping[str, Column]
    lines: Sequence[int] | None = None
    """In a text file, the line on which each row begins."""
    faults: Mapping[int, str] = field(default_factory=dict)
    """Why a row could not be parsed, by its index in the block."""


class Format(Protocol):
    def scan(self, file: File) -> Layout: ...

    def read(
        self, layout: Layout, start: int, stop: int, types: Mapping[str, Any]
    ) -> Iterator[Block]:
        """Blocks that cover these rows, and perhaps more, with the columns named in `types`.

        `layout` is `from_row(start)`. A file without rows gives one empty block.
        """

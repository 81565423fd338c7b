"""A range of a data set's rows, which any process can read in batches."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from flowrt.datasets.common import input_changed, require_arrow
from flowrt.datasets.tables.layout import Block, Column, Format, Layout
from flowrt.datasets.tables.storage import File, reaching
from flowrt.datasets.tables.tensors import Fault, in_runs, joined, to_tensor
from flowrt.errors import InvalidArgument
from flowrt_kernels.dtypes import Array
from flowrt_kernels.specs import Spec


@dataclass(frozen=True)
class Input:
    source: int
    columns: tuple[str, ...]
    spec: Spec
    """With the rows on its first axis."""


@dataclass(frozen=True)
class Kept:
    """A column that is carried through to the results."""

    source: int
    column: str


@dataclass(frozen=True)
class Piece:
    """Some rows of a block."""

    file: File
    block: Block
    start: int
    stop: int
    tensors: dict[str, Array | Fault] = field(default_factory=dict)
    """The whole block's tensor for each input. Its pieces share these, to convert only once."""

    def runs(self, name: str, wanted: Input) -> list[Array | Fault]:
        if isinstance(tensor := self.tensors.get(name), np.ndarray):
            return [tensor[self.start : self.stop]]
        columns = {column: self.block.columns[column] for column in wanted.columns}
        dtype = wanted.spec.dtype
        if self.block.lines and dtype is not None and dtype.kind == "f":
            # In a text file 22 may be a float, so a null beside it is NaN.
            as_floats = require_arrow().integers_as_floats
            columns = {column: as_floats(values) for column, values in columns.items()}
        if name not in self.tensors:
            self.tensors[name] = to_tensor(columns, wanted.spec)
        if not isinstance(tensor := self.tensors[name], Fault):
            return [tensor[self.start : self.stop]]
        own = {c: columns[c][self.start : self.stop] for c in wanted.columns}
        return list(in_runs(own, self.stop - self.start, wanted.spec))

    def detached(self) -> Piece:
        """The same rows in a block of their own."""
        block, rows = self.block, range(self.start, self.stop)
        own = slice(self.start, self.stop)
        columns = {
            name: values[own]
            if isinstance(values, np.ndarray)
            else require_arrow().copied(values[own])
            for name, values in block.columns.items()
        }
        faults = {row - self.start: why for row, why in block.faults.items() if row in rows}
        lines = block.lines and block.lines[own]
        alone = Block(block.first_row + self.start, len(rows), columns, lines, faults)
        return Piece(replace(self.file, fs=None), alone, 0, len(rows))


@dataclass(frozen=True)
class Reader:
    """One source's share of a split."""

    format: Format
    types: Mapping[str, Any]
    """The columns to read, each with its `Source.type_of`."""
    spans: Sequence[tuple[Layout, int, int]]

    def pieces(self) -> Generator[Piece]:
        for layout, start, stop in self.spans:
            folders = {n: v for n, v in layout.partitions.items() if n not in layout.columns}
            types = {name: kind for name, kind in self.types.items() if name not in folders}
            for block in _named(layout.file, self.format.read(layout, start, stop, types)):
                end = block.first_row + block.rows
                if end > start or start == stop:
                    extra = {
                        n: _repeated(v, block.rows) for n, v in folders.items() if n in self.types
                    }
                    block = replace(block, columns={**block.columns, **extra})
                    first = max(start - block.first_row, 0)
                    yield Piece(layout.file, block, first, min(stop, end) - block.first_row)
                if end >= stop:
                    break
            else:
                raise input_changed(layout.file.name)

    def batches(self, size: int) -> Generator[list[Piece]]:
        held: list[Piece] = []
        room = size
        for piece in self.pieces():
            start = piece.start
            while piece.stop - start >= room:
                yield [*held, Piece(piece.file, piece.block, start, start + room, piece.tensors)]
                held, start, room = [], start + room, size
            if start < piece.stop or piece.start == piece.stop:
                held.append(replace(piece, start=start))
                room -= piece.stop - start
        if held:
            yield held


def _named(file: File, blocks: Iterator[Block]) -> Iterator[Block]:
    with reaching(file.name):
        yield from blocks


def _in_common_type(file: File, name: str, column: Column, kind: Any) -> Column:
    try:
        return require_arrow().as_type(column, kind)
    except ValueError as error:
        raise InvalidArgument(
            f"{file.name!r}, column {name!r}: it is {column.type} here, and other files make it "
            f"{kind}, which cannot hold its values ({error}); give it one type in all files"
        ) from error


def _repeated(value: str | None, rows: int) -> Column:
    pa = require_arrow().pa
    return pa.repeat(pa.scalar(value, pa.string()), rows)


@dataclass(frozen=True)
class Split:
    start: int
    stop: int
    readers: Sequence[Reader]
    inputs: Mapping[str, Input]
    kept: Mapping[str, Kept]

    @property
    def files(self) -> list[File]:
        return [layout.file for reader in self.readers for layout, _, _ in reader.spans]

    def batches(self, size: int) -> Iterator[Batch]:
        """`size` rows at a time, across files. A split without rows gives one empty batch."""
        kept = {n: (k, self.readers[k.source].types[k.column]) for n, k in self.kept.items()}
        with ExitStack() as stack:
            each = [stack.enter_context(closing(reader.batches(size))) for reader in self.readers]
            for pieces in zip(*each, strict=True):
                yield Batch(self.inputs, kept, pieces)


@dataclass(frozen=True)
class Batch:
    inputs: Mapping[str, Input]
    kept_types: Mapping[str, tuple[Kept, Any]]
    """Each kept column with its Arrow type."""
    pieces: Sequence[Sequence[Piece]]
    """From each source."""

    def __len__(self) -> int:
        return sum(piece.stop - piece.start for piece in self.pieces[0])

    def detached(self) -> Batch:
        """A copy that holds its own rows and no more, to be sent to another process."""
        pieces = [[piece.detached() for piece in each] for each in self.pieces]
        return replace(self, pieces=pieces)

    def feeds(self) -> tuple[dict[str, Array], dict[int, tuple[int, Fault]]]:
        """Each input's tensor, and for each bad row, the number of the source and the fault."""
        feeds: dict[str, Array] = {}
        faults: dict[int, tuple[int, Fault]] = {}
        for source, pieces in enumerate(self.pieces):
            row = 0
            for piece in pieces:
                if reasons := piece.block.faults:
                    for index in filter(reasons.__contains__, range(piece.start, piece.stop)):
                        faults.setdefault(
                            row + index - piece.start, (source, Fault(reasons[index]))
                        )
                row += piece.stop - piece.start
        for name, wanted in self.inputs.items():
            runs = [run for piece in self.pieces[wanted.source] for run in piece.runs(name, wanted)]
            feeds[name], found = joined(runs, wanted.columns)
            faults = {row: (wanted.source, fault) for row, fault in found.items()} | faults
        return feeds, faults

    def kept(self) -> dict[str, Column]:
        columns = {}
        for name, (kept, kind) in self.kept_types.items():
            parts = [
                p.block.columns[kept.column][p.start : p.stop] for p in self.pieces[kept.source]
            ]
            if isinstance(parts[0], np.ndarray):
                columns[name] = np.concatenate(parts)
            else:
                pairs = zip(self.pieces[kept.source], parts, strict=True)
                alike = [_in_common_type(p.file, kept.column, part, kind) for p, part in pairs]
                columns[name] = require_arrow().pa.concat_arrays(alike)
        return columns

    def where(self, row: int, source: int = 0) -> str:
        """The file of one of the batch's rows, and its row there, counted from 0."""
        for piece in self.pieces[source]:
            if (index := piece.start + row) < piece.stop:
                lines = piece.block.lines
                line = f" (line {lines[index]})" if lines else ""
                return f"{piece.file.name!r}, row {piece.block.first_row + index}{line}"
            row -= piece.stop - piece.start
        return repr(self.pieces[source][0].file.name)

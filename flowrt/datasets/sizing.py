"""How many rows go in a batch, and in a part. Estimates decide, never timings."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass

from flowrt.datasets.common import BLOCK_BYTES
from flowrt.datasets.computation import USUAL_BATCH_SIZE, Computation
from flowrt.datasets.tables.dataset import Dataset
from flowrt_kernels.dtypes import Array

# A batch costs a few tenths of a millisecond in Python, which this makes a small share.
_BATCH_SECONDS = 0.02
_LEAST_BATCHES = 128
_UNKNOWN_BATCH_SECONDS = 0.5
# A task costs the scheduler milliseconds, and a crash loses the parts under way.
_LEAST_PART_SECONDS, _MOST_PART_SECONDS = 2, 16
_MOST_PART_BYTES = 256 * 2**20
# With more parts each, the workers finish closer together.
_LEAST_PARTS_EACH, _ENOUGH_PARTS_EACH = 2, 16
_LAST_PART_SECONDS = 0.25
# Decoding the rows before a part may cost this share of its work, or as much as so many cuts do.
_SKIPPING_SHARE, _HARMLESS_CUTS = 0.1, 32
_DECODING_ROW_SECONDS, _DECODING_BYTE_SECONDS = 1e-6, 1e-8


@dataclass(frozen=True)
class RowSize:
    """Of one row of all inputs."""

    values: int
    bytes: int

    @staticmethod
    def of(dataset: Dataset) -> RowSize:
        first = dataset.split(0, min(dataset.rows, USUAL_BATCH_SIZE))
        batch = next(first.batches(USUAL_BATCH_SIZE))
        feeds, rows = batch.feeds()[0].values(), max(len(batch), 1)
        return RowSize(sum(a.size for a in feeds) // rows, sum(map(_bytes, feeds)) // rows)


def _bytes(values: Array) -> int:
    return sum(map(sys.getsizeof, values.flat)) if values.dtype == object else values.nbytes


def batch_size(computation: Computation, rows: int, row: RowSize) -> int:
    """Larger than usual for a light model over many rows, where that cannot change the results."""
    size = computation.batch_size
    most = min(rows // _LEAST_BATCHES, BLOCK_BYTES // max(row.bytes, 1))
    while computation.rows_are_separate and 2 * size <= most:
        seconds = computation.seconds(2 * size * row.values)
        if seconds is None or seconds > _BATCH_SECONDS:
            break
        size *= 2
    return size


@dataclass(frozen=True)
class PartSizes:
    rows: int
    least_rows: int
    """Towards the end, parts shrink to this, so that the workers finish together."""
    slots: int = 1
    most_cuts: float = math.inf
    """In one row group."""

    @staticmethod
    def of(computation: Computation, rows: int, row: RowSize, unit: int, slots: int) -> PartSizes:
        """In multiples of `unit` rows, for `slots` tasks at once."""
        unit_seconds = computation.seconds(unit * row.values) or _UNKNOWN_BATCH_SECONDS
        units = rows / unit / slots
        seconds = units * unit_seconds
        wanted = min(max(seconds // _LEAST_PART_SECONDS, _LEAST_PARTS_EACH), _ENOUGH_PARTS_EACH)
        needed = max(seconds / _MOST_PART_SECONDS, rows * row.bytes / slots / _MOST_PART_BYTES)
        usual = max(1, math.ceil(units / max(wanted, math.ceil(needed))))
        last = min(usual, math.ceil(_LAST_PART_SECONDS / unit_seconds)) if slots > 1 else usual
        decoding = unit * (_DECODING_ROW_SECONDS + row.bytes * _DECODING_BYTE_SECONDS)
        cuts = max(_HARMLESS_CUTS, 2 * _SKIPPING_SHARE * unit_seconds / decoding)
        return PartSizes(unit * usual, unit * last, slots, cuts)

    def edges(self, dataset: Dataset, unit: int, *, rows_are_separate: bool) -> list[int]:
        """Each part's first row, and then the number of rows.

        Parts end at multiples of `unit` or, if rows are separate, where a row group or file does.
        """
        edges = [0]
        while True:
            share = (dataset.rows - edges[-1]) // (2 * self.slots)
            rows = min(self.rows, max(share, self.least_rows))
            end = dataset.part_end(edges[-1], rows, self.most_cuts)
            if end < dataset.rows and not (rows_are_separate and dataset.is_edge(end)):
                end = max(round(end / unit), edges[-1] // unit + 1) * unit
            if end >= dataset.rows:
                return [*edges, dataset.rows]
            edges.append(end)

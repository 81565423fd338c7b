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


def part_rows(computation: Computation, rows: int, row: RowSize, batch: int, slots: int) -> int:
    """A whole number of batches, such that each of the `slots` gets equally many parts."""
    batches = rows / batch / slots
    seconds = batches * (computation.seconds(batch * row.values) or _UNKNOWN_BATCH_SECONDS)
    wanted = min(max(seconds // _LEAST_PART_SECONDS, _LEAST_PARTS_EACH), _ENOUGH_PARTS_EACH)
    needed = max(seconds / _MOST_PART_SECONDS, rows * row.bytes / slots / _MOST_PART_BYTES)
    each = batches / max(wanted, math.ceil(needed))
    # Rounding down adds a few parts, which costs little only if they are short.
    return batch * max(1, math.ceil(each) if each > _ENOUGH_PARTS_EACH else math.floor(each))


def part_edges(dataset: Dataset, rows: int, batch: int, *, rows_are_separate: bool) -> list[int]:
    """Each part's first row, and then the number of rows.

    Parts hold whole batches, except that one may end where a row group or a file does.
    """
    edges = {0}
    for start, _ in dataset.ranges(rows)[1:]:
        is_natural = rows_are_separate and dataset.sources[0].around(start)[0] == start
        edges.add(start if is_natural else round(start / batch) * batch)
    return [*sorted(edge for edge in edges if edge < max(dataset.rows, 1)), dataset.rows]

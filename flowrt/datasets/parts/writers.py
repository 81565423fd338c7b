"""The task that reads a range of rows, computes it, and writes its part."""

from __future__ import annotations

import hashlib
import itertools
import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowrt.datasets.common import BLOCK_BYTES, along, changed_form, file_name, stored_shape
from flowrt.datasets.computation import Check
from flowrt.datasets.parts.folder import SUCCESS, Claim, Record
from flowrt.datasets.tables.results import Result
from flowrt.datasets.tables.splits import Split
from flowrt.datasets.tables.transform import Function, Transform
from flowrt_kernels.dtypes import STRING, Array
from flowrt_kernels.interrupts import import_whole

_LEAST_DIGITS = 5


@dataclass(frozen=True)
class Part:
    number: int
    count: int
    """Of the job's parts."""
    split: Split
    batch_size: int
    chunk_rows: int
    claim: Claim


class _Results:
    """A part's batches, computed as they are asked for."""

    def __init__(self, transform: Transform, function: Function, check: Check, part: Part) -> None:
        self._transform, self._function, self._check, self._part = transform, function, check, part
        self.counts = Counter[str]()

    def __iter__(self) -> Iterator[Result]:
        for batch in self._part.split.batches(self._part.batch_size):
            result = self._transform.apply(self._function, batch)
            self._check()
            self.counts += result.counts
            yield result


@dataclass(frozen=True)
class TableParts:
    transform: Transform
    kind: str
    separator: str | None

    def folders(self) -> list[str]:
        return []

    def names(self, number: int, count: int, job: str) -> list[str]:
        """The files that a finished part must have."""
        return [f"part-{number:0{max(_LEAST_DIGITS, len(str(count)))}}-{job}.{self.kind}"]

    def __call__(self, function: Function, check: Check, part: Part) -> Record:
        writers = import_whole("flowrt.datasets.tables.writers")
        results = _Results(self.transform, function, check, part)
        tables = (result.table() for result in results)
        first = next(tables)
        [name] = self.names(part.number, part.count, part.claim.job)
        with part.claim.writing(name) as stream:
            every = itertools.chain([first], tables)
            writers.write_tables(stream, self.kind, every, self.separator or ",")
        schema = repr([(field.name, str(field.type)) for field in first.schema]).encode()
        record = Record(results.counts, hashlib.blake2b(schema, digest_size=4).hexdigest())
        part.claim.record(part.number, record)
        return record

    def closing_files(
        self, plan: Mapping[str, Any], summary: Mapping[str, Any]
    ) -> dict[str, bytes]:
        """What is written once all parts are, with the marker last."""
        return {SUCCESS: json.dumps(summary).encode()}


@dataclass(frozen=True)
class ZarrParts:
    """Each part is a range of whole chunks. Without its metadata, the store cannot be opened."""

    transform: Transform
    forms: Mapping[str, Array]
    """An array without rows for each column."""
    axes: Mapping[str, int]
    rows: int

    @staticmethod
    def forms_of(
        transform: Transform, function: Function, _: Check, split: Split
    ) -> dict[str, Array]:
        result = transform.apply(function, next(split.batches(split.stop + 1)))
        return {name: rows[:0].copy() for name, rows in result.arrays().items()}

    def plan(self, part_rows: int, batch: int) -> dict[str, Any]:
        row = sum(math.prod(form.shape[1:]) * form.itemsize for form in self.forms.values())
        chunk = batch * max(1, min(BLOCK_BYTES // max(row, 1), part_rows) // batch)
        starts = range(0, max(self.rows, 1), chunk * max(1, round(part_rows / chunk)))
        return {"edges": [*starts, self.rows], "batch": batch, "chunk": chunk}

    def folders(self) -> list[str]:
        return [*map(file_name, self.forms)]

    def names(self, number: int, count: int, job: str) -> list[str]:
        return []

    def _arrays(self, files: dict[str, Any], chunk_rows: int, **attributes: Any) -> dict[str, Any]:
        """The store's arrays, on a store in memory whose files are `files`."""
        zarr, arrays = import_whole("zarr"), {}
        group = zarr.create_group(zarr.storage.MemoryStore(files), attributes=attributes)
        for name, form in self.forms.items():
            axis, row, labels = self.axes.get(name, 0), form.shape[1:], self.transform.labels
            arrays[name] = group.create_array(
                file_name(name),
                shape=stored_shape((self.rows, *row), axis),
                chunks=stored_shape((chunk_rows, *(max(size, 1) for size in row)), axis),
                dtype=str if form.dtype == STRING else form.dtype,
                chunk_key_encoding={"name": "default", "separator": "."},
                attributes={"labels": labels[name]} if row == (len(labels.get(name, ())),) else {},
                config={"write_empty_chunks": True},
            )
        return arrays

    def __call__(self, function: Function, check: Check, part: Part) -> Record:
        files: dict[str, Any] = {}
        arrays, start = self._arrays(files, part.chunk_rows), part.split.start
        files.clear()
        results = _Results(self.transform, function, check, part)
        batches = (result.arrays() for result in results)
        while held := list(itertools.islice(batches, part.chunk_rows // part.batch_size)):
            for name, array in arrays.items():
                rows, axis = self._joined(name, held), self.axes.get(name, 0)
                array[along(axis, start, start + len(rows))] = np.moveaxis(rows, 0, axis)
            while files:
                key, content = files.popitem()
                part.claim.write(key, content.to_bytes())
            start += part.chunk_rows
        record = Record(results.counts, "zarr")
        part.claim.record(part.number, record)
        return record

    def _joined(self, name: str, batches: Sequence[Mapping[str, Array]]) -> Array:
        form = self.forms[name]
        for batch in batches:
            if error := changed_form(name, form.dtype, form.shape[1:], batch[name]):
                raise error
        return np.concatenate([batch[name] for batch in batches])

    def closing_files(
        self, plan: Mapping[str, Any], summary: Mapping[str, Any]
    ) -> dict[str, bytes]:
        files: dict[str, Any] = {}
        self._arrays(files, plan["chunk"], flowrt=summary)
        return {key: files[key].to_bytes() for key in sorted(files, key=lambda key: "/" not in key)}

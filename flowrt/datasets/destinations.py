"""Where results go without parts: .npy files, a Zarr group, or one file that holds a table."""

from __future__ import annotations

import json
import math
import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flowrt.datasets.common import (
    BLOCK_BYTES,
    along,
    file_name,
    require,
    require_arrow,
    stored_shape,
)
from flowrt.datasets.parts.folder import has_parts
from flowrt.datasets.staging import Column, Staging, TableStaging
from flowrt.datasets.tables.arrays import is_zarr
from flowrt.datasets.tables.sources import TextOptions
from flowrt.datasets.tables.storage import File, locate
from flowrt.errors import InvalidArgument
from flowrt_kernels.dtypes import STRING
from flowrt_kernels.interrupts import import_whole

_TABLE_FORMATS = {".parquet": "parquet", ".pq": "parquet", ".csv": "csv", ".jsonl": "jsonl"}
_OTHER_FORMATS = (".npz", ".json", ".h5", ".hdf5", ".arrow", ".feather")
_MOST_NAME_BYTES = 250

Labels = Mapping[str, Sequence[Any]]


class Destination:
    def __init__(self, root: File, names: Sequence[str], labels: Labels, text: TextOptions) -> None:
        self.root = root = (
            locate(Path(root.name)) if root.is_local and "://" not in root.name else root
        )
        self._suffix, self._labels, self._text = "".join(root.suffixes[-1:]), labels, text
        root.fs.invalidate_cache()
        if self._suffix in (*_OTHER_FORMATS, ".csv", ".jsonl") and root.fs.isdir(root.path):
            self._suffix = ""
        self.table_format = _TABLE_FORMATS.get(self._suffix)
        self.is_folder = not self.table_format and self._suffix not in (".npy", ".zarr")
        if self._suffix == ".zarr":
            require("zarr", "Zarr")
        elif self.table_format:
            require("pyarrow", f"A {self._suffix} file")
        self.targets = (
            [_in(root, f"{file_name(n)}.npy") for n in names] if self.is_folder else [root]
        )
        """The final files. They exist only once the job has finished."""
        if problem := self._problem(names):
            raise InvalidArgument(f"cannot write to {root.name!r}: {problem}")
        if not self.table_format and self._suffix != ".zarr":
            arrays = zip(names, self.targets, strict=True)
            self.targets += [_labels_file(array) for name, array in arrays if name in labels]

    def _problem(self, names: Sequence[str]) -> str | None:
        root = self.root
        if self._suffix in _OTHER_FORMATS:
            return "the destination is a folder, or ends in .npy, .zarr, .parquet, .csv or .jsonl"
        if self.is_folder and root.suffixes[-1:] in ([".csv"], [".jsonl"]) and has_parts(root):
            return "it is a folder of parts; pass --parts, or remove it"
        if self._suffix == ".npy" and len(names) != 1:
            return (
                f"there are {len(names)} outputs; choose one with --only, or give a folder. "
                "--keep and --on-error skip add columns, which count as outputs"
            )
        if root.is_local and not Path(root.path).parent.is_dir():
            return f"the folder {str(Path(root.name).parent)!r} does not exist"
        for target in self.targets:
            if len(os.fsencode(name := posixpath.basename(target.path))) > _MOST_NAME_BYTES:
                return f"the name {name!r} is too long for a file"
            if root.fs.isdir(target.path):
                if self._suffix != ".zarr":
                    return f"{name!r} is a folder"
                if not is_zarr(target) and root.fs.ls(target.path):
                    return f"{name!r} is a folder with something other than Zarr in it"
        return (
            "it is a file, not a folder" if self.is_folder and root.fs.isfile(root.path) else None
        )

    def assemble(self, staging: Staging, axes: Mapping[str, int], folder: Path) -> list[Path]:
        """Build the file or folder for each target in `folder`. `axes` are those of the rows."""
        made, columns = folder / "result", staging.columns
        fitting = [c for c in columns if c.shape[1:] == (len(self._labels.get(c.name, ())),)]
        labels = {c.name: self._labels[c.name] for c in fitting if c.name in self._labels}
        if self._suffix == ".zarr":
            _write_zarr(made, columns, axes, labels)
            return [made]
        if self.table_format:
            tables = (
                staging.tables() if isinstance(staging, TableStaging) else _tables(columns, labels)
            )
            write = import_whole("flowrt.datasets.tables.writers").write_tables
            with made.open("wb") as file:
                write(file, self.table_format, tables, self._text.separator or ",")
            return [made]
        results = [_as_npy(column, axes.get(column.name, 0)) for column in columns]
        for column in columns:
            if column.name in self._labels:
                results.append(column.path.with_suffix(".labels"))
                if column.name in labels:
                    results[-1].write_text(json.dumps(labels[column.name]), encoding="utf-8")
        return results


def _in(folder: File, name: str) -> File:
    child = folder.child(name)
    return File(child.fs, child.path, child.name.removeprefix("./"))


def _labels_file(array: File) -> File:
    path, name = (f"{each[: -len('.npy')]}.labels.json" for each in (array.path, array.name))
    return File(array.fs, path, name)


def _tables(columns: Sequence[Column], labels: Labels) -> Iterator[Any]:
    to_table = require_arrow().to_table
    names, size = [column.name for column in columns], 4 * _block_rows(*columns)
    for blocks in zip(*(column.blocks(size) for column in columns), strict=True):
        yield to_table(dict(zip(names, blocks, strict=True)), labels)


def _block_rows(*columns: Column) -> int:
    return max(1, BLOCK_BYTES // max(sum(column.row_bytes for column in columns), 64))


def _write_zarr(
    path: Path, columns: Sequence[Column], axes: Mapping[str, int], labels: Labels
) -> None:
    group = require("zarr", "Zarr").open_group(path, mode="w")
    for column in columns:
        size, axis = _block_rows(column), axes.get(column.name, 0)
        chunk = tuple(max(n, 1) for n in (min(size, column.shape[0]), *column.shape[1:]))
        array = group.create_array(
            file_name(column.name),
            shape=stored_shape(column.shape, axis),
            chunks=stored_shape(chunk, axis),
            dtype=str if column.dtype == STRING else column.dtype,
            attributes={"labels": labels[column.name]} if column.name in labels else {},
        )
        for number, block in enumerate(column.blocks(size)):
            array[along(axis, number * size, (number + 1) * size)] = np.moveaxis(block, 0, axis)


def _as_npy(column: Column, axis: int) -> Path:
    """An .npy file for an output. Usually the staged file already is one."""
    size, dtype, path = _block_rows(column), column.dtype, column.path.with_suffix(".result")
    if dtype != STRING and axis == 0:
        return column.path
    if dtype == STRING:
        dtype = np.result_type(*{block.astype(str).dtype for block in column.blocks(size)})
    outer, rows = math.prod(column.shape[1 : axis + 1]), column.shape[0]
    fields = {
        "descr": dtype.str,
        "fortran_order": False,
        "shape": stored_shape(column.shape, axis),
    }
    run = math.prod(column.shape[axis + 1 :]) * dtype.itemsize
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, fields)
        start = file.tell()
        for number, block in enumerate(column.blocks(size)):
            stored = np.moveaxis(block.astype(dtype), 0, axis)
            for index, piece in enumerate(stored.reshape(outer, -1) if stored.size else ()):
                file.seek(start + (index * rows + number * size) * run)
                file.write(piece.tobytes())
    return path

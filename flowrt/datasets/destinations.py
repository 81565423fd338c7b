"""Where results go: a folder of .npy files, one .npy file, a Zarr group or a Parquet file."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from flowrt.datasets.common import BLOCK_BYTES, along, require
from flowrt.datasets.sources import PARQUET_SUFFIXES, is_zarr
from flowrt.datasets.staging import Column
from flowrt.errors import InvalidArgument
from flowrt_kernels.dtypes import STRING

_OTHER_FORMATS = (".npz", ".csv", ".json", ".h5", ".hdf5", ".arrow", ".feather")
_MOST_NAME_BYTES = 250


class Destination:
    def __init__(self, path: Path, names: Sequence[str]) -> None:
        self.path, self._suffix = path, path.suffix.lower()
        self.is_folder = self._suffix not in (".npy", ".zarr", *PARQUET_SUFFIXES)
        if self._suffix == ".zarr":
            require("zarr", "Zarr")
        elif self._suffix in PARQUET_SUFFIXES:
            require("pyarrow", "Parquet")
        self.targets = [path / f"{file_name(n)}.npy" for n in names] if self.is_folder else [path]
        """The final paths. They exist only once the job has finished."""
        if problem := self._problem(names):
            raise InvalidArgument(f"cannot write to {str(path)!r}: {problem}")

    def _problem(self, names: Sequence[str]) -> str | None:
        if self._suffix in _OTHER_FORMATS and not self.path.is_dir():
            return "the destination is a folder, or ends in .npy, .zarr or .parquet"
        if self._suffix == ".npy" and len(names) != 1:
            return f"there are {len(names)} outputs; choose one with --only, or give a folder"
        if not self.path.parent.is_dir():
            return f"the folder {str(self.path.parent)!r} does not exist"
        if self.is_folder and self.path.is_file():
            return "it is a file, not a folder"
        for target in self.targets:
            if len(os.fsencode(target.name)) > _MOST_NAME_BYTES:
                return f"the name {target.name!r} is too long for a file"
            if target.is_dir() and self._suffix != ".zarr":
                return f"{target.name!r} is a folder"
            if target.is_dir() and not is_zarr(target) and any(target.iterdir()):
                return f"{target.name!r} is a folder with something other than Zarr in it"
        return None

    def assemble(self, columns: Sequence[Column], axes: Sequence[int], folder: Path) -> list[Path]:
        """Build the file or folder for each target in `folder`. `axes` are the batch axes."""
        made = folder / "result"
        if self._suffix == ".zarr":
            _write_zarr(made, columns, axes)
        elif self._suffix in PARQUET_SUFFIXES:
            from flowrt.datasets.parquet import write_parquet

            names, size = [column.name for column in columns], 4 * _block_rows(*columns)
            blocks = zip(*(column.blocks(size) for column in columns), strict=True)
            write_parquet(made, (dict(zip(names, block, strict=True)) for block in blocks))
        else:
            return [*map(_as_npy, columns, axes)]
        return [made]


def file_name(output: str) -> str:
    """An output's name as a file name, with characters that are special in paths as %XX."""
    return re.sub(r"^\.|[/\\%\x00-\x1f]", lambda found: f"%{ord(found[0]):02X}", output)


def _block_rows(*columns: Column) -> int:
    return max(1, BLOCK_BYTES // max(sum(column.row_bytes for column in columns), 64))


def _stored_shape(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return (*shape[1 : axis + 1], shape[0], *shape[axis + 1 :])


def _write_zarr(path: Path, columns: Sequence[Column], axes: Sequence[int]) -> None:
    group = require("zarr", "Zarr").open_group(path, mode="w")
    for column, axis in zip(columns, axes, strict=True):
        size = _block_rows(column)
        chunk = tuple(max(n, 1) for n in (min(size, column.shape[0]), *column.shape[1:]))
        array = group.create_array(
            file_name(column.name),
            shape=_stored_shape(column.shape, axis),
            chunks=_stored_shape(chunk, axis),
            dtype=str if column.dtype == STRING else column.dtype,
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
        "shape": _stored_shape(column.shape, axis),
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

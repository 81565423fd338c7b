"""Read an input's rows from .npy, Zarr or Parquet, a block at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Protocol

import numpy as np

from flowrt.datasets.common import BLOCK_BYTES, along, require
from flowrt.errors import InvalidArgument, NoSuchFile
from flowrt_kernels.dtypes import Array
from flowrt_kernels.specs import Spec

PARQUET_SUFFIXES = (".parquet", ".pq")
_ZARR_MARKERS = ("zarr.json", ".zarray", ".zgroup")


class Source(Protocol):
    path: Path
    selection: str
    """Which part of the files it reads, such as a column."""
    rows: int

    def blocks(self, start: int) -> Iterator[Array]:
        """The rows from `start` on, in arrays that have their rows on the first axis."""

    def files(self) -> Iterable[Path]:
        """Every file below `path` that reading may open. Zarr's empty chunks have no file."""


def is_zarr(path: Path) -> bool:
    return any((path / marker).is_file() for marker in _ZARR_MARKERS)


def split_location(location: str) -> tuple[Path, str]:
    """`data.parquet:column` as its path and its column. Both may hold colons themselves."""
    path = location
    while path and not Path(path).exists():
        path = path.rpartition(":")[0]
    if not path:
        raise NoSuchFile(f"the input {location!r} does not exist")
    return Path(path), location[len(path) + 1 :]


def open_source(location: str, name: str, declared: Spec, axis: int) -> Source:
    """The data for the input `name`, which has its rows along `axis`."""
    path, selection = split_location(location)
    if is_zarr(path):
        return _ZarrSource(path, selection, name, axis)
    if path.is_dir() or path.suffix.lower() in PARQUET_SUFFIXES:
        require("pyarrow", "Parquet")
        from flowrt.datasets.parquet import ParquetSource

        return ParquetSource(path, selection, name, declared)
    if selection:
        raise InvalidArgument(f"{str(path)!r} is one array, so it has no part {selection!r}")
    return _NpySource(path, axis)


def read_whole(location: str, name: str) -> Array:
    """Read an input that has no batch axis, and is fed whole with every batch."""
    path, selection = split_location(location)
    if selection or path.is_dir() or path.suffix.lower() in PARQUET_SUFFIXES:
        raise InvalidArgument(
            f"input {name!r} does not have the model's batch size, so it goes whole with every "
            f"batch and must be an .npy file, not {location!r}"
        )
    return np.array(_mapped(path))


def _mapped(path: Path) -> Array:
    try:
        mapped: Array = np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise InvalidArgument(f"cannot read {str(path)!r} as .npy: {error}") from error
    return mapped


def _rows_of(path: Path, shape: tuple[int, ...], axis: int) -> int:
    if len(shape) <= axis:
        raise InvalidArgument(f"{str(path)!r} has shape {list(shape)}, with no axis {axis} of rows")
    return shape[axis]


class _NpySource:
    selection = ""

    def __init__(self, path: Path, axis: int) -> None:
        whole = _mapped(path)
        self.path, self.rows, self._axis = path, _rows_of(path, whole.shape, axis), axis
        self._step = max(1, BLOCK_BYTES * self.rows // max(whole.nbytes, 1))

    def files(self) -> Iterable[Path]:
        return [self.path]

    def blocks(self, start: int) -> Iterator[Array]:
        for first in range(start, max(self.rows, 1), self._step):
            # Map the file again for each block, so that pages already read do not stay resident.
            block = _mapped(self.path)[along(self._axis, first, first + self._step)]
            yield np.moveaxis(np.array(block), self._axis, 0)


class _ZarrSource:
    def __init__(self, path: Path, member: str, name: str, axis: int) -> None:
        zarr = require("zarr", "Zarr")
        try:
            found = zarr.open(path, mode="r")
            if isinstance(found, zarr.Group):
                arrays = sorted(found.array_keys())
                member = member or (arrays[0] if len(arrays) == 1 else name)
                if not isinstance(found.get(member), zarr.Array):
                    listed = ", ".join(map(repr, arrays)) or "none"
                    raise InvalidArgument(f"{str(path)!r} has no array {member!r}; it has {listed}")
                path /= member
                # By its own metadata, which `files` lists, and not by the group's copy of that.
                found = zarr.open_array(path, mode="r")
            elif member:
                raise InvalidArgument(f"{str(path)!r} is one array, so it has no part {member!r}")
        except (ValueError, TypeError, KeyError) as error:
            raise InvalidArgument(f"cannot read {str(path)!r} as Zarr: {error}") from error
        self.path, self.selection, self._array, self._axis = path, "", found, axis
        self.rows = _rows_of(path, found.shape, axis)

    def files(self) -> Iterable[Path]:
        array = self._array
        sizes = zip(array.shape, array.shards or array.chunks, strict=True)
        grid = itertools.product(*(range(-(-size // max(step, 1))) for size, step in sizes))
        keys = itertools.chain(_ZARR_MARKERS, map(array.metadata.encode_chunk_key, grid))
        return (self.path / key for key in keys)

    def blocks(self, start: int) -> Iterator[Array]:
        """Whole chunks, so that none is decoded twice."""
        chunk = self._array.chunks[self._axis]
        wanted = BLOCK_BYTES * self.rows // max(self._array.size * self._array.dtype.itemsize, 1)
        step = max(1, wanted // chunk) * chunk
        for first in range(start - start % step, max(self.rows, 1), step):
            try:
                block = self._array[along(self._axis, max(first, start), first + step)]
            except (ValueError, RuntimeError) as error:
                where = f"{str(self.path)!r} from row {first}"
                raise InvalidArgument(f"cannot read {where}: {error}") from error
            yield np.moveaxis(block, self._axis, 0)


def in_batches(name: str, blocks: Iterable[Array], size: int) -> Iterator[Array]:
    """Regroup blocks into batches of `size` rows. An empty data set gives one empty batch."""
    held: Array | None = None
    given = False
    for block in blocks:
        if held is not None and len(held):
            if held.shape[1:] != block.shape[1:]:
                shapes = f"{list(held.shape[1:])} and {list(block.shape[1:])}"
                raise InvalidArgument(f"the rows of input {name!r} have the shapes {shapes}")
            block = np.concatenate([held, block])
        whole = len(block) - len(block) % size
        for first in range(0, whole, size):
            given = True
            yield block[first : first + size]
        held = block[whole:]
    if held is not None and (len(held) or not given):
        yield held

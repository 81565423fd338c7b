"""Read rows from .npy, .npz and Zarr. Each array is a table of one column."""

from __future__ import annotations

import itertools
import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from flowrt.datasets.common import BLOCK_BYTES, along, require
from flowrt.datasets.tables.layout import Block, Layout
from flowrt.datasets.tables.storage import File
from flowrt.errors import InvalidArgument
from flowrt_kernels.dtypes import Array, DType
from flowrt_kernels.interrupts import import_whole

ZARR_MARKERS = ("zarr.json", ".zarray", ".zgroup")


def is_zarr(root: File) -> bool:
    # Over HTTP, `isdir` would download a file to look for links in it.
    folder = ".zarr" in root.suffixes or not root.fs.isfile(root.path)
    return folder and any(root.fs.isfile(root.child(marker).path) for marker in ZARR_MARKERS)


@contextmanager
def _reading(file: File, kind: str) -> Iterator[None]:
    try:
        yield
    except (
        *(ValueError, TypeError, KeyError, RuntimeError, EOFError),
        *(zipfile.BadZipFile, zlib.error),
    ) as error:
        raise InvalidArgument(f"cannot read {file.name!r} as {kind}: {error}") from error


def _rows_of(file: File, shape: tuple[int, ...], axis: int) -> int:
    if len(shape) <= axis:
        raise InvalidArgument(f"{file.name!r} has shape {list(shape)}, with no axis {axis} of rows")
    return shape[axis]


def npz_members(file: File) -> list[str]:
    with _reading(file, ".npz"), file.open() as stream, zipfile.ZipFile(stream) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def read_npy(file: File, member: str = "") -> Array:
    with Npy(member).opened(file) as stream:
        return np.asarray(np.lib.format.read_array(stream))


@dataclass(frozen=True)
class Npy:
    member: str = ""
    """The array's name in an .npz file, or "" for an .npy file."""
    axis: int = 0

    @contextmanager
    def opened(self, file: File) -> Iterator[IO[bytes]]:
        kind = ".npz" if self.member else ".npy"
        if not self.member and file.suffixes[-1:] != [kind]:
            kind += " (a table's name must end in .parquet, .csv, .tsv or .jsonl)"
        with _reading(file, kind), ExitStack() as stack:
            stream = stack.enter_context(file.open())
            if self.member:
                archive = stack.enter_context(zipfile.ZipFile(stream))
                stream = stack.enter_context(archive.open(f"{self.member}.npy"))
            yield stream

    def scan(self, file: File) -> Layout:
        with self.opened(file) as stream:
            shape, _, dtype = _header(stream)
            needed = stream.tell() + math.prod(shape) * dtype.itemsize
            if not self.member and file.size is not None and file.size < needed:
                raise ValueError(f"it is cut short: it has {file.size:,} of {needed:,} bytes")
        rows = _rows_of(file, shape, self.axis)
        return Layout(file, rows, (self.member,), (0,) if self.member else range(max(rows, 1)))

    def read(
        self, layout: Layout, start: int, stop: int, types: Mapping[str, Any]
    ) -> Iterator[Block]:
        file = layout.file
        with self.opened(file) as stream:
            shape, is_fortran, dtype = _header(stream)
            offset = stream.tell()
            step = max(1, BLOCK_BYTES * layout.rows // max(math.prod(shape) * dtype.itemsize, 1))
            for first in range(start, max(stop, 1), step):
                last = min(first + step, stop)
                if file.is_local and not self.member:
                    # Map the file again for each block, so that pages read do not stay resident.
                    mapped = np.lib.format.open_memmap(file.path, "r")
                    block = np.array(mapped[along(self.axis, first, last)])
                elif is_fortran:
                    axis = len(shape) - 1 - self.axis
                    block = _slab(stream, offset, shape[::-1], dtype, axis, first, last).T
                else:
                    block = _slab(stream, offset, shape, dtype, self.axis, first, last)
                yield Block(first, last - first, {self.member: np.moveaxis(block, self.axis, 0)})


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, DType]:
    npy = np.lib.format
    is_short = npy.read_magic(stream) == (1, 0)
    header = (npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0)(stream)
    if header[2].hasobject:
        raise ValueError("it holds pickled objects; save numbers, or text with .astype(str)")
    return header


def _slab(
    stream: IO[bytes],
    offset: int,
    shape: tuple[int, ...],
    dtype: DType,
    axis: int,
    start: int,
    stop: int,
) -> Array:
    """`start:stop` along one axis of the C-ordered array that begins at `offset`."""
    row_bytes = math.prod(shape[axis + 1 :]) * dtype.itemsize
    content = bytearray()
    for outer in range(math.prod(shape[:axis])):
        stream.seek(offset + (outer * shape[axis] + start) * row_bytes)
        content += stream.read((stop - start) * row_bytes)
    return np.frombuffer(content, dtype).reshape(*shape[:axis], stop - start, *shape[axis + 1 :])


def _open_zarr(root: File) -> Any:
    zarr = require("zarr", "Zarr")
    with _reading(root, "Zarr"):
        if root.is_local:
            return zarr.open(zarr.storage.LocalStore(root.path, read_only=True), mode="r")
        store = import_whole("zarr.storage").FsspecStore
        mapper = root.fs.get_mapper(root.path)
        return zarr.open(store.from_mapper(mapper, read_only=True), mode="r")


def zarr_members(root: File) -> list[str] | None:
    """The arrays of a group, or None if `root` is itself an array."""
    found = _open_zarr(root)
    with _reading(root, "Zarr"):
        return sorted(found.array_keys()) if hasattr(found, "array_keys") else None


def zarr_keys(root: File) -> Iterator[str]:
    """Every file that reading the array may open. Empty chunks have none."""
    array = _open_zarr(root)
    sizes = zip(array.shape, array.shards or array.chunks, strict=True)
    grid = itertools.product(*(range(-(-size // max(step, 1))) for size, step in sizes))
    return itertools.chain(ZARR_MARKERS, map(array.metadata.encode_chunk_key, grid))


@dataclass(frozen=True)
class Zarr:
    member: str = ""
    axis: int = 0

    def scan(self, file: File) -> Layout:
        array = _open_zarr(file)
        if not hasattr(array, "shape"):
            raise InvalidArgument(f"{file.name!r} is a group, not an array")
        rows = _rows_of(file, array.shape, self.axis)
        starts = range(0, max(rows, 1), max(array.chunks[self.axis], 1))
        return Layout(file, rows, (self.member,), starts)

    def read(
        self, layout: Layout, start: int, stop: int, types: Mapping[str, Any]
    ) -> Iterator[Block]:
        """Whole chunks, so that none is decoded twice."""
        array = _open_zarr(layout.file)
        chunk = max(array.chunks[self.axis], 1)
        wanted = BLOCK_BYTES * layout.rows // max(array.size * array.dtype.itemsize, 1)
        step = max(1, wanted // chunk) * chunk
        for edge in range(start - start % chunk, max(stop, 1), step):
            first, last = max(edge, start), min(edge + step, stop)
            with _reading(layout.file, f"Zarr from row {first}"):
                block = array[along(self.axis, first, last)]
            yield Block(first, last - first, {self.member: np.moveaxis(block, self.axis, 0)})

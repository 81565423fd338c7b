"""Byte ranges in memory or in a file, from which weights are read lazily.

Files are read, never mapped: overwriting a mapped file would change the weights under a running
session, or kill the process.
"""

import io
import os
import stat
import uuid
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from flowrt.errors import Fail, NoSuchFile
from flowrt.formats.limits import MAX_HELD_FILES
from flowrt_kernels.dtypes import Array


class MemoryBytes:
    def __init__(self, content: bytes) -> None:
        self.key = uuid.uuid4().hex
        self.size = len(content)
        self._content = content

    def stream(self) -> BinaryIO:
        return io.BytesIO(self._content)

    def read(self, offset: int, length: int) -> Array:
        return np.frombuffer(self._content, np.uint8, length, offset)


class FileBytes:
    """A file as it was when opened. Reads share no file position, so threads and forks are safe."""

    def __init__(self, path: Path) -> None:
        self.key = uuid.uuid4().hex
        self._path = path.resolve()
        self._held: int | None = None
        self.ahead: dict[int, Callable[[], Array | None]] = {}
        """By offset, what gives the bytes if `ReadAhead` has read them."""
        with self._path.open("rb") as file:
            self._status = os.fstat(file.fileno())
            # On Windows, nobody could delete or replace a file that is held open.
            if os.name != "nt" and len(_holding_descriptors) < MAX_HELD_FILES:
                self._held = os.dup(file.fileno())
                weakref.finalize(self, os.close, self._held)
                _holding_descriptors.add(self)
        self.size = self._status.st_size

    def stream(self) -> BinaryIO:
        file = self._path.open("rb")
        if not self._unchanged(file.fileno()):
            file.close()
            raise Fail(f"{str(self._path)!r} changed while the model was being loaded; try again")
        return file

    def read(self, offset: int, length: int) -> Array:
        take = self.ahead.pop(offset, None)
        if take and (content := take()) is not None and len(content) == length:
            return content
        return self.read_into(np.empty(length, np.uint8), offset)

    def read_into(self, content: Array, offset: int) -> Array:
        try:
            intact = self._read_by_name(content, offset) or self._read_held(content, offset)
        except OSError as error:
            raise Fail(f"cannot read weights from {str(self._path)!r}: {error}") from error
        if not intact:
            raise Fail(
                f"{str(self._path)!r} has changed or gone since the model was loaded, and its "
                "weights are read when needed; make a new session, or load the model from bytes"
            )
        return content

    def _read_by_name(self, content: Array, offset: int) -> bool:
        if not os.access(self._path, os.R_OK) or not self._path.is_file():
            return False
        with self._path.open("rb") as file:
            file.seek(offset)
            count = file.readinto(content.data)
            return count == len(content) and self._unchanged(file.fileno())

    def _read_held(self, content: Array, offset: int) -> bool:
        """Read through the open descriptor, as the file was deleted, moved or replaced."""
        if self._held is None:
            return False
        done = 0
        while done < len(content):
            count = os.preadv(self._held, [content[done:].data], offset + done)
            if not count:
                return False
            done += count
        return self._unchanged(self._held)

    def _unchanged(self, descriptor: int) -> bool:
        now, then = os.fstat(descriptor), self._status
        same_file = os.path.samestat(now, then)
        return same_file and (now.st_size, now.st_mtime_ns) == (then.st_size, then.st_mtime_ns)


Bytes = MemoryBytes | FileBytes
_holding_descriptors: weakref.WeakSet[FileBytes] = weakref.WeakSet()


@dataclass(frozen=True)
class Extent:
    source: Bytes
    offset: int
    length: int

    @property
    def key(self) -> str:
        return f"{self.source.key}:{self.offset}"

    def read(self) -> Array:
        return self.source.read(self.offset, self.length)


def open_file(path: Path, role: str, *, copy_up_to: int) -> Bytes:
    """A small file is copied into memory, so that later changes to it have no effect."""
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            models = sorted(found.name for found in path.glob("*.onnx"))[:5]
            hint = f"; name a file in it, such as {', '.join(map(repr, models))}" if models else ""
            raise NoSuchFile(f"{role} {str(path)!r} is a folder{hint}")
        if not stat.S_ISREG(status.st_mode):
            raise NoSuchFile(f"{role} {str(path)!r} is not a regular file")
        return MemoryBytes(path.read_bytes()) if status.st_size <= copy_up_to else FileBytes(path)
    except (FileNotFoundError, NotADirectoryError):
        raise NoSuchFile(f"{role} {str(path)!r} does not exist") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise Fail(f"cannot open {role} {str(path)[:300]!r}: {reason}") from error

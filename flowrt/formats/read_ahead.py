"""Read a model's first weights on another core, while Python builds and rewrites its graph."""

import mmap
import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import Self

import numpy as np

from flowrt.errors import Fail
from flowrt.formats.extents import Extent, FileBytes
from flowrt_kernels.dtypes import Array

# About what can be read in that time. A weight that nobody takes is held until the end.
_MOST_BYTES = 2**27
_LEAST_BYTES = 2**18


class _Read:
    def __init__(self, source: FileBytes, offset: int, length: int) -> None:
        self.source, self.offset = source, offset
        self._lock = threading.Lock()
        # Freed pages go back to the system. In the heap, they would stay as holes between weights.
        pages = mmap.mmap(-1, length, access=mmap.ACCESS_COPY)
        self._content: Array | None = np.frombuffer(pages, np.uint8)
        self._is_filled = False

    def fill(self) -> None:
        # Whoever needs the weight reads it again, and so reports the error.
        with self._lock, suppress(Fail):
            if self._content is not None:
                self.source.read_into(self._content, self.offset)
                self._is_filled = True

    def take(self) -> Array | None:
        """Waits if it is being read, and gives None if that has not begun."""
        with self._lock:
            content, self._content = self._content, None
        return content if self._is_filled else None


class ReadAhead:
    """A context that drops, at its end, whatever was read and not used."""

    def __init__(self, *, enabled: bool) -> None:
        self._room = _MOST_BYTES if enabled else 0
        self._reads: list[_Read] = []
        self._queue: SimpleQueue[_Read | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="flowrt-read", daemon=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._queue.put(None)
        for read in self._reads:
            read.source.ahead.pop(read.offset, None)
            read.take()
        if self._thread.is_alive():
            self._thread.join()

    def add(self, extent: Extent | None) -> Extent | None:
        """Returns its argument."""
        if not extent or not isinstance(source := extent.source, FileBytes):
            return extent
        if _LEAST_BYTES <= extent.length <= self._room and extent.offset not in source.ahead:
            with suppress(OSError, RuntimeError):  # There is no memory or no thread to spare.
                read = _Read(source, extent.offset, extent.length)
                if not self._reads:
                    self._thread.start()
                self._room -= extent.length
                self._reads.append(read)
                source.ahead[extent.offset] = read.take
                self._queue.put(read)
        return extent

    def _serve(self) -> None:
        while read := self._queue.get():
            read.fill()

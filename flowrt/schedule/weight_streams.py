"""Move a pickled value's weights in pieces, so that neither end holds them all in memory."""

import math
import pickle
import tempfile
import threading
import uuid
import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from flowrt.graph import Weight
from flowrt.schedule import serialization
from flowrt_kernels.dtypes import STRING, Array, DType
from flowrt_kernels.specs import MAX_CONTENT


class Piece(NamedTuple):
    key: str
    total: int
    offset: int
    content: bytes


class WeightStream:
    """A pickled value, with its large weights set aside."""

    def __init__(self, value: object) -> None:
        self.key = uuid.uuid4().hex
        self._weights: dict[str, Weight] = {}
        payload = serialization.dumps(value, self._set_aside)
        self._header = pickle.dumps((payload, {k: w.nbytes for k, w in self._weights.items()}))

    def parts(self, keys: Sequence[str], size: int) -> Iterator[list[Piece]]:
        """These weights, read one at a time, in parts of `size`. `self.key` names the pickle."""
        part: list[Piece] = []
        room = size
        for key in keys:
            weight, sent = self._weights.get(key), 0
            content = weight.read().reshape(-1).view(np.uint8).data if weight else self._header
            while sent < len(content):
                part.append(Piece(key, len(content), sent, bytes(content[sent : sent + room])))
                sent, room = sent + len(part[-1].content), room - len(part[-1].content)
                if not room:
                    yield part
                    part, room = [], size
        if part:
            yield part

    def _set_aside(self, item: object) -> object:
        if not isinstance(item, Weight) or item.size <= MAX_CONTENT or item.dtype == STRING:
            return None
        if item.quantized:  # It is pickled as its codes, which are set aside in turn.
            return None
        self._weights[item.key] = item
        return item.key, item.dtype, item.shape


class WeightFile:
    """Unpacked weights lie in a nameless file, so that memory holds only their packed form."""

    def __init__(self, folder: str) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._starts: dict[str, int] = {}
        self._end = 0
        self.complete: dict[str, int] = {}
        """The size of each key that has arrived in full."""

    def write(self, piece: Piece) -> None:
        with self._lock:
            if piece.key not in self._starts:
                self._starts[piece.key], self._end = self._end, self._end + piece.total
            self._file.seek(self._starts[piece.key] + piece.offset)
            self._file.write(piece.content)
            if piece.offset + len(piece.content) == piece.total:
                self.complete[piece.key] = piece.total

    def read(self, key: str, dtype: DType, start: int, stop: int) -> Array:
        """A range of the flat elements."""
        array = np.empty(stop - start, dtype)
        with self._lock:
            self._file.seek(self._starts[key] + start * dtype.itemsize)
            self._file.readinto(array.view(np.uint8).data)
        return array

    def header(self, key: str) -> tuple[bytes, dict[str, int]]:
        """A stream's pickle, and the bytes of each weight that it needs."""
        content = self.read(key, np.dtype(np.uint8), 0, self.complete[key])
        payload, sizes = pickle.loads(content.data)
        return payload, sizes

    def weight(self, identity: tuple[str, DType, tuple[int, ...]]) -> Weight:
        key, dtype, shape = identity
        read = partial(self.read, key, dtype)
        return Weight(*identity, lambda: read(0, math.prod(shape)).reshape(shape), load_range=read)

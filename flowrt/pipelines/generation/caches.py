"""Where the keys and values of running sequences are kept."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from flowrt.api.session import InferenceSession
from flowrt.pipelines.generation.names import LOGITS, NEW_PAGES, PAGES, STARTS, TABLES, present_name
from flowrt_kernels.dtypes import Array, DType
from flowrt_kernels.ops.internal.paged_attention import PAGE, keys_and_values
from flowrt_kernels.simd.runtime.memory import aligned

# Memory is only committed as it is written, but each larger buffer needs new recordings.
_FIRST_PAGES, _FIRST_BYTES = 64, 2**28


@dataclass(eq=False)
class Slot:
    """One sequence's part of a cache."""

    tokens: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    past: dict[str, Array] = field(default_factory=dict)
    encoded: dict[str, Array] = field(default_factory=dict)
    """What the decoder reads of the encoder's result."""


class Cache(Protocol):
    def run(self, slots: Sequence[Slot], feeds: dict[str, Array], added: int) -> Array:
        """Run the decoder on `added` new tokens for each slot, and give the logits."""

    def store(self, slot: Slot, presents: Mapping[str, Array], count: int) -> None:
        """Take the keys and values that another graph gave for a slot's first `count` tokens."""

    def fork(self, source: Slot, count: int) -> Slot:
        """A new slot with the first `count` tokens of another."""

    def release(self, slot: Slot) -> None: ...

    def has_room(self, slots: Sequence[Slot], added: int) -> bool:
        """Whether the slots can grow without taking more memory."""


@dataclass(frozen=True)
class Layer:
    """One attention's part of each page, which stands for the inputs `keys` and `values`."""

    keys: str
    values: str
    offset: int
    heads: int
    depth: int
    width: int

    @property
    def end(self) -> int:
        return self.offset + self.heads * (self.depth + self.width) * PAGE


class PagedCache:
    """One buffer, written in place. Sequences share the full pages of a common prefix."""

    def __init__(self, session: InferenceSession, layers: Sequence[Layer]) -> None:
        self._session, self._layers = session, layers
        self._pages: Array = np.empty((0, layers[-1].end), np.float32)
        self._free: list[int] = []
        self._users = Counter[int]()

    def run(self, slots: Sequence[Slot], feeds: dict[str, Array], added: int) -> Array:
        for slot in slots:
            self._reserve(slot, len(slot.tokens) + added)
        # Each length of table is a new recording, so only powers of two are used.
        length = 1 << (max(len(slot.pages) for slot in slots) - 1).bit_length()
        tables = np.array([slot.pages + [0] * (length - len(slot.pages)) for slot in slots], "i8")
        starts = np.array([len(slot.tokens) for slot in slots], np.int64)
        feeds = feeds | {PAGES: self._pages, TABLES: tables, STARTS: starts}
        logits, self._pages = self._session._run(None, feeds, None, {NEW_PAGES: self._pages})
        return np.asarray(logits)

    def store(self, slot: Slot, presents: Mapping[str, Array], count: int) -> None:
        self._reserve(slot, count)
        index, place = np.divmod(np.arange(count), PAGE)
        page = np.array(slot.pages)[index]
        for layer in self._layers:
            sizes = layer.heads, layer.depth, layer.width
            keys, values = keys_and_values(self._pages, layer.offset, *sizes)
            keys[page, :, :, place] = presents[present_name(layer.keys)][0].swapaxes(0, 1)
            values[page, :, place] = presents[present_name(layer.values)][0].swapaxes(0, 1)

    def fork(self, source: Slot, count: int) -> Slot:
        shared = source.pages[: count // PAGE]
        own = [self._take()] if count % PAGE else []
        self._users.update(shared)
        if own:
            self._pages[own[0]] = self._pages[source.pages[len(shared)]]
        return Slot(source.tokens[:count], shared + own)

    def release(self, slot: Slot) -> None:
        self._users.subtract(slot.pages)
        self._free += [page for page in reversed(slot.pages) if not self._users[page]]

    def has_room(self, slots: Sequence[Slot], added: int) -> bool:
        needed = sum(-(-(len(slot.tokens) + added) // PAGE) - len(slot.pages) for slot in slots)
        return needed <= len(self._free)

    def _reserve(self, slot: Slot, count: int) -> None:
        while len(slot.pages) * PAGE < count:
            slot.pages.append(self._take())

    def _take(self) -> int:
        if not self._free:
            self._grow()
        page = self._free.pop()
        self._users[page] = 1
        return page

    def _grow(self) -> None:
        count, size = self._pages.shape
        capacity = 2 * count or min(_FIRST_PAGES, -(-_FIRST_BYTES // (4 * size)))
        grown = aligned(capacity * size).reshape(capacity, size)
        grown[:count] = self._pages
        self._pages = grown
        self._free += reversed(range(count, capacity))


@dataclass(frozen=True)
class Past:
    """An input that an output of the previous run feeds."""

    dtype: DType
    empty_shape: tuple[int, ...]
    """For one sequence, before its first token."""
    axis: int | None
    """Where the tokens lie. None is a state of one size, which cannot be cut back to a prefix."""


class CopiedCache:
    """For any decoder as it was exported: each run takes the whole past and gives a longer one."""

    def __init__(self, session: InferenceSession, pasts: Mapping[str, Past]) -> None:
        self._session, self._pasts = session, pasts

    def run(self, slots: Sequence[Slot], feeds: dict[str, Array], added: int) -> Array:
        for name, past in self._pasts.items():
            empty = np.zeros(past.empty_shape, past.dtype)
            feeds[name] = stack([slot.past.get(name, empty) for slot in slots], on_left=True)
        logits, *presents = self._session.run([LOGITS, *map(present_name, self._pasts)], feeds)
        longest = max(len(slot.tokens) for slot in slots)
        for (name, past), present in zip(self._pasts.items(), presents, strict=True):
            for row, slot in enumerate(slots):
                own = slice(longest - len(slot.tokens), None)
                slot.past[name] = _cut(present[row : row + 1], past.axis, own)
        return np.asarray(logits)

    def store(self, slot: Slot, presents: Mapping[str, Array], count: int) -> None:
        slot.past = {name: presents[present_name(name)] for name in self._pasts}

    def fork(self, source: Slot, count: int) -> Slot:
        past = {n: _cut(x, self._pasts[n].axis, slice(count)) for n, x in source.past.items()}
        return Slot(source.tokens[:count], past=past)

    def release(self, slot: Slot) -> None:
        slot.past.clear()

    def has_room(self, slots: Sequence[Slot], added: int) -> bool:
        return False


def _cut(x: Array, axis: int | None, part: slice) -> Array:
    return x if axis is None else x[(slice(None),) * axis + (part,)]


def stack(rows: Sequence[Array], on_left: bool = False) -> Array:
    """Join arrays of one row each, padding the shorter ones with zeros."""
    if len(rows) == 1:
        return rows[0]
    shape = [max(sizes) for sizes in zip(*(row.shape[1:] for row in rows), strict=True)]
    joined = np.zeros((len(rows), *shape), rows[0].dtype)
    for target, row in zip(joined, rows, strict=True):
        sizes = zip(row.shape[1:], shape, strict=True)
        target[tuple(slice(full - n, full) if on_left else slice(n) for n, full in sizes)] = row[0]
    return joined

"""A cache with a budget, for results whose number or size depends on what a model is fed."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

from flowrt_kernels.locks import ForkSafeLock

_Value = TypeVar("_Value")


class BoundedCache(Generic[_Value]):
    """Drops the least recently used values when their sizes add up to more than `budget`.

    The newest value always stays, however large. Any number of threads may use the cache.
    """

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._entries: OrderedDict[Hashable, tuple[_Value, int]] = OrderedDict()
        self._lock = ForkSafeLock()
        self.size = 0

    def get(self, key: Hashable) -> _Value | None:
        try:
            self._entries.move_to_end(key)
            return self._entries[key][0]
        except KeyError:
            return None

    def put(self, key: Hashable, value: _Value, size: int = 1) -> _Value:
        with self._lock:
            self.size += size - self._entries.pop(key, (value, 0))[1]
            while self.size > self._budget and self._entries:
                self.size -= self._entries.popitem(last=False)[1][1]
            self._entries[key] = value, size
        return value

    def discard(self, key: Hashable) -> None:
        with self._lock:
            self.size -= self._entries.pop(key, (None, 0))[1]

    def __len__(self) -> int:
        return len(self._entries)

"""A cache with a budget, for results whose number or size depends on what a model is fed."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from flowrt_kernels.locks import ForkSafeLock

_Value = TypeVar("_Value")


class BoundedCache(Generic[_Value]):
    """Drops the least recently used values when their sizes add up to more than `budget`.

    The newest value always stays, however large. Any number of threads may use the cache.
    """

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._values: OrderedDict[Hashable, _Value] = OrderedDict()
        self._sizes: dict[Hashable, int] = {}
        self._lock = ForkSafeLock()
        self.size = 0
        self.peek: Callable[[Hashable], _Value | None] = self._values.get
        """As `get`, but it does not count as a use. It is several times quicker."""

    def get(self, key: Hashable) -> _Value | None:
        try:
            self._values.move_to_end(key)
            return self._values[key]
        except KeyError:
            return None

    def put(self, key: Hashable, value: _Value, size: int = 1) -> _Value:
        with self._lock:
            self.discard(key)
            while self.size + size > self._budget and self._values:
                self.size -= self._sizes.pop(self._values.popitem(last=False)[0], 0)
            self._sizes[key], self._values[key], self.size = size, value, self.size + size
        return value

    def discard(self, key: Hashable) -> None:
        with self._lock:
            self._values.pop(key, None)
            self.size -= self._sizes.pop(key, 0)

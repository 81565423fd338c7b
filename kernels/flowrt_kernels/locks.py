"""Locks that a forked child can take, whatever the parent's other threads were doing.

Every fork hook of both packages is registered here.
"""

import logging  # noqa: F401  # See `hold_across_fork`.
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

_Result = TypeVar("_Result")


def after_fork(reset: Callable[[], object]) -> None:
    """Call `reset` in every forked child, which has none of its parent's other threads."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


def hold_across_fork(lock: "threading.RLock") -> None:
    """Make `fork` wait for this lock, which guards work that a child could not take over.

    Later hooks run first, so `fork` waits here before it takes the lock of `logging`, which the
    holder may need.
    """
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )


class ForkSafeLock:
    """Re-entrant. What it guards must stay usable if a holder vanishes part of the way through."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _all_locks.add(self)

    # `with` gets the C methods. In a Python method, Ctrl-C could arrive before the release.
    @property
    def __enter__(self) -> Callable[[], object]:
        return self._lock.__enter__

    @property
    def __exit__(self) -> Callable[..., None]:
        return self._lock.__exit__


_all_locks: weakref.WeakSet[ForkSafeLock] = weakref.WeakSet()


def _renew_all() -> None:
    for lock in _all_locks:
        lock._lock = threading.RLock()


after_fork(_renew_all)


class cached_property(Generic[_Result]):
    """`functools.cached_property` without its lock. A race only does the work twice.

    In Python 3.11 that lock is one for the whole class. It would make sessions wait for each other,
    and a child forked while it is held would wait for ever.
    """

    def __init__(self, method: Callable[[Any], _Result]) -> None:
        self._method = method
        self.__doc__ = method.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> _Result:
        if instance is None:
            return self  # type: ignore[return-value]
        known: dict[str, _Result] = vars(instance)
        return known.setdefault(self._method.__name__, self._method(instance))

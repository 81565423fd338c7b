"""Locks that a forked child can take, whatever the parent's other threads were doing.

Every fork hook of both packages is registered here.
"""

import functools
import logging  # noqa: F401  # Its fork hook must be registered before ours.
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

_Result = TypeVar("_Result")


def after_fork(reset: Callable[[], object]) -> None:
    """Call `reset` in every forked child, which has none of its parent's other threads."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


import_lock = threading.RLock()
"""Held by imports and compiles, which a child could not finish. `fork` waits for it."""

_this_thread = threading.local()
_kernel_locks: "weakref.WeakSet[threading.RLock]" = weakref.WeakSet()
_forking = threading.RLock()
_held_for_fork: "list[threading.RLock]" = []


def kernel_lock() -> "threading.RLock":
    """This thread's lock to hold while it may call BLAS. `fork` waits for those of all threads.

    OpenBLAS stops its threads before a fork, and hangs if they are busy with a product.
    """
    if _held_for_fork:
        time.sleep(0.001)  # Locks are not fair, so a busy thread must let the fork take its turn.
    try:
        lock: threading.RLock = _this_thread.kernel_lock
    except AttributeError:
        with _forking:
            lock = _this_thread.kernel_lock = threading.RLock()
            _kernel_locks.add(lock)
    return lock


def _before_fork() -> None:
    _hold(_forking)
    # A kernel may need an import, so the kernels come first.
    for lock in [*_kernel_locks, import_lock]:
        _hold(lock)


def _hold(lock: "threading.RLock") -> None:
    lock.acquire()
    _held_for_fork.append(lock)


def _release_after_fork() -> None:
    # Emptied first, since another fork may begin as soon as `_forking` is free.
    held, _held_for_fork[:] = _held_for_fork[::-1], []
    for lock in held:
        lock.release()


# Later hooks run first. So this one waits before `logging` takes its lock, which a compile needs.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_release_after_fork,
        after_in_child=_release_after_fork,
    )


class ForkSafeLock:
    """Re-entrant, and reset in a forked child. What it guards must be usable half updated."""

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


def renew_cached_properties(*classes: type) -> None:
    """Give each `functools.cached_property` of a library's classes a new lock, if it has one."""
    for owner in classes:
        for member in vars(owner).values():
            if isinstance(member, functools.cached_property) and "lock" in vars(member):
                vars(member)["lock"] = threading.RLock()


class cached_property(Generic[_Result]):
    """`functools.cached_property` without its lock. A race only does the work twice.

    In Python 3.11 that lock is one for the whole class. It would make sessions wait for each other,
    and a child forked while it is held would wait for ever.
    """

    def __init__(self, method: Callable[[Any], _Result]) -> None:
        self.func = method
        self.__doc__ = method.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> _Result:
        if instance is None:
            return self  # type: ignore[return-value]
        known: dict[str, _Result] = vars(instance)
        return known.setdefault(self.func.__name__, self.func(instance))

"""Limit BLAS's threads while programs run, and give the user's setting back afterwards."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from flowrt_kernels.interrupts import uninterrupted
from flowrt_kernels.locks import ForkSafeLock, after_fork

Result = TypeVar("Result")

_lock = ForkSafeLock()
_runs: set[object] = set()
# Each BLAS library with the thread count that the user had set. Empty while nothing runs.
_users_counts: list[tuple[Any, int]] = []


def with_blas_threads(threads: int, work: Callable[..., Result], *arguments: Any) -> Result:
    """The setting is usually one for the process, so concurrent runs get one thread each.

    This is no context manager, because Ctrl-C can arrive before the first line of an `__exit__`.
    """
    run, libraries = object(), _libraries()
    try:
        with _lock:
            _runs.add(run)
            if not _users_counts:
                _users_counts[:] = [(library, library.num_threads) for library in libraries]
            for library, count in _users_counts:
                _set_threads(library, min(threads, count) if len(_runs) == 1 else 1)
        return work(*arguments)
    finally:
        try:
            _leave(run)
        except BaseException:  # Ctrl-C cut it short.
            _leave(run)
            raise


def _leave(run: object) -> None:
    with _lock:
        _runs.discard(run)
        for library, count in _users_counts:
            if not _runs or _is_per_thread(library):
                _set_threads(library, count)
        if not _runs:
            _users_counts.clear()


def _set_threads(library: Any, count: int) -> None:
    """In threadpoolctl 3.8, OpenBLAS's public setter obeys only the first thread that calls it.

    One shard would set the limit and another fail to lift it, and the user's calls would be lost.
    """
    getattr(library, "_real_set_num_threads", library.set_num_threads)(count)


def _is_per_thread(library: Any) -> bool:
    """Whether each thread may have a setting of its own, which no other can restore."""
    return library.internal_api == "mkl" or getattr(library, "threading_layer", "") == "openmp"


@cache
def _libraries() -> list[Any]:
    def find() -> list[Any]:
        from threadpoolctl import ThreadpoolController

        return list(ThreadpoolController().select(user_api="blas").lib_controllers)

    # The search holds the dynamic loader's lock, and runs in callbacks that would swallow Ctrl-C.
    return uninterrupted(find)


def _forget_runs() -> None:
    """The parent's runs do not go on in the child."""
    _runs.clear()
    _leave(None)


after_fork(_forget_runs)

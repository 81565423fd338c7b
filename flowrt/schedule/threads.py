"""The process's one thread budget, from which every run of every session borrows.

A run never waits for threads. It always has its caller's, and takes more only while they are free.
"""

import sys
from collections.abc import Callable
from functools import cache
from threading import get_ident
from typing import Any

from flowrt_kernels.cores import available_cores, requested_threads
from flowrt_kernels.locks import after_fork

# How many threads each run under way keeps busy, by its caller's identity.
_borrowed: dict[int, int] = {}


@cache
def _limits() -> tuple[int, int]:
    cores = available_cores()
    return cores, min(cores, requested_threads() or cores)


def review_budget() -> None:
    """Read the process's limits again."""
    _limits.cache_clear()


def current_worker() -> Any:
    """The Dask worker whose task this thread is running, or None."""
    # A process that has not imported `distributed` is no worker, and need not pay for the import.
    get_worker = getattr(sys.modules.get("distributed"), "get_worker", None)
    try:
        return get_worker and get_worker()
    except ValueError:
        return None


def task_cancelled() -> Callable[[], bool] | None:
    """Inside a Dask worker's task: a function that tells whether nobody wants it any more."""
    if (worker := current_worker()) is None:
        return None
    task = worker.state.tasks.get(worker.get_current_task())
    return lambda: task is not None and task.state == "cancelled"


def default_thread_count() -> int:
    """In a Dask worker, use the worker's thread count: Dask sets OMP_NUM_THREADS to 1 there."""
    worker = current_worker() if "distributed" in sys.modules else None
    return _limits()[1] if worker is None else min(_limits()[0], int(worker.state.nthreads))


def borrow_threads(wanted: int) -> int:
    """How many threads the calling thread's run may use, until `return_threads`. 0 asks for all."""
    granted = wanted or default_thread_count()
    if _borrowed:
        free = max(granted, default_thread_count()) - sum(_borrowed.copy().values())
        granted = max(1, min(granted, free))
    _borrowed[get_ident()] = granted
    return granted


def return_threads() -> None:
    _borrowed.pop(get_ident(), None)


after_fork(_borrowed.clear)
after_fork(review_budget)

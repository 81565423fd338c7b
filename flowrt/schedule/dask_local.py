"""Dask's local schedulers, always named, since a bare `compute` takes any active Client."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from flowrt.schedule.pool import Pool
from flowrt.schedule.shutdown import import_dask
from flowrt_kernels.locks import after_fork

LOCAL_SCHEDULERS = ("threads", "synchronous")

# The budget decides how many threads work. This is a backstop.
_MAX_THREADS = 1024

# Dask's own pool hangs in a forked child, whose copy of it has no threads.
_pool = Pool("flowrt-task", _MAX_THREADS)
after_fork(_pool.reset)


class TaskGroup:
    """The tasks of one run. None outlives `compute`, provided that they watch `stopped`."""

    def __init__(self) -> None:
        self.stopped = False
        self._running: list[threading.Lock] = []

    def compute(
        self, scheduler: str, graph: Mapping[str, Any], keys: list[Any], threads: int
    ) -> Sequence[Sequence[Any]]:
        """At most `threads` tasks run at a time."""
        local = import_dask("dask.local")
        results: Sequence[Sequence[Any]]
        try:
            if scheduler == "synchronous":
                results = local.get_sync(graph, keys)
            else:
                results = local.get_async(self._submit, threads, graph, keys, chunksize=1)
        except BaseException:
            self.stopped = True
            for lock in self._running:
                with lock:
                    pass
            raise
        return results

    def _submit(self, task: Callable[..., Any], *arguments: Any) -> Future[Any]:
        # Not the future, which never finishes if Ctrl-C left its own lock held.
        running = threading.Lock()
        self._running.append(running)

        def run() -> Any:
            with running:
                return None if self.stopped else task(*arguments)

        return _pool.submit(run)

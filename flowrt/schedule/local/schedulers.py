"""Dask's local schedulers, always named, since a bare `compute` takes any active Client."""

import threading
from collections.abc import Callable, Mapping, Sequence
from queue import Empty, SimpleQueue
from typing import Any

from flowrt.schedule.local.pool import Pool
from flowrt.schedule.shutdown import import_dask
from flowrt_kernels.locks import after_fork

LOCAL_SCHEDULERS = ("threads", "synchronous")

# The thread budget decides how many threads work. This is only an upper limit.
_MAX_THREADS = 1024

# A signal that went to another thread does not wake the main one, so it wakes this often to look.
_SIGNAL_SECONDS = 0.1

# Dask's own pool hangs in a forked child, whose copy of it has no threads.
_pool = Pool("flowrt-task", _MAX_THREADS)
after_fork(_pool.reset)


class TaskGroup:
    """The tasks of one run. None outlives `compute`, provided that they check `stopped`."""

    def __init__(self) -> None:
        self.stopped = False
        self._running: list[threading.Lock] = []
        self._outcomes = _Outcomes()

    def compute(
        self, scheduler: str, graph: Mapping[str, Any], keys: list[Any], threads: int
    ) -> Sequence[Sequence[Any]]:
        """At most `threads` tasks run at a time."""
        local = import_dask("dask.local")
        try:
            pool = (self._call, 1) if scheduler == "synchronous" else (self._submit, threads)
            return list(local.get_async(*pool, graph, keys, chunksize=1, pack_exception=_reraise))
        except BaseException:
            self.stopped = True
            for lock in self._running:
                with lock:
                    pass
            del self._outcomes  # The siblings' errors refer back to this group.
            raise

    def _call(self, task: Callable[..., Any], *arguments: Any) -> "_Outcomes":
        """Dask's `get_sync` would keep an error in a reference cycle: see `_reraise`."""
        self._outcomes.add(task, arguments)
        return self._outcomes

    def _submit(self, task: Callable[..., Any], *arguments: Any) -> "_Outcomes":
        running = threading.Lock()
        self._running.append(running)

        def run() -> None:
            with running:
                if not self.stopped:
                    self._outcomes.add(task, arguments)

        _pool.submit(run)
        return self._outcomes


def _reraise(error: BaseException, dumps: object) -> None:
    """Dask's default keeps the error in a reference cycle, which delays closing the back ends."""
    del error
    raise


class _Outcomes:
    """To Dask, a future that is always done, and whose result is that of the next task to finish.

    So the caller waits here. Dask's own wait can sleep through Ctrl-C, or turn it into a
    RuntimeError and leave a lock held that the tasks need.
    """

    def __init__(self) -> None:
        self._queue: SimpleQueue[Any] = SimpleQueue()

    def add(self, task: Callable[..., Any], arguments: Sequence[Any]) -> None:
        try:
            self._queue.put(task(*arguments))
        except BaseException as error:
            self._queue.put(error)

    def add_done_callback(self, callback: Callable[["_Outcomes"], object]) -> None:
        callback(self)

    def result(self) -> Any:
        while True:
            try:
                outcome = self._queue.get(timeout=_SIGNAL_SECONDS)
            except Empty:
                continue
            if not isinstance(outcome, BaseException):
                return outcome
            try:
                raise outcome
            finally:
                del outcome  # Its traceback holds this frame, and the cycle would hold the feeds.

"""The threads behind `run_async`. The process does not exit before their callbacks are made."""

import atexit
import logging
import os
import threading
from collections.abc import Callable
from typing import Any

from flowrt.schedule.local.pool import Pool
from flowrt.schedule.shutdown import when_main_returns
from flowrt_kernels.locks import after_fork
from flowrt_kernels.specs import Value

# As many as a `ThreadPoolExecutor` has, since callbacks may block.
_pool = Pool("flowrt-async", min(32, (os.cpu_count() or 1) + 4))
# For each call under way, a lock that is held until its callback has returned.
_unfinished: set[threading.Lock] = set()
_exiting = False


def in_background(
    run: Callable[[], list[Value]], callback: Callable[[list[Value], Any, str], object], data: Any
) -> None:
    finished = threading.Lock()
    finished.acquire()

    def work() -> None:
        try:
            results, problem = _outcome(run)
            callback(results, data, problem)
        except BaseException:
            logging.getLogger("flowrt").exception("a run_async callback raised")
        finally:
            _unfinished.discard(finished)
            finished.release()

    if _exiting and threading.current_thread() is threading.main_thread():
        work()  # Nothing would wait for another thread.
        return
    try:
        _unfinished.add(finished)
        _pool.submit(work)
    except BaseException:
        _unfinished.discard(finished)
        raise


def _outcome(run: Callable[[], list[Value]]) -> tuple[list[Value], str]:
    try:
        return run(), ""
    except Exception as error:
        return [], str(error) or type(error).__name__


def _wait() -> None:
    for finished in _unfinished.copy():
        with finished:
            pass


def _wait_at_exit() -> None:
    global _exiting
    _exiting = True
    _wait()


when_main_returns(_wait)
atexit.register(_wait_at_exit)
after_fork(_pool.reset)
after_fork(_unfinished.clear)

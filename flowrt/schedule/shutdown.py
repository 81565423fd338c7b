"""Work on after the main thread has returned, which `threading` treats as the start of shutdown.

Python has no public interface to that moment, so the two private names are kept to this module.
"""

import contextlib
import importlib
import threading
from collections.abc import Callable
from functools import cache
from types import ModuleType

from flowrt_kernels.interrupts import import_whole, uninterrupted


def when_main_returns(call: Callable[[], object]) -> None:
    """Unlike `atexit`, this comes before the user's handlers, and in `multiprocessing` children."""
    with contextlib.suppress(RuntimeError):  # It has returned already.
        threading._register_atexit(call)  # type: ignore[attr-defined]


@cache
def import_dask(name: str) -> ModuleType:
    """Import a module of Dask, or one that imports Dask."""
    uninterrupted(_import_executors)
    return import_whole(name)


def _import_executors() -> None:
    """Dask imports these, and they refuse to be imported during shutdown. flowrt runs neither."""
    for name in ("concurrent.futures.thread", "concurrent.futures.process"):
        try:
            importlib.import_module(name)
        except RuntimeError:
            vars(threading)["_SHUTTING_DOWN"] = False
            try:
                importlib.import_module(name)
            finally:
                vars(threading)["_SHUTTING_DOWN"] = True

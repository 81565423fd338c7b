"""Let imports and compiles finish before Ctrl-C or `fork` takes effect.

An import that is cut short leaves half of a package in `sys.modules`, and often cannot be tried
again. A child forked in the middle of one waits for ever for the module's lock. A compile has both
problems, with the state and the locks of Numba and LLVM.
"""

import importlib
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from types import FrameType, ModuleType
from typing import ParamSpec, TypeVar

from flowrt_kernels.locks import import_lock

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Handler = Callable[[int, FrameType | None], object]

_SIGNALS = sorted(signal.valid_signals())


class signals_deferred:
    """Delay Python's signal handlers, which may raise as Ctrl-C's does, until the block ends.

    Entering costs about 0.1 ms, so this is for work that is done once.
    """

    def __enter__(self) -> None:
        self._handlers: dict[int, _Handler] = {}
        self._arrived: dict[int, FrameType | None] = {}
        # Until all are replaced, and once any is restored, a signal goes straight to its handler.
        self._deferring = False
        if threading.current_thread() is not threading.main_thread():
            return  # Handlers only run on the main thread.
        try:
            for number in _SIGNALS:
                if callable(handler := signal.getsignal(number)):
                    self._handlers[number] = handler
                    signal.signal(number, self._receive)
        except ValueError:  # A subinterpreter, which gets no signals.
            return
        except BaseException:
            self.__exit__()
            raise
        self._deferring = True

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self._deferring:
            self._arrived[number] = frame
        else:
            self._handlers[number](number, frame)

    def __exit__(self, *_: object) -> None:
        with ExitStack() as calls:
            try:
                for number, handler in self._handlers.items():
                    if signal.getsignal(number) == self._receive:
                        signal.signal(number, handler)
            finally:
                self._deferring = False
                for number, frame in self._arrived.items():
                    calls.callback(self._handlers[number], number, frame)


def uninterrupted(
    work: Callable[_Arguments, _Result], *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Result:
    """Call `work`, on one thread at a time, while signals and forks wait."""
    with import_lock, signals_deferred():
        return work(*args, **kwargs)


@cache
def import_whole(name: str) -> ModuleType:
    """Import a module that is not needed at start-up. Later calls cost only a look-up."""
    return uninterrupted(importlib.import_module, name)

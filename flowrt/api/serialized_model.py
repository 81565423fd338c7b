"""Carry an engine to other processes, and compile it at most once in each."""

from __future__ import annotations

import contextlib
import threading
import uuid
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from flowrt.api.engine import Engine
from flowrt.errors import Fail
from flowrt.graph.weights import WeightStore
from flowrt.schedule import serialization
from flowrt.schedule.local.runner import LocalRunner
from flowrt.schedule.runner import Runner
from flowrt.version import __version__
from flowrt_kernels.locks import ForkSafeLock, after_fork

# An unused engine is kept this long, since each of a user's tasks may unpickle the same session.
_LINGER_SECONDS = 30

_arrived: weakref.WeakValueDictionary[str, Engine] = weakref.WeakValueDictionary()
_lingering: dict[str, threading.Timer] = {}
_opening = ForkSafeLock()
after_fork(_lingering.clear)


class SerializedModel:
    """An engine or its pickle. It is unpickled only when used, so never on the scheduler."""

    def __init__(self, content: Engine | bytes, token: str = "", version: str = "") -> None:
        if version and version != __version__:
            raise Fail(
                f"the session was pickled by flowrt {version}, and this is flowrt {__version__}; "
                "install the same version in both places, or make the session from its model"
            )
        self._content = content
        self.token = token or uuid.uuid4().hex

    def open(self) -> Engine:
        if isinstance(self._content, Engine):
            return self._content
        with _opening:
            if isinstance(self._content, bytes):
                engine = _arrived.get(self.token) or Engine(*serialization.loads(self._content))
                self._content = _arrived[self.token] = engine
                self._linger(engine)
            return self._content

    def constructor(self) -> Callable[[WeightStore], Engine]:
        engine = self.open()
        return partial(Engine, engine.model, engine.settings, engine.backends)

    def release(self) -> None:
        if timer := _lingering.pop(self.token, None):
            timer.cancel()

    def _linger(self, engine: Engine) -> None:
        self.release()
        timer = threading.Timer(_LINGER_SECONDS, _let_go, [self.token, engine])
        timer.daemon = True
        _lingering[self.token] = timer
        with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread while it exits.
            timer.start()

    def __reduce__(self) -> tuple[Any, ...]:
        content = self._content
        if isinstance(content, Engine):
            content = serialization.dumps((content.model, content.settings, content.backends))
        return SerializedModel, (content, self.token, __version__)

    def __dask_tokenize__(self) -> str:
        return self.token


def _let_go(token: str, engine: Engine) -> None:
    _lingering.pop(token, None)


class Handle:
    """A session as the tasks of a Dask collection see it: one key that they all depend on."""

    def __init__(
        self,
        model: SerializedModel | Callable[[], Engine],
        token: str,
        runner: Runner,
        threads: int,
    ) -> None:
        """On the session's own cluster, `model` is the function that `Runner.offer` gave."""
        self._model = model
        self._token = token
        self.key = f"flowrt-model-{token}"
        self.runner = runner
        self.threads = threads

    @property
    def engine(self) -> Engine:
        return self._model.open() if isinstance(self._model, SerializedModel) else self._model()

    def __reduce__(self) -> tuple[Callable[..., Handle], tuple[Any, ...]]:
        # Only now is it known that the graph is leaving this process, and for which cluster.
        model, runner = self._model, self.runner
        if isinstance(model, SerializedModel):
            model = runner.offer(model) or model
        if not isinstance(runner, LocalRunner):
            runner = LocalRunner("threads", self.threads, 0)
        return Handle, (model, self._token, runner, self.threads)

    def __dask_tokenize__(self) -> str:
        return self.key

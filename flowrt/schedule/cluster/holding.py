"""The client's record of one `Resident`: which weights and programs it has been sent."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
from distributed import Future

from flowrt.device.backend import Backends
from flowrt.graph import Weight
from flowrt.schedule import serialization
from flowrt.schedule.cluster import resident
from flowrt.schedule.cluster.connection import PART_BYTES, POLL_SECONDS, Check, Connection
from flowrt.schedule.cluster.legs import Leg
from flowrt_kernels.dtypes import STRING
from flowrt_kernels.specs import MAX_CONTENT

_PARTS_UNDER_WAY = 4
_PROGRAMS_KEPT = 256
# Above batches, so that a busy worker takes its weights promptly.
_PRIORITY = 10


class Holding:
    def __init__(self, connection: Connection, worker: str) -> None:
        self.worker = worker
        self.lease = ""
        """The key of the Resident, once there is one."""
        self.given_up = False
        self._connection = connection
        self._actor: Future[Any] | None = None
        self._offsets: dict[str, int] = {}
        self._end = 0
        self._programs: deque[str] = deque(maxlen=_PROGRAMS_KEPT)
        self._sending = threading.Lock()

    def prepare(self, program: str, leg: Leg, backends: Backends, check: Check) -> None:
        """Have the leg compiled on the worker, sending only the weights that it lacks."""
        if program in self._programs:
            return
        while not self._sending.acquire(timeout=POLL_SECONDS):
            check()
        made: list[Future[Any]] = []
        try:
            if program not in self._programs:
                self._install(program, leg, backends, made, check)
                self._programs.append(program)
        finally:
            self._sending.release()
            self._connection.cancel(made)

    def give_up(self) -> None:
        self.given_up = True
        if self._actor is not None:
            self._connection.cancel([self._actor])

    def _install(
        self, program: str, leg: Leg, backends: Backends, made: list[Future[Any]], check: Check
    ) -> None:
        payload, weights = _without_weights((leg, backends))
        if self._actor is None:
            self._actor = self._submit("hold-weights", resident.Resident, actor=True)
            self.lease = str(self._actor.key)
        self._connection.finish(self._actor, check)
        self._upload([w for key, w in weights.items() if key not in self._offsets], made, check)
        offsets = {key: self._offsets[key] for key in weights}
        parts = self._connection.send(payload, self.worker, made)
        install = partial(resident.install, self.lease, program, offsets, list(self._programs))
        made.append(self._submit("compile", install, *parts))
        self._connection.finish(made[-1], check)

    def _upload(self, weights: list[Weight], made: list[Future[Any]], check: Check) -> None:
        """The scheduler holds a task's arguments, so only a few parts are under way at a time."""
        position = self._end
        offsets = {}
        for weight in weights:
            offsets[weight.key] = self._end
            self._end += weight.nbytes
        under_way: deque[Future[Any]] = deque()
        for part in _parts(weights):
            store = partial(resident.store, self.lease, position)
            made.append(self._submit("send-weights", store, part))
            under_way.append(made[-1])
            position += len(part)
            if len(under_way) == _PARTS_UNDER_WAY:
                self._settle(under_way.popleft(), check)
        for future in under_way:
            self._settle(future, check)
        self._offsets.update(offsets)

    def _settle(self, future: Future[Any], check: Check) -> None:
        self._connection.finish(future, check)
        future.release()

    def _submit(self, name: str, *call: Any, **options: Any) -> Future[Any]:
        return self._connection.submit(name, self.worker, *call, priority=_PRIORITY, **options)


def _without_weights(value: object) -> tuple[bytes, dict[str, Weight]]:
    """Pickle it, but for its large numeric weights, which are returned by key."""
    weights: dict[str, Weight] = {}

    def set_aside(item: object) -> object:
        if not isinstance(item, Weight) or item.size <= MAX_CONTENT or item.dtype == STRING:
            return None
        if item.quantized:  # It is pickled as its codes, which are set aside in turn.
            return None
        weights[item.key] = item
        return item.key, item.dtype, item.shape

    return serialization.dumps(value, set_aside), weights


def _parts(weights: Iterable[Weight]) -> Iterator[bytes]:
    """The weights' bytes end to end, read one weight at a time."""
    part = bytearray()
    for weight in weights:
        rest = weight.read().reshape(-1).view(np.uint8).data
        while rest:
            room = PART_BYTES - len(part)
            part += rest[:room]
            rest = rest[room:]
            if len(part) == PART_BYTES:
                yield bytes(part)
                part.clear()
    if part:
        yield bytes(part)

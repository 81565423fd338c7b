"""What the scheduler says of its workers, and which of them are to hold each stage's weights."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from flowrt.errors import Fail
from flowrt.schedule import serialization
from flowrt.schedule.cluster.connection import POLL_SECONDS, Check, Connection

# Both grow with the cluster, as Dask's own interval between heartbeats does.
_REFRESH_SECONDS = 0.5
_SILENT_SECONDS = 5
_ANSWER_SECONDS = 60
# Dask pauses a worker at this share of its memory limit.
_USABLE_MEMORY = 0.8
# About what a worker process with flowrt takes before it has any weights.
_PROCESS_BYTES = 250_000_000


@dataclass(eq=False)
class WorkerInfo:
    address: str
    threads: int
    room: float = math.inf
    """The bytes of weights that it can hold."""
    devices: set[str] = field(default_factory=set)
    responsive: bool = True
    running: bool = True
    """False while it is paused or retiring."""
    tasks: frozenset[Any] = frozenset()
    progressed: float = 0
    """When it last finished a task, or had none."""
    avoided_until: float = 0


Holders = Mapping[str, Sequence[WorkerInfo]]
"""The workers for each device."""


class _Silent(Exception):
    """The worker has left, or has stopped sending heartbeats."""


class Workers:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._known: dict[str, WorkerInfo] = {}
        self._usable: list[WorkerInfo] = []
        self._sizes: dict[str, int] = {}
        self.refresh_at = 0.0
        self._refreshing = threading.Lock()
        self._assigning = threading.Lock()

    def all(self, check: Check = lambda: None) -> dict[str, WorkerInfo]:
        while not self._refreshing.acquire(timeout=POLL_SECONDS):
            check()
        try:
            if time.monotonic() > self.refresh_at:
                self._refresh(check)
        finally:
            self._refreshing.release()
        return self._known

    def usable(self, check: Check = lambda: None) -> list[WorkerInfo]:
        self.all(check)
        return self._usable

    def holders(self, sizes: Mapping[str, int], check: Check) -> Holders:
        """The workers for each device, or {} if there are too few. `sizes` are weights in bytes."""
        usable = self.usable(check)
        room = max((worker.room for worker in self._known.values()), default=math.inf)
        with self._assigning:
            for device, size in sizes.items():
                if size > room:
                    raise too_large(device, size, room)
                self._sizes[device] = max(size, self._sizes.get(device, 0))
            if len(self._sizes) > 1:
                assign_devices(usable, self._sizes)
                found = {d: [w for w in usable if d in w.devices] for d in self._sizes}
            else:
                found = {d: [w for w in usable if size <= w.room] for d, size in sizes.items()}
        return found if all(found.values()) else {}

    def shortage(self) -> str:
        if not self._known:
            return "no workers"
        if not all(worker.running and worker.responsive for worker in self._known.values()):
            return "a worker that is silent or paused for want of memory, and none to replace it"
        return f"too few workers to hold the weights of {len(self._sizes)} stages"

    def ask(
        self, question: Callable[[], Any], addresses: Collection[str], check: Check
    ) -> dict[str, Any]:
        """What it returns or raises on each of these workers, but for those that fall silent."""

        def check_worker(address: str) -> None:
            check()
            if address not in self.all(check) or not self._known[address].responsive:
                raise _Silent

        call, answers = serialization.dumps(question), {}
        if not self._known.keys() >= {*addresses}:  # A worker may have joined just now.
            self.refresh_at = 0
        for address, asked in {at: self._connection.start_on(at, call) for at in addresses}.items():
            with suppress(_Silent):
                answers.update(self._connection.wait(asked, partial(check_worker, address)))
        return answers

    def _refresh(self, check: Check) -> None:
        connection, check = self._connection, self._connection.deadline(_ANSWER_SECONDS, check)
        scheduler: Any = connection.client.scheduler
        calls = lambda: scheduler.identity(n_workers=-1), connection.client.processing
        identity, tasks = [connection.wait(connection.start(call), check) for call in calls]
        found, now, known = identity["workers"], time.monotonic(), {}
        latest = max((info["last_seen"] for info in found.values()), default=0)
        for address, info in found.items():
            if info["status"] == "init":
                continue
            limit = _USABLE_MEMORY * (info["memory_limit"] or math.inf)
            new = WorkerInfo(address, info["nthreads"], max(limit - _PROCESS_BYTES, limit / 4))
            worker = known[address] = self._known.get(address, new)
            worker.responsive = latest - info["last_seen"] < _SILENT_SECONDS + len(found) / 100
            worker.running = info["status"] == "running"
            before, worker.tasks = worker.tasks, frozenset(tasks.get(address, ()))
            if not before or before - worker.tasks:
                worker.progressed = now
        self._usable = [worker for worker in known.values() if worker.responsive and worker.running]
        self._known, self.refresh_at = known, now + _REFRESH_SECONDS + len(found) / 200


def too_large(what: str, size: float, room: float) -> Fail:
    return Fail(
        f"the weights of {what} take {size / 1e6:,.0f} MB, too much for a worker with room for "
        f"{max(room, 0) / 1e6:,.0f} MB; raise options.stages, or give the workers more memory"
    )


def assign_devices(workers: Sequence[WorkerInfo], sizes: Mapping[str, int]) -> None:
    """Give every worker a device, and if possible every device a worker. Few assignments change."""
    holders = {device: [w for w in workers if device in w.devices] for device in sizes}

    def supply(device: str) -> tuple[int, int]:
        return sum(w.threads for w in holders[device] if len(w.devices) == 1), len(holders[device])

    for worker in workers:
        if not worker.devices and (possible := [d for d in sizes if sizes[d] <= worker.room]):
            worker.devices = {device := min(possible, key=supply)}
            holders[device].append(worker)
    for device, size in sizes.items():
        for worker in [w for w in holders[device] if len(w.devices) > 1]:
            if len(holders[device]) > 1:
                worker.devices.remove(device)
                holders[device].remove(worker)
        if holders[device]:
            continue
        spare = [w for w in workers if size <= w.room and all(holders[d][1:] for d in w.devices)]
        roomy = [w for w in workers if size + sum(sizes[d] for d in w.devices) <= w.room]
        if spare:
            for other in spare[-1].devices:
                holders[other].remove(spare[-1])
            spare[-1].devices = set()
        if spare or roomy:
            worker = spare[-1] if spare else min(roomy, key=lambda w: len(w.devices))
            worker.devices.add(device)
            holders[device].append(worker)

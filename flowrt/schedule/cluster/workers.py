"""What the scheduler says of its workers, and which of them are to hold each stage's weights."""

import asyncio
import math
import pickle
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from flowrt.errors import ClusterUnavailable, Fail
from flowrt.schedule import serialization
from flowrt.schedule.cluster.connection import POLL_SECONDS, Check, Connection

# Both grow with the cluster, as Dask's own interval between heartbeats does.
_REFRESH_SECONDS, _SILENT_SECONDS = 0.5, 5
_ANSWER_SECONDS, _RETRY_SECONDS, _MOST_AVOIDED_SECONDS = 60, 60, 10
# Dask pauses a worker at this share of its memory limit, of which the process itself takes some.
_USABLE_MEMORY, _PROCESS_BYTES = 0.8, 250_000_000


@dataclass(eq=False)
class WorkerInfo:
    address: str
    threads: int
    room: float = math.inf
    """The bytes of weights that it can hold."""
    devices: set[str] = field(default_factory=set)
    silent: bool = False
    unreachable_until: float = 0
    usable: bool = True
    """False while it is silent, unreachable, paused or retiring."""
    tasks: frozenset[Any] = frozenset()
    progressed: float = 0
    """When it last finished a task, or had none."""
    slow_in_a_row: int = 0
    avoided_until: float = 0

    @property
    def avoided(self) -> bool:
        return self.avoided_until > time.monotonic()

    def record(self, slow: bool) -> None:
        """The penalty starts at nothing, since a worker's first tasks wait for the model."""
        count = self.slow_in_a_row = self.slow_in_a_row + 1 if slow else 0
        self.avoided_until = time.monotonic() + min(count * (count - 1), _MOST_AVOIDED_SECONDS)


Holders = Mapping[str, Sequence[WorkerInfo]]
"""The workers for each device."""


class Workers:
    def __init__(self, connection: Connection, wait: float) -> None:
        self._connection, self._wait = connection, wait
        self.known: dict[str, WorkerInfo] = {}
        self.by_task: dict[Any, WorkerInfo] = {}
        self.interval, self.refresh_at = _REFRESH_SECONDS, 0.0
        self._sizes: dict[str, int] = {}
        self._enough_at = 0.0
        self._refreshing = asyncio.Lock()

    def usable(self, check: Check = lambda: None) -> list[WorkerInfo]:
        """For threads. A coroutine awaits `refresh`, and reads `known`."""
        if time.monotonic() > self.refresh_at:
            self._connection.wait(self.refresh, check=check)
        return [worker for worker in self.known.values() if worker.usable]

    async def refresh(self) -> None:
        async with self._refreshing:
            if time.monotonic() > self.refresh_at:
                try:
                    async with asyncio.timeout(_ANSWER_SECONDS):
                        await self._refresh()
                except TimeoutError:
                    scheduler = f"the Dask scheduler at {self._connection.address}"
                    raise ClusterUnavailable(f"{scheduler} does not answer") from None

    async def holders(self, sizes: Mapping[str, int], since: float) -> Holders:
        """`sizes` are each device's weights in bytes. It gives {} while workers are too few."""
        await self.refresh()
        usable, now = [w for w in self.known.values() if w.usable], time.monotonic()
        room = max((worker.room for worker in self.known.values()), default=math.inf)
        for device, size in sizes.items():
            if size > room:
                raise too_large(device, size, room)
            self._sizes[device] = max(size, self._sizes.get(device, 0))
        if len(self._sizes) > 1:
            assign_devices(usable, self._sizes)
            found = {d: [w for w in usable if d in w.devices] for d in self._sizes}
        else:
            found = {d: [w for w in usable if size <= w.room] for d, size in sizes.items()}
        if all(found.values()):
            self._enough_at = now
            return found
        if now >= max(since, self._enough_at) + self._wait:
            raise self._shortage()
        return {}

    async def wait_for(self, sizes: Mapping[str, int]) -> Holders:
        since, request = time.monotonic(), list[Any]()
        try:
            while not (holders := await self.holders(sizes, since)):
                # An adaptive cluster starts a worker only for a task.
                request = request or self._connection.submit("start-worker", pickle.dumps(int))
                await asyncio.sleep(POLL_SECONDS)
            return holders
        finally:
            request.clear()  # Even if a traceback keeps this frame.

    async def ask(self, address: str, question: Callable[[], Any]) -> Any:
        """What it returns or raises on this worker. None if the worker does not respond."""
        task = asyncio.create_task(self._connection.run_on(address, serialization.dumps(question)))
        try:
            while not (await asyncio.wait([task], timeout=self.interval))[0]:
                await self.refresh()
                if address not in self.known or self.known[address].silent:
                    return None
        finally:
            task.cancel()
        if worker := self.known.get(address):
            worker.unreachable_until = 0 if task.result() else time.monotonic() + _RETRY_SECONDS
        return task.result().get(address)

    async def _refresh(self) -> None:
        request = self._connection.request
        found = (await request("identity", n_workers=-1))["workers"]
        # Measured from the latest heartbeat, so that a stalled scheduler blames no worker.
        latest = max((info["last_seen"] for info in found.values()), default=0)
        limit = _SILENT_SECONDS + len(found) / 100
        silent = [at for at, info in found.items() if latest - info["last_seen"] > limit]
        tasks = await request("processing")
        results = await request("has_what", workers=silent) if silent else {}
        now, known = time.monotonic(), {}
        for at, info in found.items():
            if info["status"] == "init":
                continue
            memory = _USABLE_MEMORY * (info["memory_limit"] or math.inf)
            new = WorkerInfo(at, info["nthreads"], max(memory - _PROCESS_BYTES, memory / 4))
            worker = known[at] = self.known.get(at, new)
            worker.silent = at in silent
            responds = not worker.silent and worker.unreachable_until <= now
            worker.usable = responds and info["status"] == "running"
            before = worker.tasks
            worker.tasks = frozenset([*tasks.get(at, ()), *results.get(at, ())])
            if not before or before - worker.tasks:
                worker.progressed = now
        self.known, self.by_task = known, {key: w for w in known.values() for key in w.tasks}
        self.interval = _REFRESH_SECONDS + len(found) / 200
        self.refresh_at = now + self.interval

    def _shortage(self) -> Fail:
        if not self.known:
            problem = "no workers"
        elif all(worker.usable for worker in self.known.values()):
            problem = f"too few workers to hold the weights of {len(self._sizes)} stages"
        else:
            problem = "no replacement for a worker that is silent, unreachable or short of memory"
        address = self._connection.address
        return ClusterUnavailable(
            f"the cluster at {address} has {problem} after a wait of {self._wait:g} s; "
            f"start one with `dask worker {address}`, or raise options.worker_wait"
        )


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

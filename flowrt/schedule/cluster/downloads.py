"""The worker's side of the one way that weights travel: a task asks the client for what it lacks.

The weights are not Dask data. Dask drops idle replicas, which would then travel again, and it
cannot retire its last worker while that holds data.
"""

from __future__ import annotations

import asyncio
import gc
import math
import threading
import time
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import psutil
from distributed import Reschedule, Status, get_worker

from flowrt.device.backend import RunContext
from flowrt.errors import Fail
from flowrt.graph.weights import WeightStore
from flowrt.schedule import serialization
from flowrt.schedule.cluster.connection import POLL_SECONDS
from flowrt.schedule.cluster.workers import too_large
from flowrt.schedule.threads import task_cancelled
from flowrt.schedule.weight_streams import Piece, WeightFile
from flowrt_kernels.caches import BoundedCache
from flowrt_kernels.simd.runtime.memory import release_arenas

_VALUES_KEPT = 64
_REPEAT_SECONDS = 10
_MOST_DECLINES = 8  # of one task within 5 s
# How long an idle cache stays if the scheduler keeps no events, and so cannot tell of its client.
_UNWATCHED_SECONDS = 600

# By worker and client. Several workers may share a process.
_caches: dict[tuple[str, str], WorkerCache] = {}
_creating = threading.Lock()


class Reference(NamedTuple):
    """A function that a client offers to the workers. It takes the device's `WeightStore`."""

    client: str
    key: str
    device: str

    def load(self) -> Any:
        """Inside a task: what the function returns. Each worker calls it once."""
        return WorkerCache.of(self.client).load(self)


class Misplaced(Exception):
    """The stage's workers are gone, so the client must choose others."""


class _Device:
    """What a worker has made for one device, all of which it gives up together."""

    def __init__(self) -> None:
        self.values = BoundedCache[Any](_VALUES_KEPT)
        self.weights = WeightStore()
        self.sizes: dict[str, int] = {}


class WorkerCache:
    """What one worker holds for one client, until that client closes or dies."""

    def __init__(self, worker: Any, client: str) -> None:
        self.worker, self._client = worker, client
        self.file = WeightFile(worker.local_directory)
        self.devices: dict[str, _Device] = {}
        self.errors: dict[str, Exception] = {}
        self.arrived = threading.Event()
        self._loading = threading.RLock()
        self._declined: deque[Any] = deque(maxlen=256)
        self._used = time.monotonic()

    @staticmethod
    def of(client: str) -> WorkerCache:
        try:
            worker = get_worker()
        except ValueError:
            raise Fail("this process is not a worker of the session's cluster") from None
        with _creating:
            if (worker.address, client) not in _caches:
                cache = _caches[worker.address, client] = WorkerCache(worker, client)
                # Only now: the watch may start at once, and it ends if the cache is not listed.
                worker.loop.add_callback(cache.watch_client)
            return _caches[worker.address, client]

    def claim(self, device: str, holders: Mapping[str, Collection[str]]) -> None:
        """Decline a task that Dask has moved to another stage's worker, and drop old stages."""
        if holders and self.worker.address not in holders[device]:
            # Stealing brings a task back once a second, but the loss of its workers at once.
            self._declined.append(task := (self.worker.get_current_task(), time.monotonic() // 5))
            raise Misplaced if self._declined.count(task) > _MOST_DECLINES else Reschedule
        others = [name for name in holders if self.worker.address not in holders[name]]
        if [name for name in others if self.devices.pop(name, None)]:
            gc.collect()

    def load(self, reference: Reference) -> Any:
        self._used, (_, key, device) = time.monotonic(), reference
        held = self.devices.setdefault(device, _Device())
        if (found := held.values.get(key)) is not None:
            return found
        with self._loading:
            if (found := held.values.get(key)) is not None:
                return found
            self._download(key, [key])
            payload, sizes = self.file.header(key)
            added = sum(size for name, size in sizes.items() if name not in held.sizes)
            self._require_room(device, added, added)
            self._download(key, list(sizes))
            found = serialization.loads(payload, self.file.weight)(held.weights)
            self._require_room(device, added, 0)
            held.sizes.update(sizes)
            return held.values.put(key, found)

    def _require_room(self, device: str, size: int, still_to_come: int) -> None:
        """Dask pauses a worker by the whole process's memory. Only its own data can be spilled."""
        manager = self.worker.memory_manager
        limit = (manager.memory_limit or math.inf) * (manager.memory_pause_fraction or 1)

        def spare() -> float:
            used = psutil.Process().memory_info().rss - self.worker.state.nbytes
            return float(limit - used - still_to_come)

        if size and spare() < 0:
            _free_memory()
            if (left := spare()) < 0:
                self.devices.pop(device, None)
                raise too_large(device, size, size + left)

    def _download(self, key: str, wanted: Sequence[str]) -> None:
        context, repeat_at = RunContext(stopped=task_cancelled()), 0.0
        while wanted := [name for name in wanted if name not in self.file.complete]:
            context.check_stopped()
            if error := self.errors.pop(key, None):
                raise error
            if _caches.get((self.worker.address, self._client)) is not self:
                raise Fail("the session is closed")
            if time.monotonic() > repeat_at:
                self.worker.log_event(topic_of(self._client), {"key": key, "wanted": wanted})
                repeat_at = time.monotonic() + _REPEAT_SECONDS
            if self.arrived.wait(POLL_SECONDS):
                self.arrived.clear()
                repeat_at = time.monotonic() + _REPEAT_SECONDS

    async def watch_client(self) -> None:
        """While no tasks come, ask the scheduler every few heartbeats if the client has left."""
        place = self.worker.address, self._client
        while _caches.get(place) is self and self.worker.status != Status.closed:
            interval = 4 * self.worker.periodic_callbacks["heartbeat"].callback_time / 1000
            await asyncio.sleep(interval)
            if (idle := time.monotonic() - self._used) > interval:
                with suppress(OSError, RuntimeError):  # The worker may be closing.
                    events = await self.worker.scheduler.events(topic=self._client)
                    actions = [message.get("action") for _, message in events]
                    if "remove-client" in actions or (not events and idle > _UNWATCHED_SECONDS):
                        await asyncio.to_thread(release, self._client)
        if _caches.get(place) is self:  # The process outlives this worker.
            del _caches[place]


def topic_of(client: str) -> str:
    """The topic of the events in which workers ask this client for values."""
    return f"flowrt-requests-{client}"


def receive(worker: str, client: str, key: str, content: Sequence[Piece] | Exception) -> bool:
    """Whether the worker wants more."""
    if (cache := _caches.get((worker, client))) is None:
        return False
    if isinstance(content, Exception):
        cache.errors[key] = content
    else:
        for piece in content:
            cache.file.write(piece)
    cache.arrived.set()
    return True


def release(client: str) -> None:
    with _creating:
        for place in [place for place in _caches if place[1] == client]:
            _caches.pop(place).devices.clear()
    _free_memory()


def _free_memory() -> None:
    gc.collect()
    release_arenas()

"""Submit a batch's tasks, and collect their results.

Dask runs a lost worker's tasks again. It cannot take tasks back from a worker that is frozen, nor
one that a slow worker has begun. Those get a backup copy, and the first result counts.
"""

import asyncio
import math
import pickle
import statistics
import time
from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from distributed import Future, KilledWorker

from flowrt.errors import Fail
from flowrt.schedule.cluster.connection import Check, Connection
from flowrt.schedule.cluster.downloads import Misplaced
from flowrt.schedule.cluster.tasks import TaskResult, TaskSpec, run_task
from flowrt.schedule.cluster.workers import Holders, WorkerInfo, Workers
from flowrt_kernels.caches import BoundedCache

# Tasks that wait for each worker, so that it never idles while results and feeds travel.
_QUEUED = 2
# An adaptive cluster adds workers when it sees over 5 s of work for each thread. Shorter tasks
# than the least are not queued that deep, since the client could not feed more workers anyway.
_QUEUED_SECONDS, _LEAST_SECONDS = 10, 0.02
_QUEUED_BYTES, _MOST_QUEUED = 64_000_000, 4096
# A slow task takes this many times the usual. It must also take the first of these times to count
# against its worker, and the second to get a backup.
_SLOW_FACTOR, _SLOW_SECONDS, _STUCK_SECONDS = 4, 0.2, 2
_MOST_STUCK_WORKERS, _MOST_LOSSES = 3, 10


@dataclass(eq=False)
class Batch:
    """The tasks that are submitted, repeated and cancelled together: one for each stage."""

    specs: Sequence[TaskSpec]
    sizes: Mapping[str, int]
    """The bytes of each device's weights."""
    kind: Hashable
    """Batches of one kind take about equally long."""
    keys: Sequence[Any] = ()
    """Those of its latest copy's tasks."""
    stuck_on: set[WorkerInfo] = field(default_factory=set)


class Dispatcher:
    def __init__(self, connection: Connection, workers: Workers) -> None:
        self._connection, self._workers = connection, workers
        self._seconds = BoundedCache[list[float]](256)
        self._recent: deque[tuple[float, int]] = deque([(0, 0)], maxlen=8)

    def width(self, check: Check = lambda: None) -> int:
        """How many batches should be under way."""
        workers, recent = self._workers.usable(check), self._recent.copy()
        threads = sum(worker.threads for worker in workers)
        width = max(_QUEUED, threads + _QUEUED * len(workers))
        seconds = min(seconds for seconds, _ in recent)
        # Tasks that avoid a worker are restricted, and Dask would assign them all at once.
        if seconds < _LEAST_SECONDS or any(worker.avoided for worker in workers):
            return width
        affordable = _QUEUED_BYTES // max(1, *(size for _, size in recent))
        deep = min(math.ceil(threads * _QUEUED_SECONDS / seconds), affordable, _MOST_QUEUED)
        return max(width, deep)

    async def run(self, batch: Batch) -> list[Any]:
        """The values of its wanted tasks. If this is cancelled, its tasks stop on the workers."""
        start, copies = time.monotonic(), [asyncio.create_task(self._run_copy(batch))]
        wait = partial(asyncio.wait, copies, return_when=asyncio.FIRST_COMPLETED)
        try:
            while not (done := (await wait(timeout=2 * self._workers.interval))[0]):
                holders = await self._workers.holders(batch.sizes, start)
                if holders and (stuck := self._stuck_on(batch, holders)):
                    batch.stuck_on |= stuck
                    copies.append(asyncio.create_task(self._run_copy(batch)))
            for worker in () if copies[0] in done else batch.stuck_on:
                worker.record(slow=True)
            return [result.value for result in done.pop().result()]
        finally:
            for copy in copies:
                copy.cancel()

    async def _run_copy(self, batch: Batch) -> list[TaskResult]:
        losses = 0
        while losses < _MOST_LOSSES:
            futures: list[Future[Any]] = []
            try:
                wanted, sent = self._submit(
                    batch, await self._workers.wait_for(batch.sizes), futures
                )
                if len(results := await self._connection.gather(wanted)) == len(wanted):
                    self._record(batch, results, sent)
                    return results
                losses += 1
            except Misplaced:
                self._workers.refresh_at = 0
            except KilledWorker as error:
                raise Fail(
                    f"the batch lost its worker {error.allowed_failures + 1} times; it may need "
                    "more memory than a worker has, so try fewer rows or more stages"
                ) from error
            except ImportError as error:
                if error.name == "flowrt":
                    raise Fail(str(error)) from None
                raise
            finally:
                for future in futures:
                    future.release()
        raise Fail(f"the batch's results were lost {losses} times; the scheduler's log says why")

    def _submit(
        self, batch: Batch, holders: Holders, futures: list[Future[Any]]
    ) -> tuple[list[Future[Any]], int]:
        """The wanted tasks, and the bytes sent. `futures` receives all that must be released."""
        everyone, sent = self._workers.known.values(), 0
        # If every worker may hold the only device, tasks need not list them.
        anywhere = [*map(len, holders.values())] == [sum(w.usable for w in everyone)]
        listed = {} if anywhere else {d: [w.address for w in holders[d]] for d in holders}
        tasks: list[Future[Any]] = []
        for spec in batch.specs:
            able = holders[spec.function.device]
            fresh = [w for w in able if w not in batch.stuck_on] or able
            best = [w.address for w in fresh if not w.avoided] or [w.address for w in fresh]
            # Dask queues an unrestricted task, and gives it to whichever worker comes free.
            workers = None if len(best) == len(everyone) else best
            call = pickle.dumps(partial(run_task, spec, listed), pickle.HIGHEST_PROTOCOL)
            needs, priority = [tasks[index] for index in spec.needs], len(batch.stuck_on)
            futures += self._connection.submit(spec.name, call, needs, workers, priority=priority)
            tasks.append(futures[-1])
            sent += len(call)
        batch.keys = [future.key for future in futures]
        return [task for task, spec in zip(tasks, batch.specs, strict=True) if spec.wanted], sent

    def _record(self, batch: Batch, results: Sequence[TaskResult], sent: int) -> None:
        seconds, address = max((result.seconds, result.worker) for result in results)
        if worker := self._workers.known.get(address):
            worker.record(slow=seconds > max(_SLOW_SECONDS, self._slow_seconds(batch)))
        self._seconds.put(batch.kind, [*(self._seconds.get(batch.kind) or ())[-62:], seconds])
        self._recent.append((seconds, sent + sum(result.nbytes for result in results)))

    def _slow_seconds(self, batch: Batch) -> float:
        return _SLOW_FACTOR * statistics.median_low(self._seconds.get(batch.kind) or [math.inf])

    def _stuck_on(self, batch: Batch, holders: Holders) -> set[WorkerInfo]:
        """The workers that hold up the batch's latest copy, if a backup could do better."""
        on = {self._workers.by_task[key] for key in batch.keys if key in self._workers.by_task}
        since = time.monotonic() - max(_STUCK_SECONDS, self._slow_seconds(batch))
        stuck = {worker for worker in on if not worker.usable}
        if all(any(w.progressed >= since for w in found) for found in holders.values()):
            # A batch that is slow on a second worker is itself the cause.
            stuck |= {w for w in on & (batch.stuck_on or on) if w.progressed < since}
        return stuck if len(batch.stuck_on | stuck) <= _MOST_STUCK_WORKERS else set()

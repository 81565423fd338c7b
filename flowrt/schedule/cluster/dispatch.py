"""Submit tasks, a bounded number at a time, and collect their results.

Dask runs a lost worker's tasks again. It cannot take tasks back from a worker that is frozen, nor
one that a slow worker has begun. Those get a backup copy, and the first result counts.
"""

from __future__ import annotations

import concurrent.futures
import math
import pickle
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Any

from distributed import Future, KilledWorker

from flowrt.errors import Fail
from flowrt.schedule.cluster.connection import POLL_SECONDS, Check, Connection
from flowrt.schedule.cluster.downloads import Misplaced
from flowrt.schedule.cluster.workers import Holders, WorkerInfo, Workers
from flowrt_kernels.caches import BoundedCache

# Tasks that wait for each worker, so that it never idles while results and feeds travel.
_QUEUED = 2
# An adaptive cluster adds workers when it sees over 5 s of work for each thread. Shorter tasks
# than the least are not queued that deep, since the client could not feed more workers anyway.
_QUEUED_SECONDS, _LEAST_SECONDS = 10, 0.02
_QUEUED_BYTES, _MOST_QUEUED = 64_000_000, 4096
# A worker is slow if it finishes nothing in this many usual task times, and this many seconds.
_SLOW_FACTOR, _SLOW_SECONDS = 4, 2
_AVOID_SECONDS, _MOST_COPIES = 10, 4


@dataclass(frozen=True)
class Step:
    """One Dask task. Its result has the `seconds` that it took."""

    name: str
    device: str
    call: Callable[[Mapping[str, Sequence[str]]], bytes]
    """Its pickled function, given the workers that are to hold each device."""
    needs: Sequence[int] = ()
    """The earlier steps whose results it takes."""
    wanted: bool = True
    """Whether its result comes to the client."""


@dataclass(eq=False)
class Job:
    steps: Sequence[Step]
    sizes: Mapping[str, int]
    """The bytes of each device's weights."""
    kind: Hashable
    """Jobs of one kind take about equally long."""
    item: Any = None
    futures: list[list[Future[Any]]] = field(default_factory=list)
    """Those of each copy that has been submitted."""
    stuck_on: list[WorkerInfo] = field(default_factory=list)
    submitted: float = 0
    sent_bytes: int = 0

    def release(self) -> None:
        """Dask then cancels the tasks, and those that are running stop at their next step."""
        for futures in self.futures:
            while futures:
                futures.pop().release()


_Answer = concurrent.futures.Future[Any]
_Finished = SimpleQueue[tuple[Job, int, _Answer]]


class Dispatcher:
    """Any number of threads may each have jobs under way."""

    def __init__(self, connection: Connection, workers: Workers, wait: float) -> None:
        self._connection, self._workers, self._wait = connection, workers, wait
        self._seconds = BoundedCache[list[float]](256)
        self._recent: deque[tuple[float, int]] = deque([(0, 0)], maxlen=8)

    def width(self, check: Check = lambda: None) -> int:
        """How many jobs should be under way."""
        workers, recent = self._workers.usable(check), self._recent.copy()
        threads = sum(worker.threads for worker in workers)
        width = max(_QUEUED, threads + _QUEUED * len(workers))
        if (seconds := min(seconds for seconds, _ in recent)) < _LEAST_SECONDS:
            return width
        affordable = _QUEUED_BYTES // max(1, *(size for _, size in recent))
        deep = min(math.ceil(threads * _QUEUED_SECONDS / seconds), affordable, _MOST_QUEUED)
        return max(width, deep)

    def wait_for_workers(self, sizes: Mapping[str, int], check: Check) -> Holders:
        since, request = time.monotonic(), None
        while not (holders := self._workers.holders(sizes, check)):
            # An adaptive cluster starts a worker only for a task.
            request = request or self._connection.submit("start-worker", pickle.dumps(int))
            self._check_patience(since)
            time.sleep(POLL_SECONDS)
            check()
        return holders

    def results(self, jobs: Iterable[Job], check: Check) -> Generator[tuple[Job, Any], None, None]:
        """Each job with the results of its wanted steps, as they finish."""
        finished: _Finished = SimpleQueue()
        pending: dict[Job, None] = {}
        waiting, review_at, short_since = iter(jobs), 0.0, 0.0
        try:
            while True:
                for job in islice(waiting, max(0, self.width(check) - len(pending))):
                    pending[job] = None
                    self._submit(job, self.wait_for_workers(job.sizes, check), finished)
                if not pending:
                    return
                done = None
                with suppress(Empty):
                    done, copy, answer = finished.get(timeout=POLL_SECONDS)
                self._connection.check()
                check()
                if done in pending and _must_repeat(answer):
                    self._workers.refresh_at = 0
                    done.futures[copy].clear()
                    self._submit(done, self.wait_for_workers(done.sizes, check), finished)
                elif done in pending:
                    results = self._collect(done, copy, answer)
                    del pending[done]
                    yield done, results
                if pending and time.monotonic() > review_at:
                    if holders := self._workers.holders(next(iter(pending)).sizes, check):
                        short_since = 0
                        self._back_up(pending, holders, finished)
                    else:
                        self._check_patience(short_since := short_since or time.monotonic())
                    review_at = self._workers.refresh_at
        finally:
            for job in pending:
                job.release()

    def _check_patience(self, since: float) -> None:
        if time.monotonic() >= since + self._wait:
            address = self._connection.address
            raise Fail(
                f"the cluster at {address} has {self._workers.shortage()} after a wait of "
                f"{self._wait:g} s; start one with `dask worker {address}`, or raise "
                "options.worker_wait"
            )

    def _submit(self, job: Job, holders: Holders, finished: _Finished) -> None:
        copy, job.submitted = len(job.futures), time.monotonic()
        job.futures.append(futures := [])
        # Any worker with room may hold a lone device, and then tasks need not list the workers.
        anywhere = [*map(len, holders.values())] == [len(self._workers.usable())]
        listed = {} if anywhere else {d: [w.address for w in holders[d]] for d in holders}
        tasks: list[Future[Any]] = []
        for step in job.steps:
            able = [w for w in holders[step.device] if w not in job.stuck_on]
            best = [w for w in able if w.avoided_until < job.submitted] or able
            # Dask queues an unrestricted task, and gives it to whichever worker comes free.
            free = anywhere and len(best) == len(self._workers.all())
            workers = None if free else [w.address for w in best or holders[step.device]]
            call, needs = step.call(listed), [tasks[index] for index in step.needs]
            futures += self._connection.submit(step.name, call, needs, workers, priority=copy)
            tasks.append(futures[-1])
            job.sent_bytes += len(call)
        wanted = [task for task, step in zip(tasks, job.steps, strict=True) if step.wanted]
        gather = partial(self._connection.client.gather, wanted, asynchronous=True)
        self._connection.start(gather).add_done_callback(lambda a: finished.put((job, copy, a)))

    def _collect(self, job: Job, copy: int, answer: _Answer) -> list[Any]:
        if isinstance(error := answer.exception(), KilledWorker):
            raise Fail(
                f"the batch lost its worker {error.allowed_failures + 1} times; it may need more "
                "memory than a worker has, so try fewer rows or more stages"
            ) from error
        if isinstance(error, ImportError) and error.name == "flowrt":
            raise Fail(str(error))
        results = list(answer.result())
        job.release()
        for worker in job.stuck_on if copy else ():
            worker.avoided_until = time.monotonic() + _AVOID_SECONDS
        seconds = max(result.seconds for result in results)
        self._seconds.put(job.kind, [*(self._seconds.get(job.kind) or ())[-14:], seconds])
        self._recent.append((seconds, job.sent_bytes + sum(map(sys.getsizeof, results))))
        return results

    def _back_up(self, jobs: Iterable[Job], holders: Holders, finished: _Finished) -> None:
        workers, now = self._workers.all().values(), time.monotonic()
        places = {key: worker for worker in workers for key in worker.tasks}
        any_silent = not all(worker.responsive for worker in workers)
        for job in [job for job in jobs if sum(map(bool, job.futures)) < _MOST_COPIES]:
            # A job that is slow twice is itself the cause.
            usual = self._seconds.get(job.kind) if len(job.futures) == 1 else None
            since = now - max(_SLOW_SECONDS, _SLOW_FACTOR * statistics.median(usual or [math.inf]))
            on = [places[future.key] for future in job.futures[-1] if future.key in places]
            stuck = [w for w in on if w.progressed < since or not (w.responsive and w.running)]
            # A finished task's result may lie on a silent worker too.
            overdue = any_silent and now > job.submitted + _SLOW_SECONDS
            if (stuck or (overdue and any(future.done() for future in job.futures[-1]))) and all(
                any(w.progressed >= since for w in found) for found in holders.values()
            ):
                job.stuck_on += stuck
                self._submit(job, holders, finished)


def _must_repeat(answer: _Answer) -> bool:
    cancelled = concurrent.futures.CancelledError
    return answer.cancelled() or isinstance(answer.exception(), Misplaced | cancelled)

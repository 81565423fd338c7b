"""A model's queue. A free thread takes the oldest request, and all others that can join it.

Nothing waits for company: batches form only because requests arrive while the model is busy.
"""

from __future__ import annotations

import asyncio
import math
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from time import perf_counter_ns
from typing import Any

from flowrt.api.options import RunOptions
from flowrt.errors import ClusterUnavailable, Fail, FlowrtError
from flowrt.serve.failures import overloaded
from flowrt.serve.statistics import Statistics

_MOST_THREADS = 32
# With fewer requests than this for each core, one batch on all the cores answers them sooner.
_LEAST_FOR_A_CORE = 2


@dataclass(eq=False)
class Job:
    inputs: Mapping[str, Any]
    rows: int
    group: Hashable | None = None
    """Jobs of one group may be merged. None runs alone."""
    share: float = 1.0
    """How much of a batch it fills."""
    settings: Mapping[str, Any] = field(default_factory=dict)


@dataclass
class Answer:
    outputs: dict[str, Any]
    tokens: int = 0
    truncated: int = 0
    """How many texts were cut short."""
    queue_ns: int = 0
    run_ns: int = 0
    batch_requests: int = 1

    def headers(self) -> dict[str, str]:
        """Where the request's time went, in the form that browsers' tools show."""
        queue, run = self.queue_ns / 1e6, self.run_ns / 1e6
        timing = f"queue;dur={queue:.3f}, run;dur={run:.3f}, batch;desc={self.batch_requests}"
        cut = {"Flowrt-Truncated-Rows": str(self.truncated)} if self.truncated else {}
        return {"Server-Timing": timing, **cut}


@dataclass(eq=False)
class _Ticket:
    job: Job
    future: asyncio.Future[Answer]
    queued_ns: int = field(default_factory=perf_counter_ns)

    def settle(self, outcome: Answer | Exception) -> None:
        def deliver() -> None:
            if self.future.done():
                return
            if isinstance(outcome, Answer):
                self.future.set_result(outcome)
            else:
                self.future.set_exception(outcome)

        with suppress(RuntimeError):  # The event loop has closed.
            self.future.get_loop().call_soon_threadsafe(deliver)


class Batcher:
    def __init__(
        self,
        run: Callable[[Sequence[Job], RunOptions], list[Answer]],
        width: Callable[[], int],
        most_waiting: int,
        statistics: Statistics,
        cores: int = 1,
    ) -> None:
        """`run` answers the jobs of one batch. `width` is how many batches may run at once.

        With `cores`, a crowd of small jobs is divided evenly, into a smaller batch for each core.
        """
        self._run, self._ask_width, self._cores = run, width, cores
        self._most_waiting, self._statistics = most_waiting, statistics
        self._changed = threading.Condition()
        self._waiting: list[_Ticket] = []
        self._taken: list[Sequence[_Ticket]] = []
        """The batch of each busy thread."""
        self._running: dict[RunOptions, Sequence[_Ticket]] = {}
        """What each of them runs now, which after a failure is a part of its batch."""
        self._threads = 0
        self._width = 1
        self._stopping = False

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def check_room(self) -> None:
        if len(self._waiting) >= self._most_waiting:
            raise overloaded(f"the model's queue is full, at {self._most_waiting:,} requests")

    def stop(self) -> None:
        """Finish the jobs, and end the threads. A later job starts one again."""
        with self._changed:
            self._stopping = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._threads)
            self._stopping = False

    async def submit(self, job: Job) -> Answer:
        """Once cancelled, a job leaves the queue. A batch that nobody waits for is stopped."""
        ticket = _Ticket(job, asyncio.get_running_loop().create_future())
        with self._changed:
            self.check_room()
            self._waiting.append(ticket)
            self._wake()
        try:
            return await ticket.future
        except asyncio.CancelledError:
            with self._changed:
                if ticket in self._waiting:
                    self._waiting.remove(ticket)
                for options, batch in self._running.items():
                    options.terminate = all(each.future.cancelled() for each in batch)
            raise

    def _wake(self) -> None:
        if not self._may_start():
            return
        if self._threads > len(self._taken):
            self._changed.notify()
        else:
            threading.Thread(target=self._work, name="flowrt-batcher", daemon=True).start()
            self._threads += 1

    def _may_start(self) -> bool:
        return bool(self._waiting) and len(self._taken) < max(self._width, self._division()[0])

    def _division(self) -> tuple[int, int]:
        """Among how many batches the jobs are to be divided, and how many each may take."""
        jobs, cores = len(self._waiting) + sum(map(len, self._taken)), self._cores
        if jobs < _LEAST_FOR_A_CORE * cores or self._waiting[0].job.share * cores > 1:
            return 1, jobs
        return cores, math.ceil(jobs / cores)

    def _work(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._changed:
            while not self._may_start():
                if self._stopping and not self._waiting:
                    self._threads -= 1
                    self._changed.notify_all()
                    return False
                self._changed.wait()
            self._taken.append(batch := self._take())
            self._wake()
        self._run_batch(batch)
        with self._changed:
            self._taken.remove(batch)
        # A cluster grows and shrinks. If it cannot be reached, the next batch reports that.
        with suppress(FlowrtError):
            self._width = min(self._ask_width(), _MOST_THREADS)
        return True

    def _take(self) -> list[_Ticket]:
        parts, most = self._division()
        oldest, *others = self._waiting
        batch, group, room = [oldest], oldest.job.group, 1 / parts - oldest.job.share
        self._waiting = []
        for ticket in others:
            fits = len(batch) < most and ticket.job.share <= room + 1e-9
            if fits and group is not None and ticket.job.group == group:
                batch.append(ticket)
                room -= ticket.job.share
            else:
                self._waiting.append(ticket)
        return batch

    def _run_batch(self, batch: Sequence[_Ticket]) -> None:
        """If it fails, its halves run apart, until each error is one job's own."""
        options = RunOptions()
        with self._changed:
            batch = [ticket for ticket in batch if not ticket.future.cancelled()]
            if not batch:
                return
            self._running[options] = batch
        started = perf_counter_ns()
        try:
            answers = self._run([ticket.job for ticket in batch], options)
        except BaseException as error:  # Even a library's panic must not end this thread.
            if len(batch) == 1 or isinstance(error, ClusterUnavailable):
                for ticket in batch:
                    ticket.settle(_ordinary(error))
                return
        else:
            self._deliver(batch, answers, started)
            return
        finally:
            with self._changed:
                del self._running[options]
        self._run_batch(batch[: len(batch) // 2])
        self._run_batch(batch[len(batch) // 2 :])

    def _deliver(self, batch: Sequence[_Ticket], answers: Sequence[Answer], started: int) -> None:
        run_ns = perf_counter_ns() - started
        waits = [started - ticket.queued_ns for ticket in batch]
        self._statistics.add_batch(sum(ticket.job.rows for ticket in batch), waits, run_ns)
        for ticket, answer, wait in zip(batch, answers, waits, strict=True):
            answer.queue_ns, answer.run_ns, answer.batch_requests = wait, run_ns, len(batch)
            ticket.settle(answer)


def _ordinary(error: BaseException) -> Exception:
    """A future cannot hold StopIteration, and SystemExit would end the event loop."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    failure = Fail(f"the run raised {error!r}")
    failure.__cause__ = error
    return failure

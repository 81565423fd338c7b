"""A session's use of a cluster: connect, spread shards, keep batches flowing, and let go."""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from distributed import Client

from flowrt.errors import Fail
from flowrt.partition.batching.proof import SeparateRows
from flowrt.schedule.cluster.connection import Connection, address_of
from flowrt.schedule.cluster.dispatch import Dispatcher
from flowrt.schedule.cluster.roster import Roster
from flowrt.schedule.executable import Executable
from flowrt.schedule.local.runner import LocalRunner
from flowrt.schedule.overlap import MAX_WIDTH, overlapped
from flowrt.schedule.serialization import PortableModel, Releasable
from flowrt.schedule.sharding import (
    Shapes,
    Sharding,
    choose_sharding,
    count_elements,
    join_results,
    milliseconds,
    shapes_of,
    split_feeds,
)
from flowrt.schedule.tasks import Run, Values
from flowrt.schedule.threads import current_worker
from flowrt_kernels.locks import ForkSafeLock
from flowrt_kernels.specs import Value

# About what the client and the scheduler spend on one more shard.
_SHARD_SECONDS = 2e-3
# Batches that wait at each worker, so that it never idles while results and feeds travel.
_QUEUED = 2


class ClusterRunner:
    """Inside a worker's task it runs there, since waiting on other tasks could deadlock."""

    def __init__(self, scheduler: Client | str, threads: int, shards: int, wait: float) -> None:
        self.address = address_of(scheduler)
        self._scheduler = scheduler
        self._threads, self._shards, self._wait = threads, shards, wait
        self._local = LocalRunner("threads", threads, shards)
        self._lock = ForkSafeLock()
        self._process = os.getpid()
        self._dispatcher: Dispatcher | None = None
        self._runs = 0
        self._closed = False

    def __reduce__(self) -> tuple[object, ...]:
        return ClusterRunner, (self.address, self._threads, self._shards, self._wait)

    def prepare(self, executable: Executable) -> None:
        with self._connected():
            pass

    def arrange(self, executable: Executable, shapes: Shapes) -> tuple[Executable, Sharding]:
        if current_worker():
            return self._local.arrange(executable, shapes)
        with self._connected() as dispatcher:
            return executable, self._sharding(executable, shapes, len(dispatcher.roster.members()))

    def run(self, executable: Executable, feeds: Values, run: Run) -> list[Value]:
        if current_worker():
            return self._local.run(executable, feeds, run)
        with self._connected() as dispatcher:
            dispatcher.roster.wait_for_one(run.context.check_stopped)
            workers = len(dispatcher.roster.members())
            count = self._sharding(executable, shapes_of(feeds), workers).count
            if count == 1 or not isinstance(rows := executable.rows, SeparateRows):
                return dispatcher.run(executable, [feeds], run)[0]
            jobs = [
                partial(_run_shard, dispatcher, executable, shard, index)
                for index, shard in enumerate(split_feeds(rows, feeds, count))
            ]
            return join_results(rows.outputs, list(overlapped(jobs, run, lambda: MAX_WIDTH)))

    def run_each(
        self, executable: Executable, pieces: Sequence[Values], run: Run
    ) -> list[list[Value]]:
        if current_worker():
            return self._local.run_each(executable, pieces, run)
        with self._connected() as dispatcher:
            return dispatcher.run(executable, pieces, run)

    def width(self) -> int:
        if current_worker():
            return 1
        with self._connected() as dispatcher:
            return max(_QUEUED, sum(m.threads + _QUEUED for m in dispatcher.roster.members()))

    def map_tasks(
        self, model: PortableModel, function: Callable[..., Any], items: Iterable[Any], run: Run
    ) -> Generator[tuple[Any, Any], None, None]:
        engine = model.open()
        for item in items:
            yield item, function(engine, self, run, item)

    def runs_tasks_remotely(self, executable: Executable) -> bool:
        return False

    def ask_workers(self, question: Callable[[], Any], run: Run) -> dict[str, Any]:
        with self._connected() as dispatcher:
            check = run.context.check_stopped
            dispatcher.roster.wait_for_one(check)
            workers = [member.address for member in dispatcher.roster.members()]
            return dispatcher.connection.ask_workers(question, workers, check)

    def keep_on_workers(self, name: str, value: Releasable) -> bool:
        """Put the value on every worker, if this is the cluster that Dask collections go to."""
        try:
            current = Client.current()
        except ValueError:
            return False
        if current_worker():
            return False
        with self._connected() as dispatcher:
            if address_of(current) != address_of(dispatcher.connection.client):
                return False
            dispatcher.connection.keep(name, value)
            return True

    def close(self) -> None:
        """The last run under way frees the workers' memory."""
        with self._lock:
            self._leave_the_parent()
            self._closed = True
            if self._dispatcher is None or self._runs:
                return
            dispatcher, self._dispatcher = self._dispatcher, None
            self._finalizer.detach()
        dispatcher.roster.close()

    @contextmanager
    def _connected(self) -> Iterator[Dispatcher]:
        with self._lock:
            self._leave_the_parent()
            if self._closed:
                raise Fail("the session is closed")
            if self._dispatcher is None:
                self._dispatcher = Dispatcher(
                    Connection(self._scheduler), self._wait, self._threads
                )
                roster = self._dispatcher.roster
                self._finalizer = weakref.finalize(self, _close_abandoned, roster, self._process)
            dispatcher = self._dispatcher
            self._runs += 1
        try:
            yield dispatcher
        finally:
            with self._lock:
                self._runs -= 1
            if self._closed:
                self.close()

    def _leave_the_parent(self) -> None:
        """A forked child cannot use its parent's client, nor free its parent's weights."""
        if self._process != os.getpid():
            self._process, self._scheduler = os.getpid(), self.address
            self._dispatcher, self._runs = None, 0

    def _sharding(self, executable: Executable, shapes: Shapes, workers: int) -> Sharding:
        def advise(length: int) -> Sharding:
            if executable.obstacle:
                return Sharding(1, executable.obstacle)
            if workers < 2:
                return Sharding(1, f"the cluster has {'one worker' if workers else 'no workers'}")
            seconds = executable.nominal_costs.whole.at(count_elements(shapes)).total
            # More shards shorten the work and lengthen the sending. This makes the sum least.
            count = max(1, min(length, workers, round(math.sqrt(seconds / _SHARD_SECONDS))))
            verdict = f"goes to {count} workers" if count > 1 else "is too little to spread"
            work = f"an estimated {milliseconds(seconds)} of work"
            return Sharding(count, f"the rows are separate, and {work} {verdict}")

        return choose_sharding(executable.rows, shapes, self._shards, advise)


def _run_shard(
    dispatcher: Dispatcher, executable: Executable, feeds: Values, index: int, run: Run
) -> list[Value]:
    return dispatcher.run(executable, [feeds], replace(run, shard=index))[0]


def _close_abandoned(roster: Roster, process: int) -> None:
    if process != os.getpid():
        return
    # The collector may be running in the client's own thread, which closing waits for.
    if threading.main_thread().is_alive():
        threading.Thread(target=roster.close, daemon=True).start()
    else:
        roster.close()

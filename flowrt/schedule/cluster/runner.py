"""A session's use of a cluster: connect, turn batches and items into tasks, and let go."""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections.abc import Callable, Coroutine, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from distributed import Client

from flowrt.errors import Fail, FlowrtError
from flowrt.partition.assign import HOST
from flowrt.partition.batching.proof import SeparateRows
from flowrt.schedule import serialization, sharding
from flowrt.schedule.cluster.clocks import Clocks
from flowrt.schedule.cluster.connection import Address, Connection
from flowrt.schedule.cluster.dispatch import Batch, Dispatcher
from flowrt.schedule.cluster.downloads import Reference
from flowrt.schedule.cluster.tasks import StageFunction, TaskSpec, item_function
from flowrt.schedule.cluster.uploads import Uploads
from flowrt.schedule.cluster.workers import Workers
from flowrt.schedule.executable import Executable
from flowrt.schedule.local.runner import LocalRunner
from flowrt.schedule.overlap import MAX_WIDTH, overlapped
from flowrt.schedule.serialization import PortableModel
from flowrt.schedule.sharding import Shapes, Sharding, shapes_of
from flowrt.schedule.stages import Stage, stages_of, weight_bytes
from flowrt.schedule.tasks import Run, Values
from flowrt.schedule.threads import current_worker
from flowrt_kernels.locks import ForkSafeLock
from flowrt_kernels.specs import Value

# About what the client and the scheduler spend on one more shard.
_SHARD_SECONDS = 2e-3
# Assumed before there are workers to ask. It is small, so large models get stages of even size.
_UNKNOWN_ROOM = 256_000_000

_Stages = tuple[dict[Stage, Reference], dict[str, int]]


class _Cluster:
    """One connection, and all that is lost with it."""

    def __init__(self, address: Address, wait: float) -> None:
        self.connection = Connection(address)
        self.workers = Workers(self.connection, wait)
        self.uploads = Uploads(self.connection, self.workers)
        self.dispatcher = Dispatcher(self.connection, self.workers)
        self.clocks = Clocks(self.workers)
        self._stages = weakref.WeakKeyDictionary[Executable, _Stages]()
        self._models: dict[str, Reference] = {}
        self._offering = threading.RLock()

    def model(self, model: PortableModel) -> Reference:
        """The whole model. Unless it is cut into stages, it shares packed weights with `run`."""
        with self._offering:
            if model.token not in self._models:
                device = "the model" if _is_staged(model.open().usual) else HOST
                self._models[model.token] = self.uploads.offer(model.constructor(), device, self)
            return self._models[model.token]

    def run(
        self, executable: Executable, pieces: Sequence[Values], threads: int, run: Run
    ) -> list[list[Value]]:
        """The outputs for each piece. The pieces travel together, in one task for each stage."""
        with self._offering:
            if executable not in self._stages:
                found, offered = stages_of(executable.plan), {}
                for stage in found:
                    make = partial(StageFunction, stage, executable.backends, threads)
                    offered[stage] = self.uploads.offer(make, stage.device, executable)
                self._stages[executable] = offered, weight_bytes(found)
            stages, sizes = self._stages[executable]
        specs: list[TaskSpec] = []
        writers: dict[str, int] = {}
        for stage, function in stages.items():
            feeds = [{n: piece[n] for n in stage.inputs if n not in writers} for piece in pieces]
            arguments = feeds, run.shard, run.timeline is not None
            needs = list(dict.fromkeys(writers[name] for name in stage.inputs if name in writers))
            wanted = not {*stage.outputs}.isdisjoint(executable.plan.graph.outputs)
            writers.update(dict.fromkeys(stage.outputs, len(specs)))
            specs.append(TaskSpec(stage.name, function, arguments, needs, wanted))
        scale = sharding.count_elements(shapes_of(pieces[0])).bit_length()
        batch = Batch(specs, sizes, (executable.token, len(pieces), scale))
        wait = partial(self.connection.wait, check=run.context.check_stopped)
        results = wait(self.dispatcher.run, batch) if specs else []
        if run.timeline is not None:
            by_stage = {name: found for _, events in results for name, found in events.items()}
            shifted = [wait(self.clocks.shifted, e) for found in by_stage.values() for e in found]
            run.timeline.tasks.extend(filter(None, shifted))
        return [
            executable.outputs(piece, [values[index] for values, _ in results])
            for index, piece in enumerate(pieces)
        ]

    def close(self) -> None:
        try:
            self.uploads.close()
        finally:
            self.connection.client.close()


class ClusterRunner:
    """Inside a worker's task it runs there, since waiting on other tasks could deadlock."""

    def __init__(self, scheduler: Any, threads: int, shards: int, wait: float) -> None:
        self.address: str = Address.of(scheduler)
        self._threads, self._shards, self._wait = threads, shards, wait
        self._local = LocalRunner("threads", threads, shards)
        self._lock = ForkSafeLock()
        self._process = os.getpid()
        self._cluster: _Cluster | None = None
        self._finalizer: weakref.finalize[..., ClusterRunner]
        self._runs, self._closed = 0, False

    def __reduce__(self) -> tuple[object, ...]:
        return ClusterRunner, (self.address, self._threads, self._shards, self._wait)

    def prepare(self, executable: Executable) -> None:
        with self._connected():
            pass

    def weight_limit(self) -> float:
        with self._connected() as cluster:
            return min((worker.room for worker in cluster.workers.usable()), default=_UNKNOWN_ROOM)

    def arrange(self, executable: Executable, shapes: Shapes) -> tuple[Executable, Sharding]:
        if current_worker():
            return self._local.arrange(executable, shapes)
        with self._connected() as cluster:
            return executable, self._sharding(executable, shapes, len(cluster.workers.usable()))

    def run(self, executable: Executable, feeds: Values, run: Run) -> list[Value]:
        if current_worker():
            return self._local.run(executable, feeds, run)
        with self._connected() as cluster:

            def run_shard(feeds: Values, index: int, run: Run) -> list[Value]:
                return cluster.run(executable, [feeds], self._threads, replace(run, shard=index))[0]

            workers = len(cluster.workers.usable(run.context.check_stopped))
            count = self._sharding(executable, shapes_of(feeds), workers).count
            if count == 1 or not isinstance(rows := executable.rows, SeparateRows):
                return run_shard(feeds, 0, run)
            shards = enumerate(sharding.split_feeds(rows, feeds, count))
            jobs = [partial(run_shard, shard, index) for index, shard in shards]
            parts = list(overlapped(jobs, run, lambda: MAX_WIDTH))
            return sharding.join_results(rows.outputs, parts)

    def run_each(
        self, executable: Executable, pieces: Sequence[Values], run: Run
    ) -> list[list[Value]]:
        if current_worker():
            return self._local.run_each(executable, pieces, run)
        with self._connected() as cluster:
            return cluster.run(executable, pieces, self._threads, run)

    def width(self) -> int:
        if current_worker():
            return 1
        with self._connected() as cluster:
            return cluster.dispatcher.width()

    def map_tasks(
        self, model: PortableModel, function: Callable[..., Any], items: Iterable[Any], run: Run
    ) -> Generator[tuple[Any, Any], None, None]:
        engine = model.open()
        if current_worker():
            yield from self._local.map_tasks(model, function, items, run)
            return
        if not self.runs_tasks_remotely(engine.usual):
            calls = (partial(lambda i, r: (i, function(engine, self, r, i)), i) for i in items)
            yield from overlapped(calls, run, self.width)
            return
        with self._connected() as cluster:
            make = partial(item_function, cluster.model(model), function, self._threads)
            offered = cluster.uploads.offer(make, HOST, make)
            sizes = {HOST: sum(weight_bytes(stages_of(engine.usual.plan)).values())}

            def run_item(item: Any) -> Coroutine[Any, Any, list[Any]]:
                spec = TaskSpec("rows", offered, [serialization.dumps(item)])
                return cluster.dispatcher.run(Batch([spec], sizes, offered))

            check = run.context.check_stopped
            width = partial(cluster.dispatcher.width, check)
            with closing(cluster.connection.as_completed(run_item, items, width, check)) as done:
                yield from ((item, value) for item, [value] in done)

    def runs_tasks_remotely(self, executable: Executable) -> bool:
        return not (_is_staged(executable) or current_worker())

    def slots(self, run: Run) -> int:
        if current_worker():
            return 1
        with self._connected() as cluster:
            check = run.context.check_stopped
            cluster.connection.wait(cluster.workers.wait_for, {HOST: 0}, check=check)
            return max(1, sum(worker.threads for worker in cluster.workers.usable(check)))

    def offer(self, model: PortableModel) -> Callable[[], Any] | None:
        try:
            current = None if current_worker() else Address.of(Client.current())
        except (ValueError, FlowrtError):
            current = None
        if current is None:
            return None
        with self._connected() as cluster:
            same = current == Address.of(cluster.connection.client)
            return cluster.model(model).load if same else None

    def close(self) -> None:
        """The last run under way frees the workers' memory."""
        with self._lock:
            self._leave_the_parent()
            self._closed = True
            if self._cluster is None or self._runs:
                return
            cluster, self._cluster = self._cluster, None
            self._finalizer.detach()
        cluster.close()

    @contextmanager
    def _connected(self) -> Iterator[_Cluster]:
        with self._lock:
            self._leave_the_parent()
            if self._closed:
                raise Fail("the session is closed")
            if self._cluster is not None and self._cluster.connection.lost:
                self._cluster = None
                self._finalizer()
            if self._cluster is None:
                self._cluster = _Cluster(Address.of(self.address), self._wait)
                self._finalizer = weakref.finalize(self, _abandon, self._cluster, self._process)
            cluster = self._cluster
            self._runs += 1
        try:
            yield cluster
        finally:
            with self._lock:
                self._runs -= 1
            if self._closed:
                self.close()

    def _leave_the_parent(self) -> None:
        """A forked child cannot use its parent's client, nor free its parent's weights."""
        if self._process != os.getpid():
            self._process, self._cluster, self._runs = os.getpid(), None, 0

    def _sharding(self, executable: Executable, shapes: Shapes, workers: int) -> Sharding:
        def advise(length: int) -> Sharding:
            if executable.obstacle:
                return Sharding(1, executable.obstacle)
            if workers < 2:
                return Sharding(1, f"the cluster has {'one worker' if workers else 'no workers'}")
            seconds = executable.nominal_costs.whole.at(sharding.count_elements(shapes)).total
            # More shards shorten the work and lengthen the sending. This makes the sum least.
            count = max(1, min(length, workers, round(math.sqrt(seconds / _SHARD_SECONDS))))
            verdict = f"goes to {count} workers" if count > 1 else "is too little to spread"
            work = f"an estimated {sharding.milliseconds(seconds)} of work"
            return Sharding(count, f"the rows are separate, and {work} {verdict}")

        return sharding.choose_sharding(executable.rows, shapes, self._shards, advise)


def _is_staged(executable: Executable) -> bool:
    return len({stage.device for stage in stages_of(executable.plan)}) > 1


def _abandon(cluster: _Cluster, process: int) -> None:
    if process != os.getpid():
        return
    # The collector may be running in the client's own thread, which closing waits for.
    if threading.main_thread().is_alive():
        threading.Thread(target=cluster.close, daemon=True).start()
    else:
        cluster.close()

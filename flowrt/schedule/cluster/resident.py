"""The worker's side: one device's weights and programs, and the tasks that fill and use them.

A `Resident` is a Dask actor. So it is never spilled or moved, and it goes when its future does,
even if the client is killed.
"""

from __future__ import annotations

import gc
import math
import pickle
import tempfile
from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from distributed import Worker

from flowrt.device.backend import RunContext
from flowrt.graph import Weight
from flowrt.graph.weights import WeightStore
from flowrt.schedule import serialization
from flowrt.schedule.tasks import CompiledTask, Run, Values
from flowrt.schedule.threads import (
    borrow_threads,
    current_worker,
    default_thread_count,
    return_threads,
)
from flowrt.schedule.timeline import TaskEvent, Timeline
from flowrt_kernels.dtypes import Array, DType
from flowrt_kernels.locks import ForkSafeLock
from flowrt_kernels.simd.runtime.memory import release_arenas
from flowrt_kernels.specs import read_only


class NotResident(Exception):
    """The worker has restarted, or has given this device up."""


@dataclass(frozen=True)
class Order:
    """What a leg's task is to do."""

    lease: str
    worker: str
    """Its address as the client knows it."""
    program: str
    threads: int
    shard: int
    traced: bool


@dataclass
class Outcome:
    values: list[Values]
    """For each piece of the batch."""
    events: dict[str, list[TaskEvent]]
    """By program: this leg's, and those of the legs that it read from."""

    def __sizeof__(self) -> int:
        return sum(getattr(v, "nbytes", 0) for piece in self.values for v in piece.values())


class _Spool:
    """Unpacked weights lie in a nameless file, so that memory holds only their packed form."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(dir=current_worker().local_directory)  # noqa: SIM115
        self._lock = ForkSafeLock()
        self.received_bytes = 0
        self._written: list[range] = []

    def write(self, offset: int, content: bytes) -> None:
        with self._lock:
            self._file.seek(offset)
            self._file.write(content)
            self.received_bytes += len(content)
            self._written.append(range(offset, offset + len(content)))

    def holds(self, offset: int, length: int) -> bool:
        """False if Dask made the actor afresh, on a worker that restarted at its old address."""
        for part in sorted(self._written, key=lambda part: part.start):
            if offset in part:
                offset, length = part.stop, length - (part.stop - offset)
        return length <= 0

    def read(self, offset: int, dtype: DType, shape: tuple[int, ...]) -> Array:
        array = np.empty(shape, dtype)
        with self._lock:
            self._file.seek(offset)
            self._file.readinto(array.reshape(-1).view(np.uint8).data)
        return array

    def __del__(self) -> None:
        self._file.close()


class Resident:
    def __init__(self) -> None:
        self.spool = _Spool()
        self.weights = WeightStore()
        self.programs: dict[str, tuple[list[CompiledTask], Sequence[str]]] = {}


def store(lease: str, offset: int, content: bytes) -> None:
    _resident(lease).spool.write(offset, content)


def install(
    lease: str, program: str, offsets: Mapping[str, int], kept: Collection[str], *parts: bytes
) -> None:
    """Compile a leg, and forget the programs that are not `kept`."""
    resident = _resident(lease)

    def weight(identity: tuple[str, DType, tuple[int, ...]]) -> Weight:
        key, dtype, shape = identity
        if not resident.spool.holds(offsets[key], math.prod(shape) * dtype.itemsize):
            raise NotResident(lease)
        return Weight(key, dtype, shape, partial(resident.spool.read, offsets[key], dtype, shape))

    leg, backends = serialization.loads(b"".join(parts), weight)
    tasks = [CompiledTask(task, backends, resident.weights) for task in leg.tasks]
    backends.close_with(tasks[0])
    for task in tasks:
        _ = task.program
    older = {name: value for name, value in resident.programs.items() if name in kept}
    resident.programs = older | {program: (tasks, leg.outputs)}


def run_leg(order: Order, *given: bytes | Outcome) -> Outcome:
    """`given` are the parts of the pickled feeds, and the outcomes of earlier legs."""
    if (program := _resident(order.lease).programs.get(order.program)) is None:
        raise NotResident(order.lease)
    tasks, outputs = program
    earlier = [item for item in given if isinstance(item, Outcome)]
    feeds = pickle.loads(b"".join(item for item in given if not isinstance(item, Outcome)))
    timeline = Timeline(0) if order.traced else None
    results = []
    threads = borrow_threads(min(order.threads, default_thread_count()))
    try:
        run = Run(RunContext(threads), timeline, order.shard)
        for sources in zip(feeds, *(outcome.values for outcome in earlier), strict=True):
            known = {name: read_only(value) for name, value in ChainMap(*sources).items()}
            for task in tasks:
                known.update(task.on_host(run, known))
            results.append({name: known[name] for name in outputs})
    finally:
        return_threads()
    events = {name: found for outcome in earlier for name, found in outcome.events.items()}
    if timeline is not None:
        events[order.program] = [_for_the_client(e, order.worker) for e in timeline.tasks]
    return Outcome(results, events)


def vacate(leases: Collection[str], dask_worker: Worker) -> None:
    """Free the memory now, and not when the scheduler gets round to it."""
    for lease in leases:
        dask_worker.state.actors.pop(lease, None)
    gc.collect()
    release_arenas()


def _resident(lease: str) -> Resident:
    resident = current_worker().state.actors.get(lease)
    if not isinstance(resident, Resident):
        raise NotResident(lease)
    return resident


def _for_the_client(event: TaskEvent, worker: str) -> TaskEvent:
    """Subgraphs would take their weights along."""
    steps = [
        step._replace(node=replace(step.node, subgraphs={})) if step.node.subgraphs else step
        for step in event.steps
    ]
    return replace(event, steps=steps, worker=worker)

"""The tasks that run on workers: a stage of a batch, and an item of a job."""

import pickle
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any, NamedTuple

from flowrt.device.backend import Backends, RunContext
from flowrt.graph.weights import WeightStore
from flowrt.schedule.cluster.downloads import Reference, WorkerCache
from flowrt.schedule.local.runner import LocalRunner
from flowrt.schedule.stages import Stage
from flowrt.schedule.tasks import CompiledTask, Run, Values
from flowrt.schedule.threads import (
    borrow_threads,
    default_thread_count,
    return_threads,
    task_cancelled,
)
from flowrt.schedule.timeline import TaskEvent, Timeline
from flowrt_kernels.specs import read_only


@dataclass
class StageResult:
    values: list[Values]
    """For each piece of the batch."""
    events: dict[str, list[TaskEvent]]
    """By stage: this one's, and those of the stages that it read from."""
    seconds: float

    def __sizeof__(self) -> int:
        return sum(getattr(v, "nbytes", 0) for piece in self.values for v in piece.values())


@dataclass(frozen=True)
class StageCall:
    """A stage's task. It is called on a worker, with the results of the stages that it reads."""

    stage: Reference
    device: str
    holders: Mapping[str, Sequence[str]]
    """The workers that are to hold each device's weights. If it is empty, any worker may."""
    feeds: Sequence[Values]
    threads: int
    shard: int
    traced: bool

    def pickled(self, holders: Mapping[str, Sequence[str]]) -> bytes:
        return pickle.dumps(replace(self, holders=holders), pickle.HIGHEST_PROTOCOL)

    def __call__(self, *earlier: StageResult) -> StageResult:
        cache = WorkerCache.of(self.stage)
        cache.claim(self.device, self.holders)
        stage, tasks = cache.load(self.stage, _compile, self.device)
        timeline, start, values = Timeline(0), perf_counter(), []
        threads = borrow_threads(min(self.threads, default_thread_count()))
        try:
            context = RunContext(threads, stopped=task_cancelled())
            run = Run(context, timeline if self.traced else None, self.shard)
            for sources in zip(self.feeds, *(result.values for result in earlier), strict=True):
                known = {name: read_only(value) for name, value in ChainMap(*sources).items()}
                for task in tasks:
                    known.update(task.on_host(run, known))
                values.append({name: known[name] for name in stage.outputs})
        finally:
            return_threads()
        events = {name: found for result in earlier for name, found in result.events.items()}
        events[stage.name] = [_for_the_client(e, cache.worker.address) for e in timeline.tasks]
        seconds = max([perf_counter() - start, *(result.seconds for result in earlier)])
        return StageResult(values, events, seconds)


class ItemResult(NamedTuple):
    value: Any
    seconds: float


def run_item(model: Reference, threads: int, function: Reference, item: Any) -> ItemResult:
    engine, call = model.load(), function.load()
    threads = min(threads, default_thread_count())
    run = Run(RunContext(threads or default_thread_count(), stopped=task_cancelled()))
    start = perf_counter()
    value = call(engine, LocalRunner("threads", threads, 0), run, item)
    return ItemResult(value, perf_counter() - start)


def _compile(
    sent: tuple[Stage, Backends], weights: WeightStore
) -> tuple[Stage, list[CompiledTask]]:
    stage, backends = sent
    tasks = [CompiledTask(task, backends, weights) for task in stage.tasks]
    backends.close_with(tasks[0])
    for task in tasks:
        _ = task.program
    return stage, tasks


def _for_the_client(event: TaskEvent, worker: str) -> TaskEvent:
    """Subgraphs would take their weights along."""
    steps = [
        step._replace(node=replace(step.node, subgraphs={})) if step.node.subgraphs else step
        for step in event.steps
    ]
    return replace(event, steps=steps, worker=worker)

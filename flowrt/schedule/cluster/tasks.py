"""What runs on workers: a function that the client has offered, for a stage or a job's items."""

import pickle
from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any, NamedTuple

from dask.sizeof import sizeof
from distributed import get_worker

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


class TaskSpec(NamedTuple):
    """One Dask task: `function(*arguments, *values)`, with the values of the tasks it `needs`."""

    name: str
    function: Reference
    arguments: Sequence[Any]
    needs: Sequence[int] = ()
    wanted: bool = True
    """Whether its value comes to the client."""


class TaskResult(NamedTuple):
    """The figures cover the tasks that it needed too: the slowest one, and the bytes of all."""

    value: Any
    seconds: float
    worker: str
    nbytes: int


def run_task(spec: TaskSpec, holders: dict[str, list[str]], *earlier: TaskResult) -> TaskResult:
    cache = WorkerCache.of(spec.function.client)
    cache.claim(spec.function.device, holders)
    function, start = cache.load(spec.function), perf_counter()
    value = function(*spec.arguments, *(result.value for result in earlier))
    times = [(perf_counter() - start, cache.worker.address), *(r[1:3] for r in earlier)]
    return TaskResult(value, *max(times), sizeof(value) + sum(r.nbytes for r in earlier))


StageValue = tuple[list[Values], dict[str, list[TaskEvent]]]
"""The outputs for each piece of a batch, and by name the events of the stages so far."""


class StageFunction:
    def __init__(self, stage: Stage, backends: Backends, threads: int, weights: WeightStore):
        self._stage, self._threads = stage, threads
        self._tasks = [CompiledTask(task, backends, weights) for task in stage.tasks]
        backends.close_with(self)
        for task in self._tasks:
            _ = task.program

    def __call__(
        self, feeds: Sequence[Values], shard: int, traced: bool, *earlier: StageValue
    ) -> StageValue:
        timeline, outputs = Timeline(0), []
        threads = borrow_threads(min(self._threads, default_thread_count()))
        try:
            context = RunContext(threads, stopped=task_cancelled())
            run = Run(context, timeline if traced else None, shard)
            for sources in zip(feeds, *(values for values, _ in earlier), strict=True):
                known = {name: read_only(value) for name, value in ChainMap(*sources).items()}
                for task in self._tasks:
                    known.update(task.on_host(run, known))
                outputs.append({name: known[name] for name in self._stage.outputs})
        finally:
            return_threads()
        own = {self._stage.name: [*map(_for_the_client, timeline.tasks)]}
        return outputs, dict(ChainMap(own, *(events for _, events in earlier)))


def item_function(
    model: Reference, function: Callable[..., Any], threads: int, weights: WeightStore
) -> Callable[[bytes], Any]:
    engine, threads = model.load(), min(threads, default_thread_count())

    def call(item: bytes) -> Any:
        run = Run(RunContext(threads or default_thread_count(), stopped=task_cancelled()))
        return function(engine, LocalRunner("threads", threads, 0), run, pickle.loads(item))

    return call


def _for_the_client(event: TaskEvent) -> TaskEvent:
    """Subgraphs would take their weights along."""
    steps = [
        step._replace(node=replace(step.node, subgraphs={})) if step.node.subgraphs else step
        for step in event.steps
    ]
    return replace(event, steps=steps, worker=get_worker().address)

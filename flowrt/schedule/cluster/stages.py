"""Group a plan's tasks into stages: what one worker does with a batch before it passes it on."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from time import perf_counter

from flowrt.device.backend import Backends, Partition, RunContext, device_kind
from flowrt.graph.weights import WeightStore
from flowrt.partition.assign import HOST
from flowrt.partition.plan import TaskPlan
from flowrt.partition.stages import node_weights
from flowrt.partition.transfer import Transfer
from flowrt.schedule.cluster.downloads import Reference, WorkerCache
from flowrt.schedule.tasks import CompiledTask, Run, Values, boundary
from flowrt.schedule.threads import (
    borrow_threads,
    default_thread_count,
    return_threads,
    task_cancelled,
)
from flowrt.schedule.timeline import TaskEvent, Timeline
from flowrt_kernels.specs import read_only


@dataclass(frozen=True, eq=False)
class Stage:
    """One Dask task. Its transfers are in it, since Dask moves a task's inputs to its worker."""

    name: str
    device: str
    """The CPU device whose worker runs it. Other kinds of device hang from the host."""
    tasks: Sequence[Partition | Transfer]
    inputs: Sequence[str]
    outputs: Sequence[str]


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


def stages_of(plan: TaskPlan) -> list[Stage]:
    runs = [(device, list(run)) for device, run in groupby(_beside_readers(plan), key=_home)]
    needed = set(plan.graph.outputs)
    stages: list[Stage] = []
    for device, tasks in reversed(runs):
        read = dict.fromkeys(name for task in tasks for name in boundary(task)[0])
        written = dict.fromkeys(name for task in tasks for name in boundary(task)[1])
        inputs = [name for name in read if name not in written]
        if outputs := [name for name in written if name in needed]:
            name = next((task for task in tasks if isinstance(task, Partition)), tasks[0]).name
            stages.insert(0, Stage(name, device, tasks, inputs, outputs))
            needed.update(inputs)
    return stages


def weight_bytes(stages: Sequence[Stage]) -> dict[str, int]:
    """What each device's worker must hold."""
    held: dict[str, dict[str, int]] = {}
    for stage in stages:
        sizes = held.setdefault(stage.device, {})
        for graph in [task.graph for task in stage.tasks if isinstance(task, Partition)]:
            for node in graph:
                sizes.update(node_weights(graph, node))
    return {device: sum(sizes.values()) for device, sizes in held.items()}


def _home(task: Partition | Transfer) -> str:
    return task.device if device_kind(task.device) == "cpu" else HOST


def _beside_readers(plan: TaskPlan) -> list[Partition | Transfer]:
    """The tasks in order, with each transfer put off until just before its first reader."""
    waiting = {move.node.outputs[0]: move for move in plan.transfers}
    ordered: list[Partition | Transfer] = []
    for part in plan.partitions:
        ordered += [waiting.pop(name) for name in part.graph.inputs if name in waiting]
        ordered.append(part)
    return [*ordered, *waiting.values()]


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

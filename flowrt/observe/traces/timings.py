"""Sum up the steps of several runs: by node, by operator and by name scope."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from flowrt.device.work import Work, byte_count, subgraph_work, work
from flowrt.observe.plan import Plan
from flowrt.observe.traces.nesting import own_times
from flowrt.schedule.timeline import StepEvent, TaskEvent, Timeline

StepKey = tuple[str, str]
Event = tuple[TaskEvent, StepEvent]


@dataclass(frozen=True)
class Timing:
    name: str
    seconds: float
    """The median over the runs. Shards that ran side by side are added up."""
    share: float
    """Its fraction of the time of all nodes."""
    spread: float
    """Half the interquartile range, relative to the median."""
    flops: int
    bytes: int
    """Read and written, counting each tensor once. For a transfer, what it moves."""

    @property
    def gflops_per_second(self) -> float:
        return self.flops / self.seconds / 1e9 if self.seconds else 0.0


@dataclass(frozen=True)
class NodeTime(Timing):
    """One step as it ran, after its device's fusions. The steps of its subgraphs count apart."""

    op: str
    device: str
    partition: str
    origins: tuple[str, ...]
    kernel: str = ""
    kernel_reason: str = ""
    """Why that kernel is a slow one, if it is."""
    path: str = ""
    """Its name, within its module's path if the model gives one."""
    parent: str = ""
    """The If, Loop or Scan that it ran in."""
    calls: int = 1
    """How often it ran in one run of one shard."""


@dataclass(frozen=True)
class GroupTime(Timing):
    nodes: int


def step_key(task: TaskEvent, step: StepEvent) -> StepKey:
    return task.name, step.node.name


class Timings:
    def __init__(self, runs: Sequence[Timeline], plan: Plan) -> None:
        self._plan = plan
        self._samples: dict[StepKey, list[int]] = defaultdict(lambda: [0] * len(runs))
        self._parents = {s.parent for run in runs for task in run.tasks for s in task.steps}
        self.events: dict[StepKey, Event] = {}
        """The first event of each step."""
        for number, run in enumerate(runs):
            for task in run.tasks:
                for step, own in zip(task.steps, own_times(task.steps), strict=True):
                    key = step_key(task, step)
                    self._samples[key][number] += own
                    if key not in self.events:
                        self.events[key] = task, step
        self._medians = {key: statistics.median_low(each) for key, each in self._samples.items()}
        self.seconds = sum(self._medians.values()) / 1e9
        """The time of all nodes."""
        works = self._works(runs)
        self.nodes = {key: self._node_time(key, works[key]) for key in self.events}

    def groups(self, members: Mapping[str, Sequence[StepKey]]) -> list[GroupTime]:
        return [self._group_time(name, keys) for name, keys in members.items()]

    def _works(self, runs: Sequence[Timeline]) -> dict[StepKey, Work]:
        """Runs may differ in shape, so a step's work is that of the run with its median time."""
        chosen = {key: each.index(self._medians[key]) for key, each in self._samples.items()}
        works = dict.fromkeys(chosen, Work(0, 0))
        for number, run in enumerate(runs):
            for task in run.tasks:
                for step in task.steps:
                    if chosen[key := step_key(task, step)] == number:
                        works[key] += self._work(step)
        return works

    def _work(self, step: StepEvent) -> Work:
        node = step.node
        if node.operator.name == "Transfer":
            return Work(0, byte_count(step.inputs[0]))
        if node.name in self._parents:
            return Work(0, 0)
        done = step.work or work(node, step.inputs, step.outputs)
        # A back end need not time the nodes of a subgraph.
        return done + subgraph_work(node, self._plan.sizes) if node.subgraphs else done

    def _node_time(self, key: StepKey, done: Work) -> NodeTime:
        task, step = self.events[key]
        seconds = self._medians[key] / 1e9
        kernel, kernel_reason = self._plan._kernels.of_step(step.node, task.device)
        return NodeTime(
            name=step.node.name,
            seconds=seconds,
            share=self._share(seconds),
            spread=spread(self._samples[key]),
            flops=done.flops,
            bytes=done.bytes,
            op=step.node.operator.name,
            device=task.device,
            partition=task.name,
            origins=step.node.origins,
            kernel=kernel,
            # The steps of its subgraphs give their own reasons.
            kernel_reason="" if step.node.name in self._parents else kernel_reason,
            path=step.node.path,
            parent=step.parent,
            calls=step.calls,
        )

    def _group_time(self, name: str, keys: Sequence[StepKey]) -> GroupTime:
        rows = [self.nodes[key] for key in keys]
        seconds = sum(self._medians[key] for key in keys) / 1e9
        each_run = zip(*(self._samples[key] for key in keys), strict=True)
        return GroupTime(
            name=name,
            seconds=seconds,
            share=self._share(seconds),
            spread=spread(map(sum, each_run)),
            flops=sum(row.flops for row in rows),
            bytes=sum(row.bytes for row in rows),
            nodes=len(rows),
        )

    def _share(self, seconds: float) -> float:
        return seconds / self.seconds if self.seconds else 0.0


def spread(samples: Iterable[int]) -> float:
    """Half the interquartile range, relative to the median."""
    values = list(samples)
    if len(values) < 2:
        return 0.0
    low, median, high = statistics.quantiles(values, method="inclusive")
    return (high - low) / 2 / median if median else 0.0

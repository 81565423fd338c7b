"""Sum up the steps of several runs: by node, by operator and by name scope."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from flowrt.device.work import subgraph_work, work
from flowrt.display.names import split_scopes
from flowrt.observe.plan import Plan
from flowrt.schedule.timeline import StepEvent, TaskEvent, Timeline

StepKey = tuple[str, str]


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
    """Read and written, counting each tensor once."""

    @property
    def gflops_per_second(self) -> float:
        return self.flops / self.seconds / 1e9 if self.seconds else 0.0


@dataclass(frozen=True)
class NodeTime(Timing):
    """One step as it ran, after its device's fusions."""

    op: str
    device: str
    partition: str
    origins: tuple[str, ...]
    kernel: str = ""
    kernel_reason: str = ""
    """Why that kernel is a slow one, if it is."""


@dataclass(frozen=True)
class GroupTime(Timing):
    nodes: int


def step_key(task: TaskEvent, step: StepEvent) -> StepKey:
    return task.name, step.node.name


class Timings:
    def __init__(self, runs: Sequence[Timeline], plan: Plan) -> None:
        self._plan = plan
        self._samples: dict[StepKey, list[int]] = defaultdict(lambda: [0] * len(runs))
        # Each step's events in the first run that has it: one for each shard.
        first: dict[StepKey, tuple[int, list[tuple[TaskEvent, StepEvent]]]] = {}
        for number, run in enumerate(runs):
            for task in run.tasks:
                for step in task.steps:
                    key = step_key(task, step)
                    self._samples[key][number] += step.end_ns - step.start_ns
                    seen_in, events = first.setdefault(key, (number, []))
                    if seen_in == number:
                        events.append((task, step))
        self.seconds = sum(statistics.median(each) for each in self._samples.values()) / 1e9
        """The time of all nodes."""
        self.nodes = {key: self._node_time(key, events) for key, (_, events) in first.items()}

    def by_operator(self) -> list[GroupTime]:
        groups = defaultdict(list)
        for key, row in self.nodes.items():
            groups[row.op].append(key)
        return [self._group_time(op, keys) for op, keys in groups.items()]

    def by_scope(self) -> list[GroupTime]:
        """Each scope includes nested ones. Of scopes with the same nodes, the deepest is listed."""
        groups = defaultdict(list)
        for key, row in self.nodes.items():
            # A transfer is named after the value that it moves, but is no part of that scope.
            for scope in accumulate(split_scopes(row.name)[:-1] if row.origins else ()):
                groups[scope].append(key)
        deepest = {tuple(keys): scope for scope, keys in groups.items()}
        return [self._group_time(scope, keys) for keys, scope in deepest.items()]

    def _node_time(self, key: StepKey, events: Sequence[tuple[TaskEvent, StepEvent]]) -> NodeTime:
        task, step = events[0]
        works = [work(each.node, each.inputs, each.outputs) for _, each in events]
        done = sum(works, subgraph_work(step.node, self._plan.sizes))
        seconds = statistics.median(self._samples[key]) / 1e9
        return NodeTime(
            name=step.node.name,
            seconds=seconds,
            share=self._share(seconds),
            spread=_spread(self._samples[key]),
            flops=done.flops,
            bytes=done.bytes,
            op=step.node.operator.name,
            device=task.device,
            partition=task.name,
            origins=step.node.origins,
            **self._plan._step_kernel(step.node, task.device),
        )

    def _group_time(self, name: str, keys: Sequence[StepKey]) -> GroupTime:
        rows = [self.nodes[key] for key in keys]
        seconds = sum(row.seconds for row in rows)
        each_run = zip(*(self._samples[key] for key in keys), strict=True)
        return GroupTime(
            name=name,
            seconds=seconds,
            share=self._share(seconds),
            spread=_spread(map(sum, each_run)),
            flops=sum(row.flops for row in rows),
            bytes=sum(row.bytes for row in rows),
            nodes=len(rows),
        )

    def _share(self, seconds: float) -> float:
        return seconds / self.seconds if self.seconds else 0.0


def _spread(samples: Iterable[int]) -> float:
    values = list(samples)
    if len(values) < 2:
        return 0.0
    low, median, high = statistics.quantiles(values, method="inclusive")
    return (high - low) / 2 / median if median else 0.0

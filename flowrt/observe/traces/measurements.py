"""The timings of some runs, as tables and figures."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, TypeVar

from flowrt.graph import Graph, Node, Weight
from flowrt.observe.plan import Plan
from flowrt.observe.traces import bounds
from flowrt.observe.traces.attribution import WHOLE_PARTITION, Attribution
from flowrt.observe.traces.modelled import Forecast, forecast
from flowrt.observe.traces.nesting import end_to_end
from flowrt.observe.traces.roofline import Roofline, find_roofline
from flowrt.observe.traces.timings import GroupTime, NodeTime, StepKey, Timing, Timings, spread
from flowrt.schedule.timeline import StepEvent, TaskEvent, Timeline
from flowrt_kernels.locks import cached_property
from flowrt_kernels.specs import Spec

_Row = TypeVar("_Row", bound=Timing)


class Measurements:
    """The part of `Trace` that advice and the report read."""

    def __init__(self, runs: Sequence[Timeline], plan: Plan) -> None:
        self.plan = plan
        self._runs = [replace(run, tasks=[*map(self._with_steps, run.tasks)]) for run in runs]
        self._process_bytes = bounds.peak_process_bytes()
        if runs and plan.sharding.count == 1:  # A shard sees only a part of each value.
            self.plan = plan._as_run(_specs_seen(self._typical_run))

    @property
    def seconds(self) -> float:
        """The time of the median run. Of an even number, that is the faster of the middle two."""
        return _duration(self._typical_run) / 1e9

    def node_times(self) -> list[NodeTime]:
        """Each step that ran, slowest first."""
        return _slowest_first(self._timings.nodes.values())

    def operator_times(self) -> list[GroupTime]:
        return _slowest_first(self._timings.groups(self._by_operator))

    def scope_times(self) -> list[GroupTime]:
        """Each name scope, with all that it holds."""
        return _slowest_first(self._timings.groups(self._by_scope))

    def roofline(self) -> Roofline | None:
        """This machine's limits, and how near each step comes. None if no step ran on its CPU.

        The first call in a process measures the machine, for some tenths of a second.
        """
        return self._roofline

    def summary(self) -> dict[str, Any]:
        """The figures for a whole run, as plain data for JSON."""
        overhead, graph = bounds.overhead(self._runs), self.plan._tasks.graph
        path = [self._timings.nodes[key] for key in self._critical_path]
        slow = [row for row in self._timings.nodes.values() if row.kernel_reason]
        path_seconds = sum(row.seconds for row in path)
        return {
            "runs": len(self._runs),
            "seconds": self.seconds,
            "fastest_seconds": min(map(_duration, self._runs)) / 1e9,
            "slowest_seconds": max(map(_duration, self._runs)) / 1e9,
            "spread": spread(map(_duration, self._runs)),
            "node_seconds": self._timings.seconds,
            "slow_kernel_nodes": len(slow),
            "slow_kernel_seconds": sum(row.seconds for row in slow),
            "scheduling_seconds": overhead.scheduling,
            "between_nodes_seconds": overhead.in_tasks,
            "flops": sum(row.flops for row in self._timings.nodes.values()),
            "critical_path": [row.name for row in path],
            "critical_path_seconds": path_seconds / self.plan.sharding.count,
            "parallelism": self.plan.sharding.count * _ratio(self._timings.seconds, path_seconds),
            "peak_tensor_bytes": bounds.peak_tensor_bytes(self._typical_run, set(graph.outputs)),
            "weight_bytes": sum(weight.nbytes for weight in _weights(graph)),
            "peak_process_bytes": self._process_bytes,
            "sharding": asdict(self.plan.sharding),
        }

    @cached_property
    def _summary(self) -> Mapping[str, Any]:
        return self.summary()

    @cached_property
    def _timings(self) -> Timings:
        return Timings(self._runs, self.plan)

    @cached_property
    def _attribution(self) -> Attribution:
        return Attribution(self.plan._nodes_by_name, self._timings.nodes)

    @cached_property
    def _roofline(self) -> Roofline | None:
        return find_roofline(self._timings, self.plan)

    @cached_property
    def _forecast(self) -> Forecast | None:
        return forecast(self.plan)

    @cached_property
    def _by_operator(self) -> dict[str, list[StepKey]]:
        groups = defaultdict(list)
        for key, row in self._timings.nodes.items():
            groups[row.op].append(key)
        return groups

    @cached_property
    def _by_scope(self) -> dict[str, list[StepKey]]:
        return self._attribution.by_scope()

    @cached_property
    def _typical_run(self) -> Timeline:
        return sorted(self._runs, key=_duration)[(len(self._runs) - 1) // 2]

    @cached_property
    def _critical_path(self) -> list[StepKey]:
        order = [task.name for task in self.plan._tasks.tasks]
        return bounds.critical_path(self._typical_run, self._timings, order)

    def _seconds_by_node(self, plan: Plan) -> Mapping[str, float]:
        return Attribution(plan._nodes_by_name, self._timings.nodes).seconds

    def _with_steps(self, task: TaskEvent) -> TaskEvent:
        """A back end need not time its nodes. Its whole partition is then one step."""
        if task.steps or task.name not in self._whole_partitions:
            return replace(task, steps=end_to_end(task.steps))
        node = self._whole_partitions[task.name]
        inputs, outputs = ([*map(self.plan._spec, side)] for side in (node.inputs, node.outputs))
        return replace(task, steps=[StepEvent(node, task.start_ns, task.end_ns, inputs, outputs)])

    @cached_property
    def _whole_partitions(self) -> dict[str, Node]:
        return {
            p.name: Node(p.name, WHOLE_PARTITION, tuple(p.graph.inputs), tuple(p.graph.outputs))
            for p in self.plan._tasks.partitions
        }


def _specs_seen(run: Timeline) -> dict[str, Spec]:
    return {
        value: spec
        for task in run.tasks
        for node, _, _, inputs, outputs, *_ in task.steps
        for values, specs in ((node.inputs, inputs), (node.outputs, outputs))
        for value, spec in zip(values, specs, strict=False)
        if spec.shape is not None
    }


def _weights(graph: Graph) -> set[Weight]:
    """Subgraphs may share them."""
    inner = (_weights(body) for node in graph for body in node.subgraphs.values())
    return set(graph.constants.values()).union(*inner)


def _duration(run: Timeline) -> int:
    return run.end_ns - run.start_ns


def _ratio(whole: float, part: float) -> float:
    return whole / part if part else 1.0


def _slowest_first(rows: Iterable[_Row]) -> list[_Row]:
    return sorted(rows, key=lambda row: -row.seconds)

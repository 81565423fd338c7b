"""All that the report shows, as plain data. Items and steps refer to each other by position."""

from collections import defaultdict
from typing import Any

from flowrt.observe.pictures import folding
from flowrt.observe.pictures.colours import HEAT, device_colours
from flowrt.observe.pictures.group_tree import Item
from flowrt.observe.traces.attribution import Attribution
from flowrt.observe.traces.facts import describe_run
from flowrt.observe.traces.measurements import Measurements
from flowrt.observe.traces.modelled import modelled_steps
from flowrt.observe.traces.timings import Timing, step_key
from flowrt.observe.traces.trace_file import event_count
from flowrt.schedule.timeline import TaskEvent, Timeline
from flowrt.version import __version__

Data = dict[str, Any]

_BOXES_AT_FIRST = 19
# The tables cover every run. The timeline holds only some, so that the file opens quickly.
_MOST_TIMELINE_EVENTS = 30_000
_MOST_TIMELINE_RUNS = 50


def report_data(trace: Measurements) -> Data:
    return _Collector(trace).collect()


class _Collector:
    def __init__(self, trace: Measurements) -> None:
        self._trace, self._plan, self._group_tree = trace, trace.plan, trace.plan._group_tree
        self._attribution = Attribution(trace.plan.graph, trace._timings.nodes)
        self._items = {item: index for index, item in enumerate(self._group_tree.root.walk())}
        self._steps = {key: index for index, key in enumerate(trace._timings.nodes)}
        self._seconds = folding.totals(self._group_tree, self._attribution.seconds)
        self._flops = folding.totals(self._group_tree, self._group_tree.flops)
        partitions = {item.name: item for item in self._items if item.kind == "partition"}
        named = partitions | self._group_tree.nodes
        self._places = {name: self._items[item] for name, item in named.items()}

    def collect(self) -> Data:
        trace, group_tree = self._trace, self._group_tree
        opened = folding.open_within(group_tree, _BOXES_AT_FIRST, self._seconds)
        return {
            "version": __version__,
            "sizes": self._plan._sizes_text(),
            "facts": [fact._asdict() for fact in describe_run(trace.summary())],
            "colours": device_colours(item.device for item in group_tree.nodes.values()),
            "heat": HEAT,
            "items": _columns([*map(self._item, self._items)]),
            "open": sorted(self._items[group] for group in opened),
            "edges": [
                [self._items[source], self._items[target], [*values.values()]]
                for source, target, values in group_tree.edges
            ],
            "steps": _columns(self._step_rows()),
            "operators": _columns([*map(_row, trace.operator_times())]),
            "scopes": _columns([*map(_row, trace.scope_times())]),
            "runs": self._runs(),
            "simulated": self._plan._simulated_devices,
            "modelled": [
                vars(step) | {"item": self._places.get(step.node)}
                for step in modelled_steps(self._plan)
                if step.end > step.start
            ],
            "floorplans": [
                {"partition": name, "svg": floor.svg(caption=False), "lines": floor.lines()}
                for name, floor in self._plan.floorplans.items()
            ],
        }

    def _item(self, item: Item) -> Data:
        data: Data = {
            **{key: getattr(item, key) for key in ("kind", "name", "label", "detail", "device")},
            "parent": None if item.parent is None else self._items[item.parent],
            "count": item.count,
            "seconds": self._seconds[item],
            "flops": self._flops[item],
        }
        if item.kind in ("node", "transfer"):
            node = self._plan.graph.nodes[item.name]
            shown = ("reason", "origins", "partition", "source", "bytes", "kernel", "kernel_reason")
            data |= {key: node[key] for key in shown if key in node}
            data |= {side: [*node[side].items()] for side in ("reads", "writes")}
            if item.name in self._attribution.steps:
                data["step"] = self._steps[self._attribution.steps[item.name]]
        return data

    def _step_rows(self) -> list[Data]:
        critical, owners = set(self._trace._critical_path), self._attribution.owners
        return [
            _row(row) | {"item": self._places.get(owners.get(key, "")), "critical": key in critical}
            for key, row in self._trace._timings.nodes.items()
        ]

    def _runs(self) -> list[Data]:
        runs, typical = self._trace._runs, self._trace._typical_run
        room = min(_MOST_TIMELINE_RUNS, _MOST_TIMELINE_EVENTS // event_count(typical))
        return [
            {
                "number": index + 1,
                "typical": run is typical,
                "seconds": (run.end_ns - run.start_ns) / 1e9,
                "lanes": self._lanes(run),
            }
            for index, run in enumerate(runs)
            if index < room or run is typical
        ]

    def _lanes(self, run: Timeline) -> list[Data]:
        threads = defaultdict(list)
        for task in sorted(run.tasks, key=lambda task: (task.worker, task.start_ns)):
            threads[task.worker, task.thread].append(self._task(task, run.start_ns))
        return [
            {"worker": worker, "thread": thread, "tasks": tasks}
            for (worker, thread), tasks in threads.items()
        ]

    def _task(self, task: TaskEvent, origin_ns: int) -> Data:
        return {
            "name": task.name,
            "device": task.device,
            "shard": task.shard if self._plan.sharding.count > 1 else None,
            "start": (task.start_ns - origin_ns) / 1e9,
            "end": (task.end_ns - origin_ns) / 1e9,
            "steps": [
                (
                    self._steps[step_key(task, step)],
                    step.start_ns - origin_ns,
                    step.end_ns - origin_ns,
                )
                for step in task.steps
            ],
        }


def _row(timing: Timing) -> Data:
    return vars(timing) | {"rate": timing.gflops_per_second}


def _columns(rows: list[Data]) -> Data:
    """A list for each key, which is much smaller than rows and quicker to parse."""
    keys = dict.fromkeys(key for row in rows for key in row)
    return {key: [_short(row.get(key)) for row in rows] for key in keys}


def _short(value: Any) -> Any:
    return float(f"{value:.5g}") if isinstance(value, float) else value

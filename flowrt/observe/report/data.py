"""All that the report shows, as plain data. Items and steps refer to each other by position.

The page adds up steps for every other figure that it shows, so that no two can disagree.
"""

from collections.abc import Iterable
from dataclasses import asdict

from flowrt.observe.pictures import folding
from flowrt.observe.pictures.colours import DARK_HEAT, HEAT, device_colours
from flowrt.observe.pictures.group_tree import Item
from flowrt.observe.plans.removed import removed_nodes
from flowrt.observe.report.columns import Data, as_columns
from flowrt.observe.report.timeline import timeline_data
from flowrt.observe.traces.advice import advise
from flowrt.observe.traces.facts import describe_placement, describe_run, noise_warning
from flowrt.observe.traces.measurements import Measurements
from flowrt.observe.traces.modelled import modelled_steps
from flowrt.observe.traces.timings import NodeTime, StepKey
from flowrt.version import __version__

_BOXES_AT_FIRST = 19


def report_data(trace: Measurements) -> Data:
    return _Collector(trace).collect()


class _Collector:
    def __init__(self, trace: Measurements) -> None:
        self._trace, self._plan, self._group_tree = trace, trace.plan, trace.plan._group_tree
        self._items = {item: index for index, item in enumerate(self._group_tree.root.walk())}
        self._steps = {key: index for index, key in enumerate(trace._timings.nodes)}
        partitions = {item.name: item for item in self._items if item.kind == "partition"}
        named = partitions | self._group_tree.nodes
        self._places = {name: self._items[item] for name, item in named.items()}
        self._paths = {node.name: node.path for node in self._plan._model_nodes}
        self._critical = set(trace._critical_path)

    def collect(self) -> Data:
        trace, plan, group_tree = self._trace, self._plan, self._group_tree
        seconds = folding.totals(group_tree, trace._attribution.seconds)
        opened = folding.open_within(group_tree, _BOXES_AT_FIRST, seconds)
        roofline = trace.roofline()
        return {
            "version": __version__,
            "sizes": plan._sizes_text(),
            "shards": plan.sharding.count,
            "facts": [fact._asdict() for fact in describe_run(trace)],
            "noise": noise_warning(trace),
            "advice": self._advice(),
            "machine": roofline and asdict(roofline.machine),
            "colours": device_colours(item.device for item in group_tree.nodes.values()),
            "heat": {"light": HEAT, "dark": DARK_HEAT},
            "items": as_columns([*map(self._item, self._items)]),
            "open": [self._items[group] for group in opened],
            "edges": [
                [self._items[source], self._items[target], [*values.values()]]
                for source, target, values in group_tree.edges
            ],
            "removed": self._removed(),
            "steps": as_columns([self._step(*each) for each in trace._timings.nodes.items()]),
            "operators": self._groups(trace._by_operator),
            "scopes": self._groups(trace._by_scope),
            "runs": timeline_data(trace, self._steps),
            "simulated": plan._simulated_devices,
            **self._modelled(),
        }

    def _item(self, item: Item) -> Data:
        data = {key: getattr(item, key) for key in ("kind", "name", "label", "detail", "device")}
        data |= {"parent": item.parent and self._items[item.parent], "count": item.count}
        if (node := item.node) is None:
            return data
        step = self._trace._attribution.steps.get(node.name)
        return data | {
            "reason": node.reason,
            "partition": node.partition,
            "source": node.source,
            "kernel": node.kernel,
            "kernelReason": node.kernel_reason,
            "reads": [*node.reads.items()],
            "writes": [*node.writes.items()],
            "step": step and self._steps[step],
            "origins": self._origins(node.name, node.origins),
            "fileName": node.name if node.name != node.path else "",
            "isMadeUp": int(node.name not in self._paths),
        }

    def _origins(self, name: str, origins: tuple[str, ...]) -> list[str] | None:
        """None for the many nodes that stand only for themselves."""
        return None if origins == (name,) else [self._paths.get(each, each) for each in origins]

    def _step(self, key: StepKey, row: NodeTime) -> Data:
        roofline = self._trace.roofline()
        bound = roofline and roofline.bounds.get(key)
        shown = ("seconds", "flops", "bytes", "op", "device", "partition", "kernel", "calls")
        return {name: getattr(row, name) for name in shown} | {
            "name": row.path,
            "spread": round(row.spread, 2),
            "kernelReason": row.kernel_reason,
            "origins": self._origins(row.name, row.origins),
            "item": self._places.get(self._trace._attribution.owners[key]),
            "critical": int(key in self._critical),
            "limit": bound and bound.limit,
            "dtype": bound and bound.dtype,
            "flopsDone": bound.flops if bound and bound.flops != row.flops else None,
            "leastSeconds": bound and float(f"{bound.seconds:.5g}"),
        }

    def _groups(self, members: dict[str, list[StepKey]]) -> list[Data]:
        return [
            {"name": row.name, "spread": round(row.spread, 2), "steps": self._listed(keys)}
            for row, keys in zip(
                self._trace._timings.groups(members), members.values(), strict=True
            )
        ]

    def _listed(self, keys: Iterable[StepKey]) -> list[int]:
        return [self._steps[key] for key in keys]

    def _advice(self) -> list[Data]:
        steps = {name: index for (_, name), index in self._steps.items()}
        return [
            {key: getattr(advice, key) for key in ("title", "evidence", "option", "saving")}
            | {"steps": [steps[name] for name in advice.nodes if name in steps]}
            for advice in advise(self._trace)
        ]

    def _removed(self) -> Data:
        plan = self._plan
        found = removed_nodes(plan._model_nodes, plan._nodes_by_name.values(), plan._tasks.rewrites)
        return as_columns([{"name": n.path, "op": n.op, "why": why} for n, why in found.items()])

    def _modelled(self) -> Data:
        forecast = self._trace._forecast
        limit_nodes = forecast.limit_nodes if forecast else ()
        return {
            "simulator": self._plan._simulated_name,
            "bottleneck": [self._places[name] for name in limit_nodes if name in self._places],
            "modelled": [
                vars(step) | {"item": self._places.get(step.node)}
                for step in modelled_steps(self._plan)
                if step.end > step.start
            ],
            "latency": forecast and forecast.latency_seconds,
            "placement": describe_placement(self._trace),
            "floorplans": [
                {"partition": name, "svg": floor.svg(caption=False)}
                for name, floor in self._plan.floorplans.items()
            ],
        }

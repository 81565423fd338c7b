"""Match the steps that ran to the plan's nodes. A device fuses further after the plan is made."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from flowrt.observe.plans.nodes import PlanNode
from flowrt.observe.traces.timings import NodeTime, StepKey
from flowrt_kernels.registry import Operator

# A trace's placeholder for a partition whose back end timed no nodes. It is never run.
WHOLE_PARTITION = Operator("Partition", "", 1, lambda *inputs: inputs, lambda call: (), custom=True)


class Attribution:
    def __init__(self, nodes: Mapping[str, PlanNode], steps: Mapping[StepKey, NodeTime]) -> None:
        """`nodes` are by name, and include those of subgraphs."""
        self._nodes = nodes
        self.owners: dict[StepKey, str] = {}
        """For each step, the plan node (or else the partition) that its time is charged to."""
        self.steps: dict[str, StepKey] = {}
        """The step that did each plan node's work. Arithmetic on sizes alone has none."""
        by_origin: dict[tuple[str, str], str] = {}
        for name, node in nodes.items():
            for origin in node.origins:
                by_origin.setdefault((node.partition, origin), name)
        slowest: dict[tuple[str, str], StepKey] = {}
        for key, row in sorted(steps.items(), key=lambda item: item[1].seconds):
            origins = [(row.partition, origin) for origin in row.origins]
            slowest.update(dict.fromkeys(origins, key))
            if row.name in nodes and row.op != WHOLE_PARTITION.name:
                self.owners[key], self.steps[row.name] = row.name, key
            elif (stem := row.name.rpartition("~")[0]) in nodes:  # A rewrite split that node.
                self.owners[key] = stem
            else:
                owners = (by_origin[origin] for origin in origins if origin in by_origin)
                self.owners[key] = next(owners, row.partition)
        for name, node in nodes.items():
            for origin in node.origins:
                if (node.partition, origin) in slowest:
                    self.steps.setdefault(name, slowest[node.partition, origin])
        self.seconds: dict[str, float] = defaultdict(float)
        """By owner. Each step counts once."""
        for key, name in self.owners.items():
            self.seconds[name] += steps[key].seconds

    def by_scope(self) -> dict[str, list[StepKey]]:
        """Each scope includes nested ones. Of scopes with the same steps, the deepest is listed."""
        groups = defaultdict(list)
        for key, name in self.owners.items():
            for scope in self._nodes[name].scopes() if name in self._nodes else ():
                groups[scope].append(key)
        deepest = {tuple(keys): scope for scope, keys in groups.items()}
        return {scope: groups[scope] for scope in deepest.values()}

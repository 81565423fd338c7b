"""Match the steps that ran to the plan's nodes. A device fuses further after the plan is made."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from flowrt.graph.lazy_networkx import nx
from flowrt.observe.traces.timings import NodeTime, StepKey
from flowrt_kernels.registry import Operator

# A trace's placeholder for a partition whose back end timed no nodes. It is never run.
WHOLE_PARTITION = Operator("Partition", "", 1, lambda *inputs: inputs, lambda call: (), custom=True)


class Attribution:
    def __init__(self, dag: nx.DiGraph[str], steps: Mapping[StepKey, NodeTime]) -> None:
        self.owners: dict[StepKey, str] = {}
        """For each step, the plan node (or else the partition) that its time is charged to."""
        self.steps: dict[str, StepKey] = {}
        """The step that did each plan node's work. Arithmetic on sizes alone has none."""
        by_origin: dict[tuple[str, str], str] = {}
        for name, node in dag.nodes(data=True):
            for origin in node["origins"]:
                by_origin.setdefault((node["partition"], origin), name)
        slowest: dict[tuple[str, str], StepKey] = {}
        for key, row in sorted(steps.items(), key=lambda item: item[1].seconds):
            origins = [(row.partition, origin) for origin in row.origins]
            slowest.update(dict.fromkeys(origins, key))
            if row.op == WHOLE_PARTITION.name:
                self.owners[key] = row.partition
            elif row.name in dag:
                self.owners[key], self.steps[row.name] = row.name, key
            elif owners := [by_origin[origin] for origin in origins if origin in by_origin]:
                self.owners[key] = owners[0]
        for name, node in dag.nodes(data=True):
            for origin in node["origins"]:
                if (node["partition"], origin) in slowest:
                    self.steps.setdefault(name, slowest[node["partition"], origin])
        self.seconds: dict[str, float] = defaultdict(float)
        """By owner. Each step counts once."""
        for key, name in self.owners.items():
            self.seconds[name] += steps[key].seconds

"""A plan as users see it: for given input sizes, as a networkx graph, a table and a picture."""

from __future__ import annotations

import copy
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from flowrt.device.backend import device_kind
from flowrt.device.description import StepDescription
from flowrt.device.settings import Settings
from flowrt.device.simulated import Floorplan, SimulatedBackend
from flowrt.device.tensors import Device
from flowrt.device.work import assume_sizes, sizes_in
from flowrt.display.names import counted
from flowrt.display.units import format_seconds
from flowrt.graph import Graph, Node
from flowrt.graph.large import collector_paused_if_large
from flowrt.graph.lazy_networkx import nx
from flowrt.observe.pictures.group_tree import GroupTree
from flowrt.observe.pictures.picture import Picture
from flowrt.observe.plans.nodes import (
    Describer,
    Kernels,
    PlanNode,
    as_networkx,
    members,
    total_flops,
    walk,
)
from flowrt.observe.plans.removed import model_nodes
from flowrt.observe.plans.shapes import ValueSpecs
from flowrt.partition.derived_sizes import derive_sizes
from flowrt.partition.transfer import Transfer
from flowrt.schedule.executable import Executable
from flowrt.schedule.sharding import Sharding
from flowrt_kernels.locks import cached_property
from flowrt_kernels.specs import Spec

_DEPENDS_ON_SHAPES = ("graph", "_specs", "_nodes", "_nodes_by_name", "_group_tree")


class Timed(Protocol):
    """What a plan's picture needs of a `Trace`."""

    @property
    def seconds(self) -> float: ...

    def _seconds_by_node(self, plan: Plan) -> Mapping[str, float]: ...


class Plan:
    """What a session runs for one set of input shapes."""

    def __init__(
        self,
        executable: Executable,
        shapes: Mapping[str, tuple[int, ...]],
        sharding: Sharding,
        model: Graph,
        settings: Settings,
    ) -> None:
        self._model_nodes = [*model_nodes(model)]
        self._settings = settings
        self._seen: Mapping[str, Spec] = {}
        self._tasks = tasks = executable.plan
        # A plan outlives its session, so it holds compiled weights only if it will need them.
        self._simulated = [
            (task, backend)
            for task, planned in zip(executable.tasks, tasks.tasks, strict=True)
            if not isinstance(planned, Transfer)
            and isinstance(backend := executable.backends[task.device], SimulatedBackend)
        ]
        self._timed_on_device = {
            part.name
            for part in tasks.partitions
            if Device(executable.backends, part.device).has_tensors
        }
        self._steps = executable.describe()
        self.sharding = sharding
        """Into how many shards the batch is split (`count`), and why (`reason`)."""
        given, assumed = sizes_in(tasks.graph, shapes), assume_sizes(tasks.graph)
        self.sizes: dict[str, int] = assumed | given
        """The value of each free size."""
        self.assumed: dict[str, int] = {k: v for k, v in assumed.items() if k not in given}
        """The free sizes that no feed gave."""

    def _for_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> Plan:
        twin = self._as_run({})
        vars(twin).pop("floorplans", None)
        given = sizes_in(self._tasks.graph, shapes)
        twin.sizes = self.sizes | given
        twin.assumed = {name: size for name, size in self.assumed.items() if name not in given}
        return twin

    def _as_run(self, seen: Mapping[str, Spec]) -> Plan:
        """The same plan, with the shapes that a run gave to these values."""
        twin = copy.copy(self)
        twin._seen = seen
        for name in _DEPENDS_ON_SHAPES:
            vars(twin).pop(name, None)
        return twin

    @cached_property
    def graph(self) -> nx.DiGraph[str]:
        """The nodes by name, Transfers included.

        Each has `path` (its name within its module), `op`, `device`, `partition`, `reason`,
        `origins` (the model's nodes that it stands for), `flops`, `kernel` and `kernel_reason`
        (why that kernel is a slow one, or ""). `reads` and `writes` give its values' types by name,
        and `inputs` and `outputs` those that are the model's. A Transfer also has `source` and
        `bytes`. Each edge has `values`: the types of what it carries, by name.
        """
        return as_networkx(self._nodes)

    @cached_property
    def floorplans(self) -> dict[str, Floorplan]:
        """Each simulated partition's placement and modelled times, by the partition's name."""
        if not self._simulated:
            return {}
        shared, sizes = len(self._simulated) > 1, derive_sizes(self._tasks.graph, self.sizes).all
        return {
            task.name: backend.floorplan(task.program, sizes, self._names, shared)
            for task, backend in self._simulated
        }

    @property
    def _simulated_devices(self) -> list[str]:
        return sorted({task.device for task, _ in self._simulated})

    @property
    def _simulated_name(self) -> str:
        return " and ".join(dict.fromkeys(map(device_kind, self._simulated_devices)))

    @cached_property
    def _names(self) -> dict[Node, str]:
        """Each node's name in `graph`, with primes appended if the name is already taken."""
        taken: dict[str, Node] = {}
        for _, node in members(self._tasks):
            name = node.name
            while name in taken:
                name += "'"
            taken[name] = node
        return {node: name for name, node in taken.items()}

    @cached_property
    def _kernels(self) -> Kernels:
        return Kernels(self._steps)

    @cached_property
    def _activations(self) -> set[str]:
        """The values that are not weights, before and after the devices' own rewrites."""
        return _written(self._tasks.graph) | _written_by(self._steps)

    @cached_property
    def _specs(self) -> ValueSpecs:
        return ValueSpecs(self._tasks.graph, self.sizes, self._seen)

    def _spec(self, value: str) -> Spec:
        return self._specs.of(self._tasks.graph, value)

    @cached_property
    def _nodes(self) -> list[PlanNode]:
        return Describer(self._tasks, self._names, self._specs, self._kernels).describe()

    @cached_property
    def _nodes_by_name(self) -> dict[str, PlanNode]:
        """With those of subgraphs."""
        return {node.name: node for node in walk(self._nodes)}

    def summary(self) -> dict[str, Any]:
        """The sizes, shards, partitions and transfers, as plain data for JSON."""
        tasks = defaultdict(list)
        for node in self._nodes:
            tasks[node.partition].append(node)
        return {
            "sizes": self.sizes,
            "assumed": self.assumed,
            "sharding": {"count": self.sharding.count, "reason": self.sharding.reason},
            "rewrites": dict(Counter(edit.rule for edit in self._tasks.rewrites)),
            "partitions": [
                {
                    "name": part.name,
                    "device": part.device,
                    "nodes": len(part.graph),
                    "flops": sum(map(total_flops, tasks[part.name])),
                    "weight_bytes": sum(w.nbytes for w in part.graph.constants.values()),
                    "reasons": list(dict.fromkeys(node.reason for node in tasks[part.name])),
                    "kernels": _by_kernel(tasks[part.name]),
                }
                for part in self._tasks.partitions
            ],
            "transfers": [
                {
                    "name": move.name,
                    "value": move.node.inputs[0],
                    "type": repr(self._spec(move.node.inputs[0])),
                    "source": move.source,
                    "target": move.device,
                    "bytes": tasks[move.name][0].bytes,
                }
                for move in self._tasks.transfers
            ],
        }

    def draw(
        self,
        path: str | os.PathLike[str],
        trace: Timed | None = None,
        *,
        expand: str | Iterable[str] = (),
    ) -> None:
        """Write the picture as .svg, .png, .pdf or .dot. A trace adds its times, as heat.

        A large graph is folded. `expand` opens nodes, scopes or partitions, by name or glob.
        """
        with collector_paused_if_large(len(self._tasks.graph)):
            self._picture(trace, [expand] if isinstance(expand, str) else expand).save(path)

    def _repr_svg_(self) -> str:
        return self._picture().render("svg").decode()

    @cached_property
    def _group_tree(self) -> GroupTree:
        return GroupTree(self._nodes)

    def _picture(self, trace: Timed | None = None, expand: Iterable[str] = ()) -> Picture:
        if trace is None:
            return Picture(self._group_tree, self._caption(), None, expand)
        timed = f"A run takes {format_seconds(trace.seconds)}. Darker boxes are slower."
        if devices := ", ".join(self._simulated_devices):
            timed += f" Those on {devices} show the time to simulate it."
        seconds = trace._seconds_by_node(self)
        return Picture(self._group_tree, [*self._caption(), timed], seconds, expand)

    def _caption(self) -> list[str]:
        shards = f"{counted(self.sharding.count, 'shard')}: {self.sharding.reason}"
        return [*filter(None, [self._sizes_text(), shards])]

    def _sizes_text(self) -> str:
        return ", ".join(
            f"{name} = {size}{' (assumed)' if name in self.assumed else ''}"
            for name, size in self.sizes.items()
        )

    def __repr__(self) -> str:
        partitions, transfers = self._tasks.partitions, self._tasks.transfers
        devices = ", ".join(dict.fromkeys(part.device for part in partitions)) or "no device"
        counts = [counted(len(partitions), "partition"), counted(len(transfers), "transfer")]
        counts.append(counted(self.sharding.count, "shard"))
        return f"<Plan on {devices}: {', '.join(counts)}; {self._sizes_text() or 'fixed sizes'}>"


def _written(graph: Graph) -> set[str]:
    values = {*graph.inputs, *graph.captures, *(value for node in graph for value in node.outputs)}
    return values.union(*(_written(body) for node in graph for body in node.subgraphs.values()))


def _written_by(steps: Iterable[StepDescription]) -> set[str]:
    values = {value for step in steps for value in step.node.outputs}
    return values.union(*(_written(body) for step in steps for body, _ in step.bodies))


def _by_kernel(nodes: Iterable[PlanNode]) -> list[dict[str, Any]]:
    """The nodes grouped by kernel and reason, with the most arithmetic first."""
    groups = defaultdict(list)
    for node in nodes:
        groups[node.kernel, node.kernel_reason].append(node)
    rows: list[dict[str, Any]] = [
        {"kernel": kernel, "reason": reason, "nodes": len(group)}
        | {"ops": sorted({node.op for node in group}), "flops": sum(map(total_flops, group))}
        for (kernel, reason), group in groups.items()
    ]
    return sorted(rows, key=lambda row: -row["flops"])

"""A plan as users see it: for given input sizes, as a networkx graph, a table and a picture."""

from __future__ import annotations

import copy
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, Protocol

from flowrt.device.backend import device_kind
from flowrt.device.description import StepDescription
from flowrt.device.simulated import Floorplan, SimulatedBackend
from flowrt.device.work import assume_sizes, byte_count, sizes_in, subgraph_work, with_sizes, work
from flowrt.display.names import counted
from flowrt.display.units import format_seconds
from flowrt.graph import Node
from flowrt.graph.lazy_networkx import nx
from flowrt.observe.pictures.group_tree import GroupTree
from flowrt.observe.pictures.picture import Picture
from flowrt.partition.derived_sizes import derive_sizes
from flowrt.partition.transfer import Transfer
from flowrt.schedule.executable import Executable
from flowrt.schedule.sharding import Sharding
from flowrt_kernels.locks import cached_property
from flowrt_kernels.specs import Spec


class Timed(Protocol):
    """What a plan's picture needs of a `Trace`."""

    @property
    def seconds(self) -> float: ...

    def _seconds_by_node(self, plan: Plan) -> Mapping[str, float]: ...


class Plan:
    """What a session runs for one set of input shapes."""

    def __init__(
        self, executable: Executable, shapes: Mapping[str, tuple[int, ...]], sharding: Sharding
    ) -> None:
        self._tasks = tasks = executable.plan
        # A plan outlives its session, so it holds compiled weights only if it will need them.
        self._simulated = [
            (task, backend)
            for task, planned in zip(executable.tasks, tasks.tasks, strict=True)
            if not isinstance(planned, Transfer)
            and isinstance(backend := executable.backends[task.device], SimulatedBackend)
        ]
        self._steps = executable.describe()
        self.sharding = sharding
        """Into how many shards the batch is split (`count`), and why (`reason`)."""
        given, assumed = sizes_in(tasks.graph, shapes), assume_sizes(tasks.graph)
        self.sizes: dict[str, int] = assumed | given
        """The value of each free size."""
        self.assumed: dict[str, int] = {k: v for k, v in assumed.items() if k not in given}
        """The free sizes that no feed gave."""

    def _for_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> Plan:
        twin = copy.copy(self)
        for sized in ("graph", "floorplans", "_group_tree"):
            vars(twin).pop(sized, None)
        given = sizes_in(self._tasks.graph, shapes)
        twin.sizes = self.sizes | given
        twin.assumed = {name: size for name, size in self.assumed.items() if name not in given}
        return twin

    @cached_property
    def graph(self) -> nx.DiGraph[str]:
        """The nodes by name, Transfers included.

        Each has `op`, `device`, `partition`, `reason`, `origins` (the model's nodes that it
        stands for), `flops`, `kernel` and `kernel_reason` (why that kernel is a slow one, or "").
        `reads` and `writes` give its values' types by name, and `inputs` and `outputs` those that
        are the model's. A Transfer also has `source` and `bytes`. Each edge has `values`: the
        types of what it carries, by name.
        """
        dag: nx.DiGraph[str] = nx.DiGraph()
        type_of = cache(lambda value: repr(self._spec(value)))
        fed = set(self._tasks.graph.inputs)
        writers: dict[str, str] = {}
        for task in self._tasks.tasks:
            for node in self._members[task.name]:
                name = self._names[node]
                reads = {value: type_of(value) for value in node.reads}
                dag.add_node(name, **self._facts(node), partition=task.name, reads=reads)
                dag.nodes[name].update(
                    writes={value: type_of(value) for value in node.writes},
                    inputs={value: spec for value, spec in reads.items() if value in fed},
                    outputs={},
                )
                if isinstance(task, Transfer):
                    moved = byte_count(self._spec(node.inputs[0]))
                    dag.nodes[name].update(source=task.source, bytes=moved)
                for value in [value for value in reads if value in writers]:
                    dag.add_edge(writers[value], name)
                    dag.edges[writers[value], name].setdefault("values", {})[value] = reads[value]
                writers.update(dict.fromkeys(node.writes, name))
        for output, value in zip(self._tasks.output_names, self._tasks.graph.outputs, strict=True):
            if value in writers:
                dag.nodes[writers[value]]["outputs"][output] = type_of(value)
        return dag

    @cached_property
    def floorplans(self) -> dict[str, Floorplan]:
        """Each simulated partition's placement and modelled times, by the partition's name."""
        shared = len(self._simulated) > 1
        sizes = derive_sizes(self._tasks.graph, self.sizes).all if self._simulated else {}
        return {
            task.name: backend.floorplan(task.program, sizes, self._names, shared)
            for task, backend in self._simulated
        }

    @property
    def _simulated_devices(self) -> list[str]:
        return sorted({task.device for task, _ in self._simulated})

    @cached_property
    def _members(self) -> dict[str, list[Node]]:
        return {
            task.name: [task.node] if isinstance(task, Transfer) else task.graph.ordered()
            for task in self._tasks.tasks
        }

    @cached_property
    def _names(self) -> dict[Node, str]:
        """Each node's name in `graph`, with primes appended if the name is already taken."""
        taken: dict[str, Node] = {}
        for node in itertools.chain.from_iterable(self._members.values()):
            name = node.name
            while name in taken:
                name += "'"
            taken[name] = node
        return {node: name for name, node in taken.items()}

    @cached_property
    def _node_steps(self) -> dict[Node, StepDescription]:
        return {node: step for step in self._steps for node in step.stands_for}

    @cached_property
    def _steps_by_outputs(self) -> dict[tuple[str, ...], StepDescription]:
        return {step.node.outputs: step for step in self._steps}

    def _step_kernel(self, node: Node, device: str) -> dict[str, str]:
        """For a traced step. One from a worker is a copy, so it is known by its outputs."""
        return _kernel(node, device, self._steps_by_outputs.get(node.outputs))

    def _facts(self, node: Node) -> dict[str, Any]:
        placement = self._tasks.placements[node]
        done = work(node, [*map(self._spec, node.inputs)], [*map(self._spec, node.writes)])
        return {
            "op": node.op,
            "device": placement.device,
            "reason": placement.reason,
            "origins": node.origins,
            "flops": done.flops + subgraph_work(node, self.sizes).flops,
            **_kernel(node, placement.device, self._node_steps.get(node)),
        }

    def _spec(self, value: str) -> Spec:
        spec = self._tasks.graph.spec(value)
        return with_sizes(spec, self.sizes) if spec.static_shape is None else spec

    def summary(self) -> dict[str, Any]:
        """The sizes, shards, partitions and transfers, as plain data for JSON."""
        tasks: dict[str, list[dict[str, Any]]] = defaultdict(list)
        for _, attributes in self.graph.nodes(data=True):
            tasks[attributes["partition"]].append(attributes)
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
                    "flops": sum(node["flops"] for node in tasks[part.name]),
                    "weight_bytes": sum(w.nbytes for w in part.graph.constants.values()),
                    "reasons": list(dict.fromkeys(node["reason"] for node in tasks[part.name])),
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
                    "bytes": tasks[move.name][0]["bytes"],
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
        self._picture(trace, [expand] if isinstance(expand, str) else expand).save(path)

    def _repr_svg_(self) -> str:
        return self._picture().render("svg").decode()

    @cached_property
    def _group_tree(self) -> GroupTree:
        return GroupTree(self.graph)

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


def _kernel(node: Node, device: str, step: StepDescription | None) -> dict[str, str]:
    """A back end that does not describe its steps lends them its own name."""
    name = "transfer" if node.operator.name == "Transfer" else device_kind(device)
    return {"kernel": step.kernel if step else name, "kernel_reason": step.reason if step else ""}


def _by_kernel(nodes: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The nodes grouped by kernel and reason, with the most arithmetic first."""
    groups = defaultdict(list)
    for node in nodes:
        groups[node["kernel"], node["kernel_reason"]].append(node)
    rows = [
        {"kernel": kernel, "reason": reason, "nodes": len(group)}
        | {"ops": sorted({n["op"] for n in group}), "flops": sum(n["flops"] for n in group)}
        for (kernel, reason), group in groups.items()
    ]
    return sorted(rows, key=lambda row: -row["flops"])

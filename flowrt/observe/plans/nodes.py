"""A plan's nodes, with all that tables and pictures say of them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from flowrt.device.backend import device_kind
from flowrt.device.description import StepDescription
from flowrt.device.work import byte_count, work
from flowrt.display.names import split_scopes
from flowrt.graph import Graph, Node
from flowrt.graph.lazy_networkx import nx
from flowrt.observe.plans.shapes import ValueSpecs
from flowrt.partition.plan import TaskPlan
from flowrt.partition.transfer import Transfer
from flowrt_kernels.specs import Spec


@dataclass(eq=False, slots=True)
class PlanNode:
    """`Plan.graph` explains most of the fields."""

    name: str
    path: str
    op: str
    device: str
    partition: str
    reason: str = ""
    origins: tuple[str, ...] = ()
    kernel: str = ""
    kernel_reason: str = ""
    reads: dict[str, str] = field(default_factory=dict)
    writes: dict[str, str] = field(default_factory=dict)
    flops: int = 0
    """Without that of its subgraphs."""
    source: str = ""
    """Only a Transfer has one."""
    bytes: int = 0
    inputs: dict[str, str] = field(default_factory=dict)
    outputs: dict[str, str] = field(default_factory=dict)
    parent: PlanNode | None = None
    bodies: dict[str, list[PlanNode]] = field(default_factory=dict)
    sources: dict[PlanNode, dict[str, str]] = field(default_factory=dict)
    """The nodes that it reads from, each with the values. Captures count for inner nodes."""

    def scopes(self) -> list[str]:
        """The name scopes that hold it or, in a subgraph, its parent."""
        if self.source:  # A transfer is named after its value, but is no part of that scope.
            return []
        own = accumulate(split_scopes(self.path)[:-1])
        return [*dict.fromkeys([*(self.parent.scopes() if self.parent else ()), *own])]


def walk(nodes: Iterable[PlanNode]) -> Iterator[PlanNode]:
    """These nodes and those of their subgraphs, at any depth."""
    for node in nodes:
        yield node
        for body in node.bodies.values():
            yield from walk(body)


class Kernels:
    """Which kernel runs each node. A back end that does not say lends its own name."""

    def __init__(self, steps: Sequence[StepDescription]) -> None:
        self._by_node = {node: step for step in steps for node in step.stands_for}
        self._by_outputs: dict[tuple[str, ...], StepDescription] = {}
        self._inner_by_origin: dict[str, StepDescription] = {}
        self._index(steps, inner=False)

    def of_node(self, node: Node, device: str) -> tuple[str, str]:
        """The kernel, and the reason if it is a slow one."""
        step = self._by_node.get(node) or self._by_outputs.get(node.outputs)
        # A subgraph is described as it was compiled, so only origins lead to its fused steps.
        step = step or next(filter(None, map(self._inner_by_origin.get, node.origins)), None)
        return self._kernel(node, device, step)

    def of_step(self, node: Node, device: str) -> tuple[str, str]:
        """For a traced step. One from a worker is a copy, so it is known by its outputs."""
        return self._kernel(node, device, self._by_outputs.get(node.outputs))

    def arithmetic(self, node: Node) -> float:
        """The share of a traced step's counted arithmetic that its kernel does."""
        step = self._by_outputs.get(node.outputs)
        return step.arithmetic if step else 1.0

    def _index(self, steps: Sequence[StepDescription], *, inner: bool) -> None:
        for step in steps:
            self._by_outputs[step.node.outputs] = step
            if inner:
                self._inner_by_origin.update(dict.fromkeys(step.node.origins, step))
            for _, body in step.bodies:
                self._index(body, inner=True)

    @staticmethod
    def _kernel(node: Node, device: str, step: StepDescription | None) -> tuple[str, str]:
        if step is not None:
            return step.kernel, step.reason
        return "transfer" if node.operator.name == "Transfer" else device_kind(device), ""


def members(tasks: TaskPlan) -> Iterator[tuple[str, Node]]:
    """Each node outside subgraphs, in order, after the name of its task."""
    for task in tasks.tasks:
        for node in [task.node] if isinstance(task, Transfer) else task.graph.ordered():
            yield task.name, node


class Describer:
    def __init__(
        self, tasks: TaskPlan, names: Mapping[Node, str], specs: ValueSpecs, kernels: Kernels
    ) -> None:
        self._tasks, self._names, self._specs, self._kernels = tasks, names, specs, kernels
        self._fed = set(tasks.graph.inputs)
        self._types: dict[Spec, str] = {}

    def describe(self) -> list[PlanNode]:
        graph, nodes = self._tasks.graph, []
        writers: dict[str, PlanNode] = {}
        for task, node in members(self._tasks):
            placement = self._tasks.placements[node]
            where = placement.device, task, placement.reason
            nodes.append(described := self._node(graph, node, where, writers))
            described.inputs = {v: type_ for v, type_ in described.reads.items() if v in self._fed}
        for output, value in zip(self._tasks.output_names, graph.outputs, strict=True):
            if value in writers:
                writers[value].outputs[output] = writers[value].writes[value]
        return nodes

    def _node(
        self, graph: Graph, node: Node, where: tuple[str, str, str], writers: dict[str, PlanNode]
    ) -> PlanNode:
        name = self._names.get(node, node.name)
        kernel = self._kernels.of_node(node, where[0])
        path = node.path + name.removeprefix(node.name)
        described = PlanNode(name, path, node.op, *where, node.origins, *kernel)
        inputs = [self._specs.of(graph, value) for value in node.inputs]
        outputs = [self._specs.of(graph, value) for value in node.writes]
        described.reads = {v: self._type(self._specs.of(graph, v)) for v in node.reads}
        described.writes = dict(zip(node.writes, map(self._type, outputs), strict=True))
        described.flops = work(node, inputs, outputs).flops
        if node.operator.name == "Transfer":
            described.source, described.bytes = node.attributes["source"], byte_count(inputs[0])
        for value in filter(writers.__contains__, node.inputs):
            described.sources.setdefault(writers[value], {})[value] = described.reads[value]
        for key, body in node.subgraphs.items():
            captured = zip(body.captures, node.captures, strict=True)
            inside = {inner: writers[outer] for inner, outer in captured if outer in writers}
            described.bodies[key] = [self._node(body, n, where, inside) for n in body.ordered()]
            for child in described.bodies[key]:
                child.parent = described
            for value in filter(inside.__contains__, body.outputs):
                result = self._type(self._specs.of(body, value))
                described.sources.setdefault(inside[value], {})[value] = result
        writers.update(dict.fromkeys(node.writes, described))
        return described

    def _type(self, spec: Spec) -> str:
        if spec not in self._types:
            self._types[spec] = repr(spec)
        return self._types[spec]


def total_flops(node: PlanNode) -> int:
    """With one pass through its subgraphs. Shapes do not say which run, or how often."""
    return sum(each.flops for each in walk([node]))


def as_networkx(nodes: Sequence[PlanNode]) -> nx.DiGraph[str]:
    dag: nx.DiGraph[str] = nx.DiGraph()
    shown = ["path", "op", "device", "partition", "reason", "origins", "kernel", "kernel_reason"]
    shown += ["reads", "writes", "inputs", "outputs"]
    writers: dict[str, str] = {}
    for node in nodes:
        keys = [*shown, "source", "bytes"] if node.source else shown
        dag.add_node(node.name, flops=total_flops(node), **{k: getattr(node, k) for k in keys})
        for value in filter(writers.__contains__, node.reads):
            dag.add_edge(writers[value], node.name)
            dag.edges[writers[value], node.name].setdefault("values", {})[value] = node.reads[value]
        writers.update(dict.fromkeys(node.writes, node.name))
    return dag

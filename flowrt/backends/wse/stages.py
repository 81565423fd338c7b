"""Groups the nodes of a graph with fixed sizes into the stages of a pipeline.

A stage is a kernel and the elementwise nodes fused after it, on the same cores. Nodes that only
move data, such as Reshape, take no cores.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import pairwise

from flowrt.backends.wse import lowering
from flowrt.backends.wse.candidates import Workload, candidates, fits
from flowrt.backends.wse.layout import Ints
from flowrt.backends.wse.machine import Machine
from flowrt.errors import InvalidArgument
from flowrt.graph import Graph, Node

FITS_NOWHERE = "fits nowhere"
_MOST_NODES = 16


@dataclass(frozen=True, eq=False)
class Stage:
    head: Node | None
    """The node that the kernel computes. None if all the nodes are elementwise."""
    tail: Mapping[Node, tuple[int | str, ...]]
    """The elementwise nodes. An operand is an index into `inputs`, or an earlier node's result."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    workload: Workload

    @property
    def nodes(self) -> list[Node]:
        return [*([self.head] if self.head else []), *self.tail]

    @property
    def name(self) -> str:
        return self.nodes[0].name


@dataclass
class Pipeline:
    graph: Graph
    stages: list[Stage] = field(default_factory=list)
    """In topological order."""
    moves: dict[int, list[Node]] = field(default_factory=dict)
    """The nodes that only move data, keyed by the last stage that they depend on, or -1."""
    origins: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The graph's inputs and the stages' results that a value's cells come from."""
    writers: dict[str, int] = field(default_factory=dict)
    """The stage that computes a value."""

    def last_stage(self, value: str) -> int:
        return max((self.writers.get(origin, -1) for origin in self.origins[value]), default=-1)

    def shape(self, value: str) -> Ints:
        return self.graph.spec(value).static_shape or ()


def make_pipeline(graph: Graph, machine: Machine) -> Pipeline:
    """Raises InvalidArgument if some node fits nowhere."""
    unfused: set[Node] = set()
    while True:
        pipeline = _group(graph, unfused)
        too_large = [s for s in pipeline.stages if not fits(s.workload, machine)]
        if not too_large:
            return pipeline
        for stage in too_large:
            if len(stage.nodes) == 1:
                raise InvalidArgument(f"{stage.nodes[0]} {_fit_error(pipeline, stage, machine)}")
            unfused.update(stage.nodes)


def _fit_error(pipeline: Pipeline, stage: Stage, machine: Machine) -> str:
    profile = machine.profile
    shapes = ", ".join(str(list(pipeline.shape(value))) for value in stage.inputs)
    needed = candidates(stage.workload, machine).least_bytes
    return (
        f"{FITS_NOWHERE} on {profile.width} x {profile.height} cores: with inputs {shapes} in "
        f"{machine.dtype.name}, its leanest split needs {needed:,} bytes of memory on a core, "
        f"which has {profile.memory_bytes:,}"
    )


def _group(graph: Graph, unfused: Collection[Node]) -> Pipeline:
    pipeline = Pipeline(graph)
    origins = pipeline.origins
    origins.update({value: (value,) for value in graph.inputs} | dict.fromkeys(graph.constants, ()))
    groups: list[list[Node]] = []
    for node in graph.ordered():
        operands = lowering.operands(graph, node)
        last = max(map(pipeline.last_stage, operands))
        # Where a tensor is empty there is no arithmetic to place.
        if lowering.is_routed(node) or any(
            0 in pipeline.shape(v) for v in (*operands, *node.writes)
        ):
            pipeline.moves.setdefault(last, []).append(node)
            sources = dict.fromkeys(origin for value in operands for origin in origins[value])
            origins.update(dict.fromkeys(node.writes, tuple(sources)))
            continue
        if node in unfused or last < 0 or not _can_fuse(pipeline, node, last, len(groups[last])):
            last = len(groups)
            groups.append([])
        groups[last].append(node)
        origins[node.outputs[0]] = node.outputs[:1]
        pipeline.writers[node.outputs[0]] = last
    pipeline.stages = [_stage(pipeline, nodes) for nodes in groups]
    return pipeline


def _can_fuse(pipeline: Pipeline, node: Node, stage: int, length: int) -> bool:
    """Whether the node can be fused: what it reads from the stage is on the right cores."""
    shape = pipeline.shape(node.outputs[0])
    return (
        node.op in lowering.ELEMENTWISE
        and length < _MOST_NODES
        and all(
            value in pipeline.writers and pipeline.shape(value) == shape
            for value in lowering.operands(pipeline.graph, node)
            if pipeline.last_stage(value) == stage
        )
    )


def _stage(pipeline: Pipeline, nodes: list[Node]) -> Stage:
    graph = pipeline.graph
    head = None if nodes[0].op in lowering.ELEMENTWISE else nodes[0]
    inputs = lowering.operands(graph, head) if head else []
    results = [node.outputs[0] for node in nodes]
    ports: dict[tuple[str, Ints], int] = {}
    tail = {}
    for node in nodes[1:] if head else nodes:
        pairs = zip(
            lowering.operands(graph, node), lowering.operand_shapes(graph, node), strict=True
        )
        tail[node] = tuple(
            value
            if value in results
            else ports.setdefault((value, shape), len(inputs) + len(ports))
            for value, shape in pairs
        )
    inputs += [value for value, _ in ports]
    functions = sum(node.op in lowering.FUNCTIONS for node in tail)
    workload = Workload(
        lowering.kernel_for(graph, nodes[0]),
        streamed=tuple(bool(pipeline.origins[value]) for value in inputs),
        operands=tuple(shape for _, shape in ports),
        sweeps=sum(max(len(operands) - 1, 1) for operands in tail.values()) - functions,
        functions=functions,
        spare_tiles=sum(_read_outside(graph, a.outputs[0], [b]) for a, b in pairwise(nodes)),
    )
    outputs = tuple(value for value in results if _read_outside(graph, value, nodes))
    return Stage(head, tail, tuple(inputs), outputs, workload)


def _read_outside(graph: Graph, value: str, nodes: Collection[Node]) -> bool:
    return value in graph.outputs or any(node not in nodes for node in graph.consumers(value))

"""A graph: nodes, the values between them, and the edits that keep the two consistent."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Mapping
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

from flowrt.errors import InvalidGraph
from flowrt.graph.lazy_networkx import nx
from flowrt.graph.node import Node
from flowrt.graph.weights import Weight
from flowrt_kernels.specs import Spec

_NOTHING_KNOWN = Spec()
_CYCLE_NODES_SHOWN = 12


class Graph:
    """Each value is an input, a capture, a constant, or the output of exactly one node.

    A subgraph is closed: outer values arrive through `captures`, and outer constants are
    constants here too. Value names are unique across a graph and all its subgraphs.
    """

    def __init__(self, name: str = "") -> None:
        self.name = name
        self.inputs: list[str] = []
        self.captures: list[str] = []
        self.outputs: list[str] = []
        """Identified by position, not name: a rewrite may replace one, and two may be equal."""
        self.declared_outputs: list[Spec] = []
        """A subgraph's output types as the model declares them. They may be stale."""
        self.constants: dict[str, Weight] = {}
        self.specs: dict[str, Spec] = {}
        self._nodes: dict[Node, None] = {}
        self._producers: dict[str, Node] = {}
        self._consumers: dict[str, dict[Node, None]] = {}
        self._order: list[Node] | None = None
        self._names_made = 0

    def __iter__(self) -> Iterator[Node]:
        """The nodes, in no useful order. See `ordered`."""
        return iter(self._nodes)

    def __len__(self) -> int:
        return len(self._nodes)

    def __contains__(self, node: Node) -> bool:
        return node in self._nodes

    def producer(self, value: str) -> Node | None:
        return self._producers.get(value)

    def consumers(self, value: str) -> list[Node]:
        return list(self._consumers.get(value, ()))

    def consumer_count(self, value: str) -> int:
        return len(self._consumers.get(value, ()))

    def is_used(self, value: str) -> bool:
        return bool(self._consumers.get(value)) or value in self.outputs

    def spec(self, value: str) -> Spec:
        if value in self.constants:
            return self.constants[value].spec
        return self.specs.get(value, _NOTHING_KNOWN)

    def defines(self, value: str) -> bool:
        return (
            value in self._producers
            or value in self.constants
            or value in self.inputs
            or value in self.captures
        )

    def fresh_name(self, stem: str) -> str:
        while True:
            self._names_made += 1
            name = f"{stem}~{self._names_made}"
            tables = (self.specs, self.constants, self._producers, self._consumers)
            if not any(name in table for table in tables):
                return name

    def add(self, node: Node) -> None:
        for value in node.writes:
            if value in self._producers or value in self.constants:
                raise InvalidGraph(f"{node} writes {value!r}, which is already defined")
            self._producers[value] = node
        self._nodes[node] = self._order = None
        for value in node.reads:
            self._consumers.setdefault(value, {})[node] = None

    def remove(self, node: Node) -> None:
        del self._nodes[node]
        self._order = None
        for value in node.writes:
            del self._producers[value]
        for value in node.reads:
            self._consumers[value].pop(node, None)

    def rewire(self, node: Node, renamed: Mapping[str, str]) -> Node:
        """Replace `node` by a copy whose inputs are renamed, and return the copy."""
        reader = node.reading(renamed)
        self.remove(node)
        self.add(reader)
        return reader

    def redirect(self, old: str, new: str) -> list[Node]:
        """Replace all uses of `old` by `new`. Returns the rewired consumers."""
        if old in self.outputs:
            self.outputs = [new if value == old else value for value in self.outputs]
        return [self.rewire(node, {old: new}) for node in self.consumers(old)]

    def dag(self) -> nx.DiGraph[Node]:
        """The nodes as a networkx graph, with an edge wherever one reads what another writes."""
        dag: nx.DiGraph[Node] = nx.DiGraph()
        dag.add_nodes_from(self._nodes)
        dag.add_edges_from(
            (self._producers[value], node)
            for node in self._nodes
            for value in node.reads
            if value in self._producers
        )
        return dag

    def ordered(self) -> list[Node]:
        """The nodes in topological order: the same order in every process."""
        if self._order is None:
            self._order = self._sorted()
        return list(self._order)

    def _sorted(self) -> list[Node]:
        by_position, missing = sorted(self, key=lambda node: node.position), set(self._producers)
        for node in by_position:
            if not missing.isdisjoint(node.reads):
                break
            missing.difference_update(node.writes)
        else:  # The usual case, in which a search would take far longer to find the same order.
            return by_position
        writers = {value: rank for rank, node in enumerate(by_position) for value in node.writes}
        sorter = TopologicalSorter[int]()
        for rank, node in enumerate(by_position):
            sorter.add(rank, *[writers[value] for value in node.reads if value in writers])
        try:
            sorter.prepare()
        except CycleError:
            raise InvalidGraph(f"the graph has a cycle: {_show_cycle(self.dag())}") from None
        order: list[Node] = []
        ready: list[int] = []
        while sorter.is_active():
            for rank in sorter.get_ready():
                heapq.heappush(ready, rank)
            order.append(by_position[first := heapq.heappop(ready)])
            sorter.done(first)
        return order

    def copy(self) -> Graph:
        """An independent copy for editing. Weights are shared."""
        copy = Graph(self.name)
        copy.inputs, copy.captures = list(self.inputs), list(self.captures)
        copy.outputs, copy.declared_outputs = list(self.outputs), self.declared_outputs
        copy.constants, copy.specs = dict(self.constants), dict(self.specs)
        copy._names_made = self._names_made
        if any(node.subgraphs for node in self._nodes):
            for node in self._nodes:
                bodies = {name: body.copy() for name, body in node.subgraphs.items()}
                copy.add(replace(node, subgraphs=bodies) if bodies else node)
        else:  # Nodes are immutable, so the same ones serve, and so do their tables.
            copy._nodes, copy._producers = dict(self._nodes), dict(self._producers)
            copy._consumers = {
                value: dict(nodes) for value, nodes in self._consumers.items() if nodes
            }
            copy._order = self._order
        return copy


def _show_cycle(dag: nx.DiGraph[Node]) -> str:
    # Searching one component only keeps this linear on a large graph.
    component = next(
        nodes
        for nodes in nx.strongly_connected_components(dag)
        if len(nodes) > 1 or any(dag.has_edge(node, node) for node in nodes)
    )
    start = min(component, key=lambda node: node.position)
    names = [repr(edge[0].name) for edge in nx.find_cycle(dag.subgraph(component), start)]
    if len(names) > _CYCLE_NODES_SHOWN:
        names[_CYCLE_NODES_SHOWN:] = [f"({len(names) - _CYCLE_NODES_SHOWN} more)"]
    return " -> ".join([*names, names[0]])

"""Applies proposals: the only code in the passes that changes a graph.

An edit's cost depends only on the nodes that it touches, not on the size of the graph.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from flowrt.graph import Graph, Node
from flowrt.graph.infer import refine_node, same_facts
from flowrt.passes.proposal import Replace
from flowrt_kernels.registry import require_operator

# Renaming one input copies the whole list, so nodes with more inputs are renamed once, in `flush`.
_WIDE = 32
# Every fusion copies its origins, so without a limit fusing a long chain would be quadratic.
_MAX_ORIGINS = 256


@dataclass
class Change:
    """The nodes to put back on the worklist after an edit."""

    added: list[Node] = field(default_factory=list)
    readers: list[Node] = field(default_factory=list)
    stale: list[Node] = field(default_factory=list)
    """Readers whose inputs are now better known."""


class Editor:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._outputs = set(graph.outputs)
        self._positions: dict[str, int] = {}
        self.forwarded: dict[str, None] = {}
        """Replaced values that an Identity keeps for wide readers and outputs, until `flush`."""

    def objection(self, proposal: Replace) -> str | None:
        """Why the proposal cannot be carried out, or None if it can."""
        old = dict.fromkeys(proposal.old)
        if len(old) > 1 and sum(len(node.origins) for node in old) > _MAX_ORIGINS:
            return f"it would fuse more than {_MAX_ORIGINS} nodes"
        kept = {*proposal.constants, *proposal.aliases}
        kept.update(value for node in proposal.new for value in node.writes)
        lost = [value for node in old for value in node.writes if value not in kept]
        if not lost:
            return None
        inside = Counter(value for node in old for value in set(node.reads))
        needed = {value for node in proposal.new for value in node.reads}
        needed.update(proposal.aliases.values())
        for value in lost:
            if value in self._outputs:
                return f"{value!r} is an output of the graph"
            if value in needed or self._graph.consumer_count(value) > inside[value]:
                return f"{value!r} has other readers"
        return None

    def origins(self, nodes: Sequence[Node]) -> tuple[str, ...]:
        """The model's nodes that these stand for, in the model's order."""
        if len(nodes) == 1:
            return nodes[0].origins
        names = [name for node in nodes for name in node.origins]
        for node in nodes:
            for name in node.origins:
                self._positions.setdefault(name, node.position)
        return tuple(sorted(dict.fromkeys(names), key=self._positions.__getitem__))

    def apply(self, proposal: Replace, origins: tuple[str, ...]) -> Change:
        graph, change = self._graph, Change()
        old = list(dict.fromkeys(proposal.old))
        before = {value: graph.spec(value) for node in old for value in node.writes}
        position = max(node.position for node in old)
        scopes = {node.name: node.scope for node in old}
        for node in old:
            self._remove(node)
        graph.constants.update(proposal.constants)
        for node in proposal.new:
            if not proposal.inlined:
                scope = scopes.get(node.name, node.scope)
                node = replace(node, origins=origins, position=position, scope=scope)
            graph.add(node)
            refine_node(graph, node)
            change.added.append(node)
        for value, spec in before.items():
            source = proposal.aliases.get(value, value)
            readers = graph.consumers(value) if source == value else self._alias(value, source)
            change.readers += readers
            if readers and not same_facts(spec, graph.spec(source)):
                change.stale += readers
            if graph.producer(value) is None:
                graph.specs.pop(value, None)
        made = [value for node in proposal.new for value in node.writes]
        self.discard_unused([*(v for node in old for v in node.reads), *proposal.constants, *made])
        return change

    def flush(self) -> Change:
        """Remove the forwarding Identity nodes, and redirect their readers and graph outputs."""
        graph = self._graph
        holders = [node for value in self.forwarded if (node := graph.producer(value))]
        renamed = {node.outputs[0]: node.inputs[0] for node in holders}
        for value, source in renamed.items():
            while source in renamed:
                source = renamed[source]
            renamed[value] = source
        for node in holders:
            self._remove(node)
            graph.specs.pop(node.outputs[0], None)
        if not self._outputs.isdisjoint(renamed):
            graph.outputs = [renamed.get(value, value) for value in graph.outputs]
            self._outputs = set(graph.outputs)
        readers = dict.fromkeys(node for value in renamed for node in graph.consumers(value))
        rewired = [graph.rewire(node, renamed) for node in readers]
        return Change(readers=rewired, stale=rewired)

    def discard_unused(self, values: Iterable[str]) -> None:
        """Remove those of these values that are dead, and whatever becomes dead as a result."""
        graph, pending = self._graph, list(values)
        while pending:
            value = pending.pop()
            if self._is_used(value):
                continue
            node = graph.producer(value)
            if graph.constants.pop(value, None):
                graph.specs.pop(value, None)
            elif node and not any(map(self._is_used, node.outputs)):
                self._remove(node)
                for output in node.writes:
                    graph.specs.pop(output, None)
                pending += node.reads

    def _is_used(self, value: str) -> bool:
        return value in self._outputs or self._graph.consumer_count(value) > 0

    def _remove(self, node: Node) -> None:
        self._graph.remove(node)
        if node.outputs:
            self.forwarded.pop(node.outputs[0], None)

    def _alias(self, value: str, source: str) -> list[Node]:
        graph = self._graph
        narrow = [n for n in graph.consumers(value) if len(n.inputs) + len(n.captures) <= _WIDE]
        readers = [graph.rewire(node, {value: source}) for node in narrow]
        if self._is_used(value):
            graph.add(Node(value, require_operator("Identity"), (source,), (value,)))
            self.forwarded[value] = None
        return readers


def prune(graph: Graph) -> None:
    """Remove the nodes and constants that no output needs, in subgraphs too. Inputs stay."""
    for node in [node for node in graph if not node.writes]:
        graph.remove(node)
    Editor(graph).discard_unused([*graph.constants, *(node.writes[0] for node in graph)])
    for node in graph:
        for body in node.subgraphs.values():
            prune(body)

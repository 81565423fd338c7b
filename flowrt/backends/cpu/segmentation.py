"""Choose each node's kernel, and divide a graph into as few segments as its NumPy nodes allow."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from flowrt.backends.cpu.decoding import growing_nodes, opening_nodes
from flowrt.backends.cpu.lowerings.registry import Lowered, Refusal
from flowrt.graph import Graph, Node
from flowrt.graph.regions import group_by_label
from flowrt_kernels.specs import MAX_CONTENT

_NATIVE, _GROWING, _NUMPY = "native", "growing", "numpy"


@dataclass(frozen=True)
class Segmentation:
    graph: Graph
    runs: list[tuple[list[Node], dict[Node, Lowered]]]
    """Consecutive nodes, with those that launch kernels. If none does, NumPy runs them."""
    growing: Collection[Node]
    """The nodes that see the length of a decoder's cache. They have segments of their own."""
    reasons: dict[Node, str]
    """The nodes that NumPy runs, each with the reason."""
    bodies: Mapping[Node, Mapping[str, Segmentation]]


def segment(graph: Graph, lower: Callable[[Graph, Node], Lowered]) -> Segmentation:
    lowered, refused = {}, {}
    for node in graph.ordered():
        try:
            lowered[node] = lower(graph, node)
        except Refusal as refusal:
            refused[node] = str(refusal)
    if growing := growing_nodes(graph, lowered):
        for node in growing & opening_nodes(graph, lowered) & lowered.keys():
            del lowered[node]
            refused[node] = "it makes a decoder's mask or positions, which is quicker in NumPy"
    sizing = _sizing_nodes(graph) if lowered else set()
    parameters = {n for launch in lowered.values() for n in (*launch.parameters, *launch.lengths)}
    any_length = any(launch.growing for launch in lowered.values())
    # A parameter that depends on data must exist before its reader is recorded.
    for node in [n for n in lowered if n not in sizing and not parameters.isdisjoint(n.writes)]:
        refused[node] = "a later node needs its result as sizes or axes"

    def label(node: Node) -> str | None:
        """None lets a node join a run of either kind."""
        if node in sizing:  # In a segment, it would tie the recording to the cache's length.
            return _NUMPY if any_length and node in growing else None
        if node in refused:
            return _NUMPY
        if node in growing:
            return _GROWING
        return None if lowered[node].free else _NATIVE

    worthwhile = not all(launch.free for launch in lowered.values())
    runs, reasons = [], {}
    for kind, nodes in group_by_label(graph, label) if worthwhile else [(_NUMPY, graph.ordered())]:
        native = kind in (_NATIVE, _GROWING)
        runs.append((nodes, {n: lowered[n] for n in nodes if native and n not in sizing}))
        for node in () if native else nodes:
            light = "it only moves data or is tiny, and is not worth a native call of its own"
            reasons[node] = "it is shape arithmetic" if node in sizing else refused.get(node, light)
    bodies = {
        node: {name: segment(body, lower) for name, body in node.subgraphs.items()}
        for node in reasons
        if node.subgraphs
    }
    return Segmentation(graph, runs, growing, reasons, bodies)


def all_in_numpy(graph: Graph, reason: str) -> Segmentation:
    def refuse(graph: Graph, node: Node) -> Lowered:
        raise Refusal(reason)

    return segment(graph, refuse)


def _sizing_nodes(graph: Graph) -> set[Node]:
    """The nodes whose small results follow from shapes and constants alone."""
    found: set[Node] = set()
    known = {name for name, weight in graph.constants.items() if weight.size <= MAX_CONTENT}
    for node in graph.ordered():
        operator = node.operator
        if not operator.pure or operator.prepared or operator.custom or node.subgraphs:
            continue
        sizes = [graph.spec(value).size for value in node.writes]
        small = all(isinstance(size, int) and size <= MAX_CONTENT for size in sizes)
        if node.operator.kind == "shape" or (small and known.issuperset(node.reads)):
            found.add(node)
            known.update(node.writes)
    return found

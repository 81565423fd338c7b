"""Divide a graph into as few native segments as its NumPy nodes allow."""

from collections.abc import Collection, Iterator, Mapping

from flowrt.backends.cpu.lowerings.registry import Lowered
from flowrt.graph import Graph, Node
from flowrt.graph.regions import group_by_label
from flowrt_kernels.specs import MAX_CONTENT

_NATIVE, _GROWING, _NUMPY = "native", "growing", "numpy"


def divide(
    graph: Graph, lowered: Mapping[Node, Lowered], growing: Collection[Node]
) -> Iterator[tuple[list[Node], dict[Node, Lowered]]]:
    """Runs of nodes in order, each with those that it launches. A run with none is NumPy's.

    The `growing` nodes are kept apart from the other native ones.
    """
    if all(offer.free for offer in lowered.values()):
        yield graph.ordered(), {}
        return
    sizing = _sizing_nodes(graph)
    parameters = {name for offer in lowered.values() for name in offer.parameters}

    def label(node: Node) -> str | None:
        if node in sizing:
            return None
        # A parameter that depends on data must exist before its reader is recorded.
        if node not in lowered or not parameters.isdisjoint(node.writes):
            return _NUMPY
        if node in growing:
            return _GROWING
        return None if lowered[node].free else _NATIVE

    for kind, nodes in group_by_label(graph, label):
        native = kind in (_NATIVE, _GROWING)
        launched = [node for node in nodes if native and node not in sizing]
        yield nodes, {node: lowered[node] for node in launched}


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

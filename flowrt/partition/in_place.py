"""Prove which inputs of a plan can be overwritten by an output, and tell their nodes."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from flowrt.graph import Graph, Node
from flowrt.partition.assign import Placement
from flowrt_kernels.registry import OVERWRITE


def overwritable(graph: Graph) -> Iterator[tuple[Node, int, str]]:
    """Each node that can write over one of the graph's inputs: that input's index, and the result.

    If later nodes can write over that result in turn, the result is the last one's.
    """
    for name in graph.inputs:
        if chain := [*_writers(graph, name)]:
            yield *chain[0][:2], chain[-1][2]


def _writers(graph: Graph, value: str) -> Iterator[tuple[Node, int, str]]:
    """No other reader may see the old elements, be it a view, a Transfer or a subgraph."""
    while value and value not in graph.outputs:
        readers = [node for node in graph.consumers(value) if node.operator.kind != "shape"]
        if len(readers) != 1 or readers[0].reads.count(value) != 1:
            return
        [node] = readers
        outputs = {i: o for i, o in (node.operator.in_place or {}).items() if o < len(node.outputs)}
        if (index := next((i for i in outputs if node.input(i) == value), None)) is None:
            return
        value = node.outputs[outputs[index]]
        yield node, index, value


def allow_overwriting(
    graph: Graph, placements: dict[Node, Placement], state: Collection[str]
) -> None:
    allowed: dict[Node, list[int]] = {}
    for name in filter(state.__contains__, graph.inputs):
        for node, index, _ in _writers(graph, name):
            allowed.setdefault(node, []).append(index)
    for node, indices in allowed.items():
        writer = replace(node, attributes={**node.attributes, OVERWRITE: tuple(indices)})
        graph.remove(node)
        graph.add(writer)
        placements[writer] = placements.pop(node)

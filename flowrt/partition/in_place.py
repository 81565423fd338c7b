"""Prove which inputs of a plan can be overwritten by an output, and tell their nodes."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from flowrt.graph import Graph, Node
from flowrt.partition.assign import Placement
from flowrt_kernels.registry import OVERWRITE


def overwritable(graph: Graph) -> Iterator[tuple[Node, int, str]]:
    """Each node that can write over one of the graph's inputs: that input's index, and the result.

    Nothing else may see the old elements. A view, a Transfer or a subgraph counts as a reader.
    """
    for name in graph.inputs:
        readers = [node for node in graph.consumers(name) if node.operator.kind != "shape"]
        if name in graph.outputs or len(readers) != 1 or readers[0].reads.count(name) != 1:
            continue
        [node] = readers
        for index, output in (node.operator.in_place or {}).items():
            if node.input(index) == name and output < len(node.outputs):
                yield node, index, node.outputs[output]


def allow_overwriting(
    graph: Graph, placements: dict[Node, Placement], state: Collection[str]
) -> None:
    allowed: dict[Node, list[int]] = {}
    for node, index, _ in overwritable(graph):
        if node.inputs[index] in state:
            allowed.setdefault(node, []).append(index)
    for node, indices in allowed.items():
        writer = replace(node, attributes={**node.attributes, OVERWRITE: tuple(indices)})
        graph.remove(node)
        graph.add(writer)
        placements[writer] = placements.pop(node)

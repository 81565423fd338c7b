"""Cut a run of nodes into stages of about equal time, at places where little data crosses."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

from flowrt.device.backend import Backend
from flowrt.device.work import assume_sizes, byte_count, with_sizes
from flowrt.graph import Graph, Node

# A cut may move by this share of a stage's time, to a position where less data crosses.
_SLACK = 0.08


def cut_into_stages(
    graph: Graph, nodes: Sequence[Node], count: int, backend: Backend
) -> list[Sequence[Node]]:
    """`nodes` are in topological order. No stage is empty, so a tiny graph gets fewer."""
    count = min(count, len(nodes))
    sizes = assume_sizes(graph)
    costs = [backend.cost(graph, node, sizes) for node in nodes]
    elapsed = [0.0, *accumulate(costs)]
    crossing = _crossing_bytes(graph, nodes, sizes)
    cuts = [0]
    for stage in range(1, count):
        share = elapsed[-1] / count
        places = range(cuts[-1] + 1, len(nodes) - (count - stage) + 1)
        misses = {place: abs(elapsed[place] - stage * share) for place in places}
        allowed = max(min(misses.values()), _SLACK * share)
        near = [place for place in places if misses[place] <= allowed]
        # Cutting just before a heavy node leaves the light ones where they can be fused.
        cuts.append(min(near, key=lambda place: (crossing[place], -costs[place], misses[place])))
    return [nodes[start:end] for start, end in pairwise([*cuts, len(nodes)])]


def _crossing_bytes(graph: Graph, nodes: Sequence[Node], sizes: Mapping[str, int]) -> list[int]:
    """For each cut position, the bytes of the values that are live across it."""
    last_read = {value: index for index, node in enumerate(nodes) for value in node.reads}
    changes = [0] * (len(nodes) + 1)
    for index, node in enumerate(nodes):
        for value in node.writes:
            if value in last_read:
                size = byte_count(with_sizes(graph.spec(value), sizes))
                changes[index + 1] += size
                changes[last_read[value] + 1] -= size
    return list(accumulate(changes))

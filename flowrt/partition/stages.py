"""Cut a run of nodes into stages of about equal time, at places where little data crosses."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

from flowrt.device.backend import Backend
from flowrt.device.work import assume_sizes, byte_count, with_sizes
from flowrt.graph import Graph, Node

# A cut may move by this share of a stage's time, to a position where less data crosses.
_SLACK = 0.08


def cut_into_stages(
    graph: Graph, nodes: Sequence[Node], count: int, backend: Backend, limit: float = math.inf
) -> list[Sequence[Node]]:
    """`nodes` are in topological order. No stage is empty, so a tiny graph gets fewer.

    No stage has over `limit` bytes of weights. If that cannot be, the largest has the least.
    """
    count = min(count, len(nodes))
    sizes = assume_sizes(graph)
    costs = [backend.cost(graph, node, sizes) for node in nodes]
    elapsed = [0.0, *accumulate(costs)]
    crossing = _crossing_bytes(graph, nodes, sizes)
    weights = [node_weights(graph, node) for node in nodes]
    total = sum(size for found in weights for size in found.values())
    if limit < total:
        least = bisect_left(
            range(total), True, key=lambda n: not _earliest_cuts(weights, count, n)[0]
        )
        limit = max(limit, least)
    earliest = _earliest_cuts(weights, count, limit)
    cuts = [0]
    for stage in range(1, count):
        share = elapsed[-1] / count
        last = min(cuts[-1] + _fitting(weights[cuts[-1] :], limit), len(nodes) - (count - stage))
        places = range(max(cuts[-1] + 1, earliest[stage]), last + 1)
        misses = {place: abs(elapsed[place] - stage * share) for place in places}
        allowed = max(min(misses.values()), _SLACK * share)
        near = [place for place in places if misses[place] <= allowed]
        # Cutting just before a heavy node leaves the light ones where they can be fused.
        cuts.append(min(near, key=lambda place: (crossing[place], -costs[place], misses[place])))
    return [nodes[start:end] for start, end in pairwise([*cuts, len(nodes)])]


def node_weights(graph: Graph, node: Node) -> dict[str, int]:
    """The bytes of each weight that the node reads or has in its subgraphs, by key."""
    own = [graph.constants[name] for name in node.reads if name in graph.constants]
    found = {weight.key: weight.nbytes for weight in own}
    for body in node.subgraphs.values():
        for inner in body:
            found |= node_weights(body, inner)
    return found


def _fitting(weights: Sequence[Mapping[str, int]], limit: float) -> int:
    """How many of the first nodes fit in one stage. A weight that they share counts once."""
    held: set[str] = set()
    for index, found in enumerate(weights):
        limit -= sum(size for key, size in found.items() if key not in held)
        held.update(found)
        if limit < 0:
            return index
    return len(weights)


def _earliest_cuts(weights: Sequence[Mapping[str, int]], count: int, limit: float) -> list[int]:
    """Where each stage starts at the earliest, if it and those after it are to fit."""
    cuts = [len(weights)]
    for _ in range(count):
        cuts.insert(0, cuts[0] - _fitting(weights[: cuts[0]][::-1], limit))
    return cuts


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

"""Choose where to cut between the host and a device, as a minimum cut of the estimated seconds.

A BERT model adds three embeddings that the host has looked up. If the host adds them too, one
tensor crosses instead of three.
"""

from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

from flowrt.graph import Graph, Node
from flowrt.graph.lazy_networkx import nx
from flowrt.partition.islands import Prices, connected

# Like a transfer's, their time grows with their bytes. So a cut that is chosen at the assumed sizes
# stays reasonable at others, which would not hold for a product.
_MOVABLE_KINDS = ("elementwise", "view", "move")
_HOST, _DEVICE = "host", "device"


class Saving(NamedTuple):
    """Connected nodes that are better left on the host."""

    nodes: Sequence[Node]
    host_seconds: float
    transfer_seconds: float
    """Of the transfers that this saves."""


def better_on_host(
    island: Sequence[Node], pinned: Collection[Node], prices: Prices
) -> list[Saving]:
    """The nodes at the island's edge that cost the host less than the transfers that they save.

    None may add bytes to the link, since runs can overlap its latency but not its bandwidth.
    """
    graph, members = prices.graph, set(island)
    crossing = set(prices.crossing(island))
    free = [n for n in island if n.operator.kind in _MOVABLE_KINDS and n not in pinned]
    while True:
        near = [
            node
            for group in connected(graph, free)
            if not crossing.isdisjoint(_values(group))
            for node in group
        ]
        savings, harmful = [], set[Node]()
        for group in connected(graph, _host_side(near, members, prices)):
            rest = members.difference(group)
            saved = [v for v in _values(group) if v in crossing]
            added = [v for v in _values(group) if not rest.isdisjoint(_users(graph, v))]
            added = [v for v in added if v not in graph.constants]
            if sum(map(prices.bytes, added)) > sum(map(prices.bytes, saved)):
                harmful.update(node for node in group if any(v in added for v in _values([node])))
            seconds = sum(map(prices.transfer, saved)) - sum(map(prices.transfer, added))
            savings.append(Saving(group, sum(map(prices.on_host, group)), seconds))
        if not harmful:
            return savings
        free = [node for node in free if node not in harmful]


def _host_side(free: Sequence[Node], members: Collection[Node], prices: Prices) -> list[Node]:
    """Those of `free` that a minimum cut gives to the host. Ties go to the device."""
    if not free:
        return []
    graph, movable = prices.graph, set(free)
    network: nx.DiGraph[Hashable] = nx.DiGraph()
    network.add_nodes_from([_HOST, _DEVICE])
    for node in free:
        network.add_edge(_DEVICE, node, capacity=_nanoseconds(prices.on_host(node)))
    for value in _values(free):
        if value in graph.constants:
            continue
        # A value travels once however many read it, so all its users share one edge of the cut.
        network.add_edge((value, 0), (value, 1), capacity=_nanoseconds(prices.transfer(value)))
        for user in _users(graph, value):
            end = user if user in movable else _DEVICE if user in members else _HOST
            network.add_edges_from([(end, (value, 0)), ((value, 1), end)])
    # networkx gives the sink only what can still reach it, which is the least that it could get.
    _, (_, on_host) = nx.minimum_cut(network, _DEVICE, _HOST)
    return [node for node in free if node in on_host]


def _values(nodes: Sequence[Node]) -> list[str]:
    return list(dict.fromkeys(value for node in nodes for value in (*node.reads, *node.writes)))


def _users(graph: Graph, value: str) -> Iterator[Node | None]:
    """The value's writer and readers. None is the caller."""
    yield graph.producer(value)
    yield from graph.consumers(value)
    if value in graph.outputs:
        yield None


def _nanoseconds(seconds: float) -> int:
    """Flow algorithms need whole capacities to be exact."""
    return round(seconds * 1e9)

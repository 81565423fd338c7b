"""Find the groups of nodes that are too small to repay the transfers to and from their device."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from flowrt.device.backend import Backend, RemoteBackend
from flowrt.device.work import assume_sizes, byte_count, with_sizes
from flowrt.graph import Graph, Node
from flowrt.graph.lazy_networkx import nx
from flowrt.graph.regions import extract


class Island(NamedTuple):
    """Connected nodes on one device, priced with the free sizes at their assumed values."""

    nodes: Sequence[Node]
    transfer_seconds: float
    host_seconds: float


def small_islands(
    graph: Graph, nodes: Sequence[Node], remote: RemoteBackend, host: Backend
) -> Iterator[Island]:
    """The islands among `nodes` that take less time on the host than their transfers would."""
    sizes = assume_sizes(graph)
    order = {node: index for index, node in enumerate(nodes)}
    for members in nx.weakly_connected_components(graph.dag().subgraph(nodes)):
        island = _price(graph, sorted(members, key=order.__getitem__), remote, host, sizes)
        if island.host_seconds < island.transfer_seconds:
            yield island


def _price(
    graph: Graph, nodes: list[Node], remote: RemoteBackend, host: Backend, sizes: Mapping[str, int]
) -> Island:
    region = extract(graph, nodes, "island")
    crossing = (with_sizes(graph.spec(value), sizes) for value in region.inputs + region.outputs)
    return Island(
        nodes,
        sum(remote.transfer_cost(byte_count(spec)) for spec in crossing),
        sum(host.cost(graph, node, sizes) for node in nodes),
    )

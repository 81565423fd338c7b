"""Price the groups of connected nodes on a device against the transfers that they need."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from flowrt.device.backend import Backend, RemoteBackend
from flowrt.device.work import byte_count, with_sizes
from flowrt.graph import Graph, Node
from flowrt.graph.lazy_networkx import nx
from flowrt.graph.regions import extract


@dataclass(frozen=True)
class Prices:
    """What the back ends estimate, with the graph's free sizes at these values."""

    graph: Graph
    remote: RemoteBackend
    host: Backend
    sizes: Mapping[str, int]

    def bytes(self, value: str) -> int:
        return byte_count(with_sizes(self.graph.spec(value), self.sizes))

    def transfer(self, value: str) -> float:
        return self.remote.transfer_cost(self.bytes(value))

    def on_host(self, node: Node) -> float:
        return self.host.cost(self.graph, node, self.sizes)

    def crossing(self, nodes: Sequence[Node]) -> list[str]:
        """The values that travel if only these nodes are on the device."""
        region = extract(self.graph, nodes, "island")
        return region.inputs + region.outputs


class Island(NamedTuple):
    """Connected nodes on one device."""

    nodes: Sequence[Node]
    transfer_seconds: float
    host_seconds: float

    @property
    def small(self) -> bool:
        """Whether the host would finish sooner than the transfers."""
        return self.host_seconds < self.transfer_seconds


def connected(graph: Graph, nodes: Sequence[Node]) -> Iterator[list[Node]]:
    """The nodes in connected groups, each in the order given."""
    order = {node: index for index, node in enumerate(nodes)}
    links: nx.Graph[int] = nx.empty_graph(len(nodes))
    links.add_edges_from(
        (order[writer], index)
        for node, index in order.items()
        for writer in map(graph.producer, node.reads)
        if writer in order
    )
    for members in nx.connected_components(links):
        yield [nodes[index] for index in sorted(members)]


def islands(nodes: Sequence[Node], prices: Prices) -> Iterator[Island]:
    for members in connected(prices.graph, nodes):
        transfers = sum(map(prices.transfer, prices.crossing(members)))
        yield Island(members, transfers, sum(map(prices.on_host, members)))

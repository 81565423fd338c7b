"""Split a placed graph into tasks: partitions, and the transfers between them."""

from collections.abc import Mapping

from flowrt.device.backend import Partition
from flowrt.graph import Graph, Node
from flowrt.graph.regions import extract, group_by_label
from flowrt.partition.assign import Placement
from flowrt.partition.transfer import TRANSFER, Transfer


def split(graph: Graph, placements: Mapping[Node, Placement]) -> list[Partition | Transfer]:
    """The tasks, in topological order."""

    def device(node: Node) -> str | None:
        return None if node.operator is TRANSFER else placements[node].device

    partitions: list[Partition] = []
    transfers: list[Transfer] = []
    tasks: list[Partition | Transfer] = []

    def add_transfer(node: Node) -> None:
        transfers.append(Transfer(f"transfer{len(transfers)}", node))
        tasks.append(transfers[-1])

    for label, run in group_by_label(graph, device):
        moves = [node for node in run if node.operator is TRANSFER]
        for node in moves:
            if not graph.producer(node.inputs[0]):
                add_transfer(node)
        if label is not None:
            name = f"partition{len(partitions)}"
            nodes = [node for node in run if node.operator is not TRANSFER]
            partitions.append(Partition(name, label, extract(graph, nodes, name)))
            tasks.append(partitions[-1])
        for node in moves:
            if graph.producer(node.inputs[0]):
                add_transfer(node)
    return tasks

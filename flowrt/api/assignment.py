"""Which provider runs each of a model's nodes, as ONNX Runtime reports it."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from flowrt.backends import CPU_PROVIDER
from flowrt.device.backend import provider_of
from flowrt.formats.load import ParsedOnnx
from flowrt.formats.onnx.protos import all_graphs
from flowrt.graph import Graph, Node
from flowrt.graph.model import Model
from flowrt.partition.plan import TaskPlan

RECORD_ASSIGNMENT = "session.record_ep_graph_assignment_info"


@dataclass(frozen=True)
class OrtEpAssignedNode:
    name: str
    domain: str
    op_type: str


@dataclass(frozen=True)
class OrtEpAssignedSubgraph:
    ep_name: str
    _nodes: tuple[OrtEpAssignedNode, ...]

    def get_nodes(self) -> list[OrtEpAssignedNode]:
        return list(self._nodes)


def stated_names(parsed: ParsedOnnx | Model) -> list[str]:
    """The node names that the source has. The loader makes up the others."""
    if isinstance(parsed, Model):
        return [node.name for node in _walk(parsed.graph)]
    return [node.name for graph in all_graphs(parsed.proto) for node in graph.node]


def assigned_subgraphs(
    model: Model, plan: TaskPlan, names: Collection[str]
) -> list[OrtEpAssignedSubgraph]:
    """An entry for each node on the CPU, and for each partition on another device.

    The nodes are the model's own, without those that rewrites removed.
    """
    unreported = {node.name: node for node in _walk(model.graph)}
    stated = set(names)
    found: list[OrtEpAssignedSubgraph] = []
    for partition in plan.partitions:
        origins = [origin for node in _walk(partition.graph) for origin in node.origins]
        originals = [unreported.pop(origin) for origin in origins if origin in unreported]
        nodes = [
            OrtEpAssignedNode(
                n.name if n.name in stated else "", n.operator.domain, n.operator.name
            )
            for n in sorted(originals, key=lambda node: node.position)
        ]
        provider = provider_of(partition.device) or partition.device
        groups = [[node] for node in nodes] if provider == CPU_PROVIDER else [nodes]
        found += [OrtEpAssignedSubgraph(provider, tuple(group)) for group in groups if group]
    return found


def _walk(graph: Graph) -> Iterator[Node]:
    for node in graph:
        yield node
        for body in node.subgraphs.values():
            yield from _walk(body)

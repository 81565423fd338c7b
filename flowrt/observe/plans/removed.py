"""The model's nodes that are not in its plan, and why."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from flowrt.graph import Graph
from flowrt.observe.plans.nodes import PlanNode
from flowrt.passes import Rewrite

_OUTCOMES = {
    "constant": "Its result is the same in every run, so the rewrite {} made it a constant.",
    "alias": "The rewrite {} found its result in another value, which its readers use instead.",
}
_UNUSED = "No output needs its result."
_UNUSED_LATER = "No output needs its result, once the nodes that read it have been rewritten."


class ModelNode(NamedTuple):
    """A node as the file has it. It keeps no weights alive."""

    name: str
    path: str
    op: str
    is_read: bool


def model_nodes(graph: Graph) -> Iterator[ModelNode]:
    outputs = set(graph.outputs)
    for node in graph:
        is_read = any(graph.consumer_count(v) or v in outputs for v in node.outputs if v)
        yield ModelNode(node.name, node.path, node.op, is_read)
        for body in node.subgraphs.values():
            yield from model_nodes(body)


def removed_nodes(
    model: Iterable[ModelNode], planned: Iterable[PlanNode], rewrites: Sequence[Rewrite]
) -> dict[ModelNode, str]:
    kept = {origin for node in planned for origin in node.origins}
    last = {origin: rewrite for rewrite in rewrites for origin in rewrite.origins}

    def reason(node: ModelNode) -> str:
        if (rewrite := last.get(node.name)) and rewrite.outcome in _OUTCOMES:
            return _OUTCOMES[rewrite.outcome].format(rewrite.rule)
        return _UNUSED_LATER if node.is_read else _UNUSED

    return {node: reason(node) for node in model if node.name not in kept}

"""Move Expand after the elementwise work that follows it, so that less crosses to a device.

Hugging Face's models expand an int64 mask from [batch, 1, 1, length] to [batch, 1, length, length],
and then cast and invert it. If the device holds no integers, the large mask would cross.
"""

from collections.abc import Callable

from flowrt.graph import Graph, Node
from flowrt.passes import Builder, Proposal, rewrite, rule
from flowrt.passes.matching import is_op, producer
from flowrt_kernels.ops.common.row_rules import elementwise


def expand_late(graph: Graph, on_device: Callable[[Node], bool]) -> None:
    @rule()
    def delay_expand(within: Graph, node: Node) -> Proposal:
        # A subgraph goes to a device whole, so no cut falls inside it.
        return _delayed(graph, node) if within is graph and on_device(node) else None

    rewrite(graph, [delay_expand])


def _delayed(graph: Graph, node: Node) -> Proposal:
    """f(Expand(a, s), Expand(b, s), scalar) is Expand(f(a, b, scalar), s)."""
    broadcasts = node.operator.rows is elementwise or node.op == "Cast"
    if not (broadcasts and node.operator.pure and is_op(node, node.op)) or len(node.outputs) > 1:
        return None
    small, targets = {}, set()
    for value in node.reads:
        if expand := producer(graph, value, "Expand"):
            small[value], target = expand.inputs
            targets.add((target, graph.spec(small[value]).shape))
        elif graph.spec(value).size != 1:
            return None
    if len(targets) != 1:
        return None
    [(target, _)] = targets
    new = Builder(graph, node)
    result = new.add(node.operator, *(small.get(v, v) for v in node.inputs), **node.attributes)
    return new.replace([node], new.add("Expand", result, target), main=result)

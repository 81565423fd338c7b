"""Take PyTorch's guard against wholly masked rows into the attention kernel."""

from flowrt.graph import Graph, Node
from flowrt.passes import Builder, Proposal, rule
from flowrt.passes.matching import integers, producer


@rule("Where")
def fuse_nan_guard(graph: Graph, where: Node) -> Proposal:
    """`Where(IsNaN(y), ReduceSum(v * 0), y)`, as `fuse_attention` leaves it."""
    truth, zeros, y = where.inputs
    test, attention = producer(graph, truth, "IsNaN"), producer(graph, y, "flowrt.Attention")
    total = producer(graph, zeros, "ReduceSum")
    product = producer(graph, total.inputs[0], "Mul") if total else None
    if not (test and attention and total and product) or test.inputs[0] != y:
        return None
    factor, axes = graph.spec(product.inputs[1]).constant, integers(graph, total.input(1))
    if product.inputs[0] != attention.inputs[2] or factor is None or factor.shape or factor:
        return None
    if list(axes or ()) != [-2] or not total.attribute("keepdims"):
        return None
    build = Builder(graph, attention)
    guarded = build.add("flowrt.GuardedAttention", *attention.inputs, **attention.attributes)
    return build.replace([attention, test, where], guarded)

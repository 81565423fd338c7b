"""A dead channel's subnormal bias would make every result of that channel slow to work on."""

from flowrt.graph import Graph, Node
from flowrt.passes import Builder, Proposal, rule
from flowrt.passes.matching import all_float32
from flowrt_kernels.simd.kernels.products.subnormals import without_subnormals


@rule("Conv", "flowrt.FusedConv", "flowrt.Linear")
def flush_subnormal_bias(graph: Graph, node: Node) -> Proposal:
    weight = graph.constants.get(node.input(2))
    if weight is None or not all_float32(graph, node.inputs):
        return None
    bias = weight.read()
    if (flushed := without_subnormals(bias)) is bias:
        return None
    build = Builder(graph, node)
    inputs = *node.inputs[:2], build.constant(flushed), *node.inputs[3:]
    return build.replace([node], build.add(node.operator, *inputs, **node.attributes))

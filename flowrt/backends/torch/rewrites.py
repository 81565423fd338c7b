"""Join nodes that one of torch's operators does together."""

from flowrt.backends.cpu.rewrites.attention import fuse_nan_guard
from flowrt.graph import Graph, Node
from flowrt.passes import Builder, Proposal, rule
from flowrt.passes.matching import is_op, other_operand, producer


@rule("Add")
def fuse_bias(graph: Graph, add: Node) -> Proposal:
    """`x @ matrix + row` becomes Gemm, whose newest version takes an `x` of any rank."""
    for value in add.inputs if is_op(add, "Add") else ():
        product, bias = producer(graph, value, "MatMul"), other_operand(add, value)
        if product is None or bias not in graph.constants:
            continue
        matrix = graph.spec(product.inputs[1]).shape or ()
        if len(matrix) == 2 and graph.spec(bias).shape == matrix[1:]:
            new = Builder(graph, product)
            return new.replace([product, add], new.add("Gemm", *product.inputs, bias))
    return None


RULES = [fuse_bias, fuse_nan_guard]

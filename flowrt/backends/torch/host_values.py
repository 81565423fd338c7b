"""Decide which nodes the host computes, so that no step has to read a value from the device.

Some inputs, such as a Reshape's target, are parameters of a torch call and must be on the host.
One that follows from shapes alone is worked out there, in NumPy. One that follows from data is
refused: its node runs on the CPU, and its result arrives through a Transfer.
"""

from flowrt.backends.torch.lowerings.registry import find_lowering
from flowrt.graph import Graph, Node
from flowrt_kernels.specs import MAX_CONTENT


def parameters(node: Node) -> list[str]:
    """The inputs whose elements the node's lowering reads on the host."""
    lowering = find_lowering(node)
    return [*filter(None, map(node.input, lowering.host))] if lowering else []


def parameter_reader(graph: Graph, node: Node) -> Node | None:
    """A node that takes one of this one's results as a parameter."""
    readers = (r for value in node.writes for r in graph.consumers(value) if value in parameters(r))
    return next(readers, None)


def follows_from_shapes(graph: Graph, node: Node) -> bool:
    """Whether only small values, none of them data, lead to the node."""
    waiting, seen = [node], {node}
    while waiting:
        if (current := waiting.pop()).operator.kind == "shape":
            continue
        if not _is_small(graph, current):
            return False
        for value in set(current.reads) - graph.constants.keys():
            if (source := graph.producer(value)) is None:
                return False
            if source not in seen:
                seen.add(source)
                waiting.append(source)
    return True


def host_nodes(graph: Graph) -> set[Node]:
    """Those of a partition. Its inputs may be sizes that another partition has worked out."""
    nodes, order = set[Node](), graph.ordered()
    for node in order:
        sources = (graph.producer(v) for v in node.reads if v not in graph.constants)
        derived = all(source in nodes for source in sources) and _is_small(graph, node)
        if derived or node.operator.kind == "shape":
            nodes.add(node)
    needed: set[str] = set()
    for node in reversed(order):
        lowering = find_lowering(node)
        if lowering is None or lowering.refusal(graph, node) or needed.intersection(node.writes):
            nodes.add(node)
        if node.operator.kind != "shape":
            needed.update(node.reads if node in nodes else parameters(node))
    return nodes


def _is_small(graph: Graph, node: Node) -> bool:
    sizes = (graph.spec(value).size for value in (*node.reads, *node.writes))
    plain = node.operator.pure and not node.operator.custom and not node.subgraphs
    return plain and all(isinstance(size, int) and size <= MAX_CONTENT for size in sizes)

"""Remove work that changes nothing or is done twice."""

import pickle
from collections.abc import Hashable

from flowrt.graph import Graph, Node
from flowrt.passes.matching import integers, is_op, producer
from flowrt.passes.proposal import Builder, Proposal, Propose, Replace, bypass, indexed_rule, rule
from flowrt_kernels.dtypes import BOOL
from flowrt_kernels.ops.common.operands import replaced

# For each operator: its identity element, and the input positions at which that has no effect.
_NEUTRAL = {
    "Add": (0, (0, 1)),
    "And": (1, (0, 1)),
    "Div": (1, (1,)),
    "Mul": (1, (0, 1)),
    "Or": (0, (0, 1)),
    "Pow": (1, (1,)),
    "Sub": (0, (1,)),
}


@rule("Identity", "Max", "Mean", "Min", "Sum")
def remove_identity(graph: Graph, node: Node) -> Proposal:
    return bypass(node, node.inputs[0]) if len(node.inputs) == 1 else None


@rule("Cast")
def remove_cast(graph: Graph, node: Node) -> Proposal:
    """A cast to the same type, or back from one that holds every value exactly."""
    x = node.inputs[0]
    given, wanted = graph.spec(x).dtype, graph.spec(node.outputs[0]).dtype
    # A cast to an 8-bit float saturates even from that type itself.
    if given is None or wanted is None or (wanted.itemsize == 1 and wanted.kind not in "biu"):
        return None
    if given == wanted:
        return bypass(node, x)
    first = producer(graph, x, "Cast")
    original = graph.spec(first.inputs[0]).dtype if first else None
    if first is None or original is None or original != wanted or given.kind not in "fiu":
        return None
    widened = given.kind == wanted.kind and given.itemsize > wanted.itemsize
    return bypass(node, first.inputs[0]) if widened or wanted == BOOL else None


@rule("Expand", "Flatten", "Pad", "Reshape", "Slice", "Split", "Squeeze", "Tile")
def remove_same_shape(graph: Graph, node: Node) -> Proposal:
    x = node.inputs[0]
    if len(node.outputs) > 1 or not _same_shape(graph, x, node.outputs[0]):
        return None
    if node.op == "Slice" and node.input(4) and min(integers(graph, node.inputs[4]) or [0]) < 1:
        return None
    if node.op == "Pad" and any(integers(graph, node.input(1)) or [1]):
        return None
    return bypass(node, x)


@rule(*_NEUTRAL)
def remove_neutral_element(graph: Graph, node: Node) -> Proposal:
    """x+0, x*1 and their like, unless the constant broadcasts x. -0.0 + 0.0 stays -0.0."""
    neutral, places = _NEUTRAL[node.op]
    for place in places:
        x, constant = node.inputs[1 - place], graph.spec(node.inputs[place]).constant
        if constant is None or not is_op(node, node.op) or not (constant == neutral).all():
            continue
        if constant.ndim == 0 or _same_shape(graph, x, node.outputs[0]):
            return bypass(node, x)
    return None


@rule("Where")
def remove_constant_where(graph: Graph, node: Node) -> Proposal:
    condition = graph.spec(node.inputs[0]).constant
    if condition is None or condition.any() != condition.all():
        return None
    chosen = node.inputs[1 if condition.all() else 2]
    return bypass(node, chosen) if _same_shape(graph, chosen, node.outputs[0]) else None


@rule("Concat")
def remove_empty_parts(graph: Graph, node: Node) -> Proposal:
    """Drop Concat's inputs that are empty along the axis, and the Concat if one input remains."""
    if len(node.inputs) == 1:
        return bypass(node, node.inputs[0])
    if (joined := graph.spec(node.outputs[0]).shape) is None:
        return None
    axis = node.attribute("axis") % len(joined)
    parts = [v for v in node.inputs if not (shape := graph.spec(v).shape) or shape[axis] != 0]
    if len(parts) in (0, len(node.inputs)):
        return None
    # If all parts turn out to be empty, the first one gives the result its other axes.
    first = graph.spec(parts[0]).shape or ()
    if parts[0] != node.inputs[0] and replaced(first, axis) != replaced(joined, axis):
        return None
    new = Builder(graph, node)
    return new.replace([node], new.add("Concat", *parts, axis=axis))


def _same_shape(graph: Graph, a: str, b: str) -> bool:
    shape = graph.spec(a).shape
    return shape is not None and shape == graph.spec(b).shape


@indexed_rule()
def merge_duplicates(graph: Graph) -> Propose:
    """Common subexpression elimination: nodes with the same operator and inputs become one."""
    seen: dict[Hashable, Node] = {}

    def propose(node: Node) -> Proposal:
        if node.subgraphs or not node.operator.pure:
            return None
        signature = (
            node.operator,
            tuple(graph.constants[v].key if v in graph.constants else (v,) for v in node.inputs),
            tuple(map(bool, node.outputs)),
            fingerprint(node),
        )
        twin = seen.get(signature)
        if twin is None or twin is node or twin not in graph:
            seen[signature] = node
            return None
        return Replace([node], aliases=dict(zip(node.writes, twin.writes, strict=True)))

    return propose


def fingerprint(node: Node) -> bytes:
    """Equal only for equal attributes: 0.0 and -0.0 differ, as do 1 and 1.0."""
    return pickle.dumps([(name, node.attributes[name]) for name in sorted(node.attributes)])

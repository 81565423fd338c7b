"""Upgrade old versions of operators, so that other rules and back ends see only the newest."""

import numpy as np

from flowrt.graph import Graph, Node
from flowrt.passes.proposal import Builder, Declined, Proposal, bypass, rule
from flowrt_kernels.dtypes import to_code
from flowrt_kernels.registry import require_operator

_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")

# The attributes that became inputs 1, 2 and so on.
_MOVED = {f"Reduce{kind}": ("axes",) for kind in _REDUCTIONS} | {
    "Clip": ("min", "max"),
    "Pad": ("pads", "value"),
    "Reshape": ("shape",),
    "Slice": ("starts", "ends", "axes"),
    "Split": ("split",),
    "Squeeze": ("axes",),
    "Unsqueeze": ("axes",),
}
_TYPED_LIKE_THE_INPUT = ("min", "max", "value")


@rule(*_MOVED)
def move_attributes_to_inputs(graph: Graph, node: Node) -> Proposal:
    newest = require_operator(node.op)
    moved = _MOVED[node.op]
    if newest.custom or (node.operator is newest and node.attributes.keys().isdisjoint(moved)):
        return None
    dtype = graph.spec(node.inputs[0]).dtype
    new = Builder(graph, node)
    inputs = [node.input(index) for index in range(max(len(node.inputs), len(moved) + 1))]
    for index, name in enumerate(moved, start=1):
        value = node.attributes.get(name, node.operator.defaults.get(name))
        if value is None or inputs[index] or (value == () and name in node.operator.defaults):
            continue
        if name not in _TYPED_LIKE_THE_INPUT:
            inputs[index] = new.ints(value)
        elif dtype is None or dtype.kind != "f":
            return Declined(f"{name} is a float, and the input may not be")
        else:
            with np.errstate(over="ignore"):
                inputs[index] = new.constant(value, dtype)
    kept = {k: v for k, v in node.attributes.items() if k not in (*moved, "consumed_inputs")}
    if not kept.keys() <= newest.defaults.keys():
        return Declined("the newest version lacks one of its attributes")
    return new.replace([node], *new.add_many(newest, len(node.outputs), *inputs, **kept))


@rule("Softmax", "LogSoftmax", "Hardmax")
def upgrade_softmax(graph: Graph, node: Node) -> Proposal:
    """Before opset 13 these flatten all axes from `axis` on. For the last axis, both agree."""
    if node.operator.since >= 13:
        return None
    if node.attribute("axis") not in (-1, (graph.spec(node.inputs[0]).rank or 0) - 1):
        return Declined("it spans several axes")
    new = Builder(graph, node)
    return new.replace([node], new.add(node.op, node.inputs[0], axis=-1))


@rule("Dropout")
def remove_dropout(graph: Graph, node: Node) -> Proposal:
    """In inference it is the identity. The driver keeps it if its mask is used."""
    if node.input(2):
        training = graph.spec(node.inputs[2]).constant
        if training is None or training.any():
            return Declined("it may be in training")
    return bypass(node, node.inputs[0]) if node.outputs[0] else None


@rule("CastLike")
def cast_like_to_cast(graph: Graph, node: Node) -> Proposal:
    dtype = graph.spec(node.inputs[1]).dtype
    if dtype is None:
        return Declined("the type is not known")
    new = Builder(graph, node)
    return new.replace(
        [node], new.add("Cast", node.inputs[0], to=to_code(dtype), **node.attributes)
    )

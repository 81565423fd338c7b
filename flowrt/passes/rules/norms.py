"""Recognize layer and RMS normalization that a model spells out."""

from dataclasses import dataclass, replace

import numpy as np

from flowrt.graph import Graph, Node, Weight
from flowrt.passes.matching import (
    integers,
    is_float32,
    is_op,
    other_operand,
    producer,
    scalar,
    scalar_operand,
    sole_consumer,
)
from flowrt.passes.proposal import Builder, Proposal, Propose, indexed_rule
from flowrt_kernels.dtypes import FLOAT32
from flowrt_kernels.sizes import Shape


@dataclass(frozen=True)
class _Normalized:
    """x / sqrt(mean(x * x) + epsilon), over the axes from a negative `axis` on."""

    x: str
    axis: int
    epsilon: float
    nodes: list[Node]


@indexed_rule("Div", "Mul")
def fuse_layer_norm(graph: Graph) -> Propose:
    outputs = frozenset(graph.outputs)

    def propose(node: Node) -> Proposal:
        found = _normalized(graph, node)
        centre = producer(graph, found.x, "Sub") if found else None
        mean = producer(graph, centre.inputs[1], "ReduceMean") if centre else None
        if found is None or centre is None or mean is None:
            return None
        if mean.inputs[0] != centre.inputs[0] or _first_axis(graph, mean) != found.axis:
            return None
        whole = replace(found, x=mean.inputs[0], nodes=[mean, centre, *found.nodes])
        return _fuse(graph, "LayerNormalization", whole, outputs)

    return propose


@indexed_rule("Div", "Mul")
def fuse_rms_norm(graph: Graph) -> Propose:
    outputs = frozenset(graph.outputs)

    def propose(node: Node) -> Proposal:
        found = _normalized(graph, node)
        return _fuse(graph, "RMSNormalization", found, outputs) if found else None

    return propose


def _fuse(graph: Graph, op: str, found: _Normalized, outputs: frozenset[str]) -> Proposal:
    """Propose `op`, with the scale and the bias that follow if they fit and hide no output."""
    shape = (graph.spec(found.x).shape or ())[found.axis :]
    nodes = list(found.nodes)
    new = Builder(graph, nodes[-1])
    parameters = {"Mul": "", "Add": ""} if op == "LayerNormalization" else {"Mul": ""}
    for step in parameters:
        y = nodes[-1].outputs[0]
        after = sole_consumer(graph, y, step)
        if after is not None and y not in outputs:
            parameters[step] = _parameter(graph, new, other_operand(after, y), y, shape)
            nodes += [after] if parameters[step] else []
    if not parameters["Mul"]:
        fixed = tuple(dim if isinstance(dim, int) else 1 for dim in shape)
        ones = Weight.derived("ones", lambda: np.ones(fixed, FLOAT32), dtype=FLOAT32, shape=fixed)
        parameters["Mul"] = new.constant(ones)
    fused = new.add(op, found.x, *parameters.values(), axis=found.axis, epsilon=found.epsilon)
    return new.replace(nodes, fused)


def _parameter(graph: Graph, new: Builder, value: str, y: str, shape: Shape) -> str:
    """`value` with exactly the normalized shape, or "" if it also runs along other axes."""
    given = graph.spec(value).shape
    if given is None or value == y or len(given) > (graph.spec(y).rank or 0):
        return ""
    if given == shape:
        return value
    fixed = tuple(dim for dim in shape if isinstance(dim, int))
    padded = (1,) * (len(shape) - len(given)) + given
    outer, inner = padded[: -len(shape)], padded[-len(shape) :]
    fits = all(dim in (1, size) for dim, size in zip(inner, shape, strict=True))
    if value not in graph.constants or fixed != shape or not fits or any(d != 1 for d in outer):
        return ""
    spread = Weight.derived(
        "broadcast",
        lambda array: np.broadcast_to(array.reshape(array.shape[-len(fixed) :]), fixed),
        graph.constants[value],
        dtype=FLOAT32,
        shape=fixed,
    )
    return new.constant(spread)


def _normalized(graph: Graph, node: Node) -> _Normalized | None:
    if not is_op(node, node.op) or not is_float32(graph, node.outputs[0]):
        return None
    for x, factor in [node.inputs, node.inputs[::-1]][: 2 if node.op == "Mul" else 1]:
        nodes = _root(graph, factor, x) if node.op == "Div" else _inverse_root(graph, factor, x)
        if not nodes:
            continue
        variance, epsilon = nodes[0].inputs[0], 0.0
        add = producer(graph, variance, "Add")
        if add and (operands := scalar_operand(graph, add)):
            variance, epsilon = operands
            nodes.insert(0, add)
        mean = producer(graph, variance, "ReduceMean")
        square = producer(graph, mean.inputs[0], "Mul", "Pow") if mean else None
        axis = _first_axis(graph, mean) if mean else None
        if mean and square and axis and _is_square(graph, square, x):
            return _Normalized(x, axis, epsilon, [square, mean, *nodes, node])
    return None


def _root(graph: Graph, value: str, x: str, power: float = 0.5) -> list[Node]:
    node = producer(graph, value, "Sqrt", "Pow")
    if node is None:
        return []
    exponent = 0.5 if node.op == "Sqrt" else scalar(graph, node.inputs[1], x)
    return [node] if exponent == power else []


def _inverse_root(graph: Graph, value: str, x: str) -> list[Node]:
    node = producer(graph, value, "Reciprocal", "Div")
    if node is None or (node.op == "Div" and scalar(graph, node.inputs[0], x) != 1):
        return _root(graph, value, x, -0.5)
    root = _root(graph, node.inputs[-1], x)
    return root and [*root, node]


def _is_square(graph: Graph, node: Node, x: str) -> bool:
    base, other = node.inputs
    return base == x and (other == x if node.op == "Mul" else scalar(graph, other, x) == 2)


def _first_axis(graph: Graph, mean: Node) -> int | None:
    """The first reduced axis, as a negative index, if it reduces the last axes with keepdims."""
    rank = graph.spec(mean.inputs[0]).rank
    axes = mean.attributes.get("axes") or integers(graph, mean.input(1))
    if not rank or not axes or not mean.attribute("keepdims"):
        return None
    from_end = sorted(axis - rank if axis >= 0 else axis for axis in axes)
    return -len(axes) if from_end == list(range(-len(axes), 0)) and len(axes) <= rank else None

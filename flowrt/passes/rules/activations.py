"""Recognize activations that a model spells out.

Each is outer(x, gate(inner(x))) for two polynomials. A rule starts at the gate, looks back for
x and forward for the result.
"""

import math
from collections.abc import Iterator
from typing import Any

from flowrt.graph import Graph, Node
from flowrt.passes.matching import is_float32, producer, scalar, sole_consumer
from flowrt.passes.polynomials import ARITHMETIC, Polynomial, PolynomialReader, close
from flowrt.passes.proposal import Builder, Proposal, rule

_X, _X_CUBED, _ONE, _X_GATE = (1, 0), (3, 0), (0, 0), (1, 1)
_TANH_SLOPE = math.sqrt(2 / math.pi)
_GELU_INNER: dict[str, Polynomial] = {
    "Erf": {_X: math.sqrt(0.5)},
    "Tanh": {_X: _TANH_SLOPE, _X_CUBED: _TANH_SLOPE * 0.044715},
}
# The longest spellings have this many nodes on either side of the gate.
_REACH = 6


@rule("Erf", "Tanh")
def fuse_gelu(graph: Graph, gate: Node) -> Proposal:
    approximate = "tanh" if gate.op == "Tanh" else "none"
    for x, inner, nodes in _arguments(graph, gate):
        if close(inner, _GELU_INNER[gate.op]):
            outer = {_X: 0.5, _X_GATE: 0.5}
            return _fuse(graph, x, [*nodes, gate], outer, "Gelu", approximate=approximate)
    return None


@rule("Sigmoid")
def fuse_swish(graph: Graph, gate: Node) -> Proposal:
    for x, inner, nodes in _arguments(graph, gate):
        if inner.keys() == {_X} and inner[_X]:
            fused = _fuse(graph, x, [*nodes, gate], {_X_GATE: 1}, "Swish", alpha=inner[_X])
            if fused:
                return fused
    return None


@rule("Clip", "HardSigmoid")
def fuse_hard_swish(graph: Graph, gate: Node) -> Proposal:
    """x * clip(x/6 + 1/2, 0, 1), with the 6 inside the clip or outside."""
    if gate.op == "Clip":
        low, top = (scalar(graph, gate.input(index), gate.inputs[0]) for index in (1, 2))
        if low != 0 or top is None or top <= 0:
            return None
        slope, offset = 1.0, 0.0
    else:
        top, slope, offset = 1.0, gate.attribute("alpha"), gate.attribute("beta")
    for x, inner, nodes in _arguments(graph, gate):
        clipped = {term: slope * coefficient for term, coefficient in inner.items()}
        clipped[_ONE] = clipped.get(_ONE, 0) + offset
        if close(clipped, {_X: top / 6, _ONE: top / 2}):
            return _fuse(graph, x, [*nodes, gate], {_X_GATE: 1 / top}, "HardSwish")
    return None


def _arguments(graph: Graph, gate: Node) -> Iterator[tuple[str, Polynomial, list[Node]]]:
    """Each x of which the gate's input is a polynomial, nearest first, with the nodes between."""
    x = gate.inputs[0]
    if not is_float32(graph, x) or not sole_consumer(graph, gate.outputs[0], *ARITHMETIC):
        return
    for _ in range(_REACH + 1):
        reader = PolynomialReader(graph, x)
        if inner := reader.read(gate.inputs[0]):
            yield x, inner, reader.nodes
        node = producer(graph, x, *ARITHMETIC)
        variables = [value for value in node.inputs if value not in graph.constants] if node else []
        if not variables:
            return
        x = variables[0]


def _fuse(
    graph: Graph, x: str, first: list[Node], outer: Polynomial, op: str, **attributes: Any
) -> Proposal:
    """Propose `op` for the nodes from x to the gate, and those after it that make up `outer`."""
    gate = first[-1]
    reader, result = PolynomialReader(graph, x, gate.outputs[0]), gate.outputs[0]
    for _ in range(_REACH):
        last = sole_consumer(graph, result, *ARITHMETIC)
        found = reader.read(result := last.outputs[0]) if last else None
        if found is None:
            return None
        if close(found, outer):
            new = Builder(graph, gate)
            return new.replace([*first, *reader.nodes], new.add(op, x, **attributes))
    return None

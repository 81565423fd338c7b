"""Read elementwise arithmetic as a polynomial, so that every order of association looks alike."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from itertools import product

from flowrt.graph import Graph, Node
from flowrt.passes.matching import producer, scalar

ARITHMETIC = ("Add", "Div", "Mul", "Neg", "Pow", "Sub")

# The coefficient for each pair of powers of two variables. Terms that cancel stay, with a 0.
Polynomial = Mapping[tuple[int, int], float]

_MAX_NODES = 12
# Exporters round a constant such as sqrt(2/pi) to float32, or to six digits.
_TOLERANCE = 5e-6


class PolynomialReader:
    """Expresses values as polynomials in `x` and `y`, and collects the nodes that it visits."""

    def __init__(self, graph: Graph, x: str, y: str = "") -> None:
        self.nodes: list[Node] = []
        self._graph, self._x = graph, x
        self._known: dict[str, Polynomial] = {x: {(1, 0): 1.0}, y: {(0, 1): 1.0}}
        self._budget = _MAX_NODES

    def read(self, value: str) -> Polynomial | None:
        if value in self._known:
            return self._known[value]
        if (number := scalar(self._graph, value, self._x)) is not None:
            return {(0, 0): number}
        node = producer(self._graph, value, *ARITHMETIC)
        self._budget -= 1
        if node is None or self._budget < 0:
            return None
        operands = []
        for operand in map(self.read, node.inputs):
            if operand is None:
                return None
            operands.append(operand)
        result = _apply(node.op, operands[0], operands[-1])
        if result is None or any(max(powers) > 3 for powers in result):
            return None
        self._known[value] = result
        self.nodes.append(node)
        return result


def close(found: Polynomial | None, wanted: Polynomial) -> bool:
    if found is None or found.keys() != wanted.keys():
        return False
    return all(math.isclose(found[term], wanted[term], rel_tol=_TOLERANCE) for term in wanted)


def _apply(op: str, a: Polynomial, b: Polynomial) -> Polynomial | None:
    number = b.get((0, 0)) if len(b) == 1 else None
    match op:
        case "Add" | "Sub":
            sign = 1 if op == "Add" else -1
            return {term: a.get(term, 0) + sign * b.get(term, 0) for term in (*a, *b)}
        case "Mul":
            return _multiply(a, b)
        case "Neg":
            return _multiply(a, {(0, 0): -1})
        case "Div" if number:
            return _multiply(a, {(0, 0): 1 / number})
        case "Pow" if number in (2, 3):
            return _multiply(a, a if number == 2 else _multiply(a, a))
    return None


def _multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    total: defaultdict[tuple[int, int], float] = defaultdict(float)
    for left, right in product(a, b):
        total[left[0] + right[0], left[1] + right[1]] += a[left] * b[right]
    return dict(total)

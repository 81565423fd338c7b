"""Questions that many rules ask about a node's neighbours and operands."""

import math
from collections.abc import Sequence

from flowrt.graph import Graph, Node, Weight
from flowrt.graph.weights import digest
from flowrt_kernels.dtypes import FLOAT32, Array


def is_op(node: Node | None, *ops: str) -> bool:
    """Whether the node is one of these operators, with its usual meaning.

    A user's own kernel may mean anything, and arithmetic before opset 7 broadcasts another way.
    """
    return (
        node is not None
        and node.op in ops
        and not node.operator.custom
        and not ("broadcast" in node.attributes and "axis" in node.attributes)
    )


def producer(graph: Graph, value: str, *ops: str) -> Node | None:
    """The node that writes `value`, if it is one of these operators."""
    node = graph.producer(value)
    return node if is_op(node, *ops) else None


def sole_consumer(graph: Graph, value: str, *ops: str) -> Node | None:
    """The only node that reads `value`, if it is one of these operators."""
    node = graph.consumers(value)[0] if graph.consumer_count(value) == 1 else None
    return node if is_op(node, *ops) else None


def other_operand(node: Node, value: str) -> str:
    left, right = node.inputs
    return right if left == value else left


def is_float32(graph: Graph, value: str) -> bool:
    return graph.spec(value).dtype == FLOAT32


def all_float32(graph: Graph, values: Sequence[str]) -> bool:
    return all(is_float32(graph, value) for value in values if value)


def integers(graph: Graph, value: str) -> list[int] | None:
    """The elements of a small constant list."""
    array = graph.spec(value).constant
    usable = array is not None and array.ndim <= 1 and array.dtype.kind in "iu"
    return [int(n) for n in array.flat] if array is not None and usable else None


def scalar(graph: Graph, value: str, beside: str) -> float | None:
    """The finite number in a constant of one element, if it adds no axes to `beside`."""
    array = graph.spec(value).constant
    if array is None or array.size != 1 or array.dtype.kind not in "fiu":
        return None
    number = float(array.item())
    return (
        number if math.isfinite(number) and array.ndim <= (graph.spec(beside).rank or 0) else None
    )


def scalar_operand(graph: Graph, node: Node) -> tuple[str, float] | None:
    """For a node of two inputs in either order: one input, and the number that is the other."""
    for value, constant in (node.inputs, node.inputs[::-1]):
        if (number := scalar(graph, constant, value)) is not None:
            return value, number
    return None


def scaling(graph: Graph, node: Node | None) -> tuple[str, float] | None:
    """The input and the factor, if the node multiplies or divides by a number other than 0."""
    found = scalar_operand(graph, node) if node and is_op(node, "Mul", "Div") else None
    if node is None or found is None or found[1] == 0:
        return None
    if node.op == "Mul":
        return found
    divisor = scalar(graph, node.inputs[1], node.inputs[0])
    return (node.inputs[0], 1 / divisor) if divisor else None


def keyed_by_content(array: Array) -> Weight:
    """A computed weight whose key is the same in every variant of a model."""
    return Weight.of(array, digest(array.dtype, array.shape, array.tobytes()))

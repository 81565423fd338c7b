"""Decompose a portable node into simpler standard ones, for a back end that refuses it."""

import math
from collections.abc import Callable
from functools import partial

from flowrt.graph import Graph, Node
from flowrt.passes.edit import Editor
from flowrt.passes.matching import is_float32
from flowrt.passes.proposal import Builder, literal, plus
from flowrt_kernels import sizes
from flowrt_kernels.dtypes import FLOAT32, INT64, to_code

# The least normal float32. No divisor is smaller, so a constant row gives 0 even if epsilon is 0.
_TINY = 2.0**-126


def expand(graph: Graph, node: Node) -> bool:
    """Replace the node with simpler ones, which keep its origins. False if there are none."""
    if node.op not in _EXPANSIONS or node.operator.custom:
        return False
    # Narrow floats are computed in float32 and rounded once, which the steps would not do.
    if node.op != "flowrt.Sizes" and not is_float32(graph, node.outputs[0]):
        return False
    new = Builder(graph, node)
    results = _EXPANSIONS[node.op](graph, new, node)
    if len(results) < len(node.outputs):
        return False
    Editor(graph).apply(new.replace([node], *results[: len(node.outputs)]), node.origins)
    return True


def _norm(graph: Graph, new: Builder, node: Node) -> list[str]:
    x, axis, spec = node.inputs[0], node.attribute("axis"), graph.spec(node.inputs[0])
    if spec.dtype != FLOAT32 or node.attribute("stash_type") != 1 or (axis >= 0 and not spec.rank):
        return []
    if (epsilon := node.attribute("epsilon")) < 0:
        return []
    axes = new.ints(range(axis if axis < 0 else axis - (spec.rank or 0), 0))
    statistics, step = [], 1.0
    if node.op == "LayerNormalization":
        statistics.append(new.add("ReduceMean", x, axes))
        # Halved, since a distance from the mean may be twice the largest number.
        step = 0.5
        x = new.add("Sub", *(new.add("Mul", v, literal(new, step)) for v in (x, statistics[0])))
        # Centre again: the rounding error of a large mean can exceed a small spread.
        x = new.add("Sub", x, new.add("ReduceMean", x, axes))
    # Each row is divided by its largest value first, so that its squares stay in range.
    floor, tiny = literal(new, step * math.sqrt(epsilon)), literal(new, _TINY)
    unit = new.add("Max", new.add("ReduceMax", new.add("Abs", x), axes), floor, tiny)
    x, margin = (new.add("Div", value, unit) for value in (x, floor))
    variance = new.add("ReduceMean", new.add("Mul", x, x), axes)
    root = new.add("Sqrt", new.add("Add", variance, new.add("Mul", margin, margin)))
    if len(node.outputs) > 2:
        statistics.append(new.add("Div", literal(new, step), new.add("Mul", root, unit)))
    y = new.add("Mul", new.add("Div", x, new.add("Max", root, tiny)), node.inputs[1])
    return [plus(new, y, node.input(2)), *statistics]


def _gelu(graph: Graph, new: Builder, node: Node) -> list[str]:
    x = node.inputs[0]
    if node.attribute("approximate") == "tanh":
        cube = new.add("Mul", new.add("Mul", x, x), x)
        inner = new.add("Add", x, new.add("Mul", cube, literal(new, 0.044715)))
        gate = new.add("Tanh", new.add("Mul", inner, literal(new, math.sqrt(2 / math.pi))))
    else:
        gate = new.add("Erf", new.add("Mul", x, literal(new, math.sqrt(0.5))))
    half = new.add("Mul", x, literal(new, 0.5))
    return [new.add("Mul", half, new.add("Add", gate, literal(new, 1)))]


def _swish(graph: Graph, new: Builder, node: Node) -> list[str]:
    x, alpha = node.inputs[0], node.attribute("alpha")
    inner = x if alpha == 1 else new.add("Mul", x, literal(new, alpha))
    return [new.add("Mul", x, new.add("Sigmoid", inner))]


def _hard_swish(graph: Graph, new: Builder, node: Node) -> list[str]:
    x = node.inputs[0]
    return [new.add("Mul", x, new.add("HardSigmoid", x, alpha=1 / 6, beta=0.5))]


def _attention(graph: Graph, new: Builder, node: Node) -> list[str]:
    q, k, v = node.inputs[:3]
    scores = new.add("MatMul", q, new.add("Transpose", k, perm=(0, 1, 3, 2)))
    scores = new.add("Mul", scores, literal(new, node.attribute("scale")))
    scores = plus(new, scores, node.input(3))
    return [new.add("MatMul", new.add("Softmax", scores, axis=-1), v)]


def _sizes(graph: Graph, new: Builder, node: Node) -> list[str]:
    def size_of(source: int, axis: int) -> str:
        return new.add("Shape", node.inputs[source], start=axis, end=axis + 1)

    def floor_divide(a: str, b: str) -> str:
        # Div rounds towards zero, so take the remainder off first.
        return new.add("Div", new.add("Sub", a, new.add("Mod", a, b)), b)

    def broadcast(a: str, b: str) -> str:
        return new.add("Where", new.add("Equal", a, new.ints([1])), b, a)

    functions: dict[str, Callable[[str, str], str]] = {
        **{name: partial(new.add, name.capitalize()) for name in ("add", "mul", "min", "max")},
        "floordiv": floor_divide,
        "broadcast": broadcast,
    }
    elements = [
        sizes.interpret(formula, lambda number: new.ints([number]), size_of, functions)
        for formula in node.attribute("formulas")
    ]
    result = new.add("Concat", *elements, axis=0)
    if len(node.attribute("shape")) != 1:
        result = new.add("Reshape", result, new.ints(node.attribute("shape")))
    to = node.attribute("to")
    return [result if to == to_code(INT64) else new.add("Cast", result, to=to)]


_EXPANSIONS: dict[str, Callable[[Graph, Builder, Node], list[str]]] = {
    "Gelu": _gelu,
    "HardSwish": _hard_swish,
    "LayerNormalization": _norm,
    "RMSNormalization": _norm,
    "Swish": _swish,
    "flowrt.Attention": _attention,
    "flowrt.Sizes": _sizes,
}

"""Read elementwise nodes as the activations and formulas that vector kernels take."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from flowrt.graph import Graph, Node
from flowrt.passes.matching import all_float32
from flowrt.passes.rules.epilogues import as_activation
from flowrt_kernels.dtypes import BFLOAT16, FLOAT32
from flowrt_kernels.ops.internal.fused import FLOAT_CASTS, Term
from flowrt_kernels.simd.kernels.pointwise import formula
from flowrt_kernels.simd.kernels.pointwise.activation import BY_OPERATOR, NONE, Activation

_CODE_TERMS = {np.dtype(np.uint8): "ToUint8", np.dtype(np.int8): "ToInt8"}
_CAST_TERMS = {dtype: name for name, dtype in FLOAT_CASTS.items()} | {np.dtype(bool): "ToBool"}

# Other powers stay in NumPy: through a logarithm, one that should be whole would not be.
_SQUARE, _ROOT = Term("Mul", (0, 0)), Term("Sqrt", (0,))
_POWERS = {
    -1: (Term("Reciprocal", (0,)),),
    0.5: (_ROOT,),
    2: (_SQUARE,),
    3: (_SQUARE, Term("Mul", (1, 0))),
    4: (_SQUARE, Term("Mul", (1, 1))),
}


class Formula(NamedTuple):
    inputs: tuple[str, ...]
    terms: tuple[Term, ...]


def fused_activation(node: Node) -> Activation:
    """What a Linear or a FusedConv applies to its result."""
    name, params = node.attributes.get("activation"), node.attributes.get("activation_params", ())
    return BY_OPERATOR[name](*params) if name else NONE


def expansion_activation(node: Node) -> Activation:
    name, params = node.attribute("expansion_activation"), node.attribute("expansion_params")
    return BY_OPERATOR[name](*params) if name else NONE


def as_formula(graph: Graph, node: Node) -> Formula | None:
    if node.op == "flowrt.Elementwise":
        return Formula(node.inputs, node.attributes["terms"])
    if node.op in BY_OPERATOR and (activation := as_activation(graph, node)):
        return Formula(node.inputs[:1], (activation,))
    reader = _READERS.get(node.op)
    return reader(graph, node) if reader else None


def _one_term(name: str, node: Node) -> Formula:
    return Formula(node.inputs, (Term(name, tuple(range(len(node.inputs)))),))


def _arithmetic(graph: Graph, node: Node) -> Formula | None:
    name = "Add" if node.op == "Sum" else node.op
    # Attributes here are old opsets' own rules for broadcasting.
    if node.attributes or formula.ON_FLOATS[name] != len(node.inputs):
        return None
    return _one_term(name, node) if all_float32(graph, node.inputs) else None


def _logic(graph: Graph, node: Node) -> Formula | None:
    typed = all(graph.spec(value).dtype == np.bool for value in node.inputs)
    return _one_term(node.op, node) if typed and not node.attributes else None


def _where(graph: Graph, node: Node) -> Formula | None:
    condition, dtype, other = (graph.spec(value).dtype for value in node.inputs)
    if condition != np.bool or dtype is None or dtype != other:
        return None
    if dtype in _CODE_TERMS:
        floats = Term("ToFloat", (1,)), Term("ToFloat", (2,))
        return Formula(
            node.inputs, (*floats, Term("Where", (0, 3, 4)), Term(_CODE_TERMS[dtype], (5,)))
        )
    return _one_term("Where", node) if dtype == FLOAT32 else None


def _cast(graph: Graph, node: Node) -> Formula | None:
    source, target = graph.spec(node.inputs[0]).dtype, graph.spec(node.outputs[0]).dtype
    if source is None or (source != FLOAT32 and source not in formula.OTHER_TYPES):
        return None
    rounds_twice = target == BFLOAT16 and source.kind == "i" and source.itemsize > 1
    if target is None or target not in _CAST_TERMS or rounds_twice:
        return None
    return _one_term(_CAST_TERMS[target], node)


def _prelu(graph: Graph, node: Node) -> Formula | None:
    usable = node.operator.since >= 7 and all_float32(graph, node.inputs)
    return _one_term("PRelu", node) if usable and _keeps_shape(graph, node) else None


def _keeps_shape(graph: Graph, node: Node) -> bool:
    shape = graph.spec(node.inputs[0]).shape
    slope = graph.spec(node.inputs[1]).shape
    if shape is None or slope is None or len(slope) > len(shape):
        return False
    return all(dim in (1, size) for dim, size in zip(slope[::-1], shape[::-1], strict=False))


def _power(graph: Graph, node: Node) -> Formula | None:
    if node.attributes or not all_float32(graph, node.inputs[:1]):
        return None
    exponent = graph.spec(node.inputs[1]).constant
    rank = graph.spec(node.inputs[0]).rank or 0
    if exponent is None or exponent.size != 1 or exponent.ndim > rank:
        return None
    terms = _POWERS.get(exponent.item())
    return Formula(node.inputs[:1], terms) if terms else None


_READERS: dict[str, Callable[[Graph, Node], Formula | None]] = {
    **dict.fromkeys([*formula.ON_FLOATS, "Sum"], _arithmetic),
    **dict.fromkeys(formula.ON_TRUTHS, _logic),
    "Cast": _cast,
    "Pow": _power,
    "PRelu": _prelu,
    "Where": _where,
}
FORMULA_OPS = (*BY_OPERATOR, *_READERS, "flowrt.Elementwise")

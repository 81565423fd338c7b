"""Compute float16 models in float32, as ONNX Runtime does on a CPU.

Weights are converted once, values stay in float32 from one node to the next, and all that the
float32 rules and kernels can do then applies. The model's own narrowing Casts still round.

A node such as IsInf or Equal can tell a float16 from the float32 that it was rounded from. The
values that lead to one are still computed in float32, but are rounded after each node.
"""

from dataclasses import replace
from enum import IntEnum
from functools import partial

import numpy as np

from flowrt.graph import Graph, Node
from flowrt.passes.driver import rewrite
from flowrt.passes.matching import is_op, producer, sole_consumer
from flowrt.passes.proposal import Builder, Proposal, Propose, Replace, bypass, indexed_rule
from flowrt_kernels.dtypes import FLOAT16, FLOAT32, DType, to_code
from flowrt_kernels.ops.common.precision import is_float

_LARGEST = float(np.finfo(np.float16).max)

# Their meaning depends on the type itself.
_TYPE_DEPENDENT = (
    *("BitCast", "Cast", "CastLike", "Range"),
    *("DequantizeLinear", "QuantizeLinear", "ai.onnx.ml.TreeEnsemble"),
    *("com.microsoft.DequantizeLinear", "com.microsoft.QuantizeLinear"),
)
# Their results are floats, but jump where an input crosses some value.
_DISCONTINUOUS = (
    *("Ceil", "Floor", "Hardmax", "Mod", "OneHot", "Round", "Shrink", "Sign", "ThresholdedRelu"),
    *("BitCast", "QuantizeLinear", "Range", "ai.onnx.ml.Binarizer", "ai.onnx.ml.TreeEnsemble"),
)


class _Reach(IntEnum):
    """How far upstream of a value the float16 rounding must be kept for its readers."""

    NONE = 0
    FORMULA = 1
    """Through elementwise nodes and moves. A long sum's last bit is arbitrary anyway."""
    ALL = 2
    """Through every node, since an infinity or a NaN spreads."""


@indexed_rule()
def widen_float16(graph: Graph) -> Propose | None:
    held = any(weight.dtype == FLOAT16 for weight in graph.constants.values())
    return _widen(graph, _Reach.NONE) if held or _has_float16(graph) else None


def _widen(graph: Graph, of_outputs: _Reach) -> Propose:
    rounded: set[str] = set()
    observed = _observed(graph, of_outputs) if _has_float16(graph) else {}
    owners = {node.writes[0] for node in graph if node.subgraphs} if observed else set()

    def unrounded(value: str) -> str | None:
        """The float32 value that this rule rounded `value` from."""
        cast = graph.producer(value)
        return cast.inputs[0] if cast and value in rounded and is_op(cast, "Cast") else None

    def propose(node: Node) -> Proposal:
        if node.writes[0] in owners:
            owners.remove(node.writes[0])
            return _widen_bodies(graph, node, observed)
        halves = [value for value in node.inputs if graph.spec(value).dtype == FLOAT16]
        wide = {value: source for value in halves if (source := unrounded(value))}
        if wide and is_op(node, "Cast", "CastLike") and node.inputs[0] in wide:
            x, wanted = node.inputs[0], graph.spec(node.outputs[0]).dtype
            if wanted in (FLOAT16, FLOAT32):
                return bypass(node, x if wanted == FLOAT16 else wide[x])
        # A table or a cache need not be converted whole for a node that only moves its elements.
        if not halves or not _may_widen(graph, node) or (node.operator.moves_data and not wide):
            return None
        caches = {i: out for i, out in (node.operator.in_place or {}).items() if node.input(i)}
        halves = [value for value in halves if value not in map(node.input, caches)]
        if caches and (node.operator.moves_data or not halves):
            return None
        new = Builder(graph, node)
        for value in halves:
            wide[value] = wide.get(value) or _cast(new, value, FLOAT32)
        inputs = [v if i in caches else wide.get(v, v) for i, v in enumerate(node.inputs)]
        if is_op(node, "Clip") and node.operator.since >= 11:
            # A missing bound is the limit of the type.
            given = zip([*inputs, "", ""][1:3], (-_LARGEST, _LARGEST), strict=True)
            inputs[1:] = [bound or new.constant(limit, FLOAT32) for bound, limit in given]
        results = list(new.add_many(node.operator, len(node.outputs), *inputs, **node.attributes))
        main = results[0]
        for index, value in enumerate(node.outputs):
            if graph.spec(value).dtype == FLOAT16 and index not in caches.values():
                results[index] = _cast(new, results[index], FLOAT16)
                if value not in observed:
                    rounded.add(value)
        return new.replace([node], *results, main=main)

    return propose


def _widen_bodies(graph: Graph, node: Node, observed: dict[str, _Reach]) -> Proposal:
    """Tell a subgraph which outputs are observed, by a later node or by its next iteration."""
    reach = max(observed.get(value, _Reach.NONE) for value in node.writes)
    if not is_op(node, "If"):
        reach = max(reach, _own_reach(graph, node))
    if not reach or not any(map(_has_float16, node.subgraphs.values())):
        return None
    bodies = {name: body.copy() for name, body in node.subgraphs.items()}
    for body in bodies.values():
        rewrite(body, [replace(widen_float16, start=partial(_widen, of_outputs=reach))])
    return Replace([node], [replace(node, subgraphs=bodies)])


def _has_float16(graph: Graph) -> bool:
    inner = (_has_float16(body) for node in graph for body in node.subgraphs.values())
    return any(spec.dtype == FLOAT16 for spec in graph.specs.values()) or any(inner)


def _observed(graph: Graph, of_outputs: _Reach) -> dict[str, _Reach]:
    """The values whose readers must see them rounded."""
    reaches = dict.fromkeys(graph.outputs, of_outputs) if of_outputs else {}
    for node in reversed(graph.ordered()):
        later = max(reaches.get(value, _Reach.NONE) for value in node.writes)
        if later is _Reach.FORMULA and not _is_elementwise(node):
            later = _Reach.NONE
        reach = max(later, _own_reach(graph, node))
        if reach and not _ignores_values(node):
            for value in node.inputs[:1] if is_op(node, "CastLike") else node.reads:
                reaches[value] = max(reach, reaches.get(value, _Reach.NONE))
    return reaches


def _own_reach(graph: Graph, node: Node) -> _Reach:
    if node.subgraphs:
        inner = (_own_reach(body, each) for body in node.subgraphs.values() for each in body)
        return max(inner, default=_Reach.NONE)
    if is_op(node, "IsInf", "IsNaN"):
        return _Reach.NONE if _guards_attention(graph, node) else _Reach.ALL
    discrete = not all(_holds_floats(graph, value) for value in node.writes)
    decides = discrete and any(_holds_floats(graph, value) for value in node.reads)
    if (decides and not _ignores_values(node)) or is_op(node, *_DISCONTINUOUS):
        return _Reach.FORMULA
    return _Reach.NONE


def _holds_floats(graph: Graph, value: str) -> bool:
    dtype = graph.spec(value).dtype
    return dtype is None or is_float(dtype)


def _is_elementwise(node: Node) -> bool:
    return node.operator.kind == "elementwise" or node.operator.moves_data or bool(node.subgraphs)


def _ignores_values(node: Node) -> bool:
    return node.operator.kind == "shape" or is_op(node, "EyeLike")


def _guards_attention(graph: Graph, test: Node) -> bool:
    """PyTorch's `Where(IsNaN(weights), 0, weights) @ v`. It looks for rows wholly masked."""
    where = sole_consumer(graph, test.outputs[0], "Where")
    if where is None or not is_op(test, "IsNaN") or not producer(graph, test.inputs[0], "Softmax"):
        return False
    return sole_consumer(graph, where.outputs[0], "MatMul", "Reshape") is not None


def _may_widen(graph: Graph, node: Node) -> bool:
    specs = [graph.spec(value) for value in (*node.reads, *node.writes)]
    if not all(spec.kind == "tensor" and spec.dtype is not None for spec in specs):
        return False
    plain = node.operator.pure and not node.operator.custom and not node.subgraphs
    return plain and not is_op(node, *_TYPE_DEPENDENT) and not _ignores_values(node)


def _cast(new: Builder, value: str, dtype: DType) -> str:
    return new.add("Cast", value, to=to_code(dtype))

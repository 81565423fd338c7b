"""Fuse the bias, the residual and the activation that follow a product into it, as its epilogue.

The product then applies them while its sums are still in registers. These rules are not in the
portable pipeline: the CPU back end and C export, which have such kernels, each choose to run them.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from flowrt.graph import Graph, Node
from flowrt.passes.matching import all_float32
from flowrt.passes.proposal import Builder, Proposal, Replace, rule
from flowrt_kernels.dtypes import FLOAT32
from flowrt_kernels.ops.internal.fused import Term
from flowrt_kernels.sizes import Dim

LINEAR, QUANTIZED_LINEAR, FUSED_CONV = "flowrt.Linear", "flowrt.QuantizedLinear", "flowrt.FusedConv"
QUANTIZED_CONV = "flowrt.QuantizedConv"
BLOCK_LINEAR = "flowrt.BlockLinear"
# Each product that takes an epilogue, and the operator that it then becomes.
_ON_CODES = (QUANTIZED_CONV, QUANTIZED_LINEAR, BLOCK_LINEAR)
_FUSED_FORM = {"Conv": FUSED_CONV} | {op: op for op in (LINEAR, FUSED_CONV, *_ON_CODES)}
BIAS, RESIDUAL = 2, 3

_MAX = float(np.finfo(FLOAT32).max)


@rule("MatMul", "Gemm")
def make_linear(graph: Graph, node: Node) -> Proposal:
    """A product with a constant matrix, which can be packed once."""
    weight = graph.constants.get(node.inputs[1])
    if weight is None or len(weight.shape) != 2:
        return None
    if not all_float32(graph, node.inputs):
        return None
    get = node.attributes.get
    if get("transA", 0) or get("alpha", 1) != 1 or get("beta", 1) != 1:
        return None
    transposed, bias = int(bool(get("transB", 0))), node.input(BIAS)
    if node.op == "Gemm" and graph.spec(node.inputs[0]).rank != 2:
        return None
    if bias and not is_row(graph, bias, weight.shape[1 - transposed], 2):
        return None
    build = Builder(graph, node)
    return build.replace([node], build.add(LINEAR, *node.inputs, transposed=transposed))


@rule("Add")
def fuse_bias(graph: Graph, add: Node) -> Proposal:
    for product, addend in _products_added_to(graph, add):
        rank = graph.spec(product.outputs[0]).rank or 1
        if _FUSED_FORM[product.op] in (FUSED_CONV, QUANTIZED_CONV) or product.input(BIAS):
            continue
        has_weights = product.inputs[1] in graph.constants
        if has_weights and is_row(graph, addend, column_count(graph, product), rank):
            return _extended(graph, product, add, *_with_input(product, BIAS, addend))
    return None


@rule("Add", "Sum")
def fuse_residual(graph: Graph, add: Node) -> Proposal:
    for product, addend in _products_added_to(graph, add):
        shape = graph.spec(product.outputs[0]).shape
        if shape is not None and shape == graph.spec(addend).shape:
            return _extended(graph, product, add, *_with_input(product, RESIDUAL, addend))
    return None


@rule()
def fuse_activation(graph: Graph, node: Node) -> Proposal:
    term = as_activation(graph, node)
    product = _open_product(graph, node.inputs[0], node) if term else None
    if product is None or term is None:
        return None
    attributes = {"activation": term.op, "activation_params": term.params}
    return _extended(graph, product, node, *product.inputs, **attributes)


def as_activation(graph: Graph, node: Node) -> Term | None:
    """The node as an activation of its first input, if its parameters are valid constants."""
    names = node.operator.epilogue
    if names is None or not all_float32(graph, node.inputs):
        return None
    params: list[Any]
    if node.op == "Clip" and node.operator.since >= 11:
        params = [_bound(graph, node.input(i), limit) for i, limit in ((1, -_MAX), (2, _MAX))]
    else:
        params = [*map(node.attribute, names)]
    valid = (p in ("none", "tanh") if node.op == "Gelu" else not math.isnan(p) for p in params)
    return Term(node.op, (0,), tuple(params)) if all(valid) else None


def _bound(graph: Graph, value: str, default: float) -> float:
    """NaN unless it is omitted or one constant number."""
    if not value:
        return default
    array = graph.spec(value).constant
    return array.item() if array is not None and array.size == 1 else math.nan


def sole_source(graph: Graph, value: str, reader: Node) -> Node | None:
    """The node that writes `value`, if nothing but `reader` needs it."""
    alone = graph.consumers(value) == [reader] and value not in graph.outputs
    return graph.producer(value) if alone else None


def _open_product(graph: Graph, value: str, reader: Node) -> Node | None:
    """The float32 product that writes `value` for `reader`, if it has no activation yet."""
    node = sole_source(graph, value, reader)
    if node is None or node.op not in _FUSED_FORM or node.attributes.get("activation"):
        return None
    return node if node.op in _ON_CODES or all_float32(graph, node.inputs) else None


def _products_added_to(graph: Graph, add: Node) -> Iterator[tuple[Node, str]]:
    # Attributes here are old opsets' own rules for broadcasting.
    plain = not add.attributes and all_float32(graph, add.inputs)
    if plain and len(set(add.inputs)) == len(add.inputs) == 2:
        for value, addend in (add.inputs, add.inputs[::-1]):
            product = _open_product(graph, value, add)
            if product is not None and not product.input(RESIDUAL):
                yield product, addend


def _with_input(node: Node, index: int, value: str) -> list[str]:
    return [*map(node.input, range(index)), value, *node.inputs[index + 1 :]]


def _extended(graph: Graph, product: Node, last: Node, *inputs: str, **more: object) -> Replace:
    build = Builder(graph, product)
    fused = build.add(_FUSED_FORM[product.op], *inputs, **product.attributes, **more)
    return build.replace([product, last], fused)


def is_row(graph: Graph, value: str, columns: Dim, most_axes: int) -> bool:
    shape = graph.spec(value).static_shape
    if not shape or len(shape) > most_axes:
        return False
    return shape[-1] == columns and all(size == 1 for size in shape[:-1])


def column_axis(linear: Node) -> int:
    """The axis of a product's weights that becomes the last axis of its result."""
    return 0 if linear.op == BLOCK_LINEAR or linear.attributes.get("transposed") else -1


def column_count(graph: Graph, linear: Node) -> int:
    return graph.constants[linear.inputs[1]].shape[column_axis(linear)]

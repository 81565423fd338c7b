"""Rewrites that only suit the CPU: they save passes over memory, and waits between threads."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from flowrt.backends.cpu.lowerings.formulas import (
    ACTIVATION_OPS,
    FORMULA_OPS,
    Formula,
    as_activation,
    as_formula,
)
from flowrt.backends.cpu.lowerings.registry import MOST_PACKED_BYTES, all_float32
from flowrt.backends.cpu.lowerings.trees import split_tree_ensemble
from flowrt.backends.cpu.rewrites import quantized
from flowrt.backends.cpu.rewrites.attention import fuse_nan_guard
from flowrt.backends.cpu.rewrites.quantized import QUANTIZED_LINEAR
from flowrt.backends.cpu.rewrites.subnormals import flush_subnormal_bias
from flowrt.graph import Graph, Node, Weight
from flowrt.passes import Builder, Proposal, Replace, rule
from flowrt.passes.matching import producer
from flowrt_kernels.dtypes import FLOAT32
from flowrt_kernels.ops.internal.fused import Term
from flowrt_kernels.sizes import Dim

LINEAR, FUSED_CONV = "flowrt.Linear", "flowrt.FusedConv"
_FUSED_FORM = {"Conv": FUSED_CONV} | {op: op for op in (LINEAR, QUANTIZED_LINEAR, FUSED_CONV)}
_BIAS, _RESIDUAL = 2, 3

# Joining pays by saving a wait between threads, which only matters for small products.
_MOST_JOINED_BYTES = 16 * 2**20
_MOST_TERMS = 24


@rule("MatMul", "Gemm")
def make_linear(graph: Graph, node: Node) -> Proposal:
    """A product with a constant matrix, which can be packed once."""
    weight = graph.constants.get(node.inputs[1])
    if weight is None or len(weight.shape) != 2 or weight.nbytes > MOST_PACKED_BYTES:
        return None
    if not all_float32(graph, node.inputs):
        return None
    get = node.attributes.get
    if get("transA", 0) or get("alpha", 1) != 1 or get("beta", 1) != 1:
        return None
    transposed, bias = int(bool(get("transB", 0))), node.input(_BIAS)
    if node.op == "Gemm" and graph.spec(node.inputs[0]).rank != 2:
        return None
    if bias and not _is_row(graph, bias, weight.shape[1 - transposed], 2):
        return None
    build = Builder(graph, node)
    return build.replace([node], build.add(LINEAR, *node.inputs, transposed=transposed))


@rule("Reshape")
def unflatten_linear(graph: Graph, node: Node) -> Proposal:
    """Gemm needs a matrix, so exporters flatten the leading axes round it. Linear does not."""
    linear = _sole_source(graph, node.inputs[0], node)
    flatten = producer(graph, linear.inputs[0], "Reshape", "Flatten") if linear else None
    if linear is None or flatten is None or linear.op != LINEAR or linear.input(_RESIDUAL):
        return None
    x, result = graph.spec(flatten.inputs[0]).shape, graph.spec(node.outputs[0]).shape
    if not x or x[-1] != _depth(graph, linear) or result != (*x[:-1], _columns(graph, linear)):
        return None
    if linear.input(_BIAS) and not _is_row(graph, linear.inputs[_BIAS], result[-1], len(x)):
        return None
    build = Builder(graph, linear)
    whole = build.add(LINEAR, flatten.inputs[0], *linear.inputs[1:], **linear.attributes)
    return build.replace([linear, node], whole)


@rule("BatchNormalization")
def open_batch_norm(graph: Graph, node: Node) -> Proposal:
    """With no convolution to fold into, it is arithmetic, which joins the activation after it."""
    shape, weights = graph.spec(node.inputs[0]).shape, [*map(graph.constants.get, node.inputs[1:])]
    if len(node.outputs) > 1 or node.attributes.get("training_mode") or len(shape or ()) < 2:
        return None
    constants = [w for w in weights if w is not None and shape and w.shape == shape[1:2]]
    if shape is None or len(constants) != 4 or not all_float32(graph, node.inputs):
        return None
    per_channel = (-1, *[1] * (len(shape) - 2))
    scale, bias, mean, variance = (w.read().reshape(per_channel) for w in constants)
    with np.errstate(all="ignore"):
        gain = scale / np.sqrt(variance.astype(np.float64) + node.attribute("epsilon"))
    build = Builder(graph, node)
    y = build.add("Sub", node.inputs[0], build.constant(mean))
    y = build.add("Mul", y, build.constant(gain, FLOAT32))
    return build.replace([node], build.add("Add", y, build.constant(bias)))


@rule("Add")
def fuse_bias(graph: Graph, add: Node) -> Proposal:
    for product, addend in _products_added_to(graph, add):
        rank = graph.spec(product.outputs[0]).rank or 1
        unbiased = _FUSED_FORM[product.op] != FUSED_CONV and not product.input(_BIAS)
        if unbiased and _is_row(graph, addend, _columns(graph, product), rank):
            return _extended(graph, product, add, *_with_input(product, _BIAS, addend))
    return None


@rule("Add", "Sum")
def fuse_residual(graph: Graph, add: Node) -> Proposal:
    for product, addend in _products_added_to(graph, add):
        shape = graph.spec(product.outputs[0]).shape
        if shape is not None and shape == graph.spec(addend).shape:
            return _extended(graph, product, add, *_with_input(product, _RESIDUAL, addend))
    return None


@rule(*ACTIVATION_OPS)
def fuse_activation(graph: Graph, node: Node) -> Proposal:
    product = _open_product(graph, node.inputs[0], node)
    term = as_activation(graph, node)
    if product is None or term is None:
        return None
    attributes = {"activation": term.op, "activation_params": term.params}
    return _extended(graph, product, node, *product.inputs, **attributes)


@rule(LINEAR)
def join_linears(graph: Graph, node: Node) -> Proposal:
    """Products of one input, such as attention's query, key and value, become one wider product."""
    x = node.inputs[0]

    def is_twin(other: Node) -> bool:
        return (
            (other.op, other.inputs[0], len(other.inputs)) == (LINEAR, x, len(node.inputs))
            and other.attributes == node.attributes
            and len(other.inputs) <= _RESIDUAL
            and all(value in graph.constants for value in other.inputs[1:])
            and _depth(graph, other) == _depth(graph, node)
            and all(graph.constants[b].size == _columns(graph, other) for b in other.inputs[_BIAS:])
        )

    twins = sorted(filter(is_twin, graph.consumers(x)), key=lambda twin: twin.position)
    matrices = [graph.constants[twin.inputs[1]] for twin in twins]
    if len(twins) < 2 or node not in twins or sum(w.nbytes for w in matrices) > _MOST_JOINED_BYTES:
        return None
    widths = [_columns(graph, twin) for twin in twins]
    axis = 0 if node.attribute("transposed") else 1
    shape = (sum(widths), _depth(graph, node))[:: 1 - 2 * axis]
    joined = [_concatenated(matrices, axis, shape)]
    if node.input(_BIAS):
        biases = [graph.constants[twin.inputs[_BIAS]] for twin in twins]
        joined.append(_concatenated(biases, None, (sum(widths),)))
    build = Builder(graph, twins[0])
    wide = build.add(LINEAR, x, *map(build.constant, joined), **node.attributes)
    build.add_many("Split", len(twins), wide, build.ints(widths), axis=-1)
    product, split = build.nodes
    outputs = tuple(twin.outputs[0] for twin in twins)
    new = [replace(product, name=twins[0].name), replace(split, outputs=outputs)]
    return Replace(twins, new, build.constants)


@rule(*FORMULA_OPS)
def fuse_elementwise(graph: Graph, node: Node) -> Proposal:
    """A chain of elementwise nodes becomes one pass, whose steps work on a block in cache."""
    outer = as_formula(graph, node)
    shape = graph.spec(node.outputs[0]).shape
    for value in outer.inputs if outer and shape is not None else ():
        source = _sole_source(graph, value, node)
        # A smaller result would be computed again for each element that it is broadcast to.
        inner = as_formula(graph, source) if source and graph.spec(value).shape == shape else None
        if source and inner and outer and len(inner.terms) + len(outer.terms) <= _MOST_TERMS:
            inputs, terms = _substituted(outer, value, inner)
            build = Builder(graph, node)
            fused = build.add("flowrt.Elementwise", *inputs, terms=terms)
            return build.replace([source, node], fused)
    return None


STAGES = (
    (quantized.open_dynamic_product, quantized.open_integer_product, split_tree_ensemble),
    (fuse_nan_guard,),
    (quantized.make_quantized_linear, make_linear, unflatten_linear, open_batch_norm),
    (fuse_bias, fuse_residual, fuse_activation),
    (join_linears, fuse_elementwise, flush_subnormal_bias),
)
NOT_STRICT = frozenset({flush_subnormal_bias.name})
"""The rewrites that `strict_math` turns off."""


def _sole_source(graph: Graph, value: str, reader: Node) -> Node | None:
    """The node that writes `value`, if nothing but `reader` needs it."""
    alone = graph.consumers(value) == [reader] and value not in graph.outputs
    return graph.producer(value) if alone else None


def _open_product(graph: Graph, value: str, reader: Node) -> Node | None:
    """The float32 product that writes `value` for `reader`, if it has no activation yet."""
    node = _sole_source(graph, value, reader)
    if node is None or node.op not in _FUSED_FORM or node.attributes.get("activation"):
        return None
    return node if node.op == QUANTIZED_LINEAR or all_float32(graph, node.inputs) else None


def _products_added_to(graph: Graph, add: Node) -> Iterator[tuple[Node, str]]:
    if len(set(add.inputs)) == len(add.inputs) == 2 and as_formula(graph, add):
        for value, addend in (add.inputs, add.inputs[::-1]):
            product = _open_product(graph, value, add)
            if product is not None and not product.input(_RESIDUAL):
                yield product, addend


def _with_input(node: Node, index: int, value: str) -> list[str]:
    return [*map(node.input, range(index)), value, *node.inputs[index + 1 :]]


def _extended(graph: Graph, product: Node, last: Node, *inputs: str, **more: object) -> Replace:
    build = Builder(graph, product)
    fused = build.add(_FUSED_FORM[product.op], *inputs, **product.attributes, **more)
    return build.replace([product, last], fused)


def _is_row(graph: Graph, value: str, columns: Dim, most_axes: int) -> bool:
    shape = graph.spec(value).static_shape
    if not shape or len(shape) > most_axes:
        return False
    return shape[-1] == columns and all(size == 1 for size in shape[:-1])


def _columns(graph: Graph, linear: Node) -> int:
    return graph.constants[linear.inputs[1]].shape[0 if linear.attributes.get("transposed") else 1]


def _depth(graph: Graph, linear: Node) -> int:
    return graph.constants[linear.inputs[1]].shape[1 if linear.attribute("transposed") else 0]


def _concatenated(parts: list[Weight], axis: int | None, shape: tuple[int, ...]) -> Weight:
    return Weight.derived(
        f"concatenate {axis}",
        lambda *arrays: np.concatenate(arrays, axis),
        *parts,
        dtype=FLOAT32,
        shape=shape,
    )


def _substituted(outer: Formula, value: str, inner: Formula) -> Formula:
    """`outer`, with `inner` in the place of its input `value`."""
    inputs = tuple(dict.fromkeys(v for v in inner.inputs + outer.inputs if v != value))
    terms: list[Term] = []
    for formula in (inner, outer):
        start = len(inputs) + len(terms)
        places = [start - 1 if v == value else inputs.index(v) for v in formula.inputs]
        places += range(start, start + len(formula.terms))
        terms += [t._replace(operands=tuple(places[i] for i in t.operands)) for t in formula.terms]
    return Formula(inputs, tuple(terms))

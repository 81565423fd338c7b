"""Products of one input, such as attention's query, key and value, become one wider product."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from flowrt.backends.cpu.rewrites.quantized import is_packable
from flowrt.graph import Graph, Node, Weight
from flowrt.passes import Builder, Proposal, Replace, rule
from flowrt.passes.matching import keyed_by_content, producer
from flowrt.passes.rules.epilogues import (
    BIAS,
    BLOCK_LINEAR,
    LINEAR,
    QUANTIZED_LINEAR,
    RESIDUAL,
    column_axis,
    column_count,
)

# Joining pays by saving a wait between threads, which only matters for small products.
_MOST_JOINED_BYTES = 16 * 2**20
_SCALE, _X_ZERO, _W_ZERO = range(4, 7)


@rule(LINEAR)
def join_linears(graph: Graph, node: Node) -> Proposal:
    return _joined(graph, node)


@rule(BLOCK_LINEAR)
def join_block_linears(graph: Graph, node: Node) -> Proposal:
    """Before activations are fused, so that a gate and its up projection share a rounded input."""
    return _joined(graph, node)


@rule(QUANTIZED_LINEAR)
def join_quantized_linears(graph: Graph, node: Node) -> Proposal:
    if not (twins := _twins(graph, node, _quantized_form)):
        return None
    build = Builder(graph, twins[0])

    def row(values: list[str]) -> str:
        """A scale or zero point for a whole matrix is repeated for each of its columns."""
        parts = [
            np.resize(graph.constants[value].read(), column_count(graph, twin))
            for value, twin in zip(values, twins, strict=True)
            if value
        ]
        return build.constant(keyed_by_content(np.concatenate(parts))) if parts else ""

    factors, scales = zip(*(_factor_and_scale(graph, twin) for twin in twins), strict=True)
    scale = build.add("Mul", factors[0], row([*scales])) if factors[0] else row([*scales])
    w = build.constant(_concatenated([graph.constants[twin.inputs[1]] for twin in twins], 1))
    bias, w_zero = (row([twin.input(index) for twin in twins]) for index in (BIAS, _W_ZERO))
    inputs = node.inputs[0], w, bias, "", scale, node.input(_X_ZERO), w_zero
    return _split(graph, build, twins, build.add(node.op, *inputs, **node.attributes))


def _twins(graph: Graph, node: Node, form_of: Callable[[Graph, Node], object]) -> list[Node]:
    """The products to join, with this one among them, or else none."""
    x, form = node.inputs[0], form_of(graph, node)
    others = [n for n in graph.consumers(x) if (n.op, n.inputs[0]) == (node.op, x)] if form else []
    twins = sorted((n for n in others if form_of(graph, n) == form), key=lambda n: n.position)
    size = sum(graph.constants[twin.inputs[1]].nbytes for twin in twins)
    return twins if len(twins) > 1 and size <= _MOST_JOINED_BYTES else []


def _split(graph: Graph, build: Builder, twins: list[Node], wide: str) -> Replace:
    widths = [column_count(graph, twin) for twin in twins]
    build.add_many("Split", len(twins), wide, build.ints(widths), axis=-1)
    *before, product, split = build.nodes
    outputs = tuple(twin.outputs[0] for twin in twins)
    new = [*before, replace(product, name=twins[0].name), replace(split, outputs=outputs)]
    return Replace(twins, new, build.constants)


def _joined(graph: Graph, node: Node) -> Proposal:
    if not (twins := _twins(graph, node, _form)):
        return None
    build = Builder(graph, twins[0])

    def joined(index: int) -> str:
        parts = [graph.constants[twin.inputs[index]] for twin in twins]
        if index == BIAS:
            parts = [part.reshaped((part.size,)) for part in parts]
        return build.constant(_concatenated(parts, column_axis(node) if index == 1 else 0))

    constants = [value and joined(index) for index, value in enumerate(node.inputs[1:], 1)]
    wide = build.add(node.op, node.inputs[0], *constants, **node.attributes)
    return _split(graph, build, twins, wide)


def _form(graph: Graph, node: Node) -> object:
    """Equal for products that can be joined, and None for one that cannot join any."""
    if node.input(RESIDUAL) or not all(v in graph.constants for v in node.inputs[1:] if v):
        return None
    bias = graph.constants.get(node.input(BIAS))
    if bias and bias.size != column_count(graph, node):
        return None
    shape = list(graph.constants[node.inputs[1]].shape)
    del shape[column_axis(node)]
    return node.attributes, shape, [v and str(graph.constants[v].dtype) for v in node.inputs[1:]]


def _quantized_form(graph: Graph, node: Node) -> object:
    w, bias, w_zero = node.inputs[1], node.input(BIAS), node.input(_W_ZERO)
    factor, scale = _factor_and_scale(graph, node)
    if node.input(RESIDUAL) or not is_packable(graph, w, w_zero):
        return None
    if not all(value in graph.constants for value in (scale, bias) if value):
        return None
    weight, shared = graph.constants[w], (factor, node.input(_X_ZERO))
    return node.attributes, shared, weight.shape[0], str(weight.dtype), bool(bias), bool(w_zero)


def _factor_and_scale(graph: Graph, node: Node) -> tuple[str, str]:
    """A dynamic quantizer multiplies the weights' scale by the input's, which is the factor."""
    mul = producer(graph, node.input(_SCALE), "Mul")
    for factor, scale in (mul.inputs, mul.inputs[::-1]) if mul else ():
        if scale in graph.constants and graph.spec(factor).shape in ((), (1,)):
            return factor, scale
    return "", node.input(_SCALE)


def _concatenated(parts: list[Weight], axis: int) -> Weight:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return Weight.derived(
        f"concatenate {axis}",
        lambda *arrays: np.concatenate(arrays, axis),
        *parts,
        dtype=parts[0].dtype,
        shape=tuple(shape),
    )

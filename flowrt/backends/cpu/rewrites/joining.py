"""Products of one input, such as attention's query, key and value, become one wider product."""

from dataclasses import replace

import numpy as np

from flowrt.graph import Graph, Node, Weight
from flowrt.passes import Builder, Proposal, Replace, rule
from flowrt.passes.rules.epilogues import (
    BIAS,
    BLOCK_LINEAR,
    LINEAR,
    RESIDUAL,
    column_axis,
    column_count,
)

# Joining pays by saving a wait between threads, which only matters for small products.
_MOST_JOINED_BYTES = 16 * 2**20


@rule(LINEAR)
def join_linears(graph: Graph, node: Node) -> Proposal:
    return _joined(graph, node)


@rule(BLOCK_LINEAR)
def join_block_linears(graph: Graph, node: Node) -> Proposal:
    """Before activations are fused, so that a gate and its up projection share a rounded input."""
    return _joined(graph, node)


def _joined(graph: Graph, node: Node) -> Proposal:
    x, form = node.inputs[0], _form(graph, node)
    others = [n for n in graph.consumers(x) if (n.op, n.inputs[0]) == (node.op, x)] if form else []
    twins = sorted((n for n in others if _form(graph, n) == form), key=lambda n: n.position)
    size = sum(graph.constants[twin.inputs[1]].nbytes for twin in twins)
    if len(twins) < 2 or size > _MOST_JOINED_BYTES:
        return None
    build, widths = Builder(graph, twins[0]), [column_count(graph, twin) for twin in twins]

    def joined(index: int) -> str:
        parts = [graph.constants[twin.inputs[index]] for twin in twins]
        if index == BIAS:
            parts = [part.reshaped((part.size,)) for part in parts]
        return build.constant(_concatenated(parts, column_axis(node) if index == 1 else 0))

    constants = [value and joined(index) for index, value in enumerate(node.inputs[1:], 1)]
    wide = build.add(node.op, x, *constants, **node.attributes)
    build.add_many("Split", len(twins), wide, build.ints(widths), axis=-1)
    product, split = build.nodes
    outputs = tuple(twin.outputs[0] for twin in twins)
    new = [replace(product, name=twins[0].name), replace(split, outputs=outputs)]
    return Replace(twins, new, build.constants)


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

"""Shorten chains of nodes that only move or regroup elements.

These rules look past a node rather than absorb it, so it stays if something else reads it.
"""

import math

from flowrt.graph import Graph, Node
from flowrt.passes.matching import integers, producer
from flowrt.passes.proposal import Builder, Proposal, Propose, bypass, indexed_rule, rule
from flowrt.passes.rules.shapes import SizeSources

_REGROUPING = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")


def permutation(graph: Graph, transpose: Node) -> tuple[int, ...] | None:
    """The node's `perm`, spelled out and without negative axes. None if unknown or invalid."""
    perm, rank = transpose.attribute("perm"), graph.spec(transpose.outputs[0]).rank
    if rank is None:
        return None
    axes = tuple(range(rank))[::-1] if perm is None else tuple(axis % rank for axis in perm)
    return axes if sorted(axes) == list(range(rank)) else None


@rule("Transpose")
def merge_transposes(graph: Graph, node: Node) -> Proposal:
    x, perm = node.inputs[0], permutation(graph, node)
    if perm is None:
        return None
    if list(perm) == sorted(perm):
        return bypass(node, x)
    first = producer(graph, x, "Transpose")
    before = permutation(graph, first) if first else None
    if first is None or before is None:
        return None
    new = Builder(graph, node)
    composed = tuple(before[axis] for axis in perm)
    return new.replace([node], new.add("Transpose", first.inputs[0], perm=composed))


@indexed_rule(*_REGROUPING)
def merge_reshapes(graph: Graph) -> Propose:
    sources = SizeSources(graph)

    def propose(node: Node) -> Proposal:
        first = producer(graph, node.inputs[0], *_REGROUPING)
        if first is None:
            return None
        x = first.inputs[0]
        given, wanted = graph.spec(x).shape, graph.spec(node.outputs[0]).shape
        if given is not None and given == wanted:
            return bypass(node, x)
        if "Reshape" not in (node.op, first.op):
            return None
        new = Builder(graph, node)
        target = integers(graph, node.input(1)) if node.op == "Reshape" else None
        # A 0 in the target copies a size of the shape in between.
        if target is not None and 0 not in target:
            return new.replace([node], new.add("Reshape", x, node.inputs[1]))
        if given is None or wanted is None or math.prod(given) != math.prod(wanted):
            return None
        result = sources.reshape(new, x, given, wanted)
        return new.replace([node], result) if result else None

    return propose


@rule("Reshape")
def transpose_in_place(graph: Graph, node: Node) -> Proposal:
    """Reshape, Transpose, Reshape is one Transpose if it only merges and splits leading axes."""
    transpose = producer(graph, node.inputs[0], "Transpose")
    join = producer(graph, transpose.inputs[0], "Reshape") if transpose else None
    perm = permutation(graph, transpose) if transpose else None
    if join is None or not perm or perm[0] != 0:
        return None
    given, joined = graph.spec(join.inputs[0]).shape, graph.spec(join.outputs[0]).shape
    if given is None or joined is None or len(given) < len(joined):
        return None
    extra = len(given) - len(joined)
    whole = (*range(extra), *(axis + extra for axis in perm))
    if given[extra + 1 :] != joined[1:]:
        return None
    if graph.spec(node.outputs[0]).shape != tuple(given[axis] for axis in whole):
        return None
    new = Builder(graph, node)
    return new.replace([node], new.add("Transpose", join.inputs[0], perm=whole))

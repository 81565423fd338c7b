"""Propagate constants from a graph into its subgraphs."""

from dataclasses import replace

from flowrt.graph import Graph, Node
from flowrt.passes.proposal import Builder, Proposal, Replace, rule


@rule("If")
def inline_constant_if(graph: Graph, node: Node) -> Proposal:
    condition = graph.spec(node.inputs[0]).constant
    if condition is None or condition.size != 1:
        return None
    branch = node.subgraphs["then_branch" if condition.item() else "else_branch"]
    if branch.inputs or len(branch.outputs) != len(node.outputs):
        return None
    new = Builder(graph, node)
    renamed = dict(zip(branch.captures, node.captures, strict=True))
    renamed |= {name: new.constant(weight) for name, weight in branch.constants.items()}
    new.nodes += [inner.reading(renamed) for inner in branch.ordered()]
    results = [renamed.get(value, value) for value in branch.outputs]
    return replace(new.replace([node], *results, main=None), inlined=True)


@rule()
def trim_captures(graph: Graph, node: Node) -> Proposal:
    """Move captured constants into the subgraphs, and drop captures that no subgraph reads."""
    if not node.captures:
        return None
    used = [(body, set(body.outputs)) for body in node.subgraphs.values()]
    kept = [
        index
        for index, value in enumerate(node.captures)
        if value not in graph.constants
        and any(
            body.consumer_count(body.captures[index]) or body.captures[index] in outputs
            for body, outputs in used
        )
    ]
    if len(kept) == len(node.captures):
        return None
    bodies = {name: body.copy() for name, body in node.subgraphs.items()}
    for body in bodies.values():
        for inner, outer in zip(body.captures, node.captures, strict=True):
            if outer in graph.constants:
                body.constants[inner] = graph.constants[outer]
        body.captures = [body.captures[index] for index in kept]
    captures = tuple(node.captures[index] for index in kept)
    return Replace([node], [replace(node, subgraphs=bodies, captures=captures)])

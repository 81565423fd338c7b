"""Say which kernel runs each node of a partition, and why wherever that is NumPy."""

from collections.abc import Iterator

from flowrt.backends.cpu.segmentation import Segmentation
from flowrt.device.description import NUMPY, VECTOR, StepDescription
from flowrt.graph import Graph, Node


def describe_steps(source: Graph, compiled: Segmentation) -> list[StepDescription]:
    """`source` is the partition's graph, before the CPU's rewrites."""
    stands_for: dict[Node, list[Node]] = {n: [] for nodes, _ in compiled.runs for n in nodes}
    split_off = {(step.name, step.origins): step for step in stands_for if step not in source}
    step_of: dict[Node, Node] = {}

    def rewritten_step(node: Node) -> Node | None:
        # Of the steps that a node was split into, the main one has its name. A node that was
        # fused or folded writes nothing any more, and belongs to the step of its reader.
        candidates = [
            split_off.get((node.name, node.origins)),
            *map(compiled.graph.producer, node.writes),
            *(step_of.get(reader) for value in node.writes for reader in source.consumers(value)),
        ]
        return next(filter(None, candidates), None)

    unused = []
    for node in reversed(source.ordered()):
        if step := node if node in stands_for else rewritten_step(node):
            step_of[node] = step
            stands_for[step].append(node)
        else:
            unused.append(StepDescription(node, [node], NUMPY, "no run needs to compute it"))
    done = {n: each.arithmetic for _, launches in compiled.runs for n, each in launches.items()}
    return unused + [
        StepDescription(step, nodes[::-1], NUMPY, _reason(compiled, step), _bodies(compiled, step))
        if step in compiled.reasons
        else StepDescription(step, nodes[::-1], VECTOR, arithmetic=done.get(step, 1.0))
        for step, nodes in stands_for.items()
    ]


def _bodies(compiled: Segmentation, node: Node) -> list[tuple[Graph, list[StepDescription]]]:
    bodies = compiled.bodies.get(node, {}).values()
    return [(body.graph, describe_steps(body.graph, body)) for body in bodies]


def _reason(compiled: Segmentation, node: Node) -> str:
    if node not in compiled.bodies:
        return compiled.reasons[node]
    bodies = [*_nested(compiled, node)]
    total, in_numpy = sum(len(b.graph) for b in bodies), sum(len(b.reasons) for b in bodies)
    return f"{compiled.reasons[node]}, and {in_numpy} of their {total} nodes run in NumPy"


def _nested(outer: Segmentation, node: Node) -> Iterator[Segmentation]:
    for body in outer.bodies[node].values():
        yield body
        for inner in body.bodies:
            yield from _nested(body, inner)

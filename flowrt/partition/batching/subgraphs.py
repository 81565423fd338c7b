"""Follow a batch through If, Loop and Scan. Every part must take the same path through them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from flowrt.graph import Node
from flowrt.partition.batching.roles import SHARED, Batched, Measured, NotSeparateError, Role

if TYPE_CHECKING:
    from flowrt.partition.batching.flow import RowFlow


def _follow_if(flow: RowFlow, node: Node) -> list[Role]:
    _require_shared([flow.role(node.inputs[0])])
    then, otherwise = (flow.inside(body, node, []) for body in node.subgraphs.values())
    if then != otherwise:
        raise NotSeparateError("has branches that treat the batch differently")
    return _without_sizes(then)


def _follow_loop(flow: RowFlow, node: Node) -> list[Role]:
    state = [flow.role(value) for value in node.inputs[2:]]
    continues, *results = flow.inside(node.subgraphs["body"], node, [SHARED, SHARED, *state])
    _require_shared([flow.role(node.input(0)), flow.role(node.input(1)), continues])
    return _iterated(flow, node, state, results, axes=())


def _follow_scan(flow: RowFlow, node: Node) -> list[Role]:
    if node.operator.since < 9:
        raise NotSeparateError("is a Scan of opset 8")
    count = node.attribute("num_scan_inputs")
    state = [flow.role(value) for value in node.inputs[:-count]]
    scanned = zip(
        node.inputs[-count:], node.attribute("scan_input_axes") or [0] * count, strict=True
    )
    slices = [_slice_of(flow, value, axis) for value, axis in scanned]
    results = flow.inside(node.subgraphs["body"], node, state + slices)
    return _iterated(flow, node, state, results, node.attribute("scan_output_axes"))


def _slice_of(flow: RowFlow, value: str, axis: int) -> Role:
    (role,) = _without_sizes([flow.role(value)])
    if not isinstance(role, Batched):
        return role
    axis %= len(flow.shape(value))
    if axis == role.axis:
        raise NotSeparateError("steps through the batch")
    return Batched(role.axis - (axis < role.axis), role.outer)


def _iterated(
    flow: RowFlow, node: Node, state: list[Role], results: list[Role], axes: Sequence[int]
) -> list[Role]:
    """The final state, and then the other results, each stacked along its axis."""
    if _without_sizes(results)[: len(state)] != state:
        raise NotSeparateError("changes where its state holds the batch")
    roles = list(state)
    for index, role in enumerate(results[len(state) : len(node.outputs)]):
        value = node.outputs[len(roles)]
        if isinstance(role, Batched) and value:
            axis = axes[index] % len(flow.shape(value)) if axes else 0
            roles.append(replace(role, axis=role.axis + (axis <= role.axis)))
        else:
            roles.append(role)
    return roles


def _require_shared(roles: Sequence[Role]) -> None:
    if any(role != SHARED for role in roles):
        raise NotSeparateError("has a condition or a trip count that depends on the batch")


def _without_sizes(roles: list[Role]) -> list[Role]:
    if any(isinstance(r, Measured) or (isinstance(r, Batched) and r.numbers) for r in roles):
        raise NotSeparateError("passes on the batch size, or a row's place in the batch")
    return roles


BODY_RULES: dict[str, Callable[[RowFlow, Node], list[Role]]] = {
    "If": _follow_if,
    "Loop": _follow_loop,
    "Scan": _follow_scan,
}

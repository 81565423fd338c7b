"""Follow a batch through If, Loop and Scan. Every shard must take the same path through them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from flowrt.graph import Node
from flowrt.partition.batching.info import UNBATCHED, Batched, BatchInfo, NotSeparateError, Sizes

if TYPE_CHECKING:
    from flowrt.partition.batching.flow import RowFlow


def _follow_if(flow: RowFlow, node: Node) -> list[BatchInfo]:
    _require_unbatched([flow.info(node.inputs[0])])
    then, otherwise = (flow.follow_body(body, node, []) for body in node.subgraphs.values())
    if then != otherwise:
        raise NotSeparateError("has branches that treat the batch differently")
    return _require_no_sizes(then)


def _follow_loop(flow: RowFlow, node: Node) -> list[BatchInfo]:
    state = [flow.info(value) for value in node.inputs[2:]]
    body = node.subgraphs["body"]
    continues, *results = flow.follow_body(body, node, [UNBATCHED, UNBATCHED, *state])
    _require_unbatched([flow.info(node.input(0)), flow.info(node.input(1)), continues])
    return _loop_outputs(flow, node, state, results, axes=())


def _follow_scan(flow: RowFlow, node: Node) -> list[BatchInfo]:
    if node.operator.since < 9:
        raise NotSeparateError("is a Scan of opset 8")
    count = node.attribute("num_scan_inputs")
    state = [flow.info(value) for value in node.inputs[:-count]]
    scanned = zip(
        node.inputs[-count:], node.attribute("scan_input_axes") or [0] * count, strict=True
    )
    slices = [_slice_of(flow, value, axis) for value, axis in scanned]
    results = flow.follow_body(node.subgraphs["body"], node, state + slices)
    return _loop_outputs(flow, node, state, results, node.attribute("scan_output_axes"))


def _slice_of(flow: RowFlow, value: str, axis: int) -> BatchInfo:
    (info,) = _require_no_sizes([flow.info(value)])
    if not isinstance(info, Batched):
        return info
    axis %= len(flow.shape(value))
    if axis == info.axis:
        raise NotSeparateError("steps through the batch")
    return Batched(info.axis - (axis < info.axis), info.outer)


def _loop_outputs(
    flow: RowFlow, node: Node, state: list[BatchInfo], results: list[BatchInfo], axes: Sequence[int]
) -> list[BatchInfo]:
    """The `BatchInfo` of a loop's outputs: the final state, then the stacked scan outputs."""
    if _require_no_sizes(results)[: len(state)] != state:
        raise NotSeparateError("changes where its state holds the batch")
    infos = list(state)
    for index, info in enumerate(results[len(state) : len(node.outputs)]):
        value = node.outputs[len(infos)]
        if isinstance(info, Batched) and value:
            axis = axes[index] % len(flow.shape(value)) if axes else 0
            infos.append(replace(info, axis=info.axis + (axis <= info.axis)))
        else:
            infos.append(info)
    return infos


def _require_unbatched(infos: Sequence[BatchInfo]) -> None:
    if any(info != UNBATCHED for info in infos):
        raise NotSeparateError("has a condition or a trip count that depends on the batch")


def _require_no_sizes(infos: list[BatchInfo]) -> list[BatchInfo]:
    if any(isinstance(i, Sizes) or (isinstance(i, Batched) and i.numbers) for i in infos):
        raise NotSeparateError("passes on the batch size, or a row's place in the batch")
    return infos


BODY_RULES: dict[str, Callable[[RowFlow, Node], list[BatchInfo]]] = {
    "If": _follow_if,
    "Loop": _follow_loop,
    "Scan": _follow_scan,
}

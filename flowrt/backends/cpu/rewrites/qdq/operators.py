"""QDQ groups round arithmetic, averages and Softmax become the `com.microsoft` QLinear forms."""

from typing import Any

import numpy as np

from flowrt.backends.cpu.rewrites.qdq.groups import (
    QUANTIZE,
    Group,
    Scaling,
    codes_of,
    group_before,
    with_sources,
)
from flowrt.backends.cpu.rewrites.qdq.tables import look_up
from flowrt.graph import Graph, Node
from flowrt.passes import Builder, Proposal, Replace, rule
from flowrt.passes.matching import integers
from flowrt_kernels.ops.internal.tables import every_code


@rule(*QUANTIZE)
def quantize_arithmetic(graph: Graph, quantize: Node) -> Proposal:
    group = group_before(graph, quantize, "Add", "Mul", "Sub", "Sum")
    if group is None or len(group.node.inputs) != 2:
        return None
    if (b := codes_of(graph, group.node.inputs[1])) is None:
        return None
    if group.node.op == "Sub":
        b = b._replace(scaling=Scaling(np.asarray(-b.scaling.scale), b.scaling.zero))
    if b.scaling.zero.dtype == group.y.zero.dtype != group.x.scaling.zero.dtype:
        group, b = group._replace(x=b), group.x
    build = Builder(graph, group.node)
    return _replace(
        graph, build, group, "Mul" if group.node.op == "Mul" else "Add", b.inputs(build)
    )


@rule(*QUANTIZE)
def quantize_pooling(graph: Graph, quantize: Node) -> Proposal:
    group = group_before(graph, quantize, "AveragePool", "GlobalAveragePool", "ReduceMean")
    if group is None:
        return None
    node, attributes = group.node, dict(group.node.attributes)
    if max(attributes.pop("dilations", None) or [1]) > 1:
        return None
    if node.op == "ReduceMean":
        axes = integers(graph, node.inputs[1]) if node.input(1) else attributes.get("axes", ())
        if axes is None or (attributes.pop("noop_with_empty_axes", 0) and not axes):
            return None
        attributes = {"axes": tuple(axes), "keepdims": node.attribute("keepdims")}
    return _replace(graph, Builder(graph, node), group, node.op, [], **attributes)


@rule(*QUANTIZE)
def quantize_softmax(graph: Graph, quantize: Node) -> Proposal:
    if (group := group_before(graph, quantize, "Softmax")) is None:
        return None
    attributes = {"axis": group.node.attribute("axis"), "opset": group.node.operator.since}
    return _replace(graph, Builder(graph, group.node), group, "Softmax", [], **attributes)


def _replace(
    graph: Graph, build: Builder, group: Group, name: str, others: list[str], **attributes: Any
) -> Replace:
    """These operators give codes of their input's type. The other type's differ by 128."""
    given, wanted = group.x.scaling.zero.dtype, group.y.zero.dtype
    flip = np.uint8(0 if given == wanted else 128)
    zero = np.asarray(group.y.zero.view(np.uint8) ^ flip).view(given)
    inputs = *group.x.inputs(build), *others, *Scaling(group.y.scale, zero).inputs(build)
    y = build.add(f"com.microsoft.QLinear{name}", *inputs, **attributes)
    table = (every_code(np.dtype(np.uint8)) ^ flip).view(wanted)
    old = with_sources(graph, [group.node, group.quantize])
    return build.replace(old, look_up(build, y, given, table), main=y)

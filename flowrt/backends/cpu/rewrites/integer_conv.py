"""Rewrites that gather an integer convolution and the operators after it into one node."""

from dataclasses import replace

import numpy as np

from flowrt.graph import Graph, Node
from flowrt.passes import Builder, Proposal, Replace, rule
from flowrt.passes.matching import all_float32, is_op, other_operand
from flowrt.passes.rules.epilogues import BIAS, QUANTIZED_CONV, RESIDUAL, sole_source
from flowrt_kernels.dtypes import Array

FUSED_QLINEAR_CONV = "flowrt.FusedQLinearConv"
_FILTERS, _Y_SCALE, _Y_ZERO, _CODES_RESIDUAL, _SUM_ZERO = 3, 6, 7, 9, 13


@rule("com.microsoft.QLinearConv")
def standardize_qlinear_conv(graph: Graph, node: Node) -> Proposal:
    """The Transposes are only views, and channels-last is the layout that the kernel takes."""
    attributes, x = dict(node.attributes), node.inputs[0]
    channels_last, rank = attributes.pop("channels_last", 0), graph.spec(x).rank or 0
    if rank < 3:
        return None
    build = Builder(graph, node)
    x = build.add("Transpose", x, perm=(0, rank - 1, *range(1, rank - 1))) if channels_last else x
    y = conv = build.add("QLinearConv", x, *node.inputs[1:], **attributes)
    y = build.add("Transpose", y, perm=(0, *range(2, rank), 1)) if channels_last else y
    return build.replace([node], y, main=conv)


@rule("Mul")
def make_quantized_conv(graph: Graph, mul: Node) -> Proposal:
    """`Cast(ConvInteger(...) + bias) * scale`, as quantizers write it. The bias is optional."""
    for sums, scale in _operand_orders(mul) if all_float32(graph, mul.inputs) else ():
        if (cast := _source(graph, sums, mul, "Cast")) is None:
            continue
        add = _source(graph, cast.inputs[0], cast, "Add")
        for value in add.inputs if add else cast.inputs:
            conv = _source(graph, value, add or cast, "ConvInteger")
            if conv is None or conv.inputs[1] not in graph.constants:
                continue
            bias = other_operand(add, value) if add else ""
            is_scale = _is_per_filter(graph, scale, conv) or graph.spec(scale).shape in ((), (1,))
            if is_scale and bias != value and (not bias or _is_per_filter(graph, bias, conv)):
                build = Builder(graph, conv)
                x, w, *zeros = map(conv.input, range(4))
                inputs = x, w, "", "", _flat(build, scale), *zeros, bias and _flat(build, bias)
                fused = build.add(QUANTIZED_CONV, *inputs, **conv.attributes)
                return build.replace([conv, *([add] if add else []), cast, mul], fused)
    return None


@rule("Add")
def fuse_filter_bias(graph: Graph, add: Node) -> Proposal:
    for value, bias in _operand_orders(add) if all_float32(graph, add.inputs) else ():
        conv = _source(graph, value, add, QUANTIZED_CONV)
        if conv and not (conv.input(BIAS) or conv.input(RESIDUAL) or conv.attribute("activation")):
            if not _is_per_filter(graph, bias, conv):
                continue
            build = Builder(graph, conv)
            inputs = *conv.inputs[:BIAS], _flat(build, bias), *conv.inputs[BIAS + 1 :]
            return build.replace([conv, add], build.add(QUANTIZED_CONV, *inputs, **conv.attributes))
    return None


@rule("com.microsoft.QLinearAdd")
def fuse_quantized_residual(graph: Graph, add: Node) -> Proposal:
    """The later convolution takes the sum in, so that the other's result is there to be added."""
    a, b, result = ([*map(add.input, range(at, end))] for at, end in ((0, 3), (3, 6), (6, 8)))
    if a[0] == b[0] or any(_number(graph, value) is None for value in (*a[1:], *b[1:], *result)):
        return None
    if len({graph.spec(value).dtype for value in (a[0], a[2], b[0], b[2], result[1])}) > 1:
        return None
    shape = graph.spec(a[0]).shape
    if shape is None or shape != graph.spec(b[0]).shape:
        return None
    convs = [(_open_conv(graph, own[0], add), own, other) for own, other in ((a, b), (b, a))]
    for conv, own, other in sorted(convs, key=lambda c: c[0].position if c[0] else 0, reverse=True):
        if conv is None or conv.input(_CODES_RESIDUAL):
            continue
        given = conv.inputs[_Y_SCALE], conv.inputs[_Y_ZERO]
        if [_number(graph, v) for v in own[1:]] == [_number(graph, v) for v in given]:
            build = Builder(graph, conv)
            inputs = *map(conv.input, range(_CODES_RESIDUAL)), *other, *result
            fused = build.add(FUSED_QLINEAR_CONV, *inputs, **conv.attributes)
            return build.replace([conv, add], fused)
    return None


@rule("Clip", "Relu")
def fuse_clip_of_codes(graph: Graph, node: Node) -> Proposal:
    conv, dtype = _open_conv(graph, node.inputs[0], node), graph.spec(node.inputs[0]).dtype
    if conv is None or dtype not in (np.int8, np.uint8) or node.attributes:
        return None
    limits = np.iinfo(str(dtype))
    low = _number(graph, node.input(1)) if node.input(1) else limits.min
    high = _number(graph, node.input(2)) if node.input(2) else limits.max
    if low is None or high is None:
        return None
    build, clip = Builder(graph, conv), (0 if node.op == "Relu" else int(low), int(high))
    fused = build.add(FUSED_QLINEAR_CONV, *conv.inputs, **conv.attributes, clip=clip)
    return build.replace([conv, node], fused)


@rule("QLinearConv", FUSED_QLINEAR_CONV)
def pass_unsigned_codes(graph: Graph, conv: Node) -> Proposal:
    """Signed codes that only convolutions read get 128 added, as do their zero points.

    The processor multiplies unsigned codes by the weights, so these then need no converting.
    """
    y, readers = conv.outputs[0], list(dict.fromkeys(graph.consumers(conv.outputs[0])))
    if graph.spec(y).dtype != np.int8 or y in graph.outputs or not readers:
        return None
    if not all(is_op(node, "QLinearConv", FUSED_QLINEAR_CONV) for node in readers):
        return None
    build = Builder(graph, conv)
    # Which of each node's inputs are zero points of `y`. A reader's comes two after its codes.
    zeros = {conv: [at for at in (_Y_ZERO, _SUM_ZERO) if conv.input(at)]}
    for node in readers:
        places = [at for at, value in enumerate(node.inputs) if value == y]
        if not set(places) <= {0, _CODES_RESIDUAL}:
            return None
        zeros[node] = [at + 2 for at in places]
    unsigned, new = build.fresh_name(), []
    for node, places in zeros.items():
        inputs = [unsigned if value == y else value for value in node.inputs]
        for at in places:
            if (zero := _number(graph, inputs[at])) is None or zero.dtype != np.int8:
                return None
            inputs[at] = build.constant(int(zero) + 128, np.uint8)
        new.append(replace(node, inputs=tuple(inputs)))
    attributes = dict(conv.attributes)
    if attributes.get("clip"):
        attributes["clip"] = tuple(bound + 128 for bound in attributes["clip"])
    new[0] = replace(new[0], outputs=(unsigned,), attributes=attributes)
    return Replace(list(zeros), new, build.constants)


def _source(graph: Graph, value: str, reader: Node, *ops: str) -> Node | None:
    node = sole_source(graph, value, reader)
    return node if is_op(node, *ops) else None


def _open_conv(graph: Graph, value: str, reader: Node) -> Node | None:
    """The QLinearConv with constant filters that writes `value`, if it has no Clip yet."""
    conv = _source(graph, value, reader, "QLinearConv", FUSED_QLINEAR_CONV)
    is_open = conv and conv.inputs[_FILTERS] in graph.constants and not conv.attributes.get("clip")
    return conv if is_open else None


def _operand_orders(node: Node) -> list[tuple[str, str]]:
    """Attributes here are old opsets' own rules for broadcasting."""
    a, b = node.inputs
    return [] if a == b or node.attributes else [(a, b), (b, a)]


def _is_per_filter(graph: Graph, value: str, conv: Node) -> bool:
    filters, *others = graph.constants[conv.inputs[1]].shape or (0,)
    column = (filters, *[1] * (len(others) - 1))
    return graph.spec(value).shape in (column, (1, *column))


def _flat(build: Builder, value: str) -> str:
    return build.add("Reshape", value, build.ints([-1]))


def _number(graph: Graph, value: str) -> Array | None:
    """The one element of a constant."""
    array = graph.spec(value).constant if value else None
    return array.reshape(()) if array is not None and array.size == 1 else None

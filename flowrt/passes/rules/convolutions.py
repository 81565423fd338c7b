"""Fold a convolution's neighbouring nodes into its weights and its padding."""

from collections.abc import Sequence

import numpy as np

from flowrt.graph import Graph, Node, Weight
from flowrt.graph.weights import Quantized
from flowrt.passes.matching import integers, is_float32, is_op, keyed_by_content, producer
from flowrt.passes.proposal import Builder, Declined, Proposal, rule
from flowrt_kernels.dtypes import FLOAT32, Array


@rule("BatchNormalization")
def fold_batch_norm(graph: Graph, node: Node) -> Proposal:
    linear = _linear_producer(graph, node.inputs[0], "Conv", "ConvTranspose", "Gemm")
    if linear is None:
        return None
    if linear.op == "Gemm" and graph.spec(node.inputs[0]).rank != 2:
        return None
    if len(node.outputs) > 1 or node.attributes.get("training_mode"):
        return Declined("it is in training")
    weights = [graph.constants.get(value) for value in node.inputs[1:]]
    channels = (_channels(graph, linear),)
    if any(weight is None or weight.shape != channels for weight in weights):
        return Declined("its parameters are not constants with an element for each channel")
    scale, bias, mean, variance = (w.read().astype(np.float64) for w in weights if w)
    with np.errstate(all="ignore"):
        scale /= np.sqrt(variance + node.attribute("epsilon"))
        return _fold(graph, linear, node, scale, bias - mean * scale)


@rule("Add", "Div", "Mul", "Sub")
def fold_channel_arithmetic(graph: Graph, node: Node) -> Proposal:
    """Arithmetic on a convolution's result with one constant for each channel, or for all."""
    for y, operand in [node.inputs, node.inputs[::-1]][: 2 if node.op in ("Add", "Mul") else 1]:
        weight = graph.constants.get(operand)
        conv = _linear_producer(graph, y, "Conv", "ConvTranspose") if weight else None
        if weight is None or conv is None or not is_op(node, node.op):
            continue
        rank, channels = len(graph.constants[conv.inputs[1]].shape), _channels(graph, conv)
        aligned = (1,) * (rank - len(weight.shape)) + weight.shape
        if aligned not in ((1,) * rank, (1, channels) + (1,) * (rank - 2)):
            return Declined("the constant does not run along the channels")
        values = np.broadcast_to(weight.read().astype(np.float64).ravel(), channels)
        with np.errstate(all="ignore"):
            scale = {"Mul": values, "Div": 1 / values}.get(node.op, np.ones(channels))
            shift = {"Add": values, "Sub": -values}.get(node.op, np.zeros(channels))
            return _fold(graph, conv, node, scale, shift)
    return None


@rule("Conv")
def fold_pad(graph: Graph, conv: Node) -> Proposal:
    return with_pad_folded(graph, conv, 0)


def with_pad_folded(graph: Graph, conv: Node, padding: int) -> Proposal:
    """Take in the Pad before a convolution, if it fills with the convolution's own `padding`."""
    pad = producer(graph, conv.inputs[0], "Pad")
    borders = _borders(graph, pad, padding) if pad else None
    if pad is None or not borders or conv.attribute("auto_pad") not in ("NOTSET", "VALID"):
        return None
    before, after = borders[: len(borders) // 2], borders[len(borders) // 2 :]
    if min(borders) < 0 or any(before[:2] + after[:2]):
        return Declined("it crops, or pads the batch or the channels")
    added = before[2:] + after[2:]
    own = conv.attribute("pads") if conv.attribute("auto_pad") == "NOTSET" else None
    if own and len(own) != len(added):
        return None
    pads = tuple(n + (own[index] if own else 0) for index, n in enumerate(added))
    attributes = {**conv.attributes, "auto_pad": "NOTSET", "pads": pads}
    new = Builder(graph, conv)
    return new.replace(
        [pad, conv], new.add(conv.operator, pad.inputs[0], *conv.inputs[1:], **attributes)
    )


def _borders(graph: Graph, pad: Node, padding: int) -> list[int] | None:
    """The pads for all axes, if they are constant and filled with `padding`."""
    pads, rank = integers(graph, pad.input(1)), graph.spec(pad.outputs[0]).rank
    fill = graph.spec(pad.inputs[2]).constant if pad.input(2) else np.zeros(())
    if pad.attribute("mode") != "constant" or fill is None or (fill != padding).any() or not rank:
        return None
    axes = integers(graph, pad.inputs[3]) if pad.input(3) else range(rank)
    if pads is None or axes is None:
        return None
    borders = [0] * (2 * rank)
    for index, axis in enumerate(axes):
        borders[axis % rank], borders[axis % rank + rank] = pads[index], pads[index + len(axes)]
    return borders


def _linear_producer(graph: Graph, value: str, *ops: str) -> Node | None:
    """The node that writes `value`, if its weights and bias are constant and it is valid."""
    node = producer(graph, value, *ops)
    if node is None or not is_float32(graph, value) or graph.spec(value).shape is None:
        return None
    constant = all(operand in graph.constants for operand in node.reads[1:])
    return node if constant and graph.consumer_count(value) == 1 else None


def _channels(graph: Graph, linear: Node) -> int:
    shape = graph.constants[linear.inputs[1]].shape
    if linear.op == "ConvTranspose":
        return shape[1] * int(linear.attribute("group"))
    return shape[0 if linear.op == "Conv" or linear.attribute("transB") else 1]


def _fold(graph: Graph, linear: Node, last: Node, scale: Array, shift: Array) -> Proposal:
    """Fold in `y * scale + shift`, which have an element for each channel."""
    attributes = dict(linear.attributes)
    bias = np.zeros(len(scale))
    if linear.input(2):
        bias = graph.constants[linear.inputs[2]].read().astype(np.float64)
        if bias.shape[-1:] not in ((), (1,), scale.shape):
            return None
    if linear.op == "Gemm":
        bias = bias * attributes.pop("beta", 1.0)
    scale, bias = scale.astype(FLOAT32), (bias * scale + shift).astype(FLOAT32)
    if not (np.isfinite(scale).all() and np.isfinite(bias).all()):
        return Declined("a factor is not finite")
    new = Builder(graph, linear)
    weights = linear.inputs[1]
    if (scale != 1).any():
        weights = new.constant(_scaled(linear, graph.constants[weights], scale))
    inputs = linear.inputs[0], weights, new.constant(keyed_by_content(bias))
    return new.replace([linear, last], new.add(linear.operator, *inputs, **attributes))


def _scaled(linear: Node, weight: Weight, scale: Array) -> Weight:
    """The weight with each output channel multiplied by its factor, computed lazily."""
    form, axis = weight.quantized, int(linear.op == "Gemm" and not linear.attribute("transB"))
    if form and linear.op != "ConvTranspose" and form.axis in (None, axis) and not form.block_size:
        scales = keyed_by_content(form.scale.read() * scale)
        zeros = keyed_by_content(np.broadcast_to(form.zero.read(), scale.shape))
        return Weight.dequantized(Quantized(form.codes, scales, zeros, axis))
    grouped: Sequence[int]
    if linear.op == "ConvTranspose":
        groups = linear.attribute("group")
        grouped = (groups, weight.shape[0] // groups, weight.shape[1], -1)
        factors = scale.reshape(groups, 1, -1, 1)
    elif linear.op == "Conv" or linear.attribute("transB"):
        grouped, factors = (len(scale), -1), scale[:, None]
    else:
        grouped, factors = weight.shape, scale

    def multiply(elements: Array, factors: Array) -> Array:
        scaled: Array = elements.reshape(grouped) * factors
        return scaled.reshape(elements.shape)

    sources = weight, keyed_by_content(factors)
    return Weight.derived("scale channels", multiply, *sources, dtype=FLOAT32, shape=weight.shape)

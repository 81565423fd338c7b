"""Convolutions and matrix products of dequantized codes become exact integer ones."""

import math
from typing import NamedTuple

import numpy as np

from flowrt.backends.cpu.rewrites.qdq.groups import (
    QUANTIZE,
    Codes,
    Scaling,
    codes_of,
    group_before,
    with_sources,
)
from flowrt.graph import Graph, Node
from flowrt.passes import Builder, Declined, Proposal, rule
from flowrt.passes.matching import keyed_by_content
from flowrt.passes.rules.convolutions import with_pad_folded
from flowrt_kernels.dtypes import Array

_LARGEST_SUM = 2**31 - 1
# A bias is rounded to a whole sum, if that moves no result by more than this much of a code.
_BIAS_ERROR = 1 / 16


class _Operands(NamedTuple):
    x: Codes
    w: Codes
    axis: int
    """The weights' axis of output channels."""
    depth: int
    """How many products a sum has, or 0 if that is not known."""
    bias: Array | None

    @property
    def unit(self) -> Array:
        """The real value of a sum of 1."""
        return np.asarray(self.x.scaling.scale * self.w.scaling.scale)

    def room(self, wanted: Array | int = 0) -> Array:
        """For each channel, a bias with which no sum passes 32 bits. Negative if there is none.

        A channel's weights are only read if the worst ones would not leave what is `wanted`.
        """
        if isinstance(w := self.w.source, str):
            return np.asarray(_LARGEST_SUM - 255 * 255 * self.depth)
        room = np.full(w.shape[self.axis], _LARGEST_SUM - 255 * 255 * self.depth)
        if (tight := room < wanted).any():
            rows = np.moveaxis(w.read(), self.axis, 0)[tight].reshape(tight.sum(), -1)
            zeros = np.broadcast_to(self.w.scaling.zero, room.shape)[tight, None]
            room[tight] = _LARGEST_SUM - 255 * np.abs(rows.astype(np.int16) - zeros).sum(1)
        return room


def _operands(graph: Graph, node: Node) -> _Operands | None:
    """Those of a Conv, MatMul or Gemm, with Gemm's factors taken into the scale and the bias."""
    get, shape = node.attributes.get, graph.spec(node.inputs[1]).shape or ()
    if len(shape) < 2 or 0 in shape or (node.op == "Gemm" and (len(shape) != 2 or get("transA"))):
        return None
    axis = 0 if node.op == "Conv" or get("transB") else len(shape) - 1
    x, w = codes_of(graph, node.inputs[0]), codes_of(graph, node.inputs[1], axis)
    if x is None or w is None:
        return None
    # These have no vector kernel in integers.
    if node.op == "Conv" and (isinstance(w.source, str) or len(shape) > 4):
        return None
    if node.op == "Gemm":
        if graph.spec(node.inputs[0]).rank != 2:
            return None
        scale = np.asarray(w.scaling.scale * np.float32(get("alpha", 1)))
        w = Codes(w.source, Scaling(scale, w.scaling.zero))
    bias = None
    if node.input(2):
        weight, row = graph.constants.get(node.inputs[2]), shape[axis : axis + 1]
        if weight is None or weight.shape not in (row, (1, *row))[: 1 + (node.op == "Gemm")]:
            return None
        bias = weight.read().ravel() * np.float32(get("beta", 1))
    summed = shape[1:] if axis == 0 else shape[-2:-1]
    operands = _Operands(
        x, w, axis, math.prod(n if isinstance(n, int) else 0 for n in summed), bias
    )
    return operands if (operands.room() >= 0).all() else None


def _integer_bias(build: Builder, operands: _Operands, y: Scaling) -> str | Declined:
    """The bias in units of a sum, which is how quantizers store it. "" if there is none."""
    if operands.bias is None:
        return ""
    with np.errstate(all="ignore"):
        whole = np.where(operands.bias, np.rint(operands.bias / operands.unit.astype(float)), 0)
        # Quantizers give a channel of tiny weights a bias that leaves its sums too little room.
        room = operands.room(np.abs(whole))
        whole = whole.clip(-room, room)
        error = np.abs(whole * operands.unit - operands.bias) / y.scale
    if not (error <= _BIAS_ERROR).all():
        return Declined("its bias does not fit its sums")
    return build.constant(keyed_by_content(whole.astype(np.int32)))


@rule(*QUANTIZE)
def quantize_conv(graph: Graph, quantize: Node) -> Proposal:
    group = group_before(graph, quantize, "Conv")
    if group is None or (operands := _operands(graph, group.node)) is None:
        return None
    build = Builder(graph, group.node)
    if isinstance(bias := _integer_bias(build, operands, group.y), Declined):
        return bias
    inputs = *operands.x.inputs(build), *operands.w.inputs(build), *group.y.inputs(build), bias
    y = build.add("QLinearConv", *inputs, **group.node.attributes)
    return build.replace(with_sources(graph, [group.node, quantize]), y)


@rule(*QUANTIZE)
def quantize_product(graph: Graph, quantize: Node) -> Proposal:
    group = group_before(graph, quantize, "MatMul", "Gemm")
    if group is None or (operands := _operands(graph, group.node)) is None:
        return None
    build = Builder(graph, group.node)
    if isinstance(bias := _integer_bias(build, operands, group.y), Declined):
        return bias
    factors, result = operands.x.inputs(build) + operands.w.inputs(build), group.y.inputs(build)
    if group.node.op == "MatMul":
        y = build.add("QLinearMatMul", *factors, *result)
    else:
        y = build.add("com.microsoft.QGemm", *factors, bias, *result, transB=1 - operands.axis)
    return build.replace(with_sources(graph, [group.node, quantize]), y)


@rule("QLinearConv")
def fold_quantized_pad(graph: Graph, conv: Node) -> Proposal:
    zero = graph.spec(conv.inputs[2]).constant
    return (
        with_pad_folded(graph, conv, zero.item()) if zero is not None and zero.size == 1 else None
    )


@rule("Conv")
def integer_conv(graph: Graph, conv: Node) -> Proposal:
    """It is spelled as dynamic quantization spells it, so later rules fuse the two alike."""
    if (operands := _operands(graph, conv)) is None:
        return None
    build, (x, w, _, _, bias) = Builder(graph, conv), operands
    zeros = [build.constant(keyed_by_content(codes.scaling.zero)) for codes in (x, w)]
    sums = build.add("ConvInteger", x.value(build), w.value(build), *zeros, **conv.attributes)
    per_channel = (1, -1, *[1] * (len(graph.constants[conv.inputs[1]].shape) - 2))
    unit = operands.unit.reshape(per_channel if operands.unit.ndim else ())
    y = build.add("Mul", build.add("Cast", sums, to=1), build.constant(keyed_by_content(unit)))
    if bias is not None:
        y = build.add("Add", y, build.constant(keyed_by_content(bias.reshape(per_channel))))
    return build.replace(with_sources(graph, [conv]), y, main=sums)


@rule("MatMul", "Gemm")
def integer_product(graph: Graph, node: Node) -> Proposal:
    if (operands := _operands(graph, node)) is None:
        return None
    build, (x, w, _, _, bias) = Builder(graph, node), operands
    if node.attributes.get("transB"):
        source = w.source
        turned = (
            build.add("Transpose", source) if isinstance(source, str) else source.transposed((1, 0))
        )
        w = Codes(turned, w.scaling)
    paired = [
        value for pair in zip(x.inputs(build), w.inputs(build), strict=True) for value in pair
    ]
    row = "" if bias is None else build.constant(keyed_by_content(bias))
    y = build.add("com.microsoft.MatMulIntegerToFloat", *paired, row)
    return build.replace(with_sources(graph, [node]), y)

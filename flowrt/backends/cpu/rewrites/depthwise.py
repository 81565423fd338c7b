"""MobileNet's blocks widen an image several times over, only for a depthwise filter to read it."""

import numpy as np

from flowrt.graph import Graph, Node
from flowrt.passes import Builder, Proposal, rule
from flowrt.passes.matching import all_float32
from flowrt.passes.rules.epilogues import BIAS, FUSED_CONV, RESIDUAL, sole_source
from flowrt_kernels.dtypes import FLOAT32
from flowrt_kernels.ops.spatial.windows import Window
from flowrt_kernels.simd.kernels.convolution import sliding
from flowrt_kernels.simd.kernels.products.gemm import MOST_DEPTH


@rule("Conv", FUSED_CONV)
def fuse_expansion(graph: Graph, node: Node) -> Proposal:
    """A pointwise convolution that at least doubles the channels joins the depthwise one after."""
    first = sole_source(graph, node.inputs[0], node) if node.attribute("group") > 1 else None
    if first is None or first.op not in ("Conv", FUSED_CONV) or first.attribute("group") != 1:
        return None
    point, window = _window(graph, first), _window(graph, node)
    if not (point and window and sliding.suits(window)):
        return None
    expansion, filters = graph.constants[first.inputs[1]], graph.constants[node.inputs[1]]
    channels, depth = expansion.shape[:2]
    if point.kernel + point.strides != (1, 1, 1, 1) or any(point.pads):
        return None
    if filters.shape[:2] != (channels, 1) or node.attribute("group") != channels:
        return None
    if not 0 < depth <= min(channels // 2, MOST_DEPTH) or not np.isfinite(filters.read()).all():
        return None
    build = Builder(graph, node)
    bias = first.input(BIAS) or build.constant(np.zeros(channels, FLOAT32))
    fused = build.add(
        "flowrt.ExpandedConv",
        *(*first.inputs[:2], bias, *node.inputs[1:RESIDUAL]),
        expansion_activation=first.attributes.get("activation", ""),
        expansion_params=first.attributes.get("activation_params", ()),
        **node.attributes,
    )
    return build.replace([first, node], fused)


def _window(graph: Graph, conv: Node) -> Window | None:
    """None unless it is a valid float32 convolution by constants, without a residual."""
    weight, constant = graph.constants.get(conv.inputs[1]), graph.constants.get
    if weight is None or conv.input(RESIDUAL) or not all_float32(graph, conv.inputs):
        return None
    bias = constant(conv.input(BIAS))
    if conv.input(BIAS) and (bias is None or bias.shape != weight.shape[:1]):
        return None
    kernel = weight.shape[2:]
    if len(kernel) != 2 or (conv.attribute("kernel_shape") or kernel) != kernel:
        return None
    try:
        return Window.from_attributes(conv.attributes, kernel)
    except ValueError:
        return None

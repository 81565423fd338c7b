"""Spell CausalConvWithState with operators that have vector kernels."""

from flowrt.graph import Graph, Node
from flowrt.passes.matching import all_float32
from flowrt.passes.proposal import Builder, Declined, Proposal, rule

_SWAP = (0, 2, 1)


@rule("CausalConvWithState", "com.microsoft.CausalConvWithState")
def open_causal_conv(graph: Graph, node: Node) -> Proposal:
    """Join the state and the input. A depthwise Conv reads that, and its end is the new state."""
    x, w, bias, past = map(node.input, range(4))
    others = dict(node.attributes)
    activation, dilation = others.pop("activation", "none"), others.pop("dilation", 1)
    channels_last = others.pop("channels_last", 0)
    if (
        any(value != node.operator.defaults[name] for name, value in others.items())
        or channels_last not in (0, 1)
        or activation not in ("none", "silu", "swish")
        or len(node.outputs) > 2
        or not all_float32(graph, node.inputs)
    ):
        return None
    shape, filters = graph.spec(x).shape or (), graph.spec(w).static_shape or ()
    if len(shape) != 3 or len(filters) != 3 or filters[1] != 1:
        return None
    axis, history = 1 if channels_last else 2, (filters[2] - 1) * dilation
    state = graph.spec(past).shape or ()
    if history < 1 or 0 in shape or (past and (len(state) != 3 or state[axis] != history)):
        return Declined("the state's length is not known to fit, or something is empty")
    new = Builder(graph, node)
    if past:
        samples = new.add("Concat", past, x, axis=axis)
    else:
        samples = new.add("Pad", x, new.ints([history * (at == axis) for at in range(6)]))
    end = new.ints([-history]), new.ints([2**63 - 1]), new.ints([axis])
    present = new.add("Slice", samples, *end)
    if channels_last:
        samples = new.add("Transpose", samples, perm=_SWAP)
    conv = new.add("Conv", samples, w, bias, group=filters[0], dilations=(dilation,))
    y = conv if activation == "none" else new.add("Swish", conv)
    if channels_last:
        y = new.add("Transpose", y, perm=_SWAP)
    return new.replace([node], *(y, present)[: len(node.outputs)], main=conv)

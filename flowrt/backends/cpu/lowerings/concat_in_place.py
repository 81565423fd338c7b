"""Find where a convolution's result will lie in a Concat, so that it can be written there."""

from flowrt.graph import Graph, Node
from flowrt_kernels.simd.kernels.movement.concat import ChannelConcat, ConcatSlice


def as_channel_concat(graph: Graph, node: Node) -> ChannelConcat | None:
    """The node, if it joins known numbers of channels."""
    if node.op != "Concat" or not _is_along_channels(graph, node):
        return None
    channels = [_channels(graph, value) for value in node.inputs]
    return ChannelConcat(node, tuple(channels)) if all(channels) else None


def concat_slice_of(graph: Graph, value: str) -> ConcatSlice | None:
    """The value's place in the first Concat that takes it, whole or split in order."""
    readers = graph.consumers(value)
    splits = [n for n in readers if n.op == "Split" and _is_along_channels(graph, n)]
    for pieces in [(value,), *[split.outputs for split in splits]]:
        for node in sorted(graph.consumers(pieces[0]), key=lambda reader: reader.position):
            concat = as_channel_concat(graph, node)
            first = node.inputs.index(pieces[0]) if concat else 0
            if concat and node.inputs[first : first + len(pieces)] == pieces:
                start = sum(concat.channels[:first])
                return ConcatSlice(
                    concat, start, start + sum(concat.channels[first : first + len(pieces)])
                )
    return None


def _is_along_channels(graph: Graph, node: Node) -> bool:
    rank = graph.spec(node.inputs[0]).rank
    return rank is not None and node.attribute("axis") in (1, 1 - rank)


def _channels(graph: Graph, value: str) -> int:
    """Zero if it is not known."""
    shape = graph.spec(value).shape or ()
    return shape[1] if len(shape) > 1 and isinstance(shape[1], int) else 0

"""Rewrite a decoder's attention, however it was exported, to read a cache that is a constant.

The wafer keeps constants on the cores that read them, so only the new token's key and value travel.
The graph has fixed sizes, for one token of one request. That token sees the whole cache, so masks
are dropped.
"""

from collections.abc import Sequence

import numpy as np

from flowrt.graph import Graph, Node, Weight
from flowrt.passes import Builder, Proposal, Rule, bypass, rule
from flowrt.passes.matching import producer
from flowrt.passes.proposal import plus
from flowrt.passes.rules.attention_ops import Heads, as_heads
from flowrt_kernels.dtypes import FLOAT32, DType

# What lies between a cache and its attention, to repeat its heads or change its type.
_ON_THE_WAY = ("Cast", "Expand", "Reshape", "Transpose", "Unsqueeze")


def shape_only(key: str, shape: tuple[int, ...], dtype: DType | None = FLOAT32) -> Weight:
    """A weight that is placed but never computed with, so its elements are never made."""
    return Weight(key, dtype or FLOAT32, shape, lambda: np.full(shape, 0.5, dtype))


@rule("Where")
def drop_guard(graph: Graph, node: Node) -> Proposal:
    """Exporters guard against a query that sees no key, but the new token sees itself."""
    attended = producer(graph, node.inputs[2], "flowrt.Attention")
    same = _shape(graph, node.inputs[2]) == _shape(graph, node.outputs[0])
    return bypass(node, node.inputs[2]) if attended and same else None


@rule("com.microsoft.MatMulNBits")
def widen_weights(graph: Graph, node: Node) -> Proposal:
    """The wafer has no 4-bit arithmetic, so it would hold the weights in its own format."""
    new, x = Builder(graph, node), node.inputs[0]
    shape = node.attribute("K"), node.attribute("N")
    weights = new.constant(shape_only(f"wide {node.inputs[1]}", shape, graph.spec(x).dtype))
    product = new.add("MatMul", x, weights)
    return new.replace([node], plus(new, product, node.input(5)), main=product)


@rule("flowrt.Attention", "Attention")
def attend_to_joined_cache(graph: Graph, node: Node) -> Proposal:
    """For a model that appends to its cache with Concat or TensorScatter."""
    keys, values = (_appending(graph, value) for value in node.inputs[1:3])
    if keys is None or values is None:
        return None
    new = Builder(graph, node)
    given = node.inputs[0], keys.inputs[1], values.inputs[1]
    counts = node.attributes.get("q_num_heads"), None, None
    heads = [as_heads(new, x, _shape(graph, x), n) for x, n in zip(given, counts, strict=True)]
    return _attend(graph, new, node, heads, [keys.inputs[0], values.inputs[0]])


@rule("Attention")
def attend_to_past(graph: Graph, node: Node) -> Proposal:
    new = Builder(graph, node)
    counts = map(node.attribute, ("q_num_heads", "kv_num_heads", "kv_num_heads"))
    parts = zip(node.inputs, counts, strict=False)
    heads = [as_heads(new, x, _shape(graph, x), count) for x, count in parts]
    return _attend(graph, new, node, heads, [node.input(4), node.input(5)])


@rule("com.microsoft.MultiHeadAttention")
def attend_with_multiple_heads(graph: Graph, node: Node) -> Proposal:
    if node.input(3) or not all(map(node.input, range(3))):
        return None
    new, count = Builder(graph, node), node.attribute("num_heads")
    heads = [as_heads(new, x, _shape(graph, x), count) for x in node.inputs[:3]]
    return _attend(graph, new, node, heads, [node.input(6), node.input(7)])


@rule("com.microsoft.GroupQueryAttention")
def attend_in_groups(graph: Graph, node: Node) -> Proposal:
    new, given = Builder(graph, node), node.inputs[:3]
    counts = node.attribute("num_heads"), *[node.attribute("kv_num_heads")] * 2
    width = _shape(graph, node.outputs[0])[2] // counts[0]
    if not node.input(1):
        given = new.add_many("Split", 3, given[0], new.ints([n * width for n in counts]), axis=2)
    q, k, v = (
        new.add("Reshape", x, new.ints([1, count, 1, width]))
        for x, count in zip(given, counts, strict=True)
    )
    if node.input(14):
        epsilon = node.attribute("qk_norm_epsilon")
        q, k = (
            new.add("RMSNormalization", x, scale, epsilon=epsilon)
            for x, scale in ((q, node.input(14)), (k, node.input(15)))
        )
    if node.attribute("do_rotary"):
        position = node.input(9) or node.inputs[5]
        both = new.add("Concat", q, k, axis=1)
        interleaved = node.attribute("rotary_interleaved")
        both = _rotated(graph, new, both, width, node.inputs[7:9], position, interleaved)
        q, k = new.add_many("Split", 2, both, new.ints(counts[:2]), axis=1)
    heads = [Heads(x, 1, count, 1, width) for x, count in zip((q, k, v), counts, strict=True)]
    return _attend(graph, new, node, heads, [node.input(3), node.input(4)])


@rule("RotaryEmbedding", "com.microsoft.RotaryEmbedding")
def spell_out_rotation(graph: Graph, node: Node) -> Proposal:
    order = (1, 2, 3) if node.op == "RotaryEmbedding" else (2, 3, 1)
    cos, sin, position = map(node.input, order)
    new, x = Builder(graph, node), node.inputs[0]
    shape, count = _shape(graph, x), node.attribute("num_heads")
    turned = node.attribute("rotary_embedding_dim") or 2 * _shape(graph, cos)[-1]
    width = shape[3] if len(shape) == 4 else shape[2] // count if count else turned
    heads = new.add("Reshape", x, new.ints([-1, width]))
    y = _rotated(
        graph, new, heads, width, (cos, sin), position, node.attribute("interleaved"), turned
    )
    return new.replace([node], new.add("Reshape", y, new.ints(shape)))


STAGES: list[list[Rule]] = [
    [drop_guard],
    [
        widen_weights,
        attend_to_joined_cache,
        attend_to_past,
        attend_with_multiple_heads,
        attend_in_groups,
        spell_out_rotation,
    ],
]


def _attend(
    graph: Graph, new: Builder, node: Node, heads: Sequence[Heads | None], past: Sequence[str]
) -> Proposal:
    q, k, v = heads
    names = [_uncast(graph, value) for value in past]
    if q is None or k is None or v is None or not set(names) <= set(graph.inputs):
        return None
    dtype, length = graph.spec(node.outputs[0]).dtype, _shape(graph, names[0])[2]
    cache = [
        new.constant(shape_only(name, (1, x.count, length, x.width), dtype))
        for name, x in zip(names, (k, v), strict=True)
    ]
    # The heads that share a key head become its queries, so the cache is held only once.
    queries = new.add("Reshape", q.value, new.ints([1, k.count, -1, q.width]))
    scale = node.attribute("scale") or q.width**-0.5
    attended = new.add("Attention", queries, k.value, v.value, "", *cache, scale=scale)
    y = new.add("Reshape", attended, new.ints(_shape(graph, node.outputs[0])))
    return new.replace([node], y, *[""] * len(node.outputs[1:]), main=attended)


def _rotated(
    graph: Graph,
    new: Builder,
    x: str,
    width: int,
    tables: Sequence[str],
    position: str,
    interleaved: int,
    turned: int = 0,
) -> str:
    """Rotate the first `turned` of each head's `width` features. The host looks the angles up."""
    half, dtype = turned // 2 or _shape(graph, tables[0])[-1], graph.spec(tables[0]).dtype
    feature = np.arange(width)
    turns = feature < 2 * half
    pair, second = np.divmod(feature, 2) if interleaved else np.divmod(feature, half)[::-1]
    partner = np.where(turns, feature + (1 - 2 * second) * (1 if interleaved else half), feature)

    def angles(table: str, otherwise: float) -> str:
        row = new.add("Gather", table, position) if position else table
        row = new.add("Reshape", row, new.ints([-1]))
        row = new.add("Concat", row, new.constant([otherwise], dtype), axis=0)
        return new.add("Gather", row, new.ints(np.where(turns, pair, -1)))

    straight = new.add("Mul", x, angles(tables[0], 1))
    across = new.add("Mul", new.add("Gather", x, new.ints(partner), axis=-1), angles(tables[1], 0))
    signs = new.constant(np.where(second, 1, -1), dtype)
    return new.add("Add", straight, new.add("Mul", across, signs))


def _appending(graph: Graph, value: str) -> Node | None:
    """The node that joins a cache and one new token into this value."""
    while node := producer(graph, value, *_ON_THE_WAY):
        value = node.inputs[0]
    node = producer(graph, value, "Concat", "TensorScatter")
    if node is None or (node.op == "Concat" and len(node.inputs) != 2):
        return None
    return node if node.attribute("axis") in (2, -2) and len(_shape(graph, value)) == 4 else None


def _uncast(graph: Graph, value: str) -> str:
    while node := producer(graph, value, "Cast"):
        value = node.inputs[0]
    return value


def _shape(graph: Graph, value: str) -> tuple[int, ...]:
    return graph.spec(value).static_shape or ()

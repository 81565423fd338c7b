"""Turn each spelling of a decoder's attention into `flowrt.CachedAttention`."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from flowrt.graph import Graph, Node
from flowrt.passes import Builder, Proposal, Replace, rule
from flowrt.passes.matching import all_float32, is_op, producer, sole_consumer
from flowrt.passes.proposal import Declined
from flowrt.passes.rules.attention_ops import (
    Operands,
    as_heads,
    joined_heads,
    multi_head_operands,
    padding_bias,
    self_attention_operands,
)
from flowrt.passes.rules.cleanup import merge_duplicates
from flowrt_kernels.dtypes import BOOL, FLOAT16, FLOAT32, INT64
from flowrt_kernels.ops.internal.cached_attention import GUARD_ALL, UNGUARDED

CACHED = "flowrt.CachedAttention"


@rule("Attention")
def cache_standard_attention(graph: Graph, node: Node) -> Proposal:
    """For what `standardize_attention` leaves: a cache, grouped heads, a window or a cap."""
    get, (mask, past_k, past_v, lengths) = node.attribute, map(node.input, range(3, 7))
    left, right, is_bool = get("left_window_size"), get("right_window_size"), _is(graph, mask, BOOL)
    if any(node.outputs[3:]) or get("softmax_precision") not in (None, 1):
        return Declined("it gives its scores, or has a precision of its own")
    if not all_float32(graph, [*node.inputs[:3], past_k, past_v, "" if is_bool else mask]):
        return None
    if (
        min(left, right) < -1
        or bool(past_k) != bool(past_v)
        or (lengths and not _is(graph, lengths, INT64))
    ):
        return None
    new, counts = Builder(graph, node), (get("q_num_heads"), *[get("kv_num_heads")] * 2)
    q, k, v = (
        as_heads(new, x, graph.spec(x).shape, n) for x, n in zip(node.inputs, counts, strict=False)
    )
    if q is None or k is None or v is None or (mask and graph.spec(mask).rank is None):
        return Declined("the shapes of its inputs are not known")
    if is_bool:
        mask = new.add("Where", mask, new.constant(0, FLOAT32), new.constant(-math.inf, FLOAT32))
    options = {"left": left, "right": 0 if get("is_causal") else right, "softcap": get("softcap")}
    heads, rest = Operands(q, k, v), (mask, past_k, past_v, lengths)
    y, *presents = _attend(new, heads, rest, get("scale"), short_bias=1, **options)
    result = joined_heads(new, y, heads) if graph.spec(node.inputs[0]).rank == 3 else y
    return new.replace([node], *[result, *presents, ""][: len(node.outputs)], main=y)


@rule("com.microsoft.MultiHeadAttention")
def cache_multi_head_attention(graph: Graph, node: Node) -> Proposal:
    past = node.input(6), node.input(7)
    if any(node.inputs[8:]) or any(node.outputs[3:]) or any(past) != all(past):
        return None
    new = Builder(graph, node)
    heads = multi_head_operands(graph, new, node) if all_float32(graph, past) else None
    bias = heads and _vendor_bias(graph, new, node, node.input(4), node.input(5))
    if heads is None or bias is None:
        return None
    causal = node.attribute("unidirectional")
    if causal and heads.q.length != heads.k.length:
        return Declined("a lone query would see later keys")
    scale = node.attribute("scale") or None
    y, *presents = _attend(new, heads, (bias, *past), scale, right=0 if causal else -1)
    results = joined_heads(new, y, heads), *presents, ""
    return new.replace([node], *results[: len(node.outputs)], main=y)


@rule("com.microsoft.Attention", "com.microsoft.QAttention")
def cache_self_attention(graph: Graph, node: Node) -> Proposal:
    """Their cache stacks keys on values, so a Concat extends it, and attention only reads it."""
    quantized, get = node.operator.name == "QAttention", node.attribute
    mask, past, added = (
        (node.input(5), node.input(8), "") if quantized else map(node.input, (3, 4, 5))
    )
    if get("do_rotary") or get("past_present_share_buffer") or not all_float32(graph, [past]):
        return None
    new = Builder(graph, node)
    heads = self_attention_operands(graph, new, node)
    bias = heads and _vendor_bias(graph, new, node, mask, added)
    if heads is None or bias is None or heads.k.width != heads.v.width:
        return None
    first = new.ints([0])
    present = new.add("Concat", *(new.add("Unsqueeze", x.value, first) for x in heads[1:]), axis=0)
    present = new.add("Concat", past, present, axis=3) if past else present
    halves = new.add_many("Split", 2, present, new.ints([1, 1]))
    k, v = (
        replace(x, value=new.add("Squeeze", half, first))
        for x, half in zip(heads[1:], halves, strict=True)
    )
    batch, length = (new.add("Shape", k.value, start=axis, end=axis + 1) for axis in (0, 2))
    rest = bias, "", "", new.add("Expand", length, batch)
    right = 0 if get("unidirectional") else -1
    y, *_ = _attend(new, Operands(heads.q, k, v), rest, get("scale") or None, right=right)
    results = joined_heads(new, y, heads), present
    return new.replace([node], *results[: len(node.outputs)], main=y)


def _vendor_bias(graph: Graph, new: Builder, node: Node, mask: str, added: str) -> str | None:
    """ONNX Runtime's two masks as one bias, or None if either has an unusual form."""
    filler, spec = node.attribute("mask_filter_value"), graph.spec(mask)
    if added and not (_is(graph, added, FLOAT32) and graph.spec(added).rank == 4):
        return None
    if not mask:
        return added
    if spec.dtype != np.int32 or spec.rank not in (2, 3) or not math.isfinite(filler):
        return None
    spread = new.add("Unsqueeze", mask, new.ints([1, 2] if spec.rank == 2 else [1]))
    return padding_bias(
        new, new.add("LessOrEqual", spread, new.constant(0, np.int32)), filler, added
    )


def _attend(
    new: Builder, heads: Operands, rest: tuple[str, ...], scale: float | None, **options: Any
) -> tuple[str, ...]:
    scale = 1 / math.sqrt(heads.q.width) if scale is None else scale
    return new.add_many(CACHED, 3, *(x.value for x in heads), *rest, scale=scale, **options)


def _is(graph: Graph, value: str, dtype: np.dtype[Any]) -> bool:
    found = graph.spec(value).dtype
    return found is not None and found == dtype


@rule("flowrt.Attention", "flowrt.GuardedAttention")
def fuse_cache(graph: Graph, node: Node) -> Proposal:
    """Attention to `Concat(past, new)`, whose heads transformers' `repeat_kv` may have repeated."""
    keys, values = (_extension(graph, value, node) for value in node.inputs[1:3])
    if keys is None or values is None:
        return None
    q, k, v = (graph.spec(x).shape or () for x in (node.inputs[0], *keys.outputs, *values.outputs))
    repeated = {(graph.spec(x).shape or ())[:2] for x in node.inputs[1:3]}
    if len(q) != 4 or k[:2] != v[:2] or repeated not in ({q[:2]}, {(q[0], 1)}):
        return Declined("q, k and v may broadcast")
    if node.input(3) and graph.spec(node.input(3)).rank is None:
        return None
    (past_k, new_k), (past_v, new_v), new = keys.inputs, values.inputs, Builder(graph, node)
    guard = GUARD_ALL if node.op == "flowrt.GuardedAttention" else UNGUARDED
    inputs = node.inputs[0], new_k, new_v, node.input(3), past_k, past_v
    new.add_many(CACHED, 3, *inputs, scale=node.attribute("scale"), guard=guard)
    outputs = *node.outputs, *keys.outputs, *values.outputs
    return Replace([keys, values, node], [replace(new.nodes[0], name=node.name, outputs=outputs)])


def _extension(graph: Graph, value: str, reader: Node) -> Node | None:
    """The Concat behind `value`, if nothing but attention and the caller needs what it gives."""
    chain = [*_repetition(graph, value), reader]
    concat = producer(graph, chain[0].inputs[0] if chain[1:] else value, "Concat")
    if concat is None or len(concat.inputs) != 2 or concat.attribute("axis") not in (2, -2):
        return None
    if any(graph.spec(x).rank != 4 for x in (*concat.inputs, *concat.outputs)):
        return None
    others = [n for n in graph.consumers(concat.outputs[0]) if n is not chain[0]]
    only_returned = all(is_op(n, "Cast") and not graph.consumers(n.outputs[0]) for n in others)
    is_cache = bool(others) or concat.outputs[0] in graph.outputs
    return concat if is_cache and only_returned and reader.reads.count(value) == 1 else None


def _repetition(graph: Graph, value: str) -> list[Node]:
    """The three nodes that repeat each head, if they give `value` and nothing else reads them."""
    merge = producer(graph, value, "Reshape")
    expand = producer(graph, merge.inputs[0], "Expand") if merge else None
    lift = producer(graph, expand.inputs[0], "Unsqueeze", "Reshape") if expand else None
    if merge is None or expand is None or lift is None:
        return []
    nodes = [lift, expand, merge]
    shapes = [graph.spec(x).shape for x in (lift.inputs[0], *(n.outputs[0] for n in nodes))]
    match shapes:
        case [(batch, int(heads), length, width), lifted, (_, _, int(group), _, _) as spread, last]:
            fits = (lifted, spread, last) == (
                (batch, heads, 1, length, width),
                (batch, heads, group, length, width),
                (batch, heads * group, length, width),
            )
            if fits and group and all(graph.consumer_count(n.outputs[0]) == 1 for n in nodes):
                return nodes
    return []


@rule(CACHED)
def keep_cache_float16(graph: Graph, node: Node) -> Proposal:
    """Take away the Casts that `widen_float16` has put round a cache."""
    has_past = bool(node.input(4))
    first = 4 if has_past else 1  # Without a past, the keys and values are the whole cache.
    widened = [producer(graph, value, "Cast") for value in node.inputs[first : first + 2]]
    caches = [cast.inputs[0] for cast in widened if cast and _is(graph, cast.inputs[0], FLOAT16)]
    used = [value for value in node.outputs[1:] if graph.is_used(value)]
    casts = [sole_consumer(graph, value, "Cast") for value in used]
    narrowed = {c.inputs[0]: c for c in casts if c and _is(graph, c.outputs[0], FLOAT16)}
    if len(caches) != 2 or len(narrowed) != len(used):
        return None
    # New tokens are rounded as they join a float16 past. If the model has Casts of its own, it
    # attends to them unrounded.
    if has_past and any(cast and set(cast.origins) - set(node.origins) for cast in widened):
        return Declined("the model itself widens its cache")
    inputs = *node.inputs[:first], *caches, *node.inputs[first + 2 :]
    presents = [narrowed[x].outputs[0] if x in narrowed else "" for x in node.outputs[1:]]
    kept = replace(node, inputs=inputs, outputs=(node.outputs[0], *presents))
    return Replace([node, *narrowed.values()], [kept])


# Each layer's rule makes a bias of the same mask.
_share_masks = replace(merge_duplicates, roots=frozenset({"LessOrEqual", "Unsqueeze", "Where"}))

TRANSLATIONS = (
    cache_standard_attention,
    cache_multi_head_attention,
    cache_self_attention,
    _share_masks,
)

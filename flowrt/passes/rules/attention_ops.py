"""Turn the operators that hold a whole attention layer into `flowrt.Attention`.

Only their basic forms: float32, no cache, and a key head for each query head or one for all.
Masks become a bias, in nodes that `merge_duplicates` then shares between the layers.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flowrt.graph import Graph, Node
from flowrt.passes.matching import all_float32, is_float32
from flowrt.passes.proposal import Builder, Declined, Proposal, literal, plus, rule
from flowrt.passes.rules.attention import weighted_by_zero
from flowrt_kernels.dtypes import BOOL
from flowrt_kernels.sizes import Dim, Shape

_SWAP_HEADS_AND_TOKENS = (0, 2, 1, 3)
_MISFIT = Declined("the shapes of q, k and v are not known to fit")


@dataclass(frozen=True)
class Heads:
    """A value of shape [batch, count, length, width]."""

    value: str
    batch: Dim
    count: int
    length: Dim
    width: int


class Operands(NamedTuple):
    q: Heads
    k: Heads
    v: Heads


@rule("Attention")
def standardize_attention(graph: Graph, node: Node) -> Proposal:
    get, mask = node.attribute, node.input(3)
    windowed = (get("left_window_size"), get("right_window_size")) != (-1, -1)
    if (
        any(node.inputs[4:])
        or windowed
        or get("softcap")
        or get("softmax_precision") not in (None, 1)
    ):
        return Declined("it has a cache, a window, a cap or a precision of its own")
    floats = node.inputs[:3] if graph.spec(mask).dtype == BOOL else node.reads
    if not all_float32(graph, floats) or (mask and graph.spec(mask).rank not in (1, 2, 3, 4)):
        return None
    new = Builder(graph, node)
    counts = get("q_num_heads"), get("kv_num_heads"), get("kv_num_heads")
    parts = zip(node.inputs, counts, strict=False)
    heads = _fitting(*(as_heads(new, x, graph.spec(x).shape, count) for x, count in parts))
    if heads is None:
        return _MISFIT
    bias = mask and _mask_as_bias(graph, new, mask, heads.k)
    if get("is_causal"):
        bias = plus(new, bias, _causal_bias(new, heads))
    fused = _attend(new, heads, bias, get("scale"))
    y = _zero_masked_rows(new, fused, bias, heads.v) if mask else fused
    y = joined_heads(new, y, heads) if graph.spec(node.inputs[0]).rank == 3 else y
    return new.replace([node], y, *[""] * len(node.outputs[1:]), main=fused)


@rule("com.microsoft.Attention", "com.microsoft.QAttention")
def standardize_self_attention(graph: Graph, node: Node) -> Proposal:
    """For the operators that compute their own query, key and value projections."""
    new, quantized = Builder(graph, node), node.operator.name == "QAttention"
    mask, past, added = (
        (node.input(5), node.input(8), "") if quantized else map(node.input, (3, 4, 5))
    )
    heads = None if past else self_attention_operands(graph, new, node)
    return heads and _encoder_attention(graph, new, node, heads, mask, added)


def self_attention_operands(graph: Graph, new: Builder, node: Node) -> Operands | None:
    if node.operator.name == "QAttention":
        x, w, bias, x_scale, w_scale, _, x_zero, w_zero = map(node.input, range(8))
        floats = bias, x_scale, w_scale
        operands = x, w, x_scale, w_scale, x_zero, w_zero, bias
        projected = new.add("com.microsoft.MatMulIntegerToFloat", *operands)
    else:
        x, w, bias = map(node.input, range(3))
        floats = x, w, bias
        projected = plus(new, new.add("MatMul", x, w), bias)
    tokens, matrix = graph.spec(x).shape or (), graph.spec(w).static_shape or ()
    if len(tokens) != 3 or len(matrix) != 2 or not all_float32(graph, floats):
        return None
    widths = node.attributes.get("qkv_hidden_sizes") or (matrix[1] // 3,) * 3
    if len(widths) != 3 or sum(widths) != matrix[1] or not _has_length(graph, bias, matrix[1]):
        return None
    parts = zip(new.add_many("Split", 3, projected, new.ints(widths), axis=-1), widths, strict=True)
    count = node.attribute("num_heads")
    return _fitting(*(as_heads(new, part, (*tokens[:2], n), count) for part, n in parts))


@rule("com.microsoft.MultiHeadAttention")
def standardize_multi_head_attention(graph: Graph, node: Node) -> Proposal:
    new = Builder(graph, node)
    heads = None if any(node.inputs[6:]) else multi_head_operands(graph, new, node)
    return heads and _encoder_attention(graph, new, node, heads, node.input(4), node.input(5))


def multi_head_operands(graph: Graph, new: Builder, node: Node) -> Operands | None:
    """Keys and values of rank 4 are a finished cache, so their bias is not added again."""
    q, k, v, bias = map(node.input, range(4))
    shapes, count = [graph.spec(x).shape or () for x in (q, k, v)], node.attribute("num_heads")
    if [*map(len, shapes)] not in ([3, 3, 3], [3, 4, 4]) or not all_float32(graph, node.inputs[:4]):
        return None
    hidden = [shape[-1] * (count if len(shape) == 4 else 1) for shape in shapes]
    widths = [width for width in hidden if isinstance(width, int)]
    if len(widths) != 3 or not _has_length(graph, bias, sum(widths)):
        return None
    biases = new.add_many("Split", 3, bias, new.ints(widths)) if bias else ("", "", "")
    biases = biases if len(shapes[1]) == 3 else (biases[0], "", "")
    parts = zip((q, k, v), biases, shapes, strict=True)
    return _fitting(*(as_heads(new, plus(new, x, b), shape, count) for x, b, shape in parts))


def _encoder_attention(
    graph: Graph, new: Builder, node: Node, heads: Operands, mask: str, added: str
) -> Proposal:
    """The rewrite common to ONNX Runtime's operators, after q, k and v are split into heads."""
    if any(map(node.attributes.get, ("unidirectional", "do_rotary", "past_present_share_buffer"))):
        return Declined("it is a decoder's")
    filler = node.attribute("mask_filter_value")
    if added and not (is_float32(graph, added) and graph.spec(added).rank == 4):
        return None
    bias = added
    if mask:
        padding = _padding(graph, new, mask, heads)
        if padding is None or not math.isfinite(filler):
            return Declined("the mask has an unusual form")
        bias = padding_bias(new, padding, filler, added)
    fused = _attend(new, heads, bias, node.attribute("scale") or None)
    y = _zero_masked_rows(new, fused, bias, heads.v) if added else fused
    return new.replace(
        [node], joined_heads(new, y, heads), *[""] * len(node.outputs[1:]), main=fused
    )


def as_heads(new: Builder, x: str, shape: Shape | None, count: int | None) -> Heads | None:
    match shape:
        case (batch, int(stored), length, int(width)) if width and count in (None, stored):
            return Heads(x, batch, stored, length, width)
        case (batch, length, int(hidden)) if count and 0 < count <= hidden and not hidden % count:
            parted = new.add("Reshape", x, new.ints([0, 0, count, hidden // count]))
            value = new.add("Transpose", parted, perm=_SWAP_HEADS_AND_TOKENS)
            return Heads(value, batch, count, length, hidden // count)
    return None


def _fitting(q: Heads | None, k: Heads | None, v: Heads | None) -> Operands | None:
    """`flowrt.Attention` would broadcast batches and heads that these operators refuse."""
    if q is None or k is None or v is None:
        return None
    fits = q.batch == k.batch == v.batch and k.count == v.count and k.count in (1, q.count)
    return Operands(q, k, v) if fits and q.count and q.width == k.width else None


def _attend(new: Builder, heads: Operands, bias: str, scale: float | None) -> str:
    scale = 1 / math.sqrt(heads.q.width) if scale is None else scale
    return new.add("flowrt.Attention", *(part.value for part in heads), bias, scale=scale)


def joined_heads(new: Builder, y: str, heads: Operands) -> str:
    by_token = new.add("Transpose", y, perm=_SWAP_HEADS_AND_TOKENS)
    return new.add("Reshape", by_token, new.ints([0, 0, heads.q.count * heads.v.width]))


def _mask_as_bias(graph: Graph, new: Builder, mask: str, k: Heads) -> str:
    """Keys past the end of the mask are hidden, even if its length is 1."""
    spec, hidden = graph.spec(mask), literal(new, -math.inf)
    bias = new.add("Where", mask, literal(new, 0), hidden) if spec.dtype == BOOL else mask
    shape = spec.shape or ()
    if shape[-1] == k.length:
        return bias
    missing = new.add("Sub", _length(new, k), new.add("Shape", mask, start=-1))
    after = new.add("Max", missing, new.ints([0]))
    pads = new.add("Concat", new.ints([0] * (2 * len(shape) - 1)), after, axis=0)
    return new.add("Pad", bias, pads, hidden)


def _causal_bias(new: Builder, heads: Operands) -> str:
    queries = new.add("Unsqueeze", _positions(new, heads.q), new.ints([1]))
    is_future = new.add("Greater", _positions(new, heads.k), queries)
    return new.add("Where", is_future, literal(new, -math.inf), literal(new, 0))


def _padding(graph: Graph, new: Builder, mask: str, heads: Operands) -> str | None:
    """True at padding, from each row's length or from zeros and ones."""
    spec, (q, k, _) = graph.spec(mask), heads
    if spec.dtype != np.int32:
        return None
    if spec.shape in ((q.batch,), (3 * q.batch + 2,)):
        if spec.shape != (q.batch,):
            mask = new.add("Slice", mask, new.ints([0]), new.add("Shape", q.value, end=1))
        lengths = new.add("CastLike", mask, new.ints(0))
        lengths = new.add("Unsqueeze", lengths, new.ints([1, 2, 3]))
        return new.add("GreaterOrEqual", _positions(new, k), lengths)
    if spec.shape not in ((q.batch, k.length), (q.batch, q.length, k.length)):
        return None
    spread = new.add("Unsqueeze", mask, new.ints([1, 2] if spec.rank == 2 else [1]))
    return new.add("LessOrEqual", spread, new.constant(0, np.int32))


def padding_bias(new: Builder, padding: str, filler: float, added: str) -> str:
    return plus(new, new.add("Where", padding, literal(new, filler), literal(new, 0)), added)


def _zero_masked_rows(new: Builder, y: str, bias: str, v: Heads) -> str:
    """A query that sees no key has weights of 0, where Softmax gives NaN."""
    peak = new.add("ReduceMax", bias, new.ints([-1]))
    is_blind = new.add("Equal", peak, literal(new, -math.inf))
    return new.add("Where", is_blind, weighted_by_zero(new, v.value), y)


def _length(new: Builder, x: Heads) -> str:
    return new.add("Shape", x.value, start=2, end=3)


def _positions(new: Builder, x: Heads) -> str:
    return new.add("Range", new.ints(0), new.add("Squeeze", _length(new, x)), new.ints(1))


def _has_length(graph: Graph, bias: str, length: int) -> bool:
    return not bias or graph.spec(bias).shape == (length,)

"""Give a decoder a paged cache in place of its past and present tensors.

Every spelling of attention becomes `flowrt.PagedAttention`. A mask that the model computes stays,
as its bias, so sliding windows and relative positions keep their meaning.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from flowrt.backends.cpu.rewrites import cached_attention
from flowrt.backends.cpu.rewrites.attention import fuse_nan_guard
from flowrt.graph import Graph, Node
from flowrt.graph.infer import infer_graph
from flowrt.graph.model import Model
from flowrt.passes import Builder, prune, rewrite
from flowrt.passes.matching import is_op, producer
from flowrt.passes.rules.attention_ops import Heads, Operands, as_heads, joined_heads
from flowrt.passes.rules.shapes import SizeSources
from flowrt.pipelines.generation import names
from flowrt.pipelines.generation.caches import Layer
from flowrt.pipelines.generation.graphs import PAST, add_nodes, as_model
from flowrt_kernels import sizes
from flowrt_kernels.dtypes import FLOAT32, INT64
from flowrt_kernels.specs import Spec

_PAGED, _GROUPED = "flowrt.PagedAttention", "com.microsoft.GroupQueryAttention"
_BIAS = 6


class NotPageable(Exception):
    """Why a decoder must keep its own cache, in a user's words."""


class Paged(NamedTuple):
    model: Model
    layers: list[Layer]
    mixes_lengths: bool
    """Whether sequences of different lengths can share a run."""


def with_pages(model: Model, pasts: list[str]) -> Paged:
    """`model` is simplified, and its first output is the logits."""
    graph, tokens = model.graph.copy(), model.inputs[names.INPUT_IDS].shape or ()
    rewrite(graph, (*cached_attention.TRANSLATIONS, fuse_nan_guard), (cached_attention.fuse_cache,))
    presents = dict(zip(model.outputs, graph.outputs, strict=True))
    added = {
        names.MASK: Spec(INT64, (tokens[0], PAST + tokens[1])),
        names.POSITIONS: Spec(INT64, tokens),
        names.PAGES: Spec(
            FLOAT32, (sizes.symbol("pages", least=1), sizes.symbol("page_size", least=1))
        ),
        names.STARTS: Spec(INT64, tokens[:1]),
        names.TABLES: Spec(INT64, (tokens[0], sizes.symbol("table_length", least=1))),
    }
    for name in [name for name in added if name not in graph.inputs]:
        _add_input(graph, name, added[name])
    layers: list[Layer] = []
    graph.outputs = [graph.outputs[0], names.PAGES]
    for node in graph.ordered():
        first = {_GROUPED: 3, cached_attention.CACHED: 4}.get(node.op)
        caches = [_uncast(graph, node.input(first + i)) for i in (0, 1)] if first else []
        if caches and set(caches) <= set(pasts):
            given = [_uncast(graph, presents[names.present_name(past)]) for past in caches]
            if given != list(node.outputs[1:3]) or any(node.outputs[3:]):
                raise NotPageable(f"the results of {node} are not the model's presents")
            layers.append(_page(graph, node, layers[-1].end if layers else 0, *caches))
    prune(graph)
    _require_replaced(graph, pasts, layers)
    infer_graph(graph)
    mixes_lengths = _mixes_lengths(graph, pasts)
    _remove_pasts(graph, pasts)
    return Paged(as_model(model, graph, [names.LOGITS, names.NEW_PAGES]), layers, mixes_lengths)


def _add_input(graph: Graph, name: str, spec: Spec) -> None:
    if graph.defines(name):
        raise NotPageable(f"it has an inner value named {name!r}")
    graph.inputs.append(name)
    graph.specs[name] = spec


def _uncast(graph: Graph, value: str) -> str:
    """A float16 model's cache is converted on its way in and out."""
    cast = producer(graph, value, "Cast")
    return cast.inputs[0] if cast else value


def _page(graph: Graph, node: Node, offset: int, keys: str, values: str) -> Layer:
    """The graph's last output is the pages so far, which each layer passes on to the next."""
    new, get = Builder(graph, node), node.attribute
    options: dict[str, Any] = {"softcap": get("softcap")}
    if node.op == _GROUPED:
        heads, extra = _grouped_operands(graph, new, node), ("", node.input(11))
        # The window's size counts the query's own token.
        options["left"] = get("local_window_size") - 1 if get("local_window_size") > 0 else -1
        options["right"] = 0 if get("causal") else -1
    else:
        heads, extra = _cached_operands(graph, new, node), (node.input(3), "")
        options |= {"left": get("left"), "right": get("right")}
    if any(graph.spec(value).dtype != FLOAT32 for value in node.inputs[:3] if value):
        raise NotPageable(f"{node} does not compute in float32")
    scale = get("scale") or 1 / math.sqrt(heads.q.width)
    inputs = *(x.value for x in heads), graph.outputs[-1], names.TABLES, names.STARTS, *extra
    y, graph.outputs[-1] = new.add_many(_PAGED, 2, *inputs, scale=scale, offset=offset, **options)
    result = joined_heads(new, y, heads) if node.op == _GROUPED else y
    proposal = new.replace([node], result, *[""] * len(node.outputs[1:]), main=y)
    new.nodes = [replace(each, origins=node.origins) for each in proposal.new]
    graph.remove(node)
    add_nodes(graph, new, node.position)
    return Layer(keys, values, offset, heads.k.count, heads.k.width, heads.v.width)


def _operands(node: Node, parts: Iterable[Heads | None]) -> Operands:
    q, k, v = parts
    if q is None or k is None or v is None or q.count % k.count or not q.length == k.length:
        raise NotPageable(f"the shapes of the queries, keys and values of {node} are not known")
    return Operands(q, k, v)


def _cached_operands(graph: Graph, new: Builder, node: Node) -> Operands:
    bias, keys = (graph.spec(x).shape or () for x in (node.input(3), node.outputs[1]))
    if node.attribute("short_bias") and bias and bias[-1:] != keys[2:3]:
        raise NotPageable(f"the mask of {node} may be shorter than its keys")
    return _operands(node, (as_heads(new, x, graph.spec(x).shape, None) for x in node.inputs[:3]))


def _grouped_operands(graph: Graph, new: Builder, node: Node) -> Operands:
    """GroupQueryAttention's own steps before attention, as nodes."""
    get, (query, key, value) = node.attribute, map(node.input, range(3))
    unusual = get("sliding_window_cache") or get("kv_cache_bit_width") or get("smooth_softmax") == 1
    if unusual or any(map(node.input, (10, 12, 13, 16))):
        raise NotPageable(f"{node} has a bias, a smoothed softmax or a cache of another form")
    counts = [get("num_heads"), get("kv_num_heads"), get("kv_num_heads")]
    parts: list[Heads | None] = [None] * 3
    if key:
        given = zip((query, key, value), counts, strict=True)
        parts = [as_heads(new, x, graph.spec(x).shape, count) for x, count in given]
    elif packed := as_heads(new, query, graph.spec(query).shape, sum(counts)):
        split = new.add_many("Split", 3, packed.value, new.ints(counts), axis=1)
        parts = [replace(packed, value=x, count=n) for x, n in zip(split, counts, strict=True)]
    q, k, v = _operands(node, parts)

    def prepared(heads: Heads, norm: str) -> Heads:
        x = heads.value
        if norm:
            x = new.add("RMSNormalization", x, norm, epsilon=get("qk_norm_epsilon"))
        if get("do_rotary"):
            pairs = (graph.spec(node.input(7)).shape or (None,))[-1]
            if not isinstance(pairs, int):
                raise NotPageable(f"the width that {node} rotates is not known")
            tables = *node.inputs[7:9], node.input(9) or names.POSITIONS
            turn = {"interleaved": get("rotary_interleaved"), "rotary_embedding_dim": 2 * pairs}
            x = new.add("RotaryEmbedding", x, *tables, **turn)
        return replace(heads, value=x)

    return Operands(prepared(q, node.input(14)), prepared(k, node.input(15)), v)


def _require_replaced(graph: Graph, pasts: list[str], layers: list[Layer]) -> None:
    replaced = {past for layer in layers for past in (layer.keys, layer.values)}
    for past in pasts:
        if past not in replaced or any(n.operator.kind != "shape" for n in graph.consumers(past)):
            raise NotPageable(f"what reads its input {past!r} is not a known form of attention")
    for node in graph:
        if lost := [value for value in node.reads if not graph.defines(value)]:
            raise NotPageable(f"{node} reads the cache {lost[0]!r}")


def _mixes_lengths(graph: Graph, pasts: list[str]) -> bool:
    """In a mixed batch, the mask is padded on the left and the past is as long as the longest.

    That suits a bias, which depends on distances, but not positions that come from a length.
    """
    biases = [node.input(_BIAS) for node in graph if node.op == _PAGED]
    by_length = {names.MASK, names.CACHE_POSITION, *pasts}
    return by_length.isdisjoint(_sources(graph, graph.outputs)) and (
        names.POSITIONS not in _sources(graph, biases)
    )


def _sources(graph: Graph, values: Iterable[str]) -> set[str]:
    """What these depend on, other than through a bias or a size that is not the past's."""
    found, pending = set[str](), list(values)
    while pending:
        value = pending.pop()
        dims, node = graph.spec(value).dims, graph.producer(value)
        if value in found or (
            dims and not any(sizes.symbols(PAST) & sizes.symbols(d) for d in dims)
        ):
            continue
        found.add(value)
        if node is not None:
            pending += node.inputs[:_BIAS] if is_op(node, _PAGED) else node.reads
    return found


def _remove_pasts(graph: Graph, pasts: list[str]) -> None:
    """Only their shapes are still read, and those follow from the mask's."""
    graph.inputs = [name for name in graph.inputs if name not in pasts]
    total = sizes.symbol("total_sequence_length", least=1)
    tokens = graph.spec(names.INPUT_IDS).shape or ()
    graph.specs[names.MASK] = replace(graph.spec(names.MASK), shape=(tokens[0], total))
    sources = SizeSources(graph)
    for past in filter(graph.is_used, pasts):
        spec, new = graph.spec(past), Builder(graph, graph.consumers(past)[0])
        dims = tuple(total - tokens[1] if dim == PAST else dim for dim in spec.shape or ())
        if (shape := sources.tensor(new, Spec(INT64, (len(dims),)), dims, [])) is None:
            raise NotPageable(f"the shape of its input {past!r} is not known")
        stand_in = new.add("Expand", new.constant(0, spec.dtype), shape)
        add_nodes(graph, new, 0)
        graph.redirect(past, stand_in)

"""A decoder's attention, its cache and its rotary embedding."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from flowrt.backends.cpu.lowerings.registry import Lowered, Site, lowering
from flowrt_kernels.dtypes import INT64
from flowrt_kernels.ops.quantization.products import INT32
from flowrt_kernels.simd.kernels.decoding.attention import cached_attention
from flowrt_kernels.simd.kernels.decoding.cache import CACHE_TYPES, Cache, checked
from flowrt_kernels.simd.kernels.decoding.extents import counted_extents, whole_extents
from flowrt_kernels.simd.kernels.decoding.masks import Scoring
from flowrt_kernels.simd.kernels.decoding.paged import paged_attention
from flowrt_kernels.simd.kernels.decoding.rotary import rotate
from flowrt_kernels.simd.kernels.decoding.scatter import tensor_scatter
from flowrt_kernels.simd.kernels.movement.copy import copy, reshape
from flowrt_kernels.simd.kernels.statistics.norm import layer_norm
from flowrt_kernels.simd.runtime.growth import Recycler
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import View

_SWAP_HEADS_AND_TOKENS = (0, 2, 1, 3)
_TOKENS = 2


def _takes_any_length(site: Site, pasts: Sequence[int]) -> bool:
    """Whether the pasts come from the caller, and no node here reads the presents."""
    graph = site.graph
    given = all(past in graph.inputs or past in graph.captures for past in site.inputs(*pasts))
    ranked = all(site.spec(index).rank == 4 for index in pasts)
    return given and ranked and not any(map(graph.consumers, filter(None, site.node.outputs[1:])))


def _growing(site: Site, pasts: Sequence[int], bias: int) -> dict[int, int]:
    rank = site.rank(bias) if site.node.input(bias) else 0
    return dict.fromkeys(pasts, _TOKENS) | ({bias: rank - 1} if rank else {})


def _require_cache(site: Site, *indices: int) -> None:
    for index in filter(site.node.input, indices):
        dtype = site.spec(index).dtype
        site.require(
            dtype is not None and dtype in CACHE_TYPES, "its cache is not float32 or float16"
        )


def _split_heads(tape: Tape, x: View, heads: int | None) -> View:
    if x.ndim != 3:
        raise ValueError(f"[batch, length, hidden] is required, got {x}")
    batch, length, hidden = x.shape
    if heads is None or heads < 1 or hidden % heads:
        raise ValueError(f"the number of heads must divide the hidden size {hidden}, got {heads}")
    parted = reshape(tape, x, (batch, length, heads, hidden // heads))
    return parted.transpose(_SWAP_HEADS_AND_TOKENS)


def _merge_heads(tape: Tape, x: View) -> View:
    batch, heads, length, width = x.shape
    return reshape(tape, x.transpose(_SWAP_HEADS_AND_TOKENS), (batch, length, heads * width))


def _lengthened(tape: Tape, past: View | None, new: View, length: Callable[[int], int]) -> View:
    """Room for a cache whose length is known now, as a function of the past's."""
    held = past.shape[_TOKENS] if past and past.ndim == 4 else 0
    return tape.empty((*new.shape[:2], length(held), new.shape[3]), (past or new).dtype)


@lowering("com.microsoft.GroupQueryAttention")
def group_query_attention(site: Site) -> Lowered:
    node, get = site.node, site.node.attribute
    quantized = get("k_quant_type") != "NONE" or get("v_quant_type") != "NONE"
    quantized = quantized or get("kv_cache_bit_width") or any(site.inputs(12, 13))
    site.require(not quantized and not get("sliding_window_cache"), "its cache has another form")
    site.require(not get("qk_output") and not any(node.outputs[3:]), "it also gives its scores")
    site.require(not node.input(16), "it has query_seqlens")
    site.require(all(site.inputs(5, 6)), "it is given no lengths")
    site.require(bool(node.input(1)) == bool(node.input(2)), "it has only one of key and value")
    site.require(bool(node.input(14)) == bool(node.input(15)), "it has only one of its two norms")
    site.require(not get("do_rotary") or all(site.inputs(7, 8)), "it has no angles to rotate by")
    site.require_float32(0, 1, 2, 7, 8, 10, 11, 14, 15)
    site.require_type(INT32, 5, 6)
    site.require_type(INT64, 9)
    _require_cache(site, 3, 4)
    heads, key_heads, window = get("num_heads"), get("kv_num_heads"), get("local_window_size")
    any_length, recyclers = _takes_any_length(site, (3, 4)), (Recycler(), Recycler())

    def cache(tape: Tape, index: int, past: View | None, new: View, bound: View) -> Cache:
        if past and any_length:
            in_place = site.may_overwrite(3 + index)
            present = tape.extended(past, _TOKENS, 0, bound, in_place, recyclers[index])
        else:
            least = np.asarray(bound.buffer.array).item()
            present = _lengthened(tape, past, new, lambda held: max(held, least))
            if past and site.may_overwrite(3 + index) and past.layout == present.layout:
                present = past
        return checked(tape, Cache(present, past, new))

    def launch(tape: Tape, *given: Any) -> list[View]:
        query, key, value, past_k, past_v, last, bound, cos, sin, ids, bias, sinks = given[:12]
        if not any_length:
            bound = tape.own_constant(given[-1])
        if key is None:
            packed = _split_heads(tape, query, heads + 2 * key_heads)
            q, k, v = packed.split(1, [heads, key_heads, key_heads])
        else:
            q = _split_heads(tape, query, heads)
            k, v = (_split_heads(tape, x, key_heads) for x in (key, value))
        if not k.shape == v.shape == (q.shape[0], key_heads, *q.shape[2:]):
            raise ValueError(f"key and value must match the query {query}, got {key} and {value}")
        q, k = (
            _normalized(tape, x, weight, get("qk_norm_epsilon"))
            for x, weight in zip((q, k), given[14:16], strict=True)
        )
        keys, values = cache(tape, 0, past_k, k, bound), cache(tape, 1, past_v, v, bound)
        ids = ids if get("do_rotary") else None
        extents, positions = counted_extents(tape, keys, values, last, bound, ids, bias)
        if get("do_rotary"):
            q, k = (
                rotate(tape, x, cos, sin, positions, get("rotary_interleaved") != 0) for x in (q, k)
            )
            keys = keys._replace(new=k)
        if sinks is None and get("smooth_softmax") == 1:
            sinks = tape.own_constant(np.zeros(heads, np.float32))
        # The window's size counts the query's own token.
        left, right = window - 1 if window > 0 else -1, 0 if get("causal") else -1
        scale = get("scale") or 1 / math.sqrt(q.shape[3] or 1)
        scoring = Scoring(scale, get("softcap"), left, right)
        y = cached_attention(tape, q, keys, values, extents, scoring, bias, sinks)
        return [_merge_heads(tape, y), keys.present, values.present]

    tensors = site.inputs(*range(16))
    if not any_length:
        return Lowered(launch, tensors, site.inputs(6))
    return Lowered(launch, tensors, growing=_growing(site, (3, 4), 10), lengths=site.inputs(6))


def _normalized(tape: Tape, x: View, weight: View | None, epsilon: float) -> View:
    if weight is None:
        return x
    if weight.shape != x.shape[3:]:
        raise ValueError(f"a norm's weight must have shape [{x.shape[3]}], got {weight}")
    by_token = x.transpose(_SWAP_HEADS_AND_TOKENS)
    y = layer_norm(tape, by_token, weight, epsilon=epsilon, centered=False)
    return y.transpose(_SWAP_HEADS_AND_TOKENS)


@lowering("flowrt.CachedAttention")
def attention_with_cache(site: Site) -> Lowered:
    get = site.node.attribute
    scoring = Scoring(*map(get, Scoring._fields))
    any_length, recyclers = _takes_any_length(site, (4, 5)), (Recycler(), Recycler())

    def cache(tape: Tape, past: View | None, new: View, recycler: Recycler) -> Cache:
        if past is None:
            return checked(tape, Cache(new))
        added = new.shape[_TOKENS]
        if any_length:
            present = tape.extended(past, _TOKENS, added, None, False, recycler)
        else:
            present = _lengthened(tape, past, new, lambda held: held + added)
        return checked(tape, Cache(present, past, new))

    def launch(tape: Tape, q: View, k: View, v: View, *optional: View | None) -> list[View]:
        bias, past_k, past_v, lengths = optional
        keys, values = cache(tape, past_k, k, recyclers[0]), cache(tape, past_v, v, recyclers[1])
        extents = whole_extents(
            tape, q.shape[_TOKENS], keys, values, lengths, bias, get("short_bias")
        )
        y = cached_attention(tape, q, keys, values, extents, scoring, bias)
        return [y, keys.present, values.present]

    growing = _growing(site, (4, 5), 3) if any_length else {}
    return Lowered(launch, site.inputs(*range(7)), growing=growing)


@lowering("flowrt.PagedAttention")
def attention_with_pages(site: Site) -> Lowered:
    site.require_float32(0, 1, 2, 3, 6, 7)
    site.require_type(INT64, 4, 5)
    scoring = Scoring(*map(site.node.attribute, ("scale", "softcap", "left", "right")))
    offset, in_place = site.node.attribute("offset"), site.may_overwrite(3)

    def launch(tape: Tape, q: View, k: View, v: View, given: View, *rest: Any) -> list[View]:
        tables, starts, bias, sinks = rest
        pages = given
        if not in_place:
            copy(tape, given, pages := tape.empty(given.shape))
        y = paged_attention(tape, q, k, v, pages, tables, starts, scoring, bias, sinks, offset)
        return [y, pages]

    return Lowered(launch, site.inputs(*range(8)), growing=_growing(site, (), 6))


@lowering("TensorScatter")
def write_to_cache(site: Site) -> Lowered:
    dtype, mode = site.spec(0).dtype, site.node.attribute("mode")
    site.require(
        dtype is not None and not dtype.hasobject, "its elements are not known to be numbers"
    )
    site.require(mode in ("linear", "circular"), "its mode is unknown")
    site.require_type(INT64, 2)
    axis, in_place = site.node.attribute("axis"), site.may_overwrite(0)
    launch = partial(tensor_scatter, axis=axis, circular=mode == "circular", in_place=in_place)
    return Lowered(launch, site.inputs(0, 1, 2))


@lowering("RotaryEmbedding")
def rotary_embedding(site: Site) -> Lowered:
    get = site.node.attribute
    site.require_float32(0, 1, 2)
    site.require_type(INT64, 3)

    def launch(tape: Tape, x: View, cos: View, sin: View, positions: View | None) -> View:
        heads = x if x.ndim == 4 else _split_heads(tape, x, get("num_heads"))
        width = get("rotary_embedding_dim") or heads.shape[3]
        if not cos.shape or 2 * cos.shape[-1] != width or (positions and positions.ndim != 2):
            raise ValueError(f"each token needs half of {width} angles, got {cos} at {positions}")
        y = rotate(tape, heads, cos, sin, positions, get("interleaved") != 0)
        return y if x.ndim == 4 else _merge_heads(tape, y)

    return Lowered(launch, site.inputs(0, 1, 2, 3), kind=site.kind)


@lowering("com.microsoft.RotaryEmbedding")
def microsoft_rotary_embedding(site: Site) -> Lowered:
    get, count = site.node.attribute, site.node.attribute("num_heads")
    site.require_float32(0, 2, 3)
    site.require_type(INT64, 1)
    site.require(not get("is_packed_batching") and get("scale") == 1, "it is packed or scaled")
    site.require(site.rank(2) == site.rank(3) == 2, "its caches are not matrices")
    site.require(
        count or not get("rotary_embedding_dim") or site.rank(0) == 4, "it has no num_heads"
    )

    def launch(tape: Tape, x: View, positions: View, cos: View, sin: View) -> View:
        width = get("rotary_embedding_dim") or 2 * cos.shape[-1]
        if width % 2 or not 0 < width <= 2 * cos.shape[-1]:
            raise ValueError(f"the rotated width must be even and fit {cos}, got {width}")
        heads = x if x.ndim == 4 else _split_heads(tape, x, count or x.shape[-1] // width)
        if positions.ndim < 2:
            positions = reshape(tape, positions, ())
        cos, sin = (table.slice(1, 0, width // 2) for table in (cos, sin))
        y = rotate(tape, heads, cos, sin, positions, get("interleaved") != 0)
        return y if x.ndim == 4 else _merge_heads(tape, y)

    return Lowered(launch, site.inputs(0, 1, 2, 3), kind=site.kind)

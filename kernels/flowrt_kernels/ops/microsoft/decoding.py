"""The attention operators of exported language models: GroupQueryAttention, RotaryEmbedding."""

from __future__ import annotations

import numpy as np

from flowrt_kernels import sizes
from flowrt_kernels.dtypes import FLOAT32, Array
from flowrt_kernels.ops.attention import core as core
from flowrt_kernels.ops.attention.rotary import rotate, rows_at
from flowrt_kernels.ops.common import flop_rules
from flowrt_kernels.ops.common.operands import require_shape, scalar
from flowrt_kernels.ops.common.precision import narrow, widen
from flowrt_kernels.ops.common.shape_rules import like_input
from flowrt_kernels.ops.microsoft.domain import microsoft_op, refuse
from flowrt_kernels.ops.statistics.normalization import rms_normalization
from flowrt_kernels.registry import Call
from flowrt_kernels.specs import Spec


def _angles(
    cos_cache: Array | None, sin_cache: Array | None, positions: Array
) -> tuple[Array, Array]:
    if cos_cache is None or sin_cache is None:
        raise ValueError("rotating needs cos_cache and sin_cache")
    return rows_at(cos_cache, positions, "cos_cache"), rows_at(sin_cache, positions, "sin_cache")


@microsoft_op("RotaryEmbedding", infer=like_input)
def rotary_embedding(
    x: Array,
    position_ids: Array,
    cos_cache: Array,
    sin_cache: Array,
    /,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Array:
    """If `position_ids` has one element, it is the position of the first token."""
    refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    if rotary_embedding_dim and not num_heads and x.ndim == 3:
        raise ValueError("rotary_embedding_dim needs num_heads")
    width = rotary_embedding_dim or 2 * cos_cache.shape[-1]
    heads = x if x.ndim == 4 else core.split_heads(x, num_heads or x.shape[-1] // width)
    if position_ids.ndim < 2:
        position_ids = scalar(position_ids, "position_ids") + np.arange(heads.shape[2])[None]
    cos, sin = (table[..., : width // 2] for table in _angles(cos_cache, sin_cache, position_ids))
    y = rotate(heads, cos, sin, interleaved=interleaved, width=width)
    return y if x.ndim == 4 else core.merge_heads(y)


def _infer_group_query(call: Call) -> list[Spec]:
    heads, key_heads = call.attributes["num_heads"], call.attributes["kv_num_heads"]
    batch, length, hidden = core.dims_of(call[0], 3)
    width = hidden // (heads if call.optional(1) else heads + 2 * key_heads)
    cache = (batch, key_heads, sizes.unknown(), width)
    shapes = (batch, length, heads * width), cache, cache, (batch, heads, length, sizes.unknown())
    typed = call[0], call.optional(3) or call[0], call.optional(4) or call[0], call[0]
    return [Spec(like.dtype, shape) for like, shape in zip(typed, shapes, strict=True)]


def _split_projections(
    query: Array, key: Array | None, value: Array | None, heads: int, key_heads: int
) -> list[Array]:
    if key is None and value is None:
        packed = core.split_heads(query, heads + 2 * key_heads)
        return np.split(packed, [heads, heads + key_heads], axis=1)
    if key is None or value is None:
        raise ValueError("key and value must be given together")
    q = core.split_heads(query, heads)
    for name, x in (("key", key), ("value", value)):
        require_shape(x, name, (*query.shape[:2], key_heads * q.shape[3]))
    return [q, core.split_heads(key, key_heads), core.split_heads(value, key_heads)]


def _normalize_heads(x: Array, weight: Array | None, epsilon: float) -> Array:
    if weight is None:
        raise ValueError("q_norm_weight and k_norm_weight must be given together")
    require_shape(weight, "a norm's weight", x.shape[-1:])
    return narrow(rms_normalization(x, weight, epsilon=epsilon), x.dtype)


def _cached_counts(totals: Array, valid: Array | None, length: int, bound: int) -> Array:
    """How many tokens each row had before this step. A first prompt may be padded on the right."""
    if totals.min(initial=1) < 1 or totals.max(initial=0) > bound or length > bound:
        raise ValueError(
            f"seqlens_k + 1 must be from 1 to total_sequence_length, which is {bound} and must "
            f"cover the {length} new tokens, got {totals.tolist()}"
        )
    most = np.minimum(totals, length)
    if valid is not None:
        require_shape(valid, "query_seqlens", totals.shape)
        if ((valid < 0) | (valid > most)).any():
            raise ValueError(
                f"query_seqlens must be from 0 to {most.tolist()}, got {valid.tolist()}"
            )
    counts: Array = totals - (most if valid is None else valid)
    return counts


def _appended(past: Array | None, new: Array, cached: Array, bound: int, overwrite: bool) -> Array:
    """Each row's cached tokens and then its new ones, in a buffer no shorter than the past one."""
    batch, heads, length, width = new.shape
    past = new[:, :, :0] if past is None else past
    held = past.shape[2] if past.ndim == 4 else 0
    require_shape(past, "the past keys and values", (batch, heads, held, width))
    # A float16 model is computed in float32, but its cache stays as it is.
    if new.dtype not in (past.dtype, widen(past[:0]).dtype):
        raise ValueError(f"the cache must be {new.dtype} like the query, got {past.dtype}")
    if cached.max(initial=0) > held:
        raise ValueError(f"seqlens_k implies {cached.max()} past tokens, but {held} are given")
    in_place = overwrite and held >= bound
    present = past if in_place else np.zeros((batch, heads, max(held, bound), width), past.dtype)
    for row, start in enumerate(cached.tolist()):
        if not in_place:
            present[row, :, :start] = past[row, :, :start]
        present[row, :, start : start + length] = new[row, :, : present.shape[2] - start]
    return present


def _in_use(cache: Array, totals: Array, bound: int) -> Array:
    """Zeros past each row's end, where a stale NaN would survive its weight of zero."""
    stale = core.beyond(totals, bound).swapaxes(2, 3)
    return np.where(stale, 0, cache[:, :, :bound]) if stale.any() else cache[:, :, :bound]


def _sink(head_sink: Array | None, smooth_softmax: int, heads: int) -> Array | None:
    if head_sink is None:
        return np.zeros(heads, FLOAT32) if smooth_softmax == 1 else None
    require_shape(head_sink, "head_sink", (heads,))
    return widen(head_sink)


def _positions(position_ids: Array | None, cached: Array, length: int, first_prompt: bool) -> Array:
    """A first prompt reads only the first of `position_ids`, and counts on from it."""
    if position_ids is not None and not first_prompt:
        return position_ids
    starts = cached if position_ids is None else position_ids.ravel()[:1]
    positions: Array = starts[:, None] + np.arange(length)
    return positions


def _attend(q: Array, k: Array, v: Array, scoring: core.Scoring, qk_output: int) -> list[Array]:
    """The output, and the scores if they were asked for. A masked key's score is zero."""
    stages = {0: None, 1: core.Stage.MASKED, 2: core.Stage.PROBABILITIES}
    if qk_output not in stages:
        raise ValueError(f"qk_output must be 0, 1 or 2, got {qk_output}")
    y, scores = core.attend(q, k, v, scoring, stages[qk_output])
    if scores is None:
        return [core.merge_heads(y)]
    return [core.merge_heads(y), np.where(scores == -np.inf, 0, scores)]


@microsoft_op(
    "GroupQueryAttention",
    infer=_infer_group_query,
    flops=flop_rules.group_query_attention,
    in_place={3: 1, 4: 2},
)
def group_query_attention(
    query: Array,
    key: Array | None = None,
    value: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    seqlens_k: Array | None = None,
    total_sequence_length: Array | None = None,
    cos_cache: Array | None = None,
    sin_cache: Array | None = None,
    position_ids: Array | None = None,
    attention_bias: Array | None = None,
    head_sink: Array | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    q_norm_weight: Array | None = None,
    k_norm_weight: Array | None = None,
    query_seqlens: Array | None = None,
    /,
    *,
    kv_num_heads: int,
    num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    qk_norm_epsilon: float = 1e-6,  # read only with the norm weights
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
    overwrite: tuple[int, ...] = (),
) -> tuple[Array, ...]:
    refuse(
        k_quant_type=k_quant_type != "NONE",
        v_quant_type=v_quant_type != "NONE",
        kv_cache_bit_width=kv_cache_bit_width,
        k_scale=k_scale,
        v_scale=v_scale,
        sliding_window_cache=sliding_window_cache,
    )
    if seqlens_k is None or total_sequence_length is None:
        raise ValueError("seqlens_k and total_sequence_length are required")
    q, k, v = _split_projections(query, key, value, num_heads, kv_num_heads)
    if q_norm_weight is not None or k_norm_weight is not None:
        q = _normalize_heads(q, q_norm_weight, qk_norm_epsilon)
        k = _normalize_heads(k, k_norm_weight, qk_norm_epsilon)
    batch, _, length, _ = q.shape
    require_shape(seqlens_k, "seqlens_k", (batch,), (batch, 1))
    totals, bound = seqlens_k.ravel() + 1, scalar(total_sequence_length, "total_sequence_length")
    cached = _cached_counts(totals, query_seqlens, length, bound)
    if do_rotary:
        first_prompt = length == bound and query_seqlens is None
        positions = _positions(position_ids, cached, length, first_prompt)
        cos, sin = _angles(cos_cache, sin_cache, positions)
        width = 2 * cos.shape[-1]
        q, k = (rotate(x, cos, sin, interleaved=rotary_interleaved, width=width) for x in (q, k))
    keys = _appended(past_key, k, cached, bound, 3 in overwrite)
    values = _appended(past_value, v, cached, bound, 4 in overwrite)
    # The window's size counts the query's own token.
    left = local_window_size - 1 if local_window_size > 0 else -1
    window = core.outside_window(cached, length, bound, left=left, right=0 if causal else -1)
    scoring = core.Scoring(
        scale or None,
        softcap,
        bias=None if attention_bias is None else attention_bias[..., :bound],
        hidden=(window, core.beyond(totals, bound)),
        sink=_sink(head_sink, smooth_softmax, num_heads),
    )
    k, v = _in_use(keys, totals, bound), _in_use(values, totals, bound)
    y, *scores = _attend(widen(q), k, v, scoring, qk_output)
    return narrow(y, query.dtype), keys, values, *(narrow(x, query.dtype) for x in scores)

"""The standard's softmax attention operators: Attention, and the preview's FlexAttention."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from flowrt_kernels.dtypes import FLOAT32, Array, DType, from_code
from flowrt_kernels.ops.attention import core as core
from flowrt_kernels.ops.common import flop_rules
from flowrt_kernels.ops.common.operands import require_shape
from flowrt_kernels.ops.common.precision import is_float, narrow, widen
from flowrt_kernels.ops.common.row_rules import given, leading, rank_of
from flowrt_kernels.registry import BatchAxis, Body, Call, op
from flowrt_kernels.sizes import Shape
from flowrt_kernels.specs import Spec, describe


def _head_dims(spec: Spec, heads: int | None) -> Shape:
    if spec.rank != 3:
        return core.dims_of(spec, 4)
    if heads is None or heads < 1:
        raise ValueError("inputs of rank 3 need positive q_num_heads and kv_num_heads")
    batch, length, hidden = core.dims_of(spec, 3)
    return batch, heads, length, hidden // heads


def _infer_attention(call: Call) -> list[Spec]:
    query, key, value, given = call[0], call[1], call[2], call.attributes
    batch, heads, queries, _ = _head_dims(query, given["q_num_heads"])
    _, key_heads, keys, key_width = _head_dims(key, given["kv_num_heads"])
    value_width = _head_dims(value, given["kv_num_heads"])[3]
    if (past := call.optional(4)) is not None:
        keys += core.dims_of(past, 4)[2]
    shapes: dict[int | None, Shape] = {
        3: (batch, queries, heads * value_width),
        4: (batch, heads, queries, value_width),
    }
    return [
        Spec(query.dtype, shapes.get(query.rank)),
        Spec(key.dtype, (batch, key_heads, keys, key_width)),
        Spec(value.dtype, (batch, key_heads, keys, value_width)),
        Spec(query.dtype, (batch, heads, queries, keys)),
    ]


def _as_heads(x: Array, heads: int | None) -> Array:
    if x.ndim != 4:
        _head_dims(Spec(x.dtype, x.shape), heads)
        return core.split_heads(x, heads)
    if heads not in (None, x.shape[1]):
        raise ValueError(f"{heads} heads are declared, but {describe(x)} has {x.shape[1]}")
    return x


def _bias(mask: Array | None, outside: Array | None, keys: int) -> Array | None:
    """The additive mask. Keys beyond a short mask are masked, even if its length is 1."""
    hidden, seen = np.float32(-np.inf), np.float32(0)
    window = None if outside is None else np.where(outside, hidden, seen)
    if mask is None:
        return window
    if mask.dtype == bool:
        mask = np.where(mask, seen, hidden)
    mask = widen(mask) if is_float(mask.dtype) else mask.astype(np.float64)
    if mask.ndim and mask.shape[-1] < keys:
        rest = np.full((*mask.shape[:-1], keys - mask.shape[-1]), hidden)
        mask = np.concatenate([mask, rest], axis=-1)
    return mask if window is None else mask + window


def _fully_masked_rows(bias: Array | None) -> Array | None:
    """Queries whose keys are all masked get weights of 0, even where a score is not finite."""
    masked = None if bias is None else np.all(np.atleast_1d(bias) == -np.inf, -1, keepdims=True)
    return masked if masked is not None and masked.any() else None


def _softmax_dtype(code: int) -> DType:
    if code not in (1, 10, 11, 16):
        raise ValueError(f"softmax_precision must be a float type (1, 10, 11 or 16), got {code}")
    return from_code(code)


def _attention_rows(call: Call) -> Iterator[BatchAxis]:
    mask = [index for index in given(call, [3]) if rank_of(call, index) == 4]
    return iter(leading(0, 1, 2, 4, 5, 6, *mask, broadcast=mask)(call))


@op("Attention", since=23, infer=_infer_attention, rows=_attention_rows, flops=flop_rules.attention)
def attention(
    q: Array,
    k: Array,
    v: Array,
    attn_mask: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    nonpad_kv_seqlen: Array | None = None,
    /,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    output_count: int = 1,
) -> tuple[Array | None, ...]:
    if min(left_window_size, right_window_size) < -1:
        raise ValueError(f"window sizes start at -1, got {left_window_size}, {right_window_size}")
    query, new_key = _as_heads(q, q_num_heads), _as_heads(k, kv_num_heads)
    key, value = core.extend_cache(past_key, past_value, new_key, _as_heads(v, kv_num_heads))
    queries, keys = query.shape[2], key.shape[2]
    offset: Array | int = keys - new_key.shape[2]
    padding = None
    if nonpad_kv_seqlen is not None:
        if past_key is not None:
            raise ValueError("nonpad_kv_seqlen cannot be combined with past keys and values")
        require_shape(nonpad_kv_seqlen, "nonpad_kv_seqlen", query.shape[:1])
        offset, padding = nonpad_kv_seqlen - queries, core.beyond(nonpad_kv_seqlen, keys)
    right = 0 if is_causal else right_window_size
    window = core.outside_window(offset, queries, keys, left=left_window_size, right=right)
    bias = _bias(attn_mask, window, keys)
    scoring = core.Scoring(
        scale,
        softcap,
        bias=bias,
        hidden=(padding, _fully_masked_rows(bias)),
        softmax_dtype=None if softmax_precision is None else _softmax_dtype(softmax_precision),
    )
    watch = core.Stage(qk_matmul_output_mode) if output_count > 3 else None
    y, scores = core.attend(query, key, value, scoring, watch)
    return core.merge_heads(y) if q.ndim == 3 else y, key, value, scores


def _flex_dtype(query: DType | None, softmax_precision: int | None) -> DType | None:
    if softmax_precision is not None:
        return _softmax_dtype(softmax_precision)
    return query if query is None or query == np.float64 else FLOAT32


def _infer_flex(call: Call) -> Spec:
    batch, heads, queries, _ = core.dims_of(call[0], 4)
    dtype = _flex_dtype(call[0].dtype, call.attributes["softmax_precision"])
    scores = Spec(dtype, (batch, heads, queries, core.dims_of(call[1], 4)[2]))
    for name in ("score_mod", "prob_mod"):
        if (modifier := call.attributes[name]) is not None:
            modifier(scores)
    return Spec(call[0].dtype, (batch, heads, queries, core.dims_of(call[2], 4)[3]))


def _modified(scores: Array, modifier: Body | None, name: str) -> Array:
    """The scores after `modifier`, as an array that the caller may overwrite."""
    if modifier is None:
        return scores
    results = modifier(scores)
    if [describe(result) for result in results] != [describe(scores)]:
        got = ", ".join(map(describe, results)) or "nothing"
        raise ValueError(f"{name} must give one {describe(scores)}, got {got}")
    return np.array(results[0])


@op("FlexAttention", domain="ai.onnx.preview", infer=_infer_flex, flops=flop_rules.attention)
def flex_attention(
    q: Array,
    k: Array,
    v: Array,
    /,
    *,
    prob_mod: Body | None = None,
    scale: float | None = None,
    score_mod: Body | None = None,
    softmax_precision: int | None = None,
) -> Array:
    scores = core.similarities(widen(q), widen(k), v, scale)
    scores = scores.astype(_flex_dtype(q.dtype, softmax_precision), copy=False)
    weights = core.softmax_in_place(_modified(scores, score_mod, "score_mod"))
    weights = _modified(weights, prob_mod, "prob_mod")
    return narrow(core.grouped_product(widen(weights), v), q.dtype)

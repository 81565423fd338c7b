"""The fused attention of optimized encoders: Attention, QAttention and MultiHeadAttention."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from flowrt_kernels import sizes
from flowrt_kernels.dtypes import Array, DType
from flowrt_kernels.ops.attention import core as core
from flowrt_kernels.ops.common import flop_rules
from flowrt_kernels.ops.common.operands import require_shape
from flowrt_kernels.ops.common.precision import narrow, widen, widened
from flowrt_kernels.ops.common.row_rules import given, leading
from flowrt_kernels.ops.linalg.matrices import matmul
from flowrt_kernels.ops.microsoft.domain import microsoft_op, refuse
from flowrt_kernels.ops.microsoft.fused import with_bias
from flowrt_kernels.ops.microsoft.integer_products import real_product
from flowrt_kernels.ops.quantization.products import matrix_weights
from flowrt_kernels.ops.quantization.quantize import single
from flowrt_kernels.ops.quantization.weight_cache import Once, weights_at
from flowrt_kernels.registry import BatchAxis, Call
from flowrt_kernels.specs import Spec

_MASKED = -10000.0


def _padding(mask: Array, batch: int, queries: int, keys: int) -> Array:
    """True at padding. `mask` holds lengths, or ends followed by starts, or zeros and ones.

    A mask of 3 * batch + 2 holds lengths, and then offsets that only GPU kernels read.
    """
    forms = (batch,), (2 * batch,), (3 * batch + 2,), (batch, keys), (batch, queries, keys)
    require_shape(mask, "the mask", *forms)
    if mask.ndim > 1:
        return mask[:, None, None] <= 0 if mask.ndim == 2 else mask[:, None] <= 0
    padding = core.beyond(mask[:batch], keys)
    return padding | ~core.beyond(mask[batch:], keys) if len(mask) == 2 * batch else padding


def _scoring(
    query: Array,
    key: Array,
    past_length: int,
    mask: Array | None,
    bias: Array | None,
    *,
    scale: float,
    filler: float,
    causal: int,
) -> core.Scoring:
    """Padding only lowers a score by `filler`, so a row that is all padding still attends."""
    batch, queries, keys = len(query), query.shape[2], key.shape[2]
    if mask is not None:
        lowered = np.where(_padding(mask, batch, queries, keys), np.float32(filler), np.float32(0))
        bias = lowered if bias is None else lowered + bias
    right = 0 if causal and queries > 1 else -1
    future = core.outside_window(past_length, queries, keys, right=right)
    return core.Scoring(scale or None, bias=bias, hidden=(future,))


def _qkv_offsets(hidden: int, given: Sequence[int] | None) -> list[int]:
    """The offsets at which Q and K end in a packed QKV projection."""
    widths = given or (hidden // 3,) * 3
    if len(widths) != 3 or min(widths) < 1 or sum(widths) != hidden:
        raise ValueError(f"{hidden} features are not queries, keys and values of {list(widths)}")
    return [widths[0], widths[0] + widths[1]]


def _self_attention(
    parts: Sequence[Array],
    mask: Array | None,
    past: Array | None,
    bias: Array | None,
    *,
    heads: int,
    scale: float,
    filler: float,
    causal: int,
    output_count: int,
) -> tuple[Array, Array | None]:
    query, key, value = (core.split_heads(part, heads) for part in parts)
    if past is not None:
        if past.ndim != 5 or len(past) != 2:
            raise ValueError(f"past must be [2, batch, heads, length, width], got {past.shape}")
        key, value = core.extend_cache(past[0], past[1], key, value)
    past_length = key.shape[2] - query.shape[2]
    scoring = _scoring(
        query, key, past_length, mask, bias, scale=scale, filler=filler, causal=causal
    )
    y, _ = core.attend(query, key, value, scoring)
    return core.merge_heads(y), np.stack([key, value]) if output_count > 1 else None


def _self_attention_specs(call: Call, dtype: DType | None, past: Spec | None) -> list[Spec]:
    batch, length, _ = core.dims_of(call[0], 3)
    heads, widths = call.attributes["num_heads"], call.attributes.get("qkv_hidden_sizes")
    hidden = widths[-1] if widths else core.dims_of(call[1], 2)[1] // 3
    total = length if past is None else length + core.dims_of(past, 5)[3]
    return [
        Spec(dtype, (batch, length, hidden)),
        Spec(dtype, (2, batch, heads, total, hidden // heads)),
    ]


def _packed_rows(call: Call) -> Iterator[BatchAxis]:
    """The cache stacks keys on values, so its batch axis is the second."""
    axes = dict.fromkeys(given(call, [0, 3, 5]), 0) | dict.fromkeys(given(call, [4]), 1)
    yield BatchAxis(axes, (0, 1), broadcast=[5])


@microsoft_op(
    "Attention",
    infer=lambda call: _self_attention_specs(call, call[0].dtype, call.optional(4)),
    rows=_packed_rows,
    flops=flop_rules.self_attention(past=4),
)
@widened
def attention(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    mask_index: Array | None = None,
    past: Array | None = None,
    attention_bias: Array | None = None,
    past_sequence_length: Array | None = None,  # read only with past_present_share_buffer
    /,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = _MASKED,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] | None = None,
    rotary_embedding_dim: int = 0,  # read only with do_rotary
    scale: float = 0.0,
    unidirectional: int = 0,
    output_count: int = 1,
) -> tuple[Array, Array | None]:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    projected = with_bias(matmul(x, weights), bias)
    return _self_attention(
        np.split(projected, _qkv_offsets(projected.shape[-1], qkv_hidden_sizes), axis=-1),
        mask_index,
        past,
        attention_bias,
        heads=num_heads,
        scale=scale,
        filler=mask_filter_value,
        causal=unidirectional,
        output_count=output_count,
    )


@microsoft_op(
    "QAttention",
    infer=lambda call: _self_attention_specs(call, call[2].dtype, call.optional(8)),
    prepared=True,
    flops=flop_rules.self_attention(past=8),
)
@weights_at(1, 7)
def quantized_attention(
    once: Once,
    x: Array,
    weight: Array,
    bias: Array,
    input_scale: Array,
    weight_scale: Array,
    mask_index: Array | None = None,
    input_zero: Array | None = None,
    weight_zero: Array | None = None,
    past: Array | None = None,
    /,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = _MASKED,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
    output_count: int = 1,
) -> tuple[Array | None, ...]:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    weights = once(lambda: matrix_weights(weight, weight_zero))
    scales = single(widen(input_scale), "input_scale") * widen(weight_scale)
    projected = real_product(x, input_zero, weights, scales, bias)
    results = _self_attention(
        np.split(projected, _qkv_offsets(projected.shape[-1], None), axis=-1),
        mask_index,
        None if past is None else widen(past),
        None,
        heads=num_heads,
        scale=scale,
        filler=mask_filter_value,
        causal=unidirectional,
        output_count=output_count,
    )
    return tuple(None if result is None else narrow(result, bias.dtype) for result in results)


def _infer_multi_head(call: Call) -> list[Spec]:
    query, key, value, past = call[0], call.optional(1), call.optional(2), call.optional(6)
    heads, unknown = call.attributes["num_heads"], sizes.unknown
    batch, queries = query.shape[:2] if query.shape else (unknown(), unknown())
    keys, key_width, value_width = _cache_dims(query, key, value, heads)
    if past is not None:
        keys += core.dims_of(past, 4)[2]
    shapes = (
        (batch, queries, heads * value_width),
        (batch, heads, keys, key_width),
        (batch, heads, keys, value_width),
        (batch, heads, queries, keys),
    )
    return [Spec(query.dtype, shape) for shape in shapes]


def _cache_dims(query: Spec, key: Spec | None, value: Spec | None, heads: int) -> sizes.Shape:
    """The number of new keys, their width, and the values' width."""
    if key is None or value is None:
        _, keys, _, _, width = core.dims_of(key or query, 5)
        return keys, width, width
    match key.shape, value.shape:
        case (_, keys, key_hidden), (_, _, value_hidden):
            return keys, key_hidden // heads, value_hidden // heads
        case (_, _, keys, key_width), (_, _, _, value_width):
            return keys, key_width, value_width
    return core.dims_of(None, 3)


def _unpacked(packed: Array, heads: int, count: int) -> list[Array]:
    if packed.ndim != 5 or packed.shape[2:4] != (heads, count):
        wanted = f"[batch, length, {heads}, {count}, width]"
        raise ValueError(f"a packed input must be {wanted}, got {list(packed.shape)}")
    batch, length, _, _, width = packed.shape
    return [packed[:, :, :, at].reshape(batch, length, heads * width) for at in range(count)]


def _heads_of(
    query: Array, key: Array | None, value: Array | None, bias: Array | None, heads: int
) -> list[Array]:
    """Keys and values of rank 4 are a finished cache, so their bias is not added again."""
    if key is None:
        parts = _unpacked(query, heads, 3)
    else:
        parts = [query, *_unpacked(key, heads, 2)] if value is None else [query, key, value]
    if any(part.ndim == 4 and part.shape[1] != heads for part in parts):
        raise ValueError(f"keys and values of rank 4 must have num_heads, {heads}, on axis 1")
    biases: Sequence[Array | None] = (None, None, None)
    if bias is not None:
        hidden = [part.shape[-1] * (heads if part.ndim == 4 else 1) for part in parts]
        require_shape(bias, "the bias", (sum(hidden),))
        biases = np.split(bias, np.cumsum(hidden[:2]))
    return [
        part if at and part.ndim == 4 else core.split_heads(with_bias(part, biases[at]), heads)
        for at, part in enumerate(parts)
    ]


@microsoft_op(
    "MultiHeadAttention",
    infer=_infer_multi_head,
    rows=leading(0, 1, 2, 4, 5, 6, 7, broadcast=[5]),
    flops=flop_rules.multi_head_attention,
)
@widened
def multi_head_attention(
    query: Array,
    key: Array | None = None,
    value: Array | None = None,
    bias: Array | None = None,
    key_padding_mask: Array | None = None,
    attention_bias: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    past_sequence_length: Array | None = None,
    cache_indirection: Array | None = None,
    /,
    *,
    num_heads: int,
    mask_filter_value: float = _MASKED,
    scale: float = 0.0,
    unidirectional: int = 0,
    output_count: int = 1,
) -> tuple[Array | None, ...]:
    refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    q, new_keys, new_values = _heads_of(query, key, value, bias, num_heads)
    k, v = core.extend_cache(past_key, past_value, new_keys, new_values)
    scoring = _scoring(
        q,
        k,
        k.shape[2] - new_keys.shape[2],
        key_padding_mask,
        attention_bias,
        scale=scale,
        filler=mask_filter_value,
        causal=unidirectional,
    )
    y, scores = core.attend(q, k, v, scoring, core.Stage.MASKED if output_count > 3 else None)
    return core.merge_heads(y), k, v, scores

"""LinearAttention and CausalConvWithState: the standard operators, with more layouts."""

from __future__ import annotations

import math

from flowrt_kernels import sizes
from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.attention import linear
from flowrt_kernels.ops.attention.core import dims_of, merge_heads, split_heads
from flowrt_kernels.ops.common import flop_rules
from flowrt_kernels.ops.common.operands import require_choice, require_shape
from flowrt_kernels.ops.common.row_rules import leading
from flowrt_kernels.ops.microsoft.domain import microsoft_op, refuse
from flowrt_kernels.ops.spatial import convolution
from flowrt_kernels.registry import Call
from flowrt_kernels.specs import Spec


def _output_heads(queries: int, states: int) -> int:
    if min(queries, states) < 1 or max(queries, states) % min(queries, states):
        raise ValueError(
            f"one of q_num_heads and kv_num_heads must divide the other, got {queries} and {states}"
        )
    return max(queries, states)


def _infer_linear_attention(call: Call) -> list[Spec]:
    query_heads, heads = call.attributes["q_num_heads"], call.attributes["kv_num_heads"]
    output_heads = _output_heads(query_heads, heads)
    batch, length, hidden = dims_of(call[0], 3)
    value_width = dims_of(call[2], 3)[2] // heads
    state = batch, heads, hidden // query_heads, value_width
    return [
        Spec(call[0].dtype, (batch, length, output_heads * value_width)),
        Spec((call.optional(3) or call[0]).dtype, state),
    ]


def _repeat_heads(x: Array, heads: int, wanted: int) -> Array:
    return x if heads == wanted else merge_heads(split_heads(x, heads).repeat(wanted // heads, 1))


@microsoft_op(
    "LinearAttention",
    infer=_infer_linear_attention,
    rows=leading(0, 1, 2, 3, 4, 5),
    flops=flop_rules.linear_attention,
)
def linear_attention(
    query: Array,
    key: Array,
    value: Array,
    past_state: Array | None = None,
    decay: Array | None = None,
    beta: Array | None = None,
    /,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,  # a hint that may not change the result
    scale: float = 0.0,
    state_window: int = 0,
    update_rule: str = "gated_delta",
) -> tuple[Array, Array]:
    """There are `kv_num_heads` states. Neighbouring ones may share a query head or a key head."""
    refuse(state_window=state_window)
    require_choice("update_rule", update_rule, linear.RULES)
    output_heads = _output_heads(q_num_heads, kv_num_heads)
    batch, _, length, width = split_heads(query, q_num_heads).shape
    key_heads = key.shape[-1] // width if key.ndim and width else 0
    if not key_heads or kv_num_heads % key_heads:
        raise ValueError(
            f"key must have heads of width {width} whose number divides kv_num_heads, "
            f"{kv_num_heads}; got shape {list(key.shape)}"
        )
    require_shape(key, "key", (batch, length, key_heads * width))
    takes_decay, takes_beta = linear.RULES[update_rule]
    y, state, _ = linear.linear_attention(
        _repeat_heads(query, q_num_heads, output_heads),
        _repeat_heads(key, key_heads, kv_num_heads),
        value,
        past_state,
        decay if takes_decay else None,
        beta if takes_beta else None,
        kv_num_heads=kv_num_heads,
        q_num_heads=output_heads,
        scale=scale,
        update_rule=update_rule,
    )
    return y, state


def _infer_causal_conv(call: Call) -> list[Spec]:
    x, w = call[0], call[1]
    if x.shape is None or len(x.shape) < 3:
        return [Spec(x.dtype), Spec(x.dtype)]
    taps = w.shape[-1] if w.shape else sizes.unknown()
    state = list(x.shape)
    state[1 if call.attributes["channels_last"] else -1] = (taps - 1) * call.attributes["dilation"]
    return [Spec(x.dtype, x.shape), Spec(x.dtype, tuple(state))]


def _to_channels_first(x: Array) -> Array:
    return x.reshape(*x.shape[:2], math.prod(x.shape[2:])).swapaxes(1, 2)


@microsoft_op(
    "CausalConvWithState", infer=_infer_causal_conv, rows=leading(0, 3), flops=flop_rules.conv
)
def causal_conv_with_state(
    x: Array,
    w: Array,
    bias: Array | None = None,
    past: Array | None = None,
    /,
    *,
    activation: str = "none",
    channels_last: int = 0,
    dilation: int = 1,
    input_channel_offset: int = 0,
    input_channels: int = 0,
    ndim: int = 1,
    state_channels_last: int = -1,
    state_length: int = 0,
    state_update_capacity: int = 0,
    state_window: int = 0,
    output_count: int = 2,
) -> tuple[Array, ...]:
    """With `channels_last`, the input and the state are [batch, length, channel axes...]."""
    refuse(
        input_channel_offset=input_channel_offset,
        input_channels=input_channels,
        ndim=ndim != 1,
        state_channels_last=state_channels_last not in (-1, channels_last),
        state_length=state_length,
        state_update=output_count > 2,
        state_update_capacity=state_update_capacity,
        state_window=state_window,
    )
    require_choice("channels_last", channels_last, (0, 1))
    channels = x.shape[2:]
    if channels_last:
        if not channels or w.ndim != 3:
            raise ValueError("the input must have shape [B, L, C...] and the weights [C, 1, K]")
        require_shape(past, "past_state", (len(x), (w.shape[2] - 1) * dilation, *channels))
        x, past = _to_channels_first(x), None if past is None else _to_channels_first(past)
    results = convolution.causal_conv_with_state(
        x, w, bias, past, activation=activation, dilation=dilation
    )
    if not channels_last:
        return results
    return tuple(y.swapaxes(1, 2).reshape(len(y), y.shape[2], *channels) for y in results)

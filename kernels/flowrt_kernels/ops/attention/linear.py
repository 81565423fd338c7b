"""LinearAttention: each head has a state matrix, which every token decays, updates and reads."""

from __future__ import annotations

import math

import numpy as np

from flowrt_kernels.dtypes import FLOAT32, Array
from flowrt_kernels.ops.attention.core import dims_of, merge_heads, split_heads
from flowrt_kernels.ops.common import flop_rules
from flowrt_kernels.ops.common.operands import require_choice, require_shape
from flowrt_kernels.ops.common.precision import narrow, widen
from flowrt_kernels.ops.common.row_rules import leading
from flowrt_kernels.registry import Call, op
from flowrt_kernels.specs import Spec

# Whether each rule takes a decay, and a beta.
RULES = {
    "linear": (False, False),
    "gated": (True, False),
    "delta": (False, True),
    "gated_delta": (True, True),
}


def _state_heads(queries: int, keys: int, values: int) -> int:
    if min(queries, keys) < 1 or queries % keys:
        raise ValueError(f"q_num_heads must be a multiple of kv_num_heads, got {queries}, {keys}")
    if values and (values < 0 or queries != keys or values % keys):
        raise ValueError(
            "v_num_heads must be a multiple of kv_num_heads, which must then equal q_num_heads, "
            f"got {values}, {keys} and {queries}"
        )
    return values or keys


def _check_rule(rule: str, decay: Array | None, beta: Array | None) -> None:
    require_choice("update_rule", rule, RULES)
    for name, given, needed in zip(("decay", "beta"), (decay, beta), RULES[rule], strict=True):
        if needed != (given is not None):
            raise ValueError(f"update_rule {rule!r} {'needs' if needed else 'takes no'} {name}")


def _infer(call: Call) -> list[Spec]:
    given = call.attributes
    query_heads = given["q_num_heads"]
    heads = _state_heads(query_heads, given["kv_num_heads"], given["v_num_heads"])
    batch, length, hidden = dims_of(call[0], 3)
    value_width = dims_of(call[2], 3)[2] // heads
    state = (heads, hidden // query_heads, value_width)
    state_dtype = (call.optional(3) or call[0]).dtype
    return [
        Spec(call[0].dtype, (batch, length, max(heads, query_heads) * value_width)),
        Spec(state_dtype, (batch, *state)),
        Spec(state_dtype, (batch, length, *state)),
    ]


@op(
    "LinearAttention",
    since=27,
    infer=_infer,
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
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
    output_count: int = 2,
) -> tuple[Array, Array, Array | None]:
    heads = _state_heads(q_num_heads, kv_num_heads, v_num_heads)
    _check_rule(update_rule, decay, beta)
    q, v = split_heads(widen(query), q_num_heads), split_heads(widen(value), heads)
    batch, _, length, width = q.shape
    require_shape(key, "key", (batch, length, kv_num_heads * width))
    require_shape(value, "value", (batch, length, value.shape[2]))
    k = split_heads(widen(key), kv_num_heads)
    if v_num_heads:
        q, k = (x.repeat(heads // kv_num_heads, axis=1) for x in (q, k))
    if decay is not None:
        require_shape(decay, "decay", (batch, length, heads), (batch, length, heads * width))
        decay = split_heads(np.exp(widen(decay)), heads)
    if beta is not None:
        require_shape(beta, "beta", (batch, length, heads), (batch, length, 1))
        beta = split_heads(widen(beta), beta.shape[2])
    state = np.zeros((batch, heads, width, v.shape[3]), FLOAT32)
    if past_state is not None:
        require_shape(past_state, "past_state", state.shape)
        state[...] = past_state
    state_dtype = (query if past_state is None else past_state).dtype
    states = np.empty((batch, length, *state.shape[1:]), state_dtype) if output_count > 2 else None
    y = _recur(state, q, k, v, decay, beta, states) * (scale or 1 / math.sqrt(width))
    return narrow(merge_heads(y), query.dtype), narrow(state, state_dtype), states


def _recur(
    state: Array,
    q: Array,
    k: Array,
    v: Array,
    retention: Array | None,
    beta: Array | None,
    states: Array | None,
) -> Array:
    """Advance `state` through the tokens, and give what the queries read from it."""
    batch, heads, length, value_width = v.shape
    readers = q.reshape(batch, heads, q.shape[1] // heads, length, q.shape[3])
    read = np.empty((*readers.shape[:4], value_width), FLOAT32)
    for t in range(length):
        if retention is not None:
            state *= retention[:, :, t, :, None]
        update = v[:, :, t, None]
        if beta is not None:
            update = beta[:, :, t, None] * (update - k[:, :, t, None] @ state)
        state += k[:, :, t, :, None] * update
        read[:, :, :, t] = readers[:, :, :, t] @ state
        if states is not None:
            states[:, t] = state
    return read.reshape(*q.shape[:3], value_width)

"""The arithmetic that every softmax attention operator shares.

Tensors here are [batch, heads, length, width]. Several query heads may share one key head.
Each stage is rounded to the type of its operands, as in the function that defines Attention;
a caller that wants a single rounding widens them first.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from flowrt_kernels import sizes
from flowrt_kernels.dtypes import Array, DType
from flowrt_kernels.ops.common.elementwise import check_broadcast
from flowrt_kernels.ops.common.operands import require_shape
from flowrt_kernels.ops.common.precision import NARROW_FLOATS, narrow, widen
from flowrt_kernels.ops.common.summation import long_product, plain_sum
from flowrt_kernels.sizes import Shape
from flowrt_kernels.specs import Spec


def dims_of(spec: Spec | None, rank: int) -> Shape:
    """The sizes of a tensor that has this rank on every successful run."""
    if spec is None or spec.shape is None:
        return tuple(sizes.unknown() for _ in range(rank))
    if len(spec.shape) != rank:
        raise ValueError(f"an input of rank {rank} is required, got {spec}")
    return spec.shape


def split_heads(x: Array, heads: int | None) -> Array:
    """From [batch, length, heads * width], as a view."""
    if x.ndim != 3:
        raise ValueError(f"[batch, length, hidden] is required, got shape {list(x.shape)}")
    batch, length, hidden = x.shape
    if heads is None or heads < 1 or hidden % heads:
        raise ValueError(f"the number of heads must divide the hidden size {hidden}, got {heads}")
    return x.reshape(batch, length, heads, hidden // heads).swapaxes(1, 2)


def merge_heads(x: Array) -> Array:
    batch, heads, length, width = x.shape
    return x.swapaxes(1, 2).reshape(batch, length, heads * width)


def extend_cache(
    past_key: Array | None, past_value: Array | None, key: Array, value: Array
) -> tuple[Array, Array]:
    if past_key is None and past_value is None:
        return key, value
    if past_key is None or past_value is None:
        raise ValueError("past keys and past values must be given together")
    length = past_key.shape[2] if past_key.ndim == 4 else 0
    require_shape(past_key, "the past keys", (*key.shape[:2], length, key.shape[3]))
    require_shape(past_value, "the past values", (*value.shape[:2], length, value.shape[3]))
    return np.concatenate([past_key, key], axis=2), np.concatenate([past_value, value], axis=2)


def outside_window(
    offset: Array | int, queries: int, keys: int, *, left: int = -1, right: int = -1
) -> Array | None:
    """A mask of the keys more than `left` before or `right` after each query. -1 is no bound.

    `offset` is the position of the first query, for the whole batch or for each row of it.
    """
    if left < 0 and right < 0:
        return None
    ahead = np.arange(keys) - (np.reshape(offset, (-1, 1, 1, 1)) + np.arange(queries)[:, None])
    outside: Array = (ahead < -left) & (left >= 0) | (ahead > right) & (right >= 0)
    return outside


def beyond(lengths: Array, keys: int) -> Array:
    """A mask of the keys past each batch row's length."""
    return np.arange(keys) >= lengths.reshape(-1, 1, 1, 1)


def grouped_product(a: Array, b: Array) -> Array:
    """MatMul for grouped heads. Heads of `a` are stacked, so that `b` is never repeated."""
    batch, heads, length, inner = a.shape
    stacked = widen(a).reshape(batch, b.shape[1], heads // b.shape[1] * length, inner)
    return narrow(
        long_product(stacked, widen(b)).reshape(batch, heads, length, b.shape[3]), a.dtype
    )


def similarities(query: Array, key: Array, value: Array, scale: float | None) -> Array:
    """The scaled product of each query with each key, as a new array."""
    if not (
        query.ndim == key.ndim == value.ndim == 4
        and key.shape[:3] == value.shape[:3]
        and (query.shape[0], query.shape[3]) == (key.shape[0], key.shape[3])
        and key.shape[1]
        and query.shape[1] % key.shape[1] == 0
    ):
        raise ValueError(
            "queries, keys and values must be [batch, n * heads, queries, width], "
            "[batch, heads, keys, width] and [batch, heads, keys, any], "
            f"got {list(query.shape)}, {list(key.shape)} and {list(value.shape)}"
        )
    if scale is None:
        scale = 1 / math.sqrt(query.shape[3] or 1)
    if query.dtype in NARROW_FLOATS and scale > 0:
        # Scaling each operand by the square root avoids overflow in their product.
        scale = math.sqrt(scale)
        key = key * np.asarray(scale, key.dtype)
    return grouped_product(query * np.asarray(scale, query.dtype), key.swapaxes(2, 3))


def softmax_in_place(scores: Array, sink: Array | None = None) -> Array:
    """A fully masked row becomes zeros. `sink` is an extra score per head, with no value."""
    top = scores.max(-1, keepdims=True, initial=-np.inf)
    if sink is not None:
        top = np.maximum(top, sink[:, None, None])
    top[top == -np.inf] = 0
    scores -= top
    np.exp(scores, out=scores)
    total = plain_sum(widen(scores), (-1,))
    if sink is not None:
        total += np.exp(sink[:, None, None] - top)
    total[total == 0] = 1
    scores /= narrow(total, scores.dtype)
    return scores


class Stage(IntEnum):
    """The stage whose scores are output, numbered as in `qk_matmul_output_mode`."""

    PRODUCT = 0
    CAPPED = 1
    MASKED = 2
    PROBABILITIES = 3


@dataclass(frozen=True)
class Scoring:
    """How scores become probabilities. Masks broadcast to [batch, heads, queries, keys]."""

    scale: float | None = None
    softcap: float = 0.0
    bias: Array | None = None
    hidden: tuple[Array | None, ...] = ()
    """True where a key is masked for a query."""
    sink: Array | None = None
    softmax_dtype: DType | None = None


def attend(
    query: Array, key: Array, value: Array, scoring: Scoring, watch: Stage | None = None
) -> tuple[Array, Array | None]:
    """The attention output, and the scores at the stage `watch`."""
    scores = similarities(query, key, value, scoring.scale)
    watched = scores.copy() if watch is Stage.PRODUCT else None
    if scoring.softcap > 0:
        cap = np.asarray(scoring.softcap, scores.dtype)
        scores = np.tanh(scores / cap) * cap
    if watch is Stage.CAPPED:
        watched = scores.copy()
    _mask(scores, scoring)
    if watch is Stage.MASKED:
        watched = scores.copy()
    if scoring.softmax_dtype is not None:
        scores = narrow(scores, scoring.softmax_dtype)
    weights = narrow(softmax_in_place(scores, scoring.sink), query.dtype)
    return grouped_product(weights, value), weights if watch is Stage.PROBABILITIES else watched


def _mask(scores: Array, scoring: Scoring) -> None:
    if scoring.bias is not None:
        check_broadcast("a mask", scoring.bias.shape, scores.shape)
        scores += narrow(scoring.bias, scores.dtype)
    for hidden in scoring.hidden:
        if hidden is not None:
            check_broadcast("a mask", hidden.shape, scores.shape)
            np.copyto(scores, np.asarray(-np.inf, scores.dtype), where=hidden)

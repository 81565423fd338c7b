"""Rotary position embedding: pairs of a head's features rotate by position-dependent angles."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.attention.core import merge_heads, split_heads
from flowrt_kernels.ops.common.operands import require_shape
from flowrt_kernels.ops.common.precision import widen
from flowrt_kernels.ops.common.row_rules import given, leading
from flowrt_kernels.ops.common.shape_rules import like_input
from flowrt_kernels.registry import BatchAxis, Call, op


def rows_at(table: Array, positions: Array, name: str) -> Array:
    """Rows of a matrix. Unlike in Gather, a negative index is an error."""
    if table.ndim != 2:
        raise ValueError(f"{name} must be a matrix, got shape {list(table.shape)}")
    outside = positions[(positions < 0) | (positions >= len(table))]
    if outside.size:
        raise IndexError(f"index {outside[0]} is out of range for the {len(table)} rows of {name}")
    return table.take(positions, axis=0)


def rotate(x: Array, cos: Array, sin: Array, *, interleaved: int, width: int) -> Array:
    """Turn the first `width` features of [batch, heads, length, features].

    `cos` and `sin` are [batch or 1, length, width / 2].
    """
    batch, _, length, features = x.shape
    if width % 2 or not 0 <= width <= features:
        raise ValueError(f"the rotated width must be even and at most {features}, got {width}")
    half = width // 2
    for table in (cos, sin):
        require_shape(table, "the cosines and sines", (batch, length, half), (1, length, half))
    first = np.s_[..., 0:width:2] if interleaved else np.s_[..., 0:half:1]
    second = np.s_[..., 1:width:2] if interleaved else np.s_[..., half:width:1]
    cos, sin, wide = widen(cos)[:, None], widen(sin)[:, None], widen(x)
    y = np.empty_like(x)
    y[first] = wide[first] * cos - wide[second] * sin
    y[second] = wide[first] * sin + wide[second] * cos
    y[..., width:] = x[..., width:]
    return y


def _rotary_rows(call: Call) -> Iterable[BatchAxis]:
    """Without positions, the caches themselves hold an angle for each token."""
    placed = given(call, [3]) or [1, 2]
    return leading(0, *placed, broadcast=placed)(call)


@op("RotaryEmbedding", since=23, infer=like_input, rows=_rotary_rows)
def rotary_embedding(
    x: Array,
    cos_cache: Array,
    sin_cache: Array,
    position_ids: Array | None = None,
    /,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Array:
    heads = x if x.ndim == 4 else split_heads(x, num_heads)
    if position_ids is not None:
        cos_cache = rows_at(cos_cache, position_ids, "cos_cache")
        sin_cache = rows_at(sin_cache, position_ids, "sin_cache")
    width = rotary_embedding_dim or heads.shape[3]
    y = rotate(heads, cos_cache, sin_cache, interleaved=interleaved, width=width)
    return y if x.ndim == 4 else merge_heads(y)

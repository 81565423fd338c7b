"""Attention, its caches and rotary embeddings. Tensors are [batch, heads, length, width]."""

import math
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from flowrt.backends.torch.lowerings.indexing import safe_indices
from flowrt.backends.torch.lowerings.registry import lowering
from flowrt.backends.torch.run_state import RunState
from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.common.operands import scalar

_SAME_WIDTH_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float | None) -> Tensor:
    """Several query heads may share a key head. A query that sees no key gives zeros."""
    batch, heads, length, width = q.shape
    if bias is not None:
        bias = bias[(None,) * (4 - bias.ndim)].to(q.dtype)
    if heads != k.shape[1] and length == 1 and (bias is None or bias.shape[1] == 1):
        # One token's heads stand in for several tokens, so the cache is not repeated.
        grouped = q.reshape(batch, k.shape[1], heads // k.shape[1], width)
        return _attend(grouped, k, v, bias, scale).reshape(batch, heads, 1, v.shape[3])
    if heads != k.shape[1]:
        k, v = (x.repeat_interleave(heads // k.shape[1], 1) for x in (k, v))
    return functional.scaled_dot_product_attention(q, k, v, bias, scale=scale)


def _split_heads(x: Tensor, heads: int | None) -> Tensor:
    return x if x.ndim == 4 else x.unflatten(2, (heads, x.shape[2] // (heads or 1))).transpose(1, 2)


def _merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def _as_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.full_like(visible, -math.inf, dtype=dtype).masked_fill_(visible, 0)


@lowering("flowrt.GuardedAttention-1")
def guarded_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None, /, *, scale: float
) -> Tensor:
    if not q.shape[:2] == k.shape[:2] == v.shape[:2]:
        leading = torch.broadcast_shapes(q.shape[:2], k.shape[:2], v.shape[:2])
        q, k, v = (x.expand(*leading, -1, -1) for x in (q, k, v))
    return _attend(q, k, v, bias, scale)


@lowering("flowrt.Attention-1")
def portable_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None, /, *, scale: float
) -> Tensor:
    y = guarded_attention(q, k, v, bias, scale=scale)
    # Here a query that sees no key gives NaN, and so does minus infinity times zero.
    return y if bias is None or not bias.numel() else y.add_(bias.amax(-1, True) * 0)


@lowering("Attention-23", floats=True, outputs=3, ignores=["qk_matmul_output_mode"])
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    /,
    *,
    is_causal: int,
    kv_num_heads: int | None,
    q_num_heads: int | None,
    scale: float | None,
) -> tuple[Tensor, ...]:
    query, key, value = map(_split_heads, (q, k, v), (q_num_heads, kv_num_heads, kv_num_heads))
    offset = 0 if past_key is None else past_key.shape[2]
    if past_key is not None or past_value is not None:
        key, value = torch.cat([past_key, key], 2), torch.cat([past_value, value], 2)
    queries, keys = query.shape[2], key.shape[2]
    if mask is not None:
        mask = _as_bias(mask, q.dtype) if mask.dtype == torch.bool else mask.to(q.dtype)
        if mask.ndim and mask.shape[-1] < keys:
            mask = functional.pad(mask, (0, keys - mask.shape[-1]), value=-math.inf)
    if is_causal or lengths is not None:
        end = offset + queries if lengths is None else lengths.view(-1, 1, 1, 1)
        if is_causal:
            end = end + torch.arange(1 - queries, 1, device=q.device)[:, None]
        window = _as_bias(torch.arange(keys, device=q.device) < end, q.dtype)
        mask = window if mask is None else mask + window
    y = _attend(query, key, value.to(q.dtype), mask, scale)
    return _merge_heads(y) if q.ndim == 3 else y, key, value


class _Angles(NamedTuple):
    """For each feature, the factors of itself and of its partner: [batch, 1, length, width]."""

    cos: Tensor
    sin: Tensor
    interleaved: int

    @staticmethod
    def of(cos: Tensor, sin: Tensor, interleaved: int) -> "_Angles":
        axis = -1 if interleaved else -2
        pairs = (torch.stack(pair, axis).flatten(-2)[:, None] for pair in ((cos, cos), (-sin, sin)))
        return _Angles(next(pairs), next(pairs), interleaved)

    def rotate(self, x: Tensor) -> Tensor:
        width = self.cos.shape[-1]
        if width < x.shape[-1]:
            return torch.cat([self.rotate(x[..., :width]), x[..., width:]], -1)
        if self.interleaved:
            partners = x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
        else:
            partners = x.roll(width // 2, -1)
        return (x * self.cos).addcmul_(partners, self.sin)


def _angles_at(
    positions: Tensor, cos: Tensor, sin: Tensor, width: int, interleaved: int, run: RunState
) -> _Angles:
    rows = safe_indices(positions, cos[: len(sin)], 0, run, from_end=False)
    return _Angles.of(cos[rows][..., : width // 2], sin[rows][..., : width // 2], interleaved)


@lowering("RotaryEmbedding-23", floats=True)
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    /,
    *,
    interleaved: int,
    num_heads: int | None,
    rotary_embedding_dim: int,
    run: RunState,
) -> Tensor:
    heads = _split_heads(x, num_heads)
    width = rotary_embedding_dim or heads.shape[3]
    if 2 * cos.shape[-1] != width:
        raise ValueError(f"the cosines and sines must have {width // 2} columns")
    if positions is None:
        angles = _Angles.of(cos, sin, interleaved)
    else:
        angles = run.shared(_angles_at, positions, cos, sin, width, interleaved)
    return angles.rotate(heads) if x.ndim == 4 else _merge_heads(angles.rotate(heads))


@lowering("com.microsoft.RotaryEmbedding-1", floats=True)
def microsoft_rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    /,
    *,
    interleaved: int,
    num_heads: int,
    rotary_embedding_dim: int,
    run: RunState,
) -> Tensor:
    width = rotary_embedding_dim or 2 * cos.shape[-1]
    heads = _split_heads(x, num_heads or x.shape[-1] // width)
    if positions.ndim < 2:  # It is the position of the first token.
        positions = positions.view(1, 1) + torch.arange(heads.shape[2], device=x.device)
    y = run.shared(_angles_at, positions, cos, sin, width, interleaved).rotate(heads)
    return y if x.ndim == 4 else _merge_heads(y)


class _Tokens(NamedTuple):
    """Where one step's tokens go in the cache. All of a decoder's layers share it."""

    places: Tensor
    """[batch, length]"""
    bias: Tensor
    """[batch, 1, length, keys]"""
    cached: Tensor
    """[batch, 1, keys, 1]: -1, which has all bits set, where an earlier token lies, and else 0."""


def _place_tokens(
    last: Tensor, length: int, keys: int, held: int, window: int, dtype: torch.dtype, run: RunState
) -> _Tokens:
    """`last` is each row's last position. A first prompt may be padded on the right."""
    if length > keys:
        raise ValueError(f"total_sequence_length must cover the {length} new tokens, got {keys}")
    most = min(keys, held + length)
    problem = f"seqlens_k + 1 must be from 1 to {most}, which is all that the cache holds, got "
    run.expect(last, 0, most - 1, lambda found: ValueError(f"{problem}{found + 1}"))
    totals = (last.long().view(-1, 1) + 1).clamp_(1, most)
    starts, positions = (totals - length).clamp_(min=0), torch.arange(keys, device=run.device)
    places = starts + positions[:length]
    behind = places[..., None] - positions
    visible = (positions < totals)[:, None] & (behind >= 0)
    if window > 0:
        visible &= behind < window
    cached = -(positions < starts).to(torch.int16)
    return _Tokens(places, _as_bias(visible[:, None], dtype), cached[:, None, :, None])


def _append(
    past: Tensor | None, new: Tensor, tokens: _Tokens, in_place: bool
) -> tuple[Tensor, ...]:
    """The cache with the new tokens, and a tensor of them all to attend to."""
    (batch, heads, _, width), keys = new.shape, tokens.cached.shape[2]
    past = new[:, :, :0] if past is None else past
    if past.shape[:2] != (batch, heads) or past.shape[3:] != (width,):
        raise ValueError(f"the cache must be [{batch}, {heads}, any, {width}]")
    held, index = past.shape[2], tokens.places[:, None, :, None].expand_as(new)
    in_place = in_place and held >= keys
    present = past.new_empty(batch, heads, keys if in_place else max(held, keys), width)
    # Zeros go past each row's end, where a stale NaN would survive its weight of zero. Masking the
    # bits is several times quicker than `where`.
    bits, kept = _SAME_WIDTH_INTEGERS[past.element_size()], min(held, keys)
    old, mask = past[:, :, :kept].view(bits), tokens.cached[:, :, :kept].to(bits)
    torch.bitwise_and(old, mask, out=present[:, :, :kept].view(bits))
    present[:, :, kept:].zero_()
    stored = new.to(past.dtype)
    used = present.scatter_(2, index, stored)[:, :, :keys].to(new.dtype)
    return past.scatter_(2, index, stored) if in_place else present, used


@lowering("com.microsoft.GroupQueryAttention-1", host=[6], floats=True, outputs=3)
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    seqlens_k: Tensor,
    total_sequence_length: Array,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    /,
    *,
    do_rotary: int,
    kv_num_heads: int,
    local_window_size: int,
    num_heads: int,
    overwrite: Collection[int],
    rotary_interleaved: int,
    scale: float,
    run: RunState,
) -> tuple[Tensor, ...]:
    counts = [num_heads, kv_num_heads, kv_num_heads]
    if key is None and value is None:
        q, k, v = _split_heads(query, sum(counts)).split(counts, 1)
    else:
        q, k, v = map(_split_heads, (query, key, value), counts)
    length, keys = q.shape[2], scalar(total_sequence_length, "total_sequence_length")
    if seqlens_k.numel() != len(q):
        raise ValueError(f"seqlens_k must have an entry for each of the {len(q)} rows")
    held = 0 if past_key is None else past_key.shape[2]
    tokens = run.shared(_place_tokens, seqlens_k, length, keys, held, local_window_size, q.dtype)
    if do_rotary:
        if cos is None or sin is None:
            raise ValueError("rotating needs cos_cache and sin_cache")
        positions = tokens.places if position_ids is None else position_ids
        if position_ids is not None and length == keys:  # A first prompt counts on from the first.
            positions = position_ids.flatten()[:1] + tokens.places
        angles = run.shared(_angles_at, positions, cos, sin, 2 * cos.shape[-1], rotary_interleaved)
        q, k = angles.rotate(q), angles.rotate(k)
    present_key, k = _append(past_key, k, tokens, 3 in overwrite)
    present_value, v = _append(past_value, v, tokens, 4 in overwrite)
    bias = tokens.bias if attention_bias is None else tokens.bias + attention_bias[..., :keys]
    return _merge_heads(_attend(q, k, v, bias, scale or None)), present_key, present_value

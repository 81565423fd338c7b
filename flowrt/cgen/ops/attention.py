"""Scaled dot-product attention, and rotary position embedding."""

import math

import numpy as np

from flowrt.cgen.elements import INT32, wide
from flowrt.cgen.emitter import Emitter
from flowrt.cgen.lowering import Op, lowers
from flowrt.cgen.ops.indexing import require_lengths
from flowrt.cgen.ops.reductions import extreme, softmax
from flowrt.cgen.products import matmul
from flowrt.cgen.step import Operand
from flowrt.cgen.tensor import Gathered, Tensor, gathered, positions
from flowrt_kernels.dtypes import BOOL, DType
from flowrt_kernels.ops.common.precision import is_float

# Heads are adjacent in memory, so that merging them afterwards needs no copy.
_BY_TOKEN = (0, 2, 1, 3)


@lowers("flowrt.Attention")
def fused_attention(
    emit: Emitter, op: Op, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None
) -> Tensor:
    scores = emit.empty((*op.shape[:3], k.shape[2]), op.dtype)
    finish = "total * scale" + " + bias" * bool(bias)
    matmul(emit, scores, q, k.swap(), finish, scale=float(op["scale"]), bias=bias or 0)
    weights = softmax(emit, scores, 3, op.dtype)
    return matmul(emit, emit.empty(op.shape, op.dtype, _BY_TOKEN), weights, v)


def _as_heads(x: Tensor, heads: int | None) -> Tensor:
    if x.rank == 4:
        return x
    if not heads:
        raise ValueError("an input of rank 3 needs its number of heads")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).transpose(*_BY_TOKEN)


@lowers("Attention")
def attention(
    emit: Emitter, op: Op, q: Tensor, k: Tensor, v: Tensor, *optional: Tensor | None
) -> list[Tensor]:
    mask, past_key, past_value, lengths = (*optional, *[None] * 4)[:4]
    query = _as_heads(q, op["q_num_heads"])
    key, value = (_as_heads(x, op["kv_num_heads"]) for x in (k, v))
    if bool(past_key) != bool(past_value) or (past_key and lengths):
        raise ValueError("past keys and values go together, and not with nonpad_kv_seqlen")
    if past_key and past_value:
        key, value = emit.concatenate([past_key, key], 2), emit.concatenate([past_value, value], 2)
    dtype, scale, cap = wide(q.dtype), op["scale"], op["softcap"]
    scale = 1 / math.sqrt(query.shape[3] or 1) if scale is None else scale
    product = emit.empty((*query.shape[:3], key.shape[2]), dtype)
    _grouped(emit, product, query, key.swap(), "total * scale", scale=scale)
    capped = emit.map("tanh(x / cap) * cap", dtype, x=product, cap=cap) if cap > 0 else product
    masked = _masked(emit, op, capped, mask, lengths, past_key.shape[2] if past_key else 0)
    weights = _softmax_or_zeros(emit, masked, dtype)
    y = emit.empty((*query.shape[:3], value.shape[3]), q.dtype, _BY_TOKEN if q.rank == 3 else None)
    _grouped(emit, y, weights, value, "total")
    results = [emit.reshape(y.transpose(*_BY_TOKEN), op.shape) if q.rank == 3 else y, key, value]
    if len(op.outputs) > 3:
        watched = (product, capped, masked, weights)[op["qk_matmul_output_mode"]]
        results.append(emit.cast(watched, q.dtype))
    return results


def _grouped(emit: Emitter, y: Tensor, a: Tensor, b: Tensor, finish: str, **more: Operand) -> None:
    """A product in which several heads of `a` share each head of `b`."""
    groups = b.shape[1]
    y, a = (x.reshape(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]) for x in (y, a))
    matmul(emit, y, a, b[:, :, None], finish, **more)


def _masked(
    emit: Emitter, op: Op, scores: Tensor, mask: Tensor | None, lengths: Tensor | None, past: int
) -> Tensor:
    queries, keys = scores.shape[2:]
    operands: dict[str, Operand] = {"key": positions(keys), "query": positions(queries)[:, None]}
    seen, score, ahead = [], "x", f"key - query - {past}"
    if lengths:
        operands["length"], ahead = lengths.unsqueeze(3), f"key - query + {queries}"
        seen.append("key < length")
    left, right = op["left_window_size"], 0 if op["is_causal"] else op["right_window_size"]
    # The length is alone on its side of the comparison, so that no value of it can overflow.
    edge = "length" if lengths else "0"
    seen += [f"{ahead} + {min(left, 2**40)} >= {edge}"] * (left >= 0)
    seen += [f"{ahead} - {min(right, 2**40)} <= {edge}"] * (right >= 0)
    if mask:
        mask = mask if mask.dtype == BOOL or is_float(mask.dtype) else emit.cast(mask, scores.dtype)
        if mask.rank and mask.shape[-1] < keys:
            borders = [(0, 0)] * (mask.rank - 1) + [(0, keys - mask.shape[-1])]
            mask = emit.pad(mask, borders, np.False_ if mask.dtype == BOOL else -math.inf)
        operands["mask"] = mask
        seen.append("mask" if mask.dtype == BOOL else "mask != -INFINITY")
        score = "x" if mask.dtype == BOOL else "x + mask"
    if not seen:
        return scores
    result = emit.empty(scores.shape, scores.dtype)
    emit.assign(result, f"{' && '.join(seen)} ? {score} : -INFINITY", x=scores, **operands)
    return result


def _softmax_or_zeros(emit: Emitter, scores: Tensor, dtype: DType) -> Tensor:
    """A row with no key left becomes zeros."""
    peak = extreme(emit, scores, [3])
    weights = emit.map("peak == -INFINITY ? 0 : exp(x - peak)", dtype, x=scores, peak=peak)
    total = emit.sum([3], "x", dtype, "total == 0 ? 1 : total", x=weights)
    emit.assign(weights, "x / total", x=weights, total=total)
    return weights


@lowers("RotaryEmbedding")
def rotary_embedding(
    emit: Emitter, op: Op, x: Tensor, cos: Tensor, sin: Tensor, position_ids: Tensor | None = None
) -> Tensor:
    result = emit.empty(x.shape, x.dtype)
    source, target = (_as_heads(tensor, op["num_heads"]) for tensor in (x, result))
    width = op["rotary_embedding_dim"] or source.shape[3]
    if width % 2 or not 0 <= width <= source.shape[3]:
        raise ValueError(f"the rotated width must be even and at most {source.shape[3]}")
    tables: list[Tensor | Gathered] = [table[:, None] for table in (cos, sin)]
    if position_ids:
        require_lengths(emit, position_ids, min(cos.shape[0], sin.shape[0]) - 1)
        rows = emit.cast(position_ids, INT32)[:, None, :, None]
        tables = [gathered(table, {0: rows}) for table in (cos, sin)]
    halves = [slice(0, width // 2), slice(width // 2, width)]
    first, second = [slice(0, width, 2), slice(1, width, 2)] if op["interleaved"] else halves
    pairs = {"a": source[..., first], "b": source[..., second]}
    for part, formula in ((first, "a * cosine - b * sine"), (second, "a * sine + b * cosine")):
        emit.assign(target[..., part], formula, **pairs, cosine=tables[0], sine=tables[1])
    emit.assign(target[..., width:], "x", x=source[..., width:])
    return result

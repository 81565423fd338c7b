"""Layer normalization together with the sum that precedes it in a transformer."""

from __future__ import annotations

import numpy as np

from flowrt_kernels.dtypes import FLOAT32, Array, from_code
from flowrt_kernels.ops.attention.core import dims_of
from flowrt_kernels.ops.attention.rotary import rows_at
from flowrt_kernels.ops.common.elementwise import check_broadcast
from flowrt_kernels.ops.common.operands import require_shape
from flowrt_kernels.ops.common.precision import narrow, widen
from flowrt_kernels.ops.common.row_rules import aligned, before_axis, leading
from flowrt_kernels.ops.common.shape_rules import like_input
from flowrt_kernels.ops.microsoft.domain import microsoft_op
from flowrt_kernels.ops.microsoft.fused import with_bias
from flowrt_kernels.ops.microsoft.qlinear import real_values
from flowrt_kernels.ops.quantization.products import INT32
from flowrt_kernels.ops.quantization.weight_cache import Once, weights_at
from flowrt_kernels.ops.statistics.normalization import (
    layer_normalization,
    rms_normalization,
    standardize_from,
    statistic_shape,
)
from flowrt_kernels.registry import Call, op
from flowrt_kernels.specs import Spec


def _infer_simplified(call: Call) -> list[Spec]:
    statistic = statistic_shape(call[0].shape, call.attributes["axis"])
    stash = from_code(call.attributes["stash_type"])
    return [Spec(call[1].dtype, call[0].shape), Spec(stash, statistic)]


@op("SimplifiedLayerNormalization", infer=_infer_simplified, rows=before_axis)
def simplified_layer_normalization(
    x: Array,
    scale: Array,
    /,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    output_count: int = 1,
) -> Array | tuple[Array, Array]:
    """RMSNormalization's forerunner, which ONNX Runtime puts in the default domain."""
    y = rms_normalization(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    if output_count == 1:
        return y
    inverse = standardize_from(widen(x), axis, epsilon, centre=False).inverse
    return y, narrow(inverse, from_code(stash_type))


def _infer_skip(call: Call) -> list[Spec]:
    statistic = Spec(FLOAT32, statistic_shape(call[0].shape, -1))
    return [like_input(call), statistic, statistic, like_input(call)]


def _skip_sum(x: Array, skip: Array, bias: Array | None) -> Array:
    check_broadcast("skip", skip.shape, x.shape)
    return with_bias(widen(x) + widen(skip), None if bias is None else widen(bias))


@microsoft_op("SkipLayerNormalization", infer=_infer_skip, rows=aligned(0, 1, core=1))
def skip_layer_normalization(
    x: Array,
    skip: Array,
    gamma: Array,
    beta: Array | None = None,
    bias: Array | None = None,
    /,
    *,
    epsilon: float = 1e-12,
) -> tuple[Array, ...]:
    total = _skip_sum(x, skip, bias)
    y, mean, inverse = layer_normalization(total, gamma, beta, epsilon=epsilon, output_count=3)
    return narrow(y, x.dtype), mean, inverse, narrow(total, x.dtype)


@microsoft_op("SkipSimplifiedLayerNormalization", infer=_infer_skip, rows=aligned(0, 1, core=1))
def skip_simplified_layer_normalization(
    x: Array, skip: Array, gamma: Array, bias: Array | None = None, /, *, epsilon: float = 1e-12
) -> tuple[Array, ...]:
    total = _skip_sum(x, skip, bias)
    require_shape(gamma, "gamma", x.shape[-1:])
    y, mean, _, inverse = standardize_from(total, -1, epsilon, centre=False)
    y *= widen(gamma)
    return narrow(y, x.dtype), mean, inverse, narrow(total, x.dtype)


def _infer_embed(call: Call) -> list[Spec]:
    batch, length = dims_of(call[0], 2)
    embedded = Spec(call[2].dtype, (batch, length, dims_of(call[2], 2)[1]))
    return [embedded, Spec(INT32, (batch,)), embedded]


@microsoft_op(
    "EmbedLayerNormalization", infer=_infer_embed, rows=leading(0, 1, 7, 8, broadcast=[8])
)
def embed_layer_normalization(
    input_ids: Array,
    segment_ids: Array | None = None,
    word_embedding: Array | None = None,
    position_embedding: Array | None = None,
    segment_embedding: Array | None = None,
    gamma: Array | None = None,
    beta: Array | None = None,
    mask: Array | None = None,
    position_ids: Array | None = None,
    /,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,  # says only whether the second output is used
) -> tuple[Array, Array, Array]:
    if word_embedding is None or position_embedding is None or gamma is None or beta is None:
        raise ValueError("word_embedding, position_embedding, gamma and beta are required")
    if (segment_ids is None) != (segment_embedding is None):
        raise ValueError("segment_ids and segment_embedding must be given together")
    if input_ids.ndim != 2:
        raise ValueError(f"input_ids must be [batch, length], got {list(input_ids.shape)}")
    batch, length = input_ids.shape
    total = widen(rows_at(word_embedding, input_ids, "word_embedding"))
    positions = np.arange(length)[None] if position_ids is None else position_ids
    for ids, table, name in (
        (positions, position_embedding, "position"),
        (segment_ids, segment_embedding, "segment"),
    ):
        if ids is not None and table is not None:
            require_shape(ids, f"{name}_ids", (batch, length), (1, length))
            require_shape(table, f"{name}_embedding", (len(table), total.shape[2]))
            total += widen(rows_at(table, ids, f"{name}_embedding"))
    lengths = np.zeros(batch, INT32)
    if mask is not None:
        require_shape(mask, "mask", input_ids.shape)
        lengths = (mask == 1).sum(1, INT32)
    y, *_ = layer_normalization(total, gamma, beta, epsilon=epsilon, output_count=3)
    return narrow(y, word_embedding.dtype), lengths, narrow(total, word_embedding.dtype)


def _infer_quantized_embed(call: Call) -> list[Spec]:
    embedded, lengths, _ = _infer_embed(call)
    return [Spec(FLOAT32, embedded.shape), lengths]


@microsoft_op("QEmbedLayerNormalization", infer=_infer_quantized_embed, prepared=True)
@weights_at(*range(2, 7), *range(8, 18))
def quantized_embed_layer_normalization(
    once: Once,
    input_ids: Array,
    segment_ids: Array | None = None,
    /,
    *rest: Array | None,
    epsilon: float = 1e-12,
) -> tuple[Array, Array]:
    """The other inputs are five weights, the mask, and the five scales and zero points."""
    if len(rest) != 16:
        raise ValueError(f"it takes 18 inputs, got {len(rest) + 2}")
    weights = once(
        lambda: [
            None if codes is None else real_values(codes, scale, zero)
            for codes, scale, zero in zip(rest[:5], rest[6:11], rest[11:], strict=True)
        ]
    )
    inputs = *weights, rest[5]
    return embed_layer_normalization(input_ids, segment_ids, *inputs, epsilon=epsilon)[:2]

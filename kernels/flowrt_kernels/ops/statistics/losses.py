"""Classification losses."""

from __future__ import annotations

from typing import Any

import numpy as np

from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.common.operands import require_choice, require_shape
from flowrt_kernels.ops.common.precision import widened
from flowrt_kernels.ops.common.shape_rules import like_input
from flowrt_kernels.ops.pointwise.activations import log_softmax
from flowrt_kernels.registry import Call, op
from flowrt_kernels.specs import Spec


def _infer_loss(call: Call) -> Spec:
    return Spec(call[0].dtype, call[1].shape if call.attributes["reduction"] == "none" else ())


@op("NegativeLogLikelihoodLoss", since=12, infer=_infer_loss)
@widened
def negative_log_likelihood(
    scores: Array,
    labels: Array,
    weights: Array | None = None,
    /,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Any:
    require_choice("reduction", reduction, ("none", "sum", "mean"))
    if scores.ndim < 2 or labels.shape != scores.shape[:1] + scores.shape[2:]:
        raise ValueError("scores of shape [N, C, ...] need labels of shape [N, ...]")
    classes = scores.shape[1]
    require_shape(weights, "the weights", (classes,))
    counted = np.full(labels.shape, True) if ignore_index is None else labels != ignore_index
    chosen = labels[counted]
    if (outside := chosen[(chosen < 0) | (chosen >= classes)]).size:
        raise IndexError(f"label {outside[0]} is out of range for {classes} classes")
    sample, *position = np.nonzero(counted)
    shares = np.ones(len(chosen), scores.dtype) if weights is None else weights[chosen]
    losses = np.zeros(labels.shape, scores.dtype)
    losses[counted] = -scores[sample, chosen, *position] * shares
    if reduction == "none":
        return losses
    total = losses.sum(dtype=np.float64)
    return total if reduction == "sum" else total / shares.sum(dtype=np.float64)


@op("SoftmaxCrossEntropyLoss", since=12, infer=lambda call: (_infer_loss(call), like_input(call)))
@widened
def softmax_cross_entropy(
    scores: Array,
    labels: Array,
    weights: Array | None = None,
    /,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Array, Array]:
    log_probabilities = log_softmax(scores, axis=1)
    loss = negative_log_likelihood(
        log_probabilities, labels, weights, ignore_index=ignore_index, reduction=reduction
    )
    return loss, log_probabilities

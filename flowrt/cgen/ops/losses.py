"""Classification losses."""

from flowrt.cgen.elements import INT32, wide
from flowrt.cgen.emitter import Emitter
from flowrt.cgen.lowering import Op, lowers
from flowrt.cgen.ops.reductions import log_softmax
from flowrt.cgen.step import Operand
from flowrt.cgen.tensor import Tensor, gathered
from flowrt_kernels.ops.common.operands import require_choice


@lowers("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def loss(
    emit: Emitter, op: Op, scores: Tensor, labels: Tensor, weights: Tensor | None = None
) -> list[Tensor]:
    require_choice("reduction", op["reduction"], ("none", "sum", "mean"))
    dtype, classes = wide(op.dtype), scores.shape[1]
    if op.name == "SoftmaxCrossEntropyLoss":
        scores = log_softmax(emit, scores, 1, dtype)
    counted = "true" if op["ignore_index"] is None else "label != ignored"
    given: dict[str, Operand] = {"label": labels[:, None], "ignored": op["ignore_index"] or 0}
    in_range = f"!({counted}) || (label >= 0 && label < classes)"
    emit.require(in_range, "BAD_INDEX", **given, classes=classes)
    chosen = emit.map(f"{counted} ? label : 0", INT32, **given)
    weight = gathered(weights.reshape(classes), {0: chosen}) if weights else 1.0
    shares = emit.map(f"{counted} ? weight : 0", dtype, **given, weight=weight)
    formula = f"{counted} ? -score * share : 0"
    result = emit.map(formula, dtype, **given, score=gathered(scores, {1: chosen}), share=shares)
    if op["reduction"] != "none":
        axes = range(scores.rank)
        divisor = emit.sum(axes, "x", dtype, x=shares) if op["reduction"] == "mean" else 1
        result = emit.sum(axes, "x", dtype, "total / divisor", x=result, divisor=divisor)
    results = [emit.reshape(result, op.shape), scores][: len(op.outputs)]
    return [emit.cast(tensor, op.dtype) for tensor in results]

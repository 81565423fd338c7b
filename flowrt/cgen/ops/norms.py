"""Normalizations. Variances are taken about the mean, never as a difference of squares."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from flowrt.cgen.elements import FLOAT64, Unsupported, wide
from flowrt.cgen.emitter import Emitter
from flowrt.cgen.lowering import Op, lowers, shape_and_type
from flowrt.cgen.ops.statistics import mean, rescaled, term_count
from flowrt.cgen.ops.windows import patches
from flowrt.cgen.step import Operand
from flowrt.cgen.tensor import Tensor
from flowrt_kernels.dtypes import DType, from_code
from flowrt_kernels.ops.common.shape_rules import normalize_axis
from flowrt_kernels.ops.spatial.windows import Window
from flowrt_kernels.ops.statistics.normalization import check_groups

_INVERSE = "1 / sqrt(total / count + epsilon / unit / unit)"
# A constant row gives 0, even where epsilon is 0 and the inverse is infinite.
_STANDARDIZED = "(isinf(inverse) ? 0 : (x - mean) * inverse)"


class _Moments(NamedTuple):
    """The operands of `_STANDARDIZED`, for `x = input / unit - shift`."""

    x: Tensor
    mean: Operand
    inverse: Tensor
    unit: Operand
    shift: Operand

    def map(self, emit: Emitter, formula: str, dtype: DType, **more: Operand) -> Tensor:
        return emit.map(formula, dtype, **self._asdict(), **more)

    def statistic(self, emit: Emitter, formula: str, dtype: DType) -> Tensor:
        """One value for each row."""
        return self._replace(x=self.inverse).map(emit, formula, dtype)


def _moments(
    emit: Emitter, x: Tensor, axes: Sequence[int], epsilon: float, centre: bool = True
) -> _Moments:
    x, unit = rescaled(emit, x, axes, math.sqrt(abs(epsilon)))
    shift: Operand = 0.0
    if centre and x.dtype == FLOAT64:
        # The mean of doubles rounds too coarsely in a double, so a first estimate is subtracted.
        shift = mean(emit, x, axes, FLOAT64)
        x = emit.map("x - shift", FLOAT64, x=x, shift=shift)
    given: dict[str, Operand] = {"x": x, "count": term_count(x, axes), "unit": unit}
    average = emit.sum_in_double(axes, "x", FLOAT64, "total / count", **given) if centre else 0.0
    term = "((real)x - mean) * ((real)x - mean)"
    inverse = emit.sum_in_double(
        axes, term, FLOAT64, _INVERSE, **given, mean=average, epsilon=epsilon
    )
    return _Moments(x, average, inverse, unit, shift)


@lowers("LayerNormalization")
def layer_norm(
    emit: Emitter, op: Op, x: Tensor, scale: Tensor, bias: Tensor | None = None
) -> list[Tensor]:
    moments = _moments(emit, x, range(normalize_axis(op["axis"], x.rank), x.rank), op["epsilon"])
    formula = f"{_STANDARDIZED} * scale" + " + bias" * bool(bias)
    y = moments.map(emit, formula, op.dtype, scale=scale, bias=bias or 0)
    statistics = ("(shift + mean) * unit", "inverse / unit")[: len(op.outputs) - 1]
    return [y, *(moments.statistic(emit, each, from_code(op["stash_type"])) for each in statistics)]


@lowers("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(emit: Emitter, op: Op, x: Tensor, scale: Tensor) -> list[Tensor]:
    axes = range(normalize_axis(op["axis"], x.rank), x.rank)
    moments = _moments(emit, x, axes, op["epsilon"], centre=False)
    y = moments.map(emit, f"{_STANDARDIZED} * scale", op.dtype, scale=scale)
    dtypes = [shape_and_type(spec)[1] for spec in op.outputs[1:] if spec.dtype]
    return [y, *(moments.statistic(emit, "inverse / unit", dtype) for dtype in dtypes)]


@lowers("InstanceNormalization", "GroupNormalization")
def group_norm(emit: Emitter, op: Op, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    batch, channels, *spatial = x.shape
    groups = op.attributes.get("num_groups", channels)
    check_groups(channels, groups)
    x = x.reshape(batch, groups, channels // groups, *spatial)
    # In opset 18 the scale and the bias have a value for each group.
    each = 1 if (op.name, op.since) == ("GroupNormalization", 18) else channels // groups
    scale, bias = (p.reshape(groups, each).unsqueeze(len(spatial)) for p in (scale, bias))
    moments = _moments(emit, x, range(2, x.rank), op["epsilon"])
    y = moments.map(emit, f"{_STANDARDIZED} * scale + bias", op.dtype, scale=scale, bias=bias)
    return emit.reshape(y, op.shape)


@lowers("BatchNormalization")
def batch_norm(emit: Emitter, op: Op, x: Tensor, *parameters: Tensor) -> Tensor:
    if op.attributes.get("training_mode") or len(op.outputs) > 1:
        raise Unsupported("it is in training mode")
    scale, bias, mean, variance = (p.unsqueeze(x.rank - 1 - p.rank) for p in parameters)
    formula = "scale / sqrt(variance + epsilon)"
    factor = emit.map(formula, wide(x.dtype), scale=scale, variance=variance, epsilon=op["epsilon"])
    formula = "(x - mean) * factor + bias"
    return emit.map(formula, op.dtype, x=x, mean=mean, factor=factor, bias=bias)


@lowers("MeanVarianceNormalization")
def mean_variance_norm(emit: Emitter, op: Op, x: Tensor) -> Tensor:
    axes = sorted({normalize_axis(axis, x.rank) for axis in op["axes"]}) or range(x.rank)
    # Here epsilon is added to the standard deviation, not to the variance.
    formula = "isinf(inverse) ? 0 : (x - mean) / (1 / inverse + epsilon / unit)"
    return _moments(emit, x, axes, 0.0).map(emit, formula, op.dtype, epsilon=op["epsilon"])


@lowers("LpNormalization")
def lp_norm(emit: Emitter, op: Op, x: Tensor) -> Tensor:
    if op["p"] not in (1, 2):
        raise ValueError(f"p must be 1 or 2, got {op['p']}")
    term, finish = ("fabs(x)", "total") if op["p"] == 1 else ("(real)x * x", "sqrt(total)")
    axes = [normalize_axis(op["axis"], x.rank)]
    x, _ = rescaled(emit, x, axes)
    norm = emit.sum_in_double(axes, term, FLOAT64, finish, x=x)
    return emit.map("norm == 0 ? 0 : x / norm", op.dtype, x=x, norm=norm)


@lowers("LRN")
def lrn(emit: Emitter, op: Op, x: Tensor) -> Tensor:
    size = op["size"]
    window = Window.of((size,), pads=((size - 1) // 2, size // 2))
    near = patches(emit, x.move(1, -1), window, 0.0)
    y = emit.sum_in_double(
        [-1],
        "(real)neighbour * neighbour",
        op.dtype,
        "x / pow(bias + factor * total, beta)",
        neighbour=near,
        x=x.move(1, -1).unsqueeze(1),
        bias=op["bias"],
        factor=op["alpha"] / size,
        beta=op["beta"],
    )
    return y[..., 0].move(-1, 1)

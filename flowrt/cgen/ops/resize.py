"""Resize and Upsample, an axis at a time, from tables of the cells that each position reads."""

from typing import Any

import numpy as np

from flowrt.cgen.elements import INT32, Unsupported, wide
from flowrt.cgen.emitter import Emitter
from flowrt.cgen.lowering import Op, lowers
from flowrt.cgen.ops.movement import take
from flowrt.cgen.tensor import Tensor, constant, gathered
from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.common.precision import is_float
from flowrt_kernels.ops.spatial.interpolation import Taps
from flowrt_kernels.ops.spatial.resize import CROP, Axis, Method, passes, plan_axes


def _plan(op: Op, x: Tensor, given: list[Any]) -> tuple[dict[int, Axis], Method]:
    if op.name == "Resize" and op.since >= 11:
        filtering = (op["cubic_coeff_a"], bool(op["exclude_outside"]), bool(op["antialias"]))
        method = Method(
            op["mode"], op["coordinate_transformation_mode"], op["nearest_mode"], *filtering
        )
        if method.transform == CROP:
            raise Unsupported(f"C export lacks the mode {CROP}")
        scales, sizes = (_known(tensor) for tensor in (*given, None, None, None)[1:3])
        policy = op["keep_aspect_ratio_policy"]
        return plan_axes(x.shape, None, scales, sizes, op["axes"], policy, method), method
    method = Method(op["mode"].removeprefix("bi"), "asymmetric", None)
    factors = _known(given[0]) if given else op.attributes.get("scales")
    factors = (1, 1, op["height_scale"], op["width_scale"]) if factors is None else factors
    return plan_axes(x.shape, None, np.array(factors), None, None, "broadcast_to", method), method


def _known(tensor: Tensor | None) -> Array | None:
    return tensor.as_const("scales and sizes") if tensor and tensor.size else None


@lowers("Resize", "Upsample")
def resize(emit: Emitter, op: Op, x: Tensor, *given: Tensor | None) -> Tensor:
    if 0 in op.shape:
        return emit.empty(op.shape, op.dtype)
    axes, method = _plan(op, x, list(given))
    changed = passes(x.shape, axes, method)
    if method.mode == "nearest":
        result = emit.empty(op.shape, op.dtype, x.order)
        emit.assign(result, "x", x=take(x, {axis: taps.cells[0] for axis, taps in changed}))
        return result
    if not is_float(x.dtype):
        raise Unsupported("only the mode nearest takes integers")
    for axis, taps in changed:
        x = _blend(emit, x, axis, taps)
    return emit.cast(x, op.dtype)


def _blend(emit: Emitter, x: Tensor, axis: int, taps: Taps) -> Tensor:
    """The taps lie along a new last axis."""
    spaced = (slice(None), *[None] * (x.rank - 1 - axis))
    cells = constant(taps.cells.T, INT32, "cells")[spaced]
    weights = constant(taps.weights.T, wide(x.dtype), "taps")[spaced]
    # An infinity that is given no weight must not make a NaN.
    term, source = "weight == 0 ? 0 : weight * x", gathered(x.unsqueeze(1), {axis: cells})
    return emit.sum([-1], term, wide(x.dtype), x=source, weight=weights)[..., 0]

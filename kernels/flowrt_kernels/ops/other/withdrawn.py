"""Operators that the standard has dropped. Old files hold them, and ONNX Runtime runs them."""

from collections.abc import Sequence

import numpy as np

from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.common.elementwise import elementwise_op, like_float_input
from flowrt_kernels.ops.common.precision import widened
from flowrt_kernels.ops.common.row_rules import leading
from flowrt_kernels.ops.pointwise.activations import softplus
from flowrt_kernels.registry import Call, op
from flowrt_kernels.sizes import Dim
from flowrt_kernels.specs import Spec, describe


@elementwise_op("Affine", infer=like_float_input)
@widened
def affine(x: Array, /, *, alpha: float = 1.0, beta: float = 0.0) -> Array:
    return x * alpha + beta


@elementwise_op("Scale", infer=like_float_input)
@widened
def scaled(x: Array, /, *, scale: float = 1.0) -> Array:
    return x * scale


@elementwise_op("ScaledTanh", infer=like_float_input)
@widened
def scaled_tanh(x: Array, /, *, alpha: float, beta: float) -> Array:
    return np.asarray(alpha * np.tanh(beta * x))


@elementwise_op("ParametricSoftplus", infer=like_float_input)
@widened
def parametric_softplus(x: Array, /, *, alpha: float, beta: float) -> Array:
    return np.asarray(alpha * softplus(np.asarray(beta * x)))


@op("ImageScaler", infer=like_float_input, rows=leading(0))
@widened
def image_scaler(x: Array, /, *, bias: Sequence[float] = (), scale: float = 1.0) -> Array:
    if x.ndim != 4 or len(bias) not in (0, x.shape[1]):
        raise ValueError(f"it needs images, and a bias for each channel, got {describe(x)}")
    return np.asarray(x * scale + np.array(bias or [0], x.dtype)[:, None, None])


def _cropped(shape: Sequence[Dim], border: Sequence[int], scale: Sequence[int]) -> list[Dim]:
    if len(shape) != 4 or len(border) != 4 or len(scale) not in (0, 2) or min(border) < 0:
        raise ValueError("it needs images, four borders, and at most a height and a width")
    left, top, right, bottom = border
    return [*shape[:2], *(scale or (shape[2] - top - bottom, shape[3] - left - right))]


def _infer_crop(call: Call) -> Spec:
    x, border, scale = call[0], call.attributes["border"], call.attributes["scale"]
    return Spec(x.dtype, x.shape and tuple(_cropped(x.shape, border, scale)))


@op("Crop", infer=_infer_crop, rows=leading(0), kind="move")
def crop(x: Array, /, *, border: Sequence[int], scale: Sequence[int] = ()) -> Array:
    height, width = _cropped(x.shape, border, scale)[2:]
    left, top = border[:2]
    result = x[:, :, top:, left:][:, :, :height, :width]
    if result.shape[2:] != (height, width):
        raise ValueError(f"a crop of {height} by {width} does not fit {describe(x)}")
    return result

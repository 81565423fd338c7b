"""Activation functions, gated units and the softmax family."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from flowrt_kernels.dtypes import Array
from flowrt_kernels.interrupts import import_whole
from flowrt_kernels.ops.common.elementwise import (
    check_broadcast,
    common_type,
    elementwise_op,
    like_float_input,
    same_type_broadcast,
)
from flowrt_kernels.ops.common.precision import widened
from flowrt_kernels.ops.common.row_rules import before_axis, outside_axis
from flowrt_kernels.ops.common.shape_rules import like_input, normalize_axis
from flowrt_kernels.ops.common.summation import plain_sum
from flowrt_kernels.registry import Call, op
from flowrt_kernels.specs import Spec


@elementwise_op("Relu", infer=like_input, epilogue=())
@widened
def relu(x: Array, /) -> Any:
    return np.maximum(x, 0)


@elementwise_op("LeakyRelu", infer=like_float_input, epilogue=("alpha",))
@widened
def leaky_relu(x: Array, /, *, alpha: float = 0.01) -> Any:
    if 0 < alpha <= 1:  # several times faster than choosing by a mask
        return np.maximum(x, x * alpha)
    return np.where(x < 0, x * alpha, x)


def _infer_prelu(call: Call) -> Spec:
    return Spec(common_type(call[0].dtype, call[1].dtype), call[0].shape)


@elementwise_op("PRelu", since=7, infer=_infer_prelu)
@widened
def prelu(x: Array, slope: Array, /) -> Array:
    check_broadcast("slope", slope.shape, x.shape)
    return np.where(x < 0, x * slope, x)


@op("PRelu", infer=_infer_prelu)
def prelu_by_channel(x: Array, slope: Array, /) -> Array:
    if slope.ndim == 1 and x.ndim > 2:
        slope = slope.reshape(slope.shape + (1,) * (x.ndim - 2))
    return prelu(x, slope)


@elementwise_op("ThresholdedRelu", since=10, infer=like_float_input, epilogue=("alpha",))
@widened
def thresholded_relu(x: Array, /, *, alpha: float = 1.0) -> Array:
    return np.where(x > alpha, x, 0)


@elementwise_op("Elu", infer=like_float_input, epilogue=("alpha",))
@widened
def elu(x: Array, /, *, alpha: float = 1.0) -> Array:
    return np.where(x < 0, alpha * np.expm1(x), x)


@elementwise_op("Selu", infer=like_float_input, epilogue=("alpha", "gamma"))
@widened
def selu(
    x: Array, /, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Array:
    return gamma * elu(x, alpha=alpha)


@elementwise_op("Celu", since=12, infer=like_float_input)
@widened
def celu(x: Array, /, *, alpha: float = 1.0) -> Any:
    return np.maximum(x, 0) + np.minimum(alpha * np.expm1(x / alpha), 0)


@elementwise_op("Shrink", since=9, infer=like_input)
@widened
def shrink(x: Array, /, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    return np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0))


@elementwise_op("Sigmoid", infer=like_float_input, epilogue=())
@widened
def sigmoid(x: Array, /) -> Any:
    return 1 / (1 + np.exp(-x))


@elementwise_op("Tanh", infer=like_float_input, epilogue=())
def tanh(x: Array, /) -> Array:
    return np.asarray(np.tanh(x))


@elementwise_op("HardSigmoid", infer=like_float_input, epilogue=("alpha", "beta"))
@widened
def hard_sigmoid(x: Array, /, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return (x * alpha + beta).clip(0, 1)


@elementwise_op("HardSwish", since=14, infer=like_float_input, epilogue=())
@widened
def hard_swish(x: Array, /) -> Any:
    return x * hard_sigmoid(x, alpha=1 / 6)


@elementwise_op("Swish", since=24, infer=like_float_input, epilogue=("alpha",))
@widened
def swish(x: Array, /, *, alpha: float = 1.0) -> Any:
    return x / (1 + np.exp(x * -alpha))


@elementwise_op("Softplus", infer=like_float_input, epilogue=())
@widened
def softplus(x: Array, /) -> Any:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


@elementwise_op("Softsign", infer=like_float_input, epilogue=())
@widened
def softsign(x: Array, /) -> Any:
    return x / (1 + np.abs(x))


@elementwise_op("Mish", since=18, infer=like_float_input)
@widened
def mish(x: Array, /) -> Any:
    return x * np.tanh(softplus(x))


@elementwise_op("Gelu", since=20, infer=like_float_input, epilogue=("approximate",))
@widened
def gelu(x: Array, /, *, approximate: str = "none") -> Any:
    """Both forms avoid adding 1 to nearly -1, which would lose the negative tail."""
    if approximate == "tanh":
        return x * sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))
    if approximate != "none":
        raise ValueError(f"approximate must be none or tanh, got {approximate!r}")
    return x * import_whole("scipy.special").ndtr(x)


def _gated(gate: Array, value: Array) -> Any:
    if gate.shape != value.shape:
        raise ValueError("the gate and the value must have the same shape")
    return gate * value


@elementwise_op("SwiGLU", since=28, infer=same_type_broadcast)
@widened
def swiglu(a: Array, b: Array, /, *, alpha: float = 1.0) -> Any:
    return _gated(swish(a, alpha=alpha), b)


@elementwise_op("GeGLU", since=29, infer=same_type_broadcast)
@widened
def geglu(a: Array, b: Array, /, *, approximate: str = "none") -> Any:
    return _gated(gelu(a, approximate=approximate), b)


def infer_along_axis(call: Call) -> Spec:
    """A float input's type and shape, where the attribute `axis` must be one of its axes."""
    if call[0].rank is not None:
        normalize_axis(call.attributes["axis"], call[0].rank)
    return like_float_input(call)


def _minus_max(x: Array, axis: int) -> Any:
    return x - x.max(normalize_axis(axis, x.ndim), keepdims=True, initial=-np.inf)


@op("Softmax", since=13, infer=infer_along_axis, rows=outside_axis)
@widened
def softmax(x: Array, /, *, axis: int = -1) -> Any:
    weights = _minus_max(x, axis)
    np.exp(weights, out=weights)
    weights /= plain_sum(weights, (axis,))
    return weights


@op("LogSoftmax", since=13, infer=infer_along_axis, rows=outside_axis)
@widened
def log_softmax(x: Array, /, *, axis: int = -1) -> Any:
    shifted = _minus_max(x, axis)
    # The maximum's own term of 1 stays out of the sum, where it would swallow tiny ones.
    peaks = shifted == 0
    others = plain_sum(np.exp(shifted) - peaks, (axis,))
    shifted -= np.log1p(others + (peaks.sum(axis, keepdims=True) - 1).astype(x.dtype))
    return shifted


@op("Hardmax", since=13, infer=infer_along_axis, rows=outside_axis)
@widened
def hardmax(x: Array, /, *, axis: int = -1) -> Array:
    axis = normalize_axis(axis, x.ndim)
    marks = np.zeros(x.shape, x.dtype)
    if x.size:
        np.put_along_axis(marks, x.argmax(axis, keepdims=True), 1, axis)
    return marks


def _declare_flattening(name: str, along_last_axis: Callable[[Array], Array]) -> None:
    """Before opset 13, every axis from `axis` onwards counts as one."""

    @op(name, infer=infer_along_axis, rows=before_axis)
    def kernel(x: Array, /, *, axis: int = 1) -> Array:
        axis = normalize_axis(axis, x.ndim)
        rows = x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))
        return along_last_axis(rows).reshape(x.shape)


_declare_flattening("Softmax", softmax)
_declare_flattening("LogSoftmax", log_softmax)
_declare_flattening("Hardmax", hardmax)

"""The function that a kernel applies to its results while they are still in cache."""

import math
from collections.abc import Callable
from typing import NamedTuple

from flowrt_kernels.simd.compiler.kernel import inline, noinline
from flowrt_kernels.simd.compiler.language import (
    LANES,
    Floats,
    Vector,
    at_least,
    at_most,
    select,
)
from flowrt_kernels.simd.kernels.pointwise.functions import (
    expm1_of_negative,
    gated,
    gelu,
    gelu_tanh,
    load_pair,
    sigmoid,
    store_pair,
    tanh,
)

_NONE, _CLIP, _LEAKY, _HARD_SIGMOID, _HARD_SWISH = range(5)
_GELU, _GELU_TANH, _SIGMOID, _TANH, _SILU, _SWISH, _ELU = range(5, 12)
_PAIR = 2 * LANES


class Activation(NamedTuple):
    """Use the constants and functions below. It is also a kernel's parameter type."""

    kind: int
    alpha: float = 0.0
    beta: float = 0.0


def clip(low: float = -math.inf, high: float = math.inf) -> Activation:
    return Activation(_CLIP, low, high)


def leaky_relu(alpha: float) -> Activation:
    return Activation(_LEAKY, alpha)


def hard_sigmoid(alpha: float, beta: float) -> Activation:
    return Activation(_HARD_SIGMOID, alpha, beta)


NONE = Activation(_NONE)
RELU = clip(0.0)
HARD_SWISH = Activation(_HARD_SWISH, 1 / 6, 0.5)
GELU = Activation(_GELU)
GELU_TANH = Activation(_GELU_TANH)
SIGMOID = Activation(_SIGMOID)
TANH = Activation(_TANH)
SILU = Activation(_SILU)

BY_OPERATOR: dict[str, Callable[..., Activation]] = {
    "Clip": clip,
    "Elu": lambda alpha: Activation(_ELU, alpha),
    "Gelu": lambda approximate: GELU_TANH if approximate == "tanh" else GELU,
    "HardSigmoid": hard_sigmoid,
    "HardSwish": lambda: HARD_SWISH,
    "LeakyRelu": leaky_relu,
    "Relu": lambda: RELU,
    "Sigmoid": lambda: SIGMOID,
    "Swish": lambda alpha: SILU if alpha == 1 else Activation(_SWISH, alpha),
    "Tanh": lambda: TANH,
}
"""The operators that have a vector kernel here. Each takes the parameters of its `epilogue`."""


@inline
def activate(x: Vector, activation: Activation) -> Vector:
    """Any activation of one vector. A hot loop is better served by the two halves below."""
    kind, alpha, beta = activation
    if kind <= _CLIP:
        return activate_early(x, activation)
    if kind == _LEAKY:
        return select(x < 0.0, x * alpha, x)
    if kind <= _HARD_SWISH:
        gate = at_most(at_least(x * alpha + beta, 0.0), 1.0)
        return gate if kind == _HARD_SIGMOID else x * gate
    if kind == _GELU:
        return gelu(x)
    if kind == _GELU_TANH:
        return gelu_tanh(x)
    if kind == _TANH:
        return tanh(x)
    if kind == _ELU:
        return select(x < 0.0, alpha * expm1_of_negative(x), x)
    return sigmoid(x) if kind == _SIGMOID else gated(x, x if kind == _SILU else alpha * x)


@inline
def activate_early(x: Vector, activation: Activation) -> Vector:
    """The half to call before a result is stored. It does Relu and Clip, which cost nothing."""
    if activation.kind == _CLIP:
        return at_most(at_least(x, activation.alpha), activation.beta)
    return x


@inline
def activate_late(x: Floats, stride: int, rows: int, width: int, activation: Activation) -> None:
    """The half to call on a block of stored results. It does the others, in place."""
    if activation.kind > _CLIP:
        _activate_block(x, stride, rows, width, activation)


@noinline
def _activate_block(x: Floats, stride: int, rows: int, width: int, activation: Activation) -> None:
    """The commonest get loops of their own, with nothing to decide inside."""
    kind, alpha, beta = activation
    if stride == width:
        rows, width = 1, rows * width
    done = 0
    if kind == _GELU:
        done = _activate_pairs(x, stride, rows, width, Activation(_GELU, alpha, beta))
    elif kind == _SILU:
        done = _activate_pairs(x, stride, rows, width, Activation(_SILU, alpha, beta))
    elif kind == _HARD_SWISH:
        done = _activate_pairs(x, stride, rows, width, Activation(_HARD_SWISH, alpha, beta))
    for column in range(done, width, _PAIR):
        for row in range(rows):
            at, count = x + row * stride + column, width - column
            store_pair(at, activate(load_pair(at, count), activation), count)


@inline
def _activate_pairs(x: Floats, stride: int, rows: int, width: int, activation: Activation) -> int:
    """Returns how many columns it did."""
    whole = width - width % _PAIR
    for column in range(0, whole, _PAIR):
        for row in range(rows):
            at = x + row * stride + column
            store_pair(at, activate(load_pair(at), activation))
    return whole

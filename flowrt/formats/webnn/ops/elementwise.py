"""Arithmetic, logic and activations."""

import math
from functools import partial

import numpy as np

from flowrt.formats.assembly import Term
from flowrt.formats.webnn.arguments import Axis, Number
from flowrt.formats.webnn.datatypes import ALL, FLOATS, NUMBERS, SIGNED, dtype_named, saturated
from flowrt.formats.webnn.operation import declare, operation
from flowrt.formats.webnn.ops.checks import broadcast_shape, checked_axis, signed
from flowrt_kernels.dtypes import BOOL, FLOAT32, INT64


def _truth(x: Term) -> Term:
    return x.cast(BOOL)


def _flag(x: Term) -> Term:
    """Booleans as uint8, since WebNN has no boolean type."""
    return x.cast(np.uint8)


def _binary(op: str, a: Term, b: Term) -> Term:
    broadcast_shape(a.shape, b.shape)
    return a.apply(op, b)


def _comparison(op: str, a: Term, b: Term) -> Term:
    return _flag(_binary(op, a, b))


def _logic(op: str, a: Term, b: Term) -> Term:
    return _flag(_binary(op, _truth(a), _truth(b)))


def _unary(op: str, x: Term) -> Term:
    return x.apply(op)


def _activation(op: str, input: Term) -> Term:
    return input.apply(op)


for _op in ("Add", "Sub", "Mul", "Div", "Max", "Min"):
    declare(_op.lower(), partial(_binary, _op), NUMBERS)
for _op in ("Ceil", "Floor", "Exp", "Log", "Sqrt", "Reciprocal", "Sin", "Cos", "Tan", "Erf"):
    declare(_op.lower(), partial(_unary, _op), FLOATS)
for _op in ("Abs", "Neg", "Sign"):
    declare(_op.lower(), partial(_unary, _op), SIGNED)
for _op in ("And", "Or", "Xor"):
    declare(f"logical_{_op.lower()}", partial(_logic, _op), NUMBERS)
declare("equal", partial(_comparison, "Equal"), NUMBERS)
declare("greater", partial(_comparison, "Greater"), NUMBERS)
declare("greater_or_equal", partial(_comparison, "GreaterOrEqual"), NUMBERS)
declare("lesser", partial(_comparison, "Less"), NUMBERS)
declare("lesser_or_equal", partial(_comparison, "LessOrEqual"), NUMBERS)
declare("identity", partial(_unary, "Identity"), NUMBERS)
declare("round_even", partial(_unary, "Round"), FLOATS)
declare("sigmoid", partial(_unary, "Sigmoid"), FLOATS)
declare("tanh", partial(_unary, "Tanh"), FLOATS)
declare("gelu", partial(_activation, "Gelu"), FLOATS)
declare("hard_swish", partial(_activation, "HardSwish"), FLOATS)
declare("softplus", partial(_activation, "Softplus"), FLOATS)
declare("softsign", partial(_activation, "Softsign"), FLOATS)


@operation(NUMBERS)
def pow(a: Term, b: Term) -> Term:
    # ONNX raises no narrow or unsigned integer to a power. The low bits come out the same.
    wide = a.dtype if a.dtype in FLOATS else INT64
    return _binary("Pow", a.cast(wide), b.cast(wide)).cast(a.dtype)


@operation(SIGNED)
def relu(x: Term) -> Term:
    return x.apply("Relu") if x.dtype in FLOATS else x.apply("Max", 0)


@operation(NUMBERS)
def not_equal(a: Term, b: Term) -> Term:
    return _flag(_binary("Equal", a, b).apply("Not"))


@operation(NUMBERS)
def logical_not(x: Term) -> Term:
    return _flag(_truth(x).apply("Not"))


@operation(FLOATS)
def is_nan(input: Term) -> Term:
    return _flag(input.apply("IsNaN"))


@operation(FLOATS)
def is_infinite(input: Term) -> Term:
    return _flag(input.apply("IsInf"))


@operation(NUMBERS, condition=NUMBERS)
def where_(condition: Term, true_value: Term, false_value: Term) -> Term:
    broadcast_shape(condition.shape, true_value.shape, false_value.shape)
    chosen = _truth(condition).apply("Where", signed(true_value), signed(false_value))
    return chosen.cast(true_value.dtype)


@operation(ALL)
def cast(input: Term, data_type: str) -> Term:
    return input.cast(dtype_named(data_type))


@operation(FLOATS)
def softmax(x: Term, axis: Axis) -> Term:
    return x.apply("Softmax", axis=checked_axis(axis, x.rank))


@operation(FLOATS)
def elu(input: Term, alpha: float = 1.0) -> Term:
    return input.apply("Elu", alpha=alpha)


@operation(FLOATS)
def leaky_relu(input: Term, alpha: float = 0.01) -> Term:
    return input.apply("LeakyRelu", alpha=alpha)


@operation(FLOATS)
def hard_sigmoid(input: Term, alpha: float = 0.2, beta: float = 0.5) -> Term:
    return input.apply("HardSigmoid", alpha=alpha, beta=beta)


@operation(FLOATS)
def linear(input: Term, alpha: float = 1.0, beta: float = 0.0) -> Term:
    return (input.cast(FLOAT32) * alpha + beta).cast(input.dtype)


@operation(NUMBERS)
def clamp(input: Term, min_value: Number | None = None, max_value: Number | None = None) -> Term:
    low = -math.inf if min_value is None or math.isnan(min_value) else min_value
    high = math.inf if max_value is None or math.isnan(max_value) else max_value
    if low > high:
        raise ValueError(f"min_value {low} must not be greater than max_value {high}")
    return input.apply("Clip", saturated(low, input.dtype), saturated(high, input.dtype))


@operation(SIGNED)
def prelu(input: Term, slope: Term) -> Term:
    shape = broadcast_shape(input.shape, slope.shape)
    x = input if shape == input.shape else input.with_sizes("Expand", shape)
    if x.dtype in FLOATS:
        return x.apply("PRelu", slope)
    return x.apply("Less", 0).apply("Where", x * slope, x)

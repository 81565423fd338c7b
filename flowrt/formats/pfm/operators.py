"""Lower PyFlameRT's operators to ONNX's.

A lowering takes inputs by position and attributes by keyword. As in PyFlameRT, an unknown attribute
is ignored, and one of the wrong type takes its default.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, TypeVar

import numpy as np

from flowrt.formats.assembly import Assembly, Term, repeated
from flowrt.formats.pfm.records import Floats, Ints
from flowrt_kernels import dtypes
from flowrt_kernels.dtypes import FLOAT32, DType
from flowrt_kernels.sizes import Size

Lowering = Callable[..., Term | list[Term]]
Function = TypeVar("Function", bound=Lowering)

LOWERINGS: dict[str, Lowering] = {}

_signature = cache(inspect.signature)

_NONE = Ints()
_ONES = Ints((1, 1))
_NO_PADS = Ints((0, 0, 0, 0))
_POOL_WINDOW = Ints((2, 2))
_ONE_ELEMENT = Ints((1,))
_ZERO = Floats((0.0,))


def lower(
    assembly: Assembly, op: str, inputs: Sequence[Term], attributes: Mapping[str, Any]
) -> list[Term]:
    lowering = LOWERINGS[op]
    signature = _signature(lowering)
    keywords = {
        name: attributes[name]
        for name, parameter in signature.parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY
        and type(attributes.get(name)) is type(parameter.default)
    }
    arguments = [assembly] if op == "Constant" else inputs
    try:
        signature.bind(*arguments)
    except TypeError:
        raise ValueError(f"it cannot take {len(inputs)} inputs") from None
    result = lowering(*arguments, **keywords)
    return [result] if isinstance(result, Term) else result


def _lowers(op: str) -> Callable[[Function], Function]:
    def declare(function: Function) -> Function:
        LOWERINGS[op] = function
        return function

    return declare


def _unary(op: str, **fixed: Any) -> Lowering:
    return lambda x: x.apply(op, **fixed)


def _binary(op: str) -> Lowering:
    return lambda a, b: a.apply(op, b)


def _cast(code: str) -> Lowering:
    return lambda x: x.cast(dtypes.from_onnx_name(code))


def _at_least_vector(x: Term) -> Term:
    """PyFlameRT's reductions and Squeeze give shape [1] where ONNX's give a scalar."""
    return x if x.rank else x.reshaped([1])


def _reduction(op: str) -> Lowering:
    def reduce(x: Term, *, axes: Ints = _NONE, keepdims: int = 1) -> Term:
        lists = [axes] if axes else []
        return _at_least_vector(x.with_sizes(op, *lists, keepdims=int(keepdims != 0)))

    return reduce


def _window_pads(pads: Ints) -> tuple[int, ...]:
    """PyFlameRT reads only the first two, and pads both ends by them."""
    if len(pads) < 2:
        raise ValueError(f"pads must have at least 2 numbers, got {list(pads)}")
    return pads[:2] * 2


def _pool(op: str) -> Lowering:
    def pool(
        x: Term, *, kernel_shape: Ints = _POOL_WINDOW, strides: Ints = _NONE, pads: Ints = _NO_PADS
    ) -> Term:
        steps = tuple(strides or kernel_shape)
        return x.apply(op, kernel_shape=tuple(kernel_shape), strides=steps, pads=_window_pads(pads))

    return pool


_PLAIN = "Abs Exp GlobalAveragePool HardSwish Identity Log Neg Relu Selu Sigmoid Sqrt Tanh"
LOWERINGS |= {op: _unary(op) for op in _PLAIN.split()}
LOWERINGS |= {op: _binary(op) for op in ("Add", "Sub", "Mul", "Div", "Pow", "MatMul")}
LOWERINGS |= {op: _reduction(op) for op in ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin")}
LOWERINGS |= {
    "Gelu": _unary("Gelu", approximate="tanh"),
    "Dropout": lambda x, *_: x.apply("Identity"),
    "LeakyRelu": lambda x, *, alpha=0.01: x.apply("LeakyRelu", alpha=alpha),
    "Elu": lambda x, *, alpha=1.0: x.apply("Elu", alpha=alpha),
    "Softmax": lambda x, *, axis=-1: x.apply("Softmax", axis=axis),
    "Flatten": lambda x, *, axis=1: x.apply("Flatten", axis=axis),
    "MaxPool": _pool("MaxPool"),
    "AveragePool": _pool("AveragePool"),
    "CastToFP16": _cast("float16"),
    "CastToBF16": _cast("bfloat16"),
    "CastFromFP16": _cast("float"),
    "CastFromBF16": _cast("float"),
}


@_lowers("Gemm")
def _gemm(
    a: Term,
    b: Term,
    c: Term | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Term:
    flags = {"transA": int(transA != 0), "transB": int(transB != 0)}
    return a.apply("Gemm", b, c, alpha=alpha, beta=beta, **flags)


@_lowers("Conv")
def _conv(
    x: Term,
    w: Term,
    bias: Term | None = None,
    *,
    strides: Ints = _ONES,
    pads: Ints = _NO_PADS,
    dilations: Ints = _ONES,
    group: int = 1,
) -> Term:
    steps = {"strides": tuple(strides), "dilations": tuple(dilations)}
    return x.apply("Conv", w, bias, pads=_window_pads(pads), group=group, **steps)


@_lowers("BatchNormalization")
def _batch_norm(
    x: Term, scale: Term, bias: Term, mean: Term, variance: Term, *, epsilon: float = 1e-5
) -> Term:
    return x.apply("BatchNormalization", scale, bias, mean, variance, epsilon=epsilon)


@_lowers("LayerNormalization")
def _layer_norm(x: Term, scale: Term, bias: Term, *, epsilon: float = 1e-5, axis: int = -1) -> Term:
    shape = x.shape[axis:]
    if not any(isinstance(dim, Size) for dim in shape):  # PyFlameRT reads both as flat
        scale, bias = scale.reshaped(shape), bias.reshaped(shape)
    return x.apply("LayerNormalization", scale, bias, epsilon=epsilon, axis=axis)


@_lowers("ArgMax")
def _arg_max(x: Term, *, axis: int = 0, keepdims: int = 1) -> Term:
    return _at_least_vector(x.apply("ArgMax", axis=axis, keepdims=int(keepdims != 0)))


@_lowers("Reshape")
def _reshape(x: Term, target: Term | None = None, *, shape: Ints = _NONE) -> Term:
    return x.with_sizes("Reshape", shape) if target is None else x.apply("Reshape", target)


@_lowers("Transpose")
def _transpose(x: Term, *, perm: Ints = _NONE) -> Term:
    return x.transposed(perm or reversed(range(x.rank)))


@_lowers("Concat")
def _concat(first: Term, *others: Term, axis: int = 0) -> Term:
    return first.apply("Concat", *others, axis=axis)


@_lowers("Squeeze")
def _squeeze(x: Term, *, axes: Ints = _NONE) -> Term:
    """A listed axis whose size is not 1 is kept."""
    if not axes and any(isinstance(dim, Size) for dim in x.shape):
        raise ValueError("it needs `axes`, or its rank would depend on the sizes that are fed")
    named = [a for a in range(x.rank) if not axes or a in axes or a - x.rank in axes]
    dropped = [axis for axis in named if x.shape[axis] == 1 or isinstance(x.shape[axis], Size)]
    return _at_least_vector(x.with_sizes("Squeeze", dropped) if dropped else x)


@_lowers("Unsqueeze")
def _unsqueeze(x: Term, *, axes: Ints = _NONE) -> Term:
    return x.with_sizes("Unsqueeze", axes) if axes else x


@_lowers("Slice")
def _slice(
    x: Term, *, starts: Ints = _NONE, ends: Ints = _NONE, axes: Ints = _NONE, steps: Ints = _NONE
) -> Term:
    if not starts or not ends:
        raise ValueError("the attributes 'starts' and 'ends' are required")
    return x.with_sizes("Slice", starts, ends, axes or range(len(starts)), steps or [1] * len(ends))


@_lowers("Constant")
def _constant(assembly: Assembly, *, value: Floats = _ZERO, shape: Ints = _ONE_ELEMENT) -> Term:
    if not value:
        raise ValueError("its attribute 'value' is empty")
    return assembly.constant(repeated(np.array(value, FLOAT32), tuple(shape)))


def _eight_bits(name: str) -> DType:
    return np.dtype(np.uint8 if name == "uint8" else np.int8)


def _quantized(x: Term, inverse_scale: Term | float, zero: Term | float, dtype: DType) -> Term:
    """PyFlameRT multiplies by the inverse scale, and rounds halves away from zero."""
    scaled = x * inverse_scale
    below = scaled.apply("Abs").apply("Floor")
    carry = (scaled.apply("Abs") - below).apply("GreaterOrEqual", 0.5).cast(x.dtype)
    limits = np.iinfo(dtype)
    rounded = (below + carry) * scaled.apply("Sign")
    return (rounded + zero).apply("Clip", limits.min, limits.max).cast(dtype)


def _first(x: Term) -> Term:
    """PyFlameRT has one scale and one zero point for a whole tensor, and reads no more."""
    return x.reshaped([-1]).with_sizes("Slice", [0], [1]).reshaped([]).cast(FLOAT32)


@_lowers("Quantize")
def _quantize(x: Term, *, scale: float = 1.0, zero_point: int = 0, dtype: str = "int8") -> Term:
    if not 0 < scale < math.inf:
        raise ValueError(f"its scale must be positive and finite, got {scale}")
    return _quantized(x, 1 / scale, zero_point, _eight_bits(dtype))


@_lowers("QuantizeLinear")
def _quantize_linear(
    x: Term, scale: Term, zero: Term | None = None, *, output_dtype: str = "int8"
) -> Term:
    inverse = _first(scale).apply("Reciprocal")
    return _quantized(x, inverse, _first(zero) if zero else 0, _eight_bits(output_dtype))


@_lowers("Dequantize")
def _dequantize(x: Term, *, scale: float = 1.0, zero_point: int = 0) -> Term:
    return (x.cast(FLOAT32) - zero_point) * scale


@_lowers("DequantizeLinear")
def _dequantize_linear(x: Term, scale: Term, zero: Term | None = None) -> Term:
    return (x.cast(FLOAT32) - (_first(zero) if zero else 0)) * _first(scale)


@_lowers("DynamicQuantizeLinear")
def _dynamic_quantize(x: Term) -> list[Term]:
    y, scale, zero = x.assembly.node("DynamicQuantizeLinear", [x], {}, 3)
    return [y, scale.reshaped([1]), zero.reshaped([1])]


def _quantized_binary(op: str) -> Lowering:
    def combine(
        a: Term,
        b: Term,
        *,
        a_scale: float = 1.0,
        b_scale: float = 1.0,
        a_zero_point: int = 0,
        b_zero_point: int = 0,
    ) -> Term:
        left = _dequantize(a, scale=a_scale, zero_point=a_zero_point)
        return left.apply(op, _dequantize(b, scale=b_scale, zero_point=b_zero_point))

    return combine


LOWERINGS |= {f"Quantized{op}": _quantized_binary(op) for op in ("Add", "MatMul")}

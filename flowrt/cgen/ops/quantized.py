"""Linear quantization, and exact products of 8-bit codes."""

import ml_dtypes
import numpy as np

from flowrt.cgen.elements import FLOAT64, INT32, Unsupported
from flowrt.cgen.emitter import Emitter
from flowrt.cgen.lowering import Op, lowers
from flowrt.cgen.ops.convolution import convolve, per_channel
from flowrt.cgen.ops.dense import multiply
from flowrt.cgen.ops.movement import take
from flowrt.cgen.step import Operand
from flowrt.cgen.tensor import Gathered, Shape, Tensor, constant
from flowrt_kernels.dtypes import FLOAT32, DType, from_code
from flowrt_kernels.ops.common.precision import NARROW_FLOATS, is_float
from flowrt_kernels.ops.common.shape_rules import normalize_axis
from flowrt_kernels.ops.quantization.quantize import UINT8, spread

_INT16: DType = np.dtype(np.int16)
RESCALED = "quantize((float)(int32_t)({}) * factor, zero, low, high)"


def code_range(dtype: DType) -> dict[str, float]:
    limits = ml_dtypes.finfo(dtype) if is_float(dtype) else ml_dtypes.iinfo(dtype)
    return {"low": float(limits.min), "high": float(limits.max)}


def _spread(op: Op, parameter: Tensor, shape: Shape) -> Tensor | Gathered:
    """A scale or zero point for the tensor, for each index of an axis, or for each block."""
    block = op.attributes.get("block_size", 0)
    arranged = spread(np.empty(parameter.shape, bool), shape, op["axis"], block).shape
    if not (block and arranged):
        return parameter.reshape(*arranged)
    axis = normalize_axis(op["axis"], len(shape))
    return take(parameter, {axis: np.arange(shape[axis]) // block})


@lowers("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(emit: Emitter, op: Op, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    division = from_code(op["precision"]) if op.attributes.get("precision") else scale.dtype
    division = FLOAT32 if op.since < 23 and division in NARROW_FLOATS else division
    division = division if is_float(division) else FLOAT64
    divisor = _spread(op, emit.cast(scale, division), x.shape)
    operands: dict[str, Operand] = {"x": emit.cast(x, division), "scale": divisor}
    steps = "x / scale"
    if division in NARROW_FLOATS:  # then the quotient is rounded to that type
        operands, steps = {"x": emit.map(steps, division, **operands)}, "x"
    operands |= {"zero": _spread(op, zero, x.shape) if zero else 0, **code_range(op.dtype)}
    if not is_float(op.dtype):
        return emit.map(f"quantize({steps}, zero, low, high)", op.dtype, **operands)
    formula = f"{steps} + zero" if zero else steps
    formula = f"clip({formula}, low, high)" if op["saturate"] else formula
    return emit.map(formula, op.dtype, **operands)


@lowers("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(
    emit: Emitter, op: Op, x: Tensor, scale: Tensor, zero: Tensor | None = None
) -> Tensor:
    offset = _spread(op, zero, x.shape) if zero else 0
    formula = "((float)x - zero) * scale"
    return emit.map(formula, op.dtype, x=x, zero=offset, scale=_spread(op, scale, x.shape))


@lowers("DynamicQuantizeLinear")
def dynamic_quantize(emit: Emitter, op: Op, x: Tensor) -> list[Tensor]:
    low, high = (
        emit.fold(range(x.rank), np.float32(0), f"{function}(total, x)", FLOAT32, x=x).reshape()
        for function in ("smaller", "larger")
    )
    scale = emit.map("low == high ? 1 : (high - low) / 255", FLOAT32, low=low, high=high)
    zero = emit.map("quantize(-low / scale, 0, 0, 255)", UINT8, low=low, scale=scale)
    codes = emit.map("quantize(x / scale, zero, 0, 255)", UINT8, x=x, scale=scale, zero=zero)
    return [codes, scale, zero]


def _matters(zero: Tensor | None) -> bool:
    return zero is not None and (zero.values is None or bool(zero.values.any()))


def centered(emit: Emitter, codes: Tensor, zero: Tensor | None) -> Tensor:
    """Centering comes first, so that padding stands for the real number zero."""
    if is_float(codes.dtype):
        raise Unsupported("its codes must be integers")
    return emit.map("x - zero", _INT16, x=codes, zero=zero) if zero and _matters(zero) else codes


def weight_zero(weights: Tensor, zero: Tensor | None) -> dict[str, Tensor]:
    """Weights stay in 8 bits, and the product subtracts their zero point."""
    if is_float(weights.dtype):
        raise Unsupported("its codes must be integers")
    return {"b_zero": zero} if zero and _matters(zero) else {}


def per_row(parameter: Tensor) -> Tensor:
    if parameter.size == 1:
        return parameter.reshape()
    return parameter[:, None] if parameter.rank == 1 else parameter


def _per_column(parameter: Tensor) -> Tensor:
    return parameter.reshape() if parameter.size == 1 else parameter


def rescaling(
    emit: Emitter, a_scale: Tensor, b_scale: Tensor, y_scale: Tensor, y_zero: Tensor
) -> dict[str, Operand]:
    """The operands of `RESCALED`."""
    if is_float(y_zero.dtype):
        raise Unsupported("its codes must be integers")
    factor = emit.map("a * b / y", FLOAT32, a=a_scale, b=b_scale, y=y_scale.reshape())
    return {"factor": factor, "zero": y_zero.reshape(), **code_range(y_zero.dtype)}


@lowers("MatMulInteger")
def matmul_integer(
    emit: Emitter,
    op: Op,
    a: Tensor,
    b: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
) -> Tensor:
    a = centered(emit, a, a_zero and per_row(a_zero))
    return multiply(emit, op, a, b, "total", **weight_zero(b, b_zero and _per_column(b_zero)))


@lowers("QLinearMatMul")
def qlinear_matmul(emit: Emitter, op: Op, *inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
    operands = rescaling(emit, per_row(a_scale), _per_column(b_scale), y_scale, y_zero)
    operands |= weight_zero(b, _per_column(b_zero))
    a = centered(emit, a, per_row(a_zero))
    return multiply(emit, op, a, b, RESCALED.format("total"), **operands)


@lowers("ConvInteger")
def conv_integer(
    emit: Emitter,
    op: Op,
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
) -> Tensor:
    zero = weight_zero(w, w_zero and per_channel(w_zero, x.rank))
    return convolve(emit, op, centered(emit, x, x_zero and x_zero.reshape()), w, "total", **zero)


@lowers("QLinearConv")
def qlinear_conv(emit: Emitter, op: Op, *inputs: Tensor) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero = inputs[:8]
    bias = next(iter(inputs[8:]), None) or constant(0, INT32)
    operands = rescaling(emit, x_scale.reshape(), per_channel(w_scale, x.rank), y_scale, y_zero)
    operands |= {"bias": per_channel(bias, x.rank), **weight_zero(w, per_channel(w_zero, x.rank))}
    x = centered(emit, x, x_zero.reshape())
    return convolve(emit, op, x, w, RESCALED.format("total + bias"), **operands)

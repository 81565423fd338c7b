"""What ONNX Runtime's quantizer writes: operators that dequantize, compute and quantize again."""

from flowrt.cgen.emitter import Emitter
from flowrt.cgen.lowering import Op, lowers
from flowrt.cgen.ops import quantized
from flowrt.cgen.ops.dense import multiply
from flowrt.cgen.ops.pooling import average
from flowrt.cgen.ops.reductions import flattened_from, softmax
from flowrt.cgen.step import Operand
from flowrt.cgen.tensor import Tensor
from flowrt_kernels.dtypes import FLOAT32
from flowrt_kernels.ops.common.shape_rules import normalize_axis

_FUNCTIONS = {
    "QLinearAdd": "a + b",
    "QLinearMul": "a * b",
    "QLinearSigmoid": "sigmoid(a)",
    "QLinearLeakyRelu": "leaky_relu(a, alpha)",
}


def _real(
    emit: Emitter, codes: Tensor | None, scale: Tensor | None, zero: Tensor | None = None
) -> Tensor:
    if codes is None or scale is None:
        raise ValueError("each quantized input and its scale are required")
    offset = zero.reshape() if zero else 0
    return emit.map("(x - zero) * scale", FLOAT32, x=codes, zero=offset, scale=scale.reshape())


def _codes(
    emit: Emitter,
    op: Op,
    formula: str,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    /,
    **operands: Operand,
) -> Tensor:
    if scale is None:
        raise ValueError("the output's scale is required")
    operands |= {"scale": scale.reshape(), "zero": zero.reshape() if zero else 0}
    operands |= quantized.code_range(op.dtype)
    return emit.map(f"quantize(({formula}) / scale, zero, low, high)", op.dtype, **operands)


@lowers(*(f"com.microsoft.{name}" for name in _FUNCTIONS))
def elementwise(emit: Emitter, op: Op, *inputs: Tensor | None) -> Tensor:
    names = "ab" if op.name in ("QLinearAdd", "QLinearMul") else "a"
    given = (*inputs, *[None] * 6)
    reals = {name: _real(emit, *given[3 * i : 3 * i + 3]) for i, name in enumerate(names)}
    scale, zero = given[3 * len(names) :][:2]
    alpha = op.attributes.get("alpha", 0.0)
    return _codes(emit, op, _FUNCTIONS[op.name], scale, zero, **reals, alpha=alpha)


@lowers("com.microsoft.QLinearWhere")
def where(emit: Emitter, op: Op, condition: Tensor, *inputs: Tensor) -> Tensor:
    a, b = _real(emit, *inputs[:3]), _real(emit, *inputs[3:6])
    return _codes(emit, op, "condition ? a : b", *inputs[6:], a=a, b=b, condition=condition)


@lowers("com.microsoft.QLinearSoftmax")
def qlinear_softmax(emit: Emitter, op: Op, *inputs: Tensor | None) -> Tensor:
    x = _real(emit, *inputs[:3])
    axis = normalize_axis(op["axis"], x.rank)
    y = softmax(emit, flattened_from(emit, x, axis) if op["opset"] < 13 else x, axis, FLOAT32)
    return _codes(emit, op, "x", *inputs[3:], x=emit.reshape(y, op.shape))


@lowers("com.microsoft.QLinearAveragePool", "com.microsoft.QLinearGlobalAveragePool")
def average_pool(
    emit: Emitter, op: Op, codes: Tensor, x_scale: Tensor, *optional: Tensor | None
) -> Tensor:
    """The codes are averaged before they are scaled, so that their sums are exact."""
    x_zero, y_scale, y_zero = (*optional, None, None, None)[:3]
    if y_scale is None:
        raise ValueError("the output's scale is required")
    x = emit.map("x - zero", FLOAT32, x=codes, zero=x_zero.reshape() if x_zero else 0)
    channels = -1 if op["channels_last"] else 1
    mean = average(emit, op, x.move(channels, 1)).move(1, channels)
    return emit.map(
        "quantize(mean * (x_scale / y_scale), zero, low, high)",
        op.dtype,
        mean=mean,
        x_scale=x_scale.reshape(),
        y_scale=y_scale.reshape(),
        zero=y_zero.reshape() if y_zero else 0,
        **quantized.code_range(op.dtype),
    )


@lowers("com.microsoft.QLinearConcat")
def concat(emit: Emitter, op: Op, scale: Tensor, zero: Tensor, *triples: Tensor) -> Tensor:
    reals = (_real(emit, *triples[at : at + 3]) for at in range(0, len(triples), 3))
    return emit.concatenate([_codes(emit, op, "x", scale, zero, x=x) for x in reals], op["axis"])


@lowers("com.microsoft.QGemm")
def gemm(emit: Emitter, op: Op, *inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero = inputs[:6]
    c, y_scale, y_zero = (*inputs[6:], None, None, None)[:3]
    if bool(y_scale) != bool(y_zero):
        raise ValueError("y_scale and y_zero_point must be given together")
    scale = emit.map("alpha * a", FLOAT32, alpha=op["alpha"], a=a_scale.reshape())
    operands: dict[str, Operand] = {"c": c or 0, **quantized.weight_zero(b, b_zero)}
    if y_scale and y_zero:
        finish = quantized.RESCALED.format("total + c")
        operands |= quantized.rescaling(emit, scale, b_scale, y_scale, y_zero)
    else:
        finish = "(int32_t)(total + c) * (scale * b_scale)"
        operands |= {"scale": scale, "b_scale": b_scale}
    a = quantized.centered(emit, a.swap() if op["transA"] else a, a_zero.reshape())
    return multiply(emit, op, a, b.swap() if op["transB"] else b, finish, **operands)


@lowers("com.microsoft.MatMulIntegerToFloat")
def integer_product_to_float(
    emit: Emitter,
    op: Op,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    *optional: Tensor | None,
) -> Tensor:
    a_zero, b_zero, bias = (*optional, None, None, None)[:3]
    operands = {"a_scale": a_scale, "b_scale": b_scale, **quantized.weight_zero(b, b_zero)}
    a = quantized.centered(emit, a, a_zero and quantized.per_row(a_zero))
    finish = "(int32_t)total * (a_scale * b_scale) + bias"
    return multiply(emit, op, a, b, finish, bias=bias or 0, **operands)


@lowers("com.microsoft.DynamicQuantizeMatMul")
def dynamic_product(
    emit: Emitter, op: Op, a: Tensor, b: Tensor, b_scale: Tensor, *optional: Tensor | None
) -> Tensor:
    codes, scale, zero = quantized.dynamic_quantize(emit, op, a)
    return integer_product_to_float(emit, op, codes, b, scale, b_scale, zero, *optional)

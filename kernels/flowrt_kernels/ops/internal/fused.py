"""Fused operators, which the CPU runs as vector kernels. This is their meaning."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import methodcaller
from typing import NamedTuple

import numpy as np

from flowrt_kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array, DType
from flowrt_kernels.ops.common import flop_rules, row_rules
from flowrt_kernels.ops.common.epilogues import activate, parameter_names
from flowrt_kernels.ops.common.row_rules import aligned, leading
from flowrt_kernels.ops.common.shape_rules import broadcasting
from flowrt_kernels.ops.common.summation import long_product
from flowrt_kernels.ops.internal.portable import DOMAIN, attention, internal_op
from flowrt_kernels.ops.linalg.matrices import matmul_shape
from flowrt_kernels.ops.quantization.products import exact_product, matrix_weights
from flowrt_kernels.ops.quantization.quantize import encode
from flowrt_kernels.ops.spatial.convolution import conv, infer_conv
from flowrt_kernels.ops.spatial.windows import Ints
from flowrt_kernels.registry import Call, Shapes, require_operator
from flowrt_kernels.specs import Spec

Params = Sequence[float | str]
"""The values of an activation's parameters, in the order of its `epilogue`."""


def finish(y: Array, residual: Array | None, activation: str, params: Params) -> Array:
    return activate(y if residual is None else y + residual, activation, params)


def infer_linear(call: Call) -> Spec:
    x, w = call[0], call[1]
    if not x.shape or w.shape is None:
        return Spec(x.dtype)
    return Spec(x.dtype, (*x.shape[:-1], w.shape[0 if call.attributes["transposed"] else 1]))


@internal_op("Linear", infer=infer_linear, rows=aligned(0, 3, core=1), flops=flop_rules.matmul)
def linear(
    x: Array,
    w: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    /,
    *,
    transposed: int = 0,
    activation: str = "",
    activation_params: Params = (),
) -> Array:
    """activation(x @ w + bias + residual), where w is a matrix and the bias one row."""
    y = long_product(x, w.T if transposed else w)
    return finish(y if bias is None else y + bias, residual, activation, activation_params)


@internal_op("FusedConv", infer=infer_conv, rows=leading(0, 3), flops=flop_rules.conv)
def fused_conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    /,
    *,
    activation: str = "",
    activation_params: Params = (),
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    """activation(Conv(x, w, bias) + residual), where the residual has the result's shape."""
    window = {"kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    y = conv(x, w, bias, auto_pad=auto_pad, dilations=dilations, group=group, **window)
    return finish(y, residual, activation, activation_params)


def _infer_expanded(call: Call) -> Spec:
    x, w = call[0], call[1]
    shape = x.shape and w.shape and (x.shape[0], w.shape[0], *x.shape[2:])
    return infer_conv(replace(call, inputs=[Spec(x.dtype, shape), call[3], call.optional(4)]))


def _expanded_flops(node: Shapes) -> int:
    x, w, _, filters = node.inputs[:4]
    return 2 * (math.prod(x) * w[0] + math.prod(node.output) * math.prod(filters[1:]))


@internal_op("ExpandedConv", infer=_infer_expanded, rows=leading(0), flops=_expanded_flops)
def expanded_conv(
    x: Array,
    expansion: Array,
    expansion_bias: Array,
    w: Array,
    bias: Array | None = None,
    /,
    *,
    expansion_activation: str = "",
    expansion_params: Params = (),
    activation: str = "",
    activation_params: Params = (),
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    """A pointwise FusedConv, the expansion, and then a depthwise one."""
    x = activate(conv(x, expansion, expansion_bias), expansion_activation, expansion_params)
    window = {"kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    y = conv(x, w, bias, auto_pad=auto_pad, dilations=dilations, group=group, **window)
    return activate(y, activation, activation_params)


def _infer_quantized_linear(call: Call) -> Spec:
    return Spec(FLOAT32, matmul_shape(call[0].shape, call[1].shape))


@internal_op(
    "QuantizedLinear",
    infer=_infer_quantized_linear,
    rows=aligned(0, 3, core=1),
    flops=flop_rules.matmul,
)
def quantized_linear(
    x: Array,
    w: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    scale: Array | None = None,
    x_zero: Array | None = None,
    w_zero: Array | None = None,
    /,
    *,
    activation: str = "",
    activation_params: Params = (),
) -> Array:
    """As Linear, with `MatMulInteger(x, w, x_zero, w_zero) * scale` for the product."""
    y = exact_product(x, x_zero, matrix_weights(w, w_zero)).astype(FLOAT32)
    y = y if scale is None else y * scale
    return finish(y if bias is None else y + bias, residual, activation, activation_params)


def _infer_attention(call: Call) -> Spec | Sequence[Spec]:
    return require_operator("Attention", DOMAIN).infer(call)


@internal_op("GuardedAttention", infer=_infer_attention, flops=flop_rules.attention)
def guarded_attention(
    q: Array, k: Array, v: Array, bias: Array | None = None, /, *, scale: float
) -> Array:
    """As `flowrt.Attention`, but a row of weights that would be NaN is zero."""
    y = attention(q, k, v, bias, scale=scale)
    return np.where(np.isnan(y), (v * 0).sum(axis=-2, keepdims=True), y)


class Term(NamedTuple):
    """One step of a formula: an activation, one of `_OTHER_TERMS`, or a standard operator.

    Operands count the formula's inputs first, then its earlier terms.
    """

    op: str
    operands: tuple[int, ...]
    params: Params = ()


FLOAT_CASTS = {"ToFloat": FLOAT32, "ToFloat16": FLOAT16, "ToBfloat16": BFLOAT16}
_OTHER_TERMS: dict[str, Callable[..., Array]] = {
    **{name: methodcaller("astype", dtype) for name, dtype in FLOAT_CASTS.items()},
    "ToBool": lambda x: x.astype(bool),
    # These two take whole numbers, and saturate.
    "ToUint8": lambda x: encode(x, None, np.dtype(np.uint8)),
    "ToInt8": lambda x: encode(x, None, np.dtype(np.int8)),
}
_TESTS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal", "IsNaN", "ToBool")
_RESULT_TYPES: dict[str, DType] = {
    **dict.fromkeys((*_TESTS, "And", "Or", "Not"), np.dtype(bool)),
    **FLOAT_CASTS,
    "ToUint8": np.dtype(np.uint8),
    "ToInt8": np.dtype(np.int8),
}


def result_type(terms: Sequence[Term]) -> DType:
    return _RESULT_TYPES.get(terms[-1].op, FLOAT32)


def _infer_formula(call: Call) -> Spec:
    return Spec(result_type(call.attributes["terms"]), broadcasting(call).shape)


def _formula_flops(node: Shapes) -> int:
    return len(node.attributes["terms"]) * math.prod(node.output)


@internal_op(
    "Elementwise",
    infer=_infer_formula,
    rows=row_rules.elementwise,
    kind="elementwise",
    flops=_formula_flops,
)
def elementwise(*inputs: Array, terms: Sequence[Term]) -> Array:
    """The last of the terms. Every input is an operand of some term."""
    values = list(inputs)
    for name, operands, params in terms:
        arrays = [values[i] for i in operands]
        if parameter_names(name) is None:
            values.append(
                np.asarray((_OTHER_TERMS.get(name) or require_operator(name).kernel)(*arrays))
            )
        else:
            values.append(activate(arrays[0], name, params))
    return values[-1]

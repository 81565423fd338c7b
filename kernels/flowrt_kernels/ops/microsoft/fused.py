"""Activations, MatMul, Gemm and Conv, each fused with a neighbouring operator."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.common import flop_rules
from flowrt_kernels.ops.common.elementwise import like_float_input
from flowrt_kernels.ops.common.epilogues import activate, parameter_names
from flowrt_kernels.ops.common.operands import require_shape
from flowrt_kernels.ops.common.precision import widened
from flowrt_kernels.ops.common.row_rules import (
    aligned,
    elementwise,
    general_product,
    leading,
    matrix_product,
    rank_of,
)
from flowrt_kernels.ops.linalg.matrices import matmul, matmul_shape, matrix_gemm
from flowrt_kernels.ops.microsoft.domain import infer_as, microsoft_op
from flowrt_kernels.ops.pointwise import activations
from flowrt_kernels.ops.spatial.convolution import conv, infer_conv
from flowrt_kernels.ops.spatial.windows import Ints
from flowrt_kernels.registry import BatchAxis, Call
from flowrt_kernels.sizes import Shape
from flowrt_kernels.specs import Spec


def with_bias(x: Array, bias: Array | None) -> Array:
    """`x` plus one value for each index of its last axis."""
    if bias is None:
        return x
    require_shape(bias, "the bias", x.shape[-1:])
    total: Array = x + bias
    return total


@microsoft_op("Gelu", infer=like_float_input, rows=elementwise, kind="elementwise")
def gelu(x: Array, /) -> Any:
    return activations.gelu(x)


@microsoft_op("BiasGelu", infer=like_float_input, rows=elementwise, kind="elementwise")
@widened
def bias_gelu(x: Array, bias: Array, /) -> Any:
    return activations.gelu(with_bias(x, bias))


@microsoft_op("FastGelu", infer=like_float_input, rows=elementwise, kind="elementwise")
@widened
def fast_gelu(x: Array, bias: Array | None = None, /) -> Any:
    return activations.gelu(with_bias(x, bias), approximate="tanh")


@microsoft_op("QuickGelu", infer=like_float_input, rows=elementwise, kind="elementwise")
def quick_gelu(x: Array, /, *, alpha: float = 1.702) -> Any:
    return activations.swish(x, alpha=alpha)


def _operand_axes(rank: int, transposed: int, batch_inside: int) -> list[int]:
    """With `batch_inside`, the batch axes are those between the first and the last."""
    axes = list(range(rank))
    if batch_inside:
        if rank < 3:
            raise ValueError(f"transBatchA and transBatchB need rank 3 or more, got {rank}")
        axes = [*axes[1:-1], 0, rank - 1]
    return axes[:-2] + axes[-2:][::-1] if transposed else axes


def _infer_fused_matmul(call: Call) -> Spec:
    def arranged(shape: Shape | None, side: str) -> Shape | None:
        if shape is None:
            return None
        flags = call.attributes[f"trans{side}"], call.attributes[f"transBatch{side}"]
        return tuple(shape[axis] for axis in _operand_axes(len(shape), *flags))

    shape = matmul_shape(arranged(call[0].shape, "A"), arranged(call[1].shape, "B"))
    return Spec(call[0].dtype, shape)


def _fused_matmul_rows(call: Call) -> Iterable[BatchAxis]:
    if call.attributes["transBatchA"] or call.attributes["transBatchB"]:
        return []
    if call.attributes["transA"] or call.attributes["transB"]:
        stacked = min(rank_of(call), rank_of(call, 1)) > 1
        return aligned(0, 1, core=2)(call) if stacked else []
    return matrix_product()(call)


@microsoft_op(
    "FusedMatMul", infer=_infer_fused_matmul, rows=_fused_matmul_rows, flops=flop_rules.matmul
)
@widened
def fused_matmul(
    a: Array,
    b: Array,
    /,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Array:
    y = matmul(
        a.transpose(_operand_axes(a.ndim, transA, transBatchA)),
        b.transpose(_operand_axes(b.ndim, transB, transBatchB)),
    )
    if alpha != 1:
        y *= alpha
    return y


def _infer_fused_gemm(call: Call) -> Spec:
    return infer_as("Gemm", call.inputs, **call.attributes)


@microsoft_op("FusedGemm", infer=_infer_fused_gemm, rows=general_product(), flops=flop_rules.matmul)
@widened
def fused_gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    /,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    y = matrix_gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return activate(y, activation, [given.get(name) for name in parameter_names(activation) or ()])


@microsoft_op("FusedConv", infer=infer_conv, rows=leading(0, 3), flops=flop_rules.conv)
@widened
def fused_conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    addend: Array | None = None,
    /,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Any:
    y = conv(
        x,
        w,
        bias,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    if addend is not None:
        require_shape(addend, "Z", y.shape)
        y += addend
    return activate(y, activation, activation_params)

"""Matrix products and determinants."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from flowrt_kernels import sizes
from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.common import flop_rules
from flowrt_kernels.ops.common.elementwise import check_broadcast, common_type, differ, type_of
from flowrt_kernels.ops.common.precision import narrow, widen, widened
from flowrt_kernels.ops.common.row_rules import aligned, general_product, matrix_product
from flowrt_kernels.ops.common.shape_rules import broadcast_shapes
from flowrt_kernels.ops.common.summation import long_product
from flowrt_kernels.registry import Call, op
from flowrt_kernels.sizes import Dim, Shape
from flowrt_kernels.specs import Spec


def _check_inner(left: Dim, right: Dim) -> None:
    if differ(left, right):
        raise ValueError(f"inner dimensions must match, got {left} and {right}")


def _check_rank(name: str, shape: Shape | None, rank: int) -> None:
    if shape is not None and len(shape) != rank:
        raise ValueError(f"{name} must have rank {rank}, got {len(shape)}")


def _check_factors(a: Shape, b: Shape) -> None:
    if not a or not b:
        raise ValueError("a matrix product cannot take a scalar")
    _check_inner(a[-1], b[-2] if len(b) > 1 else b[0])


def matmul_shape(a: Shape | None, b: Shape | None) -> Shape | None:
    if a is None or b is None:
        return None
    _check_factors(a, b)
    columns = b[-1:] if len(b) > 1 else ()
    return (*(broadcast_shapes(a[:-2], b[:-2]) or ()), *a[-2:-1], *columns)


def _product(a: Array, b: Array) -> Array:
    _check_factors(a.shape, b.shape)
    if a.ndim > 2 and b.ndim == 2:  # one BLAS call, where NumPy would make one for each matrix
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return long_product(rows, b).reshape(*a.shape[:-1], b.shape[1])
    return long_product(a, b)


def _infer_matmul(call: Call) -> Spec:
    a, b = call[0], call[1]
    return Spec(common_type(a.dtype, b.dtype), matmul_shape(a.shape, b.shape))


@op("MatMul", infer=_infer_matmul, rows=matrix_product(), flops=flop_rules.matmul)
def matmul(a: Array, b: Array, /) -> Array:
    if a.dtype != b.dtype:
        common_type(a.dtype, b.dtype)
    return narrow(_product(widen(a), widen(b)), a.dtype)


def _swapped(shape: Shape, swap: int) -> Shape:
    return shape[:-2] + shape[-2:][::-1] if swap else shape


def _gemm_spec(call: Call, a: Shape | None) -> Spec:
    b, c = call[1].shape, call.optional(2)
    _check_rank("B", b, 2)
    b = _swapped(b or (sizes.unknown(), sizes.unknown()), call.attributes["transB"])
    shape = None if a is None else matmul_shape(_swapped(a, call.attributes["transA"]), b)
    if c is not None:
        check_broadcast("C", c.shape, shape)
    return Spec(type_of(*call.inputs), shape)


def _infer_matrix_gemm(call: Call) -> Spec:
    _check_rank("A", call[0].shape, 2)
    return _gemm_spec(call, call[0].shape or (sizes.unknown(), sizes.unknown()))


def _scaled(x: Array, factor: float) -> Any:
    """`x * factor`. A whole factor keeps integers exact."""
    if factor == 1:
        return x
    whole = x.dtype.kind in "iu" and float(factor).is_integer()
    return x * np.asarray(int(factor)).astype(x.dtype) if whole else x * factor


@op(
    "Gemm",
    since=29,
    infer=lambda call: _gemm_spec(call, call[0].shape),
    rows=general_product(),
    flops=flop_rules.matmul,
)
@widened
def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    /,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    _check_rank("B", b.shape, 2)
    y = _scaled(_product(a.mT if transA and a.ndim > 1 else a, b.T if transB else b), alpha)
    if c is None:
        return y
    check_broadcast("C", c.shape, y.shape)
    return y + _scaled(c, beta) if beta else y


@op("Gemm", infer=_infer_matrix_gemm, rows=general_product(), flops=flop_rules.matmul)
def matrix_gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    /,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 0,
) -> Any:
    """Before opset 7, C is broadcast only if the attribute `broadcast` says so."""
    _check_rank("A", a.shape, 2)
    return gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)


def _grouped_shape(x: Shape, weights: Shape, groups: Shape, bias: Shape | None) -> Shape:
    _check_rank("input", x, 2)
    _check_rank("weights", weights, 3)
    _check_rank("group_indices", groups, 2)
    _check_rank("bias", bias, 2)
    _check_inner(x[1], weights[1])
    if differ(x[0], groups[0]):
        raise ValueError(f"group_indices must have the input's {x[0]} rows, got {groups[0]}")
    if bias is not None and any(map(differ, bias, weights[::2])):
        raise ValueError(f"bias must have shape {list(weights[::2])}, got {list(bias)}")
    return (*groups, weights[2])


def _infer_grouped_matmul(call: Call) -> Spec:
    x, weights, groups = (
        call[index].shape or tuple(sizes.unknown() for _ in range(rank))
        for index, rank in enumerate((2, 3, 2))
    )
    bias = call.optional(3)
    weights = _swapped(weights, call.attributes["transB"])
    shape = _grouped_shape(x, weights, groups, None if bias is None else bias.shape)
    return Spec(type_of(call[0], call[1], bias), shape)


@op("GroupedMatMul", since=29, infer=_infer_grouped_matmul, flops=flop_rules.matmul)
def grouped_matmul(
    x: Array, weights: Array, groups: Array, bias: Array | None = None, /, *, transB: int = 0
) -> Array:
    """One product for each group in use. The weights of the others are never read."""
    bias_shape = None if bias is None else bias.shape
    _grouped_shape(x.shape, _swapped(weights.shape, transB), groups.shape, bias_shape)
    weights = weights.mT if transB else weights
    result = np.empty((*groups.shape, weights.shape[2]), x.dtype)
    for group in sorted(set(groups.ravel().tolist())):
        if not 0 <= group < len(weights):
            raise IndexError(f"group {group} is out of range for {len(weights)} groups")
        rows, selections = np.nonzero(groups == group)
        product = widen(x[rows]) @ widen(weights[group])
        result[rows, selections] = product if bias is None else product + widen(bias[group])
    return result


def _determinant_shape(shape: Shape) -> Shape:
    if len(shape) < 2 or differ(shape[-1], shape[-2]):
        raise ValueError(f"the last two axes must be square, got shape {list(shape)}")
    return shape[:-2]


def _infer_determinant(call: Call) -> Spec:
    shape = call[0].shape
    return Spec(call[0].dtype, None if shape is None else _determinant_shape(shape))


@op("Det", since=11, infer=_infer_determinant, rows=aligned(0, core=2))
@widened
def determinant(x: Array, /) -> Any:
    _determinant_shape(x.shape)
    return np.linalg.det(x)

"""Matrix products, attention and the normalizations of rows."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from flowrt.backends.cpu.lowerings.formulas import fused_activation
from flowrt.backends.cpu.lowerings.matrices import packed_matrix
from flowrt.backends.cpu.lowerings.registry import Lowered, Site, lowering
from flowrt_kernels.dtypes import FLOAT32
from flowrt_kernels.simd.kernels.movement.copy import reshape
from flowrt_kernels.simd.kernels.products import bfloat16, narrow
from flowrt_kernels.simd.kernels.products.attention import attention
from flowrt_kernels.simd.kernels.products.batched import batched_matmul
from flowrt_kernels.simd.kernels.statistics.group_norm import group_norm
from flowrt_kernels.simd.kernels.statistics.log_softmax import log_softmax
from flowrt_kernels.simd.kernels.statistics.norm import layer_norm
from flowrt_kernels.simd.kernels.statistics.softmax import softmax
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import View


@lowering("flowrt.Linear")
def linear(site: Site) -> Lowered:
    return _packed_product(site, site.node.attribute("transposed"), site.inputs(0, 2, 3))


@lowering("MatMul")
def product(site: Site) -> Lowered:
    site.require_float32()
    weight = site.weight(1)
    if weight is None or len(weight.shape) != 2:
        return Lowered(batched_matmul, site.inputs(0, 1))
    return _packed_product(site, 0, [site.node.inputs[0], "", ""])


@lowering("Gemm")
def general_product(site: Site) -> Lowered:
    node, get = site.node, site.node.attribute
    site.require_float32()
    site.constant(1, "weights")
    site.require(site.rank(0) == site.rank(1) == 2, "its operands are not matrices")
    site.require(get("alpha") == get("beta") == 1, "its alpha or beta is not 1")
    site.require(not get("transA"), "it transposes its first operand")
    # The kernel's residual broadcasts as Gemm's C does, while its bias must be a row.
    return _packed_product(site, int(bool(get("transB"))), [node.inputs[0], "", node.input(2)])


def _packed_product(site: Site, transposed: int, operands: list[str]) -> Lowered:
    """`operands` are the left side, the bias and the residual."""
    weight, activation = site.constant(1, "weights"), fused_activation(site.node)
    depth, columns = weight.shape[:: -1 if transposed else 1]
    paired = site.uses_bfloat16 and bfloat16.pays(depth, columns)
    matmul: Callable[..., View] = partial(bfloat16.matmul, depth=depth) if paired else narrow.matmul
    packed = packed_matrix(site, weight, bool(transposed), paired)

    def launch(tape: Tape, x: View, bias: View | None, residual: View | None) -> View:
        return matmul(tape, x, packed, bias=bias, residual=residual, activation=activation)

    kind = site.node.op, depth, columns, packed.panels.dtype, activation
    return Lowered(launch, operands, kind=kind, held=[packed.panels])


@lowering("flowrt.Attention", "flowrt.GuardedAttention")
def fused_attention(site: Site) -> Lowered:
    guarded = site.node.op == "flowrt.GuardedAttention"
    launch = partial(attention, scale=site.node.attribute("scale"), guarded=guarded)
    return Lowered(launch, site.inputs(0, 1, 2, 3), kind=site.kind)


@lowering("Softmax", "LogSoftmax")
def softmax_along_axis(site: Site) -> Lowered:
    site.require_float32()
    axis = site.node.attribute("axis")
    normalize = softmax if site.node.op == "Softmax" else log_softmax
    if site.node.operator.since >= 13:
        return Lowered(partial(normalize, axis=axis), site.inputs(0))

    def launch(tape: Tape, x: View) -> View:
        """Before opset 13, Softmax spans all the axes from `axis` on."""
        rows = (*x.shape[: x.axis(axis)], math.prod(x.shape[x.axis(axis) :]))
        return reshape(tape, normalize(tape, reshape(tape, x, rows)), x.shape)

    return Lowered(launch, site.inputs(0))


@lowering("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def normalization(site: Site) -> Lowered:
    node, axis = site.node, site.node.attribute("axis")
    site.require_float32()
    site.require(not any(node.outputs[1:]), "it also gives its statistics")
    site.require(node.attribute("stash_type") == 1, "its stash_type is not float32")
    rank = site.rank(0)
    normalized_axes = rank - axis if axis >= 0 else -axis
    fits = all(site.rank(index) <= normalized_axes for index in (1, 2) if node.input(index))
    site.require(fits, "its scale or bias has more axes than it normalizes")
    epsilon, centered = node.attribute("epsilon"), node.op == "LayerNormalization"

    def launch(tape: Tape, x: View, scale: View, bias: View | None) -> View:
        # An instance norm that was spelled out in ReduceMeans keeps a convolution's layout.
        channels_last = x.ndim > 2 and x.axis(axis) == 2 and x.strides[1] == 1 < x.shape[1]
        if centered and channels_last and scale.size == 1 and not bias:
            gains = reshape(tape, scale, (1,)).broadcast_to(x.shape[1:2])
            zeros = tape.constant(np.zeros(1, FLOAT32)).broadcast_to(gains.shape)
            return group_norm(tape, x, gains, zeros, epsilon=epsilon)
        return layer_norm(tape, x, scale, bias, axis=axis, epsilon=epsilon, centered=centered)

    return Lowered(launch, site.inputs(0, 1, 2), kind=site.kind)

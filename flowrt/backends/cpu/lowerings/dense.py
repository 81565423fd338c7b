"""Matrix products, attention and the normalizations of rows."""

from functools import partial

from flowrt.backends.cpu.lowerings.formulas import fused_activation
from flowrt.backends.cpu.lowerings.registry import Lowered, Site, lowering
from flowrt_kernels.simd.kernels.products import gemm
from flowrt_kernels.simd.kernels.products.attention import attention
from flowrt_kernels.simd.kernels.products.batched import batched_matmul
from flowrt_kernels.simd.kernels.statistics.norm import layer_norm
from flowrt_kernels.simd.kernels.statistics.softmax import softmax
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import View


@lowering("flowrt.Linear")
def linear(site: Site) -> Lowered | None:
    weight, transposed = site.weight(1), site.node.attribute("transposed")
    if weight is None:
        return None
    packed = site.packed(
        weight, ("panels", transposed), lambda w: gemm.pack(w.T if transposed else w)
    )
    activation = fused_activation(site.node)

    def launch(tape: Tape, x: View, bias: View | None, residual: View | None) -> View:
        return gemm.matmul(tape, x, packed, bias=bias, residual=residual, activation=activation)

    kind = site.node.op, packed.depth, packed.columns, activation
    return Lowered(launch, site.inputs(0, 2, 3), kind=kind, held=[packed.panels])


@lowering("MatMul")
def product(site: Site) -> Lowered | None:
    return Lowered(batched_matmul, site.inputs(0, 1)) if site.is_float32() else None


@lowering("flowrt.Attention", "flowrt.GuardedAttention")
def fused_attention(site: Site) -> Lowered:
    guarded = site.node.op == "flowrt.GuardedAttention"
    launch = partial(attention, scale=site.node.attribute("scale"), guarded=guarded)
    return Lowered(launch, site.inputs(0, 1, 2, 3), kind=site.kind)


@lowering("Softmax")
def softmax_along_axis(site: Site) -> Lowered | None:
    if site.node.operator.since < 13 or not site.is_float32():
        return None
    return Lowered(partial(softmax, axis=site.node.attribute("axis")), site.inputs(0))


@lowering("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def normalization(site: Site) -> Lowered | None:
    node, rank = site.node, site.spec(0).rank
    if rank is None or not site.is_float32() or any(node.outputs[1:]):
        return None
    axis = node.attribute("axis")
    normalized_axes = rank - axis if axis >= 0 else -axis
    ranks = [site.spec(index).rank for index in (1, 2) if node.input(index)]
    if node.attribute("stash_type") != 1 or any(r is None or r > normalized_axes for r in ranks):
        return None
    launch = partial(
        layer_norm,
        axis=axis,
        epsilon=node.attribute("epsilon"),
        centered=node.op == "LayerNormalization",
    )
    return Lowered(launch, site.inputs(0, 1, 2), kind=site.kind)

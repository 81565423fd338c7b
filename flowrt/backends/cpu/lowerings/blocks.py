"""Products with block-quantized weights, and embeddings from them."""

from flowrt.backends.cpu.lowerings.formulas import fused_activation
from flowrt.backends.cpu.lowerings.registry import Lowered, Refusal, Site, lowering
from flowrt.backends.cpu.rewrites.blocks import (
    BNB4,
    NBITS,
    BlockWeights,
    product_weights,
    table_weights,
)
from flowrt_kernels.dtypes import INT64
from flowrt_kernels.simd.kernels.products.block_gather import block_gather
from flowrt_kernels.simd.kernels.products.block_gemm import block_matmul
from flowrt_kernels.simd.kernels.products.block_weights import PackedBlocks, pack_blocks
from flowrt_kernels.simd.kernels.products.panel import PANEL
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import View


def _packed(site: Site, weights: BlockWeights) -> PackedBlocks:
    codes, scales, zeros, depth, bits, levels = weights

    def pack() -> PackedBlocks:
        points, size = zeros.read() if zeros else None, codes.shape[2] * 8 // bits
        return pack_blocks(codes.pieces(PANEL), scales.read(), points, depth, bits, size, levels)

    name = "blocks", scales.key, zeros and zeros.key, depth, bits, levels
    return site.weights.cached(codes, name, pack)


@lowering("flowrt.BlockLinear")
def block_linear(site: Site) -> Lowered:
    get, activation = site.node.attribute, fused_activation(site.node)
    codes, scales, zeros = site.constant(1, "weights"), site.constant(4, "scales"), site.weight(5)
    packed = _packed(site, BlockWeights(codes, scales, zeros, get("K"), get("bits"), get("levels")))

    def launch(tape: Tape, x: View, bias: View | None, residual: View | None) -> View:
        return block_matmul(
            tape,
            x,
            packed,
            int8_rows=get("int8_rows"),
            bias=bias,
            residual=residual,
            activation=activation,
        )

    return Lowered(
        launch, site.inputs(0, 2, 3), kind=(site.kind, packed.layout), held=packed.arrays
    )


@lowering(NBITS, BNB4)
def unfused_block_product(site: Site) -> Lowered:
    """Only says why the node did not become a BlockLinear."""
    product_weights(site.graph, site.node)
    raise Refusal("the rewrite make_block_linear is turned off")


@lowering("com.microsoft.GatherBlockQuantized")
def block_embedding(site: Site) -> Lowered:
    site.require_type(INT64, 1)
    packed = _packed(site, table_weights(site.graph, site.node))
    return Lowered(lambda tape, indices: block_gather(tape, packed, indices), site.inputs(1))

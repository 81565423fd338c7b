"""Products of 8-bit codes, products with block-quantized weights, and dynamic quantization."""

import numpy as np

from flowrt.backends.cpu.lowerings.formulas import fused_activation
from flowrt.backends.cpu.lowerings.registry import Lowered, Site, lowering
from flowrt.backends.cpu.rewrites.quantized import has_constant_codes
from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.quantization.packing import split_bytes
from flowrt_kernels.simd.kernels.pointwise.quantize import dynamic_quantize
from flowrt_kernels.simd.kernels.products.block_gemm import block_matmul, pack_blocks
from flowrt_kernels.simd.kernels.products.integer_gemm import (
    PackedCodes,
    integer_matmul,
    pack_codes,
)
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import View


def _codes(site: Site, zero_index: int) -> PackedCodes:
    weight, zero = site.graph.constants[site.node.inputs[1]], site.weight(zero_index)
    zeros = None if zero is None else zero.read()
    return site.weights.form(weight, ("codes", zero and zero.key), lambda w: pack_codes(w, zeros))


@lowering("MatMulInteger")
def integer_product(site: Site) -> Lowered | None:
    if not has_constant_codes(site.graph, *site.inputs(0, 1, 2, 3)):
        return None
    codes = _codes(site, 3)
    return Lowered(lambda tape, x, zero: integer_matmul(tape, x, codes, zero), site.inputs(0, 2))


@lowering("flowrt.QuantizedLinear")
def quantized_linear(site: Site) -> Lowered:
    codes, activation = _codes(site, 6), fused_activation(site.node)

    def launch(tape: Tape, x: View, *operands: View | None) -> View:
        bias, residual, scale, zero = operands
        return integer_matmul(
            tape, x, codes, zero, scale=scale, bias=bias, residual=residual, activation=activation
        )

    kind = site.kind, codes.depth, codes.columns, codes.small
    return Lowered(launch, site.inputs(0, 2, 3, 4, 5), kind=kind, held=[codes.panels])


@lowering("DynamicQuantizeLinear")
def dynamic_quantization(site: Site) -> Lowered | None:
    return Lowered(dynamic_quantize, site.inputs(0)) if site.is_float32() else None


@lowering("com.microsoft.MatMulNBits")
def block_product(site: Site) -> Lowered | None:
    get, node = site.node.attribute, site.node
    depth, columns, size, bits = get("K"), get("N"), get("block_size"), get("bits")
    weight, scales, zero = site.weight(1), site.weight(2), site.weight(3)
    if weight is None or scales is None or (node.input(3) and zero is None) or node.input(4):
        return None
    if bits not in (4, 8) or size < 16 or size.bit_count() != 1 or get("weight_prepacked"):
        return None
    blocks = -(-depth // size)
    if not site.is_float32(0, 2, 5) or weight.dtype != np.uint8 or min(depth, columns) < 1:
        return None
    if (weight.size, scales.size) != (columns * blocks * size * bits // 8, columns * blocks):
        return None
    if node.input(5) and site.spec(5).shape != (columns,):
        return None
    zeros = _zero_points(None if zero is None else zero.read(), columns, blocks, bits)
    if zeros is None:
        return None
    factors = scales.read().reshape(columns, blocks)
    packed = site.weights.form(
        weight,
        ("blocks", depth, size, bits, scales.key, zero and zero.key),
        lambda w: pack_blocks(w.reshape(columns, blocks, -1), factors, zeros, depth, bits),
    )
    return Lowered(lambda tape, x, b: block_matmul(tape, x, packed, bias=b), site.inputs(0, 5))


def _zero_points(stored: Array | None, columns: int, blocks: int, bits: int) -> Array | None:
    """One for each column and block, or None if they have the wrong size."""
    if stored is None:
        return np.full((columns, blocks), 2 ** (bits - 1), np.uint8)
    is_packed = stored.dtype == np.uint8
    if stored.size != columns * (-(-blocks * bits // 8) if is_packed else blocks):
        return None
    rows = stored.reshape(columns, -1)
    return split_bytes(rows, bits)[:, :blocks] if is_packed else rows

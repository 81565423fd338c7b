"""Products of 8-bit codes, products with block-quantized weights, and dynamic quantization."""

import numpy as np

from flowrt.backends.cpu.lowerings.formulas import fused_activation
from flowrt.backends.cpu.lowerings.registry import Lowered, Refusal, Site, lowering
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
def integer_product(site: Site) -> Lowered:
    site.constant(1, "weights")
    site.require(
        has_constant_codes(site.graph, *site.inputs(0, 1, 2, 3)),
        "the vector kernel takes one zero point for A, and a matrix B with constant zero points",
    )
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
def dynamic_quantization(site: Site) -> Lowered:
    site.require_float32()
    return Lowered(dynamic_quantize, site.inputs(0))


@lowering("com.microsoft.MatMulNBits")
def block_product(site: Site) -> Lowered:
    get, node = site.node.attribute, site.node
    depth, columns, size, bits = get("K"), get("N"), get("block_size"), get("bits")
    weight, scales = site.constant(1, "weights"), site.constant(2, "scales")
    zero = site.constant(3, "zero points") if node.input(3) else None
    site.require_float32(0, 2, 5)
    site.require_type(np.dtype(np.uint8), 1)
    site.require(not node.input(4), "it has group indices")
    site.require(not get("weight_prepacked"), "its weights are packed for another runtime")
    site.require(bits in (4, 8), f"its weights have {bits} bits, not 4 or 8")
    site.require(size >= 16 and size.bit_count() == 1, "its block_size is not 16, 32, 64 or so on")
    blocks = -(-depth // size)
    sizes = columns * blocks * size * bits // 8, columns * blocks
    fits = min(depth, columns) >= 1 and (weight.size, scales.size) == sizes
    site.require(fits, "its weights or scales do not fit K and N")
    site.require(not node.input(5) or site.spec(5).shape == (columns,), "its bias is not a row")
    zeros = _zero_points(None if zero is None else zero.read(), columns, blocks, bits)
    factors = scales.read().reshape(columns, blocks)
    packed = site.weights.form(
        weight,
        ("blocks", depth, size, bits, scales.key, zero and zero.key),
        lambda w: pack_blocks(w.reshape(columns, blocks, -1), factors, zeros, depth, bits),
    )
    return Lowered(lambda tape, x, b: block_matmul(tape, x, packed, bias=b), site.inputs(0, 5))


def _zero_points(stored: Array | None, columns: int, blocks: int, bits: int) -> Array:
    """One for each column and block."""
    if stored is None:
        return np.full((columns, blocks), 2 ** (bits - 1), np.uint8)
    is_packed = stored.dtype == np.uint8
    if stored.size != columns * (-(-blocks * bits // 8) if is_packed else blocks):
        raise Refusal("its zero points have the wrong size")
    rows = stored.reshape(columns, -1)
    return split_bytes(rows, bits)[:, :blocks] if is_packed else rows

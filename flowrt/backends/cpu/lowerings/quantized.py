"""Products of 8-bit codes, and dynamic quantization."""

from flowrt.backends.cpu.lowerings.formulas import fused_activation
from flowrt.backends.cpu.lowerings.registry import Lowered, Site, lowering
from flowrt.backends.cpu.rewrites.quantized import has_constant_codes
from flowrt_kernels.simd.kernels.pointwise.quantize import dynamic_quantize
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

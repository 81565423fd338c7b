"""Convolutions of 8-bit codes, whose results are int32 sums, floats or codes."""

from functools import partial

import numpy as np

from flowrt.backends.cpu.lowerings.formulas import fused_activation
from flowrt.backends.cpu.lowerings.registry import Lowered, Site, lowering
from flowrt.backends.cpu.lowerings.spatial import constant_filters
from flowrt.backends.cpu.rewrites.integer_conv import FUSED_QLINEAR_CONV
from flowrt.passes.rules.epilogues import QUANTIZED_CONV
from flowrt_kernels.dtypes import FLOAT32, Array, DType
from flowrt_kernels.ops.quantization.products import INT32
from flowrt_kernels.simd.kernels.quantized.conv import (
    CodeFilters,
    convolve_codes,
    pack_code_filters,
)
from flowrt_kernels.simd.kernels.quantized.requantize import (
    Addition,
    codes_output,
    encoding_of,
    floats_output,
)
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import View


def parameter(site: Site, index: int, dtype: DType, filters: int = 1) -> Array:
    """A constant scale or zero point: one number, or else one for each of the `filters`."""
    weight = site.constant(index, "scales and zero points")
    site.require_type(dtype, index)
    site.require(weight.shape in ((), (1,), (filters,)), "a scale or zero point has a wrong shape")
    return weight.read().ravel()


def _filters(site: Site, index: int, zero_index: int) -> CodeFilters:
    site.code_type(0)
    weight, window, groups = constant_filters(site, index)
    dtype = site.code_type(index)
    zero = np.zeros(1, dtype)
    if site.node.input(zero_index):
        zero = parameter(site, zero_index, dtype, weight.shape[0])
    name = "code filters", window, groups, zero.tobytes()
    return site.weights.form(weight, name, lambda w: pack_code_filters(w, zero, window, groups))


@lowering("ConvInteger")
def integer_convolution(site: Site) -> Lowered:
    filters = _filters(site, 1, 3)
    return Lowered(lambda tape, x, zero: convolve_codes(tape, x, filters, zero), site.inputs(0, 2))


@lowering(QUANTIZED_CONV)
def scaled_convolution(site: Site) -> Lowered:
    filters, activation = _filters(site, 1, 6), fused_activation(site.node)

    def launch(tape: Tape, x: View, scale: View, *operands: View | None) -> View:
        bias, residual, zero, integer_bias = operands
        output = partial(floats_output, scale=scale, bias=bias, activation=activation)
        return convolve_codes(tape, x, filters, zero, integer_bias, residual, output)

    return Lowered(launch, site.inputs(0, 4, 2, 3, 5, 7))


@lowering("QLinearConv", FUSED_QLINEAR_CONV)
def requantized_convolution(site: Site) -> Lowered:
    site.require_type(INT32, 8)
    dtype, shape = site.code_type(7), site.constant(3, "weights").shape
    count, clip = shape[0] if shape else 1, site.node.attributes.get("clip") or ()
    y_scale, y_zero = parameter(site, 6, FLOAT32), parameter(site, 7, dtype)
    with np.errstate(all="ignore"):
        factors = parameter(site, 1, FLOAT32) * parameter(site, 4, FLOAT32, count) / y_scale
    factors, encoding, addition = np.resize(factors, count), encoding_of(y_zero, *clip), None
    if site.node.input(9):
        scale, sum_scale = (parameter(site, at, FLOAT32).item() for at in (10, 12))
        zero, sum_zero = parameter(site, 11, site.code_type(9)), parameter(site, 13, dtype)
        encoding, last = encoding_of(y_zero), encoding_of(sum_zero, *clip)
        addition = Addition(y_scale.item(), scale, zero.item(), sum_scale, last)
    filters = _filters(site, 3, 5)
    output = partial(codes_output, dtype=dtype, encoding=encoding, addition=addition)

    def launch(tape: Tape, x: View, *operands: View | None) -> View:
        zero, bias, residual = operands
        scaled = partial(output, factors=tape.constant(factors))
        return convolve_codes(tape, x, filters, zero, bias, residual, scaled)

    return Lowered(launch, site.inputs(0, 2, 8, 9))

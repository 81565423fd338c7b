"""Matrix products of 8-bit codes, and dynamic quantization."""

from collections.abc import Callable
from functools import partial

import numpy as np

from flowrt.backends.cpu.lowerings.formulas import fused_activation
from flowrt.backends.cpu.lowerings.integer_conv import parameter
from flowrt.backends.cpu.lowerings.registry import Lowered, Refusal, Site, lowering
from flowrt.backends.cpu.rewrites.quantized import INT8_LINEAR, integer_product_misfit, is_packable
from flowrt_kernels.dtypes import FLOAT32, Array
from flowrt_kernels.ops.quantization.products import INT32
from flowrt_kernels.simd.kernels.pointwise.quantize import dynamic_quantize
from flowrt_kernels.simd.kernels.products.int8_linear import int8_matmul, pack_int8
from flowrt_kernels.simd.kernels.products.integer_gemm import (
    MakeOutput,
    batched_integer_matmul,
    integer_matmul,
)
from flowrt_kernels.simd.kernels.quantized.packing import pack_matrix
from flowrt_kernels.simd.kernels.quantized.requantize import (
    codes_output,
    encoding_of,
    floats_output,
    sums_output,
)
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import View

_Operands = tuple[int, int, int, int]
"""Which inputs are A, B and their zero points."""

_Ending = Callable[..., tuple[View | None, MakeOutput]]
"""From a tape and the views of a node's other inputs, to an int32 bias and the output."""


def _product(
    site: Site, operands: _Operands, ending: _Ending, *others: int, repeats: bool = False
) -> Lowered:
    """A launch `repeats` if its ending holds no constant that may differ between nodes."""
    a, b, a_zero, b_zero = site.inputs(*operands)
    turn_a, turn_b = (bool(site.node.attributes.get(name)) for name in ("transA", "transB"))
    if misfit := integer_product_misfit(site.graph, a, b, a_zero, b_zero, turn_b):
        raise Refusal(misfit)

    def turned(x: View, turn: bool) -> View:
        return x.transpose((1, 0)) if turn else x

    if not is_packable(site.graph, b, b_zero):

        def computed(tape: Tape, x: View, w: View, *rest: View | None) -> View:
            x, w = turned(x, turn_a), turned(w, turn_b)
            return batched_integer_matmul(tape, x, w, rest[0], rest[1], *ending(tape, *rest[2:]))

        tensors = site.inputs(*operands, *others)
        return Lowered(computed, tensors, kind=(site.kind, "computed") if repeats else None)

    weight = site.graph.constants[b]
    zeros = site.graph.constants[b_zero].read() if b_zero else np.zeros((), weight.dtype)
    name = "codes", turn_b, zeros.tobytes()
    codes = site.weights.form(weight, name, lambda w: pack_matrix(w.T if turn_b else w, zeros))

    def launch(tape: Tape, x: View, zero: View | None, *rest: View | None) -> View:
        return integer_matmul(tape, turned(x, turn_a), codes, zero, *ending(tape, *rest))

    kind = (site.kind, codes.depth, codes.columns, codes.has_zero_points) if repeats else None
    return Lowered(launch, [a, a_zero, *site.inputs(*others)], kind=kind, held=[codes.panels])


@lowering("MatMulInteger")
def integer_product(site: Site) -> Lowered:
    return _product(site, (0, 1, 2, 3), lambda tape: (None, sums_output), repeats=True)


@lowering("flowrt.QuantizedLinear")
def quantized_linear(site: Site) -> Lowered:
    output = partial(floats_output, activation=fused_activation(site.node))

    def ending(tape: Tape, bias: View, residual: View, scale: View) -> tuple[None, MakeOutput]:
        return None, partial(output, scale=scale, bias=bias, residual=residual)

    return _product(site, (0, 1, 5, 6), ending, 2, 3, 4, repeats=True)


@lowering("QLinearMatMul")
def requantized_product(site: Site) -> Lowered:
    return _product(site, (0, 3, 2, 5), _rescaling(site, _factors(site, -1), 6))


@lowering("com.microsoft.QGemm")
def general_integer_product(site: Site) -> Lowered:
    node, axis = site.node, 0 if site.node.attribute("transB") else -1
    site.require(site.rank(0) == site.rank(3) == 2, "its operands are not matrices")
    site.require(bool(node.input(7)) == bool(node.input(8)), "it lacks y_scale or y_zero_point")
    site.require_type(INT32, 6)
    columns = _columns(site, axis)
    rows = (), (1,), (1, 1), (columns,), (1, columns)
    site.require(not node.input(6) or site.spec(6).shape in rows, "its C is not one row")
    factors = _factors(site, axis, node.attribute("alpha"))
    return _product(site, (0, 3, 2, 5), _rescaling(site, factors, 7), 6)


def _columns(site: Site, axis: int) -> int:
    """1 where it is not known, since one scale fits any count."""
    size = (site.spec(3).shape or (1,))[axis]
    return size if isinstance(size, int) else 1


def _factors(site: Site, axis: int, alpha: float = 1.0) -> Array:
    a_scale = parameter(site, 1, FLOAT32)
    b_scale = parameter(site, 4, FLOAT32, _columns(site, axis))
    with np.errstate(all="ignore"):
        factors: Array = np.float32(alpha) * a_scale * b_scale
    return factors


def _rescaling(site: Site, factors: Array, y_scale: int) -> _Ending:
    """To codes, or to floats if the input `y_scale` is omitted. The zero point follows it."""
    if not site.node.input(y_scale):
        return lambda tape, bias: (bias, partial(floats_output, scale=tape.constant(factors)))
    dtype = site.code_type(y_scale + 1)
    encoding = encoding_of(parameter(site, y_scale + 1, dtype))
    with np.errstate(all="ignore"):
        steps = factors / parameter(site, y_scale, FLOAT32)
    output = partial(codes_output, dtype=dtype, encoding=encoding)
    return lambda tape, bias=None: (bias, partial(output, factors=tape.constant(steps)))


@lowering(INT8_LINEAR)
def int8_linear(site: Site) -> Lowered:
    transposed, activation = site.node.attribute("transposed"), fused_activation(site.node)
    weights = site.weights.form(
        site.constant(1, "weights"),
        ("int8", transposed),
        lambda w: pack_int8(w.T if transposed else w),
    )

    def launch(tape: Tape, x: View, bias: View | None, residual: View | None) -> View:
        return int8_matmul(tape, x, weights, bias, residual, activation)

    kind = site.kind, weights.codes.depth, weights.codes.columns
    held = [weights.codes.panels, weights.scales]
    return Lowered(launch, site.inputs(0, 2, 3), kind=kind, held=held)


@lowering("DynamicQuantizeLinear")
def dynamic_quantization(site: Site) -> Lowered:
    site.require_float32()
    return Lowered(dynamic_quantize, site.inputs(0))

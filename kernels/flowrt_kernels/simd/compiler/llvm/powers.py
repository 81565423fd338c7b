"""The LLVM instructions behind the powers of two in `language.py`. AVX-512 has its own."""

from __future__ import annotations

from collections.abc import Callable

from llvmlite import ir

from flowrt_kernels.simd.compiler import host, language
from flowrt_kernels.simd.compiler.language import LANES
from flowrt_kernels.simd.compiler.llvm.primitives import (
    Builder,
    Value,
    intrinsic,
    lanewise,
    primitive,
    shuffle,
)
from flowrt_kernels.simd.compiler.llvm.types import FLOATS, I32

_HAS_AVX512 = LANES == 16 and host.has("avx512dq")
_ALL_LANES, _USUAL_ROUNDING, _DOWNWARDS = ir.IntType(16)(-1), I32(4), I32(1)

_floor = lanewise("floor")


@primitive(language.power_of_two)
def _power_of_two(builder: Builder, n: Value) -> Value:
    # Adding 2**23 leaves the biased exponent in the lowest bits, with no conversion to integer.
    integers = ir.VectorType(I32, n.type.count)
    biased = builder.bitcast(builder.fadd(n, n.type([2.0**23 + 127] * n.type.count)), integers)
    return builder.bitcast(builder.shl(biased, integers([23] * n.type.count)), n.type)


@primitive(language.fraction)
def _fraction(builder: Builder, x: Value) -> Value:
    if not _HAS_AVX512:
        return builder.fsub(x, _floor(builder, x))
    return _by_halves(builder, lambda half: _avx512(builder, "reduce", half, _DOWNWARDS), x)


@primitive(language.scale_down)
def _scale_down(builder: Builder, x: Value, exponent: Value) -> Value:
    def scale(x: Value, exponent: Value) -> Value:
        normal = builder.fcmp_unordered(">=", exponent, FLOATS([-126.0] * LANES))
        if _HAS_AVX512:  # Lanes that are masked off never make a subnormal, which would be slow.
            lanes = builder.bitcast(normal, _ALL_LANES.type)
            return _avx512(builder, "scalef", x, exponent, lanes)
        power = _power_of_two(builder, _floor(builder, exponent))
        return builder.select(normal, builder.fmul(x, power), FLOATS(None))

    return _by_halves(builder, scale, x, exponent)


def _avx512(builder: Builder, name: str, x: Value, y: Value, lanes: Value = _ALL_LANES) -> Value:
    """The other lanes are zero."""
    operands = x, y, FLOATS(None), lanes, _USUAL_ROUNDING
    return intrinsic(builder, f"llvm.x86.avx512.mask.{name}.ps.512", FLOATS, *operands)


def _by_halves(builder: Builder, emit: Callable[..., Value], *operands: Value) -> Value:
    """Extend to pairs what only works on one vector."""
    if operands[0].type == FLOATS:
        return emit(*operands)
    low, high = (
        emit(*[shuffle(builder, x, x, range(at, at + LANES)) for x in operands])
        for at in (0, LANES)
    )
    return shuffle(builder, low, high, range(2 * LANES))

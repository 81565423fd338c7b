"""Conversions between float32 and the bits of float16 and bfloat16, for scalars and vectors.

Where the processor has no instruction, LLVM would call a library that a process may lack. So the
conversion is then written out in integer arithmetic.
"""

from __future__ import annotations

from llvmlite import ir

from flowrt_kernels.simd.compiler import host
from flowrt_kernels.simd.compiler.llvm.primitives import Builder, Value, like
from flowrt_kernels.simd.compiler.llvm.types import I16, I32

_HAS_FLOAT16 = host.has("f16c") or host.IS_ARM
_FLOAT = ir.FloatType()
_INFINITY, _MAGNITUDE = 0x7F800000, 0x7FFFFFFF


def _number(model: Value, value: float) -> Value:
    kind = model.type
    return kind([value] * kind.count) if isinstance(kind, ir.VectorType) else kind(value)


def _widen_float16(builder: Builder, half: Value) -> Value:
    floats = like(half, _FLOAT)
    if _HAS_FLOAT16:
        return builder.fpext(builder.bitcast(half, like(half, ir.HalfType())), floats)
    bits = builder.zext(half, like(half, I32))
    magnitude = builder.and_(bits, _number(bits, 0x7FFF))
    sign = builder.shl(builder.xor(bits, magnitude), _number(bits, 16))
    special = builder.icmp_signed(">=", magnitude, _number(bits, 0x7C00))
    rebias = builder.select(special, _number(bits, 224 << 23), _number(bits, 112 << 23))
    normal = builder.add(builder.shl(magnitude, _number(bits, 13)), rebias)
    small = builder.sitofp(magnitude, floats)
    small = builder.bitcast(builder.fmul(small, _number(small, 2.0**-24)), bits.type)
    subnormal = builder.icmp_signed("<", magnitude, _number(bits, 0x400))
    return builder.bitcast(builder.or_(builder.select(subnormal, small, normal), sign), floats)


def _rounded(builder: Builder, bits: Value, dropped: int) -> Value:
    """`bits >> dropped`, to the nearest, with ties to even."""
    odd = builder.and_(builder.lshr(bits, _number(bits, dropped)), _number(bits, 1))
    nudged = builder.add(builder.add(bits, odd), _number(bits, 2 ** (dropped - 1) - 1))
    return builder.lshr(nudged, _number(bits, dropped))


def _narrow_float16(builder: Builder, x: Value) -> Value:
    if _HAS_FLOAT16:
        return builder.bitcast(builder.fptrunc(x, like(x, ir.HalfType())), like(x, I16))
    bits = builder.bitcast(x, like(x, I32))
    magnitude = builder.and_(bits, _number(bits, _MAGNITUDE))
    sign = builder.lshr(builder.xor(bits, magnitude), _number(bits, 16))
    result = _rounded(builder, builder.sub(magnitude, _number(bits, 112 << 23)), 13)
    # Adding 0.5 leaves a small value's multiple of 2**-24 in the lowest bits, rounded.
    shifted = builder.fadd(builder.bitcast(magnitude, x.type), _number(x, 0.5))
    for test, bound, value in (
        ("<", 113 << 23, builder.bitcast(shifted, bits.type)),
        (">=", 143 << 23, _number(bits, 0x7C00)),
        (">", _INFINITY, _number(bits, 0x7E00)),
    ):
        outside = builder.icmp_signed(test, magnitude, _number(bits, bound))
        result = builder.select(outside, value, result)
    return builder.trunc(builder.or_(result, sign), like(x, I16))


def _widen_bfloat16(builder: Builder, half: Value) -> Value:
    bits = builder.zext(half, like(half, I32))
    return builder.bitcast(builder.shl(bits, _number(bits, 16)), like(half, _FLOAT))


def _narrow_bfloat16(builder: Builder, x: Value) -> Value:
    bits, is_nan = builder.bitcast(x, like(x, I32)), builder.fcmp_unordered("uno", x, x)
    result = builder.select(is_nan, _number(bits, 0x7FC0), _rounded(builder, bits, 16))
    return builder.trunc(result, like(x, I16))


WIDEN = {"float16": _widen_float16, "bfloat16": _widen_bfloat16}
NARROW = {"float16": _narrow_float16, "bfloat16": _narrow_bfloat16}

"""The LLVM instructions behind the integer declarations in `language.py`."""

from __future__ import annotations

from llvmlite import ir

from flowrt_kernels.simd.compiler import host, language
from flowrt_kernels.simd.compiler.language import LANES
from flowrt_kernels.simd.compiler.llvm.floats import Builder, Value, intrinsic, primitive, shuffle
from flowrt_kernels.simd.compiler.llvm.types import FLOATS, I8, I32

_WORDS = ir.VectorType(I32, LANES)
_HALVES = ir.VectorType(ir.IntType(16), 2 * LANES)
_BYTES = ir.VectorType(I8, 4 * LANES)

# x86's feature at this width, and its names for multiplying pairs of bytes and of 16-bit halves.
_FEATURE, _BYTE_PAIRS, _HALF_PAIRS = {
    4: ("ssse3", "ssse3.pmadd.ub.sw.128", "sse2.pmadd.wd"),
    8: ("avx2", "avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
    16: ("avx512bw", "avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
}[LANES]


def _has_vnni() -> bool:
    return bool(host.FEATURES.get("avx512vnni") or (LANES < 16 and host.FEATURES.get("avxvnni")))


def _repeated(kind: ir.VectorType, number: int) -> Value:
    return kind([number] * kind.count)


@primitive(language.bit_field)
def _bit_field(builder: Builder, bits: Value, shift: Value, count: Value) -> Value:
    kind = ir.VectorType(I32, bits.type.count)

    def spread(number: Value) -> Value:
        first = builder.insert_element(kind(None), builder.trunc(number, I32), I32(0))
        return shuffle(builder, first, first, [0] * kind.count)

    one = _repeated(kind, 1)
    mask = builder.sub(builder.shl(one, spread(count)), one)
    field = builder.and_(builder.lshr(builder.bitcast(bits, kind), spread(shift)), mask)
    return builder.sitofp(field, bits.type)


@primitive(language.to_floats)
def _to_floats(builder: Builder, integers: Value) -> Value:
    return builder.sitofp(builder.bitcast(integers, _WORDS), FLOATS)


@primitive(language.integer_fma)
def _integer_fma(builder: Builder, *operands: Value) -> Value:
    a, b, c = (builder.bitcast(operand, _WORDS) for operand in operands)
    return builder.bitcast(builder.add(builder.mul(a, b), c), FLOATS)


def _add_half_products(builder: Builder, sums: Value, a: Value, b: Value) -> Value:
    """Add to each lane the products of its two signed 16-bit halves in `a` and `b`."""
    if host.FEATURES.get(_FEATURE):
        pairs = intrinsic(builder, f"llvm.x86.{_HALF_PAIRS}", _WORDS, a, b)
    else:
        wide = ir.VectorType(I32, 2 * LANES)
        each = builder.mul(builder.sext(a, wide), builder.sext(b, wide))
        even, odd = (shuffle(builder, each, each, range(at, 2 * LANES, 2)) for at in (0, 1))
        pairs = builder.add(even, odd)
    return builder.bitcast(builder.add(builder.bitcast(sums, _WORDS), pairs), FLOATS)


@primitive(language.add_byte_products)
def _add_byte_products(builder: Builder, sums: Value, unsigned: Value, signed: Value) -> Value:
    if _has_vnni():
        name = f"llvm.x86.avx512.vpdpbusd.{32 * LANES}"
        a, b = builder.bitcast(unsigned, _BYTES), builder.bitcast(signed, _BYTES)
        total = intrinsic(builder, name, _WORDS, builder.bitcast(sums, _WORDS), a, b)
        return builder.bitcast(total, FLOATS)
    a, b = builder.bitcast(unsigned, _HALVES), builder.bitcast(signed, _HALVES)
    eight = _repeated(_HALVES, 8)
    low = builder.and_(a, _repeated(_HALVES, 255)), builder.ashr(builder.shl(b, eight), eight)
    high = builder.lshr(a, eight), builder.ashr(b, eight)
    return _add_half_products(builder, _add_half_products(builder, sums, *low), *high)


@primitive(language.add_small_byte_products)
def _add_small(builder: Builder, sums: Value, unsigned: Value, signed: Value) -> Value:
    if _has_vnni() or not host.FEATURES.get(_FEATURE):
        return _add_byte_products(builder, sums, unsigned, signed)
    a, b = builder.bitcast(unsigned, _BYTES), builder.bitcast(signed, _BYTES)
    pairs = intrinsic(builder, f"llvm.x86.{_BYTE_PAIRS}", _HALVES, a, b)
    return _add_half_products(builder, sums, pairs, _repeated(_HALVES, 1))

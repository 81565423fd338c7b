"""The LLVM instructions behind the declarations in `compiler/integers.py`."""

from __future__ import annotations

import operator
from typing import Any

from llvmlite import ir
from numba.core import types

from flowrt_kernels.simd.compiler import host, integers, language
from flowrt_kernels.simd.compiler.language import LANES
from flowrt_kernels.simd.compiler.llvm.floats import reduction
from flowrt_kernels.simd.compiler.llvm.memory import load_lanes, store_lanes
from flowrt_kernels.simd.compiler.llvm.primitives import (
    Builder,
    Emitter,
    Value,
    intrinsic,
    lanewise,
    like,
    overload,
    primitive,
    shuffle,
    splat,
)
from flowrt_kernels.simd.compiler.llvm.types import (
    BYTES,
    FLOATS,
    I32,
    I64,
    INT16S,
    INT32S,
    INTEGER_VECTORS,
    VECTOR,
    Raw,
)

# x86's feature at this width, and its names for multiplying pairs of bytes and of 16-bit halves.
_FEATURE, _BYTE_PAIRS, _HALF_PAIRS = {
    4: ("ssse3", "ssse3.pmadd.ub.sw.128", "sse2.pmadd.wd"),
    8: ("avx2", "avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
    16: ("avx512bw", "avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
}[LANES]
_BYTE_SHUFFLE = {4: "ssse3.pshuf.b.128", 8: "avx2.pshuf.b", 16: "avx512.pshuf.b.512"}[LANES]
_BITS = 32 * LANES


class _BFloatType(ir.HalfType):  # type: ignore[misc]
    """llvmlite lacks this type, which only the operands of one intrinsic need."""

    _instance_cache = None

    def __new__(cls) -> _BFloatType:
        return object.__new__(cls)

    def __str__(self) -> str:
        return "bfloat"


def _repeated(kind: ir.VectorType, number: int) -> Value:
    return kind([number] * kind.count)


def _define_vector(declaration: type, vector: Raw) -> None:
    def converted(builder: Builder, value: Value) -> Value:
        kind = vector.register
        if isinstance(value.type, ir.VectorType):
            return builder.bitcast(value, kind)
        return splat(builder, builder.trunc(value, kind.element), kind.count)

    def operand(kind: types.Type) -> types.Type | None:
        return types.int64 if isinstance(kind, types.Integer) else kind if kind == vector else None

    def from_bits(kind: types.Type) -> Any:
        source = kind if kind == VECTOR or kind in INTEGER_VECTORS.values() else operand(kind)
        return source and vector(source)

    overload(declaration, from_bits, types.Any)(lambda _, b, __, values: converted(b, *values))

    def define(function: object, instruction: str) -> None:
        def resolve(*kinds: types.Type) -> Any:
            return vector(vector, b) if kinds[0] == vector and (b := operand(kinds[1])) else None

        @overload(function, resolve, vector, types.Any)
        def emit(context: Any, builder: Builder, _: Any, values: list[Value]) -> Value:
            return getattr(builder, instruction)(values[0], converted(builder, values[1]))

    shift = "lshr" if vector.register == BYTES else "ashr"
    same = {name: name for name in ("add", "sub", "mul", "and_", "or_", "xor")}
    for name, instruction in (same | {"lshift": "shl", "rshift": shift}).items():
        define(getattr(operator, name), instruction)
        define(getattr(operator, f"i{name.rstrip('_')}"), instruction)


for _declaration, _vector in INTEGER_VECTORS.items():
    _define_vector(_declaration, _vector)


# Memory


def _stored_as(pointer: Raw) -> ir.VectorType:
    if pointer.stored not in ("int32", "int16", "int8", "uint8"):
        raise TypeError(f"an Int32Vector cannot be read or written through {pointer}")
    return ir.VectorType(ir.IntType(int(pointer.stored.lstrip("uint"))), LANES)


@primitive(integers.load_integers, typed=True)
def _load_integers(builder: Builder, pointer: Raw, source: Value, count: Value) -> Value:
    stored = load_lanes(builder, source, count, _stored_as(pointer)(None))
    return (builder.zext if pointer.stored == "uint8" else builder.sext)(stored, INT32S)


@primitive(integers.store_integers, typed=True)
def _store_integers(builder: Builder, pointer: Raw, target: Value, x: Value, count: Value) -> None:
    store_lanes(builder, target, builder.trunc(x, _stored_as(pointer)), count)


@primitive(integers.splat_word)
def _splat_word(builder: Builder, source: Value) -> Value:
    word = builder.load(builder.bitcast(source, I32.as_pointer()), align=1)
    return builder.bitcast(splat(builder, word), BYTES)


primitive(integers.load_bytes)(lambda b, source, count: load_lanes(b, source, count, BYTES(None)))
primitive(integers.store_bytes)(store_lanes)


# Lane by lane


@primitive(language.bit_field)
def _bit_field(builder: Builder, bits: Value, shift: Value, count: Value) -> Value:
    kind = like(bits, I32)
    shifts, counts = (splat(builder, builder.trunc(n, I32), kind.count) for n in (shift, count))
    mask = builder.sub(builder.shl(_repeated(kind, 1), counts), _repeated(kind, 1))
    field = builder.and_(builder.lshr(builder.bitcast(bits, kind), shifts), mask)
    return builder.sitofp(field, bits.type)


@primitive(integers.to_integers)
def _to_integers(builder: Builder, x: Value) -> Value:
    if LANES == 16 and host.has("avx512f"):
        operands = x, INT32S(None), ir.IntType(16)(-1), I32(4)  # All lanes, in the usual rounding.
        return intrinsic(builder, "llvm.x86.avx512.mask.cvtps2dq.512", INT32S, *operands)
    if LANES == 8 and host.has("avx"):
        return intrinsic(builder, "llvm.x86.avx.cvt.ps2dq.256", INT32S, x)
    name = f"llvm.fptosi.sat.v{LANES}i32.v{LANES}f32"
    return intrinsic(builder, name, INT32S, lanewise("rint")(builder, x))


def _extreme(name: str) -> Any:
    return lambda b, x, y: lanewise(("u" if x.type == BYTES else "s") + name)(b, x, y)


primitive(integers.to_floats)(lambda builder, x: builder.sitofp(x, FLOATS))
primitive(integers.as_floats)(lambda builder, x: builder.bitcast(x, FLOATS))
primitive(integers.larger)(_extreme("max"))
primitive(integers.smaller)(_extreme("min"))
primitive(integers.less)(lambda builder, a, b: builder.icmp_signed("<", a, b))
primitive(integers.select_integers)(Builder.select)
primitive(integers.integer_total)(lambda b, x: b.sext(reduction(Builder.add)(b, x), I64))


@primitive(integers.look_up)
def _look_up(builder: Builder, table: Value, codes: Value) -> Value:
    def entries(start: int, count: int) -> Value:
        kind = ir.VectorType(BYTES.element, count)
        address = builder.bitcast(builder.gep(table, [I64(start)]), kind.as_pointer())
        row = builder.load(address, align=1)
        return shuffle(builder, row, row, [lane % count for lane in range(BYTES.count)])

    # One instruction looks up the low bits in part of the table. The high bits choose the part.
    if LANES == 16 and host.has("avx512vbmi"):
        name = "llvm.x86.avx512.vpermi2var.qi.512"
        halves = [(entries(at, 64), codes, entries(at + 64, 64)) for at in (0, 128)]
        parts = [intrinsic(builder, name, BYTES, *half) for half in halves]
    elif LANES == 4 and host.has("neon"):  # It gives 0 for a code past its four registers.
        found = BYTES(None)
        for start in range(0, 256, 64):
            rows = [entries(at, 16) for at in range(start, start + 64, 16)]
            index = builder.xor(codes, _repeated(BYTES, start))
            part = intrinsic(builder, "llvm.aarch64.neon.tbl4.v16i8", BYTES, *rows, index)
            found = builder.or_(found, part)
        return found
    elif host.has(_FEATURE):
        name, low = f"llvm.x86.{_BYTE_SHUFFLE}", builder.and_(codes, _repeated(BYTES, 15))
        parts = [intrinsic(builder, name, BYTES, entries(at, 16), low) for at in range(0, 256, 16)]
    else:
        for lane in map(I32, range(BYTES.count)):
            code = builder.zext(builder.extract_element(codes, lane), I64)
            codes = builder.insert_element(codes, builder.load(builder.gep(table, [code])), lane)
        return codes
    while len(parts) > 1:
        bit = builder.shl(codes, _repeated(BYTES, len(parts).bit_length() - 2))
        odd = builder.icmp_signed("<", bit, BYTES(None))
        parts = [builder.select(odd, parts[i + 1], parts[i]) for i in range(0, len(parts), 2)]
    return parts[0]


# Products


@primitive(integers.add_int16_products)
def _add_int16_products(builder: Builder, sums: Value, a: Value, b: Value) -> Value:
    if integers.HAS_VNNI:
        return intrinsic(builder, f"llvm.x86.avx512.vpdpwssd.{_BITS}", INT32S, sums, a, b)
    if host.has(_FEATURE):
        return builder.add(sums, intrinsic(builder, f"llvm.x86.{_HALF_PAIRS}", INT32S, a, b))
    each = builder.mul(builder.sext(a, like(a, I32)), builder.sext(b, like(b, I32)))
    even, odd = (shuffle(builder, each, each, range(at, 2 * LANES, 2)) for at in (0, 1))
    return builder.add(sums, builder.add(even, odd))


def _arm_dot(builder: Builder, instruction: str, *operands: Value) -> Value:
    return intrinsic(builder, f"llvm.aarch64.neon.{instruction}.v4i32.v16i8", INT32S, *operands)


def _halves(builder: Builder, x: Value, shift: Emitter) -> tuple[Value, Value]:
    """The even bytes and the odd ones, widened to 16 bits by `shift`."""
    pairs, eight = builder.bitcast(x, INT16S), _repeated(INT16S, 8)
    return shift(builder, builder.shl(pairs, eight), eight), shift(builder, pairs, eight)


def _add_widened(builder: Builder, sums: Value, a: Value, widen: Emitter, signed: Value) -> Value:
    for pair in zip(
        _halves(builder, a, widen), _halves(builder, signed, Builder.ashr), strict=True
    ):
        sums = _add_int16_products(builder, sums, *pair)
    return sums


@primitive(integers.add_signed_byte_products)
def _add_signed_byte_products(builder: Builder, sums: Value, a: Value, b: Value) -> Value:
    if integers.HAS_DOT_PRODUCTS:
        return _arm_dot(builder, "sdot", sums, a, b)
    return _add_widened(builder, sums, a, Builder.ashr, b)


@primitive(integers.add_byte_products)
def _add_byte_products(builder: Builder, sums: Value, unsigned: Value, signed: Value) -> Value:
    if integers.HAS_VNNI:
        name = f"llvm.x86.avx512.vpdpbusd.{_BITS}"
        return intrinsic(builder, name, INT32S, sums, unsigned, signed)
    if integers.SIGNED_BYTES_ONLY:  # u * s = (u - 128) * s - (-128) * s
        top = _repeated(BYTES, 128)
        sums = builder.sub(sums, _arm_dot(builder, "sdot", INT32S(None), top, signed))
        return _arm_dot(builder, "sdot", sums, builder.xor(unsigned, top), signed)
    if integers.HAS_DOT_PRODUCTS:
        return _arm_dot(builder, "usdot", sums, unsigned, signed)
    return _add_widened(builder, sums, unsigned, Builder.lshr, signed)


@primitive(integers.byte_pair_products)
def _byte_pair_products(builder: Builder, unsigned: Value, signed: Value) -> Value:
    if integers.HAS_PAIR_PRODUCTS:
        return intrinsic(builder, f"llvm.x86.{_BYTE_PAIRS}", INT16S, unsigned, signed)
    halves = _halves(builder, unsigned, Builder.lshr), _halves(builder, signed, Builder.ashr)
    return builder.add(*map(builder.mul, *halves))


@primitive(integers.add_small_byte_products)
def _add_small_byte_products(
    builder: Builder, sums: Value, unsigned: Value, signed: Value
) -> Value:
    if integers.HAS_DOT_PRODUCTS:
        return _arm_dot(builder, "sdot", sums, unsigned, signed)
    if integers.HAS_VNNI:
        return _add_byte_products(builder, sums, unsigned, signed)
    pairs = _byte_pair_products(builder, unsigned, signed)
    return _add_int16_products(builder, sums, pairs, _repeated(INT16S, 1))


@primitive(integers.add_bfloat16_products)
def _add_bfloat16_products(builder: Builder, sums: Value, a: Value, b: Value) -> Value:
    if host.has("avx512bf16"):
        pairs = [builder.bitcast(x, ir.VectorType(_BFloatType(), 2 * LANES)) for x in (a, b)]
        return intrinsic(builder, f"llvm.x86.avx512bf16.dpbf16ps.{_BITS}", FLOATS, sums, *pairs)
    words = [builder.bitcast(x, INT32S) for x in (a, b)]
    high = [builder.and_(x, _repeated(INT32S, -(2**16))) for x in words]
    low = [builder.shl(x, _repeated(INT32S, 16)) for x in words]
    for halves in (high, low):
        sums = lanewise("fmuladd")(builder, *[builder.bitcast(x, FLOATS) for x in halves], sums)
    return sums

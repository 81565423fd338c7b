"""The LLVM instructions behind pointers, loads, stores and atomic operations."""

from __future__ import annotations

import operator
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from flowrt_kernels.simd.compiler import host, language
from flowrt_kernels.simd.compiler.language import LANES
from flowrt_kernels.simd.compiler.llvm.float16 import NARROW, WIDEN
from flowrt_kernels.simd.compiler.llvm.primitives import (
    Builder,
    Decorator,
    Emitter,
    Value,
    intrinsic,
    lanewise,
    overload,
    primitive,
    shuffle,
    splat,
)
from flowrt_kernels.simd.compiler.llvm.types import (
    ADDRESS,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    POINTERS,
    Raw,
    is_pointer,
)

# Pointers


def _offset(builder: Builder, pointer: Value, item: ir.Type, index: Value) -> Value:
    return builder.gep(builder.bitcast(pointer, item.as_pointer()), [index])


def _widened(builder: Builder, pointer: Raw, value: Value) -> Value:
    return WIDEN[pointer.stored](builder, value) if pointer.stored in WIDEN else value


def _narrowed(builder: Builder, pointer: Raw, value: Value) -> Value:
    return NARROW[pointer.stored](builder, value) if pointer.stored in NARROW else value


def _define_pointer(declaration: type, pointer: Any) -> None:
    def on(function: object, signature: Any) -> Decorator:
        def resolve(*kinds: types.Type) -> Any:
            return signature if kinds[:1] == (pointer,) else None

        return overload(function, resolve, *signature.args)

    def item_at(context: Any, builder: Builder, base: Value, index: Value) -> Value:
        stored = I16 if pointer.stored in WIDEN else context.get_value_type(pointer.item)
        return _offset(builder, base, stored, index)

    @on(operator.getitem, pointer.item(pointer, types.int64))
    def read(context: Any, builder: Builder, _: Any, values: list[Value]) -> Value:
        return _widened(builder, pointer, builder.load(item_at(context, builder, *values), align=1))

    @on(operator.setitem, types.none(pointer, types.int64, pointer.item))
    def write(context: Any, builder: Builder, _: Any, values: list[Value]) -> None:
        builder.store(
            _narrowed(builder, pointer, values[2]), item_at(context, builder, *values[:2]), align=1
        )

    @on(operator.add, pointer(pointer, types.int64))
    @on(operator.iadd, pointer(pointer, types.int64))
    def forward(context: Any, builder: Builder, _: Any, values: list[Value]) -> Value:
        return builder.bitcast(item_at(context, builder, *values), ADDRESS)

    @on(operator.sub, pointer(pointer, types.int64))
    @on(operator.isub, pointer(pointer, types.int64))
    def back(context: Any, builder: Builder, _: Any, values: list[Value]) -> Value:
        return forward(context, builder, _, [values[0], builder.neg(values[1])])

    @on(bool, types.boolean(pointer))
    def is_set(context: Any, builder: Builder, _: Any, values: list[Value]) -> Value:
        return cgutils.is_not_null(builder, values[0])

    @on(operator.not_, types.boolean(pointer))
    def is_null(context: Any, builder: Builder, _: Any, values: list[Value]) -> Value:
        return cgutils.is_null(builder, values[0])

    @overload(declaration, lambda x: pointer(x if is_pointer(x) else types.int64), types.Any)
    def convert(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
        return values[0] if is_pointer(signature.args[0]) else builder.inttoptr(values[0], ADDRESS)


for _declaration, _pointer in POINTERS.items():
    _define_pointer(_declaration, _pointer)


# Memory


def _first_lanes(builder: Builder, count: Value, lanes: int) -> Value:
    count = intrinsic(builder, "llvm.smax.i64", I64, count, I64(0))
    count = intrinsic(builder, "llvm.smin.i64", I64, count, I64(lanes))
    item = ir.IntType(32 * LANES // lanes)  # So that the comparison takes one register.
    numbers = ir.VectorType(item, lanes)(list(range(lanes)))
    return builder.icmp_signed("<", numbers, splat(builder, builder.trunc(count, item), lanes))


def _whole_or_part(builder: Builder, count: Value, lanes: int) -> Any:
    """Masked moves are slow on some processors and emulated on others, so only tails use them."""
    return builder.if_else(builder.icmp_signed(">=", count, I64(lanes)), likely=True)


def _vector_at(builder: Builder, pointer: Value, index: Value) -> Value:
    return builder.bitcast(_offset(builder, pointer, FLOATS.element, index), FLOATS.as_pointer())


def load_lanes(builder: Builder, source: Value, count: Value, fill: Value) -> Value:
    """A vector of the type of `fill`, whose first `count` lanes come from memory."""
    kind = fill.type
    result = cgutils.alloca_once(builder, kind)
    with _whole_or_part(builder, count, kind.count) as (whole, part):
        with whole:
            builder.store(builder.load(builder.bitcast(source, kind.as_pointer()), align=1), result)
        with part:
            operands = source, I32(1), _first_lanes(builder, count, kind.count), fill
            builder.store(lanewise("masked.load")(builder, *operands), result)
    return builder.load(result)


def store_lanes(builder: Builder, target: Value, value: Value, count: Value) -> None:
    kind = value.type
    with _whole_or_part(builder, count, kind.count) as (whole, part):
        with whole:
            builder.store(value, builder.bitcast(target, kind.as_pointer()), align=1)
        # AVX2's masked store takes AMD's processors a dozen cycles, even if no lane is set.
        with part, builder.if_then(builder.icmp_signed(">", count, I64(0))):
            operands = value, target, I32(1), _first_lanes(builder, count, kind.count)
            name = f"llvm.masked.store.v{kind.count}{kind.element.intrinsic_name}"
            intrinsic(builder, name, ir.VoidType(), *operands)


def _require_floats(pointer: Raw) -> None:
    if pointer.item != types.float32:
        raise TypeError(f"a Vector cannot be read or written through {pointer}")


@primitive(language.load, typed=True)
def _load(builder: Builder, pointer: Raw, source: Value, count: Value, fill: Value) -> Value:
    _require_floats(pointer)
    stored = load_lanes(builder, source, count, splat(builder, _narrowed(builder, pointer, fill)))
    return _widened(builder, pointer, stored)


@primitive(language.store, typed=True)
def _store(builder: Builder, pointer: Raw, target: Value, value: Value, count: Value) -> None:
    _require_floats(pointer)
    store_lanes(builder, target, _narrowed(builder, pointer, value), count)


@primitive(language.load_strided)
def _load_strided(builder: Builder, source: Value, stride: Value, count: Value) -> Value:
    result = cgutils.alloca_once_value(builder, FLOATS(None))
    for index in map(I64, range(LANES)):
        with builder.if_then(builder.icmp_signed("<", index, count), likely=True):
            at = _offset(builder, source, FLOATS.element, builder.mul(index, stride))
            filled = builder.insert_element(builder.load(result), builder.load(at, align=1), index)
            builder.store(filled, result)
    return builder.load(result)


@primitive(language.transpose_square)
def _transpose_square(
    builder: Builder, source: Value, source_stride: Value, target: Value, stride: Value
) -> None:
    rows = [
        builder.load(_vector_at(builder, source, builder.mul(source_stride, I64(row))), align=1)
        for row in range(LANES)
    ]
    # Each round swaps one bit of the row number with the same bit of the lane number.
    for bit in (1 << shift for shift in range(LANES.bit_length() - 1)):
        low = [LANES + lane - bit if lane & bit else lane for lane in range(LANES)]
        high = [lane + bit for lane in low]
        rows = [
            shuffle(builder, rows[row & ~bit], rows[row | bit], high if row & bit else low)
            for row in range(LANES)
        ]
    for row, value in enumerate(rows):
        builder.store(value, _vector_at(builder, target, builder.mul(stride, I64(row))), align=1)


@primitive(language.copy_bytes)
def _copy_bytes(builder: Builder, source: Value, target: Value, count: Value) -> None:
    cgutils.raw_memcpy(builder, target, source, count, 1)


def _prefetcher(level: int) -> Emitter:
    for_reading, locality, data = I32(0), I32(4 - level), I32(1)

    def emit(builder: Builder, address: Value) -> None:
        intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, locality, data)

    return emit


primitive(language.prefetch_near)(_prefetcher(1))
primitive(language.prefetch)(_prefetcher(2))


@overload(
    language.stack,
    lambda size: POINTERS[language.Vectors](size) if isinstance(size, types.Literal) else None,
    types.IntegerLiteral,
)
def _stack(context: Any, builder: Builder, signature: Any, _: list[Value]) -> Value:
    with builder.goto_entry_block():
        room = builder.alloca(ir.ArrayType(FLOATS, signature.args[0].literal_value))
    return builder.bitcast(room, I8.as_pointer())


@primitive(language.pinned)
def _pinned(builder: Builder, pointer: Value) -> Value:
    return builder.asm(ir.FunctionType(ADDRESS, [ADDRESS]), "", "=r,0", [pointer], True)


primitive(language.address_of)(lambda builder, pointer: builder.ptrtoint(pointer, I64))
primitive(language.single)(lambda _, converted: converted)


# Between threads


@primitive(language.atomic_load)
def _atomic_load(builder: Builder, slot: Value) -> Value:
    return builder.load_atomic(builder.bitcast(slot, I64.as_pointer()), "seq_cst", 8)


@primitive(language.atomic_add)
def _atomic_add(builder: Builder, slot: Value, amount: Value) -> Value:
    return builder.atomic_rmw("add", builder.bitcast(slot, I64.as_pointer()), amount, "seq_cst")


@primitive(language.compare_and_swap)
def _compare_and_swap(builder: Builder, slot: Value, expected: Value, new: Value) -> Value:
    outcome = builder.cmpxchg(builder.bitcast(slot, I64.as_pointer()), expected, new, "seq_cst")
    return builder.extract_value(outcome, 1)


@primitive(language.pause)
def _pause(builder: Builder) -> None:
    if host.IS_X86:
        intrinsic(builder, "llvm.x86.sse2.pause", ir.VoidType())
    elif host.IS_ARM:  # Arm's `yield` does nothing on most cores, but `isb` waits about as long.
        intrinsic(builder, "llvm.aarch64.isb", ir.VoidType(), I32(15))


@primitive(language.call_address)
def _call_address(builder: Builder, function: Value, *words: Value) -> Value:
    kind = ir.FunctionType(I64, [I64] * len(words))
    return builder.call(builder.inttoptr(function, kind.as_pointer()), words)

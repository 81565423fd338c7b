"""The LLVM instructions behind each declaration in `language.py`."""

from __future__ import annotations

import operator
import typing
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing import templates
from numba.extending import lower_builtin

from flowrt_kernels.simd.compiler import host, language
from flowrt_kernels.simd.compiler.language import LANES
from flowrt_kernels.simd.compiler.llvm.types import (
    ADDRESS,
    FLOATS,
    I8,
    I32,
    I64,
    MASK,
    PAIRED,
    POINTERS,
    VECTOR,
    Raw,
    function_type,
    is_pointer,
    is_scalar,
    result_type,
    template,
)

Builder: typing.TypeAlias = ir.IRBuilder
Value: typing.TypeAlias = ir.Value
_Emitter: typing.TypeAlias = Callable[..., Value]
_Decorator: typing.TypeAlias = Callable[[_Emitter], _Emitter]


def primitive(declaration: Callable[..., Any], result: Any = None) -> _Decorator:
    """Give a declaration its `emitter(builder, *values)`. `Vector | float` arrives as a vector."""
    hints = list(typing.get_type_hints(declaration).values())
    either = [hint == language.Vector | float for hint in hints]

    def register(emitter: _Emitter) -> _Emitter:
        def emit(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
            operands = _with_splats(context, builder, signature, values, either)
            return emitter(builder, *operands) or context.get_dummy_value()

        kind = function_type(declaration, lambda xs: result or result_type(declaration, xs), emit)
        templates.infer_global(declaration, kind)
        return emitter

    return register


def _overload(function: Any, resolve: Callable[..., Any], *patterns: Any) -> _Decorator:
    """Extend an operator or a constructor. `resolve(*types)` gives a signature or None."""
    typed = template(function, lambda arguments, _: resolve(*arguments))
    templates.infer_global(function, types.Function(typed))
    return typing.cast(_Decorator, lower_builtin(function, *patterns))


def intrinsic(builder: Builder, name: str, result: ir.Type, *operands: Value) -> Value:
    kind = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


def lanewise(name: str) -> _Emitter:
    def emit(builder: Builder, *operands: Value) -> Value:
        kind = operands[-1].type
        return intrinsic(builder, f"llvm.{name}.v{kind.count}f32", kind, *operands)

    return emit


def shuffle(builder: Builder, a: Value, b: Value, lanes: Sequence[int]) -> Value:
    return builder.shuffle_vector(a, b, ir.VectorType(I32, len(lanes))(list(lanes)))


@primitive(language.splat)
def _splat(builder: Builder, scalar: Value, lanes: int = LANES) -> Value:
    first = builder.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, I32(0))
    return shuffle(builder, first, first, [0] * lanes)


def _with_splats(
    context: Any, builder: Builder, signature: Any, values: list[Value], wanted: Sequence[bool]
) -> list[Value]:
    """The arguments, with scalars made as wide as the others wherever a vector is `wanted`."""
    lanes = 2 * LANES if set(signature.args) & set(PAIRED.values()) else LANES
    return [
        _splat(builder, context.cast(builder, value, kind, types.float32), lanes)
        if as_vector and is_scalar(kind)
        else value
        for as_vector, kind, value in zip(wanted, signature.args, values, strict=False)
    ]


# Operators on vectors and masks


def _operator(function: object, operand: Raw, result: Raw, emitter: _Emitter) -> None:
    def emit(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
        return emitter(builder, *_with_splats(context, builder, signature, values, [True, True]))

    def define(operand: Raw, result: Raw) -> None:
        def resolve(*kinds: types.Type) -> Any:
            if operand in kinds and all(kind == operand or is_scalar(kind) for kind in kinds):
                return result(*(kind if kind == operand else types.float32 for kind in kinds))
            return None

        _overload(function, resolve, operand)(emit)
        for both in ((operand, operand), (operand, types.float32), (types.float32, operand)):
            lower_builtin(function, *both)(emit)

    define(operand, result)
    define(PAIRED[operand], PAIRED[result])


def _arithmetic(instruction: str) -> _Emitter:
    return lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"])


def _comparison(symbol: str) -> _Emitter:
    return lambda builder, a, b: builder.fcmp_ordered(symbol, a, b)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _operator(getattr(operator, _name), VECTOR, VECTOR, _arithmetic(_instruction))
    _operator(getattr(operator, f"i{_name}"), VECTOR, VECTOR, _arithmetic(_instruction))
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items():
    _operator(getattr(operator, _name), VECTOR, MASK, _comparison(_symbol))
_operator(operator.neg, VECTOR, VECTOR, Builder.fneg)
_operator(abs, VECTOR, VECTOR, lanewise("fabs"))
_operator(operator.and_, MASK, MASK, Builder.and_)
_operator(operator.or_, MASK, MASK, Builder.or_)
_operator(operator.invert, MASK, MASK, Builder.not_)


# Pointers


def _offset(builder: Builder, pointer: Value, item: ir.Type, index: Value) -> Value:
    return builder.gep(builder.bitcast(pointer, item.as_pointer()), [index])


def _define_pointer(declaration: type, pointer: Any) -> None:
    def on(function: object, signature: Any) -> _Decorator:
        def resolve(*kinds: types.Type) -> Any:
            return signature if kinds[:1] == (pointer,) else None

        return _overload(function, resolve, *signature.args)

    def item_at(context: Any, builder: Builder, base: Value, index: Value) -> Value:
        return _offset(builder, base, context.get_value_type(pointer.item), index)

    @on(operator.getitem, pointer.item(pointer, types.int64))
    def read(context: Any, builder: Builder, _: Any, values: list[Value]) -> Value:
        return builder.load(item_at(context, builder, *values), align=1)

    @on(operator.setitem, types.none(pointer, types.int64, pointer.item))
    def write(context: Any, builder: Builder, _: Any, values: list[Value]) -> None:
        builder.store(values[2], item_at(context, builder, *values[:2]), align=1)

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

    @_overload(declaration, lambda x: pointer(x if is_pointer(x) else types.int64), types.Any)
    def convert(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
        return values[0] if is_pointer(signature.args[0]) else builder.inttoptr(values[0], ADDRESS)


for _declaration, _pointer in POINTERS.items():
    _define_pointer(_declaration, _pointer)


# Memory


def _first_lanes(builder: Builder, count: Value) -> Value:
    count = intrinsic(builder, "llvm.smax.i64", I64, count, I64(0))
    count = builder.trunc(intrinsic(builder, "llvm.smin.i64", I64, count, I64(LANES)), I32)
    numbers = ir.VectorType(I32, LANES)(list(range(LANES)))
    return builder.icmp_signed("<", numbers, _splat(builder, count))


def _whole_or_part(builder: Builder, count: Value) -> Any:
    """Masked moves are slow on some processors and emulated on others, so only tails use them."""
    return builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True)


def _vector_at(builder: Builder, pointer: Value, index: Value) -> Value:
    return builder.bitcast(_offset(builder, pointer, FLOATS.element, index), FLOATS.as_pointer())


@primitive(language.load)
def _load(builder: Builder, source: Value, count: Value, fill: Value) -> Value:
    result = cgutils.alloca_once(builder, FLOATS)
    with _whole_or_part(builder, count) as (whole, part):
        with whole:
            builder.store(builder.load(_vector_at(builder, source, I64(0)), align=1), result)
        with part:
            operands = source, I32(1), _first_lanes(builder, count), _splat(builder, fill)
            builder.store(lanewise("masked.load")(builder, *operands), result)
    return builder.load(result)


@primitive(language.store)
def _store(builder: Builder, target: Value, value: Value, count: Value) -> None:
    with _whole_or_part(builder, count) as (whole, part):
        with whole:
            builder.store(value, _vector_at(builder, target, I64(0)), align=1)
        # AVX2's masked store takes AMD's processors a dozen cycles, even if no lane is set.
        with part, builder.if_then(builder.icmp_signed(">", count, I64(0))):
            operands = value, target, I32(1), _first_lanes(builder, count)
            intrinsic(builder, f"llvm.masked.store.v{LANES}f32", ir.VoidType(), *operands)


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


def _prefetcher(level: int) -> _Emitter:
    for_reading, locality, data = I32(0), I32(4 - level), I32(1)

    def emit(builder: Builder, address: Value) -> None:
        intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, locality, data)

    return emit


primitive(language.prefetch_near)(_prefetcher(1))
primitive(language.prefetch)(_prefetcher(2))


@_overload(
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


# Lane by lane


def _bounded(symbol: str) -> _Emitter:
    return lambda builder, x, by: builder.select(builder.fcmp_ordered(symbol, by, x), by, x)


def _extreme(symbol: str) -> _Emitter:
    return lambda builder, a, b: builder.select(
        _is_nan(builder, b), b, _bounded(symbol)(builder, a, b)
    )


@primitive(language.is_nan)
def _is_nan(builder: Builder, x: Value) -> Value:
    return builder.fcmp_unordered("uno", x, x)


primitive(language.fma)(lanewise("fmuladd"))
primitive(language.sqrt)(lanewise("sqrt"))
primitive(language.rint)(lanewise("rint"))
primitive(language.floor)(lanewise("floor"))
primitive(language.equal)(_comparison("=="))
primitive(language.copysign)(lanewise("copysign"))
primitive(language.select)(Builder.select)
primitive(language.at_least)(_bounded(">"))
primitive(language.at_most)(_bounded("<"))
primitive(language.maximum)(_extreme(">"))
primitive(language.minimum)(_extreme("<"))


# Across lanes


def _reduction(combine: _Emitter) -> _Emitter:
    def emit(builder: Builder, x: Value) -> Value:
        while half := x.type.count // 2:
            low, high = (shuffle(builder, x, x, range(at, at + half)) for at in (0, half))
            x = combine(builder, low, high)
        return builder.extract_element(x, I32(0))

    return emit


@primitive(language.swap_lanes)
def _swap_lanes(builder: Builder, x: Value, bit: Value) -> Value:
    result = x
    for one in (1 << shift for shift in range(LANES.bit_length() - 1)):
        swapped = shuffle(builder, x, x, [lane ^ one for lane in range(LANES)])
        result = builder.select(builder.icmp_signed("==", bit, I64(one)), swapped, result)
    return result


primitive(language.total)(_reduction(Builder.fadd))
primitive(language.largest)(_reduction(_bounded(">")))
primitive(language.lane)(Builder.extract_element)
primitive(language.pair, PAIRED[VECTOR])(lambda b, x, y: shuffle(b, x, y, range(2 * LANES)))
primitive(language.low_half, VECTOR)(lambda b, x: shuffle(b, x, x, range(LANES)))
primitive(language.high_half, VECTOR)(lambda b, x: shuffle(b, x, x, range(LANES, 2 * LANES)))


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
    if host.TRIPLE.startswith("x86_64"):
        intrinsic(builder, "llvm.x86.sse2.pause", ir.VoidType())


@primitive(language.call_address)
def _call_address(builder: Builder, function: Value, *words: Value) -> Value:
    kind = ir.FunctionType(I64, [I64] * len(words))
    return builder.call(builder.inttoptr(function, kind.as_pointer()), words)

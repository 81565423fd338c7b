"""The LLVM instructions behind arithmetic on float vectors and masks."""

from __future__ import annotations

import operator
from typing import Any

from numba.core import types
from numba.extending import lower_builtin

from flowrt_kernels.simd.compiler import language
from flowrt_kernels.simd.compiler.language import LANES
from flowrt_kernels.simd.compiler.llvm.primitives import (
    Builder,
    Emitter,
    Value,
    lanewise,
    overload,
    primitive,
    shuffle,
    with_splats,
)
from flowrt_kernels.simd.compiler.llvm.types import (
    I32,
    I64,
    MASK,
    PAIRED,
    VECTOR,
    Raw,
    is_scalar,
)

# Operators on vectors and masks


def _operator(function: object, operand: Raw, result: Raw, emitter: Emitter) -> None:
    def emit(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
        return emitter(builder, *with_splats(context, builder, signature, values, [True, True]))

    def define(operand: Raw, result: Raw) -> None:
        def resolve(*kinds: types.Type) -> Any:
            if operand in kinds and all(kind == operand or is_scalar(kind) for kind in kinds):
                return result(*(kind if kind == operand else types.float32 for kind in kinds))
            return None

        overload(function, resolve, operand)(emit)
        for both in ((operand, operand), (operand, types.float32), (types.float32, operand)):
            lower_builtin(function, *both)(emit)

    define(operand, result)
    define(PAIRED[operand], PAIRED[result])


def _arithmetic(instruction: str) -> Emitter:
    return lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"])


def _comparison(symbol: str) -> Emitter:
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


# Lane by lane


def _bounded(symbol: str) -> Emitter:
    return lambda builder, x, by: builder.select(builder.fcmp_ordered(symbol, by, x), by, x)


def _extreme(symbol: str) -> Emitter:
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


def reduction(combine: Emitter) -> Emitter:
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


primitive(language.total)(reduction(Builder.fadd))
primitive(language.largest)(reduction(_bounded(">")))
primitive(language.lane)(Builder.extract_element)
primitive(language.pair, PAIRED[VECTOR])(lambda b, x, y: shuffle(b, x, y, range(2 * LANES)))
primitive(language.low_half, VECTOR)(lambda b, x: shuffle(b, x, x, range(LANES)))
primitive(language.high_half, VECTOR)(lambda b, x: shuffle(b, x, x, range(LANES, 2 * LANES)))

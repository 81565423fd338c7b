"""The instructions of elementwise formulas: how they are encoded, and what each does.

Every value is a float32 while it is worked on. A truth value is 0 or 1.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flowrt_kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array, DType
from flowrt_kernels.ops.internal.fused import FLOAT_CASTS, Term, result_type
from flowrt_kernels.simd.compiler.kernel import inline
from flowrt_kernels.simd.compiler.language import (
    LANES,
    AnyFloats,
    BFloat16s,
    Bytes,
    Float16s,
    Floats,
    Int8s,
    Int32s,
    Ints,
    Mask,
    Vector,
    at_most,
    equal,
    floor,
    is_nan,
    load,
    maximum,
    minimum,
    rint,
    select,
    splat,
    sqrt,
    store,
)
from flowrt_kernels.simd.kernels.pointwise import activation as activations
from flowrt_kernels.simd.kernels.pointwise.activation import Activation, activate
from flowrt_kernels.simd.kernels.pointwise.functions import erf, exp, log, mish, softplus
from flowrt_kernels.simd.kernels.pointwise.trigonometry import arctangent, sine

ADD, SUB, MUL, DIV, _MAX, _MIN, _PRELU, _LESS, _LESS_OR_EQUAL, _EQUAL = range(10)
_NEG, _ABS, _SQRT, _RECIPROCAL, _ROUND, _FLOOR, _CEIL, _NOT, _TO_BOOL, _IS_NAN = range(10, 20)
_COPY, _SATURATE, _EXP, _LOG, _ERF, _SOFTPLUS, _MISH, _SIN, _COS, _ATAN = range(20, 30)
ACTIVATE, WHERE, WIDEN, NARROW = range(30, 34)

_BINARY = {"Add": ADD, "Sub": SUB, "Mul": MUL, "Div": DIV, "Max": _MAX, "Min": _MIN}
_UNARY = {"Neg": _NEG, "Abs": _ABS, "Sqrt": _SQRT, "Reciprocal": _RECIPROCAL, "Round": _ROUND}
_UNARY |= {"Floor": _FLOOR, "Ceil": _CEIL, "Exp": _EXP, "Log": _LOG, "Erf": _ERF}
_UNARY |= {"Softplus": _SOFTPLUS, "Mish": _MISH, "IsNaN": _IS_NAN}
_UNARY |= {"Sin": _SIN, "Cos": _COS, "Atan": _ATAN}
_COMPARISONS = {"Less": _LESS, "LessOrEqual": _LESS_OR_EQUAL, "Equal": _EQUAL}
_SWAPPED = {"Greater": _LESS, "GreaterOrEqual": _LESS_OR_EQUAL}
_LOGIC = {"And": MUL, "Or": _MAX, "Not": _NOT}
_OTHERS = {"PRelu": _PRELU, "Where": WHERE}
_OTHERS |= {"ToBool": _TO_BOOL, "ToUint8": _SATURATE, "ToInt8": _SATURATE}
_CODES = _BINARY | _UNARY | _COMPARISONS | _SWAPPED | _LOGIC | _OTHERS
_BOUNDS = {"ToUint8": (0, 255), "ToInt8": (-128, 127)}

ON_FLOATS = dict.fromkeys([*_BINARY, *_COMPARISONS, *_SWAPPED], 2) | dict.fromkeys(_UNARY, 1)
"""The standard operators that take float32 alone, with how many operands each takes."""

ON_TRUTHS = {"And": 2, "Or": 2, "Not": 1}

_BOOL, _UINT8, _INT8, _INT32, _INT64, _FLOAT16, _BFLOAT16 = range(7)
OTHER_TYPES: list[DType] = [*map(np.dtype, ("bool", "uint8", "int8", "int32", "int64"))]
OTHER_TYPES += FLOAT16, BFLOAT16
"""What a formula's input may be besides float32."""

INSTRUCTION_FLOATS = 7
"""A code, three operands, and the kind, alpha and beta that an Activation has."""


class Bytecode(NamedTuple):
    instructions: Array
    input_types: tuple[DType, ...]
    result_type: DType


def assemble(terms: Sequence[Term], input_types: Sequence[DType]) -> Bytecode:
    """Operands count the inputs, then the instructions. The last instruction writes the result."""
    rows: list[tuple[float, ...]] = []

    def emit(code: int, operands: Sequence[int], parameters: Activation) -> int:
        rows.append((code, *(*operands, *operands, *operands)[:3], *parameters))
        return len(input_types) + len(rows) - 1

    def convert(code: int, place: int, dtype: DType) -> int:
        if dtype == FLOAT32:
            return place
        return emit(code, [place], Activation(OTHER_TYPES.index(dtype)))

    places = [convert(WIDEN, index, dtype) for index, dtype in enumerate(input_types)]
    for number, (name, operands, params) in enumerate(terms, 1):
        sources = [places[operand] for operand in operands][:: -1 if name in _SWAPPED else 1]
        if name in activations.BY_OPERATOR:
            places.append(emit(ACTIVATE, sources, activations.BY_OPERATOR[name](*params)))
        elif name in FLOAT_CASTS:  # The last term is rounded as it is stored.
            dtype = FLOAT_CASTS[name] if number < len(terms) else FLOAT32
            places.append(convert(WIDEN, convert(NARROW, sources[0], dtype), dtype))
        else:
            places.append(emit(_CODES[name], sources, Activation(0, *_BOUNDS.get(name, ()))))
    result = convert(NARROW, places[-1], result_type(terms))
    if not rows or result != len(input_types) + len(rows) - 1:
        emit(_COPY, [result], activations.NONE)
    return Bytecode(np.array(rows, FLOAT32), tuple(input_types), result_type(terms))


@inline
def operate(code: int, parameters: Activation, x: Vector, y: Vector) -> Vector:
    """Any instruction up to ACTIVATE."""
    if code == ACTIVATE:
        return activate(x, parameters)
    if code >= _EXP:
        return _transcendental(code, x)
    if code == _SATURATE:  # NaN gives the lower bound.
        return at_most(select(x > parameters.alpha, x, parameters.alpha), parameters.beta)
    return _unary(code, x) if code >= _NEG else _binary(code, x, y)


@inline
def _truth(mask: Mask) -> Vector:
    return select(mask, 1.0, 0.0)


@inline
def _binary(code: int, x: Vector, y: Vector) -> Vector:
    if code <= SUB:
        return x + y if code == ADD else x - y
    if code <= DIV:
        return x * y if code == MUL else x / y
    if code <= _MIN:
        return maximum(x, y) if code == _MAX else minimum(x, y)
    if code == _PRELU:
        return select(x < 0.0, x * y, x)
    if code == _EQUAL:
        return _truth(equal(x, y))
    return _truth(x < y) if code == _LESS else _truth(x <= y)


@inline
def _unary(code: int, x: Vector) -> Vector:
    if code <= _ABS:
        return -x if code == _NEG else abs(x)
    if code <= _RECIPROCAL:
        return sqrt(x) if code == _SQRT else 1.0 / x
    if code == _ROUND:
        return rint(x)
    if code <= _CEIL:
        return floor(x) if code == _FLOOR else -floor(-x)
    if code <= _TO_BOOL:
        return _truth(equal(x, 0.0)) if code == _NOT else _truth(~equal(x, 0.0))
    return _truth(is_nan(x)) if code == _IS_NAN else x


@inline
def _transcendental(code: int, x: Vector) -> Vector:
    if code <= _LOG:
        return exp(x) if code == _EXP else log(x)
    if code == _ERF:
        return erf(x)
    if code >= _SIN:
        return arctangent(x) if code == _ATAN else sine(x, 0.5 if code == _COS else 0.0)
    return softplus(x) if code == _SOFTPLUS else mish(x)


@inline
def widen(kind: int, source: Bytes, step: int, target: Floats, count: int) -> None:
    """Read items of one of `OTHER_TYPES`, `step` items apart, which is 0 or 1."""
    if kind == _FLOAT16:
        _convert(Float16s(source), step, target, count)
    elif kind == _BFLOAT16:
        _convert(BFloat16s(source), step, target, count)
    elif kind == _BOOL:
        for i in range(count):
            target[i] = source[i * step] != 0
    elif kind == _UINT8:
        for i in range(count):
            target[i] = source[i * step]
    elif kind == _INT8:
        for i in range(count):
            target[i] = Int8s(source)[i * step]
    elif kind == _INT32:
        for i in range(count):
            target[i] = Int32s(source)[i * step]
    else:
        for i in range(count):
            target[i] = Ints(source)[i * step]


@inline
def store_as(kind: int, source: Floats, step: int, target: Bytes, count: int) -> None:
    """The reverse of `widen`. Only 16-bit floats come straight from an input, with a step of 0."""
    if kind == _FLOAT16:
        _convert(source, step, Float16s(target), count)
    elif kind == _BFLOAT16:
        _convert(source, step, BFloat16s(target), count)
    else:
        narrow(source, target, count)


@inline
def narrow(source: Floats, target: Bytes, count: int) -> None:
    """Store whole numbers that fit in a byte, signed or not."""
    for i in range(count):
        target[i] = np.int32(source[i])  # type: ignore[assignment]


@inline
def _convert(source: AnyFloats, step: int, target: AnyFloats, count: int) -> None:
    for at in range(0, count, LANES):
        store(target + at, load(source + at, count - at) if step else splat(source[0]), count - at)

"""Arithmetic, logic, activations and casts: one formula for each element."""

from functools import reduce

import ml_dtypes
import numpy as np

from flowrt.cgen.elements import FLOAT64, Unsupported, element, wide
from flowrt.cgen.emitter import Emitter
from flowrt.cgen.lowering import Op, lowers
from flowrt.cgen.ops import formulas
from flowrt.cgen.step import RESULT, Step
from flowrt.cgen.tensor import Tensor, constant
from flowrt_kernels.dtypes import BOOL, DType
from flowrt_kernels.ops.common.precision import is_float

_VARIANTS = ("fmod", "LEFT", "RIGHT")


def _wrapping(formula: str, dtype: DType) -> str:
    return formula.replace("(bits)", "(uint64_t)" if dtype.itemsize == 8 else "(uint32_t)")


def binary_formula(name: str, dtype: DType) -> str:
    """The C expression of an operator on `a` and `b`, which have this type."""
    table = formulas.ON_TWO_UNSIGNED if dtype.kind == "u" else formulas.ON_TWO_INTEGERS
    table = formulas.ON_TWO_FLOATS if is_float(dtype) else table
    if name not in table:
        raise ValueError(f"it does not take {dtype}")
    return _wrapping(table[name], dtype)


@lowers(*formulas.ON_FLOATS, *formulas.ON_INTEGERS)
def unary(emit: Emitter, op: Op, x: Tensor) -> Tensor:
    on_integers = formulas.ON_UNSIGNED if x.dtype.kind == "u" else formulas.ON_INTEGERS
    if not is_float(x.dtype) and op.name in on_integers:
        return emit.map(_wrapping(on_integers[op.name], x.dtype), op.dtype, x=x)
    formula, numbers = formulas.on_floats(op.name, op.attributes)
    if is_float(x.dtype):
        return emit.map(formula, op.dtype, x=x, **numbers)
    return emit.cast(emit.map(formula, FLOAT64, x=x, **numbers), op.dtype)


@lowers("GeGLU", "SwiGLU")
def gated(emit: Emitter, op: Op, a: Tensor, b: Tensor) -> Tensor:
    if op.name == "GeGLU":
        gelu, _ = formulas.on_floats("Gelu", op.attributes)
        return emit.map(f"{gelu} * b", op.dtype, x=a, b=b)
    return emit.map("swish(a, alpha) * b", op.dtype, a=a, b=b, alpha=op["alpha"])


@lowers("BitShift", *(n for n in formulas.ON_TWO_INTEGERS if n not in (*_VARIANTS, "Max", "Min")))
def binary(emit: Emitter, op: Op, a: Tensor, b: Tensor) -> Tensor:
    name = op["direction"] if op.name == "BitShift" else op.name
    name = "fmod" if op.attributes.get("fmod") else name
    b = _lined_up(op, a, b)
    if op.name in ("Div", "Mod") and not is_float(b.dtype) and a.size:
        if b.values is None:
            emit.require("b != 0", "DIVISION_BY_ZERO", b=b)
        elif not b.values.all():
            raise ZeroDivisionError("integer division by zero")
    return emit.map(binary_formula(name, a.dtype), op.dtype, a=a, b=b)


def _lined_up(op: Op, a: Tensor, b: Tensor) -> Tensor:
    """Before opset 7, `b` may line up with an axis of `a` other than the last."""
    if op.name == "PRelu" and op.since < 7 and b.rank == 1:
        return b.unsqueeze(a.rank - 2)
    axis = op.attributes.get("axis")
    if not op.attributes.get("broadcast") or axis is None or b.size == 1:
        return b
    return b.unsqueeze(a.rank - b.rank - axis % a.rank)


@lowers("Pow")
def power(emit: Emitter, op: Op, a: Tensor, b: Tensor) -> Tensor:
    b = _lined_up(op, a, b)
    if is_float(a.dtype):
        exponent = b.values.item() if b.values is not None and b.size == 1 else None
        formula = "a * a" if exponent == 2 else "a * a * a" if exponent == 3 else "pow(a, b)"
        return emit.map(formula, op.dtype, a=a, b=b)
    if is_float(b.dtype):
        return emit.cast(emit.map("pow(a, b)", FLOAT64, a=a, b=b), op.dtype)
    function = "unsigned_power" if b.dtype.kind == "u" else "signed_power"
    return emit.map(f"{function}(a, b)", op.dtype, a=a, b=b)


@lowers("Max", "Min", "Sum", "Mean")
def variadic(emit: Emitter, op: Op, *inputs: Tensor) -> Tensor:
    formula = binary_formula(op.name if op.name in ("Max", "Min") else "Add", op.dtype)
    total = reduce(lambda a, b: emit.map(formula, wide(op.dtype), a=a, b=b), inputs)
    if op.name == "Mean":
        return emit.map("total / count", op.dtype, total=total, count=len(inputs))
    return emit.cast(total, op.dtype)


@lowers("Clip")
def clip(
    emit: Emitter, op: Op, x: Tensor, low: Tensor | None = None, high: Tensor | None = None
) -> Tensor:
    if op.since < 11:
        return emit.map("clip(x, low, high)", op.dtype, x=x, low=op["min"], high=op["max"])
    floats = is_float(x.dtype)
    limits = ml_dtypes.finfo(x.dtype) if floats else np.iinfo(x.dtype)
    low = (low or constant(limits.min, x.dtype)).reshape()
    high = (high or constant(limits.max, x.dtype)).reshape()
    formula = (
        "clip(x, low, high)" if floats else "x > high || low > high ? high : x < low ? low : x"
    )
    return emit.map(formula, op.dtype, x=x, low=low, high=high)


@lowers("Where")
def where(emit: Emitter, op: Op, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return emit.map("condition ? a : b", op.dtype, a=a, b=b, condition=condition)


@lowers("Cast", "CastLike")
def cast(emit: Emitter, op: Op, x: Tensor, like: Tensor | None = None) -> Tensor:
    if x.dtype == op.dtype or not (op.dtype.name.startswith("float8") and op["saturate"]):
        return emit.cast(x, op.dtype)
    formula = "clip(x, -most, most)"
    if op.since < 24 and op.dtype.name.endswith("fnuz") and is_float(x.dtype):
        formula = f"isinf(x) ? NAN : {formula}"
    return emit.map(formula, op.dtype, x=x, most=float(ml_dtypes.finfo(op.dtype).max))


@lowers("BitCast")
def bit_cast(emit: Emitter, op: Op, x: Tensor) -> Tensor:
    if op.dtype == BOOL:
        raise Unsupported("a bool in C holds only 0 or 1")
    result = emit.empty(op.shape, op.dtype)
    if result.size:
        step = Step(op.shape, {"x": x, RESULT: result})
        types = {"source": element(x.dtype).storage, "target": element(op.dtype).storage}
        emit.program.call(step, "bit_cast.c", loops=step.loops(range(x.rank), "i"), **types)
    return result

"""How a declaration or an operator of the language is given its LLVM instructions."""

from __future__ import annotations

import typing
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing import templates
from numba.extending import lower_builtin

from flowrt_kernels.simd.compiler import language
from flowrt_kernels.simd.compiler.language import LANES
from flowrt_kernels.simd.compiler.llvm.types import (
    I32,
    PAIRED,
    function_type,
    is_scalar,
    result_type,
    template,
)

Builder: typing.TypeAlias = ir.IRBuilder
Value: typing.TypeAlias = ir.Value
Emitter: typing.TypeAlias = Callable[..., Value]
Decorator: typing.TypeAlias = Callable[[Emitter], Emitter]


def primitive(
    declaration: Callable[..., Any], result: Any = None, typed: bool = False
) -> Decorator:
    """Give a declaration its `emitter(builder, *values)`. `Vector | float` arrives as a vector.

    A `typed` emitter gets the type of its first argument before the values.
    """
    hints = list(typing.get_type_hints(declaration).values())
    either = [hint == language.Vector | float for hint in hints]

    def register(emitter: Emitter) -> Emitter:
        def emit(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
            operands = with_splats(context, builder, signature, values, either)
            return emitter(builder, *signature.args[:typed], *operands) or context.get_dummy_value()

        kind = function_type(declaration, lambda xs: result or result_type(declaration, xs), emit)
        templates.infer_global(declaration, kind)
        return emitter

    return register


def overload(function: Any, resolve: Callable[..., Any], *patterns: Any) -> Decorator:
    """Extend an operator or a constructor. `resolve(*types)` gives a signature or None."""
    typed = template(function, lambda arguments, _: resolve(*arguments))
    templates.infer_global(function, types.Function(typed))
    return typing.cast(Decorator, lower_builtin(function, *patterns))


def intrinsic(builder: Builder, name: str, result: ir.Type, *operands: Value) -> Value:
    kind = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


def lanewise(name: str) -> Emitter:
    def emit(builder: Builder, *operands: Value) -> Value:
        kind = operands[-1].type
        return intrinsic(
            builder, f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}", kind, *operands
        )

    return emit


def shuffle(builder: Builder, a: Value, b: Value, lanes: Sequence[int]) -> Value:
    return builder.shuffle_vector(a, b, ir.VectorType(I32, len(lanes))(list(lanes)))


def like(model: Value, item: ir.Type) -> ir.Type:
    """The type with as many of `item` as this scalar or vector has."""
    return ir.VectorType(item, model.type.count) if isinstance(model.type, ir.VectorType) else item


@primitive(language.splat)
def splat(builder: Builder, scalar: Value, lanes: int = LANES) -> Value:
    first = builder.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, I32(0))
    return shuffle(builder, first, first, [0] * lanes)


def with_splats(
    context: Any, builder: Builder, signature: Any, values: list[Value], wanted: Sequence[bool]
) -> list[Value]:
    """The arguments, with scalars made as wide as the others wherever a vector is `wanted`."""
    lanes = 2 * LANES if set(signature.args) & set(PAIRED.values()) else LANES
    return [
        splat(builder, context.cast(builder, value, kind, types.float32), lanes)
        if as_vector and is_scalar(kind)
        else value
        for as_vector, kind, value in zip(wanted, signature.args, values, strict=False)
    ]

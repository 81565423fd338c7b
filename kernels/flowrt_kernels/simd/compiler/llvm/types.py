"""Teaches Numba the kernel language's types, and how to call a function that is not its own."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any

import numba
from llvmlite import ir
from numba.core import types
from numba.core.types.containers import BaseTuple
from numba.core.types.misc import VarArg, unliteral
from numba.core.typing import templates
from numba.extending import lower_builtin, models, register_model

from flowrt_kernels.simd.compiler import language
from flowrt_kernels.simd.compiler.kernel import fields

I8, I32, I64, ADDRESS = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.IntType(8).as_pointer()
FLOATS = ir.VectorType(ir.FloatType(), language.LANES)


class Raw(types.Type):
    """A value that is one LLVM register. Pointers say what they point to in `item`."""

    def __init__(self, name: str, register: ir.Type, item: types.Type | None = None) -> None:
        super().__init__(name)
        self.register, self.item = register, item


register_model(Raw)(lambda manager, raw: models.PrimitiveModel(manager, raw, raw.register))

VECTOR = Raw("Vector", FLOATS)
MASK = Raw("Mask", ir.VectorType(ir.IntType(1), language.LANES))
PAIRED = {
    one: Raw(f"{one.name}Pair", ir.VectorType(one.register.element, 2 * language.LANES))
    for one in (VECTOR, MASK)
}
POINTERS: dict[type, Raw] = {
    kind: Raw(kind.__name__, ADDRESS, getattr(types, kind.item, VECTOR))
    for kind in language.Pointer.__subclasses__()
}
_SIMPLE: dict[object, types.Type] = {
    int: types.int64,
    float: types.float32,
    bool: types.boolean,
    type(None): types.none,
    language.Vector: VECTOR,
    language.Mask: MASK,
}


def numba_type(hint: Any) -> types.Type | None:
    """The type that an annotation stands for, or None if it allows several."""
    if items := [numba_type(field) for field in fields(hint)]:
        named = None if typing.get_origin(hint) else hint
        return None if None in items else BaseTuple.from_types(items, named)
    return _SIMPLE.get(hint) or POINTERS.get(hint)


def result_type(function: Callable[..., Any], arguments: Sequence[types.Type]) -> types.Type | None:
    """A function that is given pairs returns a pair."""
    return _like(arguments, numba_type(typing.get_type_hints(function).get("return")))


def _like(arguments: Sequence[types.Type | None], kind: types.Type | None) -> types.Type | None:
    if isinstance(kind, Raw) and any(argument in PAIRED.values() for argument in arguments):
        return PAIRED.get(kind, kind)
    return kind


def is_pointer(kind: types.Type) -> bool:
    return isinstance(kind, Raw) and kind.item is not None


def is_scalar(kind: types.Type) -> bool:
    return isinstance(kind, types.Integer | types.Float | types.Boolean)


def template(function: Callable[..., Any], resolve: Callable[..., Any]) -> type:
    """A typing template whose `resolve(arguments, keywords)` gives a signature or None."""
    members = {"key": staticmethod(function), "generic": staticmethod(resolve)}
    return type("Template", (templates.AbstractTemplate,), members | {"prefer_literal": True})


def function_type(
    function: Callable[..., Any],
    returns: Callable[[Sequence[types.Type]], types.Type | None],
    emit: Callable[..., Any],
) -> types.Type:
    """Make `function` callable from compiled code. Arguments convert to their annotated types."""
    declared = inspect.signature(function)
    hints = typing.get_type_hints(function)

    def resolve(arguments: Sequence[types.Type], keywords: dict[str, types.Type]) -> Any:
        given = declared.bind(*arguments, **keywords).arguments
        kinds = [
            _like([given.get(name)], numba_type(hints.get(name)))
            or unliteral(given.get(name) or numba.typeof(parameter.default))
            for name, parameter in declared.parameters.items()
        ]
        return templates.signature(returns(kinds), *kinds).replace(pysig=declared)

    lower_builtin(function, VarArg(types.Any))(emit)
    return types.Function(template(function, resolve))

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

from flowrt_kernels.simd.compiler import integers, language
from flowrt_kernels.simd.compiler.kernel import fields

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
ADDRESS = I8.as_pointer()
FLOATS = ir.VectorType(ir.FloatType(), language.LANES)


class Raw(types.Type):
    """A value that is one LLVM register.

    A pointer gives an `item` when it is read, and `stored` names the type that memory holds.
    """

    def __init__(
        self, name: str, register: ir.Type, item: types.Type | None = None, stored: str = ""
    ) -> None:
        super().__init__(name)
        self.register, self.item, self.stored = register, item, stored


register_model(Raw)(lambda manager, raw: models.PrimitiveModel(manager, raw, raw.register))

VECTOR = Raw("Vector", FLOATS)
MASK = Raw("Mask", ir.VectorType(ir.IntType(1), language.LANES))
PAIRED = {
    one: Raw(f"{one.name}Pair", ir.VectorType(one.register.element, 2 * language.LANES))
    for one in (VECTOR, MASK)
}
INT32S, INT16S, BYTES = (
    ir.VectorType(item, 32 * language.LANES // item.width) for item in (I32, I16, I8)
)
INTEGER_VECTORS: dict[type, Raw] = {
    integers.Int32Vector: Raw("Int32Vector", INT32S),
    integers.Int16Vector: Raw("Int16Vector", INT16S),
    integers.ByteVector: Raw("ByteVector", BYTES),
}
_ITEMS = {
    "vector": VECTOR,
    "Int32Vector": INTEGER_VECTORS[integers.Int32Vector],
    "float16": types.float32,
    "bfloat16": types.float32,
}
POINTERS: dict[type, Raw] = {
    kind: Raw(kind.__name__, ADDRESS, _ITEMS.get(kind.item) or getattr(types, kind.item), kind.item)
    for kind in language.Pointer.__subclasses__()
}
_SIMPLE: dict[Any, types.Type] = {
    int: types.int64,
    float: types.float32,
    bool: types.boolean,
    type(None): types.none,
    language.Vector: VECTOR,
    language.Mask: MASK,
    **INTEGER_VECTORS,
}


def numba_type(hint: Any) -> types.Type | None:
    """The type that an annotation stands for, or None if it allows several."""
    if items := [numba_type(field) for field in fields(hint)]:
        named = None if typing.get_origin(hint) else hint
        return None if None in items else BaseTuple.from_types(items, named)
    return _SIMPLE.get(hint) or POINTERS.get(hint)


def result_type(function: Callable[..., Any], arguments: Sequence[types.Type]) -> types.Type | None:
    """Given pairs, a function returns a pair. A generic one returns its first argument's type."""
    hint = typing.get_type_hints(function).get("return")
    return arguments[0] if isinstance(hint, typing.TypeVar) else _like(arguments, numba_type(hint))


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

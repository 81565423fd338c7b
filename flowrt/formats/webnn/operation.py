"""An operation is declared once, as a function that checks its arguments and emits ONNX nodes.

Its signature is pywebnn's. The builder's method, the reader and the writer all derive from it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from flowrt.formats.assembly import Term
from flowrt.formats.webnn.arguments import Convert, converted, converter, required_form
from flowrt.formats.webnn.datatypes import Types
from flowrt_kernels.locks import cached_property

Lower = Callable[..., Term | list[Term]]
Function = TypeVar("Function", bound=Lower)

OPERATIONS: dict[str, Operation] = {}
"""Keyed by the builder's method name. Importing the `ops` package fills it."""

_IRREGULAR_NAMES = {"gather_nd": "gatherND", "scatter_nd": "scatterND", "is_nan": "isNaN"}


def camel_case(name: str) -> str:
    first, *rest = name.split("_")
    return _IRREGULAR_NAMES.get(name, first + "".join(word.capitalize() for word in rest))


@dataclass(frozen=True)
class Parameter:
    name: str
    required: bool
    convert: Convert
    holds_operands: bool


@dataclass(frozen=True)
class Operation:
    name: str
    lower: Lower
    types: Types
    """The allowed types of the operands not in `own_types`. Those operands must share one type."""
    own_types: Mapping[str, Types]

    @property
    def file_name(self) -> str:
        return camel_case(self.name)

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.lower)

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        return {
            name: Parameter(
                name,
                parameter.default is parameter.empty,
                converter(parameter.annotation),
                required_form(parameter.annotation) in (Term, Sequence[Term]),
            )
            for name, parameter in self.signature.parameters.items()
        }

    def checked(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments as plain values. One that is None is left to its default."""
        arguments = {}
        for name, parameter in self.parameters.items():
            if given.get(name) is not None:
                arguments[name] = converted(name, parameter.convert, given[name])
            elif parameter.required:
                raise ValueError(f"{name} is required")
        self._check_types(arguments)
        return arguments

    def operands(self, arguments: Mapping[str, Any]) -> Iterator[tuple[str, Term]]:
        for name, value in arguments.items():
            if self.parameters[name].holds_operands:
                yield from ((name, t) for t in (value if isinstance(value, tuple) else [value]))

    def _check_types(self, arguments: Mapping[str, Any]) -> None:
        first: tuple[str, Term] | None = None
        for name, term in self.operands(arguments):
            allowed = self.own_types.get(name, self.types)
            if term.dtype not in allowed:
                names = ", ".join(dtype.name for dtype in allowed)
                raise ValueError(f"{name} must be one of {names}, got {term}")
            if name not in self.own_types:
                first = first or (name, term)
                if term.dtype != first[1].dtype:
                    raise ValueError(
                        f"{first[0]} and {name} must have one data type, got {first[1]} and {term}"
                    )


def declare(name: str, lower: Lower, types: Types, **own_types: Types) -> None:
    OPERATIONS[name] = Operation(name, lower, types, own_types)


def operation(types: Types, **own_types: Types) -> Callable[[Function], Function]:
    def decorate(lower: Function) -> Function:
        declare(lower.__name__, lower, types, **own_types)
        return lower

    return decorate

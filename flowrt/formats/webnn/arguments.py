"""Convert and check an operation's arguments, as its parameters' annotations direct."""

import math
import numbers
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import numpy as np

from flowrt.formats.assembly import Term
from flowrt_kernels.sizes import Dim

MAX_SIZE = 2**32 - 1
"""The specification's `unsigned long`."""

# A plain `int` is never negative, and a plain `float` is finite.
Axis = Annotated[int, "counts from the end if negative"]
Offset = Annotated[int, "of either sign"]
Number = Annotated[float, "an MLNumber: an exact integer, or any float"]

Convert = Callable[[Any], Any]


@dataclass(frozen=True)
class Dynamic:
    """A size that varies from run to run."""

    name: str
    max_size: int


class _Mismatch(Exception):
    """An argument has the wrong type or range. The message says what was required."""


def converted(name: str, convert: Convert, value: Any) -> Any:
    try:
        return convert(value)
    except _Mismatch as wanted:
        raise ValueError(f"{name} must be {wanted}, got {reprlib.repr(value)}") from None


def converter(annotation: Any) -> Convert:
    annotation = required_form(annotation)
    if annotation in _CONVERTERS:
        return _CONVERTERS[annotation]
    if get_origin(annotation) is Literal:
        return partial(_choice, get_args(annotation))
    return partial(_list, converter(get_args(annotation)[0]))


def required_form(annotation: Any) -> Any:
    """`X` for `X | None`."""
    members = get_args(annotation)
    if get_origin(annotation) in (Union, UnionType) and NoneType in members:
        return members[0]
    return annotation


def _whole(least: int, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise _Mismatch("a whole number")
    if not least <= int(value) <= MAX_SIZE:
        raise _Mismatch(f"from {least} to {MAX_SIZE}")
    return int(value)


_unsigned = partial(_whole, 0)
_signed = partial(_whole, -(2**31))


def _number(value: Any) -> float:
    if isinstance(value, str):  # files write infinities and NaN as strings
        try:
            return int(value) if value.removeprefix("-").isdigit() else float(value)
        except ValueError:
            raise _Mismatch("a number") from None
    if not isinstance(value, numbers.Real):
        raise _Mismatch("a number")
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def _wide_number(value: Any) -> float:
    number = _number(value)
    if isinstance(number, int) and number.bit_length() > 1000:
        raise _Mismatch("within the range of a float")
    return number


def _finite(value: Any) -> float:
    number = float(_wide_number(value))
    if not math.isfinite(number):
        raise _Mismatch("finite")
    return number


def _instance(kinds: type | tuple[type, ...], wanted: str, value: Any) -> Any:
    if not isinstance(value, kinds):
        raise _Mismatch(wanted)
    return value


def _choice(choices: tuple[str, ...], value: Any) -> str:
    if not isinstance(value, str) or value not in choices:
        raise _Mismatch(f"one of {', '.join(map(repr, choices))}")
    return value


def _list(convert: Convert, value: Any) -> tuple[Any, ...]:
    items = value.tolist() if isinstance(value, np.ndarray) else value
    _instance((list, tuple, range), "a list", items)
    try:
        return tuple(map(convert, items))
    except _Mismatch as wanted:
        raise _Mismatch(f"a list in which each item is {wanted}") from None


def _dimension(value: Any) -> int | Dynamic:
    if isinstance(value, Mapping):
        if value.keys() != {"name", "maxSize"} or not isinstance(value["name"], str):
            raise _Mismatch('a size, or {"name": ..., "maxSize": ...}')
        return Dynamic(value["name"], _unsigned(value["maxSize"]))
    return _unsigned(value)


def _count_or_sizes(value: Any) -> int | tuple[int, ...]:
    return _unsigned(value) if isinstance(value, numbers.Integral) else _list(_unsigned, value)


_CONVERTERS: dict[Any, Convert] = {
    Term: partial(_instance, Term, "an operand"),
    int: _unsigned,
    Axis: _signed,
    Offset: _signed,
    float: _finite,
    Number: _wide_number,
    bool: lambda value: bool(_instance((bool, np.bool_), "true or false", value)),
    str: partial(_instance, str, "a string"),
    Dim: _dimension,
    int | Sequence[int]: _count_or_sizes,
}


def checked_shape(value: Any) -> tuple[int | Dynamic, ...]:
    shape: tuple[int | Dynamic, ...] = converted("the shape", converter(Sequence[Dim]), value)
    return shape


def fixed_shape(value: Any) -> tuple[int, ...]:
    shape: tuple[int, ...] = converted("the shape", converter(Sequence[int]), value)
    return shape

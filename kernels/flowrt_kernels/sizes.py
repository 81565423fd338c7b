"""Symbolic sizes: integer polynomials over named symbols, for sizes unknown until a run.

Expressions have one canonical form, so `==` proves two sizes equal on every run. `!=` proves
nothing. An expression without symbols is always a plain `int`.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, SupportsIndex, TypeAlias, TypeVar

from flowrt_kernels.locks import cached_property

# A size as plain data, free of names: a number, ("size", source, axis), or a key of `FUNCTIONS`
# followed by two or more formulas.
Formula: TypeAlias = int | tuple[Any, ...]
Result = TypeVar("Result")

# A longer expression becomes unknown, which bounds the work and recursion on deep graphs.
_MAX_TEXT = 400
# A single product may be longer, since names can be. It has at most this many factors.
_MAX_FACTORS = 64
# The greatest length of an axis.
MAX_SIZE = 2**63 - 1


@dataclass(frozen=True)
class Symbol:
    text: str
    least: int = 0
    anonymous: bool = False


@dataclass(frozen=True)
class _Applied:
    """A function of two sizes that no polynomial can express."""

    function: str
    left: Dim
    right: Dim

    @cached_property
    def text(self) -> str:
        return f"{self.function}({self.left}, {self.right})"

    @cached_property
    def least(self) -> float:
        left, right = least(self.left), least(self.right)
        if self.function == "floordiv":
            if left < 0 or right < 1:
                return -math.inf
            return left // self.right if isinstance(self.right, int) else 0
        return max(left, right) if self.function == "max" else min(left, right)


_Factors: TypeAlias = "tuple[Symbol | _Applied, ...]"


@dataclass(frozen=True, repr=False)
class Size:
    """A sum of terms, each a product of factors with a whole coefficient."""

    terms: tuple[tuple[_Factors, int], ...]

    def __add__(self, other: Dim) -> Dim:
        total = Counter(dict(self.terms))
        total.update(_terms(other))
        return _polynomial(total)

    def __mul__(self, other: Dim) -> Dim:
        if other == 1:
            return self
        total: Counter[_Factors] = Counter()
        for (left, a), (right, b) in itertools.product(self.terms, _terms(other).items()):
            total[tuple(sorted(left + right, key=lambda factor: factor.text))] += a * b
        return _polynomial(total)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __bool__(self) -> bool:
        raise TypeError(f"whether {self} is zero is not known until the model runs")

    def __repr__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        def term_text(factors: _Factors, coefficient: int) -> str:
            shown = [] if coefficient == 1 and factors else [str(coefficient)]
            return "*".join(shown + [factor.text for factor in factors])

        return "+".join(term_text(*term) for term in self.terms).replace("+-", "-")

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        found: set[Symbol] = set()
        for factors, _ in self.terms:
            for factor in factors:
                if isinstance(factor, Symbol):
                    found.add(factor)
                else:
                    found |= symbols(factor.left) | symbols(factor.right)
        return frozenset(found)


Dim: TypeAlias = int | Size
Shape: TypeAlias = tuple[Dim, ...]

_anonymous_numbers = itertools.count()


def symbol(name: str, *, least: int = 0) -> Size:
    return _alone(Symbol(name, least))


def unknown() -> Size:
    """A size equal to no other. Inference names it after the value and axis where it appears."""
    return _alone(Symbol(f"?{next(_anonymous_numbers)}", anonymous=True))


def symbols(dim: Dim) -> frozenset[Symbol]:
    return dim.symbols if isinstance(dim, Size) else frozenset()


def is_unknown(dim: Dim) -> bool:
    return any(found.anonymous for found in symbols(dim))


def least(dim: Dim) -> float:
    """A lower bound that holds on every run, or minus infinity."""
    bound: float = 0
    for factors, coefficient in _terms(dim).items():
        bounds = [factor.least for factor in factors]
        if bounds and (coefficient < 0 or (len(bounds) > 1 and min(bounds) < 0)):
            return -math.inf
        bound += coefficient * math.prod(bounds)
    return bound


def minimum(a: Dim, b: Dim) -> Dim:
    if least(a - b) >= 0:
        return b
    return a if least(b - a) >= 0 else _symmetric("min", a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    if least(a - b) >= 0:
        return a
    return b if least(b - a) >= 0 else _symmetric("max", a, b)


def broadcast(a: Dim, b: Dim) -> Dim:
    """The size that `a` and `b` broadcast to, on any run where they broadcast at all."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if not isinstance(a, Size) and not isinstance(b, Size):
        raise ValueError(f"sizes {a} and {b} do not broadcast")
    for one, other in ((a, b), (b, a)):
        if not isinstance(one, Size) or _absorbs(one, other):
            return one
    return _symmetric("broadcast", a, b)


def substitute(dim: Dim, values: Mapping[str, Dim]) -> Dim:
    """Replace the symbols that `values` names. With all of them given, the result is an `int`."""
    if not isinstance(dim, Size):
        return dim
    total: Dim = 0
    for factors, coefficient in dim.terms:
        term: Dim = coefficient
        for factor in factors:
            if isinstance(factor, Symbol):
                term *= values[factor.text] if factor.text in values else _alone(factor)
            else:
                left, right = substitute(factor.left, values), substitute(factor.right, values)
                term *= FUNCTIONS[factor.function](left, right)
        total += term
    return total


def formula(dim: Dim, locate: Callable[[Size], tuple[int, int] | None]) -> Formula | None:
    """Express a size by the (source, axis) that `locate` gives for its symbols, or return None."""
    if not isinstance(dim, Size):
        return dim
    if (place := locate(dim)) is not None:
        return ("size", *place)
    function: str
    parts: list[Dim]
    match dim.terms:
        case (((Symbol(),), 1),):
            return None
        case (((_Applied(function, left, right),), 1),):
            parts = [left, right]
        case ((factors, n),):
            function, parts = "mul", [*map(_alone, factors), *([] if n == 1 else [n])]
        case _:
            function, parts = "add", [_polynomial({factors: n}) for factors, n in dim.terms]
    operands = [formula(part, locate) for part in parts]
    return None if None in operands else (function, *operands)


def interpret(
    expression: Formula,
    number: Callable[[int], Result],
    size_of: Callable[[int, int], Result],
    functions: Mapping[str, Callable[[Result, Result], Result]],
) -> Result:
    """Evaluate a formula, with callbacks for its numbers, sizes and functions."""
    if isinstance(expression, int):
        return number(expression)
    function, *operands = expression
    if function == "size":
        return size_of(*operands)
    return reduce(functions[function], (interpret(o, number, size_of, functions) for o in operands))


def _absorbs(size: Size, other: Dim) -> bool:
    """Whether broadcasting `size` with `other` can only give `size`."""
    match _only_factor(size), _only_factor(other):
        case _Applied("broadcast", left, right), _ if other in (left, right):
            return True
        case _, _Applied("min", left, right):  # a table cut to this length, as for positions
            return size in (left, right) and least(right if size == left else left) >= 1
    return False


def _only_factor(dim: Dim) -> Symbol | _Applied | None:
    match dim:
        case Size((((factor,), 1),)):
            return factor
    return None


def _floor_divide(dividend: Dim, divisor: Dim) -> Dim:
    if not isinstance(divisor, Size):
        terms = _terms(dividend)
        whole = {factors: n // divisor for factors, n in terms.items() if n % divisor == 0}
        rest = _polynomial({factors: n for factors, n in terms.items() if factors not in whole})
        if isinstance(rest, int):
            return _polynomial(whole) + rest // divisor
        return _polynomial(whole) + _applied("floordiv", rest, divisor)
    if dividend == divisor:
        return 1
    quotient = _exact_quotient(dividend, divisor)
    return _applied("floordiv", dividend, divisor) if quotient is None else quotient


def _exact_quotient(dividend: Dim, divisor: Size) -> Dim | None:
    """Guess the quotient from the terms that the divisor's longest term divides, then check it."""
    lead, lead_coefficient = max(divisor.terms, key=lambda term: len(term[0]))
    guess = {
        tuple((Counter(factors) - Counter(lead)).elements()): coefficient // lead_coefficient
        for factors, coefficient in _terms(dividend).items()
        if Counter(lead) <= Counter(factors)
    }
    quotient = _polynomial(guess)
    return quotient if quotient * divisor == dividend else None


def _terms(dim: Size | SupportsIndex) -> dict[_Factors, int]:
    return dict(dim.terms) if isinstance(dim, Size) else {(): operator.index(dim)}


def _polynomial(coefficients: Mapping[_Factors, int]) -> Dim:
    terms = [(factors, n) for factors, n in coefficients.items() if n]
    if not any(factors for factors, _ in terms):
        return sum(n for _, n in terms)
    terms.sort(key=lambda term: (-len(term[0]), [factor.text for factor in term[0]]))
    size = Size(tuple(terms))
    (factors, coefficient), *others = terms
    is_product = not others and len(factors) <= _MAX_FACTORS and abs(coefficient) <= MAX_SIZE
    return size if is_product or len(repr(size)) <= _MAX_TEXT else unknown()


def _alone(factor: Symbol | _Applied) -> Size:
    return Size((((factor,), 1),))


def _applied(function: str, left: Dim, right: Dim) -> Size:
    factor = _Applied(function, left, right)
    return _alone(factor) if len(factor.text) <= _MAX_TEXT else unknown()


def _symmetric(function: str, a: Dim, b: Dim) -> Size:
    left, right = sorted((a, b), key=str)
    return _applied(function, left, right)


FUNCTIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "add": operator.add,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
}

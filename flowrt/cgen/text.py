"""Renders the C templates, and selects the functions of helpers.h that the generated code calls."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING

from flowrt.cgen.names import comment

if TYPE_CHECKING:
    from jinja2 import Environment

_LIBM = frozenset(
    (
        *("acos", "acosh", "asin", "asinh", "atan", "atanh", "ceil", "copysign", "cos", "cosh"),
        *("erf", "erfc", "exp", "expm1", "fabs", "floor", "fmod", "log", "log1p", "pow", "rint"),
        *("sin", "sinh", "sqrt", "tan", "tanh"),
    )
)
_CALL = re.compile(r"\b(\w+)\(")
_DECIMAL = re.compile(r"\b\d+\.\d+\b")
_REAL = re.compile(r"\breal\b")


@cache
def _environment() -> "Environment":
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("flowrt.cgen"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    environment.filters["comment"] = comment
    return environment


def render(template: str, /, **context: object) -> Iterator[str]:
    """In pieces, since a file of weights may be larger than memory."""
    return _environment().get_template(f"{template}.jinja").generate(context)


def indented(lines: Iterable[str]) -> str:
    """A function's body, indented by its braces."""
    depth, result = 1, []
    for line in filter(None, map(str.strip, lines)):
        depth -= line.startswith("}")
        result.append("    " * depth + line)
        depth += line.endswith("{")
    return "\n".join(result)


def in_precision(formula: str, real: str) -> str:
    """Adapt a formula written for double to the type `real`: `exp(1.0)` becomes `expf(1.0f)`."""
    if real == "float":
        suffixed = _float_versions()
        formula = _CALL.sub(lambda call: call[1] + "f" * (call[1] in suffixed) + "(", formula)
        formula = _DECIMAL.sub(r"\g<0>f", formula)
    return _REAL.sub(real, formula)


def helpers_called_by(code: str) -> list[str]:
    """The definitions that the code needs, each after those that it calls."""
    called, needed = set(_CALL.findall(code)), []
    for name, definition in reversed(_helpers().items()):
        if name in called:
            needed.append(definition)
            called.update(_CALL.findall(definition))
    return needed[::-1]


@cache
def _written_helpers() -> dict[str, str]:
    source = (files("flowrt.cgen") / "templates" / "helpers.h").read_text(encoding="ascii")
    named = ((re.search(r"static inline \w+ (\w+)\(", part), part) for part in source.split("\n\n"))
    return {found[1]: part.strip() for found, part in named if found}


@cache
def _float_versions() -> frozenset[str]:
    """The functions that also have a float version, whose name ends in f."""
    return _LIBM | {name for name, text in _written_helpers().items() if _REAL.search(text)}


@cache
def _helpers() -> dict[str, str]:
    helpers = {}
    for name, text in _written_helpers().items():
        helpers[name] = in_precision(text, "double")
        if name in _float_versions():
            helpers[f"{name}f"] = in_precision(text, "float")
    return helpers

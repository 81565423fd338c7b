"""Operators on tensors of strings."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flowrt_kernels import sizes
from flowrt_kernels.dtypes import BOOL, INT64, STRING, Array
from flowrt_kernels.interrupts import import_whole
from flowrt_kernels.ops.common.elementwise import elementwise_op
from flowrt_kernels.ops.common.operands import require_choice
from flowrt_kernels.ops.common.shape_rules import broadcasting, like_input_as
from flowrt_kernels.registry import Call, op
from flowrt_kernels.specs import Spec, describe

# In these languages the letter i keeps its dot, or its lack of one, in both cases.
_DOTTED_I_LANGUAGES = ("tr", "az")
_SMALL_DOTLESS_I = "\N{LATIN SMALL LETTER DOTLESS I}"
_CAPITAL_DOTTED_I = "\N{LATIN CAPITAL LETTER I WITH DOT ABOVE}"


@elementwise_op("StringConcat", since=20, infer=broadcasting)
def string_concat(a: Array, b: Array, /) -> Array:
    return np.asarray(a + b, STRING)


def _infer_split(call: Call) -> list[Spec]:
    shape = call[0].shape
    return [Spec(STRING, None if shape is None else (*shape, sizes.unknown())), Spec(INT64, shape)]


@op("StringSplit", since=20, infer=_infer_split)
def string_split(x: Array, /, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Array, Array]:
    if delimiter:
        rows = [text.split(delimiter, maxsplit) for text in x.flat]
    else:
        rows = [text.strip().split(None, maxsplit) for text in x.flat]
    width = max(map(len, rows), default=0)
    parts = np.array([row + [""] * (width - len(row)) for row in rows], STRING)
    return parts.reshape(*x.shape, width), np.fromiter(map(len, rows), INT64).reshape(x.shape)


def _infer_normalizer(call: Call) -> Spec:
    shape = call[0].shape
    if not shape:
        return Spec(STRING)
    count = sizes.unknown() if call.attributes["stopwords"] else sizes.maximum(shape[-1], 1)
    return Spec(STRING, (*shape[:-1], count))


@op("StringNormalizer", since=10, infer=_infer_normalizer, prepared=True)
def string_normalizer(
    constant: Array | None,
    /,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "en_US",
    stopwords: Sequence[str] = (),
) -> Callable[[Array], Array]:
    dotted = locale.replace("-", "_").partition("_")[0] in _DOTTED_I_LANGUAGES
    changes: dict[str, Callable[[str], str]] = {
        "NONE": str,
        "LOWER": lambda text: _lower(text.replace("I", _SMALL_DOTLESS_I) if dotted else text),
        "UPPER": lambda text: _upper(text.replace("i", _CAPITAL_DOTTED_I) if dotted else text),
    }
    require_choice("case_change_action", case_change_action, changes)
    change, compared = (
        changes[case_change_action],
        changes["NONE" if is_case_sensitive else "LOWER"],
    )
    dropped = frozenset(map(compared, stopwords))

    def normalize(x: Array) -> Array:
        if not x.ndim or x.shape[:-1] not in ((), (1,)):
            raise ValueError(f"the input must have shape [C] or [1,C], got {describe(x)}")
        kept = [change(text) for text in x.flat if compared(text) not in dropped]
        return np.array(kept or [""], STRING).reshape(*x.shape[:-1], -1)

    return normalize


def _lower(text: str) -> str:
    """Letter by letter, as C locales change case: Python's own rules can change the length."""
    return text.lower() if text.isascii() else "".join(letter.lower()[0] for letter in text)


def _upper(text: str) -> str:
    if text.isascii():
        return text.upper()
    return "".join(letter.upper() if len(letter.upper()) == 1 else letter for letter in text)


@elementwise_op("RegexFullMatch", since=20, infer=like_input_as(BOOL), prepared=True)
def regex_full_match(constant: Array | None, /, *, pattern: str) -> Callable[[Array], Array]:
    matches = compile_pattern(pattern).fullmatch
    return lambda x: np.array([matches(text) is not None for text in x.flat], BOOL).reshape(x.shape)


def compile_pattern(pattern: str, longest: bool = False) -> Any:
    """ONNX specifies RE2. Python's `re` reads some patterns otherwise, and can take for ever."""
    re2 = import_whole("re2")
    options = re2.Options()
    options.log_errors = False
    options.longest_match = longest
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        raise ValueError(f"the pattern {pattern!r} is not valid RE2 syntax: {error}") from None

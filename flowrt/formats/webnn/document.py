"""The syntax tree of a `.webnn` file, still unchecked. Both parsers, text and JSON, give it."""

import itertools
import re
from dataclasses import dataclass, field
from typing import Any, Literal

from flowrt_kernels.dtypes import DType

NEWEST_VERSION = 2
MAX_FILE_BYTES = 2**26
MAX_TOKENS = 1_000_000
MAX_NESTING = 16

# Coarser than the grammar, and far quicker. A list of bytes counts once, and so does a comment.
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"?|#[^\r\n]*+|@bytes[^)]*+|[\w./$+-]++|\S')


@dataclass(frozen=True)
class Declaration:
    place: str
    name: str
    dtype: DType
    shape: Any
    source: Literal["weights", "scalar", "bytes"] | None = None
    content: Any = None
    """A key among the weights, a number to fill with, or a list of byte values."""


@dataclass(frozen=True)
class Statement:
    place: str
    results: list[str]
    op: str
    operands: list[Any]
    options: dict[str, Any]


@dataclass(frozen=True)
class Output:
    place: str
    name: str
    operand: str


@dataclass
class Document:
    name: str
    inputs: list[Declaration] = field(default_factory=list)
    constants: list[Declaration] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)


class ParseError(ValueError):
    """An error at a known place in a file."""

    def __init__(self, place: str, cause: str) -> None:
        super().__init__(f"{place}: {cause}")


def require_few_tokens(text: str) -> None:
    excess = next(itertools.islice(_TOKEN.finditer(text), MAX_TOKENS, None), None)
    if excess:
        line = text.count("\n", 0, excess.start()) + 1
        raise ParseError(f"line {line}", f"the text is past the limit of {MAX_TOKENS:,} tokens")


def require_known_version(place: str, version: object) -> None:
    if version not in range(1, NEWEST_VERSION + 1):
        raise ParseError(
            place,
            f"it has version {version!r:.20}, and this flowrt reads 1 to {NEWEST_VERSION}; "
            "a newer file needs a newer flowrt",
        )

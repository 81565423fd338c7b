"""Parse the `.webnn` text format."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, cast

from lark import Lark, Token, Transformer, UnexpectedCharacters, UnexpectedToken, v_args
from lark.lark import PostLex

from flowrt.formats.onnx.declarations import printable
from flowrt.formats.webnn.datatypes import BY_SHORT_NAME
from flowrt.formats.webnn.document import (
    MAX_NESTING,
    Declaration,
    Document,
    Output,
    ParseError,
    Statement,
    require_few_tokens,
    require_known_version,
)

_GRAMMAR = r"""
start: "webnn_graph" STRING version "@quantized"? "{" _block* "}"
version: VERSION
_block: "inputs" "{" input* "}"
      | "consts" "{" constant* "}"
      | "nodes" "{" statement* "}"
      | "outputs" "{" (output ("," | ";")?)* "}"

input: declaration ";"
constant: declaration _source* ";"
declaration: NAME ":" NAME "[" _list{_size}? "]"
_size: number | dynamic
dynamic: "dyn" "(" string "," number ")"
_source: weights | scalar | bytes
weights: "@weights" "(" string ")"
scalar: "@scalar" "(" number ")"
bytes: "@bytes" "(" BYTE_LIST ")"

statement: results "=" NAME "(" _list{_argument}? ")" ";"
         | results "=" NAME ";" -> alias
results: NAME | "[" _list{NAME} "]"
_argument: _value | option
option: NAME "=" _value
_value: word | string | number | array | object
array: "[" _list{_value}? "]"
object: "{" _list{entry}? "}"
entry: (NAME | STRING) ":" _value
word: NAME
string: STRING
number: NUMBER
output: NAME

_list{item}: item ("," item)*

VERSION: /v\s*[0-9]+/
NAME: /[A-Za-z_\/$](?:[A-Za-z0-9_.\/]|::)*+/
STRING: /"(?:[^"\\]|\\["\\])*+"/
NUMBER: /-?[0-9]+(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?/
BYTE_LIST: /\[(?:[0-9,\s]|#[^\r\n]*+)*+\]/
%ignore /(?:\s|#[^\r\n]*+)++/
"""

_WORDS = {"true": True, "false": False, "null": None}
_EXPECTED = {
    "NAME": "a name",
    "STRING": "a quoted string",
    "NUMBER": "a number",
    "VERSION": "a version such as v2",
    "BYTE_LIST": "a list of bytes",
    "$END": "the end of the file",
    "<END-OF-FILE>": "the end of the file",
}
_LONGEST_NUMBER = 400


def parse_text(text: str) -> Document:
    require_few_tokens(text)
    try:
        return cast("Document", _parser().parse(text))
    except UnexpectedCharacters as error:
        raise _unexpected(error, error.allowed, text[error.pos_in_stream or 0 :]) from None
    except UnexpectedToken as error:
        found = "" if error.token.type == "$END" else text[error.token.start_pos :]
        raise _unexpected(error, error.accepts or error.expected, found) from None


def _unexpected(
    error: UnexpectedCharacters | UnexpectedToken, expected: set[str], rest: str
) -> ParseError:
    def describe(terminal: str) -> str:
        return _EXPECTED.get(terminal) or repr(_parser().get_terminal(terminal).pattern.value)

    choices = " or ".join(sorted({describe(t) for t in expected if not t.startswith("__IGNORE")}))
    shown = printable(rest[:24].partition("\n")[0].rstrip())
    found = f"'{shown}'" if rest else "the end of the file, which may be truncated"
    return ParseError(_place(error), f"expected {choices}, found {found}")


def _place(at: Token | UnexpectedCharacters | UnexpectedToken) -> str:
    return f"line {at.line}, column {at.column}"


@cache
def _parser() -> Lark:
    return Lark(_GRAMMAR, parser="lalr", transformer=_Build(), postlex=_NestingLimit())


class _NestingLimit(PostLex):
    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        depth = 0
        for token in stream:
            depth += (token in ("[", "{", "(")) - (token in ("]", "}", ")"))
            if depth > MAX_NESTING:
                raise ParseError(_place(token), f"brackets nest past the limit of {MAX_NESTING}")
            yield token


class _Option(NamedTuple):
    key: Token
    value: Any


class _Constant(NamedTuple):
    declaration: Declaration


@v_args(inline=True)
class _Build(Transformer[Token, Document]):
    """Builds the `Document`. The parser calls a rule's method as soon as it has parsed the rule."""

    def start(self, name: Token, _version: None, *items: Any) -> Document:
        return Document(
            self.string(name),
            [item for item in items if isinstance(item, Declaration)],
            [item.declaration for item in items if isinstance(item, _Constant)],
            [item for item in items if isinstance(item, Statement)],
            [item for item in items if isinstance(item, Output)],
        )

    def version(self, token: Token) -> None:
        require_known_version(_place(token), int(token[1:].strip()[:9]))

    def input(self, declaration: Declaration) -> Declaration:
        return declaration

    def constant(self, declaration: Declaration, *sources: dict[str, Any]) -> _Constant:
        return _Constant(replace(declaration, **sources[-1]) if sources else declaration)

    def declaration(self, name: Token, dtype: Token, *shape: Any) -> Declaration:
        if dtype not in BY_SHORT_NAME:
            known = ", ".join(BY_SHORT_NAME)
            raise ParseError(_place(dtype), f"a type is one of {known}, got '{printable(dtype)}'")
        return Declaration(_place(name), str(name), BY_SHORT_NAME[dtype], shape)

    def dynamic(self, name: str, max_size: float) -> dict[str, Any]:
        return {"name": name, "maxSize": max_size}

    def weights(self, key: str) -> dict[str, Any]:
        return {"source": "weights", "content": key}

    def scalar(self, number: float) -> dict[str, Any]:
        return {"source": "scalar", "content": number}

    def bytes(self, token: Token) -> dict[str, Any]:
        try:
            return {"source": "bytes", "content": json.loads(re.sub(r"#[^\r\n]*", "", token))}
        except ValueError:
            raise ParseError(_place(token), "bytes are numbers with one comma between") from None

    def statement(self, results: tuple[Token, ...], op: Token, *arguments: Any) -> Statement:
        operands = [value for value in arguments if not isinstance(value, _Option)]
        options = self.object(*(value for value in arguments if isinstance(value, _Option)))
        return Statement(_place(op), [*map(str, results)], str(op), operands, options)

    def alias(self, results: tuple[Token, ...], operand: Token) -> Statement:
        return Statement(_place(operand), [*map(str, results)], "identity", [str(operand)], {})

    def results(self, *names: Token) -> tuple[Token, ...]:
        return names

    def option(self, key: Token, value: Any) -> _Option:
        return _Option(key, value)

    entry = option

    def array(self, *values: Any) -> list[Any]:
        return list(values)

    def object(self, *entries: _Option) -> dict[str, Any]:
        found = {}
        for token, value in entries:
            key = self.string(token) if token.type == "STRING" else str(token)
            if key in found:
                raise ParseError(_place(token), f"'{printable(key)}' is given twice")
            found[key] = value
        return found

    def word(self, token: Token) -> Any:
        return _WORDS.get(token, str(token))

    def string(self, token: Token) -> str:
        return re.sub(r'\\(["\\])', r"\1", token[1:-1])

    def number(self, token: Token) -> float:
        if len(token) > _LONGEST_NUMBER:
            raise ParseError(
                _place(token), f"a number is past the limit of {_LONGEST_NUMBER} digits"
            )
        return int(token) if token.removeprefix("-").isdigit() else float(token)

    def output(self, name: Token) -> Output:
        return Output(_place(name), str(name), str(name))

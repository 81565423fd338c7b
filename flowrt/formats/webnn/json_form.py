"""Parse the JSON form of a `.webnn` file."""

import json
from collections.abc import Iterator
from typing import Any, Literal, TypeVar

from flowrt.formats.onnx.declarations import printable
from flowrt.formats.webnn.datatypes import dtype_named
from flowrt.formats.webnn.document import (
    Declaration,
    Document,
    Output,
    ParseError,
    Statement,
    require_known_version,
)

Kind = TypeVar("Kind")

_FORMAT = "webnn-graph-json"
_KINDS: dict[type, str] = {dict: "an object", list: "a list", str: "a string"}
_SOURCES: dict[str, tuple[Literal["weights", "scalar", "bytes"], str]] = {
    "weights": ("weights", "ref"),
    "scalar": ("scalar", "value"),
    "inlineBytes": ("bytes", "bytes"),
}


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ParseError(f"line {error.lineno}, column {error.colno}", error.msg) from None
    except (RecursionError, ValueError):
        raise ParseError("its JSON", "brackets nest too deeply, or a number is too long") from None


def parse_json_form(text: str) -> Document:
    root = parse_json(text)
    if not isinstance(root, dict) or root.get("format") != _FORMAT:
        raise ParseError("its top level", f'it is JSON, but lacks "format": "{_FORMAT}"')
    require_known_version("version", root.get("version"))
    nodes = _expect(list, root.get("nodes", []), "nodes")
    return Document(
        _expect(str, root.get("name") or "graph", "name"),
        [_declaration(*entry) for entry in _entries(root, "inputs")],
        [_declaration(*entry) for entry in _entries(root, "consts")],
        [_statement(f"nodes[{index}]", node) for index, node in enumerate(nodes)],
        [Output(at, name, _expect(str, v, at)) for at, name, v in _entries(root, "outputs")],
    )


def _expect(kind: type[Kind], value: Any, place: str) -> Kind:
    if not isinstance(value, kind):
        raise ParseError(place, f"it must be {_KINDS[kind]}")
    return value


def _entries(root: dict[str, Any], section: str) -> Iterator[tuple[str, str, Any]]:
    """A section's entries, sorted by name because JSON objects are unordered."""
    for name, entry in sorted(_expect(dict, root.get(section, {}), section).items()):
        yield f"{section}.{printable(name)}", name, entry


def _declaration(place: str, name: str, entry: Any) -> Declaration:
    _expect(dict, entry, place)
    try:
        dtype = dtype_named(entry.get("dataType"))
    except ValueError as error:
        raise ParseError(place, str(error)) from None
    if "init" not in entry:
        return Declaration(place, name, dtype, entry.get("shape"))
    init = _expect(dict, entry["init"], f"{place}.init")
    if _expect(str, init.get("kind"), f"{place}.init.kind") not in _SOURCES:
        raise ParseError(f"{place}.init.kind", f"it must be one of {', '.join(_SOURCES)}")
    source, key = _SOURCES[init["kind"]]
    return Declaration(place, name, dtype, entry.get("shape"), source, init.get(key))


def _statement(place: str, node: Any) -> Statement:
    _expect(dict, node, place)
    results = _expect(list, node.get("outputs") or [node.get("id")], f"{place}.outputs")
    return Statement(
        place,
        [_expect(str, name, f"{place}.outputs") for name in results],
        _expect(str, node.get("op"), f"{place}.op"),
        _expect(list, node.get("inputs", []), f"{place}.inputs"),
        _expect(dict, node.get("options") or {}, f"{place}.options"),
    )

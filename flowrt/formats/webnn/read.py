"""Read a `.webnn` file as a `Network`, by replaying the builder calls that it lists."""

import difflib
import reprlib
from collections.abc import Mapping
from typing import Any

from flowrt.errors import InvalidGraph
from flowrt.formats.assembly import Term
from flowrt.formats.extents import Bytes
from flowrt.formats.onnx.declarations import blame, printable
from flowrt.formats.signatures import recognize
from flowrt.formats.webnn.arguments import checked_shape, converted, converter
from flowrt.formats.webnn.document import MAX_FILE_BYTES, Document, ParseError, Statement
from flowrt.formats.webnn.json_form import parse_json_form
from flowrt.formats.webnn.network import Network, Recording
from flowrt.formats.webnn.operation import Operation
from flowrt.formats.webnn.syntax import parse_text
from flowrt.formats.webnn.vocabulary import (
    BY_FILE_NAME,
    PAD_KEYS,
    key_of,
    load_order,
    parameter_for,
)
from flowrt.formats.webnn.weights import Sidecar, constant_weight


def read_webnn(content: Bytes, label: str, sidecar: Sidecar) -> Network:
    """`label` names the file in messages."""
    return _Replay(_document(content, label), label, sidecar).network()


def _document(content: Bytes, label: str) -> Document:
    if content.size > MAX_FILE_BYTES:
        raise InvalidGraph(
            f"{label} is past the limit of {MAX_FILE_BYTES:,} bytes; keep its weights beside it"
        )
    raw = content.read(0, content.size).tobytes()
    try:
        text = raw.decode("utf-8-sig")
        return parse_json_form(text) if text.lstrip().startswith("{") else parse_text(text)
    except UnicodeDecodeError as error:
        before = error.object[: error.start].split(b"\n")
        place = f"line {len(before)}, column {len(before[-1]) + 1}"
        fault = ParseError(place, "it is not UTF-8 text; save it as UTF-8")
    except ParseError as error:
        fault = error
    mistaken = b"webnn" not in raw and not raw.lstrip().startswith(b"{") and recognize(content)
    raise InvalidGraph(f"{label}, {fault}" + (f"; {mistaken}" if mistaken else ""))


class _Replay:
    def __init__(self, document: Document, label: str, sidecar: Sidecar) -> None:
        self._document = document
        self._label = label
        self._sidecar = sidecar
        self._recording = Recording(document.name)
        self._operands: dict[str, Term] = {}
        self._numbered = load_order(
            [declared.name for declared in document.inputs],
            [declared.name for declared in document.constants],
        )

    def network(self) -> Network:
        document, recording = self._document, self._recording
        for declared in document.inputs:
            with blame(f"{self._label}, {declared.place}, input '{printable(declared.name)}'"):
                shape = checked_shape(declared.shape)
                self._define(declared.name, recording.input(declared.name, declared.dtype, shape))
        for declared in document.constants:
            with blame(f"{self._label}, {declared.place}, constant '{printable(declared.name)}'"):
                weight = constant_weight(declared, self._sidecar)
                self._define(declared.name, recording.constant(weight))
        for statement in document.statements:
            with blame(f"{self._label}, {statement.place}, {printable(statement.op)}"):
                self._call(statement)
        return Network(recording, self._outputs())

    def _outputs(self) -> dict[str, Term]:
        outputs = {}
        for output in self._document.outputs:
            with blame(f"{self._label}, {output.place}, output '{printable(output.name)}'"):
                if output.name in outputs:
                    raise ValueError("it is listed twice")
                outputs[output.name] = self._operand(output.operand)
        if not outputs:
            raise InvalidGraph(f"{self._label} lists no outputs; add a block `outputs {{ y; }}`")
        # In JSON an output may have the name of another operand, which then loses that name.
        for name, term in outputs.items():
            if self._operands.get(name, term) is not term and name not in self._recording.inputs:
                del self._recording.names[self._operands[name]]
        return outputs

    def _call(self, statement: Statement) -> None:
        operation = _operation(statement.op)
        options = dict(statement.options)
        label = converted("label", converter(str), options.pop("label", None) or "")
        arguments = self._positional(operation, statement.operands)
        for name, value in _named(operation, options).items():
            if name in arguments:
                raise ValueError(f"{key_of(name)} is given twice")
            is_operand = operation.parameters[name].holds_operands
            arguments[name] = self._option_operand(value) if is_operand else value
        made = self._recording.call(operation, arguments, label, statement.results[0])
        results = [made] if isinstance(made, Term) else made
        if len(results) != len(statement.results):
            raise ValueError(
                f"it gives {len(results)} results, but {len(statement.results)} are named"
            )
        for name, term in zip(statement.results, results, strict=True):
            self._define(name, term)
            self._numbered.append(name)

    def _positional(self, operation: Operation, written: list[Any]) -> dict[str, Any]:
        names = [name for item in written for name in (item if isinstance(item, list) else [item])]
        terms = [*map(self._operand, names)]
        if operation.name == "concat":
            return {"inputs": terms}
        slots = [name for name, p in operation.parameters.items() if p.holds_operands]
        if len(terms) > len(slots):
            raise ValueError(f"it takes at most {len(slots)} operands, got {len(terms)}")
        return dict(zip(slots, terms, strict=False))

    def _option_operand(self, written: Any) -> Term:
        if type(written) is not int:
            return self._operand(written)
        # Older writers give an operand's index in the builder, and name it after that.
        if f"operand_{written}" in self._operands:
            return self._operands[f"operand_{written}"]
        if not 0 <= written < len(self._numbered):
            raise ValueError(f"no operand has the number {reprlib.repr(written)} at this point")
        return self._operands[self._numbered[written]]

    def _operand(self, name: Any) -> Term:
        if not isinstance(name, str):
            raise ValueError(
                f"{reprlib.repr(name)} is not an operand; give other arguments as key=value"
            )
        if name not in self._operands:
            raise ValueError(f"no operand '{printable(name)}' is defined before it")
        return self._operands[name]

    def _define(self, name: str, term: Term) -> None:
        if not name:
            raise ValueError("an operand's name is empty")
        if name in self._operands:
            raise ValueError(f"'{printable(name)}' is defined twice")
        self._operands[name] = term
        self._recording.names[term] = name


def _operation(name: str) -> Operation:
    if name not in BY_FILE_NAME:
        close = difflib.get_close_matches(name[:100], BY_FILE_NAME, n=1)
        hint = f"; did you mean {close[0]}?" if close else ""
        raise ValueError(f"WebNN has no such operation{hint}")
    return BY_FILE_NAME[name]


def _named(operation: Operation, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options under the builder's names, leaving out any that only restate a default."""
    arguments = {}
    for key, value in (
        _with_joined_padding(options) if operation.name == "pad" else options
    ).items():
        name = parameter_for(operation, key)
        empty_counts = name is not None and (name == "axes" or operation.parameters[name].required)
        if value in (None, "") or (value == [] and not empty_counts):
            continue
        if name is None:
            known = ", ".join([*map(key_of, operation.parameters), "label"])
            raise ValueError(f"it has no option '{printable(key)}'; it takes {known}")
        if name in arguments:
            raise ValueError(f"{key_of(name)} is given twice")
        arguments[name] = value
    return arguments


def _with_joined_padding(options: Mapping[str, Any]) -> Mapping[str, Any]:
    before, after = map(options.get, PAD_KEYS)
    if not (isinstance(before, list) and isinstance(after, list) and len(before) == len(after)):
        raise ValueError(f"it needs {' and '.join(PAD_KEYS)}, as lists of one length")
    return {k: v for k, v in options.items() if k not in PAD_KEYS} | {"padding": before + after}

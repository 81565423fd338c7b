"""Save a `Network` as `.webnn` text, with its constants in a safetensors file beside it."""

import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from flowrt.formats.assembly import Term
from flowrt.formats.webnn.arguments import Dynamic
from flowrt.formats.webnn.datatypes import NIBBLES, SHORT_NAMES
from flowrt.formats.webnn.document import MAX_FILE_BYTES, NEWEST_VERSION, require_few_tokens
from flowrt.formats.webnn.network import Call, Network
from flowrt.formats.webnn.vocabulary import NUMBERED_OPERAND, PAD_KEYS, key_of, load_order
from flowrt_kernels.dtypes import Array

_IDENTIFIER = re.compile(r"[A-Za-z_/$](?:[A-Za-z0-9_./]|::)*")
_NOT_FINITE = {"inf": '"Infinity"', "-inf": '"-Infinity"', "nan": '"NaN"'}
_PACKED = {"rustnn.webnn.packed4": "1"}


def save_webnn(network: Network, path: Path, *, quantized: bool = False) -> None:
    """Each file is replaced atomically, and open sessions keep the old weights."""
    if path.suffix.lower() != ".webnn":
        raise ValueError(f"the file's name must end in .webnn, got {path.name!r}")
    text = webnn_text(network, quantized=quantized).encode()
    weights = {network.names[t]: t.assembly.weights[t].read() for t in network.constants}
    packed = any(array.dtype in NIBBLES for array in weights.values())
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".saving-") as scratch:
        graph = Path(scratch, path.name)
        graph.write_bytes(text)
        if weights:
            sidecar = graph.with_suffix(".safetensors")
            stored = {name: _storable(array) for name, array in weights.items()}
            save_file(stored, sidecar, _PACKED if packed else None)
            sidecar.chmod(graph.stat().st_mode)  # the library leaves it private
            sidecar.replace(path.with_suffix(".safetensors"))
        graph.replace(path)


def _storable(array: Array) -> Array:
    """Four-bit elements go two to a byte, low half first."""
    if array.dtype not in NIBBLES:
        return array
    halves = np.pad(array.view(np.uint8).ravel() & 0xF, (0, array.size % 2))
    packed: Array = halves[::2] | halves[1::2] << 4
    return packed


def webnn_text(network: Network, *, quantized: bool = False) -> str:
    network.require_distinct_names()
    text = _Writer(network).text(quantized)
    # Write nothing that could not be read again.
    require_few_tokens(text)
    if len(text.encode()) > MAX_FILE_BYTES:
        raise ValueError(f"the text is past the limit of {MAX_FILE_BYTES:,} bytes")
    return text


class _Writer:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._constants = {network.names[term]: term for term in network.constants}
        results = [network.names[term] for call in network.calls for term in call.results]
        ordered = load_order(network.inputs, self._constants) + results
        for name in ordered:
            if not _IDENTIFIER.fullmatch(name):
                raise ValueError(
                    f"a .webnn file cannot hold the name {name!r}: a name starts with a letter "
                    "or _, and goes on with ASCII letters, digits, _, . and /"
                )
        # pywebnn 0.5 takes an optional operand only by number. Beside names such as operand_3
        # a number would be ambiguous.
        by_name = any(map(NUMBERED_OPERAND.fullmatch, ordered))
        self._references = {name: name if by_name else n for n, name in enumerate(ordered)}

    def text(self, quantized: bool) -> str:
        network = self._network
        blocks = {
            "inputs": [f"{name}: {self._type(term)}" for name, term in network.inputs.items()],
            "consts": [
                f"{name}: {self._type(term)} @weights({_literal(name)})"
                for name, term in self._constants.items()
            ],
            "nodes": [*map(self._statement, network.calls)],
            "outputs": list(network.outputs),
        }
        flag = " @quantized" if quantized else ""
        lines = [f"webnn_graph {_literal(network.recording.name)} v{NEWEST_VERSION}{flag} {{"]
        for title, items in blocks.items():
            if items:
                lines += [f"  {title} {{", *(f"    {item};" for item in items), "  }"]
        return "\n".join([*lines, "}\n"])

    def _type(self, term: Term) -> str:
        limits = self._network.recording.max_sizes
        dims = (
            str(dim) if isinstance(dim, int) else f"dyn({_literal(str(dim))}, {limits[str(dim)]})"
            for dim in term.shape
        )
        return f"{SHORT_NAMES[term.dtype]}[{', '.join(dims)}]"

    def _statement(self, call: Call) -> str:
        names, operation = self._network.names, call.operation
        operands = [
            _operand(names[term])
            for parameter, term in operation.operands(call.arguments)
            if operation.parameters[parameter].required
        ]
        options = [f"{key}={_literal(value)}" for key, value in self._options(call).items()]
        results = ", ".join(names[term] for term in call.results)
        target = results if len(call.results) == 1 else f"[{results}]"
        return f"{target} = {operation.file_name}({', '.join(operands + options)})"

    def _options(self, call: Call) -> dict[str, Any]:
        options: dict[str, Any] = {}
        for name, parameter in call.operation.parameters.items():
            value = call.arguments.get(name, _stated_default(call, name))
            if value is None or (parameter.holds_operands and parameter.required):
                continue
            is_operand = parameter.holds_operands
            options[key_of(name)] = (
                self._references[self._network.names[value]] if is_operand else value
            )
        if call.operation.name == "pad":
            padding = options.pop("padding")
            half = len(padding) // 2
            options = dict(zip(PAD_KEYS, (padding[:half], padding[half:]), strict=True)) | options
        return options | ({"label": call.label} if call.label else {})


def _stated_default(call: Call, parameter: str) -> Any:
    """Readers disagree about these defaults, so a file states them."""
    if parameter not in ("reset_after", "output_data_type"):
        return None
    return call.operation.signature.parameters[parameter].default


def _operand(name: str) -> str:
    return _literal(name) if name.startswith(("true", "false", "null")) else name


def _literal(value: Any) -> str:
    match value:
        case bool():
            return str(value).lower()
        case str():
            return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'
        case Dynamic(name, max_size):
            return f'{{"name": {_literal(name)}, "maxSize": {max_size}}}'
        case tuple():
            return f"[{', '.join(map(_literal, value))}]"
    return _NOT_FINITE.get(repr(value), repr(value))

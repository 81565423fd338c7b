"""GRU and LSTM. A cell is the layer, for one step and one direction."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from flowrt.formats.assembly import Term
from flowrt.formats.webnn.datatypes import FLOATS
from flowrt.formats.webnn.operation import operation
from flowrt.formats.webnn.ops.checks import (
    require_length,
    require_positive,
    require_rank,
    require_shape,
)
from flowrt_kernels.dtypes import FLOAT32

Activation = Literal["relu", "sigmoid", "tanh"]
Direction = Literal["forward", "backward", "both"]

_DIRECTIONS = {"forward": "forward", "backward": "reverse", "both": "bidirectional"}
_MAX_PEEPHOLE_STEPS = 4096


@dataclass(frozen=True)
class _Layer:
    """What GRU and LSTM share, in float32 and with the gates in ONNX's order."""

    x: Term
    weight: Term
    recurrent_weight: Term
    bias: Term | None
    """The input's biases, then the recurrent ones."""
    states: list[Term | None]
    steps: int
    hidden: int
    direction: str
    activations: tuple[str, ...]

    def run(self, op: str, **attributes: Any) -> list[Term]:
        """The sequence, then the last states."""
        inputs = [self.x, self.weight, self.recurrent_weight, self.bias, None, *self.states]
        attributes["activations"] = self.activations * (2 if self.direction == "both" else 1)
        attributes |= {"hidden_size": self.hidden, "direction": _DIRECTIONS[self.direction]}
        return self.x.assembly.node(op, inputs, attributes, 1 + len(self.states))


def _layer(given: Mapping[str, Any], onnx_layout: str, state_names: Sequence[str]) -> _Layer:
    """`given` holds the arguments of `gru` or `lstm`, by name."""
    x, steps, hidden = given["input"], given["steps"], given["hidden_size"]
    require_rank(3, input=x)
    require_positive(steps=[steps], hidden_size=[hidden])
    require_shape([steps, *x.shape[1:]], input=x)
    require_length(len(state_names) + 1, activations=given["activations"])
    directions, gates = 2 if given["direction"] == "both" else 1, len(onnx_layout) * hidden
    require_shape([directions, gates, x.shape[2]], weight=given["weight"])
    require_shape([directions, gates, hidden], recurrent_weight=given["recurrent_weight"])
    require_shape([directions, gates], bias=given["bias"], recurrent_bias=given["recurrent_bias"])
    require_shape([directions, x.shape[1], hidden], **{name: given[name] for name in state_names})

    def ordered(name: str) -> Term:
        term = given[name] or x.assembly.filled((directions, gates), 0, FLOAT32)
        return _reordered(term.cast(FLOAT32), given["layout"], onnx_layout, hidden)

    biased = given["bias"] or given["recurrent_bias"]
    return _Layer(
        x.cast(FLOAT32),
        ordered("weight"),
        ordered("recurrent_weight"),
        ordered("bias").apply("Concat", ordered("recurrent_bias"), axis=1) if biased else None,
        [given[name] and given[name].cast(FLOAT32) for name in state_names],
        steps,
        hidden,
        given["direction"],
        tuple(name.capitalize() for name in given["activations"]),
    )


def _parts(x: Term, count: int, size: int, axis: int) -> list[Term]:
    return x.assembly.node("Split", [x, x.assembly.sizes([size] * count)], {"axis": axis}, count)


def _joined(parts: Sequence[Term], axis: int) -> Term:
    return parts[0].apply("Concat", *parts[1:], axis=axis)


def _reordered(x: Term, layout: str, wanted: str, hidden: int) -> Term:
    if layout == wanted:
        return x
    gates = dict(zip(layout, _parts(x, len(layout), hidden, 1), strict=True))
    return _joined([gates[gate] for gate in wanted], 1)


def _results(input: Term, outputs: list[Term], return_sequence: bool) -> list[Term]:
    sequence, *states = outputs
    return [term.cast(input.dtype) for term in states + [sequence] * return_sequence]


@operation(FLOATS)
def gru(
    input: Term,
    weight: Term,
    recurrent_weight: Term,
    steps: int,
    hidden_size: int,
    bias: Term | None = None,
    recurrent_bias: Term | None = None,
    initial_hidden_state: Term | None = None,
    reset_after: bool = False,
    return_sequence: bool = False,
    direction: Direction = "forward",
    layout: Literal["zrn", "rzn"] = "zrn",
    activations: Sequence[Activation] = ("sigmoid", "tanh"),
) -> list[Term]:
    layer = _layer(locals(), "zrn", ["initial_hidden_state"])
    return _results(input, layer.run("GRU", linear_before_reset=int(reset_after)), return_sequence)


@operation(FLOATS)
def lstm(
    input: Term,
    weight: Term,
    recurrent_weight: Term,
    steps: int,
    hidden_size: int,
    bias: Term | None = None,
    recurrent_bias: Term | None = None,
    peephole_weight: Term | None = None,
    initial_hidden_state: Term | None = None,
    initial_cell_state: Term | None = None,
    return_sequence: bool = False,
    direction: Direction = "forward",
    layout: Literal["iofg", "ifgo"] = "iofg",
    activations: Sequence[Activation] = ("sigmoid", "tanh", "tanh"),
) -> list[Term]:
    layer = _layer(locals(), "iofg", ["initial_hidden_state", "initial_cell_state"])
    require_shape([weight.shape[0], 3 * hidden_size], peephole_weight=peephole_weight)
    outputs = _unrolled(layer, peephole_weight) if peephole_weight else layer.run("LSTM")
    return _results(input, outputs, return_sequence)


def _unrolled(layer: _Layer, peepholes: Term) -> list[Term]:
    """An LSTM as plain nodes. WebNN's output peephole reads the old cell state, ONNX's the new."""
    if layer.steps > _MAX_PEEPHOLE_STEPS:
        raise ValueError(f"with peepholes, steps is limited to {_MAX_PEEPHOLE_STEPS:,}")
    ways = ["forward", "backward"] if layer.direction == "both" else [layer.direction]
    runs = [_one_way(layer, peepholes.cast(FLOAT32), *way) for way in enumerate(ways)]
    sequences, hiddens, cells = zip(*runs, strict=True)
    return [_joined(sequences, 1), _joined(hiddens, 0), _joined(cells, 0)]


def _one_way(layer: _Layer, peepholes: Term, index: int, way: str) -> tuple[Term, Term, Term]:
    def own(x: Term) -> Term:
        return x.with_sizes("Slice", [index], [index + 1], [0])

    gate, candidate, squash = layer.activations
    zeros = layer.x.assembly.filled((1, layer.x.shape[1], layer.hidden), 0, FLOAT32)
    hidden, cell = (own(state) if state else zeros for state in layer.states)
    projected = layer.x.apply("MatMul", own(layer.weight).transposed([0, 2, 1]))
    for bias in _parts(own(layer.bias), 2, 4 * layer.hidden, 1) if layer.bias else ():
        projected += bias
    recurrent = own(layer.recurrent_weight).transposed([0, 2, 1])
    peep_i, peep_o, peep_f = _parts(own(peepholes), 3, layer.hidden, 1)
    order = slice(None, None, 1 if way == "forward" else -1)
    sequence = []
    for step in _parts(projected, layer.steps, 1, 0)[order]:
        i, o, f, g = _parts(step + hidden.apply("MatMul", recurrent), 4, layer.hidden, 2)
        i, o, f = (t.apply(gate) for t in (i + cell * peep_i, o + cell * peep_o, f + cell * peep_f))
        cell = f * cell + i * g.apply(candidate)
        hidden = o * cell.apply(squash)
        sequence.append(hidden)
    return _joined(sequence[order], 0).with_sizes("Unsqueeze", [1]), hidden, cell


def _one_step(given: Mapping[str, Any]) -> dict[str, Any]:
    """A cell's arguments as the layer's."""
    require_rank(2, **{k: given[k] for k in ("input", "weight", "recurrent_weight")})
    arguments: dict[str, Any] = {"steps": 1}
    for name, value in given.items():
        key = f"initial_{name}" if name.endswith("_state") else name
        arguments[key] = value.with_sizes("Unsqueeze", [0]) if isinstance(value, Term) else value
    return arguments


@operation(FLOATS)
def gru_cell(
    input: Term,
    weight: Term,
    recurrent_weight: Term,
    hidden_state: Term,
    hidden_size: int,
    bias: Term | None = None,
    recurrent_bias: Term | None = None,
    reset_after: bool = False,
    layout: Literal["zrn", "rzn"] = "zrn",
    activations: Sequence[Activation] = ("sigmoid", "tanh"),
) -> Term:
    return gru(**_one_step(locals()))[0].with_sizes("Squeeze", [0])


@operation(FLOATS)
def lstm_cell(
    input: Term,
    weight: Term,
    recurrent_weight: Term,
    hidden_state: Term,
    cell_state: Term,
    hidden_size: int,
    bias: Term | None = None,
    recurrent_bias: Term | None = None,
    peephole_weight: Term | None = None,
    layout: Literal["iofg", "ifgo"] = "iofg",
    activations: Sequence[Activation] = ("sigmoid", "tanh", "tanh"),
) -> list[Term]:
    hidden, cell = lstm(**_one_step(locals()))
    return [hidden.with_sizes("Squeeze", [0]), cell.with_sizes("Squeeze", [0])]

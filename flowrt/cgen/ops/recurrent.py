"""RNN, GRU and LSTM. The input's product is taken for all steps at once, before the loop."""

from collections.abc import Sequence
from dataclasses import dataclass

from flowrt.cgen.elements import wide
from flowrt.cgen.emitter import Emitter
from flowrt.cgen.lowering import Op, lowers
from flowrt.cgen.ops.indexing import require_lengths
from flowrt.cgen.products import matmul
from flowrt.cgen.step import Operand
from flowrt.cgen.tensor import Tensor, constant, positions
from flowrt_kernels.dtypes import BOOL, DType
from flowrt_kernels.ops.recurrent.layers import Activation, Recurrence

_FORMULAS = {
    "relu": "relu({0})",
    "tanh": "tanh({0})",
    "sigmoid": "sigmoid({0})",
    "affine": "alpha * ({0}) + beta",
    "leakyrelu": "leaky_relu({0}, alpha)",
    "thresholdedrelu": "({0}) < alpha ? 0 : ({0})",
    "scaledtanh": "alpha * tanh(beta * ({0}))",
    "hardsigmoid": "hard_sigmoid({0}, alpha, beta)",
    "elu": "elu({0}, alpha)",
    "softsign": "({0}) / (1 + fabs({0}))",
    "softplus": "softplus({0})",
}
_DEFAULTS = {"RNN": ("Tanh",), "GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh")}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


@dataclass(frozen=True)
class _Cell:
    """One direction of a layer. Each step maps the projected input and the state to the next."""

    emit: Emitter
    op: Op
    dtype: DType
    activations: Sequence[Activation]
    r: Tensor
    r_bias: Tensor
    peepholes: Tensor | None

    def activate(self, index: int, formula: str, **operands: Operand) -> Tensor:
        activation = self.activations[index]
        function = _FORMULAS[activation.name]
        parameters = dict(zip(("alpha", "beta"), activation.parameters, strict=False))
        limit = self.op["clip"]
        # LSTM's third function squashes the cell state, which `clip` does not bound.
        if limit is not None and index < 2:
            formula, operands = f"clip({formula}, -limit, limit)", {**operands, "limit": limit}
        return self.emit.map(function.format(formula), self.dtype, **operands, **parameters)

    def recur(self, h: Tensor, rows: slice = slice(None)) -> Tensor:
        weights, bias = self.r[rows].swap(), self.r_bias[rows]
        result = self.emit.empty((h.shape[0], weights.shape[1]), self.dtype)
        return matmul(self.emit, result, h, weights, "total + bias", bias=bias)

    def rnn(self, x: Tensor, h: Tensor) -> list[Tensor]:
        return [self.activate(0, "x + h", x=x, h=self.recur(h))]

    def gru(self, x: Tensor, h: Tensor) -> list[Tensor]:
        n, emit = h.shape[1], self.emit
        gates = self.activate(0, "x + h", x=x[:, : 2 * n], h=self.recur(h, slice(2 * n)))
        update, reset, x, last = gates[:, :n], gates[:, n:], x[:, 2 * n :], slice(2 * n, None)
        if self.op["linear_before_reset"]:
            new = self.activate(1, "x + reset * h", x=x, reset=reset, h=self.recur(h, last))
        else:
            kept = emit.map("reset * h", self.dtype, reset=reset, h=h)
            new = self.activate(1, "x + h", x=x, h=self.recur(kept, last))
        formula = "(1 - update) * candidate + update * h"
        return [emit.map(formula, self.dtype, candidate=new, update=update, h=h)]

    def lstm(self, x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        n, emit, recurrent = h.shape[1], self.emit, self.recur(h)

        def gate(number: int, state: Tensor | None, function: int = 0) -> Tensor:
            part = slice(number * n, (number + 1) * n)
            inputs = {"x": x[:, part], "h": recurrent[:, part]}
            if state is None or self.peepholes is None:
                return self.activate(function, "x + h", **inputs)
            return self.activate(0, "x + h + p * c", **inputs, p=self.peepholes[part], c=state)

        gates = {"admit": gate(0, c), "candidate": gate(3, None, function=1)}
        if not self.op["input_forget"]:
            gates["forget"] = gate(2, c)
        kept = "forget" if "forget" in gates else "(1 - admit)"
        c = emit.map(f"{kept} * c + admit * candidate", self.dtype, c=c, **gates)
        return [emit.map("a * b", self.dtype, a=gate(1, c), b=self.activate(2, "c", c=c)), c]


@lowers(*_GATES)
def recurrent(
    emit: Emitter, op: Op, x: Tensor, w: Tensor, r: Tensor, *optional: Tensor | None
) -> list[Tensor]:
    bias, lengths, *initial, peepholes = (*optional, *[None] * 5)[:5]
    shared = ("direction", "activations", "activation_alpha", "activation_beta", "clip", "layout")
    layer = Recurrence.of(_DEFAULTS[op.name], *(op[name] for name in shared))
    x = x.swap(0, 1) if layer.batch_first else x
    (steps, batch, _), directions, hidden = x.shape, len(layer.backwards), r.shape[-1]
    width, dtype = _GATES[op.name] * hidden, wide(x.dtype)
    if w.shape[:2] != (directions, width) or r.shape != (directions, width, hidden):
        raise ValueError(f"W and R must begin with the sizes {[directions, width]}")
    biases = bias.reshape(directions, 2, width) if bias else _zeros(dtype, directions, 2, width)
    parts = 2 if op.name == "LSTM" else 1
    states = [emit.empty((directions, batch, hidden), dtype) for _ in range(parts)]
    for state, given in zip(states, initial, strict=False):
        given = given and (given.swap(0, 1) if layer.batch_first else given)
        emit.assign(state, "x", x=given or 0.0)
    live = lengths and _live_steps(emit, lengths.reshape(batch, 1), steps)
    y = emit.empty((steps, directions, batch, hidden), x.dtype)
    for d, backwards in enumerate(layer.backwards):
        projected = emit.empty((steps, batch, width), dtype)
        matmul(emit, projected, x, w[d].swap(), "total + bias", bias=biases[d, 0])
        own = layer.activations[d]
        cell = _Cell(emit, op, dtype, own, r[d], biases[d, 1], peepholes and peepholes[d])
        order = slice(None, None, -1 if backwards else 1)
        _run(
            cell, projected[order], [part[d] for part in states], y[order, d], live and live[order]
        )
    if lengths:
        for state in states:
            emit.assign(state, "length > 0 ? x : 0", x=state, length=lengths.reshape(batch, 1))
    last = [emit.cast(state, x.dtype) for state in states[: len(op.outputs) - 1]]
    if layer.batch_first:
        return [y.transpose(2, 0, 1, 3), *(state.swap(0, 1) for state in last)]
    return [y, *last]


def _zeros(dtype: DType, *shape: int) -> Tensor:
    return constant(0, dtype).broadcast_to(shape)


def _live_steps(emit: Emitter, lengths: Tensor, steps: int) -> Tensor:
    """[step, batch, 1]: whether a sequence has this step."""
    require_lengths(emit, lengths, steps)
    return emit.map("step < length", BOOL, step=positions(steps).unsqueeze(2), length=lengths)


def _run(cell: _Cell, inputs: Tensor, state: list[Tensor], y: Tensor, live: Tensor | None) -> None:
    emit = cell.emit
    advance = getattr(cell, cell.op.name.lower())
    with emit.program.loop(inputs.shape[0]) as t:
        for old, new in zip(state, advance(inputs.at(t), *state), strict=True):
            if live:
                emit.assign(old, "live ? x : old", live=live.at(t), x=new, old=old)
            else:
                emit.assign(old, "x", x=new)
        if live:
            emit.assign(y.at(t), "live ? x : 0", live=live.at(t), x=state[0])
        else:
            emit.assign(y.at(t), "x", x=state[0])

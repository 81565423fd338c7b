"""RNN, GRU and LSTM: the equations of one time step. `layers.py` loops over the steps."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.common import flop_rules
from flowrt_kernels.ops.common.operands import require_shape
from flowrt_kernels.ops.common.precision import widened
from flowrt_kernels.ops.recurrent.layers import (
    Cell,
    Function,
    Recurrence,
    State,
    infer_recurrent,
    recurrent_rows,
)
from flowrt_kernels.registry import op

Floats: TypeAlias = tuple[float, ...]

LSTM_ACTIVATIONS = ("Sigmoid", "Tanh", "Tanh")


def _checked_hidden_size(
    layer: Recurrence, gates: int, x: Array, w: Array, r: Array, declared: int | None
) -> int:
    if x.ndim != 3 or r.ndim != 3:
        raise ValueError(f"X and R must have rank 3, got {x.ndim} and {r.ndim}")
    directions, hidden = len(layer.backwards), declared or int(r.shape[2])
    require_shape(w, "W", (directions, gates * hidden, x.shape[2]))
    require_shape(r, "R", (directions, gates * hidden, hidden))
    return hidden


def _biases(layer: Recurrence, bias: Array | None, width: int, like: Array) -> Array:
    """[direction, 2, width]: the input's bias and the state's."""
    shape = (len(layer.backwards), 2 * width)
    require_shape(bias, "B", shape)
    return (np.zeros(shape, like.dtype) if bias is None else bias).reshape(shape[0], 2, width)


def _times(weights: Array) -> Function:
    transposed = weights.T
    return lambda rows: rows @ transposed


def _biased(product: Function, bias: Array) -> Function:
    def project(rows: Array) -> Array:
        projected = product(rows)
        projected += bias
        return projected

    return project


def _rnn_cell(layer: Recurrence, direction: int, w: Array, r: Array, bias: Array) -> Cell:
    f, recur = layer.gate(direction, 0), _times(r)
    return Cell(_biased(_times(w), bias[0] + bias[1]), lambda x, state: [f(x + recur(state[0]))])


@op("RNN", infer=infer_recurrent, rows=recurrent_rows, flops=flop_rules.recurrent)
@widened
def rnn(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    sequence_lens: Array | None = None,
    initial_h: Array | None = None,
    /,
    *,
    activation_alpha: Floats | None = None,
    activation_beta: Floats | None = None,
    activations: tuple[str, ...] | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    output_sequence: int = 0,
) -> tuple[Array, ...]:
    """`output_sequence`, from before opset 7, only says whether Y may be left out."""
    functions = (activations, activation_alpha, activation_beta)
    layer = Recurrence.of(("Tanh",), direction, *functions, clip, layout)
    hidden = _checked_hidden_size(layer, 1, x, w, r, hidden_size)
    biases = _biases(layer, bias, hidden, x)
    cells = [_rnn_cell(layer, d, w[d], r[d], biases[d]) for d in range(len(w))]
    return layer.run(cells, hidden, x, sequence_lens, [initial_h])


def _gru_cell(
    layer: Recurrence, direction: int, w: Array, r: Array, bias: Array, linear_first: bool
) -> Cell:
    f, g, n = layer.gate(direction, 0), layer.gate(direction, 1), r.shape[1]
    to_gates, to_candidate = _times(r[: 2 * n]), _biased(_times(r[2 * n :]), bias[1, 2 * n :])
    hoisted = bias[0].copy()
    hoisted[: 2 * n] += bias[1, : 2 * n]

    def step(x: Array, state: State) -> State:
        (h,) = state
        gates = f(x[:, : 2 * n] + to_gates(h))
        update, reset = gates[:, :n], gates[:, n:]
        recurrent = reset * to_candidate(h) if linear_first else to_candidate(reset * h)
        return [(1 - update) * g(x[:, 2 * n :] + recurrent) + update * h]

    return Cell(_biased(_times(w), hoisted), step)


@op("GRU", infer=infer_recurrent, rows=recurrent_rows, flops=flop_rules.recurrent)
@widened
def gru(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    sequence_lens: Array | None = None,
    initial_h: Array | None = None,
    /,
    *,
    activation_alpha: Floats | None = None,
    activation_beta: Floats | None = None,
    activations: tuple[str, ...] | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    linear_before_reset: int = 0,
    output_sequence: int = 0,
) -> tuple[Array, ...]:
    functions = (activations, activation_alpha, activation_beta)
    layer = Recurrence.of(("Sigmoid", "Tanh"), direction, *functions, clip, layout)
    hidden = _checked_hidden_size(layer, 3, x, w, r, hidden_size)
    biases, linear_first = _biases(layer, bias, 3 * hidden, x), bool(linear_before_reset)
    cells = [_gru_cell(layer, d, w[d], r[d], biases[d], linear_first) for d in range(len(w))]
    return layer.run(cells, hidden, x, sequence_lens, [initial_h])


def run_lstm(
    layer: Recurrence,
    products: Sequence[tuple[Function, Function]],
    hidden: int,
    x: Array,
    bias: Array | None,
    sequence_lens: Array | None,
    initial: tuple[Array | None, Array | None],
    peepholes: Array | None,
    input_forget: bool,
) -> tuple[Array, ...]:
    """An LSTM whose weights are held in any form, such as quantized.

    For each direction `products` has two functions, which multiply rows by the transposes of W
    and of R and return a new array.
    """
    n, biases = hidden, _biases(layer, bias, 4 * hidden, x)
    require_shape(peepholes, "P", (len(products), 3 * n))

    def cell(direction: int, project: Function, recur: Function) -> Cell:
        f, g = layer.gate(direction, 0), layer.gate(direction, 1)
        activation = layer.activations[direction][2]  # `clip` bounds the gates, not the cell state
        peep = None if peepholes is None else peepholes[direction].reshape(3, n)

        def step(projected: Array, state: State) -> State:
            h, c = state
            z = recur(h)
            z += projected
            if peep is not None:
                z[:, :n] += peep[0] * c
                z[:, 2 * n : 3 * n] += peep[2] * c
            gates = f(z[:, : 3 * n])
            input_gate, forget = gates[:, :n], gates[:, 2 * n :]
            c = (1 - input_gate if input_forget else forget) * c + input_gate * g(z[:, 3 * n :])
            output_gate = gates[:, n : 2 * n] if peep is None else f(z[:, n : 2 * n] + peep[1] * c)
            return output_gate * activation(c), c

        return Cell(_biased(project, biases[direction, 0] + biases[direction, 1]), step)

    cells = [cell(direction, *pair) for direction, pair in enumerate(products)]
    return layer.run(cells, hidden, x, sequence_lens, initial)


@op("LSTM", infer=infer_recurrent, rows=recurrent_rows, flops=flop_rules.recurrent)
@widened
def lstm(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    sequence_lens: Array | None = None,
    initial_h: Array | None = None,
    initial_c: Array | None = None,
    peepholes: Array | None = None,
    /,
    *,
    activation_alpha: Floats | None = None,
    activation_beta: Floats | None = None,
    activations: tuple[str, ...] | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
    output_sequence: int = 0,
) -> tuple[Array, ...]:
    functions = (activations, activation_alpha, activation_beta)
    layer = Recurrence.of(LSTM_ACTIVATIONS, direction, *functions, clip, layout)
    hidden = _checked_hidden_size(layer, 4, x, w, r, hidden_size)
    products = [(_times(w[d]), _times(r[d])) for d in range(len(w))]
    initial, coupled = (initial_h, initial_c), bool(input_forget)
    return run_lstm(layer, products, hidden, x, bias, sequence_lens, initial, peepholes, coupled)

"""Recurrent layers, where their weights are constant and their options the usual ones."""

import numpy as np

from flowrt.backends.cpu.lowerings.registry import Lowered, Site, lowering
from flowrt_kernels.dtypes import BYTE_TYPES, FLOAT32
from flowrt_kernels.ops.recurrent.layers import BACKWARDS
from flowrt_kernels.simd.kernels.products import recurrent
from flowrt_kernels.simd.kernels.products.integer_lstm import integer_lstm, pack_integer_layer
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import View

_KINDS = {"RNN": recurrent.RNN, "GRU": recurrent.GRU, "LSTM": recurrent.LSTM}
_ACTIVATIONS = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
_WEIGHTS, _STATE_WEIGHTS, _BIAS, _LENGTHS, _INITIAL_H, _INITIAL_C, _PEEPHOLES = range(1, 8)


def _require_usual_options(site: Site, op: str, directions: int) -> None:
    node, get = site.node, site.node.attributes.get
    site.require_float32(0, _BIAS, _INITIAL_H, _INITIAL_C)
    site.require_type(np.dtype(np.int32), _LENGTHS)
    named = [name.lower() for name in get("activations") or ()]
    usual = not named or named == _ACTIVATIONS[op] * directions
    site.require(usual, "its activations are not the default ones")
    site.require(get("clip") is None and not get("input_forget"), "it sets clip or input_forget")
    site.require(get("layout", 0) in (0, 1), "its layout is not valid")
    site.require(not node.input(_PEEPHOLES), "it has peepholes")


def _packed(site: Site) -> recurrent.Layer:
    node, backwards = site.node, BACKWARDS.get(site.node.attribute("direction"), ())
    w, r = site.constant(_WEIGHTS, "weights"), site.constant(_STATE_WEIGHTS, "weights")
    bias = site.constant(_BIAS, "biases") if node.input(_BIAS) else None
    site.require(backwards, "its direction is not valid")
    site.require_float32(_WEIGHTS, _STATE_WEIGHTS)
    _require_usual_options(site, node.op, len(backwards))
    site.require(len(w.shape) == 3 and w.size and r.size, "its weights are empty or misshapen")
    after = node.attributes.get("linear_before_reset")
    kind = recurrent.GRU_RESET_AFTER if after else _KINDS[node.op]
    hidden = node.attribute("hidden_size") or r.shape[-1]
    rows = len(backwards), recurrent.GATES[kind] * hidden
    biases = np.zeros((rows[0], 2 * rows[1]), FLOAT32) if bias is None else bias.read()
    fits = (w.shape[:2], r.shape, biases.shape) == (rows, (*rows, hidden), (rows[0], 2 * rows[1]))
    site.require(fits, "its weights do not fit its hidden_size")
    name = ("recurrent", kind, backwards, r.key, bias and bias.key)
    states = r.read()
    return site.weights.form(
        w, name, lambda inputs: recurrent.pack_layer(kind, backwards, inputs, states, biases)
    )


@lowering(*_KINDS)
def recurrence(site: Site) -> Lowered:
    layer, batch_first = _packed(site), site.node.attributes.get("layout")

    def swapped(x: View) -> View:
        return x.transpose((1, 0, 2)) if batch_first else x

    def launch(tape: Tape, x: View, lengths: View | None, *initial: View | None) -> list[View]:
        given = [part and swapped(part) for part in initial]
        y, *states = recurrent.recur(tape, swapped(x), layer, lengths, given)
        return [y.transpose((2, 0, 1, 3)) if batch_first else y, *map(swapped, states)]

    state = (_INITIAL_H, _INITIAL_C) if layer.kind == recurrent.LSTM else (_INITIAL_H,)
    return Lowered(launch, site.inputs(0, _LENGTHS, *state))


@lowering("com.microsoft.DynamicQuantizeLSTM")
def quantized_recurrence(site: Site) -> Lowered:
    node, backwards = site.node, BACKWARDS.get(site.node.attribute("direction"), ())
    w, r = site.constant(_WEIGHTS, "weights"), site.constant(_STATE_WEIGHTS, "weights")
    bias = site.constant(_BIAS, "biases") if node.input(_BIAS) else None
    parameters = [site.constant(index, "scales and zero points") for index in range(8, 12)]
    site.require(backwards, "its direction is not valid")
    _require_usual_options(site, "LSTM", len(backwards))
    site.require(w.dtype in BYTE_TYPES and r.dtype in BYTE_TYPES, "its weights are not bytes")
    for index, dtype in enumerate((FLOAT32, w.dtype, FLOAT32, r.dtype), 8):
        site.require_type(dtype, index)
    is_shaped = len(w.shape) == len(r.shape) == 3 and w.size and r.size
    site.require(is_shaped, "its weights are empty or misshapen")
    directions, hidden = len(backwards), node.attribute("hidden_size") or r.shape[1]
    rows = directions, 4 * hidden
    biases = np.zeros((directions, 8 * hidden), FLOAT32) if bias is None else bias.read()
    wanted = rows, (directions, hidden, 4 * hidden), (directions, 8 * hidden)
    fits = all(part.shape in (rows, rows[:1]) for part in parameters)
    fits = fits and (w.shape[::2], r.shape, biases.shape) == wanted
    site.require(fits, "its weights do not fit its hidden_size")
    layer = site.weights.form(
        w,
        ("integer LSTM", backwards, r.key, bias and bias.key, *(part.key for part in parameters)),
        lambda inputs: pack_integer_layer(
            backwards, inputs, r.read(), biases, *(part.read() for part in parameters)
        ),
    )

    def launch(tape: Tape, x: View, lengths: View | None, *initial: View | None) -> list[View]:
        return integer_lstm(tape, x, layer, lengths, list(initial))

    return Lowered(launch, site.inputs(0, _LENGTHS, _INITIAL_H, _INITIAL_C))

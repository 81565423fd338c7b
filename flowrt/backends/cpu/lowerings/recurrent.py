"""RNN, GRU and LSTM, where their weights are constant and their options the usual ones."""

import numpy as np

from flowrt.backends.cpu.lowerings.registry import Lowered, Site, lowering
from flowrt_kernels.dtypes import FLOAT32
from flowrt_kernels.ops.recurrent.layers import BACKWARDS
from flowrt_kernels.simd.kernels.products import recurrent
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import View

_KINDS = {"RNN": recurrent.RNN, "GRU": recurrent.GRU, "LSTM": recurrent.LSTM}
_ACTIVATIONS = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
_WEIGHTS, _STATE_WEIGHTS, _BIAS, _LENGTHS, _INITIAL_H, _INITIAL_C, _PEEPHOLES = range(1, 8)


def _is_usual(site: Site, directions: int) -> bool:
    node, get = site.node, site.node.attributes.get
    named = [name.lower() for name in get("activations") or ()]
    if named and named != _ACTIVATIONS[node.op] * directions:
        return False
    if get("clip") is not None or get("input_forget") or get("layout", 0) not in (0, 1):
        return False
    if node.input(_LENGTHS) and site.spec(_LENGTHS).dtype != np.int32:
        return False
    floats = 0, _WEIGHTS, _STATE_WEIGHTS, _BIAS, _INITIAL_H, _INITIAL_C
    return site.is_float32(*floats) and not node.input(_PEEPHOLES)


def _packed(site: Site) -> recurrent.Layer | None:
    node, backwards = site.node, BACKWARDS.get(site.node.attribute("direction"))
    w, r, bias = site.weight(_WEIGHTS), site.weight(_STATE_WEIGHTS), site.weight(_BIAS)
    if backwards is None or w is None or r is None or (node.input(_BIAS) and bias is None):
        return None
    if not (_is_usual(site, len(backwards)) and len(w.shape) == 3 and w.size and r.size):
        return None
    after = node.attributes.get("linear_before_reset")
    kind = recurrent.GRU_RESET_AFTER if after else _KINDS[node.op]
    hidden = node.attribute("hidden_size") or r.shape[-1]
    rows = len(backwards), recurrent.GATES[kind] * hidden
    biases = np.zeros((rows[0], 2 * rows[1]), FLOAT32) if bias is None else bias.read()
    if (w.shape[:2], r.shape, biases.shape) != (rows, (*rows, hidden), (rows[0], 2 * rows[1])):
        return None
    name = ("recurrent", kind, backwards, r.key, bias and bias.key)
    states = r.read()
    return site.weights.form(
        w, name, lambda inputs: recurrent.pack_layer(kind, backwards, inputs, states, biases)
    )


@lowering(*_KINDS)
def recurrence(site: Site) -> Lowered | None:
    if (layer := _packed(site)) is None:
        return None
    batch_first = site.node.attributes.get("layout")

    def swapped(x: View) -> View:
        return x.transpose((1, 0, 2)) if batch_first else x

    def launch(tape: Tape, x: View, lengths: View | None, *initial: View | None) -> list[View]:
        given = [part and swapped(part) for part in initial]
        y, *states = recurrent.recur(tape, swapped(x), layer, lengths, given)
        return [y.transpose((2, 0, 1, 3)) if batch_first else y, *map(swapped, states)]

    state = (_INITIAL_H, _INITIAL_C) if layer.kind == recurrent.LSTM else (_INITIAL_H,)
    return Lowered(launch, site.inputs(0, _LENGTHS, *state))

"""LSTM, GRU and RNN with their usual activations.

torch's own layers, which cuDNN and oneDNN fuse, run the forms that PyTorch has. A loop over the
time steps runs the others.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from flowrt.backends.torch.lowerings.registry import lowering
from flowrt.backends.torch.run_state import RunState
from flowrt.graph import Graph, Node
from flowrt_kernels.ops.recurrent.layers import BACKWARDS

_ACTIVATIONS = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"], "RNN": ["tanh"]}
# Where ONNX keeps each of torch's gates.
_GATES = {"LSTM": [0, 2, 3, 1], "GRU": [1, 0, 2], "RNN": [0]}
_IGNORED = "activations", "activation_alpha", "activation_beta", "hidden_size", "output_sequence"


def _refuse_activations(graph: Graph, node: Node) -> str | None:
    given, usual = [name.lower() for name in node.attribute("activations") or ()], _ACTIVATIONS
    return None if given in ([], usual[node.op], 2 * usual[node.op]) else "its activations differ"


def _torch_layer(op: str, w: Tensor, r: Tensor, bias: Tensor | None) -> torch.nn.Module:
    # On the meta device it draws no random weights, which would advance the caller's generator.
    layer = getattr(torch.nn, op)(w.shape[2], r.shape[2], bidirectional=len(w) == 2, device="meta")
    bias = w.new_zeros(len(w), 2 * w.shape[1]) if bias is None else bias
    names, weights = ("weight_ih", "weight_hh", "bias_ih", "bias_hh"), {}
    for name, stacked in zip(names, (w, r, *bias.chunk(2, 1)), strict=True):
        for suffix, own in zip(("_l0", "_l0_reverse"), stacked, strict=False):
            gates = own.chunk(len(_GATES[op]))
            weights[name + suffix] = torch.cat([gates[index] for index in _GATES[op]])
    layer.load_state_dict(weights, assign=True)
    layer.flatten_parameters()
    return layer.requires_grad_(False).eval()


def _step(
    op: str, x: Tensor, state: Sequence[Tensor], r: Tensor, bias: Tensor, linear: int
) -> list[Tensor]:
    """`x` is one time step's input, already multiplied by its weights."""
    h = state[0]
    if op == "GRU":
        n = 2 * h.shape[1]
        update, reset = (x[:, :n] + functional.linear(h, r[:n], bias[:n])).sigmoid().chunk(2, 1)
        recurrent = functional.linear(h if linear else reset * h, r[n:], bias[n:])
        return [(x[:, n:] + (reset * recurrent if linear else recurrent)).tanh().lerp(h, update)]
    gates = x + functional.linear(h, r, bias)
    if op == "RNN":
        return [gates.tanh()]
    into, out, forget, candidate = gates.chunk(4, 1)
    cell = forget.sigmoid() * state[1] + into.sigmoid() * candidate.tanh()
    return [out.sigmoid() * cell.tanh(), cell]


def _loop(
    op: str,
    x: Tensor,
    lengths: Tensor | None,
    linear: int,
    weights: Sequence[Tensor],
    state: Sequence[Tensor],
    backwards: bool,
) -> list[Tensor]:
    """One direction's outputs, and then its last state."""
    w, r, bias = weights
    input_bias, state_bias = bias.chunk(2)
    projected, y = functional.linear(x, w, input_bias), x.new_zeros(*x.shape[:2], r.shape[1])
    for time in range(len(x))[:: -1 if backwards else 1]:
        new = _step(op, projected[time], state, r, state_bias, linear)
        if lengths is None:
            y[time], state = new[0], new
        else:
            live = (lengths > time)[:, None]
            y[time] = new[0].where(live, 0)
            state = [now.where(live, before) for now, before in zip(new, state, strict=True)]
    return [y, *(s if lengths is None else s.where((lengths > 0)[:, None], 0) for s in state)]


def _recurrent(op: str) -> Callable[..., tuple[Tensor, ...]]:
    def function(
        x: Tensor,
        w: Tensor,
        r: Tensor,
        bias: Tensor | None = None,
        lengths: Tensor | None = None,
        initial_h: Tensor | None = None,
        initial_c: Tensor | None = None,
        /,
        *,
        direction: str,
        layout: int,
        linear_before_reset: int = 1,
        run: RunState,
    ) -> tuple[Tensor, ...]:
        x, h, c = (
            v if v is None or not layout else v.transpose(0, 1) for v in (x, initial_h, initial_c)
        )
        zeros = x.new_zeros(len(w), x.shape[1], r.shape[2])
        state = [
            zeros if part is None else part.contiguous() for part in (h, c)[: 1 + (op == "LSTM")]
        ]
        if lengths is None and direction != "reverse" and linear_before_reset and x.numel():
            layer = run.derived(_torch_layer, op, w, r, bias)
            y, last = layer(x, tuple(state) if op == "LSTM" else state[0])
            y = y.unflatten(2, (len(w), -1)).transpose(1, 2)
            state = last if op == "LSTM" else [last]
        else:
            if lengths is not None:
                problem = f"sequence_lens must be between 0 and {len(x)}, got "
                run.expect(lengths, 0, len(x), lambda found: ValueError(f"{problem}{found}"))
            bias = w.new_zeros(len(w), 2 * w.shape[1]) if bias is None else bias
            loop = partial(_loop, op, x, lengths, linear_before_reset)
            parts = [
                loop((w[way], r[way], bias[way]), [part[way] for part in state], backwards)
                for way, backwards in enumerate(BACKWARDS[direction])
            ]
            y, *state = map(torch.stack, zip(*parts, strict=True))
            y = y.transpose(0, 1)
        if layout:
            return y.permute(2, 0, 1, 3), *(part.transpose(0, 1) for part in state)
        return y, *state

    return function


for _op in _GATES:
    _facts = {"floats": True, "outputs": 3, "ignores": _IGNORED, "refuses": _refuse_activations}
    lowering(f"{_op}-1", **_facts)(_recurrent(_op))

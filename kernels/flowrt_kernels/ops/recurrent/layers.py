"""What recurrent layers share: directions, layouts, sequence lengths, activations and the loop.

A layer supplies one `Cell` for each direction. The input's product with the weights is taken for
all time steps at once, so the loop holds only what depends on the state.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from flowrt_kernels import sizes
from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.common.operands import require_choice, require_shape
from flowrt_kernels.ops.common.row_rules import given
from flowrt_kernels.registry import BatchAxis, Call
from flowrt_kernels.specs import Spec

Function: TypeAlias = Callable[[Array], Array]
State: TypeAlias = Sequence[Array]

BACKWARDS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


def _sigmoid(x: Array) -> Array:
    y: Array = np.exp(-x)
    y += 1
    np.reciprocal(y, out=y)
    return y


# Each function, with the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Array], tuple[float, ...]]] = {
    "relu": (lambda x: np.maximum(x, 0), ()),
    "tanh": (np.tanh, ()),
    "sigmoid": (_sigmoid, ()),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "leakyrelu": (lambda x, alpha: np.where(x < 0, alpha * x, x), (0.01,)),
    "thresholdedrelu": (lambda x, alpha: np.where(x < alpha, 0, x), (1.0,)),
    "scaledtanh": (lambda x, alpha, beta: alpha * np.tanh(beta * x), (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1), (0.2, 0.5)),
    "elu": (lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x), (1.0,)),
    "softsign": (lambda x: x / (1 + np.abs(x)), ()),
    "softplus": (lambda x: np.logaddexp(x, 0), ()),
}


@dataclass(frozen=True)
class Activation:
    name: str
    """In lower case."""
    parameters: tuple[float, ...]
    """Its alpha and its beta, if it takes them."""

    def __call__(self, x: Array) -> Array:
        return _ACTIVATIONS[self.name][0](x, *self.parameters)


class Cell(NamedTuple):
    """One direction of a layer."""

    project: Function
    """[rows, input] to [rows, gates * hidden], biases included."""
    step: Callable[[Array, State], State]
    """One time step's projected input and the state, hidden part first, to the next state."""


@dataclass(frozen=True)
class Recurrence:
    """The attributes that RNN, GRU and LSTM share, checked."""

    backwards: tuple[bool, ...]
    activations: tuple[tuple[Activation, ...], ...]
    """By direction."""
    clip: float | None
    batch_first: bool

    @staticmethod
    @lru_cache(maxsize=256)
    def of(
        defaults: tuple[str, ...],
        direction: str = "forward",
        activations: tuple[str, ...] | None = None,
        alphas: tuple[float, ...] | None = None,
        betas: tuple[float, ...] | None = None,
        clip: float | None = None,
        layout: int = 0,
    ) -> "Recurrence":
        backwards, each = _directions(direction), len(defaults)
        names = activations or defaults * len(backwards)
        # RNN's own default names two functions whatever the direction.
        if len(names) not in (each * len(backwards), 2 * each):
            raise ValueError(f"activations must name {each} for each direction, got {list(names)}")
        if layout not in (0, 1):
            raise ValueError(f"layout must be 0 or 1, got {layout}")
        if clip is not None and clip <= 0:
            raise ValueError(f"clip must be positive, got {clip}")
        unused = [list(alphas or ()), list(betas or ())]
        functions = tuple(_activation(name, unused) for name in names)
        by_direction = tuple(functions[i * each : (i + 1) * each] for i in range(len(backwards)))
        return Recurrence(backwards, by_direction, clip, bool(layout))

    def gate(self, direction: int, index: int) -> Function:
        """An activation that clips its input first."""
        function, clip = self.activations[direction][index], self.clip
        return function if clip is None else lambda x: function(np.clip(x, -clip, clip))

    def run(
        self,
        cells: Sequence[Cell],
        hidden: int,
        x: Array,
        lengths: Array | None,
        initial: Sequence[Array | None],
    ) -> tuple[Array, ...]:
        """Y, and then the last value of each part of the state."""
        x = x.swapaxes(0, 1) if self.batch_first else x
        steps, batch, width = x.shape
        states = [self._state(part, batch, hidden, x) for part in initial]
        live = _live_steps(lengths, steps, batch)
        rows = x.reshape(steps * batch, width)
        y = np.empty((steps, len(cells), batch, hidden), x.dtype)
        for direction, (project, step) in enumerate(cells):
            projected = project(rows)
            projected = projected.reshape(steps, batch, projected.shape[1])
            state: State = [part[direction] for part in states]
            for t in range(steps)[:: -1 if self.backwards[direction] else 1]:
                new = step(projected[t], state)
                if live is not None:
                    new = [np.where(live[t], *pair) for pair in zip(new, state, strict=True)]
                state = new
                y[t, direction] = state[0]
            for part, last in zip(states, state, strict=True):
                part[direction] = last
        if live is not None:
            y = np.where(live[:, None], y, 0)
            states = [np.where(live.any(axis=0), part, 0) for part in states]
        if self.batch_first:
            return y.transpose(2, 0, 1, 3), *(part.swapaxes(0, 1) for part in states)
        return y, *states

    def _state(self, given: Array | None, batch: int, hidden: int, like: Array) -> Array:
        """A fresh [direction, batch, hidden]."""
        state = np.zeros((len(self.backwards), batch, hidden), like.dtype)
        if given is not None:
            view = state.swapaxes(0, 1) if self.batch_first else state
            require_shape(given, "an initial state", view.shape)
            view[...] = given
        return state


def _directions(direction: str) -> tuple[bool, ...]:
    require_choice("direction", direction, BACKWARDS)
    return BACKWARDS[direction]


def _activation(name: str, unused: Sequence[list[float]]) -> Activation:
    """The named function. It takes its alpha and beta, if it has any, off the `unused` lists."""
    require_choice("an activation", name.lower(), _ACTIVATIONS)
    _, defaults = _ACTIVATIONS[name.lower()]
    values = [left.pop(0) if left else value for left, value in zip(unused, defaults, strict=False)]
    return Activation(name.lower(), tuple(values))


def _live_steps(lengths: Array | None, steps: int, batch: int) -> Array | None:
    """A mask [step, batch, 1] of the steps within each sequence. None if all are full length."""
    require_shape(lengths, "sequence_lens", (batch,))
    if lengths is None or (lengths == steps).all():
        return None
    wrong = lengths[(lengths < 0) | (lengths > steps)]
    if wrong.size:
        raise ValueError(f"sequence_lens must be between 0 and {steps}, got {wrong[0]}")
    live: Array = np.arange(steps)[:, None, None] < lengths[:, None]
    return live


def infer_recurrent(call: Call) -> list[Spec]:
    x, r = call[0], call[2]
    directions = len(_directions(call.attributes["direction"]))
    hidden = call.attributes["hidden_size"] or (r.shape[-1] if r.shape else sizes.unknown())
    first, second = x.shape[:2] if x.shape and x.rank == 3 else (sizes.unknown(), sizes.unknown())
    y: sizes.Shape
    state: sizes.Shape
    if call.attributes.get("layout"):
        y, state = (first, second, directions, hidden), (first, directions, hidden)
    else:
        y, state = (first, directions, second, hidden), (directions, second, hidden)
    return [Spec(x.dtype, shape) for shape in (y, state, state)[: call.output_count]]


def recurrent_rows(call: Call) -> Iterator[BatchAxis]:
    batch_first = call.attributes.get("layout")
    axis = 0 if batch_first else 1
    axes = dict.fromkeys(given(call, [0, 5, 6]), axis) | dict.fromkeys(given(call, [4]), 0)
    yield BatchAxis(axes, 0 if batch_first else (2, 1, 1))

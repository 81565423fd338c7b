"""RNN, GRU and LSTM with their usual activations.

The input's product with the weights is taken for all time steps at once. Then each direction, and
each block of the batch, runs through time on a thread of its own. For a wide layer with one
direction and a small batch, threads divide the units instead, and meet after every step.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flowrt_kernels.dtypes import FLOAT32, Array
from flowrt_kernels.simd.compiler.kernel import inline, kernel, noinline
from flowrt_kernels.simd.compiler.language import LANES, Floats, Int32s, Vector, load, splat, store
from flowrt_kernels.simd.kernels.movement.copy import as_rows, contiguous
from flowrt_kernels.simd.kernels.pointwise.functions import load_pair, sigmoid, store_pair, tanh
from flowrt_kernels.simd.kernels.products.gemm import (
    FEW_ROWS,
    Packed,
    matmul,
    pack,
    packed_size,
    product_work,
)
from flowrt_kernels.simd.kernels.products.panel import (
    PANEL,
    STREAMS,
    TILE_ROWS,
    multiply_panel,
    multiply_panels,
    plain,
)
from flowrt_kernels.simd.runtime import memory
from flowrt_kernels.simd.runtime.tape import Scratch, Tape, thread_scratch
from flowrt_kernels.simd.runtime.view import Shape, View

# A GRU resets its state before the product with it, or else resets that product.
RNN, GRU, GRU_RESET_AFTER, LSTM = range(4)
GATES = {RNN: 1, GRU: 3, GRU_RESET_AFTER: 3, LSTM: 4}

# Enough jobs for the threads, but each reads the state's weights at every step.
_LEAST_JOBS = 2
_MOST_ROWS = 2 * TILE_ROWS

# With this many weights, a step takes ten times as long as a barrier between threads.
_WIDE_FLOATS = 2**17


@dataclass(frozen=True, slots=True)
class Layer:
    kind: int
    backwards: tuple[bool, ...]
    hidden: int
    input_weights: Packed
    input_bias: Array
    state_weights: Array
    """Each direction's panels: gate after gate, each padded to whole panels."""
    candidate_bias: Array
    """The part of a GRU's bias that is reset with the product."""


def pack_layer(kind: int, backwards: tuple[bool, ...], w: Array, r: Array, bias: Array) -> Layer:
    """The weights have ONNX's shapes."""
    directions, hidden = len(backwards), r.shape[2]
    outer, inner = bias.reshape(directions, 2, GATES[kind], hidden).swapaxes(0, 1).copy()
    candidate_bias = np.zeros((directions, hidden), FLOAT32)
    if kind == GRU_RESET_AFTER:
        candidate_bias[:], inner[:, 2] = inner[:, 2], 0
    size, gates = packed_size(hidden, hidden), r.reshape(-1, hidden, hidden)
    panels = memory.aligned(len(gates) * size)
    for index, gate in enumerate(gates):
        pack(gate.T, panels[index * size : (index + 1) * size])
    projection = pack(w.reshape(-1, w.shape[2]).T)
    return Layer(
        kind, backwards, hidden, projection, (outer + inner).ravel(), panels, candidate_bias
    )


def recur(
    tape: Tape, x: View, layer: Layer, lengths: View | None, initial: list[View | None]
) -> list[View]:
    """From [steps, batch, input] to Y, then the last value of each part of the state."""
    if x.ndim != 3:
        raise ValueError(f"X must have rank 3, got {x}")
    (steps, batch), directions, hidden = x.shape[:2], len(layer.backwards), layer.hidden
    shape = (directions, batch, hidden)
    given = [checked(tape, "an initial state", part, shape) for part in initial]
    lengths = checked(tape, "sequence_lens", lengths, (batch,))
    projected = matmul(tape, x, layer.input_weights, bias=tape.constant(layer.input_bias))
    projected = as_rows(tape, projected)
    # Exporters join the directions along the last axis next, which this order makes free.
    y = tape.empty((steps, *shape), order=(0, 2, 1, 3))
    h = tape.empty(shape), tape.empty(shape)
    c = tape.empty(shape) if layer.kind == LSTM else None
    tape.call(
        _begin,
        directions * batch,
        (steps, batch, hidden, lengths, given[0], given[-1], h[0], c),
        work=h[0].size,
        problem=f"sequence_lens must be between 0 and {steps}",
    )
    pitch = GATES[layer.kind] * memory.round_up(hidden, PANEL)
    blocks, strips = max(-(-batch // _MOST_ROWS), min(batch, _LEAST_JOBS // directions)), 1
    # A plain GRU needs its whole reset gate in the middle of a step.
    wide = hidden * pitch >= _WIDE_FLOATS and layer.kind != GRU
    if wide and directions == 1 and 0 < batch <= _MOST_ROWS:
        blocks, strips = 1, -(-hidden // PANEL)
    rounds, steps_per_round = (steps, 1) if strips > 1 else (1, steps)
    tape.call(
        _recur,
        directions * blocks * strips,
        (layer.kind, directions, layer.backwards[0], steps, batch, hidden, pitch),
        (tape.constant(layer.state_weights), tape.constant(layer.candidate_bias)),
        (projected, projected.strides[0], lengths, y, h, c),
        (blocks, strips, steps_per_round, tape.scratch(_MOST_ROWS * (pitch + hidden))),
        work=steps_per_round * directions * product_work(batch, hidden, pitch),
        rounds=rounds,
    )
    return [y, h[steps % 2], c] if c else [y, h[steps % 2]]


def checked(tape: Tape, name: str, x: View | None, shape: Shape) -> View | None:
    if x is not None and x.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(x.shape)}")
    return x and contiguous(tape, x)


class _Layer(NamedTuple):
    kind: int
    directions: int
    starts_backwards: bool
    steps: int
    batch: int
    hidden: int
    pitch: int
    weights: Floats
    candidate_bias: Floats


class _Tensors(NamedTuple):
    projected: Floats
    projected_stride: int
    lengths: Int32s
    y: Floats
    even_h: Floats  # Each step reads one of these, and writes the other.
    odd_h: Floats
    c: Floats


@kernel
def _begin(
    lo: int,
    hi: int,
    thread: int,
    steps: int,
    batch: int,
    hidden: int,
    lengths: Int32s,
    initial: tuple[Floats, Floats],
    state: tuple[Floats, Floats],
) -> bool:
    """A job is one direction of one sample."""
    for job in range(lo, hi):
        length, at = lengths[job % batch] if lengths else steps, job * hidden
        if not 0 <= length <= steps:
            return True
        for part in range(2 if state[1] else 1):  # A sequence of length 0 has no state.
            is_given = bool(initial[part]) and (length > 0 or steps == 0)
            copy_row(initial[part] + at if is_given else Floats(0), state[part] + at, hidden)
    return False


@kernel
def _recur(
    lo: int,
    hi: int,
    thread: int,
    layer: _Layer,
    tensors: _Tensors,
    blocks: int,
    strips: int,
    steps_per_round: int,
    scratch: Scratch,
) -> None:
    """A job is one direction of one block of the batch: all its units, or a strip of `PANEL`."""
    span = -(-layer.hidden // PANEL) * PANEL
    for number in range(lo // strips, (hi - 1) // strips + 1):
        block, direction = number % blocks, number // blocks % layer.directions
        start = number // blocks // layer.directions * steps_per_round
        samples = layer.batch * block // blocks, layer.batch * (block + 1) // blocks
        first, last = max(lo - number * strips, 0), min(hi - number * strips, strips)
        units = first * span // strips, last * span // strips
        for step in range(start, start + steps_per_round):
            _step(layer, tensors, direction, step, samples, units, thread_scratch(scratch, thread))


@inline
def _step(
    layer: _Layer,
    tensors: _Tensors,
    direction: int,
    step: int,
    samples: tuple[int, int],
    units: tuple[int, int],
    products: Floats,
) -> None:
    kind, directions, starts_backwards, steps, batch, n, pitch, weights, bias = layer
    projected, x_stride, lengths, y, h, new_h, c = tensors
    if step % 2:
        h, new_h = new_h, h
    t = steps - 1 - step if direction or starts_backwards else step
    first, rows, span = samples[0], samples[1] - samples[0], -(-n // PANEL) * PANEL
    weights, at, gates = (
        weights + direction * pitch * n,
        (direction * batch + first) * n,
        pitch // span,
    )
    h, new_h, c = h + at, new_h + at, c + at
    x = projected + (t * batch + first) * x_stride + direction * gates * n
    y += ((t * batch + first) * directions + direction) * n
    unit, width = units[0], units[1] - units[0]
    at_once = 2 if kind == GRU else gates
    if width == span:
        _multiply(h, rows, n, weights, products, pitch, at_once * span, step)
    else:
        for turn in range(gates):
            column = (gates - 1 - turn if step % 2 else turn) * span + unit
            _multiply(h, rows, n, weights + column * n, products + column, pitch, width, step)
    if kind == GRU:
        reset = products + _MOST_ROWS * pitch
        for row in range(rows):
            of_input, of_state = x + row * x_stride + n, products + row * pitch + span
            _reset(of_input, of_state, h + row * n, reset + row * n, n)
        _multiply(reset, rows, n, weights + 2 * span * n, products + 2 * span, pitch, span, step)
    count = min(units[1], n) - unit
    for row in range(rows):
        cell, result = row * n + unit, y + row * directions * n + unit
        if lengths and t >= lengths[first + row]:
            copy_row(h + cell, new_h + cell, count)
            copy_row(Floats(0), result, count)
            continue
        both = Gates(x + row * x_stride + unit, n, products + row * pitch + unit, span, count)
        update(kind, both, bias + direction * n + unit, h + cell, new_h + cell, c + cell)
        copy_row(new_h + cell, result, count)


@noinline
def _multiply(
    a: Floats, rows: int, depth: int, panels: Floats, c: Floats, stride: int, columns: int, t: int
) -> None:
    if rows > FEW_ROWS:
        for at in range(0, columns, PANEL):
            panel = panels + at * depth
            multiply_panel(a, depth, panel, c + at, stride, rows, depth, PANEL, plain())
        return
    strips = -(-columns // (STREAMS * PANEL))
    for strip in range(strips):
        # Steps alternate direction, so each begins with the weights that are still in cache.
        at = (strips - 1 - strip if t % 2 else strip) * STREAMS * PANEL
        for row in range(rows):
            target, width = c + row * stride + at, min(STREAMS * PANEL, columns - at)
            multiply_panels(a + row * depth, panels + at * depth, target, depth, width, plain())


class Gates(NamedTuple):
    """One sample's two products, how far apart the gates lie in each, and the units to update."""

    of_input: Floats
    hidden: int
    of_state: Floats
    span: int
    units: int


@inline
def _of_input(gates: Gates, gate: int, at: int) -> Vector:
    return load_pair(gates.of_input + gate * gates.hidden + at, gates.units - at)


@inline
def _of_state(gates: Gates, gate: int, at: int) -> Vector:
    return load_pair(gates.of_state + gate * gates.span + at, gates.units - at)


@inline
def _both(gates: Gates, gate: int, at: int) -> Vector:
    return _of_input(gates, gate, at) + _of_state(gates, gate, at)


@inline
def update(kind: int, gates: Gates, bias: Floats, h: Floats, new_h: Floats, c: Floats) -> None:
    for at in range(0, gates.units, PANEL):
        count = gates.units - at
        if kind == RNN:
            new = tanh(_both(gates, 0, at))
        elif kind == LSTM:
            cell = sigmoid(_both(gates, 2, at)) * load_pair(c + at, count)
            cell += sigmoid(_both(gates, 0, at)) * tanh(_both(gates, 3, at))
            store_pair(c + at, cell, count)
            new = sigmoid(_both(gates, 1, at)) * tanh(cell)
        else:
            recalled = _of_state(gates, 2, at)
            if kind == GRU_RESET_AFTER:
                recalled = sigmoid(_both(gates, 1, at)) * (recalled + load_pair(bias + at, count))
            kept, candidate = sigmoid(_both(gates, 0, at)), tanh(_of_input(gates, 2, at) + recalled)
            new = (1.0 - kept) * candidate + kept * load_pair(h + at, count)
        store_pair(new_h + at, new, count)


@inline
def _reset(of_input: Floats, of_state: Floats, h: Floats, result: Floats, hidden: int) -> None:
    for at in range(0, hidden, PANEL):
        gate = sigmoid(load_pair(of_input + at, hidden - at) + load_pair(of_state + at))
        store_pair(result + at, gate * load_pair(h + at, hidden - at), hidden - at)


@inline
def copy_row(source: Floats, target: Floats, count: int) -> None:
    """A null source is zeros."""
    for at in range(0, count, LANES):
        store(target + at, load(source + at, count - at) if source else splat(0.0), count - at)

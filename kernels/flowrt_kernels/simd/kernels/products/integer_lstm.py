"""DynamicQuantizeLSTM, which quantizes its input once and its whole state at every step.

The samples share the state's scale, so a direction is one job, whatever the batch.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flowrt_kernels.dtypes import Array
from flowrt_kernels.simd.compiler.integers import load_integers, to_floats
from flowrt_kernels.simd.compiler.kernel import inline, kernel
from flowrt_kernels.simd.compiler.language import LANES, Bytes, Floats, Int32s, load, store
from flowrt_kernels.simd.kernels.pointwise.quantize import (
    dynamic_quantize,
    quantize,
    scale_and_zero,
)
from flowrt_kernels.simd.kernels.products.gemm import product_work
from flowrt_kernels.simd.kernels.products.integer_gemm import integer_matmul
from flowrt_kernels.simd.kernels.products.panel import PANEL
from flowrt_kernels.simd.kernels.products.recurrent import LSTM, Gates, checked, copy_row, update
from flowrt_kernels.simd.kernels.quantized.packing import (
    EXTRA_ROWS,
    PackedCodes,
    pack_codes,
    pack_matrix,
)
from flowrt_kernels.simd.kernels.quantized.requantize import Output, rounded_product, sums_output
from flowrt_kernels.simd.kernels.quantized.tile import (
    CodeRows,
    multiply_panel,
    prepare_rows,
    prepared_pitch,
)
from flowrt_kernels.simd.runtime.tape import Scratch, Tape, thread_scratch
from flowrt_kernels.simd.runtime.view import View


@dataclass(frozen=True, slots=True)
class IntegerLayer:
    backwards: tuple[bool, ...]
    input_weights: PackedCodes
    state_weights: PackedCodes
    scales: Array
    """For each direction, a row for the input's product and a row for the state's."""
    bias: Array


def pack_integer_layer(
    backwards: tuple[bool, ...], w: Array, r: Array, bias: Array, *parameters: Array
) -> IntegerLayer:
    """Shapes are the operator's. The `parameters` are W's scale and zero point, and then R's."""
    directions, hidden, columns = r.shape
    w_scale, w_zero, r_scale, r_zero = (
        np.broadcast_to(part.reshape(directions, -1), (directions, columns)) for part in parameters
    )
    return IntegerLayer(
        backwards,
        pack_matrix(np.concatenate(w, axis=1), w_zero),
        pack_codes(r.swapaxes(1, 2).reshape(-1, hidden, 1), r_zero, directions),
        np.stack([w_scale, r_scale], axis=1),
        bias[:, :columns] + bias[:, columns:],
    )


def integer_lstm(
    tape: Tape, x: View, layer: IntegerLayer, lengths: View | None, initial: list[View | None]
) -> list[View]:
    """From [steps, batch, input] to Y, and the last H and C."""
    if x.ndim != 3:
        raise ValueError(f"X must have rank 3, got {x}")
    weights, (steps, batch) = layer.state_weights, x.shape[:2]
    shape = directions, _, hidden = weights.groups, batch, weights.depth
    given = tuple(checked(tape, "an initial state", part, shape) for part in initial)
    lengths = checked(tape, "sequence_lens", lengths, (batch,))
    codes, scale, zero = dynamic_quantize(tape, x)
    projected = integer_matmul(tape, codes, layer.input_weights, zero)
    y = tape.empty((steps, *shape), order=(0, 2, 1, 3))
    h, c, pitch = tape.empty(shape), tape.empty(shape), prepared_pitch(hidden)
    tape.call(
        _recur,
        directions if batch else 0,
        (directions, layer.backwards[0], steps, batch, hidden, weights.has_zero_points),
        tuple(map(tape.constant, (weights.panels, layer.scales, layer.bias))),
        (projected, scale, lengths, given, (h, c), y),
        (pitch, tape.scratch(batch * pitch // 4)),
        sums_output(tape, (directions * batch, weights.columns)).arguments,
        work=steps * directions * product_work(batch, hidden // 2, weights.columns),
        problem=f"sequence_lens must be between 0 and {steps}",
    )
    return [y, h, c]


class _Layer(NamedTuple):
    directions: int
    starts_backwards: bool
    steps: int
    batch: int
    hidden: int
    has_zero_points: bool
    panels: Int32s
    scales: Floats
    bias: Floats


@kernel
def _recur(
    lo: int,
    hi: int,
    thread: int,
    layer: _Layer,
    projected: Int32s,
    x_scale: Floats,
    lengths: Int32s,
    initial: tuple[Floats, Floats],
    state: tuple[Floats, Floats],
    y: Floats,
    pitch: int,
    scratch: Scratch,
    products: Output,
) -> bool:
    directions, steps, batch, n = layer.directions, layer.steps, layer.batch, layer.hidden
    for row in range(batch if lengths else 0):
        if not 0 <= lengths[row] <= steps:
            return True
    for direction in range(lo, hi):
        start, scales = direction * batch * n, layer.scales + direction * 8 * n
        h, c, codes = state[0] + start, state[1] + start, Bytes(thread_scratch(scratch, thread))
        for part in range(2):
            given = initial[part] + start if initial[part] else Floats(0)
            copy_row(given, state[part] + start, batch * n)
        for step in range(steps):
            t = steps - 1 - step if direction or layer.starts_backwards else step
            h_scale = _multiply_state(layer, direction, h, codes, pitch, products)
            for row in range(batch):
                place, at = (t * batch + row) * directions + direction, row * n
                if lengths and t >= lengths[row]:
                    copy_row(Floats(0), y + place * n, n)
                    continue
                of_input = projected + place * 4 * n
                of_state = Int32s(products.result) + (direction * batch + row) * 4 * n
                _rescale(of_input, x_scale[0], scales, layer.bias + direction * 4 * n, 4 * n)
                _rescale(of_state, h_scale, scales + 4 * n, Floats(0), 4 * n)
                gates = Gates(Floats(of_input), n, Floats(of_state), n, n)
                update(LSTM, gates, Floats(0), h + at, h + at, c + at)
                copy_row(h + at, y + place * n, n)
        for row in range(batch if lengths and steps else 0):
            if lengths[row] == 0:  # A sequence of length 0 has no state.
                copy_row(Floats(0), h + row * n, n)
                copy_row(Floats(0), c + row * n, n)
    return False


@inline
def _multiply_state(
    layer: _Layer, direction: int, h: Floats, codes: Bytes, pitch: int, products: Output
) -> float:
    """Fill this direction's rows of `products` with sums, and return the scale of the state."""
    batch, n = layer.batch, layer.hidden
    scale, zero = scale_and_zero(h, batch * n)
    for row in range(batch):
        quantize(h + row * n, n, scale, zero, codes + row * pitch)
    rows = CodeRows(codes, pitch, -(-n // 4), zero, layer.has_zero_points)
    prepare_rows(rows, batch, n)
    across, size = -(-4 * n // PANEL), (rows.words + EXTRA_ROWS) * PANEL
    for index in range(across):
        panel = layer.panels + (direction * across + index) * size
        corner, width = (direction * batch, index * PANEL), min(PANEL, 4 * n - index * PANEL)
        multiply_panel(rows, batch, panel, panel + size, Int32s(0), products, corner, width)
    return scale


@inline
def _rescale(sums: Int32s, scale: float, scales: Floats, bias: Floats, count: int) -> None:
    """Turn sums into floats, in place."""
    for at in range(0, count, LANES):
        left = count - at
        factors = load(scales + at, left) * scale
        value = rounded_product(to_floats(load_integers(sums + at, left)), factors)
        store(Floats(sums) + at, value + load(bias + at, left) if bias else value, left)

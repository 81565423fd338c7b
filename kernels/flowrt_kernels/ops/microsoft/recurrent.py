"""An LSTM with 8-bit weights, which quantizes its input once and its state at every step."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.attention.core import dims_of
from flowrt_kernels.ops.common import flop_rules
from flowrt_kernels.ops.common.operands import require_shape
from flowrt_kernels.ops.microsoft.domain import microsoft_op
from flowrt_kernels.ops.microsoft.integer_products import dynamic_product
from flowrt_kernels.ops.quantization.products import matrix_weights
from flowrt_kernels.ops.quantization.weight_cache import Once, weights_at
from flowrt_kernels.ops.recurrent.cells import LSTM_ACTIVATIONS, Floats, run_lstm
from flowrt_kernels.ops.recurrent.layers import Function, Recurrence, infer_recurrent
from flowrt_kernels.registry import Call
from flowrt_kernels.specs import Spec


def _products(name: str, codes: Array, scale: Array | None, zero: Array | None) -> list[Function]:
    """For each direction, the product of rows with these weights."""
    if scale is None or zero is None:
        raise ValueError(f"{name}_scale and {name}_zero_point are required")
    directions, _, columns = codes.shape
    require_shape(scale, f"{name}_scale", (directions,), (directions, columns))
    require_shape(zero, f"{name}_zero_point", (directions,), (directions, columns))
    return [
        partial(dynamic_product, weights=matrix_weights(codes[d], zero[d]), scale=scale[d].copy())
        for d in range(directions)
    ]


def _infer(call: Call) -> list[Spec]:
    directions, hidden, columns = dims_of(call[2], 3)
    as_in_lstm = Spec(shape=(directions, columns, hidden))
    return infer_recurrent(replace(call, inputs=[call[0], None, as_in_lstm]))


@microsoft_op("DynamicQuantizeLSTM", infer=_infer, prepared=True, flops=flop_rules.recurrent)
@weights_at(1, 2, 8, 9, 10, 11)
def dynamic_quantize_lstm(
    once: Once,
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    sequence_lens: Array | None = None,
    initial_h: Array | None = None,
    initial_c: Array | None = None,
    peepholes: Array | None = None,
    w_scale: Array | None = None,
    w_zero: Array | None = None,
    r_scale: Array | None = None,
    r_zero: Array | None = None,
    /,
    *,
    activation_alpha: Floats | None = None,
    activation_beta: Floats | None = None,
    activations: tuple[str, ...] | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
) -> tuple[Array, ...]:
    """W and R are the transposes of LSTM's."""
    functions = (activations, activation_alpha, activation_beta)
    layer = Recurrence.of(LSTM_ACTIVATIONS, direction, *functions, clip)
    if x.ndim != 3 or r.ndim != 3:
        raise ValueError(f"X and R must have rank 3, got {x.ndim} and {r.ndim}")
    directions, hidden = len(layer.backwards), hidden_size or r.shape[1]
    require_shape(w, "W", (directions, x.shape[2], 4 * hidden))
    require_shape(r, "R", (directions, hidden, 4 * hidden))

    def decode() -> list[tuple[Function, Function]]:
        of_input, of_state = _products("W", w, w_scale, w_zero), _products("R", r, r_scale, r_zero)
        return list(zip(of_input, of_state, strict=True))

    initial, coupled = (initial_h, initial_c), bool(input_forget)
    return run_lstm(
        layer, once(decode), hidden, x, bias, sequence_lens, initial, peepholes, coupled
    )

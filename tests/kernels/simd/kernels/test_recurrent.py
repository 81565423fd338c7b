from functools import partial

import numpy as np
import pytest

from flowrt_kernels.ops.microsoft.recurrent import dynamic_quantize_lstm
from flowrt_kernels.ops.recurrent.cells import gru, lstm, rnn
from flowrt_kernels.simd.kernels.products import recurrent
from flowrt_kernels.simd.kernels.products.integer_lstm import integer_lstm, pack_integer_layer
from flowrt_kernels.simd.runtime.recording import KernelError

TWINS = {
    recurrent.RNN: rnn,
    recurrent.GRU: gru,
    recurrent.GRU_RESET_AFTER: partial(gru, linear_before_reset=1),
    recurrent.LSTM: lstm,
}
DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


def check(run, rng, kind, direction, steps, batch, width, hidden, lengths=None, spoiler=None):
    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    count, rows = len(DIRECTIONS[direction]), recurrent.GATES[kind] * hidden
    x, bias = normal(steps, batch, width), normal(count, 2 * rows)
    w, r = normal(count, rows, width) / width**0.5, normal(count, rows, hidden) / hidden**0.5
    if spoiler is not None:
        x[1, 1, 0] = spoiler
    parts = 2 if kind == recurrent.LSTM else 1
    initial = [normal(count, batch, hidden) if rng.integers(3) else None for _ in range(parts)]
    layer = recurrent.pack_layer(kind, DIRECTIONS[direction], w, r, bias)
    got = run(recurrent.recur, x, layer, lengths, initial)
    with np.errstate(all="ignore"):
        expected = TWINS[kind](x, w, r, bias, lengths, *initial, direction=direction)
    for actual, wanted in zip(got, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=2e-5, strict=True)


@pytest.mark.parametrize("kind", TWINS)
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_every_small_size(run, rng, kind, direction):
    for hidden in (*range(1, 34), 150):
        steps, batch = int(rng.integers(6)), int(rng.choice([0, 1, 2, 3, 7, 60]))
        lengths = rng.integers(0, steps + 1, batch, np.int32) if rng.integers(2) else None
        check(run, rng, kind, direction, steps, batch, int(rng.integers(1, 34)), hidden, lengths)


@pytest.mark.parametrize("kind", TWINS)
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(("steps", "batch", "hidden"), [(9, 1, 256), (4, 5, 391), (0, 2, 400)])
def test_wide_layers(run, rng, kind, direction, steps, batch, hidden):
    for lengths in (None, rng.integers(0, steps + 1, batch, np.int32)):
        check(run, rng, kind, direction, steps, batch, 20, hidden, lengths)


@pytest.mark.parametrize("kind", TWINS)
@pytest.mark.parametrize("spoiler", [np.nan, np.inf])
def test_what_is_not_finite_stays_in_its_sequence(run, rng, kind, spoiler):
    check(run, rng, kind, "bidirectional", 4, 5, 3, 9, spoiler=spoiler)


@pytest.mark.parametrize("length", [-1, 4])
def test_a_length_outside_the_sequence_is_refused(run, rng, length):
    with pytest.raises(KernelError, match="between 0 and 3"):
        check(run, rng, recurrent.LSTM, "forward", 3, 2, 4, 4, np.int32([3, length]))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_quantized_lstm_equals_its_twin(run, rng, direction, dtype):
    count = len(DIRECTIONS[direction])
    sizes = [(0, 2, 3, 4), (3, 0, 3, 4), (4, 1, 40, 64), (3, 14, 5, 7), (2, 3, 70, 33)]
    for steps, batch, width, n in sizes * 2:
        x, bias = rng.standard_normal((steps, batch, width), "f"), rng.random((count, 8 * n), "f")
        w, r = (rng.integers(0, 256, (count, k, 4 * n), np.uint8).view(dtype) for k in (width, n))
        shape, parameters = (count, 4 * n)[: rng.integers(1, 3)], []
        for _ in "wr":
            zero = rng.integers(0, 9, shape) * rng.integers(2) + 128 * (dtype == np.uint8)
            parameters += rng.random(shape, "f") / 400, zero.astype(dtype)
        lengths = rng.integers(0, steps + 1, batch, np.int32) if rng.integers(2) else None
        initial = [rng.random((count, batch, n), "f") if rng.integers(2) else None for _ in "hc"]
        layer = pack_integer_layer(DIRECTIONS[direction], w, r, bias, *parameters)
        inputs = x, w, r, bias, lengths, *initial, None, *parameters
        expected = dynamic_quantize_lstm(*inputs, direction=direction)(*inputs)
        actual = run(integer_lstm, x, layer, lengths, initial)
        for got, wanted in zip(actual, expected, strict=True):
            # A state that differs in its last bit may round to the next code, but seldom does.
            np.testing.assert_allclose(got, wanted, atol=2e-3)
            assert (abs(got - wanted) > 1e-5).sum() <= got.size / 4

import numpy as np
import pytest

from flowrt_kernels.simd.kernels.movement.concat import concatenate
from flowrt_kernels.simd.kernels.movement.gather import gather
from flowrt_kernels.simd.kernels.products.gemm import matmul, pack
from flowrt_kernels.simd.runtime.recording import KernelError
from flowrt_kernels.simd.runtime.repeats import RepeatingTape


def test_copied_launches_read_their_own_inputs_and_weights(rng):
    """Each layer needs a copy, a table, scratch and a constant, and keeps its input alive."""
    x, launched = rng.standard_normal((9, 9), np.float32), []
    weights = rng.standard_normal((5, 18, 9), np.float32) / 4
    tape = RepeatingTape()
    values, expected = [tape.input(x.shape)], [x]
    for w in weights:
        packed = pack(w)

        def layer(tape, a, b, packed=packed):
            launched.append(packed)
            joined = concatenate(tape, [a.transpose((1, 0)), b], 1)
            return matmul(tape, joined, packed, residual=a)

        # The first layer reads one buffer twice, so the second may not be a copy of it.
        other = max(len(values) - 2, 0)
        values.append(tape.launch(layer, [values[-1], values[other]], "layer", [packed.panels]))
        expected.append(np.hstack([expected[-1].T, expected[other]]) @ w + expected[-1])
    [result] = tape.finish(values[-1:]).run([x], 2)
    np.testing.assert_allclose(result, expected[-1], atol=1e-4)
    assert len(launched) == 2


def test_a_copy_fails_under_its_own_name():
    tape, results = RepeatingTape(), []
    for index in (0, 7):
        tape.mark(f"step {index}")
        views = [tape.constant(np.zeros(3, np.float32)), tape.constant(np.array([index]))]
        results.append(tape.launch(lambda tape, x, i: gather(tape, x, i, 0), views, "gather"))
    with pytest.raises(KernelError, match="must lie in") as caught:
        tape.finish(results).run([])
    assert caught.value.step == "step 7"

"""The backend suite only takes step 0, at which there is no decay and no bias to correct."""

import numpy as np
import pytest

from flowrt.errors import FlowrtError
from tests.kernels.ops.nodes import evaluate


def step(name, count, *tensors, outputs, **attributes):
    """One step at rate 0.5, over tensors of one element."""
    inputs = np.float32(0.5), count, *np.float32(tensors)[:, None]
    results = evaluate(f"ai.onnx.preview.training.{name}", *inputs, outputs=outputs, **attributes)
    return [result.item() for result in results]


def test_adagrad_decays_its_rate():
    results = step("Adagrad", 2, 1, 3, 16, outputs=2, decay_factor=2.0, epsilon=0.0)
    assert results == pytest.approx([1 - 0.1 * 3 / 5, 25])


def test_adams_first_step_is_the_rate_whatever_the_gradient():
    results = step("Adam", 1, 1, 8, 0, 0, outputs=3, alpha=0.5, beta=0.75, epsilon=0.0)
    assert results == pytest.approx([0.5, 4, 16])


@pytest.mark.parametrize(("mode", "moved"), [("standard", [-1, 6]), ("nesterov", [-4, 0])])
def test_momentum_orders_the_outputs_by_kind(mode, moved):
    attributes = {"alpha": 0.5, "beta": 0.25, "norm_coefficient": 0.0, "mode": mode}
    assert step("Momentum", 1, 1, 10, 8, 16, 4, 8, outputs=4, **attributes) == [*moved, 4, 8]


def test_incomplete_state_is_refused():
    with pytest.raises(FlowrtError, match="each tensor needs 4 inputs, got 3"):
        step("Adam", 0, 1, 1, 1, outputs=3)

import numpy as np
import pytest
from ml_dtypes import bfloat16

import flowrt
from flowrt.errors import FlowrtError
from flowrt_kernels.dtypes import to_code
from flowrt_kernels.ops.other.random_numbers import set_default_seed
from tests.kernels.ops.nodes import Node, assert_exactly, evaluate
from tests.support import normal

HALVES = np.full((8, 64), 0.5, np.float32)


def two_runs(model, feeds):
    with flowrt.InferenceSession(model) as session:
        return [session.run(None, feeds)[0] for _ in range(2)]


@pytest.mark.parametrize(
    ("name", "inputs", "attributes"),
    [
        ("RandomUniform", [], {"shape": [64]}),
        ("RandomNormal", [], {"shape": [64]}),
        ("RandomUniformLike", [HALVES], {}),
        ("RandomNormalLike", [HALVES], {}),
        ("Bernoulli", [HALVES], {}),
        ("Multinomial", [HALVES], {"sample_size": 8}),
        ("Dropout", [HALVES, None, True], {}),
    ],
)
def test_a_seed_fixes_the_stream_and_each_run_continues_it(name, inputs, attributes):
    node = Node(name, *inputs, seed=3 if name == "Dropout" else 3.0, **attributes)
    seeded = node.model, node.feeds
    first, second = two_runs(*seeded)
    assert not np.array_equal(first, second)
    np.testing.assert_array_equal(two_runs(*seeded), [first, second])
    assert not np.array_equal(*(evaluate(name, *inputs, **attributes) for _ in range(2)))


def test_uniform_values_stay_below_the_top_in_a_coarse_type():
    coarse = to_code(np.dtype(bfloat16))
    x = evaluate("RandomUniform", shape=[9999], low=2.0, high=3.0, dtype=coarse, seed=0.0, opset=22)
    x = x.astype(np.float32)
    assert 2 <= x.min() < x.max() < 3
    assert x.mean() == pytest.approx(2.5, abs=0.02)


def test_distributions():
    x = evaluate("RandomNormalLike", np.zeros(9999, int), mean=5.0, scale=2.0, dtype=1, seed=0.0)
    assert (x.mean(), x.std()) == pytest.approx((5, 2), abs=0.1)
    x = evaluate("Bernoulli", np.tile([0, 0.2, 1], (9999, 1)), dtype=9, seed=0.0)
    assert x.mean(0) == pytest.approx([0, 0.2, 1], rel=0.1)
    x = evaluate("Multinomial", [[-np.inf, 1000, 1000 + np.log(3)]], sample_size=9999, seed=0.0)
    assert np.bincount(x[0]) / 9999 == pytest.approx([0, 0.25, 0.75], rel=0.1)


def test_training_dropout_scales_what_it_keeps():
    x = normal(9999)
    y, mask = evaluate("Dropout", x, np.float32(0.75), True, outputs=2, seed=0)
    assert_exactly(y, x * mask * 4)
    assert mask.mean() == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize(("opset", "mask_type"), [(7, np.float32), (10, bool), (13, bool)])
def test_inference_dropout_keeps_everything(opset, mask_type):
    y, mask = evaluate("Dropout", HALVES, outputs=2, opset=opset)
    assert_exactly(y, HALVES)
    assert_exactly(mask, np.ones(HALVES.shape, mask_type))


@pytest.mark.parametrize(
    ("name", "inputs", "message"),
    [
        ("Dropout", [HALVES, 1.0, True], "ratio must be in"),
        ("Multinomial", [[[-np.inf, -np.inf]]], "must be finite"),
        ("RandomUniformLike", [[1]], "floating-point"),
    ],
)
def test_refusals(name, inputs, message):
    with pytest.raises(FlowrtError, match=message):
        evaluate(name, *inputs)


def test_a_default_seed_repeats_sessions_and_tells_nodes_apart():
    def two_nodes():
        set_default_seed(5)
        return [evaluate("RandomNormalLike", HALVES) for _ in range(2)]

    try:
        first, second = two_nodes()
        np.testing.assert_array_equal(two_nodes(), [first, second])
        assert not np.array_equal(first, second)
    finally:
        set_default_seed(None)

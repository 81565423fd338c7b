import numpy as np
import pytest

from flowrt.errors import FlowrtError
from tests.kernels.ops.nodes import Node, assert_exactly, evaluate
from tests.support import normal

POINTS = np.float32([-1e4, -100, -20, -3, -1, -0.5, -1e-3, 0, 1e-3, 0.5, 1, 3, 20, 100, 1e4])
ACTIVATIONS = [
    *((name, {}) for name in ("Relu", "Sigmoid", "Softplus", "Softsign", "Mish", "HardSwish")),
    *((name, {}) for name in ("Selu", "Elu", "Celu", "LeakyRelu", "Shrink", "Gelu", "Softmax")),
    *(("LeakyRelu", {"alpha": alpha}) for alpha in (-0.5, 0.0, 2.0)),
    ("ThresholdedRelu", {"alpha": 0.5}),
    ("Elu", {"alpha": -2.0}),
    ("Celu", {"alpha": 2.0}),
    ("Selu", {"alpha": 2.0, "gamma": 3.0}),
    ("Shrink", {"bias": 1.5, "lambd": 1.0}),
    ("HardSigmoid", {"alpha": 0.4, "beta": 0.3}),
    ("Gelu", {"approximate": "tanh"}),
    ("LogSoftmax", {}),
]


@pytest.mark.parametrize(("name", "attributes"), ACTIVATIONS)
def test_activation(name, attributes):
    Node(name, POINTS, **attributes).matches_each()


@pytest.mark.parametrize(("name", "attributes"), [*ACTIVATIONS, ("Swish", {"alpha": 2.0})])
def test_float16_is_rounded_once(name, attributes):
    x = POINTS.astype(np.float16)
    wide = evaluate(name, x.astype(np.float32), opset=28, **attributes)
    assert_exactly(evaluate(name, x, opset=28, **attributes), wide.astype(np.float16))


@pytest.mark.parametrize("name", ["Relu", "LeakyRelu", "Elu", "Celu", "HardSwish", "Gelu", "Mish"])
def test_nan_is_kept_in_a_scalar(name):
    assert_exactly(evaluate(name, np.float32("nan")), np.float32("nan"))


@pytest.mark.parametrize("name", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("axis", [None, 0, -2])
def test_softmax_family(name, opset, axis):
    Node(name, normal(2, 3, 4).round() * 50, opset=opset, axis=axis).matches_each()
    assert evaluate(name, normal(2, 0, 4), opset=opset, axis=axis).shape == (2, 0, 4)


def test_log_softmax_keeps_tiny_probabilities_and_masks():
    result = evaluate("LogSoftmax", np.float32([[0, -30, -np.inf], [5, 5, -np.inf]]))
    expected = [[-np.exp(-30), -30, -np.inf], [-np.log(2), -np.log(2), -np.inf]]
    np.testing.assert_allclose(result, expected, rtol=1e-6)


def test_prelu_slopes_run_along_the_last_axis_or_once_the_channels():
    x, slope = -np.ones((1, 2, 2), np.float32), np.float32([2, 3])
    assert_exactly(evaluate("PRelu", x, slope), np.float32([[[-2, -3], [-2, -3]]]))
    assert_exactly(evaluate("PRelu", x, slope, opset=6), np.float32([[[-2, -2], [-3, -3]]]))


@pytest.mark.parametrize(
    ("name", "inputs", "attributes", "message"),
    [
        ("PRelu", [normal(1, 2), normal(3, 2)], {}, "slope must broadcast"),
        ("SwiGLU", [normal(2, 2), normal(2)], {}, "same shape"),
        ("Gelu", [normal(2)], {"approximate": "fast"}, "approximate"),
        ("Softmax", [normal(2)], {"axis": 1}, "out of range"),
    ],
)
def test_refusals(name, inputs, attributes, message):
    with pytest.raises(FlowrtError, match=message):
        evaluate(name, *inputs, opset=28, **attributes)

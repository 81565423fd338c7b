import numpy as np
import pytest

from tests.kernels.ops.nodes import Node, compute
from tests.support import assert_match, normal

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
each_layer = pytest.mark.parametrize("name", GATES)


def layer(name, direction="forward", lengths=None, steps=5, batch=3):
    """Every input of a layer of 4 units, and its attributes."""
    count, width = 1 + (direction == "bidirectional"), 4 * GATES[name]
    inputs = [normal(steps, batch, 2), normal(count, width, 2), normal(count, width, 4) / 2]
    inputs += [normal(count, 2 * width), lengths and np.int32(lengths), normal(count, batch, 4)]
    if name == "LSTM":
        inputs += [normal(count, batch, 4, seed=1), normal(count, 12)]
    return inputs, {"direction": direction, "hidden_size": 4, "outputs": 2 + (name == "LSTM")}


@each_layer
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("lengths", [None, [5, 2, 1], [3, 0, 4]])
def test_directions_and_lengths(name, direction, lengths):
    inputs, attributes = layer(name, direction, lengths)
    Node(name, *inputs, **attributes).matches()
    Node(name, *inputs[:3], opset=7, **attributes).matches()


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        *((name, {"clip": 0.4}) for name in GATES),
        ("GRU", {"linear_before_reset": 1}),
        ("LSTM", {"input_forget": 1}),
        ("RNN", {"activations": ("Relu", "Softsign")}),
        (
            "GRU",
            {
                "activations": ("HardSigmoid", "Elu", "Sigmoid", "ScaledTanh"),
                "activation_alpha": (0.3, 0.8, 1.5),
                "activation_beta": (0.4, 0.7),
            },
        ),
        (
            "LSTM",
            {
                "activations": (
                    "Sigmoid",
                    "LeakyRelu",
                    "Affine",
                    "HardSigmoid",
                    "Tanh",
                    "Softplus",
                ),
                "activation_alpha": (0.2, 0.5),
                "activation_beta": (0.1,),
            },
        ),
    ],
    ids=str,
)
def test_variants(name, extra):
    inputs, attributes = layer(name, "bidirectional")
    Node(name, *inputs, **attributes, **extra).matches()


@each_layer
def test_batch_first_layout(name):
    inputs, attributes = layer(name, "bidirectional", [5, 2, 1])
    y, *states = compute(name, *inputs, **attributes)
    swapped = [x.swapaxes(0, 1) if index in (0, 5, 6) else x for index, x in enumerate(inputs)]
    expected = [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)]
    assert_match(compute(name, *swapped, layout=1, **attributes), expected)


@each_layer
def test_what_lies_past_a_sequence_is_never_used(name):
    inputs, attributes = layer(name, "bidirectional", [5, 2, 1])
    expected = compute(name, *inputs, **attributes)
    inputs[0][2:, 1:] = np.nan
    assert_match(compute(name, *inputs, **attributes), expected)


@each_layer
@pytest.mark.parametrize(("steps", "batch"), [(0, 3), (5, 0)])
def test_empty_input_leaves_the_state(name, steps, batch):
    inputs, attributes = layer(name, steps=steps, batch=batch)
    y, *states = compute(name, *inputs, **attributes)
    assert y.shape == (steps, 1, batch, 4)
    assert_match(states, inputs[5:7], tolerance=0)


@each_layer
@pytest.mark.parametrize(
    ("lengths", "extra", "message"),
    [
        ([5, 6, 1], {}, "between 0 and 5, got 6"),
        ([5], {}, "sequence_lens must have shape"),
        (None, {"direction": "bidirectional"}, "W must have shape"),
        (None, {"direction": "back"}, "direction must be one of"),
        (None, {"hidden_size": 3}, "W must have shape"),
        (None, {"layout": 1}, "initial state must have shape"),
        (None, {"activations": ("Tanh",) * 5}, "activations must name"),
    ],
)
def test_bad_input_is_refused(name, lengths, extra, message):
    inputs, attributes = layer(name, lengths=lengths)
    with pytest.raises(ValueError, match=message):
        compute(name, *inputs, **attributes | extra)

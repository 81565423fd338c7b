import pytest

import flowrt
from tests.support import assert_match, normal, parse, run_onnxruntime

WEIGHTS = {"w": normal(6, 1, 3), "b": normal(6)}
CONV = "com.microsoft.CausalConvWithState"


def operators_run(attributes, inputs, x, past, declared_past=None):
    """Checks both outputs against ONNX Runtime. `x` and `past` are shapes."""
    declared = f"float{list(x)} x, float{declared_past or list(past)} past"
    body = f"y, present = {CONV}<{attributes}>({inputs})"
    model = parse(f"g ({declared}) => (float[] y, float[] present) {{ {body} }}", 20, **WEIGHTS)
    feeds = {"x": normal(*x), "past": normal(*past, seed=1)}
    with flowrt.InferenceSession(model) as session:
        assert_match(session.run(None, feeds), run_onnxruntime(model, feeds), 1e-5)
        return {row.op.rpartition(".")[2] for row in session.profile(feeds, 1).node_times()}


@pytest.mark.parametrize("inputs", ["x, w", "x, w, b, past"])
@pytest.mark.parametrize(
    ("attributes", "x", "past"),
    [
        ("ndim=1", (2, 6, 9), (2, 6, 2)),
        ('activation="silu", dilation=2', (2, 6, 1), (2, 6, 4)),
        ('activation="swish", channels_last=1', (2, 5, 6), (2, 2, 6)),
    ],
)
def test_it_becomes_a_convolution(inputs, attributes, x, past):
    assert operators_run(attributes, inputs, x, past) & {"Conv", "FusedConv"}


def test_a_state_of_unknown_length_is_left_for_the_kernel_to_check():
    found = operators_run("ndim=1", "x, w, b, past", (2, 6, 9), (2, 6, 2), "[2,6,P]")
    assert found == {"CausalConvWithState"}

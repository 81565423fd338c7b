import numpy as np
import pytest

from flowrt.errors import FlowrtError
from tests.kernels.ops.nodes import Node
from tests.support import normal


def attention(queries, keys, states, *optional, length=3, **options):
    inputs = normal(2, length, 4 * queries), normal(2, length, 4 * keys, seed=1) / 2
    inputs = *inputs, normal(2, length, 5 * states), *optional
    options |= {"q_num_heads": queries, "kv_num_heads": states}
    return Node("com.microsoft.LinearAttention", *inputs, outputs=2, **options)


@pytest.mark.parametrize("heads", [(2, 2, 2), (4, 2, 2), (4, 1, 2), (2, 2, 4), (2, 4, 4)])
@pytest.mark.parametrize("rule", ["linear", "gated", "delta", "gated_delta"])
@pytest.mark.parametrize("later_step", [False, True])
def test_linear_attention(heads, rule, later_step):
    """A decay or a beta that the rule does not use is ignored."""
    states = heads[2]
    past = normal(2, states, 4, 5) if later_step else None
    decay = -np.abs(normal(2, 3, 4 * states if later_step else states))
    beta = np.abs(normal(2, 3, 1 if later_step else states, seed=2)) / 2
    attention(*heads, past, decay, beta, update_rule=rule, scale=0.3 * later_step).matches()


@pytest.mark.parametrize(
    ("heads", "options", "message"),
    [
        ((3, 2, 2), {}, "must divide the other"),
        ((4, 3, 4), {}, "whose number divides"),
        ((2, 2, 2), {"update_rule": "gated"}, "needs decay"),
        ((2, 2, 2), {"state_window": 2}, "does not implement .* state_window"),
    ],
)
def test_linear_attention_refusals(heads, options, message):
    with pytest.raises(FlowrtError, match=message):
        attention(*heads, **{"update_rule": "linear", **options}).run()


@pytest.mark.parametrize("channel_axes", [None, (6,), (2, 3)])
@pytest.mark.parametrize(("length", "taps", "dilation"), [(5, 4, 1), (1, 3, 2), (2, 1, 1)])
@pytest.mark.parametrize("activation", ["none", "silu", "swish"])
def test_causal_conv(channel_axes, length, taps, dilation, activation):
    def tokens(count):
        return normal(2, count, *channel_axes) if channel_axes else normal(2, 6, count)

    optional = () if activation == "swish" else (normal(6), tokens((taps - 1) * dilation))
    options = {"activation": activation, "dilation": dilation}
    options["channels_last"] = int(bool(channel_axes))
    inputs = tokens(length), normal(6, 1, taps), *optional
    Node("com.microsoft.CausalConvWithState", *inputs, outputs=2, **options).matches()


@pytest.mark.parametrize(
    "name",
    [
        "input_channel_offset",
        "input_channels",
        "ndim",
        "state_channels_last",
        "state_length",
        "state_update_capacity",
        "state_window",
    ],
)
def test_causal_conv_refuses_what_only_gpus_have(name):
    inputs = normal(2, 6, 5), normal(6, 1, 3)
    with pytest.raises(FlowrtError, match=f"does not implement .* {name}"):
        Node("com.microsoft.CausalConvWithState", *inputs, outputs=2, **{name: 2}).run()

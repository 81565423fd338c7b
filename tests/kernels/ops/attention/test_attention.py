import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from flowrt.errors import FlowrtError
from tests.kernels.ops.nodes import Node, codes
from tests.support import assert_match, normal, parse, run


def heads(queries=3, keys=5):
    return normal(2, 4, queries, 8), normal(2, 2, keys, 8), normal(2, 2, keys, 6)


def matches_reference(node):
    assert_match(node.run(), ReferenceEvaluator(node.model).run(None, node.feeds), 1e-5)


@pytest.mark.parametrize("mask", [None, normal(3, 7), normal(2, 1, 3, 7) > -1, normal(4, 3, 7)])
@pytest.mark.parametrize("attributes", [{}, {"is_causal": 1}, {"scale": 0.7, "softcap": 1.5}])
def test_grouped_heads_with_a_cache(mask, attributes):
    past = normal(2, 2, 4, 8), normal(2, 2, 4, 6)
    Node("Attention", *heads(3, 3), mask, *past, outputs=3, **attributes).matches()


def test_heads_packed_in_the_last_axis():
    q, k, v = normal(2, 3, 32), normal(2, 5, 16), normal(2, 5, 12)
    Node("Attention", q, k, v, q_num_heads=4, kv_num_heads=2).matches()


@pytest.mark.parametrize(
    "attributes",
    [
        {"is_causal": 1},
        {"left_window_size": 1, "right_window_size": 1},
        {"left_window_size": 0, "right_window_size": 2, "is_causal": 1},
    ],
)
def test_padded_external_cache_and_a_short_mask(attributes):
    inputs = *heads(), normal(3, 4), None, None, np.int64([2, 4])
    matches_reference(Node("Attention", *inputs, opset=25, **attributes))


@pytest.mark.parametrize(
    ("mode", "expected"), [(0, 4), (1, np.tanh(4)), (2, np.tanh(4) + 1), (3, 1)]
)
def test_each_stage_of_the_scores(mode, expected):
    x, mask = np.full((1, 1, 1, 1), 2, np.float32), np.ones((1, 1), np.float32)
    node = Node("Attention", x, x, x, mask, outputs=4, softcap=1.0, qk_matmul_output_mode=mode)
    assert node.run()[3].item() == pytest.approx(expected)


@pytest.mark.parametrize("mask", [np.zeros((3, 5), bool), np.full((3, 5), -np.inf, np.float32)])
def test_a_query_that_sees_no_key_gives_zeros_whatever_its_scores(mask):
    q, k, v = heads()
    assert not Node("Attention", q * np.float32(np.inf), k, v, mask).run()[0].any()


def test_empty_lengths():
    assert Node("Attention", *heads(queries=0), is_causal=1).run()[0].shape == (2, 4, 0, 6)
    assert_match(Node("Attention", *heads(keys=0)).run(), [np.zeros((2, 4, 3, 6), np.float32)])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((normal(2, 3, 3, 8), *heads()[1:]), r"n \* heads"),
        ((normal(1, 4, 3, 8), *heads()[1:]), r"n \* heads"),
        ((*heads(), normal(3, 6)), "mask must broadcast"),
        ((*heads(), None, normal(2, 2, 4, 8)), "together"),
        ((normal(2, 3, 8),) * 3, "q_num_heads"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(inputs, message):
    with pytest.raises(FlowrtError, match=message):
        Node("Attention", *inputs).run()


def run_flex(modifier, **feeds):
    model = parse(f"""
        flex (float[2,4,3,8] q, float[2,2,5,8] k, float[2,2,5,6] v, float[3,5] bias) => (y) {{
            y = ai.onnx.preview.FlexAttention<score_mod = m (s) => (t) {{t = {modifier}}}>(q, k, v)
        }}""")
    model.opset_import.add(domain="ai.onnx.preview", version=1)
    return run(model, {**dict(zip("qkv", heads(), strict=True)), **feeds})


def test_a_flex_modifier_reads_outer_values_and_must_keep_the_shape():
    bias = normal(3, 5)
    expected = Node("Attention", *heads(), bias).reference()
    assert_match(run_flex("Add(s, bias)", bias=bias), expected)
    with pytest.raises(FlowrtError, match=r"score_mod must give one float32\[2,4,3,5\]"):
        run_flex("Identity(bias)", bias=bias)


@pytest.mark.parametrize("shape", [(2, 3, 32), (2, 4, 3, 8)])
@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("width", [4, 8])
def test_rotary_embedding(shape, interleaved, width):
    options = {"interleaved": interleaved, "num_heads": 4, "rotary_embedding_dim": width % 8}
    cos, sin = normal(9, width // 2), normal(9, width // 2, seed=1)
    ids = codes(np.uint8, 2, 3, limit=8).astype(np.int64)
    Node("RotaryEmbedding", normal(*shape), cos, sin, ids, **options).matches()
    Node("RotaryEmbedding", normal(*shape), cos[ids], sin[ids], **options).matches()


@pytest.mark.parametrize("position", [-1, 9])
def test_positions_do_not_wrap(position):
    with pytest.raises(FlowrtError, match=f"index {position} is out of range"):
        Node("RotaryEmbedding", normal(1, 1, 1, 4), normal(9, 2), normal(9, 2), [[position]]).run()


@pytest.mark.parametrize("length", [0, 5])
@pytest.mark.parametrize(
    ("rule", "decay", "beta"),
    [("linear", 0, 0), ("gated", 3, 0), ("delta", 0, 1), ("gated_delta", 1, 2)],
)
@pytest.mark.parametrize(("query_heads", "value_heads"), [(4, 0), (2, 6)])
def test_linear_attention(length, rule, decay, beta, query_heads, value_heads):
    states = value_heads or 2
    node = Node(
        "LinearAttention",
        *(normal(2, length, width) / 2 for width in (query_heads * 3, 2 * 3, states * 4)),
        normal(2, states, 3, 4),
        -np.abs(normal(2, length, states * decay)) if decay else None,
        normal(2, length, 1 if beta == 1 else states) if beta else None,
        outputs=3,
        opset=29,
        update_rule=rule,
        q_num_heads=query_heads,
        kv_num_heads=2,
        v_num_heads=value_heads,
    )
    matches_reference(node)

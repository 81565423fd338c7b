import numpy as np
import pytest

from flowrt.errors import FlowrtError
from tests.kernels.ops.nodes import Node, codes
from tests.support import assert_match, normal

f32, i32 = np.float32, np.int32
MULTI_HEAD = "com.microsoft.MultiHeadAttention"


def masks(keys):
    return [
        None,
        i32([2, keys]),
        i32([keys, 3, 1, 0]),
        i32(normal(2, keys) > -0.5),
        i32((normal(2, 3, keys) > -0.5) | (np.arange(keys) == 0)),
        i32([2, keys, 0, 3, 6, 0, keys, 2 * keys]),
    ]


@pytest.mark.parametrize("mask", range(6))
@pytest.mark.parametrize("past", [0, 2])
@pytest.mark.parametrize(
    "options", [{}, {"unidirectional": 1, "mask_filter_value": -3.0, "scale": 0.2}]
)
def test_attention(mask, past, options):
    cache = normal(2, 2, 2, past, 4) if past else None
    bias = None if past else normal(1, 2, 3, 3)
    inputs = normal(2, 3, 5), normal(5, 24), normal(24), masks(3 + past)[mask], cache, bias
    outputs = 2 if past else 1
    Node("com.microsoft.Attention", *inputs, outputs=outputs, num_heads=2, **options).matches()


def test_attention_with_wider_values():
    inputs = normal(2, 3, 5), normal(5, 28), normal(28)
    Node("com.microsoft.Attention", *inputs, num_heads=2, qkv_hidden_sizes=(8, 8, 12)).matches()


@pytest.mark.parametrize("columns", [(), (24,)])
@pytest.mark.parametrize("past", [0, 2])
def test_quantized_attention(columns, past):
    scales = f32(0.01), np.abs(normal(*columns)) / f32(60)
    zeros = np.uint8(120), codes(np.int8, *columns, limit=9)
    inputs = codes(np.uint8, 2, 3, 8), codes(np.int8, 8, 24, limit=63), normal(24), *scales
    inputs = *inputs, masks(3 + past)[1], *zeros, normal(2, 2, 2, past, 4) if past else None
    options = {"num_heads": 2, "unidirectional": int(past > 0), "outputs": 2 if past else 1}
    Node("com.microsoft.QAttention", *inputs, **options).matches()


@pytest.mark.parametrize("mask", [0, 1, 3, 4, 5])
@pytest.mark.parametrize(("keys", "past"), [(3, 0), (2, 0), (3, 2)])
@pytest.mark.parametrize("options", [{}, {"unidirectional": 1, "mask_filter_value": -3.0}])
def test_multi_head_attention(mask, keys, past, options):
    projections = normal(2, 3, 8), *normal(2, 2, keys, 8), normal(24)
    extras = masks(keys + past)[mask], normal(2, 1, 3, keys + past)
    cache = normal(2, 2, 2, past, 4) if past else ()
    Node(MULTI_HEAD, *projections, *extras, *cache, outputs=3, num_heads=2, **options).matches()


def test_multi_head_scores_and_wider_values():
    inputs = normal(2, 3, 8), normal(2, 5, 8), normal(2, 5, 12), None, masks(5)[3]
    Node(MULTI_HEAD, *inputs, num_heads=2, scale=0.3).matches()
    inputs = normal(2, 3, 8), *normal(2, 2, 5, 8), None, masks(5)[3], normal(2, 1, 3, 5)
    node = Node(MULTI_HEAD, *inputs, outputs=4, num_heads=2, mask_filter_value=-3.0)
    node.model.graph.output[3].type.tensor_type.elem_type = 1  # the schema does not imply it
    node.matches()


def test_multi_head_attention_to_a_finished_cache():
    Node(MULTI_HEAD, normal(2, 3, 8), *normal(2, 2, 2, 5, 4), normal(24), num_heads=2).matches()


def test_packed_projections_equal_separate_ones():
    packed, bias = normal(2, 3, 2, 3, 4), normal(24)
    q, k, v = (packed[:, :, :, at].reshape(2, 3, 8) for at in range(3))
    expected = Node(MULTI_HEAD, q, k, v, bias, num_heads=2).reference()
    assert_match(Node(MULTI_HEAD, packed, None, None, bias, num_heads=2).run(), expected)
    assert_match(Node(MULTI_HEAD, q, packed[:, :, :, 1:], None, bias, num_heads=2).run(), expected)


@pytest.mark.parametrize("variant", ["do_rotary", "past_present_share_buffer"])
def test_variants_that_are_not_implemented_say_so(variant):
    with pytest.raises(FlowrtError, match=f"does not implement .* {variant}"):
        Node(
            "com.microsoft.Attention", normal(2, 3, 5), normal(5, 24), num_heads=2, **{variant: 1}
        ).run()

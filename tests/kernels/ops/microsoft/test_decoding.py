import numpy as np
import pytest

from flowrt.errors import FlowrtError
from tests.kernels.ops.nodes import Node
from tests.support import assert_match, normal

i32 = np.int32


@pytest.mark.parametrize("shape", [(2, 3, 32), (2, 4, 3, 8)])
@pytest.mark.parametrize("positions", [[4], [[0, 8, 2], [5, 5, 1]]])
@pytest.mark.parametrize(
    ("half", "options"),
    [(4, {}), (4, {"interleaved": 1}), (2, {"num_heads": 4, "rotary_embedding_dim": 4})],
)
def test_rotary_embedding(shape, positions, half, options):
    inputs = normal(*shape), np.int64(positions), *normal(2, 9, half)
    Node("com.microsoft.RotaryEmbedding", *inputs, **options).matches()


def group_query(length, totals, held, *, packed=False, extra=None, dtype=np.float32, **options):
    """`held` is the length of the past buffers, and `extra` the optional inputs by position."""
    batch = len(totals)
    inputs = [normal(batch, length, 64), *normal(2, batch, length, 32)]
    if packed:
        inputs = [np.concatenate(inputs, axis=2), None, None]
    inputs += [None, None] if held is None else [*normal(2, batch, 2, held, 16)]
    inputs = [None if x is None else x.astype(dtype) for x in inputs]
    inputs += [i32(totals) - 1, i32(max(length, *totals))]
    inputs += [(extra or {}).get(at) for at in range(7, max(extra or [6]) + 1)]
    options = {"outputs": 3, "num_heads": 4, "kv_num_heads": 2, **options}
    return Node("com.microsoft.GroupQueryAttention", *inputs, **options)


ANGLES = dict(enumerate(normal(2, 12, 8), 7))
STEPS = {
    "prompt": (4, [4, 4], None),
    "prompt with an empty past": (4, [4, 4], 0),
    "padded prompt": (4, [2, 4], 0),
    "token": (1, [6, 6], 5),
    "ragged tokens": (1, [3, 6], 5),
    "token into a buffer": (1, [3, 6], 9),
    "second prompt": (3, [7], 4),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"packed": True, "do_rotary": 1, "extra": ANGLES},
        {"do_rotary": 1, "rotary_interleaved": 1, "extra": ANGLES},
        {"local_window_size": 2, "scale": 0.1, "softcap": 0.8},
        {"smooth_softmax": 1},
        {"causal": 0},
        {"extra": {11: normal(4)}},
    ],
)
def test_group_query_attention(step, options):
    node = group_query(*STEPS[step], **options)
    results, expected = node.run(), node.reference()
    if step == "padded prompt":  # what the padding itself attends to is not specified
        results[0][0, 2:] = expected[0][0, 2:] = 0
    assert_match(results, expected, 1e-5)


@pytest.mark.parametrize("step", ["prompt", "token", "ragged tokens", "second prompt"])
def test_bias_positions_and_scores(step):
    length, totals, _ = STEPS[step]
    positions = np.arange(len(totals) * length).reshape(-1, length)[:, ::-1] + 2
    extra = {**ANGLES, 9: positions, 10: normal(1, 4, length, max(totals))}
    for qk_output in (1, 2):
        group_query(
            *STEPS[step], extra=extra, do_rotary=1, qk_output=qk_output, outputs=4
        ).matches()


@pytest.mark.parametrize("step", ["prompt", "ragged tokens", "second prompt"])
@pytest.mark.parametrize("packed", [False, True])
def test_query_and_key_norms_come_before_the_rotation(step, packed):
    """ONNX Runtime's CPU refuses the weights, so it gets a normalized query and key."""
    weights, plain = normal(2, 16), group_query(*STEPS[step], extra=ANGLES, do_rotary=1)
    for name, weight in zip(("x0", "x1"), weights, strict=True):
        x = plain.feeds[name]
        heads = x.reshape(-1, 16)
        normed = heads / np.sqrt((heads**2).mean(1, keepdims=True) + np.float32(0.25)) * weight
        plain.feeds[name] = normed.reshape(x.shape)
    extra = ANGLES | dict(enumerate(weights, 14))
    node = group_query(*STEPS[step], packed=packed, extra=extra, do_rotary=1, qk_norm_epsilon=0.25)
    assert_match(node.run(), plain.reference(), 1e-5)


def test_half_precision():
    group_query(*STEPS["token"], dtype=np.float16).matches(2e-3)


def test_a_padded_chunk():
    node = group_query(3, [6, 3], 9, extra={**ANGLES, 16: i32([3, 1])}, do_rotary=1)

    def specified(y, keys, values):
        return [y[0], y[1, :1], keys[0, :, :6], keys[1, :, :3], values[0, :, :6], values[1, :, :3]]

    assert_match(specified(*node.run()), specified(*node.reference()))


@pytest.mark.parametrize(
    ("step", "options", "message"),
    [
        ((1, [9], 5), {}, "8 past tokens, but 5"),
        ((1, [0], 5), {}, "seqlens_k"),
        ((1, [6], 5), {"do_rotary": 1}, "needs cos_cache"),
        ((1, [6], 5), {"k_quant_type": "PER_TENSOR"}, "does not implement .* k_quant_type"),
        ((1, [6], 5), {"extra": {14: normal(16)}}, "must be given together"),
        ((1, [6], 5), {"extra": {14: normal(16), 15: normal(1)}}, "a norm's weight must"),
        ((1, [6], 5), {"sliding_window_cache": 1}, "does not implement"),
    ],
)
def test_refusals(step, options, message):
    with pytest.raises(FlowrtError, match=message):
        group_query(*step, **options).run()

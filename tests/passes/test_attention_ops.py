import numpy as np
import pytest

from tests.passes.support import lines, simplified
from tests.support import assert_match, normal, parse, run, run_onnxruntime

HEADS = "float[B,2,S,4] q, float[B,2,T,4] k, float[B,2,T,6] v"
TOKENS = "float[B,S,8] q, float[B,T,8] k, float[B,T,12] v"
SIZES = [{"B": 2, "S": 3, "T": 5, "M": 5}, {"B": 1, "S": 4, "T": 2, "M": 1}]
SELF, MULTI = "com.microsoft.Attention", "com.microsoft.MultiHeadAttention"
WEIGHTS = {"w": normal(8, 24) / 3, "b": normal(24), "c": normal(28)}
CODES = {"codes": (normal(8, 24) * 20).astype(np.int8), "step": np.float32(0.02)}


def graph(inputs, body):
    outputs = "float y, float z" if ", z =" in body else "float y"
    return f"g ({inputs}) => ({outputs}) {lines(body)}"


def is_fused(inputs, body, opset=23):
    ops = simplified(graph(inputs, body), opset, dims=SIZES, **WEIGHTS, **CODES).ops
    (attention,) = (op for op in ops if op.endswith("Attention"))
    return attention == "flowrt.Attention"


@pytest.mark.parametrize("attributes", ["", "<is_causal=1>", "<scale=0.3>"])
@pytest.mark.parametrize("mask", ["", "bool[B,1,S,T]", "float[S,T]", "bool[S,M]", "float[2,1,M]"])
def test_the_standard_operator(attributes, mask):
    inputs, more = (f"{HEADS}, {mask} m", ", m") if mask else (HEADS, "")
    assert is_fused(inputs, f"y = Attention{attributes}(q, k, v{more})")


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        (TOKENS, "y = Attention<q_num_heads=2, kv_num_heads=2>(q, k, v)"),
        ("float[B,2,S,4] q, float[B,1,T,4] k", "y, unused = Attention(q, k, k)"),
        (TOKENS, f"y = {MULTI}<num_heads=2, scale=0.3>(q, k, v, c)"),
        ("float[2,S,8] q, int32[8] m", f'y = {MULTI}<num_heads=2>(q, q, q, "", m)'),
        (f"{TOKENS}, int32[B,T] m", f'y = {MULTI}<num_heads=2>(q, k, v, "", m)'),
        (f"{TOKENS}, int32[B,S,T] m, float[1,2,S,T] a", f"y = {MULTI}<num_heads=2>(q,k,v,c,m,a)"),
        (TOKENS, f"y = {SELF}<num_heads=2, qkv_hidden_sizes=[6,6,12]>(q, w, b)"),
        (f"{TOKENS}, int32[B] m", f"y = {SELF}<num_heads=4>(q, w, b, m)"),
        (f"{TOKENS}, int32[B,S] m", f"y = {SELF}<num_heads=2, mask_filter_value=-2.0>(q,w,b,m)"),
        (
            "uint8[B,S,8] x, int32[B,S] m",
            "y = com.microsoft.QAttention<num_heads=2>(x, codes, b, step, step, m)",
        ),
    ],
)
def test_other_plain_forms(inputs, body):
    assert is_fused(inputs, body)


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        (HEADS, "y = Attention<softcap=2.0>(q, k, v)"),
        (HEADS, "y = Attention<softmax_precision=11>(q, k, v)"),
        (HEADS, 'y = Attention(q, k, v, "", k, v)'),
        (HEADS, "y, keys, values, z = Attention(q, k, v)"),
        ("float[B,4,S,4] q, float[B,2,T,4] k", "y = Attention(q, k, k)"),
        ("float[N,2,S,4] q, float[O,2,T,4] k", "y = Attention(q, k, k)"),
        (TOKENS, f"y = {SELF}<num_heads=2, unidirectional=1>(q, w, b)"),
        (TOKENS, f"y, z = {SELF}<num_heads=2>(q, w, b)"),
        ("float[2,S,8] q, int32[4] m", f"y = {SELF}<num_heads=2>(q, w, b, m)"),
        ("float[B,S,8] q, float[B,T,2,2,4] k", f"y = {MULTI}<num_heads=2>(q, k)"),
    ],
)
def test_near_misses(inputs, body):
    assert not is_fused(inputs, body)


@pytest.mark.parametrize("optimize", [False, True])
def test_hidden_and_faulty_scores_mean_what_the_standard_says(optimize):
    """Query 0 sees no key. Head 0 has a NaN in a hidden key, and head 1 one in a value."""
    model = parse(graph(f"{HEADS}, bool[S,T] m", "y = Attention(q, k, v, m)"), 23)
    q, k, v = normal(1, 2, 3, 4), normal(1, 2, 5, 4), normal(1, 2, 5, 6)
    k[0, 0, 4, 0] = v[0, 1, 4, 2] = np.nan
    (y,) = run(model, {"q": q, "k": k, "v": v, "m": np.tri(3, 5, -1, bool)}, optimize=optimize)
    spoiled = np.zeros(y.shape, bool)
    spoiled[0, 0, 1:] = spoiled[0, 1, :, 2] = True
    np.testing.assert_array_equal(np.isnan(y), spoiled)
    assert not np.nan_to_num(y[:, :, 0]).any()


def test_layers_share_one_bias():
    body = "a = Attention<is_causal=1>(q, q, q, m); y = Attention<is_causal=1>(a, a, a, m)"
    ops = simplified(graph("float[B,2,S,4] q, bool[B,1,S,S] m", body), 23).ops
    assert (ops.count("flowrt.Attention"), ops.count("Range"), ops.count("ReduceMax")) == (2, 1, 1)


@pytest.mark.parametrize("filler", [-10000.0, -np.inf])
def test_padding_agrees_with_onnxruntime(filler):
    body = f"y = {SELF}<num_heads=2, mask_filter_value=0.0>(x, w, b, m)"
    model = parse(graph("float[B,S,8] x, int32[B,S] m", body), **WEIGHTS)
    model.graph.node[0].attribute[1].f = filler
    model.graph.output[0].ClearField("type")
    feeds = {"x": normal(2, 5, 8), "m": np.tri(2, 5, 2, np.int32)}
    assert_match(run(model, feeds), run_onnxruntime(model, feeds))

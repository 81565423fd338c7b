"""QDQ groups become integer operators, which give the codes that the model as written does."""

import pickle
import re

import ml_dtypes
import numpy as np
import pytest

import flowrt
from flowrt.graph import Weight
from flowrt.graph.weights import Quantized
from tests.support import assert_match, normal, options, parse, run, run_onnxruntime

_rng = np.random.default_rng(0)
WEIGHTS = {
    "s": np.float32(0.031),
    "t": np.float32(0.053),
    "listed": np.float32([0.053]),
    "minus": np.float32(-0.053),
    "u": np.uint8(121),
    "i": np.int8(-7),
    "bottom": np.uint8(0),
    "wide": np.int16(300),
    "fine": np.float32(0.0003),
    "filters": _rng.integers(-127, 128, (8, 8, 3, 3), np.int8),
    "floats": normal(8, 8, 3, 3) / 9,
    "matrix": _rng.integers(-127, 128, (8, 8), np.int8),
    "scales": np.linspace(0.0008, 0.0013, 8, dtype=np.float32),
    "zeros": np.zeros(8, np.int8),
    "bias": normal(8),
    "positive": np.abs(normal(8, seed=1)) + 0.5,
    "sums": _rng.integers(-9999, 9999, 8, np.int32),
    "huge": np.float32([1e6] * 8),
    "zero": np.float32(0),
    "half": np.float32(0.5),
    "six": np.float32(6),
    "deep": np.ones((1, 1, 1, 1, 1), np.float32) * 3,
    "rows": [-1, 8],
    "pads": [0, 0, 1, 0, 0, 0, 2, 1],
    "twice": np.float32([1, 1, 2, 2]),
    "axes": [2, 3],
    "picks": [[1, 7], [-2, 0]],
}
WEIGHTS["units"] = WEIGHTS["scales"] * WEIGHTS["s"]
# `x` is quantized as `a` and `b`. The matrix `m` has the codes of `a`.
START = """
    a = QDQ(x, s, {z})
    n = Neg(x)
    b = QDQ(n, t, {z})
    flat = Reshape(a, rows)
    m = QDQ(flat, s, {z})
    w = DequantizeLinear<axis=0>(filters, scales, zeros)
    k = DequantizeLinear<axis=1>(matrix, scales, zeros)
"""
_UNCOUNTED = {"QuantizeLinear", "DequantizeLinear", "Neg", "Reshape"}


def model_of(body, zero="u", outputs="y", **weights):
    """`y = QDQ(x, ...)` stands for a QuantizeLinear, and the DequantizeLinear of it."""
    pair = r"\1_ = QuantizeLinear(\2\3)\n \1 = DequantizeLinear(\1_\3)"
    text = re.sub(r"(\w+) = QDQ\((\w+)(.*?)\)", pair, (START + body).replace("{z}", zero))
    return parse(f"g (float[N,8,8,8] x) => ({outputs}) {{ {text} }}", 21, **WEIGHTS | weights)


def steps(model, flips=0.0, **fields):
    """The operators that run. This part of the results may be a code away from the oracle's."""
    session, feeds = flowrt.InferenceSession(model, options(**fields)), {"x": normal(2, 8, 8, 8)}
    for got, wanted in zip(
        session.run(None, feeds), run(model, feeds, optimize=False), strict=True
    ):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        error = np.abs(got - wanted.astype(np.float32))
        assert error.max() <= 1.01 * WEIGHTS["t"]
        assert (error > 1e-5 * np.abs(wanted).max()).mean() <= flips
    rows = session.profile(feeds, 1).node_times()
    assert [row.op for row in rows if "no vector kernel" in row.kernel_reason] == []
    return " ".join(sorted(row.op for row in rows if row.op not in _UNCOUNTED))


@pytest.mark.parametrize("zero", ["u", "i"])
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("r = Add(a, b)", "QLinearAdd"),
        ("r = Sub(a, b)", "QLinearAdd"),
        ("r = Mul(a, b)", "QLinearMul"),
        ("c = DequantizeLinear(matrix, fine)\n r = Mul(c, a)", "QLinearMul"),
        ("c = QDQ(n, t, i)\n r = Add(a, c)", "QLinearAdd"),
        ("r = Add(a, x)", "Add"),
        ("r = Div(a, positive)", "Div"),
        ("r = Identity(a)", "Lookup"),
        ("r = Identity(b)", ""),
        ("r = Gelu(a)", "Lookup"),
        ("r = LeakyRelu<alpha=0.2>(a)", "Lookup"),
        ("e = Exp(a)\n r = Mul(e, half)", "Lookup"),
        ("g = Sigmoid(a)\n h = QDQ(g, s, {z})\n r = Mul(a, h)", "Lookup"),
        ("c = QDQ(six, t, {z})\n r = Add(c, a)", "Lookup"),
        ("r = Mul(a, deep)", "Mul"),
        ("r = Transpose(b)", "Transpose"),
        ("r = Gather<axis=1>(a, picks)", "Gather Lookup"),
        ("r, other = Split<axis=1, num_outputs=2>(b)", "Split"),
        ("r = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(b)", "MaxPool"),
        ("r = GlobalMaxPool(b)", "GlobalMaxPool"),
        ("r = Pad(b, pads)", "Pad"),
        ("r = Pad(b, pads, half)", "Pad"),
        ('r = Pad<mode="reflect">(b, pads)', "Pad"),
        ('r = Resize(b, "", twice)', "Resize"),
        ("r = Concat<axis=1>(a, b, x)", "Concat Lookup"),
        ("c = Less(x, half)\n r = Where(c, a, b)", "Elementwise Lookup"),
    ],
)
def test_groups_that_round_as_they_are_written(body, expected, zero):
    assert steps(model_of(f"{body}\n y = QDQ(r, t, {{z}})", zero)) == expected


@pytest.mark.parametrize("zero", ["u", "i"])
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("r = Conv(a, w)", "QLinearConv"),
        ("r = Conv(a, w, bias)", "QLinearConv"),
        ("c = DequantizeLinear<axis=0>(sums, units)\n r = Conv(a, w, c)", "QLinearConv"),
        ("v = QDQ(floats, fine, i)\n r = Conv(a, v, bias)", "QLinearConv"),
        ("p = Pad(a, pads)\n q = QDQ(p, s, {z})\n r = Conv(q, w)", "QLinearConv"),
        ("p = Pad(a, pads, half)\n q = QDQ(p, s, {z})\n r = Conv(q, w)", "Pad QLinearConv"),
        ("c = Conv(a, w)\n r = Relu(c)", "FusedQLinearConv"),
        ("c = Conv(a, w)\n r = Clip(c, zero, half)", "FusedQLinearConv"),
        ("c = Conv(a, w)\n r = MaxPool<kernel_shape=[2,2]>(c)", "MaxPool QLinearConv"),
        ("c = Conv(a, w)\n r = BatchNormalization(c, bias, bias, bias, positive)", "QLinearConv"),
        ("c = Conv(a, w, bias)\n r = Tanh(c)", "QuantizedConv"),
        ("r = Conv(a, w, huge)", "QuantizedConv"),
        ("r = Conv(x, w)", "Conv"),
        ("v = DequantizeLinear<axis=1>(filters, scales)\n r = Conv(a, v)", "Conv"),
        ("c = Add(a, b)\n r = Relu(c)", "Lookup QLinearAdd"),
        ("r = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(a)", "QLinearAveragePool"),
        ("r = AveragePool<kernel_shape=[3,3], dilations=[2,2]>(a)", "AveragePool"),
        (
            "r = AveragePool<kernel_shape=[1280,1280], strides=[1280,1280], ceil_mode=1>(a)",
            "QLinearAveragePool",
        ),
        ("r = GlobalAveragePool(a)", "QLinearGlobalAveragePool"),
        ("r = ReduceMean<keepdims=0>(a, axes)", "QLinearReduceMean"),
        ("r = Softmax<axis=1>(a)", "QLinearSoftmax"),
        ('r = Resize<mode="linear">(a, "", twice)', "Resize"),
    ],
)
def test_groups_with_sums(body, expected, zero):
    assert steps(model_of(f"{body}\n y = QDQ(r, t, {{z}})", zero), flips=0.002) == expected


@pytest.mark.parametrize(
    "body",
    [
        "r = MatMul(a, k)",
        "r = MatMul(a, b)",
        "r = Gemm(m, k, bias)",
        "r = Gemm<alpha=0.5, beta=2.0>(m, k, bias)",
        "v = DequantizeLinear<axis=0>(matrix, scales)\n r = Gemm<transB=1>(m, v, bias)",
        "v = DequantizeLinear<axis=0>(matrix, scales)\n p = Transpose(v)\n r = MatMul(a, p)",
        "r = Gemm<transB=1>(m, m)",
    ],
)
@pytest.mark.parametrize("end", ["y = QDQ(r, t, i)", "y = Identity(r)"])
def test_matrix_products_are_of_integers(body, end):
    found = steps(model_of(f"{body}\n {end}"), flips=0.002).split()
    assert len(set(found) - {"Transpose", "Mul"}) == 1
    assert not set(found) & {"MatMul", "Gemm", "Linear", "BlockLinear"}


@pytest.mark.parametrize(
    ("body", "outputs", "expected"),
    [
        ("r = Conv(a, w)\n y = QDQ(r, t, u)", "y, r", "QuantizedConv"),
        ("r = Conv(a, w)\n y = QDQ(r, t, u)", "y, a", "QLinearConv"),
        ("r = Add(a, b)\n y = QDQ(r, t, u)", "y, r", "Add"),
        ("r = Tanh(a)\n y = QDQ(r, t, u)", "y, r", "Lookup Tanh"),
        ("r = Conv(a, w)\n c = Relu(r)\n y = QDQ(c, t)", "y", "QLinearConv"),
        ("r = Conv(a, w)\n y = QDQ(r, listed)", "y", "QLinearConv"),
        ("r = Add(a, b)\n y = QDQ(r, t, i)", "y", "Lookup QLinearAdd"),
        ("c = Conv(a, w)\n r = Relu(c)\n y = QDQ(r, minus, i)", "y", "QuantizedConv"),
        ("c = QDQ(x, fine, wide)\n r = Conv(c, w)\n y = QDQ(r, fine, wide)", "y", "Conv"),
        ("c = Shape(a)\n r = Add(a, b)\n y = QDQ(r, t, u)", "y, c", "QLinearAdd"),
    ],
)
def test_shared_values_and_other_parameters(body, outputs, expected):
    assert steps(model_of(body, outputs=outputs), flips=0.002) == expected


@pytest.mark.parametrize("part", ["a", "c"])
def test_a_concat_of_many_parts_takes_few_edits(part):
    body = f"r = Concat<axis=0>(b{f', {part}' * 999})\n y = QDQ(r, t, u)"
    assert steps(model_of(body, c=normal(1, 8, 8, 8))).startswith("Concat")


def test_a_nan_keeps_its_code_through_clip_and_max_pool():
    body = "c = Relu(x)\n r = MaxPool<kernel_shape=[2,2]>(c)\n y = QuantizeLinear(r, t, i)"
    model, feeds = model_of(body), {"x": normal(1, 8, 8, 8)}
    feeds["x"][0, 0, 0, 0] = np.nan
    assert_match(run(model, feeds), run(model, feeds, optimize=False))


@pytest.mark.parametrize("sign", [1, -1])
def test_a_bias_at_the_end_of_32_bits_does_not_wrap(sign):
    weights = {"filters": np.full((8, 8, 3, 3), 127 * sign, np.int8)}
    weights["bias"] = np.full(8, sign * (2**31 - 1000), np.int32)
    weights["scales"] = np.full(8, 2e-8, np.float32)
    weights["units"] = weights["scales"] * WEIGHTS["s"]
    body = "c = DequantizeLinear<axis=0>(bias, units)\n r = Conv(a, w, c)\n y = QDQ(r, t, u)"
    assert steps(model_of(body, **weights), flips=1) == "QLinearConv"


@pytest.mark.parametrize(("code", "is_exact"), [(127, False), (100, True)])
def test_sums_that_could_overflow_stay_in_float(code, is_exact):
    body = "a = QuantizeLinear(x, s)\n b = DequantizeLinear(a, s)\n"
    body += "v = DequantizeLinear(w, s)\n y = MatMul(b, v)"
    w, feeds = np.full((70_000, 2), code, np.int8), {"x": np.full((1, 70_000), 255, np.float32)}
    model = parse(f"g (float[1,70000] x) => (y) {{ {body} }}", w=w, s=np.float32(1))
    session = flowrt.InferenceSession(model)
    np.testing.assert_allclose(session.run(None, feeds)[0], 255.0 * code * 70_000, 1e-3)
    ops = [row.op for row in session.profile(feeds, 1).node_times()]
    assert ("QuantizedLinear" in ops) == is_exact


@pytest.mark.parametrize(
    "body",
    [
        "q = com.microsoft.QLinearAdd(a_, s, u, b_, t, u, t, u)",
        "q = com.microsoft.QLinearMul(a_, s, u, b_, t, u, t, u)",
        "q = com.microsoft.QLinearSigmoid(a_, s, u, t, u)",
        "q = com.microsoft.QLinearLeakyRelu(a_, s, u, t, u)",
        "q = com.microsoft.QLinearConcat<axis=1>(t, u, a_, s, u, b_, t, u)",
        "q = com.microsoft.QLinearSoftmax<axis=2, opset=11>(a_, s, u, t, u)",
        "q = com.microsoft.QLinearGlobalAveragePool<channels_last=1>(a_, s, u, t, u)",
        "q = com.microsoft.QLinearAveragePool<channels_last=1, kernel_shape=[3,2]>(a_, s, u, t, u)",
        "c = Less(x, half)\n q = com.microsoft.QLinearWhere(c, a_, s, u, b_, t, u, t, u)",
    ],
)
@pytest.mark.parametrize("optimize", [False, True])
def test_the_qlinear_operators_have_vector_kernels(body, optimize):
    model = model_of(f"{body}\n y = DequantizeLinear(q, t, u)")
    assert steps(model, optimize=optimize, kernels="vector")
    feeds = {"x": normal(2, 8, 8, 8)}
    assert (
        np.abs(run(model, feeds)[0] - run_onnxruntime(model, feeds)[0]).max() < 1.01 * WEIGHTS["t"]
    )


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize(
    ("attributes", "shape", "expected"),
    [
        ("axis=0", (), "BlockLinear"),
        ("axis=1", (24,), "BlockLinear"),
        ("axis=0, block_size=16", (3, 24), "BlockLinear"),
        ("axis=0, block_size=8", (5, 24), "Linear"),
        ("axis=0", (40,), "Linear"),
    ],
)
def test_weights_stay_quantized_beside_float_activations(dtype, attributes, shape, expected):
    limits = ml_dtypes.iinfo(dtype)
    w, zero = (_rng.integers(limits.min, limits.max + 1, s) for s in ((40, 24), shape))
    weights = {"w": w.astype(dtype), "z": np.array(zero).astype(dtype), "s": np.abs(normal(*shape))}
    body = f"v = DequantizeLinear<{attributes}>(w, s, z)\n y = MatMul(x, v)"
    model, feeds = (
        parse(f"g (float[N,40] x) => (y) {{ {body} }}", 21, **weights),
        {"x": normal(5, 40)},
    )
    session = flowrt.InferenceSession(model)
    assert_match(session.run(None, feeds), run(model, feeds, optimize=False), 1e-5)
    assert [row.op for row in session.profile(feeds, 1).node_times()] == [expected]


@pytest.mark.parametrize(
    "parameters", ["<axis=0>(matrix, scales)", "(matrix, scales)", "(matrix, s, i)"]
)
def test_an_embedding_is_dequantized_only_where_it_is_read(parameters, monkeypatch):
    body = f"v = DequantizeLinear{parameters}\n y = Gather(v, x)"
    weights = WEIGHTS | {"matrix": np.tile(WEIGHTS["matrix"][..., None], 3)}
    model, feeds = (
        parse(f"g (int64[2,2] x) => (y) {{ {body} }}", 21, **weights),
        {"x": np.array(WEIGHTS["picks"])},
    )
    expected, read = run(model, feeds, optimize=False), Weight.read
    monkeypatch.setattr(Weight, "read", lambda w: pytest.fail("read") if w.quantized else read(w))
    assert_match(run(model, feeds), expected, 0)


def test_a_quantized_weight_is_pickled_as_its_codes():
    parts = map(Weight.of, (np.tile(WEIGHTS["filters"], 50), WEIGHTS["scales"], WEIGHTS["zeros"]))
    weight = Weight.dequantized(Quantized(*parts, axis=0))
    stored = pickle.dumps(weight)
    assert len(stored) < weight.nbytes / 3
    copy = pickle.loads(stored)
    assert copy.quantized and copy.key == weight.key and np.array_equal(copy.read(), weight.read())


def test_stages_stay_in_integers():
    body = "c = Conv(a, w)\n d = QDQ(c, t, u)\n e = Conv(d, w)\n y = QDQ(e, t, u)"
    assert "Conv" not in steps(model_of(body), flips=0.002, stages=2).split()


# Each keeps the shape, and rounds alike in NumPy and in vector code.
_EXACT_STEPS = [
    *("{y} = Add({a}, {b})", "{y} = Sub({a}, {b})", "{y} = Mul({a}, {b})", "{y} = Max({a}, {b})"),
    *("{y} = Relu({a})", "{y} = Abs({a})", "{y} = Clip({a}, minus, half)", "{y} = Mul({a}, half)"),
    "{y} = Transpose<perm=[0,2,3,1]>({a})",
    "{y} = MaxPool<kernel_shape=[2,3], pads=[1,1,0,1]>({a})",
    "{y}c = Concat<axis=2>({a}, {b})\n {y} = MaxPool<kernel_shape=[2,1], strides=[2,1]>({y}c)",
    "{y}c = Concat<axis=1>({a}, {b})\n {y}d, {y} = Split<axis=1, num_outputs=2>({y}c)",
    "{y}c = Pad({a}, pads, half)\n {y} = MaxPool<kernel_shape=[4,2]>({y}c)",
    "{y}c = Less({a}, {b})\n {y} = Where({y}c, {b}, {a})",
    "{y}c = GlobalMaxPool({a})\n {y}d = Shape({b})\n {y} = Expand({y}c, {y}d)",
]


@pytest.mark.parametrize("seed", range(25))
def test_random_graphs_give_the_codes_of_the_model_as_written(seed):
    rng, values, lines = np.random.default_rng(seed), ["a", "b"], []
    for index in range(12):
        (a, b), y = rng.choice(values[-3:], 2), f"v{index}"
        lines.append(rng.choice(_EXACT_STEPS).format(a=a, b=b, y=y))
        if rng.random() < 0.75:
            parameters = rng.choice(["s, u", "t, u", "t, i", "listed", "s, bottom"])
            lines.append(f"q{index} = QDQ({y}, {parameters})")
            y = f"q{index}"
        values.append(y)
    model = model_of("\n".join(lines), outputs=f"{values[-1]}, {rng.choice(values[:-1])}")
    feeds = {"x": normal(2, 8, 8, 8)}
    assert_match(run(model, feeds), run(model, feeds, optimize=False), 0)


@pytest.mark.parametrize("zero", ["u", "i"])
def test_the_mean_of_an_empty_batch_is_zero(zero):
    model = model_of("r = ReduceMean(a, first)\n y = QDQ(r, t, {z})", zero, first=[0])
    assert_match(run(model, {"x": normal(0, 8, 8, 8)}), [np.zeros((1, 8, 8, 8), np.float32)], 0)

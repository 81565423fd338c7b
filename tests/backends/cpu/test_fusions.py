import numpy as np
import pytest
import threadpoolctl

import flowrt
from flowrt.backends.cpu.runtime.blas import with_blas_threads
from tests.support import assert_match, normal, options, parse, run

WEIGHTS = {
    "w": normal(20, 20),
    "u": normal(20, 7),
    "row": normal(20),
    "short": normal(7),
    "column": normal(20, 1),
    "deep": normal(1, 1, 1, 20),
    "step": np.float32(0.01),
    "code": np.uint8(101),
    "flat": [-1, 20],
    "back": [-1, 3, 20],
    "other": [3, -1, 20],
    "two": np.float32(2),
    "low": np.float32(-0.5),
}


def steps(body, outputs="y", shape=(20, 20), **fields):
    """The operators that run, after checking the results against the plain kernels."""
    declared = ", ".join(f"float[] {name}" for name in outputs.split())
    sizes = ",".join(["N", *map(str, shape[1:])])
    model = parse(f"g (float[{sizes}] x) => ({declared}) {{ {body} }}", 20, **WEIGHTS)
    session, feeds = flowrt.InferenceSession(model, options(**fields)), {"x": normal(*shape)}
    assert_match(session.run(None, feeds), run(model, feeds, optimize=False), 1e-5)
    return sorted(row.op for row in session.profile(feeds, 1).node_times())


@pytest.mark.parametrize(
    "activation",
    [
        *(f"{op}(s)" for op in ("Relu", "Sigmoid", "Tanh", "HardSwish", "Gelu")),
        *('Gelu<approximate="tanh">(s)', "LeakyRelu<alpha=0.3>(s)", "HardSigmoid<beta=0.1>(s)"),
        *("Elu<alpha=0.7>(s)", "com.microsoft.QuickGelu(s)"),
        *("Clip(s, low, two)", "Clip(s, two, low)", 'Clip(s, "", two)'),
    ],
)
def test_bias_residual_and_activation_join_the_product(activation):
    body = f"p = MatMul(x, w)\n b = Add(row, p)\n s = Add(b, x)\n y = {activation}"
    assert steps(body) == ["Linear"]


@pytest.mark.parametrize(
    ("body", "outputs", "expected"),
    [
        ("y = Gemm<transB=1>(x, w, row)", "y", "Linear"),
        ("y = Gemm<alpha=2.0>(x, w, row)", "y", "Elementwise Linear"),
        ("y = Gemm<transA=1>(x, w)", "y", "Linear Transpose"),
        ("y = Gemm(x, w, column)", "y", "Gemm"),
        ("p = MatMul(x, w)\n y = Add(p, column)", "y", "Add Linear"),
        ("p = MatMul(x, w)\n y = Add(p, deep)", "y", "Add Linear"),
        ("p = MatMul(x, w)\n y = Selu(p)", "y", "Linear Selu"),
        ("p = MatMul(x, w)\n y = Add(p, p)", "y", "Add Linear"),
        ("p = MatMul(x, w)\n y = Relu(p)", "y p", "Linear Relu"),
        ("p = MatMul(x, w)\n r = Relu(p)\n y = Add(r, row)", "y", "Add Linear"),
        ("p = MatMul(x, w)\n q = Atan(p)\n y = Add(p, q)", "y", "Elementwise Linear"),
        ("y = MatMul(x, w)\n z = MatMul(x, u)", "y z", "Linear Split"),
        ("y = Gemm(x, w, row)\n z = Gemm(x, u, short)", "y z", "Linear Split"),
        ("y = Gemm(x, w, row)\n z = MatMul(x, u)", "y z", "Linear Linear"),
        ("a = Mul(x, row)\n b = Pow(a, two)\n c = Exp(x)\n y = Sub(c, b)", "y", "Elementwise"),
        ("a = Abs(x)\n b = Sqrt(a)\n y = Div(a, b)", "y", "Elementwise"),
        ("a = Abs(x)\n y = Sqrt(a)", "y a", "Abs Sqrt"),
        ("a = Abs(x)\n b = Sqrt(a)\n c = Sub(row, b)\n y = Mul(c, c)", "y", "Elementwise"),
        ("a = Abs(x)\n b = Sqrt(a)\n c = Neg(b)\n y = Exp(c)", "y c", "Elementwise Exp"),
        ("a = Abs(x)\n b = Sqrt(a)\n y = Add(b, deep)", "y", "Add Elementwise"),
        ("a = Less(x, low)\n b = Not(a)\n y = Where(b, x, row)", "y", "Elementwise"),
        (
            "a = QuantizeLinear(x, step, code)\n y = DequantizeLinear(a, step, code)",
            "y",
            "DequantizeLinear QuantizeLinear",
        ),
        (
            "v = Abs(row)\n a = BatchNormalization(x, row, v, row, v)\n y = Relu(a)",
            "y",
            "Elementwise",
        ),
    ],
)
def test_fusions_and_their_near_misses(body, outputs, expected):
    assert steps(body, outputs) == expected.split()


def test_flattening_round_a_product_goes_unless_the_shape_changes():
    body = "f = Reshape(x, flat)\n p = Gemm(f, w, row)\n r = Reshape(p, {})\n y = Relu(r)"
    assert steps(body.format("back"), shape=(2, 3, 20)) == ["Linear"]
    assert "Reshape" in steps(body.format("other"), shape=(2, 3, 20))


def test_clip_without_a_bound_ends_at_the_largest_float():
    model = parse('g (float[2] x) => (float[2] y) { y = Clip(x, "", two) }', two=np.float32(2))
    [y] = run(model, {"x": np.float32([-np.inf, np.inf])})
    assert y.tolist() == [np.finfo(np.float32).min, 2]


@pytest.mark.parametrize(
    ("other", "strict", "kept"), [(1.0, False, False), (1.0, True, True), (1e-30, False, True)]
)
def test_subnormal_weights_count_as_zero_only_beside_ordinary_ones(other, strict, kept):
    w = np.float32([[1e-40, other]])
    model = parse("g (float[1,1] x) => (float[1,2] y) { y = MatMul(x, w) }", w=w)
    [y] = run(model, {"x": np.ones((1, 1), np.float32)}, strict_math=strict)
    np.testing.assert_array_equal(y, w * np.float32([kept, 1]))


def test_a_subnormal_bias_counts_as_zero_unless_math_is_strict():
    bias, feeds = np.float32([1e-40, 1]), {"x": np.zeros((1, 1), np.float32)}
    model = parse("g (float[1,1] x) => (y) { y = Gemm(x, w, b) }", w=normal(1, 2), b=bias)
    np.testing.assert_array_equal(run(model, feeds)[0], [[0, 1]])
    np.testing.assert_array_equal(run(model, feeds, strict_math=True)[0], [bias])


@pytest.mark.parametrize("spoiled", [False, True])
def test_the_guard_against_masked_rows_joins_attention(spoiled):
    model = parse(
        """g (float[2,3,5,8] q, float[2,3,5,8] v, float[5,5] mask) => (y) {
            k = Transpose<perm=[0,1,3,2]>(q)
            scores = MatMul(q, k)
            masked = Add(scores, mask)
            weights = Softmax(masked)
            bad = IsNaN(weights)
            guarded = Where(bad, zero, weights)
            y = MatMul(guarded, v)
        }""",
        zero=np.float32(0),
    )
    feeds = {"q": normal(2, 3, 5, 8), "v": normal(2, 3, 5, 8, seed=1), "mask": normal(5, 5)}
    feeds["mask"][1], feeds["mask"][3, 0] = -np.inf, np.nan
    feeds["v"][0, 0, 2, 2] = np.nan if spoiled else 1
    session = flowrt.InferenceSession(model)
    assert_match(session.run(None, feeds), run(model, feeds, optimize=False), 1e-5)
    assert [row.op for row in session.profile(feeds, 1).node_times()] == ["GuardedAttention"]


def test_a_rewrite_can_be_disabled():
    body = "p = MatMul(x, w)\n y = Relu(p)"
    assert steps(body, disabled_rewrites={"fuse_activation"}) == ["Linear", "Relu"]
    assert steps(body, optimize=False) == ["MatMul", "Relu"]


def test_shapes_that_depend_on_data_are_recorded_again():
    model = parse(
        """g (float[6,40] x, int64[1] end) => (float[?,?] y) {
            a = Exp(x)
            stop = Neg(end)
            b = Slice(a, zero, stop)
            c = Transpose(b)
            y = Mul(c, c)
        }""",
        zero=[0],
    )
    session, x, end = flowrt.InferenceSession(model), normal(6, 40), np.array([0])
    for end[0] in (1, 4, 1, 6):
        assert_match(session.run(None, {"x": x, "end": end}), [np.exp(x)[: -end[0]].T ** 2])


def test_layouts_survive_a_numpy_step_between_native_ones():
    body = "t = Transpose<perm=[0,2,1]>(x)\n a = Exp(t)\n b = Asinh(a)\n y = MatMul(b, u)"
    assert steps(body, shape=(3, 20, 9)) == ["Asinh", "Exp", "Linear", "Transpose"]


def test_more_shapes_than_the_cache_holds():
    session = flowrt.InferenceSession(parse("g (float[N] x) => (float[N] y) { y = Neg(x) }"))
    for size in [*range(600), 1]:
        np.testing.assert_array_equal(session.run(None, {"x": normal(size)})[0], -normal(size))


def test_the_users_blas_setting_comes_back():
    def counts():
        return {
            i["num_threads"] for i in threadpoolctl.threadpool_info() if i["user_api"] == "blas"
        }

    with threadpoolctl.threadpool_limits(2, "blas"):
        assert 1 in with_blas_threads(1, counts)
        assert counts() == {2}

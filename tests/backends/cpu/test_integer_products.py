"""Integer matrix products run as vector code, and equal the plain operators."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import flowrt
from tests.support import normal, options, parse

RNG = np.random.default_rng(0)
WEIGHTS = {
    **{name: RNG.integers(-128, 128, (40, 40), np.int8) for name in ("w", "v")},
    "narrow": RNG.integers(-128, 128, (40, 9), np.int8),
    "unsigned": RNG.integers(0, 256, (40, 40), np.uint8),
    "stack": RNG.integers(-128, 128, (3, 40, 9), np.int8),
    "zeros": RNG.integers(-9, 9, 40, np.int8),
    "zero": np.int8(3),
    "middle": np.uint8(121),
    "scales": abs(normal(40)) / 100,
    "scale": np.float32(0.03),
    "wide": np.float32(0.7),
    "bias": normal(40),
    "nine": normal(9),
    "c": RNG.integers(-9999, 9999, 40, np.int32),
    "block": RNG.integers(-9999, 9999, (5, 40), np.int32),
}
FEEDS = {"x": normal(3, 5, 40), "m": normal(5, 40, seed=1)}
DYNAMIC = "q, s, z = DynamicQuantizeLinear(x)\n"
TURNED = "t = Transpose<perm=[0,2,1]>(x)\n k, ks, kz = DynamicQuantizeLinear(t)\n"


def steps(body, outputs="y", **fields):
    """The products that run, with a star for NumPy, after checking that every bit is right."""
    inputs = "float[N,5,40] x, float[5,40] m"
    model = parse(f"g ({inputs}) => ({outputs}) {{ {body} }}", 21, **WEIGHTS)
    session = flowrt.InferenceSession(model, options(**{"kernels": "vector", **fields}))
    expected = flowrt.InferenceSession(model, options(optimize=False)).run(None, FEEDS)
    for got, wanted in zip(session.run(None, FEEDS), expected, strict=True):
        assert_array_equal(got, wanted, strict=True)
    rows = [row for row in session.profile(FEEDS, 1).node_times() if row.flops > 1500]
    names = [row.op + "*" * (row.kernel == "numpy") for row in rows]
    return " ".join(sorted(name for name in names if "izeLinear" not in name))


def dynamic(y, w, scale, zero="", bias=""):
    body = f"{y}p = MatMulInteger(q, {w}, z{zero and ', '}{zero})\n {y}c = Cast<to=1>({y}p)\n"
    body += f"{y}s = Mul(s, {scale})\n {y}m = Mul({y}c, {y}s)\n"
    return body + (f"{y} = Add({y}m, {bias})\n" if bias else f"{y} = Identity({y}m)\n")


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("zero", ["zero", "middle"])
@pytest.mark.parametrize(
    ("op", "body"),
    [
        ("QLinearMatMul", "y = QLinearMatMul(a, scale, Z, w, scales, zeros, wide, Z)"),
        ("QLinearMatMul", "y = QLinearMatMul(a, scale, Z, unsigned, scale, middle, wide, Z)"),
        ("QLinearMatMul", "y = QLinearMatMul(a, scale, Z, stack, scale, zero, wide, Z)"),
        (
            "QLinearMatMul",
            "t = Transpose(a)\n y = QLinearMatMul(a, scale, Z, t, scale, Z, wide, Z)",
        ),
        ("QGemm", "y = QGemm<alpha=0.3>(a, scale, Z, w, scales, zeros, c, wide, Z)"),
        ("QGemm", "y = QGemm<transB=1>(a, scale, Z, w, scales, zeros, c)"),
        ("QGemm", "y = QGemm<transA=1>(a, scale, Z, a, scale, Z)"),
        ("QGemm", 'y = QGemm<transB=1>(a, scale, Z, a, scale, Z, "", wide, Z)'),
        ("QGemm*", "y = QGemm(a, scale, Z, w, scales, zeros, block)"),
    ],
)
def test_static_products(op, body, zero, optimize):
    body = "a = QuantizeLinear(m, scale, Z)\n" + body.replace("QGemm", "com.microsoft.QGemm")
    assert steps(body.replace("Z", zero), optimize=optimize) == op


def test_a_computed_right_side_takes_its_scaling_in():
    body = DYNAMIC + TURNED + dynamic("y", "k", "ks", "kz")
    assert steps(body) == "QuantizedLinear"
    assert steps(body, "y, yp") == "MatMulInteger"


def test_a_bias_follows_a_stack_of_weights_or_a_computed_right_side():
    assert steps(DYNAMIC + dynamic("y", "stack", "scale", bias="nine")) == "QuantizedLinear"
    body = "k, ks, kz = DynamicQuantizeLinear(m)\n t = Transpose(m)\n"
    body += "q, s, z = DynamicQuantizeLinear(t)\n" + dynamic("y", "k", "ks", "kz", "bias")
    assert steps(body).endswith("QuantizedLinear")


@pytest.mark.parametrize(
    ("first", "second", "count"),
    [
        (("w", "scales", "zeros", "bias"), ("narrow", "scale", "zero", "nine"), 1),
        (("w", "scale"), ("v", "scales"), 1),
        (("w", "scale"), ("unsigned", "scale"), 2),
        (("w", "scale", "zero"), ("v", "scale"), 2),
        (("w", "scale", "", "bias"), ("v", "scale"), 2),
        (("w", "scale"), ("v", "s"), 2),
    ],
)
def test_products_of_one_input_are_joined(first, second, count):
    body = DYNAMIC + dynamic("y", *first) + dynamic("u", *second)
    assert steps(body, "y, u").split() == ["QuantizedLinear"] * count


def test_a_scale_that_is_read_elsewhere_outlives_the_joining():
    body = DYNAMIC + dynamic("y", "w", "scales") + dynamic("u", "v", "scale")
    assert steps(body, "y, u, ys") == "QuantizedLinear"


def test_fused_dynamic_products_quantize_their_input_once_and_are_joined():
    product = "{} = com.microsoft.DynamicQuantizeMatMul(x, {}, scales, zeros, bias)\n"
    assert steps(product.format("y", "w") + product.format("u", "v"), "y, u") == "QuantizedLinear"

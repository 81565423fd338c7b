import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_array_equal

import flowrt
from flowrt.backends.cpu.lowerings import integer_conv
from flowrt_kernels.simd.kernels.quantized.requantize import codes_output
from tests.support import normal, options, parse

RNG = np.random.default_rng(0)
ADD = "com.microsoft.QLinearAdd"


def codes(*shape):
    return RNG.integers(0, 256, shape, np.uint8)


WEIGHTS = {
    "w": codes(8, 8, 3, 3).view(np.int8),
    "volume": codes(8, 8, 1, 1, 1).view(np.int8),
    "w_scale": RNG.uniform(0.001, 0.002, 8).astype(np.float32),
    "w_zero": np.int8(3),
    "w_zeros": codes(8).view(np.int8) // 8,
    "bias": RNG.integers(-9999, 9999, 8, np.int32),
    "integer_column": RNG.integers(-9999, 9999, (1, 8, 1, 1), np.int32),
    "column": normal(8, 1, 1),
    "row": normal(8),
    "pixel": codes(1, 8, 1, 1),
    "last": [4],
    **{name: np.float32(v) for name, v in {"s": 0.11, "t": 0.13, "u": 0.21}.items()},
    **{name: np.uint8(v) for name, v in {"z": 121, "o": 90, "h": 160}.items()},
    "signed": np.int8(-9),
}
FEEDS = {"x": codes(2, 8, 8, 8), "f": normal(2, 8, 8, 8), "given": np.array(0.002, np.float32)}
PADS = "pads=[1,1,1,1]"


def qlinear(w="w, w_scale, w_zeros", y="t, o"):
    return f"QLinearConv<{PADS}>(x, s, z, {w}, {y}, bias)"


def model_of(body, outputs):
    inputs = "uint8[N,8,8,8] x, float[N,8,8,8] f, float given"
    return parse(f"g ({inputs}) => ({outputs}) {{ {body} }}", 21, **WEIGHTS)


def steps(body, outputs="uint8[] y", **fields):
    """The convolutions and sums that run, after checking the results against the plain kernels."""
    model = model_of(body, outputs)
    session = flowrt.InferenceSession(model, options(kernels="vector", **fields))
    plain = flowrt.InferenceSession(model, options(optimize=False, kernels="numpy"))
    for actual, expected in zip(session.run(None, FEEDS), plain.run(None, FEEDS), strict=True):
        assert len(np.unique(expected)) > 9
        assert_array_equal(actual, expected, strict=True)
    rows = session.profile(FEEDS, 1).node_times()
    names = [row.op + "*" * (row.kernel == "numpy") for row in rows if "Conv" in row.op]
    return " ".join(sorted(names + [row.op for row in rows if row.op == "QLinearAdd"]))


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("w", ["w, w_scale, w_zeros", "w, w_scale, w_zero"])
def test_qlinear_conv_runs_as_vector_code(w, optimize):
    assert steps(f"y = {qlinear(w)}", optimize=optimize) == "QLinearConv"


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("channels_last", [0, 1])
def test_the_vendor_form_is_read_as_onnxruntime_reads_it(channels_last, optimize):
    attributes = f"channels_last={channels_last}, strides=[2,1]"
    body = f"y = com.microsoft.QLinearConv<{attributes}>(x, s, z, w, w_scale, w_zero, t, o, bias)"
    assert steps(body, optimize=optimize) == "QLinearConv"
    # Small codes, since onnxruntime's sums of larger ones saturate on some processors.
    model, feeds = model_of(body, "uint8[] y"), FEEDS | {"x": FEEDS["x"] // 2}
    (theirs,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    (ours,) = flowrt.InferenceSession(model).run(None, feeds)
    assert ours.shape == theirs.shape
    assert np.abs(ours.astype(int) - theirs).max() <= 1


def test_computed_scales_and_volumes_are_left_to_numpy():
    assert steps(f"y = {qlinear('w, given, w_zero')}") == "QLinearConv*"
    volume = "v = Unsqueeze(x, last)\n y = QLinearConv(v, s, z, volume, w_scale, w_zero, t, o)"
    assert steps(volume) == "QLinearConv*"


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        (f"y = {ADD}(c, t, o, x, s, z, u, h)", "FusedQLinearConv"),
        (f"y = {ADD}(x, s, z, c, t, o, u, h)", "FusedQLinearConv"),
        (f"a = {ADD}(c, t, o, x, s, z, u, h)\n y = Clip(a, z)", "FusedQLinearConv"),
        (f"a = Clip(c, o)\n y = {ADD}(a, t, o, x, s, z, u, h)", "FusedQLinearConv QLinearAdd"),
        (f"y = {ADD}(c, s, o, x, s, z, u, h)", "QLinearAdd QLinearConv"),
        (f"y = {ADD}(c, t, z, x, s, z, u, h)", "QLinearAdd QLinearConv"),
        (f"y = {ADD}(c, t, o, pixel, s, z, u, h)", "QLinearAdd QLinearConv"),
        (f"y = {ADD}(c, t, o, c, t, o, u, h)", "QLinearConv"),
        ("y = Clip(c, o, h)", "FusedQLinearConv"),
        ('a = Clip(c, "", h)\n y = Clip(a, o)', "FusedQLinearConv"),
        ("b = Cast<to=2>(given)\n y = Clip(c, b)", "QLinearConv"),
    ],
)
def test_what_follows_a_qlinear_conv_joins_it(after, expected):
    assert steps(f"c = {qlinear()}\n {after}") == expected


def test_relu_of_signed_codes_joins_too():
    assert steps(f"c = {qlinear(y='t, signed')}\n y = Relu(c)", "int8[] y") == "FusedQLinearConv"


def test_one_of_two_convolutions_takes_their_sum():
    body = f"a = {qlinear()}\n b = {qlinear(y='s, z')}\n y = {ADD}(a, t, o, b, s, z, u, h)"
    assert steps(body) == "FusedQLinearConv QLinearConv"


@pytest.mark.parametrize("after", [f"{ADD}(c, t, o, x, s, z, u, h)", "Clip(c, o)"])
def test_codes_that_others_read_stay(after):
    assert "Fused" not in steps(f"c = {qlinear()}\n y = {after}", "uint8[] y, uint8[] c")


def signed(x):
    return f"QLinearConv<{PADS}>({x}, s, signed, w, w_scale, w_zeros, t, signed, bias)"


@pytest.mark.parametrize(
    ("after", "outputs", "made_unsigned"),
    [
        (f"y = {signed('a')}", "", 1),
        (f"b = Relu(a)\n y = {signed('b')}", "", 1),
        (f"b = {signed('a')}\n y = {ADD}(b, t, signed, a, s, signed, u, signed)", "", 1),
        (
            f"b = {signed('a')}\n c = {ADD}(b, t, signed, a, s, signed, u, signed)\n"
            f"d = Relu(c)\n y = {signed('d')}",
            "",
            2,
        ),
        (f"y = {signed('a')}", ", int8[] a", 0),
        (f"y = {signed('a')}\n m = MaxPool<kernel_shape=[2,2]>(a)", ", int8[] m", 0),
        ("b = Cast<to=3>(given)\n y = QLinearConv(a, s, b, w, w_scale, w_zero, t, signed)", "", 0),
    ],
)
def test_codes_between_convolutions_become_unsigned(monkeypatch, after, outputs, made_unsigned):
    written = set()

    def watched(tape, shape, dtype, factors, **more):
        written.add((id(factors.buffer.array), dtype.name))
        return codes_output(tape, shape, dtype, factors, **more)

    monkeypatch.setattr(integer_conv, "codes_output", watched)
    steps(f"a = {qlinear(y='t, signed')}\n {after}", "int8[] y" + outputs)
    assert [name for _, name in written].count("uint8") == made_unsigned


DYNAMIC = (
    f"q, step, zero = DynamicQuantizeLinear(f)\n p = ConvInteger<{PADS}>(q, w, zero, w_zero)\n"
)
SCALED = "c = Cast<to=1>(p)\n m = Mul(c, step)\n"


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        (SCALED + "y = Add(m, column)", "QuantizedConv"),
        (SCALED + "b = Add(column, m)\n r = Add(f, b)\n y = Relu(r)", "QuantizedConv"),
        (SCALED + "r = Relu(m)\n y = Add(r, column)", "QuantizedConv"),
        (SCALED + "y = Add(m, row)", "QuantizedConv"),
        ("c = Cast<to=1>(p)\n y = Mul(column, c)", "QuantizedConv"),
        ("a = Add(integer_column, p)\n c = Cast<to=1>(a)\n y = Mul(c, step)", "QuantizedConv"),
        ("a = Add(p, bias)\n c = Cast<to=1>(a)\n y = Mul(c, step)", "ConvInteger"),
        ("c = Cast<to=1>(p)\n y = Mul(c, row)", "ConvInteger"),
    ],
)
def test_the_scaling_after_conv_integer_joins_it(after, expected):
    """The images are as wide as they have channels, so a `row` must not pass for a `column`."""
    assert steps(DYNAMIC + after, "float[] y") == expected


@pytest.mark.parametrize(
    ("shared", "expected"),
    [("int32[] p", "ConvInteger"), ("float[] c", "ConvInteger"), ("float[] m", "QuantizedConv")],
)
def test_sums_that_others_read_stay(shared, expected):
    assert steps(DYNAMIC + SCALED + "y = Add(m, column)", f"float[] y, {shared}") == expected

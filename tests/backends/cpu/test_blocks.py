import ml_dtypes
import numpy as np
import pytest

import flowrt
from flowrt.backends.cpu.lowerings import blocks
from tests.support import assert_match, normal, options, parse, run

RNG = np.random.default_rng(0)


def codes(*shape):
    return RNG.integers(0, 256, shape, np.uint8)


WEIGHTS = {
    **{name: codes(48, 3, 8) for name in ("w", "u")},
    **{name: normal(48, 3) / 8 for name in ("s", "t")},
    "flat": normal(144) / 8,
    "stream": codes(48 * 24),
    "peaks": normal(36),
    "z": codes(48, 2),
    "bias": normal(48),
    "groups": np.arange(48, dtype=np.int32) % 3,
    "rows": [48, 24],
    "ragged": codes(48, 21),
    "signed": codes(48, 41).astype(ml_dtypes.int4),
    "signed_zeros": codes(48, 3).astype(ml_dtypes.int4),
    "unsigned": codes(48, 48).astype(ml_dtypes.uint4),
    "lengthwise": normal(3, 48),
}
FEEDS = {"x": normal(7, 48), "i": np.int64([0, -1, 5, 48, 47, -49, 33])}


def nbits(inputs, level=4):
    return f"com.microsoft.MatMulNBits<K=48, N=48, block_size=16, accuracy_level={level}>({inputs})"


def gather(inputs, more=""):
    return f"com.microsoft.GatherBlockQuantized<block_size=16{more}>({inputs})"


def steps(body, outputs="y", **fields):
    """The operators that run, after checking the results against the plain kernels."""
    declared = ", ".join(f"float[] {name}" for name in outputs.split())
    model = parse(f"g (float[N,48] x, int64[N] i) => ({declared}) {{ {body} }}", 21, **WEIGHTS)
    session = flowrt.InferenceSession(model, options(**{"kernels": "vector", **fields}))
    plain = flowrt.InferenceSession(model, options(optimize=False))
    assert_match(session.run(None, FEEDS), plain.run(None, FEEDS), 1e-5)
    rows = session.profile(FEEDS, 1).node_times()
    return " ".join(sorted(row.op + "*" * (row.kernel == "numpy") for row in rows))


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize("operands", ["s", "flat", "s, z", "s, t", 's, z, "", bias'])
@pytest.mark.parametrize("optimize", [False, True])
def test_every_form_of_product_runs_as_vector_code(level, operands, optimize):
    assert steps(f"y = {nbits(f'x, w, {operands}', level)}", optimize=optimize) == "BlockLinear"


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("block_size=16, quant_type=0>(x, stream, flat)", "BlockLinear"),
        ("block_size=64, quant_type=1>(x, stream, peaks)", "BlockLinear"),
        ("block_size=64, quant_type=1, transB=0>(x, stream, peaks)", "Linear"),
    ],
)
def test_bitsandbytes_weights_run_on_the_same_kernels(form, expected):
    assert steps(f"y = com.microsoft.MatMulBnb4<K=48, N=48, {form}") == expected


@pytest.mark.parametrize(("operands", "rounds"), [("s", True), ("s, z", True), ("s, t", False)])
def test_int8_precision_means_accuracy_level_4(operands, rounds):
    def result(level, **fields):
        text = f"g (float[N,48] x) => (y) {{ y = {nbits(f'x, w, {operands}', level)} }}"
        return run(parse(text, 21, **WEIGHTS), {"x": FEEDS["x"]}, **fields)[0]

    assert np.array_equal(result(0, precision="int8"), result(4))
    assert np.array_equal(result(0), result(4)) != rounds


def test_group_indices_are_left_to_numpy():
    assert steps(f"y = {nbits('x, w, s, z, groups')}") == "MatMulNBits*"


def test_the_epilogue_is_fused_unless_a_sum_is_needed():
    body = f"p = {nbits('x, w, s')}\n b = Add(p, bias)\n r = Add(x, b)\n y = Relu(r)"
    assert steps(body) == "BlockLinear"
    assert steps(body, "y r") == "BlockLinear Relu"


@pytest.mark.parametrize(
    ("gate", "up", "expected"),
    [
        (nbits("x, w, s"), nbits("x, u, flat"), "BlockLinear Elementwise Split"),
        (
            nbits('x, w, s, z, "", bias'),
            nbits('x, u, t, z, "", bias'),
            "BlockLinear Elementwise Split",
        ),
        (nbits("x, w, s"), nbits("x, u, t", 0), "BlockLinear BlockLinear Mul"),
        (nbits("x, w, s"), nbits("x, u, t, z"), "BlockLinear BlockLinear Mul"),
        (nbits("x, w, s, t", 0), nbits("x, u, t, z", 0), "BlockLinear BlockLinear Mul"),
    ],
)
def test_a_gate_joins_an_up_projection_of_its_own_form(gate, up, expected):
    body = f"g = {gate}\n p = {up}\n e = Sigmoid(g)\n a = Mul(g, e)\n y = Mul(a, p)"
    assert steps(body) == expected
    assert steps(body, "y g p").count("BlockLinear") == expected.count("BlockLinear")


@pytest.mark.parametrize(
    "inputs",
    [
        "ragged, i, s",
        "ragged, i, s, z",
        "signed, i, s",
        "signed, i, s, signed_zeros",
        "unsigned, i, s",
    ],
)
def test_embeddings_run_as_vector_code(inputs):
    assert steps(f"y = {gather(inputs)}") == "GatherBlockQuantized"


def test_blocks_across_rows_are_left_to_numpy():
    body = f"y = {gather('unsigned, i, lengthwise', ', quantize_axis=0')}"
    assert steps(body) == "GatherBlockQuantized*"


@pytest.mark.parametrize(("operands", "copies"), [("s", 1), ("s, z", 1), ("t", 2)])
def test_a_tied_embedding_is_held_once(monkeypatch, operands, copies):
    packed, pack = [], blocks.pack_blocks
    monkeypatch.setattr(blocks, "pack_blocks", lambda *args: packed.append(1) or pack(*args))
    embedding = gather(f"table, i, {operands.replace('t', 's')}")
    steps(f"table = Reshape(w, rows)\n e = {embedding}\n y = {nbits(f'e, w, {operands}', 0)}")
    assert len(packed) == copies

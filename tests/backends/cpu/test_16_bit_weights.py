"""What a session holds for 16-bit weights, and what `precision="bfloat16"` does."""

import gc
import tracemalloc

import numpy as np
import pytest

import flowrt
from flowrt_kernels.dtypes import BFLOAT16
from flowrt_kernels.simd.compiler import integers
from flowrt_kernels.simd.runtime.memory import release_arenas
from tests.support import assert_match, normal, options, parse, run

HALVES = normal(1024, 512).astype(np.float16)
ROWS = {"x": normal(3, 1024)}


@pytest.mark.parametrize(
    ("text", "w", "feeds"),
    [
        (
            "(float16[N,1024] x) => (y) { y = MatMul(x, w) }",
            HALVES,
            {"x": ROWS["x"].astype(np.float16)},
        ),
        ("(float[N,1024] x) => (y) { c = Cast<to=1>(w)\n y = Gemm(x, c) }", HALVES, ROWS),
        (
            "(float[1,64,5,5] x) => (y) { c = Cast<to=1>(w)\n y = Conv(x, c) }",
            HALVES.reshape(512, 64, 4, 4),
            {"x": normal(1, 64, 5, 5)},
        ),
        (
            "(int64[N] x) => (y) { c = Cast<to=1>(w)\n y = Gather(c, x) }",
            HALVES,
            {"x": np.array([5, -1, 0])},
        ),
    ],
)
def test_float16_weights_stay_in_16_bits(text, w, feeds):
    model = parse(f"g {text}", w=w)
    tolerance = 1e-3 if feeds["x"].dtype == np.float16 else 1e-5
    assert_match(run(model, feeds), run(model, feeds, optimize=False), tolerance)
    content = model.SerializeToString()
    tracemalloc.start()
    try:
        session = flowrt.InferenceSession(content)
        release_arenas()
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    session.close()
    assert w.nbytes < held < 1.3 * w.nbytes


def test_a_layer_in_16_bits_is_not_recorded_as_its_float32_twin():
    exact, other = HALVES[:512].astype(np.float32), normal(512, 512)
    text = "g (float[N,512] x) => (y) { a = MatMul(x, u)\n b = MatMul(a, v)\n y = MatMul(b, u) }"
    model, feeds = parse(text, u=exact, v=other), {"x": normal(5, 512)}
    assert_match(run(model, feeds), run(model, feeds, optimize=False))


@pytest.mark.parametrize("has_instruction", [False, True])
@pytest.mark.parametrize(
    ("op", "x", "w", "is_large"),
    [
        ("MatMul", (5, 65), (65, 70), True),
        ("Gemm<transB=1>", (1, 65), (70, 65), True),
        ("Conv", (1, 65, 4, 4), (70, 65, 1, 1), True),
        ("Conv<pads=[1,1]>", (2, 33, 9), (70, 33, 3), True),
        ("MatMul", (5, 65), (65, 7), False),
        ("Conv", (1, 3, 9, 9), (64, 3, 7, 7), False),
    ],
)
def test_only_large_products_round_to_bfloat16(monkeypatch, has_instruction, op, x, w, is_large):
    monkeypatch.setattr(integers, "HAS_BFLOAT16_PRODUCTS", has_instruction)

    def model(w):
        return parse(f"g (float{list(x.shape)} x) => (y) {{ y = {op}(x, w) }}", w=w)

    x, w = normal(*x), normal(*w, seed=1)
    results = flowrt.InferenceSession(model(w), options(precision="bfloat16")).run(None, {"x": x})
    if has_instruction and is_large:
        x, w = (each.astype(BFLOAT16).astype(np.float32) for each in (x, w))
    assert_match(results, run(model(w), {"x": x}, optimize=False), 1e-5)

"""A large matrix is packed in parts, and held once though an embedding reads it too."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import flowrt
from flowrt.errors import FlowrtError
from flowrt.graph import weights
from tests.support import assert_match, normal, parse, run

TYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
PRODUCTS = {
    "as it is": ("y = MatMul(x, w)", False),
    "by Gemm": ("y = Gemm<transB=1>(x, w)", True),
    "transposed": ("t = Transpose(w)\n y = MatMul(x, t)", True),
    "twice": ("t = Transpose(w)\n u = Transpose<perm=[1,0]>(t)\n y = MatMul(x, u)", False),
}
TIED = {
    "a table": ("e = Gather(w, i)\n t = Transpose(w)\n y = MatMul(e, t)", True),
    "an output layer": ("t = Transpose(w)\n e = Gather(t, i)\n y = MatMul(e, w)", False),
    "Gemm": ("e = Gather(w, i)\n y = Gemm<transB=1>(e, w)", True),
}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(weights, "PIECE_BYTES", 2**17)


def matrix(transposed, *types, depth=321, columns=1000):
    """Equal runs of its rows are exact in each of these types."""
    w = normal(*(depth, columns)[:: -1 if transposed else 1]) / 8
    runs = zip(np.array_split(w, len(types)), types, strict=True)
    return np.concatenate([run.astype(TYPES[name]).astype(np.float32) for run, name in runs])


@pytest.mark.parametrize(
    "types", [*TYPES, "float16 float32", "float32 bfloat16", "float16 bfloat16", "bfloat16 float16"]
)
@pytest.mark.parametrize("form", PRODUCTS)
def test_parts_make_the_same_product(form, types, monkeypatch):
    body, transposed = PRODUCTS[form]
    model = parse(f"g (float[N,321] x) => (y) {{ {body} }}", w=matrix(transposed, *types.split()))
    feeds = {"x": normal(5, 321)}
    in_parts = [run(model, feeds, precision=precision) for precision in ("float32", "bfloat16")]
    assert_match(in_parts[0], run(model, feeds, optimize=False), 1e-5)
    monkeypatch.setattr(weights, "PIECE_BYTES", 2**30)
    assert_match(in_parts[0], run(model, feeds), 0)
    assert_match(in_parts[1], run(model, feeds, precision="bfloat16"), 0)


def test_a_float16_matrix_is_cast_in_parts():
    body = "t = Transpose(w)\n c = Cast<to=1>(t)\n y = MatMul(x, c)"
    w = matrix(True, "float16").astype(np.float16)
    model, feeds = parse(f"g (float[N,321] x) => (y) {{ {body} }}", w=w), {"x": normal(5, 321)}
    assert_match(run(model, feeds), run(model, feeds, optimize=False), 1e-5)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("form", TIED)
def test_a_tied_embedding_is_exact(form, dtype):
    body, transposed = TIED[form]
    model = parse(f"g (int64[N] i) => (e, y) {{ {body} }}", w=matrix(transposed, dtype))
    feeds = {"i": np.int64([0, 999, -1, -1000, 31, 32, 500])}
    (e, y), (exact, expected) = run(model, feeds), run(model, feeds, optimize=False)
    assert_match([e], [exact], 0)
    assert_match([y], [expected], 1e-5)
    for index in (1000, -1001):
        with pytest.raises(FlowrtError, match=r"must lie in \[-1000, 999\]"):
            run(model, {"i": np.int64([index])})


@pytest.mark.parametrize(
    "body",
    ["e = Gather(w, i)\n y = MatMul(e, w)", "e = Gather<axis=1>(w, i)\n y = Gemm<transB=1>(w, w)"],
)
def test_rows_that_are_not_a_products_columns_are_gathered_as_they_are(body):
    model = parse(f"g (int64[N] i) => (e, y) {{ {body} }}", w=normal(40, 40))
    feeds = {"i": np.int64([3, 39])}
    assert_match(run(model, feeds), run(model, feeds, optimize=False), 1e-5)


@pytest.mark.parametrize("form", TIED)
def test_a_tied_matrix_is_never_held_twice(form, tmp_path, monkeypatch):
    body, transposed = TIED[form]
    w, path = matrix(transposed, "float32", depth=1024, columns=4096), tmp_path / "model.onnx"
    path.write_bytes(parse(f"g (int64[N] i) => (y) {{ {body} }}", w=w).SerializeToString())
    monkeypatch.setattr("flowrt.formats.load.MAX_COPIED_BYTES", 0)
    flowrt.InferenceSession(path).run(None, {"i": np.int64([1])})  # Compiling takes memory too.
    tracemalloc.start()
    try:
        flowrt.InferenceSession(path).run(None, {"i": np.int64([1])})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert w.nbytes < peak < 1.4 * w.nbytes

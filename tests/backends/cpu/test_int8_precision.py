import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import flowrt
from flowrt_kernels.ops.internal.int8_linear import int8_linear
from flowrt_kernels.simd.compiler import integers
from tests.models import samples
from tests.support import normal, options, parse

W, V, BIAS = normal(128, 128, seed=1), normal(128, 128, seed=2), normal(128)
X = normal(12, 128) * np.logspace(-3, 3, 12, dtype=np.float32)[:, None]
BRANCH = "{} () => (float[] {}) {{ {} = MatMul(x, {}) }}"
IF = f"y = If<then_branch={BRANCH.format(*'aaaw')}, else_branch={BRANCH.format(*'bbbv')}>(yes)"


def session(body, outputs="y", **fields):
    weights = {"w": W, "v": V, "bias": BIAS, "thin": W[:, :100]}
    model = parse(f"g (float[N,128] x, bool yes) => ({outputs}) {{ {body} }}", **weights)
    return flowrt.InferenceSession(
        model, options(**{"kernels": "vector", "precision": "int8", **fields})
    )


def run(opened, x=X):
    return opened.run(None, {"x": x, "yes": np.array(True)})


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = MatMul(x, w)", int8_linear(X, W)),
        ("y = Gemm<transB=1>(x, w, bias)", int8_linear(X, W.T, BIAS)),
        ("p = MatMul(x, w)\n a = Add(p, x)\n y = Relu(a)", (int8_linear(X, W) + X).clip(0)),
        (IF, int8_linear(X, W)),
    ],
)
def test_large_products_are_worked_out_in_8_bits(body, expected, optimize):
    assert_array_equal(run(session(body, optimize=optimize))[0], expected, strict=True)


def test_each_row_and_column_keeps_its_own_accuracy():
    w = W * np.logspace(-3, 3, 128, dtype=np.float32)
    typical = np.outer(np.linalg.norm(X, axis=1), w.std(axis=0))
    assert (abs(int8_linear(X, w) - X @ w) / typical).max() < 0.05


@pytest.mark.parametrize("outlier", [300, -300])
def test_one_large_value_does_not_coarsen_the_rest_of_its_row(outlier):
    x, w = normal(12, 128), W.copy()
    x[:, 77], w[77] = outlier, 0
    assert abs(int8_linear(x, w) - x @ w).max() < 0.05 * (x @ w).std()


def test_joined_products_keep_their_own_scales():
    y, u = run(session("y = MatMul(x, w)\n u = MatMul(x, v)", "y, u"))
    assert_array_equal([y, u], [int8_linear(X, W), int8_linear(X, V)])


def test_shards_and_lone_rows_give_equal_results():
    body = "p = MatMul(x, w)\n r = Relu(p)\n y = MatMul(r, v)"
    [whole] = run(opened := session(body))
    assert_array_equal(run(session(body, shards=3, num_threads=3))[0], whole)
    assert_array_equal(run(opened, X[5:6])[0], whole[5:6])


@pytest.mark.parametrize(
    ("body", "fields"),
    [
        ("y = MatMul(x, thin)", {}),
        ("t = Transpose(x)\n y = MatMul(x, t)", {}),
        ("y = MatMul(x, w)", {"kernels": "numpy"}),
        ("y = MatMul(x, w)", {"disabled_rewrites": {"make_int8_linear"}}),
    ],
)
def test_it_says_once_that_it_changes_nothing(caplog, body, fields):
    results = run(opened := session(body, **fields))
    opened.run(["x"], {"x": X, "yes": np.array(True)})
    assert_array_equal(results, run(session(body, precision="float32", **fields)))
    [message] = caplog.messages
    assert "changes nothing" in message


@pytest.mark.parametrize("body", [IF, "p = MatMul(x, w)\n y = MatMul(p, thin)"])
def test_it_speaks_of_the_processor_only_if_that_gains_little(caplog, body):
    run(session(body, stages=2))
    expected = [] if integers.HAS_BYTE_PRODUCTS else [True]
    assert ["gains less" in message for message in caplog.messages] == expected


@pytest.mark.minilm
def test_minilms_embeddings_keep_their_direction(model_path):
    vocabulary = samples.hub_json(samples.MINILM, "tokenizer.json")["model"]["vocab"]
    sentences = [*samples.SENTENCES, samples.SPOKEN, "Why?", "Thank you!"]
    ids = np.zeros((len(sentences), 24), np.int64)
    for row, text in zip(ids, sentences, strict=True):
        words = [word for word in re.findall(r"\w+|\S", text.lower()) if word in vocabulary]
        row[: len(words) + 2] = [vocabulary[word] for word in ("[CLS]", *words, "[SEP]")]
    mask = np.sign(ids)

    def embeddings(precision):
        opened = flowrt.InferenceSession(model_path("minilm"), options(precision=precision))
        feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        sums = (opened.run(None, feeds)[0] * mask[..., None]).sum(axis=1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    cosines = (embeddings("int8") * embeddings("float32")).sum(axis=1)
    assert 0.99 <= cosines.min() <= cosines.max() < 1 - 1e-6

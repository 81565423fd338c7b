"""Small random models give the same answers with rewrites, without, and in onnxruntime."""

from collections import Counter

import numpy as np
import pytest

import flowrt
from flowrt.passes import simplify
from tests.passes.support import evaluate, inferred
from tests.random_graphs import Generator
from tests.support import options

SIZES = [{"N": 2, "S": 3}, {"N": 1, "S": 1}]


def assert_close(actual, expected):
    """Terms of size 1 often cancel in these graphs, so no output counts as smaller than that."""
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-4 * np.abs(wanted).max(initial=1))


def plain_onnxruntime(model):
    """Its optimizer aborts the process on some of these graphs."""
    import onnxruntime

    chosen = onnxruntime.SessionOptions()
    chosen.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    chosen.log_severity_level, chosen.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), chosen)


@pytest.mark.parametrize("seed", range(60))
def test_answers_agree(seed):
    generator = Generator(seed)
    model = generator.model()
    graph = inferred(model)
    simplify(graph)
    peer = plain_onnxruntime(model)
    with (
        flowrt.InferenceSession(model, options(optimize=False)) as plain,
        flowrt.InferenceSession(model, options(optimize=False, kernels="vector")) as as_written,
        flowrt.InferenceSession(model) as optimized,
    ):
        for sizes in SIZES:
            feeds = generator.feeds(**sizes)
            wanted = plain.run(None, feeds)
            assert_close(wanted, peer.run(None, feeds))
            assert_close(evaluate(graph, list(feeds.values())), wanted)
            assert_close(as_written.run(None, feeds), wanted)
            assert_close(optimized.run(None, feeds), wanted)


def test_the_graphs_exercise_the_rules():
    fired = Counter(
        done.rule for seed in range(40) for done in simplify(inferred(Generator(seed).model()))
    )
    fusions = ("attention", "gelu", "hard_swish", "layer_norm", "rms_norm", "swish")
    assert all(fired[f"fuse_{name}"] for name in fusions)
    operators = ("attention", "self_attention", "multi_head_attention")
    assert all(fired[f"standardize_{name}"] for name in operators)
    assert len(fired) >= 22

"""Models from PyTorch's dynamo exporter, and a quantized one."""

import numpy as np
import pytest

import flowrt
from flowrt.observe.compare import cosine
from tests.models import samples
from tests.models.node_by_node import node_errors
from tests.support import assert_match, run, run_onnxruntime

pytestmark = pytest.mark.heavy


def test_vit_from_dynamo_takes_any_batch(model_path):
    path, pixels = model_path("vit-dynamo"), samples.photographs()
    session = flowrt.InferenceSession(path)
    assert session.get_inputs()[0].shape == ["batch", 3, 224, 224]
    for batch in (3, 1):
        feeds = {"pixel_values": pixels[:batch]}
        assert_match(session.run(None, feeds), run_onnxruntime(path, feeds))


def test_vit_in_int8_points_the_same_way_on_photographs(model_path):
    path, feeds = model_path("vit-dynamo"), {"pixel_values": samples.photographs()}
    [exact], [rounded] = (run(path, feeds, precision=name) for name in ("float32", "int8"))
    assert all(0.98 <= cosine(a, b) < 1 - 1e-6 for a, b in zip(rounded, exact, strict=True))


def test_a_text_encoder_from_dynamo_takes_any_batch_and_length(model_path):
    path = model_path("text-dynamo")
    session = flowrt.InferenceSession(path)
    for sentences in (samples.SENTENCES, ["Hi"], [" ".join(samples.SENTENCES * 4), "Hi"] * 3):
        feeds = samples.tokens(sentences)
        assert_match(session.run(None, feeds), run_onnxruntime(path, feeds))


def test_quantized_minilm_gives_nearly_the_same_embeddings(model_path):
    path, feeds = model_path("minilm-int8"), samples.tokens(samples.SENTENCES)

    def pooled(outputs):
        sums = (outputs[0] * feeds["attention_mask"][..., None]).sum(axis=1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    cosines = (pooled(run(path, feeds)) * pooled(run_onnxruntime(path, feeds))).sum(axis=1)
    assert cosines.min() >= 0.985


def test_quantized_minilms_integer_operators_are_exact_on_equal_inputs(model_path):
    errors = node_errors(model_path("minilm-int8"), samples.tokens(samples.SENTENCES))
    integer = {"MatMulInteger", "DynamicQuantizeLinear"}
    assert integer <= {node.op_type for node, _ in errors}
    assert not [(node.name, error) for node, error in errors if error and node.op_type in integer]
    assert not [(node.name, error) for node, error in errors if error > 1e-4]

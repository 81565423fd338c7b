"""MiniLM, ResNet-50 and ViT through every stage, whole and cut in three."""

import numpy as np
import pytest
from dask.callbacks import Callback

import flowrt
from flowrt_kernels.simd.compiler.kernel import Compiled
from tests.support import assert_match, normal, options, run_onnxruntime

MODELS = [
    pytest.param("minilm", marks=pytest.mark.minilm),
    pytest.param("resnet50", marks=pytest.mark.heavy),
    pytest.param("vit", marks=pytest.mark.heavy),
]


def padded_text(batch, length):
    tokens = np.random.default_rng(length).integers(1000, 20_000, (batch, length))
    mask = (np.arange(length) < np.array([length - 1, length, 2])[:batch, None]).astype(np.int64)
    return {"input_ids": tokens * mask, "attention_mask": mask, "token_type_ids": 0 * mask}


def samples(name):
    if name == "minilm":
        return [padded_text(batch, length) for batch in (1, 3) for length in (5, 37, 128)]
    return [{"pixel_values": normal(batch, 3, 224, 224)} for batch in (1, 3)]


@pytest.mark.parametrize("name", MODELS)
def test_outputs_match_onnxruntime(model_path, name):
    path = model_path(name)
    sessions = [flowrt.InferenceSession(path, options(stages=stages)) for stages in (1, 3)]
    for feeds in samples(name):
        expected = run_onnxruntime(path, feeds)
        for session in sessions:
            assert_match(session.run(None, feeds), expected)


@pytest.mark.parametrize("name", MODELS)
def test_three_stages_run_as_dask_tasks_joined_by_transfers(model_path, name):
    session, feeds = flowrt.InferenceSession(model_path(name), options(stages=3)), samples(name)[0]
    graph = session.plan(feeds).graph
    nodes = graph.nodes
    assert {device for _, device in nodes(data="device")} == {"cpu:0", "cpu:1", "cpu:2"}
    crossings = [b for a, b in graph.edges if nodes[a]["device"] != nodes[b]["device"]]
    assert crossings
    assert {nodes[node]["op"] for node in crossings} == {"Transfer"}
    ran = []
    with Callback(pretask=lambda key, *_: ran.append(key)):
        session.run(None, feeds)
    assert len(ran) == len({partition for _, partition in nodes(data="partition")})


@pytest.mark.minilm
def test_a_new_length_compiles_and_loads_nothing(model_path, monkeypatch):
    session = flowrt.InferenceSession(model_path("minilm"))
    session.run(None, padded_text(1, 9))
    monkeypatch.setattr(Compiled, "_link", lambda kernel, _: pytest.fail(f"{kernel.name} is new"))
    for batch, length in [(1, 1), (1, 2), (3, 31), (2, 512)]:
        assert session.run(None, padded_text(batch, length))[0].shape == (batch, length, 384)

import json
from pathlib import Path

import pytest

from flowrt import errors
from flowrt.observe.traces.baseline import (
    Baseline,
    SavedNode,
    compare_nodes,
    compare_operators,
    read_baseline,
)
from tests.observe.models import chain, layers, trace_of
from tests.support import normal

# As the first release wrote it. Every later one must read it, so never write it again.
VERSION_1 = Path(__file__).parents[1] / "data" / "traces" / "version1.json"
RUN = {"cat": "Session", "name": "model_run", "dur": 5, "args": {}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_first_version_still_opens(tmp_path, encoding):
    (tmp_path / "t.json").write_text(VERSION_1.read_text(), encoding, newline="\r\n")
    baseline = read_baseline(tmp_path / "t.json")
    assert (baseline.runtime, baseline.seconds) == ("flowrt", 0.000434)
    assert [(node.op, node.seconds, len(node.origins)) for node in baseline.nodes] == [
        ("Linear", 1.7e-05, 3),
        ("Sin", 2.1e-05, 1),
    ]


def test_steps_fused_differently_are_matched_through_their_origins(tmp_path):
    trace_of(layers(1), optimize=False).save(tmp_path / "plain.json")
    baseline = read_baseline(tmp_path / "plain.json")
    changes = {c.name: c for c in compare_nodes(trace_of(layers(1)).node_times(), baseline)}
    assert changes.keys() == {"/net/layer.0/dense/MatMul", "/net/layer.0/Sin"}
    unfused = sum(node.seconds for node in baseline.nodes if node.op != "Sin")
    assert changes["/net/layer.0/dense/MatMul"].other_seconds == pytest.approx(unfused)


def test_a_trace_from_onnxruntime(tmp_path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "ort")
    session = onnxruntime.InferenceSession(layers(2).SerializeToString(), options)
    session.run(None, {"x": normal(2, 8)})
    baseline = read_baseline(session.end_profiling())
    changes = compare_nodes(trace_of(layers(2)).node_times(), baseline)
    assert (baseline.runtime, len(changes)) == ("ONNX Runtime", 4)
    assert all(change.other_seconds is not None and change.seconds for change in changes)
    operators = compare_operators(trace_of(layers(2)).node_times(), baseline)
    assert {change.name for change in operators} == {"Linear", "Sin"}


def test_a_numbered_name_is_another_node():
    theirs = [SavedNode("/Sin_1", "Sin", 1, ()), SavedNode("/Sin_output_0_nchwc", "Sin", 2, ())]
    changes = compare_nodes(trace_of(chain(["/Sin"])).node_times(), Baseline("", 3, theirs))
    assert {c.name: c.other_seconds for c in changes} == {"/Sin": 2, "/Sin_1": 1}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('[{"cat": ', "Expecting value"),
        pytest.param("[" * 100_000, "while decoding a JSON array", id="deep"),
        ({"seconds": 1}, "must be a list of events"),
        ([], "no model_run"),
        ([1], "malformed"),
        ([RUN | {"dur": None}], "malformed"),
        ([RUN | {"dur": float("nan")}], "duration nan"),
        ([RUN, {"cat": "Node", "name": "a_kernel_time"}], "malformed"),
        ([RUN | {"args": {"flowrt_trace_version": "2"}}], "version 2.*reads up to 1"),
    ],
)
def test_a_bad_trace_is_refused(tmp_path, content, cause):
    (tmp_path / "t.json").write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(errors.InvalidArgument, match=cause):
        read_baseline(tmp_path / "t.json")

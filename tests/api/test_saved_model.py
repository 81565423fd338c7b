"""`optimized_model_filepath` and `add_external_initializers`."""

import pickle

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import flowrt
from flowrt import errors
from flowrt.formats import load
from flowrt.formats.onnx import resave
from tests.support import assert_match, normal, options, parse, run, run_onnxruntime

DATA_NAME = "session.optimized_model_external_initializers_file_name"
DATA_LEAST = "session.optimized_model_external_initializers_min_size_in_bytes"
DATA_FOLDER = "session.model_external_initializers_file_folder_path"
FEEDS = {"x": normal(2, 40), "c": np.array(True)}
LINEAR = "g (float[N,40] x) => (float[N,40] y) { y = MatMul(x, w) }"
X, W = FEEDS["x"], normal(40, 40)


def nested():
    """Large tensors in the graph, in a subgraph, in a Constant and in a function."""
    model = parse(
        """g (float[N,40] x, bool c) => (float[N,40] y) {
            k = Constant<value = float[1] {0}>()
            a = MatMul(x, w)
            b = If(c) <
                then_branch = yes () => (float[N,40] t) { t = MatMul(a, inner) },
                else_branch = no () => (float[N,40] e) { e = Add(a, small) }>
            d = MatMul(b, k)
            y = local.Project(d)
        }
        <domain: "local", opset_import: ["": 18]>
        Project (p) => (q) { m = Constant<value = float[1] {0}>()\n q = MatMul(p, m) }""",
        w=W,
        small=normal(40),
    )
    model.opset_import.append(helper.make_opsetid("local", 1))
    model.graph.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(W + 1))
    model.graph.node[2].attribute[0].g.initializer.append(numpy_helper.from_array(W.T, "inner"))
    model.functions[0].node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(W - 1))
    helper.set_model_props(model, {"labels": "a,b"})
    return model


def save_external(model, path):
    path.parent.mkdir(exist_ok=True)
    onnx.save(
        model, path, save_as_external_data=True, location="weights.bin", convert_attribute=True
    )
    return path


def saving(path, entries=()):
    chosen = options(optimize=False, optimized_model_filepath=str(path))
    for key, value in dict(entries).items():
        chosen.add_session_config_entry(key, value)
    return chosen


def assert_equivalent(path, model, feeds=FEEDS):
    onnx.checker.check_model(path, full_check=True)
    assert_match(run_onnxruntime(path, feeds), run_onnxruntime(model, feeds))
    assert_match(run(path, feeds, optimize=False), run_onnxruntime(model, feeds))


def external_names(path):
    graph = onnx.load(path, load_external_data=False).graph
    return {t.name for t in graph.initializer if t.data_location == TensorProto.EXTERNAL}


@pytest.mark.parametrize("kind", ["proto", "bytes", "path", "external", "bytes and a folder"])
def test_the_saved_model_is_equivalent_and_stands_alone(tmp_path, kind):
    model, saved, entries = nested(), tmp_path / "saved.onnx", {}
    source = tmp_path / "source" / "model.onnx"
    save_external(nested(), source)
    if kind == "path":
        onnx.save(model, source)
    elif kind == "bytes and a folder":
        source, entries = source.read_bytes(), {DATA_FOLDER: str(source.parent)}
    elif kind != "external":
        source = model if kind == "proto" else model.SerializeToString()
    flowrt.InferenceSession(source, saving(saved, entries))
    assert model == nested()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["saved.onnx", "source"]
    assert_equivalent(saved, model)
    assert onnx.load(saved).metadata_props == model.metadata_props


@pytest.mark.parametrize(("least", "moved"), [("1024", {"w", "k"}), ("0", {"w", "k", "small"})])
def test_configuration_entries_move_initializers_to_a_data_file(tmp_path, least, moved):
    saved, sizes = tmp_path / "saved.onnx", set()
    for _ in range(2):
        flowrt.InferenceSession(nested(), saving(saved, {DATA_NAME: "w.bin", DATA_LEAST: least}))
        sizes.add((tmp_path / "w.bin").stat().st_size)
    assert external_names(saved) == moved and len(sizes) == 1
    assert_equivalent(saved, nested())


def test_a_model_past_protobufs_limit_gets_a_data_file(tmp_path, monkeypatch):
    monkeypatch.setattr(resave, "MAX_PROTOBUF_BYTES", 5000)
    saved = tmp_path / "saved.onnx"
    flowrt.InferenceSession(nested(), saving(saved))
    assert saved.stat().st_size < 5000 < (tmp_path / "saved.onnx.data").stat().st_size
    assert_equivalent(saved, nested())


@pytest.mark.parametrize("target", ["model.onnx", "other.onnx"])
@pytest.mark.parametrize("entries", [{}, {DATA_NAME: "weights.bin", DATA_LEAST: "0"}])
def test_saving_over_the_source_or_its_data_loses_nothing(tmp_path, monkeypatch, target, entries):
    monkeypatch.setattr(load, "MAX_COPIED_BYTES", 0)
    monkeypatch.setattr("flowrt.formats.onnx.external.MAX_COPIED_BYTES", 0)
    source = save_external(nested(), tmp_path / "model.onnx")
    (tmp_path / "twin.onnx").write_bytes(source.read_bytes())
    size = (tmp_path / "weights.bin").stat().st_size
    session = flowrt.InferenceSession(source, saving(tmp_path / target, entries))
    for name in {"model.onnx", "twin.onnx", target}:
        assert_equivalent(tmp_path / name, nested())
    assert (tmp_path / "weights.bin").stat().st_size < size + 1000
    # Pickling reads the weights again.
    assert_match(pickle.loads(pickle.dumps(session)).run(None, FEEDS), run(nested(), FEEDS))


@pytest.mark.parametrize(
    ("target", "entries", "message"),
    [
        ("weights.bin", {}, "overwrite the model's external data"),
        ("new.onnx", {DATA_NAME: "model.onnx"}, "overwrite the model"),
        ("new.onnx", {DATA_NAME: "new.onnx"}, "overwrite the model"),
        ("new.onnx", {DATA_NAME: "../w.bin"}, "must lie in the saved model's folder"),
        ("new.onnx", {DATA_LEAST: "-1"}, "count of bytes"),
        ("absent/new.onnx", {}, "cannot save"),
        (".", {DATA_NAME: "w.bin"}, "cannot save"),
    ],
)
def test_a_refused_save_changes_no_file(tmp_path, target, entries, message):
    source = save_external(nested(), tmp_path / "in" / "model.onnx")

    def files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    before = files()
    with pytest.raises(errors.FlowrtError, match=message):
        flowrt.InferenceSession(source, saving(source.parent / target, entries))
    assert files() == before


def test_the_ort_format_is_not_passed_off_as_written(tmp_path):
    with pytest.warns(UserWarning, match="ORT format"):
        flowrt.InferenceSession(nested(), saving(tmp_path / "model.ort"))
    assert not any(tmp_path.iterdir())


def test_a_model_that_only_runtimes_accept_is_saved_as_valid(tmp_path):
    model = nested()
    model.graph.name = ""
    model.graph.node.reverse()
    model.functions[0].node.reverse()
    model.graph.initializer.append(numpy_helper.from_array(W, "w"))
    flowrt.InferenceSession(model, saving(tmp_path / "saved.onnx"))
    assert_equivalent(tmp_path / "saved.onnx", nested())


def test_overrides_are_saved(tmp_path):
    chosen = saving(tmp_path / "saved.onnx")
    chosen.add_free_dimension_override_by_name("N", 2)
    chosen.add_initializer("w", flowrt.OrtValue.ortvalue_from_numpy(2 * W))
    flowrt.InferenceSession(parse(LINEAR, w=W), chosen)
    assert_equivalent(tmp_path / "saved.onnx", parse(LINEAR, w=2 * W), {"x": X})
    assert flowrt.InferenceSession(tmp_path / "saved.onnx").get_inputs()[0].shape == [2, 40]


def test_every_kind_of_tensor_keeps_its_elements(tmp_path):
    arrays = {
        "a": (np.arange(9001) % 8).astype(ml_dtypes.int4),
        "b": normal(3000).astype(ml_dtypes.bfloat16),
        "c": np.array(["x", "yz"], object),
        "d": np.zeros((0, 3), np.float32),
        "e": np.array(True),
    }
    model = parse(
        "g () => (int4[?] a, bfloat16[?] b, string[?] c, float[?,?] d, bool e) {}", 21, **arrays
    )
    flowrt.InferenceSession(model, saving(tmp_path / "m.onnx", {DATA_NAME: "w", DATA_LEAST: "0"}))
    for tensor in onnx.load(tmp_path / "m.onnx").graph.initializer:
        np.testing.assert_array_equal(
            numpy_helper.to_array(tensor), arrays.pop(tensor.name), strict=True
        )
    assert not arrays


def test_a_webnn_model_is_saved_as_onnx(tmp_path):
    source = tmp_path / "m.webnn"
    source.write_text(
        'webnn_graph "g" v1 { inputs { x: f32[2, 40]; } nodes { y = relu(x); } outputs { y; } }'
    )
    flowrt.InferenceSession(source, saving(tmp_path / "m.onnx"))
    assert_match(run_onnxruntime(tmp_path / "m.onnx", {"x": X}), [np.maximum(X, 0)])
    with pytest.raises(errors.InvalidArgument, match="format"):
        flowrt.InferenceSession(source, saving(source))


def without_data():
    model = parse(LINEAR, w=W, held=W)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "absent.bin")
    model.graph.initializer[0].ClearField("raw_data")
    return model.SerializeToString()


def supplying(runtime, **arrays):
    chosen = runtime.SessionOptions()
    chosen.log_severity_level = 4
    values = [*map(runtime.OrtValue.ortvalue_from_numpy, arrays.values())]
    chosen.add_external_initializers(list(arrays), values)
    return chosen


@pytest.mark.parametrize("runtime", [onnxruntime, flowrt])
def test_external_initializers_come_from_the_caller(tmp_path, runtime):
    given = 3 * W
    chosen = supplying(runtime, w=given)
    chosen.optimized_model_filepath = str(tmp_path / "saved.onnx")
    session = runtime.InferenceSession(without_data(), chosen)
    assert_match(session.run(None, {"x": X}), [X @ given])
    assert_match(run_onnxruntime(tmp_path / "saved.onnx", {"x": X}), [X @ given])


@pytest.mark.parametrize("runtime", [onnxruntime, flowrt])
def test_external_initializers_that_do_not_fit_are_refused(runtime):
    for arrays in ({"w": W[1:]}, {"w": W.astype(float)}, {"w": W, "held": W}, {"w": W, "no": W}):
        with pytest.raises(Exception) as caught:
            runtime.InferenceSession(without_data(), supplying(runtime, **arrays))
        assert caught.typename == "Fail"
    value = runtime.OrtValue.ortvalue_from_numpy(W)
    for names in (["w"], ["a", "b"]):
        with pytest.raises(RuntimeError):
            supplying(runtime, w=W).add_external_initializers(names, [value])


def test_a_supplied_initializer_is_copied_and_wins_over_the_file(tmp_path):
    source, given = save_external(parse(LINEAR, w=W), tmp_path / "model.onnx"), 3 * W
    chosen = supplying(flowrt, w=given)
    chosen.optimized_model_filepath = tmp_path / "saved.onnx"
    chosen.add_session_config_entry(DATA_NAME, "weights.bin")
    session = flowrt.InferenceSession(source, chosen)
    given[:] = 0
    assert_match(pickle.loads(pickle.dumps(session)).run(None, {"x": X}), [X @ (3 * W)])
    assert_match(run_onnxruntime(tmp_path / "saved.onnx", {"x": X}), [X @ (3 * W)])
    assert_match(run_onnxruntime(source, {"x": X}), [X @ W])

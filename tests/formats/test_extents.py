"""Weights are read on demand, and give the loaded numbers or an error, whatever befalls a file."""

import gc
import multiprocessing
import os
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from onnx import helper, numpy_helper

from flowrt import errors
from flowrt.formats import extents, load_model
from tests.formats.models import WEIGHT, external_model, inline_model, weight_of, write
from tests.support import parse


@pytest.fixture(params=["inline", "external"])
def stored(request, tmp_path, read_on_demand):
    """The weight, and the file that holds it."""
    if request.param == "inline":
        path = write(tmp_path / "m.onnx", inline_model())
        return weight_of(path), path
    path = write(tmp_path / "w.bin", WEIGHT.tobytes())
    return weight_of(write(tmp_path / "m.onnx", external_model())), path


def scattered_model(array):
    """The array as an initializer, and in Constants of the graph, a subgraph and a function."""
    model = parse(
        """g (bool c) => (w, k, y, f) {
            k = Constant <value = float {0}> ()
            y = If (c) <then_branch = a () => (t) { t = Constant <value = float {0}> () },
                        else_branch = b () => (k) {}>
            f = local.F ()
        }
        <domain: "local", opset_import: ["": 18]>
        F () => (r) { r = Constant <value = float {0}> () }""",
        w=array,
    )
    branch = model.graph.node[1].attribute[0].g
    for nodes in (model.graph.node, branch.node, model.functions[0].node):
        nodes[0].attribute[0].CopyFrom(
            helper.make_attribute("value", numpy_helper.from_array(array))
        )
    return model


@pytest.mark.parametrize("from_file", [False, True], ids=["bytes", "file"])
def test_loading_copies_no_large_tensor(tmp_path, read_on_demand, from_file):
    array = np.arange(2**19, dtype=np.float32)
    content = scattered_model(array).SerializeToString()
    source = write(tmp_path / "m.onnx", content) if from_file else content
    load_model(source)
    tracemalloc.start()
    graph = load_model(source).graph
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < array.nbytes / 4
    branch = graph.producer("y").subgraphs["then_branch"]
    for weight in (*(graph.constants[name] for name in "wkf"), branch.constants["t"]):
        np.testing.assert_array_equal(weight.read(), array)


def test_a_mutable_buffer_is_not_followed():
    buffer = bytearray(inline_model().SerializeToString())
    weight = weight_of(buffer)
    buffer[:] = bytes(len(buffer))
    np.testing.assert_array_equal(weight.read(), WEIGHT)


def test_a_small_file_may_be_overwritten(tmp_path):
    path = write(tmp_path / "m.onnx", inline_model())
    weight = weight_of(path)
    write(path, inline_model(-WEIGHT))
    np.testing.assert_array_equal(weight.read(), WEIGHT)
    assert weight_of(path).key != weight.key


@pytest.mark.parametrize("change", [0, -100, 100], ids=["same size", "shorter", "longer"])
def test_an_overwritten_file_is_an_error(stored, change):
    weight, path = stored
    before, status = weight.read(), path.stat()
    path.write_bytes(bytes(status.st_size + change))
    os.utime(path, ns=(0, status.st_mtime_ns + (0 if change else 10**9)))
    with pytest.raises(errors.Fail, match=f"{path.name}' has changed"):
        weight.read()
    np.testing.assert_array_equal(before, WEIGHT)


@pytest.mark.parametrize("fate", ["deleted", "moved", "replaced"])
@pytest.mark.linux
def test_a_file_outlives_its_name(stored, fate):
    weight, path = stored
    if fate == "deleted":
        path.unlink()
    elif fate == "moved":
        path.rename(path.with_name("elsewhere"))
    else:
        write(path.with_name("new"), bytes(path.stat().st_size)).replace(path)
    with ThreadPoolExecutor(4) as pool:
        for array in pool.map(lambda _: weight.read(), range(40)):
            np.testing.assert_array_equal(array, WEIGHT)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(weight)).read(), WEIGHT)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.linux
def test_a_forked_child_reads_a_deleted_file(stored):
    weight, path = stored
    path.unlink()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(weight.read(), WEIGHT)
    )
    child.start()
    child.join()
    assert child.exitcode == 0
    np.testing.assert_array_equal(weight.read(), WEIGHT)


def test_a_file_replaced_during_loading_is_an_error(tmp_path):
    opened = extents.FileBytes(write(tmp_path / "m.onnx", inline_model()))
    write(tmp_path / "new", inline_model(-WEIGHT)).replace(tmp_path / "m.onnx")
    with pytest.raises(errors.Fail, match="changed while"):
        opened.stream()


def test_a_relative_path_survives_a_change_of_directory(tmp_path, monkeypatch, read_on_demand):
    monkeypatch.setattr(extents, "MAX_HELD_FILES", 0)
    write(tmp_path / "m.onnx", inline_model())
    monkeypatch.chdir(tmp_path)
    weight = weight_of("m.onnx")
    monkeypatch.chdir(tmp_path.parent)
    np.testing.assert_array_equal(weight.read(), WEIGHT)


@pytest.mark.linux
def test_descriptors_are_bounded_and_given_back(tmp_path, read_on_demand):
    def open_descriptors():
        return len(list(Path("/dev/fd").iterdir()))

    path = write(tmp_path / "m.onnx", inline_model())
    gc.collect()
    before = open_descriptors()
    weights = [weight_of(path) for _ in range(extents.MAX_HELD_FILES + 5)]
    assert before < open_descriptors() <= before + extents.MAX_HELD_FILES
    np.testing.assert_array_equal(weights[-1].read(), WEIGHT)
    path.unlink()
    with pytest.raises(errors.Fail, match="changed or gone"):
        weights[-1].read()
    weights.clear()
    gc.collect()
    assert open_descriptors() == before

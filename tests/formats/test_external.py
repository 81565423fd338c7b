"""External data is found inside the model's folder, and nowhere else."""

import os

import numpy as np
import pytest

from flowrt import errors
from tests.formats.models import WEIGHT, external_model, weight_of, write


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))
    return path


@pytest.mark.parametrize("location", ["data/w.bin", "./data/w.bin", "data/../data/w.bin", "alias"])
@pytest.mark.parametrize("entries", [{}, {"length": WEIGHT.nbytes}], ids=["implied", "stated"])
def test_data_at_an_odd_offset_in_a_subfolder(tmp_path, location, entries):
    link(tmp_path / "alias", write(tmp_path / "data/w.bin", b"abc" + WEIGHT.tobytes() + b"d"))
    path = write(tmp_path / "m.onnx", external_model(location, offset=3, **entries))
    array = weight_of(path).read()
    np.testing.assert_array_equal(array, WEIGHT)
    assert array.flags.aligned


@pytest.mark.parametrize(
    "location",
    ["../w.bin", "a/../../w.bin", "..\\w.bin", "C:\\w.bin", "{}/w.bin", "file", "up/w.bin"],
)
def test_data_outside_the_folder_is_refused(tmp_path, location):
    link(tmp_path / "model/file", write(tmp_path / "w.bin", WEIGHT.tobytes()))
    link(tmp_path / "model/up", tmp_path)
    path = write(tmp_path / "model/m.onnx", external_model(location.format(tmp_path)))
    with pytest.raises(errors.Fail, match="lies outside the model's folder"):
        weight_of(path)


@pytest.mark.parametrize("kind", ["models", "datasets", "spaces"])
def test_the_hugging_face_cache_may_link_to_its_blobs_only(tmp_path, kind):
    repository = tmp_path / f"{kind}--owner--name"
    folder = repository / "snapshots/0123/onnx"
    path = link(folder / "m.onnx", write(repository / "blobs/aa", external_model()))
    blob = write(repository / "blobs/bb", WEIGHT.tobytes())
    link(folder / "w.bin", blob)
    np.testing.assert_array_equal(weight_of(path).read(), WEIGHT)
    edited = write(folder / "edited.onnx", external_model())
    np.testing.assert_array_equal(weight_of(edited).read(), WEIGHT)
    link(blob, blob.rename(tmp_path / "private"))
    with pytest.raises(errors.Fail, match="lies outside"):
        weight_of(path)


def test_a_model_and_its_data_may_be_links_into_one_folder(tmp_path):
    path = link(tmp_path / "view/m.onnx", write(tmp_path / "store/1", external_model()))
    link(tmp_path / "view/w.bin", write(tmp_path / "store/2", WEIGHT.tobytes()))
    np.testing.assert_array_equal(weight_of(path).read(), WEIGHT)


@pytest.mark.parametrize("linked", ["data", "data/deep", "data/deep/w.bin"])
def test_a_linked_model_may_link_to_data_below_its_target(tmp_path, linked):
    model = write(tmp_path / "store/m.onnx", external_model("data/deep/w.bin"))
    write(tmp_path / "store/data/deep/w.bin", WEIGHT.tobytes())
    link(tmp_path / "view" / linked, tmp_path / "store" / linked)
    np.testing.assert_array_equal(weight_of(link(tmp_path / "view/m.onnx", model)).read(), WEIGHT)


@pytest.mark.parametrize("location", ["../store/w.bin", "{}/store/w.bin", "data/w.bin"])
def test_a_linked_model_reaches_nothing_else(tmp_path, location):
    write(tmp_path / "store/w.bin", WEIGHT.tobytes())
    link(tmp_path / "view/data", write(tmp_path / "other/w.bin", WEIGHT.tobytes()).parent)
    model = write(tmp_path / "store/m.onnx", external_model(location.format(tmp_path)))
    with pytest.raises(errors.Fail, match="lies outside"):
        weight_of(link(tmp_path / "view/m.onnx", model))


def test_a_model_in_memory_needs_to_be_told_the_folder(tmp_path, monkeypatch):
    write(tmp_path / "w.bin", WEIGHT.tobytes())
    monkeypatch.chdir(tmp_path)
    with pytest.raises(errors.InvalidArgument, match="pass the model's path"):
        weight_of(external_model().SerializeToString())
    np.testing.assert_array_equal(weight_of(external_model(), data_folder=tmp_path).read(), WEIGHT)


@pytest.mark.parametrize(
    ("entries", "kind", "message"),
    [
        ({"location": "absent"}, errors.NoSuchFile, "external data .*absent' does not exist"),
        ({"location": "."}, errors.NoSuchFile, "is a folder"),
        ({"location": "pipe"}, errors.NoSuchFile, "not a regular file"),
        ({"location": "loop"}, errors.Fail, "cannot open"),
        ({"location": "pointer"}, errors.InvalidGraph, "Git LFS pointer"),
        ({"location": ""}, errors.InvalidGraph, "needs a location"),
        ({"location": "a\0"}, errors.InvalidGraph, "needs a location"),
        ({"offset": 1}, errors.InvalidGraph, "truncated.*byte 8,001, but has 8,000"),
        ({"offset": -1}, errors.InvalidGraph, "offset must be a byte count"),
        ({"length": 4}, errors.InvalidGraph, "needs 8,000 bytes, but it holds 4"),
    ],
)
def test_faults_are_reported_at_load(tmp_path, entries, kind, message):
    write(tmp_path / "w.bin", WEIGHT.tobytes())
    write(tmp_path / "pointer", b"version https://git-lfs.github.com/spec/v1\n")
    os.mkfifo(tmp_path / "pipe")
    link(tmp_path / "loop", tmp_path / "loop")
    with pytest.raises(kind, match=message):
        weight_of(write(tmp_path / "m.onnx", external_model(**entries)))

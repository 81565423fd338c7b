"""A model at an fsspec URL."""

import fsspec
import numpy as np
import onnx
import pytest
from fsspec.registry import known_implementations

import flowrt
from flowrt.errors import Fail, NoSuchFile
from flowrt.formats.urls import shown
from tests.s3 import s3, s3_endpoint
from tests.support import parse

__all__ = ["s3", "s3_endpoint"]


def upload(url, folder, weight):
    model = parse("g (float[300] x) => (y) { y = Mul(x, w) }", w=np.full(300, weight, "f4"))
    (folder / "data").mkdir(parents=True)
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="data/w.bin")
    for name in ("m.onnx", "data/w.bin"):
        with fsspec.open(f"{url}/{name}", "wb") as file:
            file.write((folder / name).read_bytes())


def test_external_data_comes_too_and_is_never_stale(s3, tmp_path):
    for weight in (2, 3):
        upload(s3, tmp_path / str(weight), weight)
        (y,) = flowrt.InferenceSession(f"{s3}/m.onnx").run(None, {"x": np.ones(300, "f4")})
        assert y.tolist() == [weight] * 300


def test_a_missing_file_is_named(tmp_path):
    upload("memory://models", tmp_path, 2)
    fsspec.filesystem("memory").rm("models/data/w.bin")
    with pytest.raises(NoSuchFile, match=r"'data/w\.bin', which 'memory://models/m\.onnx' needs"):
        flowrt.InferenceSession("memory://models/m.onnx")
    with pytest.raises(NoSuchFile, match=r"memory://models/other\.onnx"):
        flowrt.InferenceSession("memory://models/other.onnx")


def test_a_missing_driver_is_named(monkeypatch):
    driver = {"class": "absentfs.FileSystem", "err": "Install absentfs"}
    monkeypatch.setitem(known_implementations, "absent", driver)
    with pytest.raises(Fail, match="pip install absentfs"):
        flowrt.InferenceSession("absent://bucket/m.onnx")


def test_messages_leave_out_secrets():
    assert shown("https://me:secret@host/m.onnx?signature=secret") == "https://host/m.onnx"

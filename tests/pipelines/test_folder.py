"""Finding a model and its settings in folders, at URLs and on the hub."""

from pathlib import Path
from types import SimpleNamespace

import fsspec
import huggingface_hub
import numpy as np
import pytest

from flowrt.errors import Fail, InvalidArgument, NoSuchFile
from flowrt.pipelines import pipeline
from flowrt.pipelines.folder import MAX_SETTINGS_BYTES, ModelFolder
from tests.pipelines.folders import embeddings_of, text_folder, write

OTHERS = {"onnx/model_quantized.onnx": b"damaged", "model.safetensors": b"large"}


def assert_embeds(location, **settings):
    actual = pipeline("embed", location, **settings)(["a cat"])["embedding"]
    np.testing.assert_allclose(actual, embeddings_of(["a cat"]), atol=1e-5)


@pytest.mark.parametrize("name", [".", "onnx", "onnx/", "onnx/model.onnx"])
def test_a_folder_or_a_file_in_it(tmp_path, monkeypatch, name):
    monkeypatch.chdir(text_folder(tmp_path, files=OTHERS))
    assert_embeds(name)


def test_a_url(tmp_path):
    fsspec.filesystem("memory").put(str(text_folder(tmp_path)), f"{tmp_path}/m", recursive=True)
    assert_embeds(f"memory://{tmp_path}/m/")
    assert_embeds(f"memory://{tmp_path}/m/onnx/model.onnx")


def test_choosing_among_files(tmp_path):
    def chosen(name=None):
        return Path(ModelFolder.open(tmp_path).model_source(name)).name

    with pytest.raises(NoSuchFile, match=r"has no \.onnx file"):
        chosen()
    write(tmp_path, {"a.onnx": b""})
    assert chosen() == "a.onnx"
    write(tmp_path, {"onnx/b.onnx": b""})
    with pytest.raises(InvalidArgument, match=r"name one of its files: a\.onnx, b\.onnx"):
        chosen()
    with pytest.raises(NoSuchFile, match=r"has no 'c\.onnx'"):
        chosen("c.onnx")
    write(tmp_path, {"onnx/model.onnx": b""})
    assert (chosen(), chosen("b.onnx")) == ("model.onnx", "b.onnx")


def test_files_saved_on_windows(tmp_path):
    for file in text_folder(tmp_path).rglob("*.json"):
        text = file.read_text().replace(", ", ",\r\n")
        file.write_text(text, "utf-8-sig" if file.name != "modules.json" else "utf-16")
    assert_embeds(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is not valid JSON"),
        (b'{"a": 1,}', "is not valid JSON: .*line 1"),
        (b"[]", "must hold an object"),
        (b"[" * 100_000, "nested too deeply"),
        (b" " * (MAX_SETTINGS_BYTES + 1), "over the limit"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
    ids=range(6),
)
def test_damaged_settings(tmp_path, content, message):
    with pytest.raises(InvalidArgument, match=f"config.json in .*{message}"):
        ModelFolder.open(write(tmp_path, {"config.json": content})).json("config.json")


def test_a_module_must_be_inside_the_folder(tmp_path):
    files = {"modules.json": [{"type": "Pooling", "path": "../other"}]}
    with pytest.raises(InvalidArgument, match="outside the model's folder"):
        pipeline("embed", text_folder(tmp_path, files=files))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in for the hub's client, over a cache that holds the repository me/net."""
    cache, commit = tmp_path / "models--me--net", "c0ffee"
    snapshot = text_folder(cache / "snapshots" / commit, files=OTHERS)
    write(cache, {"refs/main": commit.encode()})
    names = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.*")]
    state = SimpleNamespace(downloads=set(), is_online=True)

    def repo_info(*_, **__):
        if not state.is_online:
            raise ConnectionError("no route")
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in names])

    def download(repository, name, **_):
        state.downloads.add(name)
        return str(snapshot / name)

    scan = huggingface_hub.scan_cache_dir
    monkeypatch.setattr(huggingface_hub.HfApi, "repo_info", repo_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "scan_cache_dir", lambda: scan(tmp_path))
    return state


@pytest.mark.parametrize("suffix", ["", "@v2", "/onnx", "@refs/pr/1/onnx/model.onnx"])
def test_only_the_needed_files_are_downloaded(hub, suffix):
    assert_embeds(f"hf://me/net{suffix}")
    settings = {"config.json", "tokenizer.json", "modules.json", "1_Pooling/config.json"}
    assert hub.downloads == {"onnx/model.onnx", *settings}


def test_a_cached_repository_opens_without_the_hub(hub, caplog):
    hub.is_online = False
    assert_embeds("hf://me/net")
    assert "using the files that are cached" in caplog.text
    with pytest.raises(Fail, match="no route"):
        pipeline("embed", "hf://me/other")

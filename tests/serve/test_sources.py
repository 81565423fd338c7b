"""From the command line's arguments, and folders in Triton's layout, to models."""

import logging

import pytest

from flowrt.errors import InvalidArgument, NoSuchFile
from flowrt.serve.limits import Limits, parse_limits
from flowrt.serve.sources import find_sources

CONFIG = """# A comment, with "quotes" and {
name: "net"  platform: 'onnxruntime' "_onnx"
max_batch_size : 8
input [ { name: "é#", data_type: TYPE_FP32, dims: [ 3, -1 ] }, { name: "b" dims: 1 } ]
output: < name: "y\\"" >;
dynamic_batching { preferred_batch_size: [4] default_queue_policy { max_queue_size: 5 } }
instance_group [ { count: 2 kind: KIND_CPU } ]
parameters { key: "a" value: { string_value: "1" } }
parameters { key: "b" value: { string_value: "2" } }
"""


def model_folder(path, versions=(1,), config=None):
    for version in versions:
        (path / str(version)).mkdir(parents=True)
        (path / str(version) / "model.onnx").touch()
    if config is not None:
        (path / "config.pbtxt").write_bytes(config.encode() if isinstance(config, str) else config)
    return path


@pytest.mark.parametrize(
    ("argument", "name", "location"),
    [
        ("models/net.v2.onnx", "net.v2", None),
        ("mine=a/b=c.onnx", "mine", "a/b=c.onnx"),
        ("a/day=1/net.onnx", "net", None),
        ("hf://Qwen/Qwen2.5-0.5B@main", "Qwen2.5-0.5B", None),
        ("hf://owner/repo/onnx/model_q4.onnx", "model_q4", None),
        ("s3://bucket/net.onnx?versionId=3", "net", None),
    ],
)
def test_names(argument, name, location):
    [source] = find_sources([argument])
    assert (source.name, source.location) == (name, location or argument)


def test_a_folder_keeps_the_dots_of_its_name(tmp_path):
    (tmp_path / "e5-v1.5" / "1_Pooling").mkdir(parents=True)
    assert [source.name for source in find_sources([f"{tmp_path}/e5-v1.5/"])] == ["e5-v1.5"]


def test_a_link_to_a_folder_keeps_its_own_name(tmp_path, monkeypatch):
    (tmp_path / "current").symlink_to(model_folder(tmp_path / "net-7"))
    assert [source.name for source in find_sources([f"{tmp_path}/current/"])] == ["current"]
    monkeypatch.chdir(tmp_path / "net-7")
    assert [find_sources([given])[0].name for given in (".", "1/..")] == ["net-7"] * 2


def test_two_models_cannot_share_a_name():
    with pytest.raises(InvalidArgument, match="two models are named 'model'"):
        find_sources(["a/model.onnx", "b/model.onnx"])


@pytest.mark.parametrize(
    ("policy", "versions"),
    [
        ("", [10]),
        ("version_policy: { latest: { num_versions: 2 } }", [2, 10]),
        ("version_policy { all {} }", [1, 2, 10]),
        ("version_policy { specific { versions: 2 } }", [2]),
        ("version_policy { specific { versions: [10, 1] } }", [1, 10]),
    ],
)
def test_version_policies(tmp_path, policy, versions):
    folder = model_folder(tmp_path / "net", [1, 2, 10, "011", "old"], policy)
    expected = [("net", v, str(folder / str(v) / "model.onnx")) for v in versions]
    for given in (tmp_path, folder):
        assert [(s.name, s.version, s.location) for s in find_sources([str(given)])] == expected


@pytest.mark.parametrize("content", [CONFIG, CONFIG.replace("\n", "\r\n").encode("utf-8-sig")])
def test_a_repository_says_what_it_leaves_out(tmp_path, caplog, content):
    model_folder(tmp_path / "net", config=content)
    model_folder(tmp_path / "script", config='backend: "python"')
    model_folder(tmp_path / ".git")
    (tmp_path / "large" / "3" / "model.onnx").mkdir(parents=True)
    with caplog.at_level(logging.INFO, "flowrt"):
        large, net = find_sources([str(tmp_path)])
    assert (net.name, net.max_batch_size, net.queue) == ("net", 8, 5)
    assert large.location == str(tmp_path / "large/3/model.onnx/model.onnx")
    assert "script is left out, because it is for python" in caplog.text
    assert "instance_group, parameters, preferred_batch_size" in caplog.text


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ('name: "a"\ninput [ { ]', "line 2, column 11"),
        ("max_batch_size: many", "field 'max_batch_size'"),
        ("version_policy { newest {} }", "field 'version_policy.newest'"),
        ("a {" * 5000 + "}" * 5000, "nested more than 32 levels"),
        ('name: "a"'.encode("utf-16"), "not UTF-8"),
        ("sequence_batching {}", "needs sequence_batching"),
        ("version_policy { specific { versions: 4 } }", "lacks version 4"),
    ],
    ids=range(7),
)
def test_a_bad_config_names_its_cause(tmp_path, config, cause):
    with pytest.raises((InvalidArgument, NoSuchFile), match=cause):
        find_sources([str(model_folder(tmp_path, config=config))])


def test_limits():
    assert parse_limits(["queue=3", "body-bytes=2MiB"]) == Limits(queue=3, body_bytes=2**21)
    for bad in ("queue", "queue=0", "queue=-1", "queue=1MB", "speed=1"):
        with pytest.raises(InvalidArgument, match="queue"):
            parse_limits([bad])

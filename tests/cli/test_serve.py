"""`flowrt serve`, up to where it would listen. tests/serve has the rest."""

import socket

import pytest

from tests.serve.support import lookup, save


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.onnx"], "missing.onnx"),
        (["."], "not in Triton's layout"),
        (["m.onnx", "--pipeline", "x=embed"], "no model is named 'x'; they are 'm'"),
        (["m.onnx", "--pipeline", "embed", "--pipeline", "rerank"], "given twice"),
        (["m.onnx", "--set", "pooling=cls"], "needs a model that has a --pipeline"),
        (["m.onnx", "--example", "x.npz"], "'x.npz' does not exist"),
    ],
)
def test_a_bad_command_stops_before_it_listens(flowrt_command, tmp_path, arguments, cause):
    save(lookup(), tmp_path / "m.onnx")
    done = flowrt_command("serve", *arguments, "--port", 0)
    assert done.code == 1 and cause in done.err


def test_a_port_in_use_is_named(flowrt_command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = flowrt_command("serve", "m.onnx", "--port", port)
    assert done.code == 1 and f"cannot listen on port {port}" in done.err

"""Unmodified tritonclient and KServe against a real server. They pin packages that flowrt needs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.pipelines.folders import embeddings_of, text_folder
from tests.serve import client_programs
from tests.serve.support import TABLE, identity, lookup, save, server_process

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def answer(tmp_path_factory):
    """FLOWRT_TEST_CLIENTS_PYTHON may name a Python that has both clients already."""
    folder = tmp_path_factory.mktemp("clients")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    if not (python := os.environ.get("FLOWRT_TEST_CLIENTS_PYTHON")):
        python = Path(folder, "venv", "bin", "python")
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
        install = [python, "-m", "pip", "install", "-q", "tritonclient[http]", "kserve"]
        subprocess.run(install, env=environment, check=True)
    save(lookup(), folder / "lookup.onnx")
    save(identity("float16"), folder / "halves.onnx")
    text_folder(folder / "embed")
    arguments = "lookup.onnx", "halves.onnx", "embed", "--pipeline", "embed=embed"

    def run(program):
        command = [python, client_programs.__file__, program, f"127.0.0.1:{server.port}"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    with server_process(folder, *arguments) as server:
        yield run


@pytest.mark.parametrize("program", ["triton", "kserve"])
def test_health_inference_and_errors(answer, program):
    got = answer(program)
    assert got["health"] == [True] * 3
    assert got["lookups"] == [TABLE[client_programs.IDS].tolist()] * len(got["lookups"])
    assert got["halves"] == client_programs.HALVES.tolist()
    np.testing.assert_allclose(got["embedding"], embeddings_of(client_programs.TEXTS), atol=1e-5)
    assert "no model is named 'nothing'" in got["error"]


def test_tritons_extensions(answer):
    wanted = {"server": "flowrt", "input": "ids", "max_batch_size": 64, "counted": True}
    assert answer("triton").items() >= (wanted | {"models": ["lookup", "halves", "embed"]}).items()

"""The suite for back-end authors, on flowrt's own back ends and on the example package."""

import tomllib
from pathlib import Path

import numpy as np
import pytest

import flowrt
from flowrt.backends.cpu import CpuBackend
from flowrt.device import backend
from flowrt.testing import BackendSuite, _Case
from tests.models.test_spine import padded_text
from tests.support import assert_match, options, parse, run_onnxruntime

EXAMPLE = Path(__file__).parents[2] / "examples" / "flowrt-ort"
MODEL = "g (float[2] x) => (float[2] y) { y = Neg(x) }"


@pytest.fixture
def advertise(tmp_path, monkeypatch):
    """Put entry points on the path, as installing a package would."""
    monkeypatch.setattr(backend, "_factories", dict(backend._factories))

    def advertise(entries):
        folder = tmp_path / "outside-1.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text("Name: outside\nVersion: 1\n")
        lines = [f"{name} = {target}\n" for name, target in entries.items()]
        (folder / "entry_points.txt").write_text("".join(["[flowrt.backends]\n", *lines]))
        monkeypatch.syspath_prepend(tmp_path)

    return advertise


@pytest.fixture
def example(advertise, monkeypatch):
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    monkeypatch.syspath_prepend(EXAMPLE)
    advertise(project["entry-points"]["flowrt.backends"])


class TestCpu(BackendSuite):
    device = "cpu"


class TestWafer(BackendSuite):
    device = "wse"


@pytest.mark.usefixtures("example")
class TestExample(BackendSuite):
    device = "ort:CPU"


def test_the_suite_fails_a_wrong_back_end(monkeypatch):
    class Doubling(CpuBackend):
        def compile(self, partition, weights):
            program = super().compile(partition, weights)
            right = program.run
            program.run = lambda *arguments: [2 * value for value in right(*arguments)]
            return program

    monkeypatch.setitem(backend._factories, "doubling", Doubling)
    with pytest.raises(AssertionError, match="off by"):
        BackendSuite().test_one_program_serves_every_size(_Case("y = Neg(x)", "doubling", 1e-4))


def test_an_installed_back_end_is_never_a_default(advertise):
    advertise({"broken": "no_such_module:Backend"})
    session = flowrt.InferenceSession(parse(MODEL))
    assert session.run(None, {"x": np.float32([1, 2])})[0].tolist() == [-1, -2]
    with pytest.raises(flowrt.errors.EPFail, match=r"'broken'.*no_such_module"):
        flowrt.InferenceSession(parse(MODEL), options(device="broken"))
    with pytest.raises(flowrt.errors.InvalidArgument, match="the devices are broken, cpu"):
        flowrt.InferenceSession(parse(MODEL), options(device="absent"))


def test_a_provider_that_is_missing_is_named(example):
    with pytest.raises(flowrt.errors.EPFail, match="no provider for 'ort:Nothing'"):
        flowrt.InferenceSession(parse(MODEL), options(device="ort:Nothing"))


@pytest.mark.minilm
@pytest.mark.parametrize(
    "choice", [{"device": "ort:CPU"}, {"placement": {"*/layer.[23]/*": "ort:CPU"}}]
)
def test_the_example_takes_part_of_minilm(example, model_path, choice):
    path, feeds = model_path("minilm"), padded_text(3, 37)
    session = flowrt.InferenceSession(path, options(**choice))
    nodes = [data for _, data in session.plan(feeds).graph.nodes(data=True)]
    assert {node["device"] for node in nodes} == {"cpu:0", "ort:CPU"}
    assert "Transfer" in {node["op"] for node in nodes}
    assert_match(session.run(None, feeds), run_onnxruntime(path, feeds))

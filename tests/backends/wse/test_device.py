"""Choosing the wafer: its profiles, what it refuses, and what is too small to send."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

import flowrt
from flowrt import errors
from flowrt.backends.cpu import CpuBackend
from flowrt.backends.wse.backend import WaferBackend
from flowrt.backends.wse.checker import IllegalPlacement, check_floorplan
from flowrt.backends.wse.checker_input import checker_input
from flowrt.backends.wse.profile import GRADES, built_in, read_profile
from flowrt.device import backend
from flowrt.device.settings import Settings
from tests.backends.wse.wafers import (
    arrangement,
    convnet,
    encoder,
    fabric,
    host_nodes,
    on_wafer,
    only_floorplan,
)
from tests.support import assert_match, normal, options, parse, run_onnxruntime

PROFILE = """version = 1
name = "mine"
width = 8
clock_hz = { value = 1e9, grade = "measured", source = "a stopwatch" }
"""


@pytest.mark.parametrize("device", ["wse2", "wse3"])
def test_every_constant_has_a_grade_and_a_source(device):
    profile = built_in(device)
    assert set(profile.evidence) == set(vars(profile)) - {"name", "evidence"}
    assert all(grade in GRADES and len(source) > 12 for grade, source in profile.evidence.values())


@pytest.mark.parametrize("saved", [PROFILE, PROFILE.replace("\n", "\r\n"), "\ufeff" + PROFILE])
def test_a_profile_overrides_the_devices_own(saved, tmp_path):
    (tmp_path / "p.toml").write_bytes(saved.encode())
    profile = read_profile(str(tmp_path / "p.toml"), built_in("wse3"))
    assert (profile.name, profile.width, profile.height, profile.clock_hz) == ("mine", 8, 1170, 1e9)
    assert profile.evidence["clock_hz"] == ("measured", "a stopwatch")
    assert profile.evidence["height"] == ("assumed", "as for the WSE-3")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "must begin with `version = 1`"),
        (b"version = 2", "has version 2"),
        (b"version = 1\nwidth = ", "Invalid value"),
        (b"version = 1\nwidht = 4", "did you mean 'width'"),
        (b"version = 1\nwidth = 0", "width must be a whole number from 1 to 2048, got 0"),
        (b"version = 1\nheight = 2.5", "height must be a whole number"),
        (b"version = 1\nheight = true", "height must be a whole number"),
        (b"version = 1\nclock_hz = nan", "clock_hz must be a number"),
        (b"version = 1\ncolors = { grade = 'fitted' }", "takes value, grade and source"),
        (b"version = 1\ncolors = { value = 9, grade = 'sure' }", "must be one of documented"),
        (b"version = 1\nwidth = " + b"[" * 5000, "bad.toml"),
        (PROFILE.encode("utf-16"), "not UTF-8"),
        (b"#" * 100_000, "larger than 64 KB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_profile_is_refused_with_the_cause(content, cause, tmp_path):
    (tmp_path / "bad.toml").write_bytes(content)
    with pytest.raises(errors.InvalidArgument, match=r"bad\.toml") as raised:
        on_wafer(convnet()[0], fabric=tmp_path / "bad.toml")
    assert cause in str(raised.value)


def test_bad_options_are_refused(tmp_path):
    with pytest.raises(errors.NoSuchFile, match=r"absent\.toml"):
        on_wafer(convnet()[0], fabric=tmp_path / "absent.toml")
    with pytest.raises(errors.InvalidArgument, match="float32, float16, bfloat16, got 'int8'"):
        on_wafer(convnet()[0], wafer_dtype="int8")


def test_what_the_wafer_refuses_stays_on_the_cpu_with_the_reason(tmp_path):
    model = parse(
        """g (int64[N] ids) => (float[N,4] y, int64[N] z) {
            e = Gather(table, ids) a = Tanh(e) b = Atan(a) y = Exp(b) z = Neg(ids) }""",
        table=normal(9, 4),
    )
    feeds = {"ids": np.array([8, 0, 3])}
    with on_wafer(model, fabric=fabric(tmp_path, 4, 4)) as session:
        assert_match(session.run(None, feeds), run_onnxruntime(model, feeds))
        reasons = host_nodes(session)
    assert reasons.keys() == {"Gather", "Atan", "Neg"}
    assert "depends on data" in reasons["Gather"] and "not int64" in reasons["Neg"]
    assert reasons["Atan"] == "wse refuses it: there is no wafer kernel for Atan"


def test_a_layer_that_fits_nowhere_says_why(tmp_path):
    small, w = fabric(tmp_path, 2, 2, 2000), normal(8, 300)
    heavy = parse("g (float[N,8] x) => (float[N,300] y) { [fc] y = MatMul(x, w) }", w=w)
    with on_wafer(heavy, fabric=small) as session:
        assert "fits nowhere" in host_nodes(session)["MatMul"]
        assert "which has 2,000" in host_nodes(session)["MatMul"]
    growing = parse("g (float[N] x) => (float[N] y) { [all] y = Softmax(x) }")
    with on_wafer(growing, fabric=small) as session:
        session.run(None, {"x": normal(400)})
        with pytest.raises(
            errors.InvalidArgument, match=r"'all'.*fits nowhere.*\[1200\].*4,808 bytes"
        ):
            session.run(None, {"x": normal(1200)})


def test_nodes_that_do_not_fit_together_are_placed_apart(tmp_path):
    model = parse(
        "g (float[200] x) => (float[200] y) { a = Add(x, u) b = Mul(a, v) y = Sub(b, w) }",
        **{name: normal(200, seed=seed) for seed, name in enumerate("uvw")},
    )
    feeds = {"x": normal(200)}
    for memory, kernels in ((4000, 1), (2400, 3)):
        with on_wafer(model, fabric=fabric(tmp_path, 1, 1, memory)) as session:
            assert only_floorplan(session).summary()["kernels"] == kernels
            assert_match(session.run(None, feeds), run_onnxruntime(model, feeds))


ISLANDS = """g (float[512,512] x) => (float[512,512] y) {
    [large] a = MatMul(x, x) [host] b = Atan(a) [small] c = Relu(b) [smaller] y = Neg(c) }"""


def devices(**fields):
    with flowrt.InferenceSession(parse(ISLANDS), options(**fields)) as session:
        nodes = session.plan().graph.nodes
    return {name: nodes[name]["device"] for name in ("large", "small", "smaller")}, nodes


def test_an_island_too_small_for_its_transfers_stays_unless_it_is_named():
    placed, nodes = devices(device="wse3")
    assert placed == {"large": "wse3", "small": "cpu:0", "smaller": "cpu:0"}
    assert nodes["small"]["reason"].startswith("too small for wse3")
    assert set(devices(device="wse", placement={"small": "wse"})[0].values()) == {"wse"}


@pytest.mark.parametrize(("seconds", "device"), [(0.0, "far"), (1.0, "cpu:0")])
def test_any_back_end_that_prices_transfers_gets_the_same_rule(seconds, device, monkeypatch):
    class Far(CpuBackend):
        def transfer_cost(self, byte_count):
            return seconds

    monkeypatch.setattr(backend, "_factories", dict(backend._factories))
    flowrt.register_backend("far", Far)
    assert set(devices(device="far")[0].values()) == {device}


def test_a_larger_wafer_is_estimated_to_be_faster(tmp_path):
    with flowrt.InferenceSession(parse(ISLANDS), options(optimize=False)) as session:
        graph = session._engine.usual.plan.graph
    wafers = (WaferBackend("wse2", Settings(fabric=str(fabric(tmp_path, n, n)))) for n in (16, 64))
    small, large = (wafer.cost(graph, graph.ordered()[0], {}) for wafer in wafers)
    at_full_rate = 512**3 * built_in("wse2").multiply_add_cycles_32 / 850e6
    assert at_full_rate / 64**2 < large < at_full_rate / 16**2 < small


def test_host_work_does_not_cut_the_wafers_run_in_two():
    model = parse("g (float[8] x) => (float[8] y) { a = Exp(x) b = Atan(x) y = Add(a, b) }")
    with on_wafer(model) as session:
        assert [part["device"] for part in session.plan().summary()["partitions"]] == [
            "cpu:0",
            "wse",
        ]


def test_the_provider_chooses_the_wafer():
    both = ["WSEExecutionProvider", "CPUExecutionProvider"]
    assert flowrt.get_available_providers() == both[::-1]
    with flowrt.InferenceSession(parse(ISLANDS), providers=both) as session:
        assert session.get_providers() == both
        assert session.plan().graph.nodes["large"]["device"] == "wse"


@pytest.mark.parametrize(
    ("providers", "given", "kept"),
    [
        ("CPUExecutionProvider", None, {}),
        (["CPUExecutionProvider"], {"device_id": 0}, {"device_id": "0"}),
        (["CPUExecutionProvider"], [None, {}], {}),
        ([["CPUExecutionProvider", {"a": 1}]], [], {"a": "1"}),
    ],
)
def test_malformed_providers_pass_as_in_onnxruntime(providers, given, kept):
    with flowrt.InferenceSession(convnet()[0], None, providers, given) as session:
        assert session.get_provider_options() == {"CPUExecutionProvider": kept}


def test_the_checker_rejects_a_spoiled_floorplan(tmp_path):
    with on_wafer(convnet()[0], fabric=fabric(tmp_path, 9, 9)) as session:
        (plain,) = checker_input(arrangement(session))
    check_floorplan(plain)
    first, *others = plain["blocks"]
    routes, result = plain["routes"], first["result"]
    shifted = [cut | {"lead": 100} for cut in result["cuts"]]
    spoiled_blocks = {
        "overlap": {"x": others[-1]["x"], "y": others[-1]["y"]},
        "needs 43,009": {"memory": 43_009},
        "claims 1 cycles, but needs": {"cycles": 1},
        "its tiles take": {"memory": 4},
        "is split over": {"split": first["split"] | {"k": 82}},
        "has no core for": {"result": result | {"cuts": shifted}},
    }
    spoiled = {why: {"blocks": [first | edit, *others]} for why, edit in spoiled_blocks.items()}
    spoiled["no route from 0: stem"] = {"routes": [r for r in routes if r["source"] is None]}
    spoiled["color 3, which is not free"] = {"routes": [*routes[1:], routes[0] | {"color": 3}]}
    for fault, edit in spoiled.items():
        with pytest.raises(IllegalPlacement, match=fault):
            check_floorplan(plain | edit)


def test_another_process_loads_the_wafer_late_and_makes_the_same_floorplan(tmp_path, monkeypatch):
    onnx.save(encoder()[0], tmp_path / "m.onnx")
    small = fabric(tmp_path, 20, 20)
    script = "import sys, flowrt.cli; assert 'flowrt.backends.wse' not in sys.modules"
    script += "; flowrt.cli.main()"
    arguments = ["place", tmp_path / "m.onnx", "--json", "--fabric", small]
    monkeypatch.setenv("PYTHONHASHSEED", "1")
    printed = subprocess.check_output([sys.executable, "-c", script, *arguments])
    with on_wafer(tmp_path / "m.onnx", fabric=small) as session:
        assert [*json.loads(printed)["floorplans"].values()] == [only_floorplan(session).summary()]

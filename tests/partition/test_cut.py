"""Where the cut between the host and a device falls."""

import numpy as np
import pytest

import flowrt
from flowrt.backends.cpu import CpuBackend
from flowrt.device import backend
from tests.backends.wse.wafers import embedder, fabric, on_wafer, only_floorplan
from tests.support import assert_match, normal, options, parse, run


class Far(CpuBackend):
    def refuses(self, graph, node):
        return "it has no tables" if node.op == "Gather" else None

    def transfer_cost(self, byte_count):
        return 100e-6 + byte_count / 10e9


@pytest.fixture(autouse=True)
def far(monkeypatch):
    monkeypatch.setattr(backend, "_factories", dict(backend._factories))
    flowrt.register_backend("far", Far)


def on_host(model, **fields):
    with flowrt.InferenceSession(model, options(device="far", **fields)) as session:
        nodes = session.plan().graph.nodes.items()
    kept = ((name, n) for name, n in nodes if n["op"] not in ("Transfer", "Gather"))
    return {name: node["reason"] for name, node in kept if node["device"] == "cpu:0"}


def test_embeddings_are_added_before_they_cross():
    model, feeds = embedder(), {"ids": np.array([[1, 8, 3]])}
    reasons = on_host(model)
    assert reasons.keys() == {"add", "add_1"} and "saves 252 µs of transfers" in reasons["add"]
    assert_match(run(model, feeds, device="far"), run(model, feeds))


def test_a_named_node_stays():
    assert on_host(embedder(), placement={"add_1": "far"}).keys() == {"add"}
    assert not on_host(embedder(), placement={"add": "far"})


def around_a_product(signature, before="", after=""):
    text = f"g {signature} {{ {before} p = MatMul(a, w) {after} }}"
    return parse(text, w=normal(256, 1024))


def test_a_result_crosses_once_and_is_finished_on_the_host():
    model = around_a_product(
        "(float[128,256] a) => (float[128,1024] p, float[128,1024] y)", after="[relu] y = Relu(p)"
    )
    assert on_host(model).keys() == {"relu"}


def test_nothing_moves_if_its_input_crosses_anyway():
    model = around_a_product(
        "(float[128,256] x, float[128,256] z) => (float[128,1024] y)",
        before="a = Add(x, z) q = MatMul(x, w) r = MatMul(z, w)",
        after="y = Sum(p, q, r)",
    )
    assert not on_host(model)


def test_one_large_transfer_is_not_traded_for_two_small_ones():
    model = around_a_product(
        "(float[128,1] x, float[1,256] z) => (float[128,1024] p)", before="a = Add(x, z)"
    )
    assert not on_host(model)


def masked(other="one"):
    """A product of a mask that is expanded, cast and inverted as in Hugging Face's models."""
    return parse(
        f"""g (int64[1,256] mask, float[128,256] x) => (float[128,1024] y) {{
            e = Expand(mask, shape) f = Cast<to=1>(e) s = Sub({other}, f)
            b = Cast<to=9>(s) a = Where(b, low, s) y = MatMul(a, w) }}""",
        shape=np.array([128, 256]),
        one=np.float32(1),
        low=np.float32(-3),
        w=normal(256, 1024),
    )


@pytest.mark.parametrize(("other", "crossing"), [("one", 1024), ("x", 1024 + 128 * 1024)])
def test_a_mask_crosses_before_it_is_expanded(other, crossing, tmp_path):
    model, feeds = masked(other), {"mask": np.arange(256)[None] % 2, "x": normal(128, 256)}
    with on_wafer(model, fabric=fabric(tmp_path, 12, 12)) as session:
        routes = only_floorplan(session, feeds).summary()["routes"]
        assert_match(session.run(None, feeds), run(model, feeds, optimize=False))
    arriving = [r["lanes"] * r["wavelets_per_lane"] for r in routes if r["source"] is None]
    assert 4 * sum(arriving) == pytest.approx(crossing, rel=0.01)

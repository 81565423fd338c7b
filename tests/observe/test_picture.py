from xml.etree import ElementTree

import pytest
from onnx import helper

from flowrt import errors
from flowrt.display import layout
from flowrt.observe.pictures.colours import HEAT
from tests.observe.models import (
    AWKWARD_NAMES,
    chain,
    layers,
    model_of,
    session_of,
    spelled,
    trace_of,
)


def texts(svg):
    return [text.text.strip() for text in ElementTree.fromstring(svg).iterfind(".//{*}text")]


@pytest.fixture
def dot(tmp_path):
    def source(plan, *trace, **how):
        plan.draw(tmp_path / "plan.dot", *trace, **how)
        return (tmp_path / "plan.dot").read_text(encoding="utf-8")

    return source


def test_partitions_transfers_shapes_and_shards_are_shown_quietly(capfd):
    plan = session_of(layers(2), stages=2).plan({"x": (5, 8)})
    shown = texts(plan._repr_svg_())
    wanted = {"partition0 on cpu:0", "partition1 on cpu:1", "Transfer 160 B", "cpu:0 → cpu:1"}
    assert wanted | {"[5,8]", "N = 5", f"1 shard: {plan.sharding.reason}"} <= set(shown)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(("suffix", "start"), [("png", b"\x89PNG"), ("PDF", b"%PDF")])
def test_formats(tmp_path, suffix, start):
    session_of(layers(1)).plan().draw(tmp_path / f"plan.{suffix}")
    assert (tmp_path / f"plan.{suffix}").read_bytes().startswith(start)


def test_repeated_layers_fold_and_expand_opens_one(dot):
    plan = session_of(layers(30)).plan()
    assert "29 more like layer.0" in dot(plan)
    assert "layer.17" not in dot(plan)
    for pattern in ("/net/layer.17", "/net/layer.17/", "*.17/*", ["/net/layer.17/Sin"]):
        assert "/net/layer.17/Sin" in dot(plan, expand=pattern)
        assert "/net/layer.18/Relu" not in dot(plan, expand=pattern)
    whole = dot(plan, expand="partition0")
    assert all(name in whole for name in plan.graph)
    with pytest.raises(errors.InvalidArgument, match="matches no node"):
        dot(plan, expand="/net/layer.30")


def test_many_outputs_fold(dot):
    nodes = [helper.make_node("LeakyRelu", ["x"], [f"y{i}"], alpha=i / 7) for i in range(300)]
    source = dot(session_of(model_of(nodes, [f"y{i}" for i in range(300)]), optimize=False).plan())
    assert "300 outputs" in source
    assert source.count("\n") < 150


def test_a_tangle_loses_its_longest_edges_and_says_so(dot):
    values = ["x", *(f"v{index}" for index in range(20))]
    nodes = [helper.make_node("Mean", values[:end], [values[end]]) for end in range(1, 21)]
    source = dot(session_of(model_of(nodes, values[-1:]), optimize=False).plan())
    assert source.count(" -> ") == 120
    assert "Left out: 91 long edges." in source


def test_a_trace_adds_heat(dot):
    trace = trace_of(layers(2))
    assert HEAT[-1] in dot(trace.plan, trace)
    assert HEAT[-1] not in dot(trace.plan)


def test_names_stay_text():
    plan = session_of(chain(AWKWARD_NAMES)).plan()
    svg = plan._repr_svg_()
    tooltips = [
        link.get("{http://www.w3.org/1999/xlink}title")
        for link in ElementTree.fromstring(svg).iterfind(".//{*}a")
    ]
    for name in map(spelled, AWKWARD_NAMES):
        assert name in texts(svg)
        assert any(tip.startswith(name) for tip in tooltips), name
    assert "<script" not in svg


def test_a_model_with_no_nodes(dot):
    assert "digraph" in dot(session_of(model_of([], ["x"])).plan())


def test_failures_are_named(tmp_path):
    with pytest.raises(errors.InvalidArgument, match=r"use \.svg"):
        session_of(layers(1)).plan().draw(tmp_path / "plan.gif")
    with pytest.raises(errors.Fail, match="Graphviz could not draw"):
        layout.render("digraph {", "svg")

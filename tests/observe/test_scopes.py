"""PyTorch's dynamo exporter keeps each node's module in its metadata, not in its name."""

import pytest
from onnx import helper

from flowrt import errors
from flowrt.formats.onnx.modules import module_scope
from tests.observe.models import as_dynamo_exports, layers, session_of, trace_of


@pytest.mark.parametrize(
    ("stated", "scope"),
    [
        ("['', 'vit', 'vit.layer.10', 'vit.layer.10.mlp.fc1', 'linear']", "/vit/layer.10/mlp/fc1"),
        ("['', '0', '0.1', 'relu']", "/0.1"),
        ("['', 'add']", ""),
        ("['add']", ""),
        ("['_empty_nn_module_stack_from_metadata_hook', 'sym_size_int_2']", ""),
        ("not a list", ""),
    ],
)
def test_the_scope_is_the_innermost_module(stated, scope):
    node = helper.make_node("Relu", ["x"], ["y"])
    node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=stated)
    assert module_scope(node) == scope


def test_a_fused_step_keeps_its_name_and_gains_a_path():
    trace = trace_of(as_dynamo_exports(layers(2)))
    paths = {row.name: row.path for row in trace.node_times()}
    assert paths["node_MatMul_4"] == "/net/layer.1/dense/MatMul_4"
    assert trace.plan.graph.nodes["node_Sin_7"]["path"] == "/net/layer.1/Sin_7"
    assert {row.name: row.nodes for row in trace.scope_times()}["/net/layer.1"] == 2


@pytest.mark.parametrize("pattern", ["/net/layer.1/*", "net.layer.1.*", "node_*_[4-7]"])
def test_placement_matches_paths_modules_and_names(pattern):
    plan = session_of(as_dynamo_exports(layers(3)), placement={pattern: "cpu:1"}).plan()
    moved = [n["path"] for _, n in plan.graph.nodes(data=True) if n["partition"] == "partition1"]
    assert len(moved) == 4 and all(path.startswith("/net/layer.1/") for path in moved)


def test_a_pattern_that_matches_nothing_is_shown_paths():
    with pytest.raises(errors.InvalidArgument, match=r"such as '/net/layer\.0/dense/MatMul_0'"):
        session_of(as_dynamo_exports(layers(1)), placement={"decoder*": "cpu:1"})


def test_a_picture_folds_and_expands_by_module(tmp_path):
    plan = session_of(as_dynamo_exports(layers(30))).plan()
    plan.draw(tmp_path / "plan.dot", expand="/net/layer.17")
    source = (tmp_path / "plan.dot").read_text(encoding="utf-8")
    assert "/net/layer.17/Sin_71" in source and "/net/layer.18/Sin_75" not in source

"""A model's nodes, names, scopes and declarations arrive in the graph as written."""

import numpy as np
import onnx
import pytest
from onnx import helper

from flowrt import errors
from flowrt.formats import load_model
from flowrt_kernels import registry, sizes
from flowrt_kernels.ops.common.shape_rules import like_input
from tests.support import parse, run

BRANCHES = """g (bool c, float[2] x) => (float[2] y) {
    y = If (c) <
        then_branch = a () => (float[2] t) { t = Add (late, w) },
        else_branch = b () => (float[2] t) {
            t = If (c) <
                then_branch = d () => (float[2] u) { u = Mul (x, k) },
                else_branch = e () => (float[2] late) {}
            >
        }
    >
    late = Neg (x)
    k = Constant <value_float = 2.0> ()
}"""


def all_graphs(graph):
    graphs = [graph]
    for current in graphs:
        graphs += [body for node in current for body in node.subgraphs.values()]
    return graphs


def test_nodes_get_unique_names_and_keep_their_own():
    model = parse("g (float x) => (float d) { a = Neg(x) b = Neg(a) c = Neg(b) d = Neg(c) }")
    for node, name in zip(model.graph.node, ["", "Neg_0", "Neg_0", ""], strict=True):
        node.name = name
    nodes = load_model(model).graph.ordered()
    assert [node.name for node in nodes] == ["Neg_0#1", "Neg_0", "Neg_0#2", "Neg_3"]
    assert all(node.origins == (node.name,) for node in nodes)


def test_subgraphs_are_closed():
    graph = load_model(parse(BRANCHES, w=np.ones(2, np.float32))).graph
    outer = graph.producer("y")
    then, otherwise = outer.subgraphs["then_branch"], outer.subgraphs["else_branch"]
    assert sorted(outer.captures) == ["c", "late", "x"]
    assert then.captures == otherwise.captures == list(outer.captures)
    assert then.constants == {"w": graph.constants["w"]}
    (inner,) = otherwise
    assert inner.captures == ("x", "late")
    assert inner.subgraphs["then_branch"].constants == {"k": graph.constants["k"]}
    assert inner.subgraphs["else_branch"].outputs == ["late"]
    assert [node.op for node in graph.ordered()] == ["Neg", "If"]


def test_names_are_unique_over_all_scopes():
    graphs = all_graphs(load_model(parse(BRANCHES, w=np.ones(2, np.float32))).graph)
    nodes = [node for graph in graphs for node in graph]
    written = [value for node in nodes for value in node.writes]
    assert len(set(written)) == len(written) == len({node.name for node in nodes}) == 5


def test_a_subgraph_input_shadows_an_outer_value():
    model = parse("""g (int64 n, float x) => (float y) {
        y = Loop (n, "", x) <body = b (int64 i, bool c, float x) => (bool c, float z) {
            z = Add (x, x)
        }>
    }""")
    assert load_model(model).graph.producer("y").captures == ()
    assert run(model, {"n": np.array(3), "x": np.array(1, np.float32)}) == [8]


@pytest.mark.parametrize("ir_version", [3, 4])
def test_an_initializer_listed_as_an_input_is_a_default_from_ir_4(ir_version):
    model = parse(BRANCHES.replace("bool c,", "bool c, float[2] w,"), w=np.ones(2, np.float32))
    model.ir_version = ir_version
    loaded = load_model(model)
    captured = "w" in loaded.graph.producer("y").captures
    facts = (
        "w" in loaded.defaults,
        "w" in loaded.inputs,
        captured,
        "w" not in loaded.graph.constants,
    )
    assert facts == (ir_version == 4,) * 4


def test_declared_sizes():
    model = parse("g (float[N,3,1,?] x, seq(int64[N,2]) s) => (float[] y) { y = Neg(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_value = -1
    inputs = load_model(model).inputs
    named, fixed, negative, blank = inputs["x"].shape
    assert (named, fixed) == (sizes.symbol("N", least=1), 3)
    assert sizes.is_unknown(negative) and sizes.is_unknown(blank) and negative != blank
    each_its_own, shared = inputs["s"].element.shape
    assert sizes.is_unknown(each_its_own) and shared == 2


def test_only_operators_that_count_their_outputs_keep_omitted_ones():
    model = parse("""g (float[6] x) => (float[] a, float[] b) {
        a, unused = Dropout (x, "", "")
        b, spare = Split <num_outputs = 2> (x)
    }""")
    for node in model.graph.node:
        node.output[1] = ""
    dropout, split = load_model(model).graph.ordered()
    assert (dropout.inputs, dropout.outputs, split.outputs) == (("x",), ("a",), ("b", ""))


@pytest.mark.parametrize(
    ("attribute", "expected"),
    [
        ("value_float = 0.5", np.array(0.5, np.float32)),
        ("value_floats = [0.5, 2.0]", np.array([0.5, 2], np.float32)),
        ("value_int = 7", np.array(7)),
        ("value_ints = [7, 8]", np.array([7, 8])),
        ('value_string = "a"', np.array("a", object)),
        ('value_strings = ["a", "b"]', np.array(["a", "b"], object)),
        ("value = int8[1,2] {3, -4}", np.array([[3, -4]], np.int8)),
    ],
)
def test_constant_nodes_become_constants(attribute, expected):
    graph = load_model(parse(f"g () => (y) {{ y = Constant <{attribute}> () }}")).graph
    assert len(graph) == 0
    np.testing.assert_array_equal(graph.constants["y"].read(), expected, strict=True)


def test_a_custom_operator_gets_plain_attributes_and_its_declared_type(monkeypatch):
    def kernel(x, /, *, ints, word, table, kind): ...

    operator = registry.Operator("Mine", "test", 1, kernel, like_input, custom=True)
    monkeypatch.setitem(registry.all_operators(), ("test", "Mine"), {1: operator})
    model = parse("""g (float x) => (int8[4] y) {
        y = test.Mine <ints = [1, 2], word = "é", table = float[1] {3}> (x)
    }""")
    kind = helper.make_attribute("kind", helper.make_tensor_type_proto(7, [2]))
    model.graph.node[0].attribute.extend([kind, helper.make_attribute("__note", 1)])
    graph = load_model(model).graph
    attributes = graph.producer("y").attributes
    assert (attributes["ints"], attributes["word"], attributes["table"]) == ((1, 2), "é", [3])
    assert not attributes["table"].flags.writeable
    assert (repr(attributes["kind"]), repr(graph.specs["y"])) == ("int64[2]", "int8[...]")


def test_domains_may_be_spelled_out_unused_or_imported_twice():
    model = parse("g (float[2,2] x) => (float[2,2] y) { y = Softmax(x) }", opset=13)
    model.graph.node[0].domain = "ai.onnx"
    model.opset_import.add(domain="ai.onnx", version=11)
    model.opset_import.add(domain="ai.onnx.training", version=999)
    assert load_model(model).graph.producer("y").operator.since == 13


def test_an_output_listed_twice_comes_back_twice():
    model = parse("g (float x) => (float y, float y) { y = Neg(x) }")
    assert run(model, {"x": np.array(1, np.float32)}) == [-1, -1]


def test_a_model_proto_is_neither_changed_nor_followed():
    model = parse("g (float[200] x) => (y) { y = Add(x, w) }", w=np.ones(200, np.float32))
    helper.set_model_props(model, {"key": "value"})
    before = model.SerializeToString()
    loaded = load_model(model)
    assert model.SerializeToString() == before
    model.graph.initializer[0].raw_data = bytes(800)
    model.Clear()
    assert loaded.graph.constants["w"].read().sum() == 200
    assert loaded.metadata.custom_metadata_map == {"key": "value"}


def chain(length):
    model = parse(f"g (float v0) => (float v{length}) {{}}")
    for index in reversed(range(length)):
        model.graph.node.append(onnx.NodeProto(op_type="Neg", name="same"))
        model.graph.node[-1].input.append(f"v{index}")
        model.graph.node[-1].output.append(f"v{index + 1}")
    return model


def test_a_long_chain_in_reverse_order_loads():
    nodes = load_model(chain(5000)).graph.ordered()
    assert [node.inputs[0] for node in nodes] == [f"v{index}" for index in range(5000)]


def test_a_long_cycle_is_shown_in_brief():
    model = chain(5000)
    model.graph.node[-1].input[0] = "v5000"
    with pytest.raises(errors.InvalidGraph, match=r"cycle: 'same' -> .{,300}more\) -> 'same'$"):
        load_model(model)

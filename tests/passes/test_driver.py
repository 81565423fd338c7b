import logging
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from flowrt.errors import Fail
from flowrt.graph import Graph, Node
from flowrt.graph.infer import infer_graph
from flowrt.passes import Builder, Rewrite, prune, rewrite, rule, rule_names, simplify
from flowrt.passes.matching import producer
from flowrt.passes.rules.shapes import collapse_size_arithmetic
from flowrt_kernels.dtypes import FLOAT32
from flowrt_kernels.registry import require_operator
from flowrt_kernels.specs import Spec
from tests.passes.support import inferred, lines, simplified
from tests.support import normal


@rule("Abs")
def absorb_neg(graph, node):
    neg = producer(graph, node.inputs[0], "Neg")
    new = Builder(graph, node)
    return neg and new.replace([neg, node], new.add("Abs", neg.inputs[0]))


def chain(outputs="float y", more=""):
    body = f'["first"] a = Neg(x); ["second"] b = Neg(a); ["third"] y = Abs(b); {more}'
    return inferred(f"g (float[N] x) => ({outputs}) {lines(body)}")


def test_a_fused_node_keeps_its_name_and_lists_its_origins_in_order():
    graph = chain()
    position = graph.producer("y").position
    assert rewrite(graph, [absorb_neg]) == [
        Rewrite("absorb_neg", ("second", "third")),
        Rewrite("absorb_neg", ("first", "second", "third")),
    ]
    (node,) = graph
    assert (node.name, node.origins) == ("third", ("first", "second", "third"))
    assert (node.inputs, node.outputs, node.position) == (("x",), ("y",), position)
    assert {name: repr(spec) for name, spec in graph.specs.items()} == dict.fromkeys(
        "xy", "float32[N]"
    )


@pytest.mark.parametrize(
    ("outputs", "more", "reason"),
    [
        ("float y, float b", "", "'b' is an output of the graph"),
        ("float y, float z", "z = Exp(b)", "'b' has other readers"),
    ],
)
def test_the_driver_guards_shared_values(outputs, more, reason, caplog):
    with caplog.at_level(logging.DEBUG, "flowrt.passes"):
        assert rewrite(chain(outputs, more), [absorb_neg]) == []
    assert f"absorb_neg declined node 'third' (Abs): {reason}" in caplog.text


def test_a_declined_proposal_is_tried_again_when_the_other_reader_goes():
    graph = chain("float y, int64 z", "z = Shape(b)")
    rewrite(graph, [absorb_neg, collapse_size_arithmetic])
    assert sorted(node.op for node in graph) == ["Abs", "flowrt.Sizes"]


def test_rules_that_never_settle_are_named():
    @rule("Neg")
    def double(graph, node):
        new = Builder(graph, node)
        return new.replace([node], new.add("Neg", new.add("Neg", new.add("Neg", *node.inputs))))

    with pytest.raises(Fail, match="the rewrites double never settle"):
        rewrite(chain(), [double])


def test_a_node_does_not_absorb_a_chain_without_end():
    graph = large_graph("Neg", "chain", 300)
    graph.add(Node("y", require_operator("Abs"), ("v300",), ("y",), origins=("y",)))
    graph.outputs = ["y"]
    rewrite(graph, [absorb_neg])
    assert len(graph.producer("y").origins) == 256


def test_a_disabled_rule_does_nothing():
    graph = inferred("g (float[2] x) => (float y) { y = Identity(x) }")
    assert simplify(graph, frozenset({"remove_identity"})) == []
    assert simplify(graph) == [Rewrite("remove_identity", ("Identity_0",))]


def test_a_users_kernel_is_not_taken_for_the_standard_one():
    graph = inferred("g (float[2] x) => (float y) { e = Sigmoid(x) y = Mul(x, e) }")
    for node in graph.ordered():
        variant = graph.copy()
        variant.remove(node)
        variant.add(replace(node, operator=replace(node.operator, custom=True)))
        assert simplify(variant) == []


def test_prune_keeps_inputs():
    graph = inferred(
        "g (float[2] x, float[2] u) => (float y) { a = Add(u, w) y = Neg(x) }", w=normal(2)
    )
    prune(graph)
    assert (len(graph), graph.inputs, graph.constants) == (1, ["x", "u"], {})


def test_a_wide_node_reads_past_its_no_ops():
    parts = [f"a{i}" for i in range(50)]
    body = "".join(f"{part} = Identity({'x' if i % 2 else 'w'});" for i, part in enumerate(parts))
    body += f"y = Concat<axis=0>({','.join(parts)})"
    done = simplified(f"g (float[2] x, float[3] w) => (float y, float a0, float a1) {lines(body)}")
    assert done.only("Concat").inputs == ("w", "x") * 25
    assert done.graph.outputs == ["y", "w", "x"]


def test_the_guide_lists_every_rule():
    guide = (Path(__file__).parents[2] / "docs" / "reference/rewrites.md").read_text()
    assert [name for name in rule_names() if f"`{name}`" not in guide] == []


def large_graph(op, shape, count):
    graph = Graph()
    graph.inputs, graph.specs = ["v0"], {"v0": Spec(FLOAT32, (2, 2))}

    def add(op, inputs, name):
        graph.add(Node(name, require_operator(op), inputs, (name,), origins=(name,)))

    values = [f"v{index}" for index in range(count + 1)]
    for index in range(count):
        add(op, (values[index if shape in ("chain", "outputs") else 0],), values[index + 1])
    graph.outputs = values[-1:] if shape == "chain" else values
    if shape == "sum":
        add("Sum", tuple(values), "sum")
        graph.outputs = ["sum"]
    infer_graph(graph)
    return graph


@pytest.mark.parametrize("op", ["Identity", "Neg", "Transpose"])
@pytest.mark.parametrize("shape", ["chain", "outputs", "fan", "sum"])
def test_work_is_linear(op, shape):
    def calls(count):
        graph, events = large_graph(op, shape, count), [0]

        def tally(*_):
            events[0] += 1

        sys.setprofile(tally)
        try:
            simplify(graph)
        finally:
            sys.setprofile(None)
        return events[0]

    assert calls(400) < 4.4 * calls(100)


def test_a_chain_longer_than_the_recursion_limit():
    graph = large_graph("Transpose", "chain", 2 * sys.getrecursionlimit())
    simplify(graph)
    assert (len(graph), graph.outputs) == (0, ["v0"])

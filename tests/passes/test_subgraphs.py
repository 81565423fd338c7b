from pathlib import Path

import numpy as np
import onnx.parser
import pytest

from flowrt.formats import load_model
from flowrt.graph.infer import infer_graph
from flowrt.partition.variant import Variant, specialize
from flowrt.passes import simplify
from tests.passes.support import evaluate, floats, simplified
from tests.support import assert_match

CASES = Path(__file__).parents[1] / "data" / "cases"

BRANCHES = """g (float[N] x, bool p) => (float y, float z) {
    k = Add(one, one)
    dead = Exp(x)
    y, z = If(%s) <
        then_branch = t () => (float a, float b) { a = Mul(x, k) b = Identity(x) },
        else_branch = e () => (float c, float d) { u = Neg(dead) c = Neg(k) d = Identity(c) }>
}"""
CONSTANTS = floats(one=1) | {"yes": True, "no": False}
FEEDS = [[np.float32([1, 2]), np.array(p)] for p in (True, False)]


@pytest.mark.parametrize(("condition", "left"), [("yes", ["Mul"]), ("no", [])])
def test_a_constant_condition_inlines_its_branch(condition, left):
    done = simplified(BRANCHES % condition, feeds=FEEDS, **CONSTANTS)
    assert done.ops == left
    assert all(node.origins == (node.name,) for node in done.graph)


def test_captures_that_are_constant_or_unread_go():
    done = simplified(BRANCHES % "p", feeds=FEEDS, **CONSTANTS)
    assert done.ops == ["If"]
    assert done.only("If").captures == ("x",)
    assert len(done.only("If").subgraphs["else_branch"]) == 0


def test_shapes_are_inferred_again_after_a_branch_is_inlined():
    text = """g (float[2,3] x) => (int64 y) {
        v = If(yes) <then_branch = t () => (float a) { a = Neg(x) },
                     else_branch = e () => (float b) { b = ReduceSum<keepdims=0>(x) }>
        w = Relu(v)
        y = Shape(w)
    }"""
    assert simplified(text, **CONSTANTS).ops == []


def test_a_size_that_changes_in_a_loop_is_read_in_each_iteration():
    text = """g (float[N] x) => (float y, int64 lengths) {
        y, lengths = Loop(three, yes, x) <body = b (int64 i, bool c, float[M] v)
            => (bool again, float w, int64 n) {
            again = Identity(c)  w = Concat<axis=0>(v, x)  s = Shape(w)  n = Mul(s, three)
        }>
    }"""
    body = simplified(text, three=3, **CONSTANTS).only("Loop").subgraphs["body"]
    assert sorted(node.op for node in body) == ["Concat", "flowrt.Sizes"]


@pytest.mark.parametrize("path", sorted(CASES.glob("*.onnxtxt")), ids=lambda path: path.stem)
def test_known_kinds_of_fault(path):
    model = load_model(onnx.parser.parse_model(path.read_text()))
    graph = specialize(
        model, Variant(overridden=frozenset(model.defaults), empty=True, untied=True)
    )
    with np.load(path.with_suffix(".npz")) as stored:
        wanted = [stored[f"out:{name}"] for name in model.outputs]
        feeds = {name: weight.read() for name, weight in model.defaults.items()}
        feeds |= {key[3:]: stored[key] for key in stored if key.startswith("in:")}
    infer_graph(graph)
    simplify(graph)
    assert_match(evaluate(graph, [feeds[name] for name in graph.inputs]), wanted, 1e-5)

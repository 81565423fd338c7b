"""A small model cannot make loading take much memory or time, and large weights still fold."""

import numpy as np
import pytest

from flowrt.passes import simplify
from tests.passes.support import inferred

SEED = "c0 = ConstantOfShape<value=float[1]{1}>(n)\n"
DOUBLING = "".join(f"d{i} = Abs(c{i}) c{i + 1} = Concat<axis=0>(c{i}, d{i})\n" for i in range(40))
MOST_BYTES = 80 << 20


def held_bytes(graph):
    bodies = [body for node in graph for body in node.subgraphs.values()]
    return sum(w.nbytes for w in set(graph.constants.values())) + sum(map(held_bytes, bodies))


def folded(nodes, inputs="float[1] x", **weights):
    graph = inferred(f"g ({inputs}) => (float[] y) {{ {nodes} }}", 21, **weights)
    simplify(graph)
    return graph


def test_a_chain_that_doubles():
    assert held_bytes(folded(f"{SEED}{DOUBLING} y = Add(c40, x)", n=[2**20])) < MOST_BYTES


@pytest.mark.parametrize("step", ["Add(c0, k{i})", "Abs(c0)"])
def test_many_results_that_are_each_small_enough(step):
    nodes = "".join(
        f"k{i} = Constant<value_float={i}.5>() a{i} = {step.format(i=i)} "
        f"x{i + 1} = Max(x{i}, a{i})\n"
        for i in range(50)
    )
    graph = folded(f"{SEED}{nodes} y = Neg(x50)", "float[1] x0", n=[2**20])
    assert held_bytes(graph) < MOST_BYTES


def test_subgraphs_share_the_budget():
    def branch(number):
        nodes = f"c0 = ConstantOfShape<value=float[1]{{{number}}}>(n) {DOUBLING}"
        return f"b{number} () => (float[] z) {{ {nodes} z = Add(c40, x) }}"

    nodes = "".join(
        f"y{i} = If(c) <then_branch = {branch(2 * i)}, else_branch = {branch(2 * i + 1)}>\n"
        for i in range(3)
    )
    graph = folded(f"{nodes} y = Sum(y0, y1, y2)", "float[1] x, bool c", n=[2**20])
    assert held_bytes(graph) < MOST_BYTES


def test_text_that_doubles():
    nodes = "".join(f"t{i + 1} = StringConcat(t{i}, t{i})\n" for i in range(60))
    graph = folded(f"{nodes} y = Cast<to=1>(t60)", t0=np.array(["1"], object))
    assert len(graph) == 61


def test_a_weight_larger_than_the_base_budget_still_folds():
    nodes = """real = DequantizeLinear(w, scale) wide = Cast<to=1>(real)
               turned = Transpose(wide) scaled = Mul(turned, two) y = MatMul(x, scaled)"""
    weights = {"w": np.ones((4200, 4096), np.int8), "scale": np.float16(2), "two": np.float32(2)}
    assert [node.op for node in folded(nodes, "float[1,4096] x", **weights)] == ["MatMul"]


@pytest.mark.parametrize(
    ("first", "step"),
    [
        ("Shape(x)", "v{j} = Mul(v{i}, v{i})"),
        ("Cast<to=7>(z)", "v{j} = Gather(v{i}, v{i})"),
        ("Abs(z)", "c{i} = Transpose(v{i}) m{i} = Mul(v{i}, c{i}) v{j} = Flatten<axis=0>(m{i})"),
    ],
    ids=["factors", "rank", "digits"],
)
def test_shapes_that_double_are_forgotten(first, step):
    nodes = "\n".join(step.format(i=i, j=i + 1) for i in range(60))
    graph = folded(f"v0 = {first} {nodes} y = Cast<to=1>(v60)", "float[N] x, float[1,2] z")
    spec = graph.spec(graph.outputs[0])
    assert spec.content is None
    assert spec.static_shape in (None, (1,))

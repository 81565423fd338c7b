import numpy as np
import pytest

from flowrt.passes import rewrite
from flowrt.passes.rules.float16 import widen_float16
from tests.passes.support import evaluate, inferred, lines
from tests.support import assert_match, normal, parse, run

X = normal(3, 4).astype(np.float16)


def widened(body, outputs="y", **weights):
    """The operators left, once the outputs have been compared."""
    before = inferred(f"g (float16[N,4] x) => ({outputs}) {lines(body)}", **weights)
    after = before.copy()
    rewrite(after, [widen_float16])
    assert_match(evaluate(after, [X]), evaluate(before, [X]), 2e-3)
    return after


def ops(graph):
    return [node.op for node in graph.ordered()]


def test_values_stay_wide_between_nodes():
    graph = widened("a = Tanh(x); c = Cast<to=10>(a); b = Transpose(c); y = MatMul(a, b)")
    assert ops(graph) == ["Cast", "Tanh", "Transpose", "MatMul", "Cast"]


def test_a_value_that_is_also_an_output_keeps_its_type():
    graph = widened("a = Tanh(x); y, i = TopK(a, k)", "a, y, i", k=np.array([2]))
    assert [graph.spec(value).dtype for value in graph.outputs] == ["float16", "float16", "int64"]


def test_a_table_is_not_converted_to_be_read():
    graph = widened("a = Gather(x, i); y = Exp(a)", i=np.array([0]))
    assert ops(graph) == ["Gather", "Cast", "Exp", "Cast"]


def test_the_models_own_narrowing_still_rounds():
    body = "a = Exp(x); b = Cast<to=1>(a); c = Cast<to=10>(b); d = Neg(c); y = Cast<to=1>(d)"
    (y,) = evaluate(widened(body), [X])
    np.testing.assert_array_equal(y, -np.exp(X.astype(np.float32)).astype(np.float16))


def test_other_types_are_left_alone():
    assert ops(widened("a = Cast<to=11>(x); y = Exp(a)")) == ["Cast", "Exp"]


# Times `w`, these overflow, underflow, tie with a neighbour, or round up to a whole number.
EDGES = {
    "x": np.float16([[300, -300, 1e-4, 1], [1.001, 1.002, 0.1, 0.3333]]),
    "w": np.float16([[300, 300, 1e-4, 2], [1.001, 1, 10, 3]]),
}
BRANCHES = "If(c) <then_branch = t () => (a) {{ {} }}, else_branch = e () => (b) {{ {} }}>"
OBSERVERS = {
    "IsInf": "y = IsInf(p)",
    "IsInf of a cast": "f = Cast<to=1>(p); y = IsInf(f)",
    "IsInf after the overflow is undone": "q = Div(p, w); t = Transpose(q); y = IsInf(t)",
    "IsInf behind a product": "t = Transpose(small); a = Abs(p); m = MatMul(a, t); y = IsInf(m)",
    "IsNaN of a difference": "d = Sub(p, p); y = IsNaN(d)",
    "IsNaN of a softmax": "s = Softmax(p); y = IsNaN(s)",
    "Equal": "y = Equal(p, one)",
    "Less": "a = Abs(p); y = Less(a, infinity)",
    "Greater, in float32": "f = Cast<to=1>(p); z = Cast<to=1>(one); y = Greater(z, f)",
    "a difference": "d = Sub(p, one); y = Cast<to=9>(d)",
    "Cast to an integer": "s = Sub(p, one); a = Abs(s); b = Mul(a, large); m = Min(b, large)"
    "; y = Cast<to=6>(m)",
    "NonZero": "y = NonZero(p)",
    "ArgMax": "y = ArgMax<axis=1, select_last_index=1>(p)",
    "TopK": "n = Mul(p, rising); v, y = TopK(n, k)",
    "Hardmax": "n = Mul(p, rising); y = Hardmax(n)",
    "Floor": "y = Floor(p)",
    "Sign": "y = Sign(p)",
    "Clip": "y = Clip(p, one)",
    "Clip from above": "y = Clip(p, , one)",
    "inside a branch": "d = Sub(p, p); y = " + BRANCHES.format("a = IsNaN(d)", "b = IsInf(d)"),
    "after a branch": f"r = {BRANCHES.format('m = Mul(x, w) a = Sub(m, m)', 'b = Neg(x)')}"
    "; y = IsNaN(r)",
    "on the next trip": """z, y = Loop(k, c, x) <body = l (int64 i, bool go, float16[2,4] v)
        => (bool again, float16[2,4] u, bool[2,4] found) {
            again = Identity(go)  found = IsInf(v)  m = Mul(v, w)  u = Div(m, w) }>""",
}


@pytest.mark.parametrize("body", OBSERVERS.values(), ids=OBSERVERS)
def test_a_node_that_can_tell_sees_float16(body):
    constants = {"one": 1, "large": 1e4, "infinity": np.inf, "small": [[1e-3, 1e-3, 0, 0]]}
    constants["rising"] = [1, -2, 1, 1]
    model = parse(
        f"g (float16[2,4] x, float16[2,4] w, bool c) => (y) {lines('p = Mul(x, w); ' + body)}",
        opset=21,
        k=np.array([2]),
        **{name: np.float16(value) for name, value in constants.items()},
    )
    feeds = EDGES | {"c": np.array(True)}
    assert_match(run(model, feeds), run(model, feeds, optimize=False), 0)


def roundings(graph):
    return sum(node.op == "Cast" and node.attribute("to") == 10 for node in graph)


def test_a_decision_rounds_nothing_behind_a_product():
    body = "a = Tanh(x); t = Transpose(a); m = MatMul(a, t); y = ArgMax(m)"
    assert roundings(widened(body)) == 1


def test_the_guard_in_attention_rounds_nothing():
    body = "s = Softmax(x); n = IsNaN(s); g = Where(n, z, s); t = Transpose(x); y = MatMul(g, t)"
    assert roundings(widened(body, z=np.float16(0))) == 1

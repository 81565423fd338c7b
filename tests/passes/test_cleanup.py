"""The rules that remove or respell nodes: each graph, and the operators that must be left."""

import numpy as np
import pytest

from flowrt.graph import Weight
from flowrt.passes import simplify
from flowrt.passes.rules.folding import MAX_GROWN_ELEMENTS
from flowrt_kernels.registry import require_operator
from tests.passes.support import floats, inferred, lines, simplified
from tests.support import normal

CONSTANTS = floats(zero=0, one=1, two=2, other_two=2, wide=[[[[1]]]], ones=[1] * 4) | {
    "i0": [0],
    "i1": [1],
    "i2": [2],
    "back": [-1],
    "first": [-(2**63)],
    "last": [2**63 - 1],
    "same": [0, 0, 4],
    "flat": [-1, 4],
    "halves": [0, 2, -1],
    "twos": [-1, 2],
    "pairs": [0, 0, 2, 2],
    "unit": [1, 1, 1],
    "grow": [2, 1, 1, 1],
    "no_pads": [0] * 6,
    "shift": [0, 0, -1, 0, 0, 1],
    "yes": True,
    "no": False,
}

CASES = {
    "no-op chain": ("a = Identity(x); b = Mul(one, a); c = Sum(b); y = Neg(c)", "Neg"),
    "output is input": ("y = Identity(x)", ""),
    "dead": ("a = Relu(x); b = Exp(a); y = Neg(x)", "Neg"),
    "same cast": ("y = Cast<to=1>(x)", ""),
    "exact round trip": ("a = Cast<to=11>(x); y = Cast<to=1>(a)", ""),
    "lossy round trip": ("a = Cast<to=10>(x); y = Cast<to=1>(a)", "Cast Cast"),
    "round trip through integers": ("a = Cast<to=7>(x); y = Cast<to=1>(a)", "Cast Cast"),
    "shared cast": ("z = Cast<to=11>(x); y = Cast<to=1>(z)", "Cast"),
    "cast like": ("y = CastLike(x, i0)", "Cast"),
    "neutral": ("a = Add(x, zero); b = Sub(a, zero); c = Div(b, ones); y = Pow(c, one)", ""),
    "neutral on the wrong side": ("a = Sub(zero, x); y = Div(one, a)", "Sub Div"),
    "neutral broadcasts": ("y = Mul(x, wide)", "Mul"),
    "times zero": ("y = Mul(x, zero)", "Mul"),
    "same shape": ("a = Reshape(x, same); b = Expand(a, unit); y = Tile(b, unit)", ""),
    "expand grows": ("y = Expand(x, grow)", "Expand"),
    "whole slice": ("y = Slice(x, i0, last, i1)", ""),
    "reversing slice": ("y = Slice(x, back, first, i2, back)", "Slice"),
    "empty pad": ("y = Pad(x, no_pads)", ""),
    "shifting pad": ("y = Pad(x, shift)", "Pad"),
    "constant where": ("a = Neg(x); y = Where(no, a, x)", ""),
    "constant where broadcasts": ("y = Where(yes, one, x)", "Where"),
    "empty part": ("e = Slice(x, i0, i0, i2); y = Concat<axis=2>(e, x)", ""),
    "empty on another axis": ("e = Slice(x, i0, i0, i2); y = Concat<axis=0>(e, e)", "Slice Concat"),
    "dropout": ("y = Dropout(x, zero, no)", ""),
    "dropout in training": ("y = Dropout(x, zero, yes)", "Dropout"),
    "dropout with its mask": ("y, z = Dropout(x)", "Dropout"),
    "duplicates": ("a = Mul(x, two); b = Mul(x, other_two); y = Sub(a, b)", "Mul Sub"),
    "duplicate outputs": ("y = Neg(x); z = Neg(x)", "Neg"),
    "other attribute": ("y = Elu<alpha=1.0>(x); z = Elu<alpha=2.0>(x)", "Elu Elu"),
    "other order": ("y = Sub(x, two); z = Sub(two, x)", "Sub Sub"),
    "transposes": ("a = Transpose<perm=[1,0,2]>(x); y = Transpose<perm=[0,2,1]>(a)", "Transpose"),
    "transposes cancel": ("a = Transpose(x); y = Transpose(a)", ""),
    "shared transpose": ("z = Transpose(x); y = Transpose(z)", "Transpose"),
    "reshapes": ("a = Reshape(x, flat); y = Reshape(a, twos)", "Reshape"),
    "0 copies the shape between": ("a = Reshape(x, flat); y = Reshape(a, halves)", "Reshape"),
    "shared reshape": ("z = Reshape(x, pairs); y = Reshape(z, same)", "Reshape"),
    "squeezes cancel": ("a = Unsqueeze(x, i1); y = Squeeze(a, i1)", ""),
    "constants": ("a = Add(one, two); b = Exp(a); y = Mul(x, b)", "Mul"),
    "shared constant": ("z = Add(one, two); y = Mul(x, z)", "Mul"),
    "fixed part of a shape": ("s = Shape(x); y = Gather(s, i2)", ""),
    "free part of a shape": ("a = Neg(x); s = Shape(a); t = Gather(s, i1); y = Mul(t, t)", "Sizes"),
    "shared shape": ("z = Shape(x); y = ReduceProd<keepdims=0>(z)", "Sizes Sizes"),
    "size of data": ("a = NonZero(x); s = Shape(a); y = Add(s, i1)", "NonZero Sizes"),
    "size as a float": ("s = Shape(x); y = Cast<to=1>(s)", "Sizes Cast"),
    "computed target": (
        "s = Shape<end=2>(x); t = Concat<axis=0>(s, i2, i2); y = Reshape(x, t)",
        "Reshape",
    ),
    "target of moved sizes": (
        "s = Shape<end=2>(x); t = Concat<axis=0>(i2, i2, s); y = Reshape(x, t)",
        "Sizes Reshape",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_what_is_left(name):
    body, left = CASES[name]
    outputs = "float y, float z" if "z =" in body else "float y"
    dims = [{"N": 2, "S": 3}, {"N": 1, "S": 1}]
    done = simplified(f"g (float[N,S,4] x) => ({outputs}) {lines(body)}", dims=dims, **CONSTANTS)
    assert [op.removeprefix("flowrt.") for op in done.ops] == left.split()
    assert all(map(done.graph.is_used, done.graph.constants))


@pytest.mark.parametrize(
    ("target", "outputs", "left"),
    [
        ([2, 3, 5, 4], "float y", ["Transpose"]),
        ([2, 3, 5, 4], "float y, float a", ["Reshape", "Transpose"]),
        ([3, 2, 5, 4], "float y", ["Reshape", "Transpose", "Reshape"]),
    ],
)
def test_transpose_between_joining_and_parting(target, outputs, left):
    body = lines("a = Reshape(x, rows); b = Transpose<perm=[0,2,1]>(a); y = Reshape(b, target)")
    done = simplified(f"g (float[2,3,4,5] x) => ({outputs}) {body}", rows=[6, 4, 5], target=target)
    assert done.ops == left


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (11, "y = ReduceMean<axes=[-1], keepdims=0>(x)"),
        (11, "y = ReduceSum(x)"),
        (11, "y = Unsqueeze<axes=[0,-1]>(x)"),
        (11, "y = Squeeze<axes=[1]>(x)"),
        (11, "y = Squeeze(x)"),
        (11, "y, z = Split<axis=2, split=[1,3]>(x)"),
        (11, "y, z = Split(x)"),
        (11, "y = Softmax<axis=2>(x)"),
        (9, "y = Slice<starts=[1], ends=[3], axes=[2]>(x)"),
        (9, "y = Slice<starts=[1], ends=[2]>(x)"),
        (9, "y = Clip<max=0.5>(x)"),
        (9, "y = Pad<pads=[0,0,1,0,0,2], value=7.0>(x)"),
        (4, "y = Reshape<shape=[0,-1]>(x)"),
    ],
)
def test_old_forms_become_the_newest(opset, node):
    (new,) = simplified(f"g (float[2,1,4] x) => (float y) {lines(node)}", opset).graph
    assert new.operator is require_operator(new.op)


def test_old_softmax_over_several_axes_stays():
    assert simplified("g (float[2,3,4] x) => (float y) { y = Softmax(x) }", 11).rules == []


def test_a_target_that_may_not_fit_still_fails():
    text = "g (float[N] x, float[M] like) => (float y) { s = Shape(like) y = Reshape(x, s) }"
    assert simplified(text).ops == ["flowrt.Sizes", "Reshape"]


def test_no_minus_one_beside_a_size_that_may_be_zero():
    body = """n = NonZero(x); t = Transpose(n); s = Shape<end=1>(t); w = Shape(x)
    full = Concat<axis=0>(s, w); e = Expand(t, full); ones = Constant<value_ints=[1]>()
    target = Concat<axis=0>(s, ones, w); y = Reshape(e, target)"""
    feeds = [[np.zeros(3, np.float32)], [np.ones(3, np.float32)]]
    done = simplified(f"g (float[N] x) => (int64 y) {lines(body)}", feeds=feeds)
    assert "fix_reshape_target" not in done.rules


def test_sizes_read_the_inputs_rather_than_inner_values():
    body = lines("a = Neg(x); b = Concat<axis=0>(a, a); y = Shape(b)")
    done = simplified(f"g (float[N,S] x) => (int64 y) {body}")
    assert done.only("flowrt.Sizes").inputs == ("x",)


def test_random_nodes_are_neither_folded_nor_merged():
    graph = inferred(
        "g () => (float y, float z) { y = RandomUniformLike(w) z = RandomUniformLike(w) }",
        w=normal(2),
    )
    assert simplify(graph) == []


def test_large_wtwos_are_folded_without_being_read():
    def variant():
        text = "g () => (float y) { t = Transpose(w) y = Cast<to=11>(t) }"
        graph = inferred(text, w=normal(20, 30))
        graph.constants["w"] = Weight("w", np.dtype(np.float32), (20, 30), load)
        simplify(graph)
        return graph.constants["y"]

    def load():
        reads.append(1)
        return normal(20, 30)

    reads = []
    first, second = variant(), variant()
    assert first.key == second.key
    assert not reads
    np.testing.assert_array_equal(first.read(), normal(20, 30).T)


@pytest.mark.parametrize(("size", "left"), [(MAX_GROWN_ELEMENTS, 0), (10**12, 1)])
def test_folding_does_not_fill_memory(size, left):
    graph = inferred("g () => (float y) { y = ConstantOfShape(s) }", s=[size])
    simplify(graph)
    assert len(graph) == left


def test_a_constant_node_that_fails_is_left_to_fail_when_it_runs():
    graph = inferred("g () => (float y) { y = Gather(w, i) }", w=normal(100), i=np.arange(2, 102))
    assert simplify(graph) == []


def test_a_long_constant_chain_reads_without_recursion():
    body = "\n".join(f"w{i + 1} = Add(w{i}, w{i})" for i in range(1500))
    graph = inferred(f"g () => (int64 w1500) {lines(body)}", w0=np.zeros(100, np.int64))
    simplify(graph)
    assert not graph.constants["w1500"].read().any()

import itertools

import numpy as np
import pytest

from flowrt.errors import FlowrtError, InvalidArgument
from tests.kernels.ops.nodes import Node, assert_exactly, evaluate
from tests.support import normal


@pytest.mark.parametrize("a", [(3,), (2, 3), (4, 1, 2, 3), (1, 0, 3)])
@pytest.mark.parametrize("b", [(3,), (3, 5), (6, 3, 5)])
def test_matmul_ranks(a, b):
    Node("MatMul", normal(*a), normal(*b)).matches_each()


def test_a_product_over_nothing_is_zero():
    assert_exactly(evaluate("MatMul", normal(2, 3, 0), normal(0, 4)), np.zeros((2, 3, 4), "f"))


def test_integer_products_are_exact():
    big = 2**60 + 1
    assert_exactly(evaluate("MatMul", [[big]], [[3]]), [[3 * big]])
    assert_exactly(evaluate("Gemm", [[big]], [[1]], [1], alpha=2.0, beta=-1.0), [[2 * big - 1]])


@pytest.mark.parametrize("c", [None, np.float32(2), normal(4), normal(2, 1), normal(2, 4)])
def test_gemm(c):
    for swap_a, swap_b in itertools.product((0, 1), (0, 1)):
        a, b = normal(3, 2) if swap_a else normal(2, 3), normal(4, 3) if swap_b else normal(3, 4)
        Node("Gemm", a, b, c, transA=swap_a, transB=swap_b, alpha=0.5, beta=2.0).matches_each()


def test_gemm_ignores_c_when_beta_is_zero():
    one = np.float32([[1]])
    assert_exactly(evaluate("Gemm", one, one, one * np.nan, beta=0.0), one)


def test_grouped_matmul_picks_each_rows_weights():
    x, weights, bias, groups = normal(3, 2), normal(4, 5, 2), normal(4, 5), [[0, 3], [3, 3], [1, 0]]
    result = evaluate("GroupedMatMul", x, weights, groups, bias, transB=1, opset=29)
    expected = np.einsum("mk,msnk->msn", x, weights[groups]) + bias[groups]
    np.testing.assert_allclose(result, expected, atol=1e-6)
    with pytest.raises(InvalidArgument, match="group -1 is out of range"):
        evaluate("GroupedMatMul", x, weights, [[0], [-1], [0]], transB=1, opset=29)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk", [(2, 3), (3, 4)]),
        ("ba", [(2, 3)]),
        ("...ii -> ...i", [(2, 3, 3)]),
        ("i...j,j...->...i", [(2, 5, 3), (3, 1)]),
        ("ij,ij->i", [(2, 1), (2, 3)]),
        (",i->", [(), (3,)]),
        ("ij,jk,kl->li", [(2, 0), (0, 3), (3, 4)]),
        ("bhqd,bhkd->bhqk", [(2, 4, 16, 16), (1, 4, 20, 16)]),
    ],
)
def test_einsum(equation, shapes):
    inputs = [normal(*shape) for shape in shapes]
    Node("Einsum", *inputs, equation=equation).matches_each(atol=1e-5)


def test_einsum_puts_capitals_first():
    assert_exactly(evaluate("Einsum", [[1, 2]], equation="aB"), [[1], [2]])


def test_einsum_sums_an_ellipsis_that_the_output_leaves_out():
    assert_exactly(
        evaluate("Einsum", np.int8([[1, 2], [3, 4]]), equation="...i->i"), np.int8([4, 6])
    )


def test_determinants():
    Node("Det", normal(2, 3, 3)).matches_each(atol=1e-5)
    assert_exactly(evaluate("Det", np.float16([[1, 2], [3, 4]])), np.float16(-2))


@pytest.mark.parametrize(
    ("name", "shapes", "attributes", "message"),
    [
        ("MatMul", [(2, 3), (4, 2)], {}, "inner dimensions must match, got 3 and 4"),
        ("MatMul", [(), (4, 2)], {}, "scalar"),
        ("Gemm", [(1, 3), (3, 2), (4, 2)], {}, "C must broadcast"),
        ("Gemm", [(1, 1, 3), (3, 2)], {}, "A must have rank 2"),
        ("Det", [(2, 3)], {}, "square"),
        ("Einsum", [(2, 3)], {"equation": "i"}, "does not fit"),
        ("Einsum", [(2,)], {"equation": "i,j"}, "2 terms for 1 inputs"),
        ("Einsum", [(2,)], {"equation": "i->ii"}, "distinct letters"),
        ("Einsum", [(2,)], {"equation": "i..->i"}, "must be letters"),
        ("Einsum", [(2,), (3,)], {"equation": "i,i"}, "2 and 3"),
    ],
)
def test_refusals(name, shapes, attributes, message):
    with pytest.raises(FlowrtError, match=message):
        evaluate(name, *(normal(*shape) for shape in shapes), **attributes)

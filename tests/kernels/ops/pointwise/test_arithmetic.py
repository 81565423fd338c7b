import numpy as np
import pytest
from ml_dtypes import bfloat16

from flowrt.errors import FlowrtError
from tests.kernels.ops.nodes import Node, assert_exactly, evaluate
from tests.support import normal

EDGES = np.float32([0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -7, 30, np.inf, -np.inf, np.nan])
UNARY = [
    *("Neg", "Abs", "Sign", "Reciprocal", "Sqrt", "Exp", "Log", "Erf", "Floor", "Ceil", "Round"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh"),
    "Atanh",
]
BINARY = ["Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "Mean"]


@pytest.mark.parametrize("name", UNARY)
def test_unary_at_the_edges(name):
    Node(name, EDGES).matches_each()


@pytest.mark.parametrize("name", BINARY)
def test_binary_at_the_edges(name):
    Node(name, EDGES[:, None], EDGES).matches_each()


@pytest.mark.parametrize("name", [*UNARY, "Expm1", "Log1p", *BINARY, "Mod"])
@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_narrow_floats_are_rounded_once(name, dtype):
    inputs = [EDGES[:, None], EDGES * 1.1] if name in (*BINARY, "Mod") else [EDGES * 1.1]
    inputs = [x.astype(dtype) for x in inputs]
    wide = evaluate(name, *(x.astype(np.float32) for x in inputs), opset=29)
    with np.errstate(over="ignore"):
        assert_exactly(evaluate(name, *inputs, opset=29), wide.astype(dtype))


@pytest.mark.parametrize("name", BINARY)
@pytest.mark.parametrize("shapes", [((), ()), ((0, 3), (1,)), ((2,), (1, 1, 1))])
def test_scalars_and_empty_tensors(name, shapes):
    Node(name, *(np.full(shape, 2, np.float32) for shape in shapes)).matches_each()


def test_a_sum_of_narrow_floats_keeps_its_small_terms():
    assert_exactly(evaluate("Sum", *np.float16([2048, 1, 1])), np.float16(2050))


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_integer_quotients_and_remainders(dtype):
    largest = np.iinfo(dtype).max
    a, b = dtype([7, -7, 7, -7, largest, -largest - 1]), dtype([2, 2, -2, -2, 1, 2])
    assert_exactly(evaluate("Div", a, b), dtype([3, -3, -3, 3, largest, (-largest - 1) // 2]))
    assert_exactly(evaluate("Mod", a, b), dtype([1, 1, -1, -1, 0, 0]))
    assert_exactly(evaluate("Mod", a, b, fmod=1), dtype([1, -1, 1, -1, 0, 0]))


@pytest.mark.parametrize("name", ["Div", "Mod"])
def test_integer_division_by_zero_is_refused(name):
    with pytest.raises(FlowrtError, match="division by zero"):
        evaluate(name, [1, 2], [1, 0])


def test_integer_powers_are_exact():
    bases, exponents = [3, -3, 2, 1, -1, -1, 0], [39, 39, -1, -5, -3, -4, 0]
    assert_exactly(evaluate("Pow", bases, exponents), [3**39, -(3**39), 0, 1, -1, 1, 1])


def test_a_power_has_the_type_of_its_base():
    assert_exactly(evaluate("Pow", np.float32([-1]), [2**24 + 1]), np.float32([-1]))
    assert_exactly(evaluate("Pow", np.int32([10]), np.float32(0.5)), np.int32([3]))


@pytest.mark.parametrize("low", [None, np.float32(-1), np.float32(3)])
@pytest.mark.parametrize("high", [None, np.float32(2)])
def test_clip(low, high):
    Node("Clip", EDGES, low, high).matches_each()


def test_clip_by_attributes_and_of_large_integers():
    Node("Clip", EDGES, opset=9, min=0.75).matches_each()
    assert_exactly(evaluate("Clip", [2**62 + 1, 0], 2**62 - 1), [2**62 + 1, 2**62 - 1])


def test_old_broadcasting_starts_at_the_axis():
    a, b = normal(3, 3, 3), normal(3)
    assert_exactly(evaluate("Sub", a, b, opset=6, broadcast=1, axis=1), a - b[:, None])
    assert_exactly(evaluate("Sub", a, b, opset=6, broadcast=1), a - b)
    with pytest.raises(FlowrtError, match="does not fit"):
        evaluate("Sub", a, b, opset=6, broadcast=1, axis=3)


@pytest.mark.parametrize("name", ["Add", "Mod", "Max", "Less", "Clip", "PRelu", "MatMul"])
def test_types_are_never_promoted(name):
    with pytest.raises(FlowrtError, match="one type, got float32 and float64"):
        evaluate(name, np.float32([1]), np.float64([1]))


def test_float_functions_refuse_integers():
    with pytest.raises(FlowrtError, match="floating-point, got int64"):
        evaluate("Sqrt", [4])

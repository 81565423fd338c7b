import numpy as np
import pytest

from flowrt_kernels.ops.internal.fused import FLOAT_CASTS, Term
from flowrt_kernels.ops.internal.fused import elementwise as twin
from flowrt_kernels.simd.kernels.pointwise.activation import BY_OPERATOR
from flowrt_kernels.simd.kernels.pointwise.elementwise import evaluate
from flowrt_kernels.simd.kernels.pointwise.formula import (
    ON_FLOATS,
    ON_TRUTHS,
    OTHER_TYPES,
    assemble,
)

PARAMS = {"Clip": (-0.5, 2.0), "LeakyRelu": (0.1,), "HardSigmoid": (0.2, 0.4)}
PARAMS |= {"Elu": (1.5,), "Swish": (1.702,), "Gelu": ("none",)}
ARITY = ON_FLOATS | dict.fromkeys([*BY_OPERATOR, "ToBool"], 1) | {"PRelu": 2}
EDGES = np.float32([0, -0.0, 1e-30, -1e-6, 1, -1, 50, -50, 100, -200, np.inf, -np.inf, np.nan])


def check(run, terms, inputs, atol=1e-6):
    program = assemble(terms, [x.dtype for x in inputs])
    got = run(lambda tape, views: evaluate(tape, program, views), list(inputs))
    with np.errstate(all="ignore"):
        expected = twin(*inputs, terms=terms)
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=atol, strict=True)
    return got


def term(op, *operands):
    return Term(op, operands, PARAMS.get(op, ()))


@pytest.mark.parametrize("op", ARITY)
def test_each_operation_at_every_small_size_and_at_the_edges(run, rng, op):
    terms = [term(op, *range(ARITY[op]))]
    for size in (*range(34), 5000):
        check(run, terms, rng.standard_normal((ARITY[op], size), np.float32) * 3)
    check(run, terms, [np.tile(EDGES, (len(EDGES), 1)), EDGES[:, None]][: ARITY[op]])


@pytest.mark.parametrize("op", ["Log", "Softplus", "Elu", "Mish"])
def test_small_results_keep_their_digits(run, op):
    x = np.geomspace(1e-44 if op == "Log" else 1e-30, 80, 3000, dtype=np.float32)
    check(run, [term(op, 0)], [np.concatenate([x, -x, 1 + x, 1 - x, x * 1e36])], atol=1e-44)


@pytest.mark.parametrize("dtype", OTHER_TYPES)
def test_other_types_are_read_exactly(run, rng, dtype):
    for shape in [*((size,) for size in range(34)), (3, 1100), (40, 1)]:
        x = rng.integers(-(2**62), 2**62, shape)
        x = (x / 2**50 if dtype in FLOAT_CASTS.values() else x).astype(dtype)
        x[rng.random(shape) < 0.3] = 0
        zeros = np.zeros((*shape[:-1], 5 if shape[-1] == 1 else 1), np.float32)
        got = check(run, [term("ToFloat", 0), term("Add", 1, 2)], [x, zeros])
        np.testing.assert_array_equal(got, x.astype(np.float32) + zeros)
        check(run, [term("ToBool", 0)], [x])


@pytest.mark.parametrize("op", ["Sin", "Cos", "Atan"])
def test_trigonometry_keeps_its_digits_at_any_angle(run, rng, op):
    anywhere = rng.integers(0, 0x7F800000, 50_000, np.int32).view(np.float32)
    near_zeros = np.float32(np.arange(40_000) * (np.pi / 2))
    x = np.concatenate([anywhere, -anywhere, near_zeros, rng.random(9000, np.float32) * 9, [-0.0]])
    x = x.astype(np.float32)
    got = check(run, [term(op, 0)], [x])
    exact = {"Sin": np.sin, "Cos": np.cos, "Atan": np.arctan}[op](x.astype(np.float64))
    np.testing.assert_allclose(got, exact, rtol=5e-7)
    np.testing.assert_array_equal(np.signbit(got), np.signbit(exact))


@pytest.mark.parametrize("op", ["ToFloat16", "ToBfloat16"])
def test_16_bit_floats_round_as_numpy_does(run, rng, op):
    def assert_same(terms, x):
        program = assemble(terms, [x.dtype])
        got = run(lambda tape, x: evaluate(tape, program, [x]), x)
        expected = twin(x, terms=terms)
        assert got.dtype == expected.dtype
        np.testing.assert_array_equal(np.float32(got), np.float32(expected), strict=True)

    with np.errstate(all="ignore"):
        every = np.arange(2**16, dtype=np.uint16).view(FLOAT_CASTS[op])
        every = every[~np.isnan(every)]
        assert_same([term("ToFloat", 0)], every)
        ties = np.float32((np.float64(every[1:]) + np.float64(every[:-1])) / 2)
        for x in (ties[~np.isnan(ties)], np.broadcast_to(np.float32(0.1), (3, 37))):
            assert_same([term(op, 0)], x)
            assert_same([term("ToFloat", 0)], x)
            assert_same([term(op, 0), term("ToFloat", 1), term("Neg", 2)], x)
        assert_same([term(op, 0), term("ToFloat", 1)], EDGES)
        for size in range(34):
            assert_same([term(op, 0)], rng.standard_normal(size, np.float32))


@pytest.mark.parametrize("op", ["ToUint8", "ToInt8"])
def test_bytes_saturate(run, op):
    x = np.concatenate([np.arange(-300, 300, 0.5, np.float32), EDGES])
    check(run, [term("Round", 0), term(op, 1)], [x])


@pytest.mark.parametrize("op", ON_TRUTHS)
def test_logic_and_choice(run, rng, op):
    for size in range(34):
        x, truth = rng.choice(EDGES, (3, size)), rng.random(size) < 0.5
        test = [term("Greater", 0, 1), term(op, *(2, 3)[: ON_TRUTHS[op]])]
        if op != "Not":
            check(run, test, [x, x[:, :1], truth])
        check(run, [*test, term("Where", 4, 0, 1)], [x, x[:, :1], truth])


def scattered(rng, shape):
    """An array in a random axis order, with gaps and reversals."""
    order = rng.permutation(len(shape))
    steps = rng.choice([1, 1, 1, 2, -1], len(shape))
    stored = rng.standard_normal([shape[a] * abs(steps[a]) for a in order], np.float32)
    return stored.transpose(np.argsort(order))[..., *(slice(None, None, s) for s in steps)]


@pytest.mark.parametrize("seed", range(60))
def test_chains_over_any_broadcast_and_layout(run, seed):
    rng = np.random.default_rng(seed)
    shape = [int(size) for size in rng.integers(1, 12, rng.integers(5))]
    if shape:
        shape[rng.integers(len(shape))] = int(rng.choice([0, 1, 17, 33, 1100]))
    inputs = []
    for _ in range(3):
        own = [size if rng.random() < 0.7 else 1 for size in shape[rng.integers(2) :]]
        inputs.append(scattered(rng, own))
    terms = [term("Mul", 0, 1), term("Tanh", 3), term("Max", 2, 4), term("Sub", 5, 0)]
    check(run, [*terms, term("Add", 6, 4)], inputs)


def test_channels_last_stays_channels_last(run, rng):
    x = rng.standard_normal((2, 5, 6, 16), np.float32).transpose(0, 3, 1, 2)
    scale = rng.standard_normal((16, 1, 1), np.float32)
    got = check(run, [term("Mul", 0, 1)], [scale, x])
    assert got.strides == x.strides


def test_shapes_that_do_not_broadcast_are_refused(run):
    with pytest.raises(ValueError, match="do not broadcast"):
        check(run, [term("Add", 0, 1)], [np.zeros(3, np.float32), np.zeros(4, np.float32)])

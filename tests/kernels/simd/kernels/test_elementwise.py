import numpy as np
import pytest

from flowrt_kernels.ops.internal.fused import Term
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
        x = rng.integers(-(2**62), 2**62, shape).astype(dtype)
        x[rng.random(shape) < 0.3] = 0
        zeros = np.zeros((*shape[:-1], 5 if shape[-1] == 1 else 1), np.float32)
        got = check(run, [term("ToFloat", 0), term("Add", 1, 2)], [x, zeros])
        np.testing.assert_array_equal(got, x.astype(np.float32) + zeros)
        check(run, [term("ToBool", 0)], [x])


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

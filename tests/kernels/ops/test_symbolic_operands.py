"""Shape rules whose operands are themselves sizes, held to the kernels on every small case."""

import itertools

import numpy as np
import pytest

from flowrt_kernels import sizes
from flowrt_kernels.dtypes import FLOAT32, INT64
from flowrt_kernels.ops.common.operands import with_elements
from flowrt_kernels.registry import require_operator
from flowrt_kernels.specs import Spec
from tests.kernels.ops.nodes import infer

A, B, C = map(sizes.symbol, "abc")
BATCH, LENGTH = sizes.symbol("batch", least=1), sizes.symbol("length", least=1)
END = np.iinfo(np.int64).max


def listing(dims):
    return with_elements(INT64, np.array(dims, object))


def tensor(*dims):
    return Spec(FLOAT32, dims)


def runs_that_bear_out_the_rule(name, *specs, **attributes):
    (claim,) = infer(name, *specs, **attributes)
    kernel = require_operator(name).bind(attributes, 1, list)
    runs = 0
    for numbers in itertools.product(range(4), repeat=3):
        values = dict(zip("abc", numbers, strict=True))
        try:
            shape = kernel(*(instance(spec, values) for spec in specs)).shape
        except ValueError:
            continue
        runs += 1
        for dim, size in zip(claim.shape, shape, strict=True):
            assert sizes.least(dim) <= size, (specs, claim, values)
            assert sizes.is_unknown(dim) or sizes.substitute(dim, values) == size, (
                [spec.dims or spec for spec in specs],
                claim,
                values,
            )
    return runs


def instance(spec, values):
    shape = [sizes.substitute(dim, values) for dim in spec.shape]
    if spec.content is None:
        return np.zeros(shape, spec.dtype)
    return np.array([sizes.substitute(dim, values) for dim in spec.dims], INT64).reshape(shape)


@pytest.mark.parametrize("allowzero", [0, 1])
@pytest.mark.parametrize("shape", [(A, B, 4), (A * B, 4), (2, A, B)])
def test_reshape_with_entries_that_may_be_zero_or_minus_one(shape, allowzero):
    entries = [A, B, A * B, 2 * A, C, C - 1, 1 - C, 4, -1]
    targets = [*itertools.permutations(entries, 2), *itertools.permutations([A, B, 2, -1], 3)]
    runs = sum(
        runs_that_bear_out_the_rule("Reshape", tensor(*shape), listing(target), allowzero=allowzero)
        for target in targets
    )
    assert runs > 100


@pytest.mark.parametrize("step", [1, 2, -1, -2])
def test_slice_with_bounds_of_either_sign(step):
    for bounds in itertools.product([0, -1, 2, A, B, -B, C - 2, END, -END], repeat=2):
        operands = [listing([entry]) for entry in (*bounds, 0, step)]
        assert runs_that_bear_out_the_rule("Slice", tensor(A), *operands) == 64


@pytest.mark.parametrize(
    ("name", "specs"),
    [
        ("Expand", [tensor(A, 1), listing([C, B, A])]),
        ("Tile", [tensor(A, 2), listing([B, C])]),
        ("Pad", [tensor(A), listing([B - 1, -C])]),
        ("ConstantOfShape", [listing([A, B - 1])]),
        ("Range", [listing(A), listing(B + C), listing(2)]),
        ("Range", [listing(A), listing(B - 2), listing(-3)]),
        ("OneHot", [tensor(A), listing(B), tensor(2)]),
    ],
)
def test_consumers_of_sizes(name, specs):
    assert runs_that_bear_out_the_rule(name, *specs)
    assert not any(map(sizes.is_unknown, infer(name, *specs)[0].shape))


def test_everyday_shapes_come_out_plain():
    x = tensor(BATCH, LENGTH, 8)
    assert infer("Reshape", x, listing([2 * BATCH, -1, 4]))[0].shape == (2 * BATCH, LENGTH, 4)
    assert infer("Reshape", x, listing([-1, 8]))[0].shape == (BATCH * LENGTH, 8)
    assert infer("Reshape", tensor(A, B, 8), listing([A, B, -1, 4]))[0].shape == (A, B, 2, 4)
    assert infer("Slice", x, listing([1]), listing([END]))[0].shape[0] == BATCH - 1
    assert infer("Slice", x, listing([-1]), listing([END]))[0].shape[0] == 1
    assert infer("Range", listing(A), listing(A + LENGTH), listing(1))[0].shape == (LENGTH,)


def test_sizes_propagate_through_shape_arithmetic():
    (shape,) = infer("Shape", tensor(A, B, 8))
    (size,) = infer("Gather", shape, listing(-2))
    assert (size.shape, size.dims) == ((), (B,))
    (boxed,) = infer("Unsqueeze", size, listing([0]))
    (joined,) = infer("Concat", boxed, listing([5]), shape, axis=0)
    assert joined.dims == (B, 5, A, B, 8)
    head, tail = infer("Split", joined, listing([4, 1]), outputs=2)
    assert tail.constant.tolist() == [8]
    (square,) = infer("Reshape", head, listing([2, -1]))
    (turned,) = infer("Transpose", square)
    (row,) = infer("Slice", turned, listing([0]), listing([1]))
    assert infer("Squeeze", row)[0].dims == (B, A)
    assert infer("Expand", size, listing([2]))[0].dims == (B, B)
    assert infer("Size", tensor(A, B, 8))[0].dims == (8 * A * B,)

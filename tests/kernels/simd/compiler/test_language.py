"""Each primitive and function, called from a kernel as a kernel's author would."""

from typing import NamedTuple

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

from flowrt_kernels.simd.compiler import language as v
from flowrt_kernels.simd.compiler.kernel import inline, kernel
from flowrt_kernels.simd.compiler.language import LANES, Bytes, Doubles, Floats, Int8s, Ints
from flowrt_kernels.simd.kernels.pointwise import functions
from flowrt_kernels.simd.runtime.tape import Scratch, thread_scratch

SPECIAL = np.array([0, -0.0, 0.5, 1.5, -2.5, 3, 1e30, -1e30, np.inf, -np.inf, np.nan], "f4")

LANEWISE = [
    lambda a, b: -abs(a) / b,
    lambda a, b: (1 - a) * 2,
    np.maximum,
    np.minimum,
    lambda a, b: np.where(b > a, b, a),
    lambda a, b: np.where(b < a, b, a),
    lambda a, b: np.where((a <= b) & ~(a >= 1) | np.isnan(b), a, 7),
    lambda a, b: np.copysign(np.sqrt(np.rint(a)), b),
]


@kernel
def _lanewise(lo: int, hi: int, thread: int, x: Floats, y: Floats, z: Floats, size: int) -> None:
    for at in range(lo * LANES, hi * LANES, LANES):
        a, b, results = v.load(x + at, size - at), v.load(y + at, count=size - at), v.stack(8)
        results[0], results[1] = -abs(a) / b, (1 - a) * 2
        results[2], results[3] = v.maximum(a, b), v.minimum(a, b)
        results[4], results[5] = v.at_least(a, b), v.at_most(a, b)
        results[6] = v.select((a <= b) & ~(a >= 1) | v.is_nan(b), a, 7)
        results[7] = v.copysign(v.sqrt(v.rint(a)), b)
        for row in range(8):
            v.store(z + row * size + at, results[row], size - at)


def test_lanewise_operations_on_every_pair_of_special_values(run):
    def launch(tape, a, b):
        z = tape.empty((len(LANEWISE), a.size))
        tape.call(_lanewise, -(-a.size // LANES), a, b, z, a.size, work=0)
        return z

    a, b = np.repeat(SPECIAL, len(SPECIAL)), np.tile(SPECIAL, len(SPECIAL))
    with np.errstate(all="ignore"):
        assert_array_equal(run(launch, a, b), [twin(a, b) for twin in LANEWISE])


class Line(NamedTuple):
    slope: float
    offset: int
    negate: bool


@inline
def _apply(line: Line, x: float, extra: float = 0.25) -> float:
    y = line.slope * x + line.offset + extra
    return -y if line.negate else y


@kernel
def _mixed(
    lo: int, hi: int, thread: int, table: Ints, line: Line, null: Floats, room: Scratch, y: Doubles
) -> None:
    x, count, mine = Floats(table[0]), table[1], thread_scratch(room, thread)
    v.store(mine, v.load_strided(x, 2, count))
    y[0] = v.total(v.load(mine))
    y[1] = v.largest(v.load(x, count, -100.0))
    y[2] = v.lane(v.load((x + 3) - 1, 2), 1)
    y[3] = _apply(line, x[1])
    y[4] = Int8s(x)[3] + 1000 * Bytes(x)[3]
    y[5] = 1 if not null and x else 0


def test_arguments_pointers_and_reductions(run):
    def launch(tape, x):
        y = tape.empty((6,), np.dtype("f8"))
        tape.call(_mixed, 1, tape.table([x, 3]), (2, 5, True), None, tape.scratch(LANES), y, work=0)
        return y

    x = -np.arange(1, 6, dtype="f4")
    assert run(launch, x).tolist() == [-9, -1, -4, -1.25, -65 + 1000 * 191, 1]


@kernel
def _functions(lo: int, hi: int, thread: int, x: Floats, y: Floats, size: int) -> None:
    for at in range(lo * LANES, hi * LANES, LANES):
        a = v.load(x + at, size - at)
        v.store(y + at, functions.exp(a), size - at)
        v.store(y + size + at, functions.tanh(a), size - at)
        v.store(y + 2 * size + at, functions.erf(a), size - at)
        v.store(y + 3 * size + at, functions.sigmoid(a), size - at)
        v.store(y + 4 * size + at, functions.gelu(a), size - at)
        v.store(y + 5 * size + at, functions.gated(v.splat(1.0), a), size - at)


@pytest.mark.parametrize(
    ("row", "twin", "floor"),
    [
        (0, np.exp, 2e-45),
        (1, np.tanh, 0),
        (2, scipy.special.erf, 2e-45),
        (3, scipy.special.expit, 2e-38),
        (4, lambda x: x * scipy.special.ndtr(x), 1e-7),
        (5, scipy.special.expit, 1e-7),
    ],
)
def test_functions_are_accurate_over_the_whole_range(run, row, twin, floor):
    def launch(tape, x):
        y = tape.empty((6, x.size))
        tape.call(_functions, -(-x.size // LANES), x, y, x.size, work=0)
        return y

    sizes = np.concatenate([np.geomspace(1e-44, 3e38, 5000), np.linspace(0, 110, 30_000)])
    x = np.concatenate([sizes, -sizes, SPECIAL]).astype("f4")
    with np.errstate(all="ignore"):
        expected = twin(x.astype("f8")).astype("f4")
    y = run(launch, x)[row]
    assert_allclose(y, expected, rtol=4e-7, atol=floor)
    assert_allclose(y[abs(x) < 1], expected[abs(x) < 1], rtol=5e-7, atol=2e-45)

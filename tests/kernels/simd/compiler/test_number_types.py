"""Integer vectors and 16-bit floats give NumPy's results, whichever instructions they get."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from flowrt_kernels.simd.compiler import integers as i
from flowrt_kernels.simd.compiler import language as v
from flowrt_kernels.simd.compiler.kernel import inline, kernel
from flowrt_kernels.simd.compiler.language import LANES, AnyFloats, Bytes, Floats, Int32s

SHORT_FLOATS = [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)]


@inline
def _move(x: AnyFloats, y: AnyFloats, size: int, scalars: bool) -> None:
    for at in range(0, 0 if scalars else size, LANES):
        v.store(y + at, v.load(x + at, size - at), size - at)
    for at in range(size if scalars else 0):
        y[at] = x[at]


@kernel
def _convert(
    lo: int, hi: int, thread: int, x: Bytes, y: Bytes, size: int, way: int, scalars: bool
) -> None:
    if way == 0:
        _move(v.Float16s(x), Floats(y), size, scalars)
    elif way == 1:
        _move(v.BFloat16s(x), Floats(y), size, scalars)
    elif way == 2:
        _move(Floats(x), v.Float16s(y), size, scalars)
    else:
        _move(Floats(x), v.BFloat16s(y), size, scalars)


@pytest.mark.parametrize("scalars", [False, True])
@pytest.mark.parametrize("dtype", SHORT_FLOATS)
def test_every_short_float_widens_exactly_and_ties_round_to_even(run, dtype, scalars):
    def convert(tape, x, target, way):
        y = tape.empty(x.shape, target)
        tape.call(_convert, 1, x, y, x.size, way, scalars, work=0)
        return y

    way, every = SHORT_FLOATS.index(dtype), np.arange(2**16 - 1, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        assert_array_equal(run(convert, every, wide.dtype, way), wide)
        ties = np.append(wide[:-1] / 2 + wide[1:] / 2, np.float32([65520, 1e10, 3.4e38]))
        x = np.concatenate([wide, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
        narrowed = run(lambda *a: convert(*a).restrided(x.shape, (1,)), x, np.dtype("u2"), 2 + way)
        assert_array_equal(narrowed.view(dtype).astype("f4"), x.astype(dtype).astype("f4"))


@kernel
def _integers(lo: int, hi: int, thread: int, x: Int32s, y: Int32s, z: Int32s, size: int) -> None:
    for at in range(0, size, LANES):
        count, results = size - at, i.Int32Vectors(v.stack(13))
        a, b = i.load_integers(x + at, count), i.load_integers(y + at, count)
        unsigned, signed = i.load_bytes(x + at, 4 * count), i.ByteVector(b)
        results[0], results[1] = (a + b) * 3 - a * b, ((a << 3) ^ (b >> 5) | 1) & b
        results[2] = i.select_integers(i.less(a, b), i.larger(a, b), i.smaller(a, i.Int32Vector(7)))
        results[3] = i.Int32Vector(i.larger(unsigned, signed) >> 4)
        results[4] = i.Int32Vector(i.Int16Vector(a) * i.Int16Vector(b) >> 2)
        results[5] = i.add_byte_products(a, unsigned, signed)
        results[6] = i.add_small_byte_products(a, unsigned & 127, signed)
        results[7] = i.add_int16_products(a, i.Int16Vector(a), i.Int16Vector(b))
        results[8] = i.to_integers(i.to_floats(a >> 20) * 0.25)
        results[9] = i.load_integers(v.Int8s(x) + at, count)
        results[10] = i.load_integers(Bytes(x) + at, count)
        results[11] = i.load_integers(v.Int16s(x) + at, count)
        results[12] = i.Int32Vector(i.splat_word(y)) + i.integer_total(i.Int32Vector(-1))
        i.store_integers(z + 15 * size + at, i.add_signed_byte_products(a, unsigned, signed), count)
        for row in range(13):
            i.store_integers(z + row * size + at, results[row], count)
        i.store_integers(Bytes(z + 13 * size) + at, a, count)
        i.store_integers(Bytes(z + 13 * size) + size + at, b, count)
        i.store_integers(v.Int16s(z + 13 * size) + size + at, a, count)
        i.store_bytes(z + 14 * size + at, signed, 4 * count)


@pytest.mark.parametrize("size", [1, 15, 16, 203])
def test_integer_operations(run, rng, size):
    def launch(tape, a, b):
        z = tape.empty((16, size), a.dtype)
        tape.call(_integers, 1, a, b, z, size, work=0)
        return z

    def products(left, right):
        return a + (left.astype("i4") * right).reshape(size, -1).sum(1, "i4")

    a, b = rng.integers(-(2**31), 2**31, (2, size), np.int32)
    a[0], b[0] = -1, np.uint32(0x80808080).view("i4")  # Pairs of these overflow 16 bits.
    expected = [
        (a + b) * 3 - a * b,
        ((a << 3) ^ (b >> 5) | 1) & b,
        np.where(a < b, b, np.minimum(a, 7)),
        (np.maximum(a.view("u1"), b.view("u1")) >> 4).view("i4"),
        (a.view("i2") * b.view("i2") >> 2).view("i4"),
        products(a.view("u1"), b.view("i1")),
        products(a.view("u1") & 127, b.view("i1")),
        products(a.view("i2"), b.view("i2")),
        np.rint((a >> 20) / 4),
        *[a.view(dtype)[:size] for dtype in ("i1", "u1", "i2")],
        np.full(size, b[0] - LANES),
        np.concatenate([a.astype("u1"), b.astype("u1"), a.astype("i2").view("u1")]).view("i4"),
        b,
        products(a.view("i1"), b.view("i1")),
    ]
    assert_array_equal(run(launch, a, b), expected)


@kernel
def _bfloat16_products(lo: int, hi: int, thread: int, a: Bytes, b: Bytes, z: Floats) -> None:
    v.store(z, i.add_bfloat16_products(v.splat(1.0), i.load_bytes(a), i.load_bytes(b)))


def test_bfloat16_products_are_summed_in_float32(run, rng):
    def launch(tape, a, b):
        z = tape.empty((LANES,))
        tape.call(_bfloat16_products, 1, a, b, z, work=0)
        return z

    a, b = rng.standard_normal((2, LANES, 2)).astype(ml_dtypes.bfloat16)
    assert_allclose(run(launch, a, b), 1 + (a.astype("f8") * b.astype("f8")).sum(1), atol=1e-6)


@kernel
def _look_up(lo: int, hi: int, thread: int, table: Bytes, x: Bytes, y: Bytes) -> None:
    for at in range(0, 256, 4 * LANES):
        i.store_bytes(y + at, i.look_up(table, i.load_bytes(x + at)))


def test_every_code_finds_its_entry(run, rng):
    def launch(tape, table, x):
        y = tape.empty(x.shape, x.dtype)
        tape.call(_look_up, 1, table, x, y, work=0)
        return y

    table, x = (rng.permutation(256).astype(np.uint8) for _ in range(2))
    assert_array_equal(run(launch, table, x), table[x])

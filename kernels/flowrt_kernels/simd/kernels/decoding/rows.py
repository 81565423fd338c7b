"""One query's products with keys and values, which are read where they lie, in either type."""

from flowrt_kernels.simd.compiler.kernel import inline, noinline
from flowrt_kernels.simd.compiler.language import (
    LANES,
    AnyFloats,
    Floats,
    Vectors,
    fma,
    load,
    select,
    splat,
    stack,
    store,
    swap_lanes,
    total,
)

# Sums kept in registers at once. A strip of values is 64 wide, as most heads are or a multiple.
_KEYS = min(8, LANES)
_STRIP = min(8, 64 // LANES)


@noinline
def score_keys(q: Floats, keys: AnyFloats, stride: int, count: int, depth: int, y: Floats) -> None:
    """`y[i] = q . keys[i]` for `count` keys."""
    sums, whole = stack(LANES), count - count % LANES
    for first in range(0, whole, LANES):
        _dot_by_lane(_KEYS, q, keys + first * stride, stride, depth, sums)
        if LANES > _KEYS:
            _dot_by_lane(_KEYS, q, keys + (first + _KEYS) * stride, stride, depth, sums + _KEYS)
            _fold(sums, 8)
        if LANES > 4:
            _fold(sums, 4)
        _fold(sums, 2)
        _fold(sums, 1)
        store(y + first, sums[0])
    for key in range(whole, count):
        _dot_by_lane(1, q, keys + key * stride, stride, depth, sums)
        y[key] = total(sums[0])


@inline
def _dot_by_lane(
    count: int, q: Floats, keys: AnyFloats, stride: int, depth: int, sums: Vectors
) -> None:
    whole = depth - depth % LANES
    for i in range(count):
        sums[i] = splat(0.0)
    for k in range(0, whole, LANES):
        for i in range(count):
            sums[i] = fma(load(q + k), load(keys + i * stride + k), sums[i])
    if whole < depth:
        tail = load(q + whole, depth - whole)
        for i in range(count):
            sums[i] = fma(tail, load(keys + i * stride + whole, depth - whole), sums[i])


@inline
def _fold(sums: Vectors, half: int) -> None:
    """Halve the number of vectors. Once one is left, its lane `i` is the total of vector `i`."""
    bits = Floats(stack(1))
    for i in range(LANES):
        bits[i] = i & half
    upper = load(bits) > 0
    for i in range(half):
        low, high = sums[i], sums[i + half]
        sums[i] = select(upper, high, low) + swap_lanes(select(upper, low, high), half)


@noinline
def add_values(
    weights: Floats, values: AnyFloats, stride: int, count: int, width: int, y: Floats
) -> None:
    """`y += weights @ values` for `count` values."""
    whole = width - width % (_STRIP * LANES)
    for at in range(0, whole, _STRIP * LANES):
        _add_strip(_STRIP, weights, values + at, stride, count, _STRIP * LANES, y + at)
    for at in range(whole, width, 2 * LANES):
        _add_strip(2, weights, values + at, stride, count, width - at, y + at)


@inline
def _add_strip(
    vectors: int, weights: Floats, values: AnyFloats, stride: int, count: int, width: int, y: Floats
) -> None:
    sums = stack(_STRIP)
    for i in range(vectors):
        sums[i] = splat(0.0)
    for k in range(count):
        for i in range(vectors):
            value = load(values + k * stride + i * LANES, width - i * LANES)
            sums[i] = fma(weights[k], value, sums[i])
    for i in range(vectors):
        at, left = y + i * LANES, width - i * LANES
        store(at, load(at, left) + sums[i], left)

"""A few queries' products with keys and values, which are read where they lie, in either type.

Memory bounds these loops. So a tile of rows shares each load, and each load prefetches what lies
`ahead` bytes further on, which the caller will want next.
"""

from flowrt_kernels.simd.compiler.kernel import inline, noinline
from flowrt_kernels.simd.compiler.language import (
    LANES,
    REGISTERS,
    AnyFloats,
    Bytes,
    Floats,
    Vector,
    Vectors,
    fma,
    lane,
    load,
    prefetch,
    select,
    splat,
    stack,
    store,
    swap_lanes,
)
from flowrt_kernels.simd.kernels.pointwise.functions import exp_of_negative, tanh
from flowrt_kernels.simd.kernels.products.batched import Matrix

# A tile has four sums for each row: 16 of 32 registers, or 12 of 16.
_ROWS = 4 if REGISTERS == 32 else 3
_SUMS = 4 * _ROWS


@noinline
def multiply_rows(
    a: Matrix,
    b: AnyFloats,
    stride: int,
    c: Matrix,
    sizes: tuple[int, int, int],
    are_keys: bool,
    ahead: int,
) -> None:
    """`c = a @ b.T` for keys, or `c += a @ b` for values. `sizes` are a's rows and b's shape.

    For keys, it writes whole vectors of `c`.
    """
    rows, count, width = sizes
    tiles = -(-rows // _ROWS)
    for tile in range(tiles):
        row = rows * tile // tiles
        height = rows * (tile + 1) // tiles - row
        x = Matrix(a.start + row * a.row_stride, a.row_stride, 1)
        y = Matrix(c.start + row * c.row_stride, c.row_stride, 1)
        walk = stride, count, width, 0 if tile else ahead
        if _ROWS > 3 and height == 4:
            _multiply_tile(_ROWS, x, b, walk, y, are_keys)
        elif height == 3:
            _multiply_tile(3, x, b, walk, y, are_keys)
        elif height == 2:
            _multiply_tile(2, x, b, walk, y, are_keys)
        else:
            _multiply_tile(1, x, b, walk, y, are_keys)


_Walk = tuple[int, int, int, int]
"""The stride, count and width of keys or values, and how far ahead to prefetch."""


@inline
def _multiply_tile(
    height: int, a: Matrix, b: AnyFloats, walk: _Walk, c: Matrix, are_keys: bool
) -> None:
    _, count, width, _ = walk
    if are_keys:
        for first in range(0, count, LANES):
            _score_keys(height, a, b, walk, first, c)
        return
    whole = width - width % (4 * LANES)
    for at in range(0, whole, 4 * LANES):
        _add_values(height, 4, a, b + at, walk, 4 * LANES, c.start + at, c.row_stride)
    for at in range(whole, width, LANES):
        _add_values(height, 1, a, b + at, walk, width - at, c.start + at, c.row_stride)


@inline
def _score_keys(
    height: int, q: Matrix, keys: AnyFloats, walk: _Walk, first: int, y: Matrix
) -> None:
    """A vector of scores for each row. Keys past the last repeat it."""
    stride, count, depth, ahead = walk
    sums, fours, whole = stack(_SUMS), stack(_SUMS), depth - depth % LANES
    for four in range(LANES // 4):
        key, last = first + 4 * four, count - 1
        offsets = min(key, last), min(key + 1, last), min(key + 2, last), min(key + 3, last)
        for i in range(4 * height):
            sums[i] = splat(0.0)
        for k in range(0, whole, LANES):
            _add_products(height, q, keys, offsets, stride, k, LANES, ahead, sums)
        if whole < depth:
            _add_products(height, q, keys, offsets, stride, whole, depth - whole, ahead, sums)
        for row in range(height):
            fours[4 * row + four] = _fold_four(sums + 4 * row, 1)
    for row in range(height):
        parts, scores = fours + 4 * row, fours[4 * row]
        if LANES == 16:
            scores = _fold_four(parts, 4)
        elif LANES == 8:
            scores = _fold(parts[0], parts[1], 4)
        store(y.start + row * y.row_stride + first, scores)


@inline
def _add_products(
    height: int,
    q: Matrix,
    keys: AnyFloats,
    numbers: tuple[int, int, int, int],
    stride: int,
    k: int,
    lanes: int,
    ahead: int,
    sums: Vectors,
) -> None:
    for i in range(4):
        source = keys + numbers[i] * stride + k
        prefetch(Bytes(source) + ahead)
        key = load(source, lanes)
        for row in range(height):
            query = load(q.start + row * q.row_stride + k, lanes)
            sums[4 * row + i] = fma(query, key, sums[4 * row + i])


@inline
def _fold_four(sums: Vectors, bit: int) -> Vector:
    return _fold(_fold(sums[0], sums[1], bit), _fold(sums[2], sums[3], bit), 2 * bit)


@inline
def _fold(low: Vector, high: Vector, bit: int) -> Vector:
    """Add the lanes whose numbers differ in `bit`: those of `high` where it is set, else `low`'s.

    Folding `LANES` vectors into one by each bit in turn leaves the total of vector `i` in lane `i`.
    """
    bits = Floats(stack(1))
    for i in range(LANES):
        bits[i] = i & bit
    upper = load(bits) > 0
    return select(upper, high, low) + swap_lanes(select(upper, low, high), bit)


@inline
def _add_values(
    height: int,
    vectors: int,
    weights: Matrix,
    values: AnyFloats,
    walk: _Walk,
    width: int,
    y: Floats,
    y_stride: int,
) -> None:
    stride, count, _, ahead = walk
    sums = stack(_SUMS)
    for i in range(vectors * height):
        sums[i] = splat(0.0)
    for k in range(count):
        for i in range(vectors):
            source = values + k * stride + i * LANES
            prefetch(Bytes(source) + ahead)
            value = load(source, width - i * LANES)
            for row in range(height):
                weight = weights.start[row * weights.row_stride + k]
                sums[vectors * row + i] = fma(weight, value, sums[vectors * row + i])
    for row in range(height):
        for i in range(vectors):
            at, left = y + row * y_stride + i * LANES, width - i * LANES
            store(at, load(at, left) + sums[vectors * row + i], left)


@inline
def row_at(x: Matrix, row: int) -> Floats:
    return x.start + row * x.row_stride


@inline
def scalar_exp(x: float) -> float:
    return lane(exp_of_negative(splat(x)), 0)


@inline
def clear(x: Floats, count: int) -> None:
    for at in range(0, count, LANES):
        store(x + at, splat(0.0), count - at)


@inline
def add_scaled(x: Floats, factor: float, y: Floats, count: int, adds: bool) -> None:
    for at in range(0, count, LANES):
        value = load(x + at, count - at) * factor
        store(y + at, value + load(y + at, count - at) if adds else value, count - at)


@inline
def cap_scores(x: Floats, count: int, cap: float) -> None:
    for at in range(0, count, LANES):
        store(x + at, tanh(load(x + at, count - at) / cap) * cap, count - at)

"""Winograd's transforms along one axis. A tile takes each twice: down, then across.

They evaluate polynomials at 0, 1, -1 and infinity, and for a side of 4 at 2 and -2 as well.
"""

from flowrt_kernels.simd.compiler.kernel import inline
from flowrt_kernels.simd.compiler.language import Floats, Vector, Vectors, load, store


@inline
def filter_transform(side: int, a: Vector, b: Vector, c: Vector, target: Floats, step: int) -> None:
    """Three taps to `side + 2` values."""
    if side == 2:
        store(target, a)
        store(target + step, (a + c + b) * 0.5)
        store(target + 2 * step, (a + c - b) * 0.5)
    else:
        store(target, a * 0.25)
        store(target + step, (a + c + b) / -6.0)
        store(target + 2 * step, (a + c - b) / -6.0)
        store(target + 3 * step, (a + 4.0 * c + 2.0 * b) / 24.0)
        store(target + 4 * step, (a + 4.0 * c - 2.0 * b) / 24.0)
    store(target + (side + 1) * step, c)


@inline
def input_transform(side: int, d: Vectors, target: Floats, step: int) -> None:
    """`side + 2` cells to as many values."""
    d0, d1, d2, d3 = d[0], d[1], d[2], d[3]
    if side == 2:
        store(target, d0 - d2)
        store(target + step, d1 + d2)
        store(target + 2 * step, d2 - d1)
        store(target + 3 * step, d3 - d1)
        return
    d4, d5 = d[4], d[5]
    even_at_1, odd_at_1 = d4 - 4.0 * d2, d3 - 4.0 * d1
    even_at_2, odd_at_2 = d4 - d2, d3 - d1
    store(target, 4.0 * (d0 - d2) + even_at_2)
    store(target + step, even_at_1 + odd_at_1)
    store(target + 2 * step, even_at_1 - odd_at_1)
    store(target + 3 * step, even_at_2 + 2.0 * odd_at_2)
    store(target + 4 * step, even_at_2 - 2.0 * odd_at_2)
    store(target + 5 * step, d5 - d3 - 4.0 * odd_at_2)


@inline
def output_transform(side: int, source: Floats, step: int, results: Vectors, gap: int) -> None:
    """`side + 2` products to `side` results."""
    first, last = load(source), load(source + (side + 1) * step)
    m1, m2 = load(source + step), load(source + 2 * step)
    even_at_1, odd_at_1 = m1 + m2, m1 - m2
    if side == 2:
        results[0] = first + even_at_1
        results[gap] = odd_at_1 + last
        return
    m3, m4 = load(source + 3 * step), load(source + 4 * step)
    even_at_2, odd_at_2 = m3 + m4, m3 - m4
    results[0] = first + even_at_1 + even_at_2
    results[gap] = odd_at_1 + 2.0 * odd_at_2
    results[2 * gap] = even_at_1 + 4.0 * even_at_2
    results[3 * gap] = odd_at_1 + 8.0 * odd_at_2 + last

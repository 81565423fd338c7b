"""Sine, cosine and arctangent of a pair of vectors, within a few units in the last place.

That holds at any angle: a vocoder's phases run into the millions.
"""

import math

import numpy as np

from flowrt_kernels.simd.compiler.kernel import inline, noinline
from flowrt_kernels.simd.compiler.language import (
    LANES,
    Floats,
    Vector,
    copysign,
    equal,
    rint,
    select,
    stack,
    total,
)
from flowrt_kernels.simd.kernels.pointwise.functions import load_pair, store_pair

# Pi in parts, of which the first three have so few bits that their products with a count of
# half turns are exact, for an angle up to `_LARGE`.
_PI = 3.140625, 0.0009670257568359375, 6.2771141529083251953e-07, 1.2154201256553420762e-10
_LARGE = 8192.0

# 1 / (2 pi) in parts of 28 bits, whose products with any float32 are exact in float64.
_DIGITS = 0x28BE60D, 0xB939105, 0x4A7F09D, 0x5F47D4D, 0x377036D, 0x8A5664F, 0x10E4107
_TURNS = tuple(digits * 2.0 ** (-28 * place) for place, digits in enumerate(_DIGITS, 1))


@inline
def sine(x: Vector, lead: float) -> Vector:
    """`sin(x + lead * pi)`. A `lead` of 0.5 gives the cosine."""
    whole = rint(x * (1 / math.pi) + lead)
    n = whole - lead
    r = x - n * _PI[0] - n * _PI[1] - n * _PI[2] - n * _PI[3]
    r = select(equal(rint(whole * 0.5), whole * 0.5), r, -r)
    large = abs(x) > _LARGE
    if total(select(large, 1.0, 0.0)) > 0:
        angles = Floats(stack(2))
        store_pair(angles, x)
        _reduce_exactly(angles, lead)
        r = select(large, load_pair(angles), r)
    s = r * r
    p = ((2.60831598e-6 * s - 1.98106907e-4) * s + 8.33307859e-3) * s - 0.166666597
    return select(equal(n, 0.0) & (s < 1e-8), x, r * s * p + r)  # This keeps the sign of zero.


@noinline
def _reduce_exactly(angles: Floats, lead: float) -> None:
    """Replace each by the angle within a quarter turn of zero that has the same `sine`."""
    for i in range(2 * LANES):
        turns = 0.5 * lead
        for part in _TURNS:
            product = angles[i] * part
            turns += product - np.rint(product)
            turns -= np.rint(turns)
        mirrored = (0.5 if turns > 0 else -0.5) - turns
        angles[i] = 2 * math.pi * (mirrored if abs(turns) > 0.25 else turns)


@inline
def arctangent(x: Vector) -> Vector:
    size = abs(x)
    steep, middling = size > 2.414213562373095, size > 0.4142135623730950
    above = select(steep, -1.0, select(middling, size - 1.0, size))
    r = above / select(steep, size, select(middling, size + 1.0, 1.0))
    s = r * r
    p = ((8.05374449e-2 * s - 0.138776856) * s + 0.199777106) * s - 0.333329492
    start = select(steep, math.pi / 2, select(middling, math.pi / 4, 0.0))
    return copysign(start + (r * s * p + r), x)

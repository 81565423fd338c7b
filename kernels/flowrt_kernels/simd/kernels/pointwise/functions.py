"""Transcendental functions of vectors, within a few units in the last place. NaN comes through.

The coefficients are minimax fits. Each function is one long chain of dependent steps, so give it
a pair of vectors where speed matters.
"""

import math

from flowrt_kernels.simd.compiler.kernel import inline
from flowrt_kernels.simd.compiler.language import (
    LANES,
    Floats,
    Vector,
    at_least,
    at_most,
    bit_field,
    copysign,
    equal,
    fraction,
    high_half,
    load,
    low_half,
    pair,
    power_of_two,
    rint,
    scale_down,
    select,
    store,
)

LOG2_E = 1.4426950408889634

# The high part has so few bits that its product with an exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = 0.6931471805599453 - _LN2_HIGH


@inline
def load_pair(source: Floats, count: int = 2 * LANES, fill: float = 0.0) -> Vector:
    return pair(load(source, count, fill), load(source + LANES, count - LANES, fill))


@inline
def store_pair(target: Floats, both: Vector, count: int = 2 * LANES) -> None:
    store(target, low_half(both), count)
    store(target + LANES, high_half(both), count - LANES)


@inline
def _exp_remainder(x: Vector, n: Vector) -> Vector:
    """`exp(x) / 2**n`, where `n` is the whole number nearest to `x / ln 2`."""
    r = x - n * _LN2_HIGH - n * _LN2_LOW
    p = (((0.00138146471 * r + 0.0083687285) * r + 0.0416683883) * r + 0.166665205) * r
    return ((p + 0.499999934) * r + 1.0) * r + 1.0


@inline
def exp(x: Vector) -> Vector:
    x = at_most(at_least(x, -104.0), 89.0)
    n = rint(x * LOG2_E)
    half = rint(n * 0.5)  # Two factors reach the subnormals and overflow where they should.
    return _exp_remainder(x, n) * power_of_two(half) * power_of_two(n - half)


@inline
def exp_of_negative(x: Vector) -> Vector:
    """A quicker `exp` for `x <= 0`. It is zero below -87.7."""
    x = at_least(x, -88.0)
    n = rint(x * LOG2_E)
    return _exp_remainder(x, n) * power_of_two(n)


@inline
def exp2_of_negative(x: Vector) -> Vector:
    """`2 ** x` for `x <= 0`, the quickest of the three. It is zero below -126."""
    f = fraction(x)
    p = (((0.0018671302 * f + 0.00901702995) * f + 0.0557999135) * f + 0.24016445) * f
    return scale_down((p + 0.693151312) * f + 1.0, x)


@inline
def sigmoid(x: Vector) -> Vector:
    e = exp_of_negative(-abs(x))
    return select(x < 0.0, e, 1.0) / (1.0 + e)


@inline
def tanh(x: Vector) -> Vector:
    s = x * x
    p = (((-0.00628227227 * s + 0.0210776277) * s - 0.0538538291) * s + 0.133326014) * s
    near_zero = ((p - 0.33333318) * s + 1.0) * x
    e = exp_of_negative(-2.0 * abs(x))
    return select(abs(x) < 0.55, near_zero, copysign((1.0 - e) / (1.0 + e), x))


@inline
def _normal_tail(z: Vector) -> Vector:
    """The chance that a standard normal exceeds `z >= 0`, within 1e-7.

    Its logarithm is nearly a parabola. The fit is over [0, 6], and only falls beyond that.
    """
    p = (((-1.69346125e-6 * z + 2.60727832e-5) * z - 1.25346504e-4) * z - 2.76234672e-4) * z
    p = ((((p + 0.00723238073) * z - 0.0526015198) * z - 0.459178368) * z - 1.15110793) * z
    return exp2_of_negative(p - 1.0)


@inline
def erf(x: Vector) -> Vector:
    s = x * x
    p = (((-0.0005631221 * s + 0.00491750684) * s - 0.0267112773) * s + 0.112801791) * s
    near_zero = ((p - 0.376123261) * s + 1.12837912) * x
    far = 1.0 - 2.0 * _normal_tail(abs(x) * 1.4142135623730951)
    return select(abs(x) < 1.0, near_zero, copysign(far, x))


@inline
def gelu(x: Vector) -> Vector:
    tail = _normal_tail(abs(x))
    return x * select(x < 0.0, tail, 1.0 - tail)


@inline
def gated(x: Vector, gate: Vector) -> Vector:
    """`x * sigmoid(gate)`, within `2e-7 * abs(x)`."""
    e = exp2_of_negative(abs(gate) * -LOG2_E)
    return x * (select(gate < 0.0, e, 1.0) / (1.0 + e))


@inline
def gelu_tanh(x: Vector) -> Vector:
    """The tanh approximation, through `(1 + tanh(u)) / 2 = sigmoid(2 * u)`."""
    return gated(x, x * (1.5957691216057308 + 0.07135481627260025 * x * x))


@inline
def _twice_atanh(s: Vector) -> Vector:
    """`log((1 + s) / (1 - s))` for `|s| <= 1/3`."""
    q = s * s
    p = (((2 / 13 * q + 2 / 11) * q + 2 / 9) * q + 2 / 7) * q
    return (((p + 2 / 5) * q + 2 / 3) * q + 2.0) * s


@inline
def log(x: Vector) -> Vector:
    tiny = x < 2.0**-126
    normal = select(tiny, x * 2.0**24, x)
    mantissa = bit_field(normal, 0, 23) * 2.0**-23 + 1.0
    exponent = bit_field(normal, 23, 8) - select(tiny, 151.0, 127.0)
    large = mantissa > 1.4142135
    mantissa, exponent = select(large, mantissa * 0.5, mantissa), exponent + select(large, 1.0, 0.0)
    near_one = _twice_atanh((mantissa - 1.0) / (mantissa + 1.0))
    finite = exponent * _LN2_HIGH + (exponent * _LN2_LOW + near_one)
    outside = select(equal(x, 0.0), -math.inf, math.nan)
    return select(x > 0.0, select(x < math.inf, finite, x), outside)


@inline
def log1p(x: Vector) -> Vector:
    """For `x >= 0`."""
    return select(x < 1.0, _twice_atanh(x / (2.0 + x)), log(1.0 + x))


@inline
def softplus(x: Vector) -> Vector:
    e = exp(-abs(x))
    return at_least(x, 0.0) + _twice_atanh(e / (2.0 + e))


@inline
def mish(x: Vector) -> Vector:
    e = exp(at_most(x, 20.0))
    rise = e * (e + 2.0)
    return x * (rise / (rise + 2.0))


@inline
def expm1_of_negative(x: Vector) -> Vector:
    t = tanh(0.5 * x)
    return 2.0 * t / (1.0 - t)

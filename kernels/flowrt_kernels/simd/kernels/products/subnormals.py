"""Weight decay leaves some weights below 1e-38, where x86 multiplies a hundred times slower."""

import math

import numpy as np

from flowrt_kernels.dtypes import FLOAT32, Array
from flowrt_kernels.simd.compiler.kernel import kernel
from flowrt_kernels.simd.compiler.language import (
    LANES,
    Floats,
    at_least,
    largest,
    load,
    select,
    splat,
)
from flowrt_kernels.simd.runtime.tape import Tape

_LEAST_NORMAL = 2.0**-126
# Beside a weight this large, a subnormal one is lost in rounding many times over.
_DWARFING = 2.0**-60


def without_subnormals(weights: Array) -> Array:
    """The weights, with zeros for subnormal ones, unless all of them are that kind of size."""
    found = np.zeros(2, FLOAT32)
    tape = Tape()
    tape.call(_scan, 1, tape.constant(weights), weights.size, tape.constant(found), work=0)
    tape.finish([]).run([])
    subnormal, greatest = found
    if subnormal == 0 or not _DWARFING <= greatest < math.inf:
        return weights
    return np.where(np.abs(weights) < _LEAST_NORMAL, np.float32(0), weights)


@kernel
def _scan(lo: int, hi: int, thread: int, x: Floats, size: int, found: Floats) -> None:
    """The greatest subnormal magnitude, and the greatest of all."""
    subnormal = greatest = splat(0.0)
    for at in range(0, size, LANES):
        magnitude = abs(load(x + at, size - at))
        subnormal = at_least(subnormal, select(magnitude < _LEAST_NORMAL, magnitude, 0.0))
        greatest = at_least(greatest, magnitude)
    found[0], found[1] = largest(subnormal), largest(greatest)

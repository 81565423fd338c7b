"""Weights are kept in 16 bits wherever that loses nothing, and widened as kernels read them.

That covers float16 models, and float32 files that were made from 16-bit checkpoints. Products and
sums stay in float32, so the results are the same to the bit.
"""

from collections.abc import Sequence

from flowrt_kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array, DType
from flowrt_kernels.simd.compiler.kernel import inline, routine
from flowrt_kernels.simd.compiler.language import (
    LANES,
    AnyFloats,
    BFloat16s,
    Float16s,
    Floats,
    equal,
    load,
    select,
    splat,
    store,
    total,
)
from flowrt_kernels.simd.runtime import memory
from flowrt_kernels.simd.runtime.recording import address_of_data

# Fewer weights than this stay in cache, and are not worth a kernel of their own.
LEAST_NARROWED = 2**14
# The search for a weight that does not fit stops after this many, which is at once for most models.
_RUN = 1024


def narrowest(
    weights: Array, dtypes: Sequence[DType] = (FLOAT16, BFLOAT16), least: int = LEAST_NARROWED
) -> Array:
    """The same float32 numbers in a 16-bit type if one holds them all, or else `weights` itself."""
    if weights.size >= least and weights.flags.c_contiguous and weights.dtype == FLOAT32:
        for dtype in dtypes:
            narrow = memory.aligned(weights.size, dtype)
            ends = address_of_data(weights), address_of_data(narrow)
            if _narrow.call(*ends, weights.size, dtype == FLOAT16):
                return narrow.reshape(weights.shape)
    return weights


@routine
def _narrow(source: int, target: int, count: int, is_float16: int) -> bool:
    if is_float16:
        return _copy_if_exact(Floats(source), Float16s(target), count)
    return _copy_if_exact(Floats(source), BFloat16s(target), count)


@inline
def _copy_if_exact(source: Floats, target: AnyFloats, count: int) -> bool:
    for first in range(0, count, _RUN):
        changed = splat(0.0)
        for at in range(first, min(first + _RUN, count), LANES):
            x = load(source + at, count - at)
            store(target + at, x, count - at)
            changed = select(equal(x, load(target + at, count - at)), changed, 1.0)
        if total(changed) > 0:
            return False
    return True

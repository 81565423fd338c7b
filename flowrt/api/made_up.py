"""Values for an input that nobody has given, so that a model can be timed or warmed up."""

import math

import numpy as np

from flowrt.errors import InvalidArgument
from flowrt_kernels.dtypes import STRING, Array, DType

_MOST_ELEMENTS = 2**48


def make_up(dtype: DType | None, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    if math.prod(shape) > _MOST_ELEMENTS:
        raise InvalidArgument(f"an input of shape {list(shape)} is too large to make up")
    if dtype == STRING:
        return np.full(shape, "text", STRING)
    if dtype is not None and dtype.kind in "biu":
        # Ones are valid as token ids, as masks and as most indices.
        return np.ones(shape, dtype)
    return np.asarray(random.standard_normal(shape), dtype)

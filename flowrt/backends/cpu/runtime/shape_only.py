"""Arrays with a shape and no data, on which NumPy kernels can work out shapes at no cost."""

import numpy as np

from flowrt_kernels.dtypes import Array

_NO_BYTES = np.dtype([])


def shape_only_array(shape: tuple[int, ...]) -> Array:
    return np.empty(shape, _NO_BYTES)

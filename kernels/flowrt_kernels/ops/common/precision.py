"""Floats narrower than float32 are computed in float32 and rounded once, at the end."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np

from flowrt_kernels.dtypes import FLOAT32, Array, DType, from_code

_Kernel = TypeVar("_Kernel", bound=Callable[..., Any])

NARROW_FLOATS: frozenset[DType] = frozenset(
    map(from_code, (10, 16, 17, 18, 19, 20, 23, 24, 27, 28))
)


def is_float(dtype: DType) -> bool:
    """NumPy's `kind` does not say so for bfloat16 and most of the smaller ones."""
    return dtype.kind == "f" or dtype in NARROW_FLOATS


def widen(x: Array) -> Array:
    """`x` itself, or in float32 if it is a narrower float."""
    return x.astype(FLOAT32) if x.dtype in NARROW_FLOATS else x


def narrow(result: Array | np.generic, dtype: DType) -> Array:
    """`result` as an array of `dtype`, also where NumPy has made a scalar of it."""
    return np.asarray(result).astype(dtype, copy=False)


def widened(kernel: _Kernel) -> _Kernel:
    """Decorate a kernel whose outputs all have the type of its first input.

    It receives narrow floats as float32, and may return scalars or any dtype.
    """

    @wraps(kernel)
    def run(first: Array, /, *rest: Array | None, **attributes: Any) -> Any:
        others = [None if x is None else widen(x) for x in rest] if rest else rest
        result = kernel(widen(first), *others, **attributes)
        if type(result) is tuple:
            return tuple(None if r is None else narrow(r, first.dtype) for r in result)
        return narrow(result, first.dtype)

    return cast("_Kernel", run)

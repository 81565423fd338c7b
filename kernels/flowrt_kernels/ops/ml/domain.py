"""What the `ai.onnx.ml` operators have in common: rows of features, and lists as attributes."""

from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from flowrt_kernels import sizes
from flowrt_kernels.dtypes import FLOAT32, INT64, STRING, Array, DType
from flowrt_kernels.registry import op
from flowrt_kernels.sizes import Dim
from flowrt_kernels.specs import Spec

Floats: TypeAlias = Sequence[float]
Ints: TypeAlias = Sequence[int]
Strings: TypeAlias = Sequence[str]

FLOAT64: DType = np.dtype(np.float64)

ml_op = partial(op, domain="ai.onnx.ml")
prepared_ml_op = partial(op, domain="ai.onnx.ml", prepared=True)

_DTYPE_BY_SUFFIX = {"strings": STRING, "int64s": INT64, "ints": INT64, "floats": FLOAT32}


def working_dtype(dtype: DType) -> DType:
    """Doubles are computed as doubles, and every other number as float32."""
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def as_floats(x: Array) -> Array:
    return x.astype(working_dtype(x.dtype), copy=False)


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """Rows and features. A vector is one row."""
    if len(shape) not in (1, 2):
        raise ValueError(f"the input must be [rows, features] or one row, got rank {len(shape)}")
    return shape[0] if len(shape) == 2 else 1, shape[-1]


def as_matrix(x: Array, features: int | None = None) -> Array:
    rows, width = matrix_shape(x.shape)
    if features is not None and width != features:
        raise ValueError(f"the model takes {features} features, got {width}")
    return as_floats(x).reshape(rows, width)


def row_count(x: Spec) -> Dim:
    if x.shape is None:
        return sizes.unknown()
    return x.shape[0] if len(x.shape) > 1 else 1


def one_list(**lists: Sequence[object] | Array | None) -> Array:
    """The only one of these attributes that is given, with the type that its name states."""
    given = {name: items for name, items in lists.items() if items is not None}
    if len(given) > 1:
        given = {name: items for name, items in given.items() if np.size(np.asarray(items))}
    if len(given) != 1:
        raise ValueError(f"it needs exactly one of {', '.join(lists)}, got {len(given)}")
    ((name, items),) = given.items()
    return np.ravel(np.asarray(items, _DTYPE_BY_SUFFIX.get(name.rpartition("_")[2])))


def sized(name: str, items: Sequence[object] | Array, count: int, dtype: DTypeLike) -> Array:
    """An attribute as a vector, which must have `count` items."""
    array = np.ravel(np.asarray(items, dtype))
    if array.size != count:
        raise ValueError(f"{name} must have {count} items, got {array.size}")
    return array


def split_rows(name: str, items: Floats, rows: int) -> Array:
    """An attribute as a float32 matrix."""
    if rows < 1 or not items or len(items) % rows:
        raise ValueError(f"{name} must divide into {rows} equal rows, got {len(items)} items")
    return np.array(items, FLOAT32).reshape(rows, -1)

"""Numeric preprocessing: scale, fill in, pick and join columns."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from flowrt_kernels import sizes
from flowrt_kernels.dtypes import FLOAT32, Array
from flowrt_kernels.ops.common.operands import require_choice
from flowrt_kernels.ops.common.row_rules import before_last, first_input, leading, rank_of
from flowrt_kernels.ops.common.shape_rules import like_input, like_input_as
from flowrt_kernels.ops.common.summation import unit_vectors
from flowrt_kernels.ops.ml.domain import (
    Floats,
    Ints,
    as_floats,
    as_matrix,
    ml_op,
    one_list,
    prepared_ml_op,
    row_count,
)
from flowrt_kernels.registry import BatchAxis, Call
from flowrt_kernels.specs import Spec


def _per_feature(name: str, values: Array, x: Array) -> Array:
    """One value for all features, or one for each, ready to broadcast against `x`."""
    if values.size == 1:
        return values.reshape(())
    if values.shape != x.shape[-1:]:
        raise ValueError(f"{name} must have one item, or one for each feature, got {values.size}")
    return values


@prepared_ml_op("Scaler", infer=like_input_as(FLOAT32), rows=before_last)
def scaler(
    _: Array | None, /, *, offset: Floats = (), scale: Floats = ()
) -> Callable[[Array], Array]:
    offsets, scales = np.array(offset or [0], FLOAT32), np.array(scale or [1], FLOAT32)

    def run(x: Array) -> Array:
        centered = as_floats(x) - _per_feature("offset", offsets, x)
        return np.asarray(centered * _per_feature("scale", scales, x), FLOAT32)

    return run


@ml_op("Normalizer", infer=like_input_as(FLOAT32), rows=before_last)
def normalizer(x: Array, /, *, norm: str = "MAX") -> Array:
    require_choice("norm", norm, ("MAX", "L1", "L2"))
    rows = as_matrix(x)
    if norm == "MAX":
        peaks = rows.max(1, keepdims=True, initial=-np.inf)
        y = rows / np.where(peaks == 0, 1, peaks)
    else:
        y = unit_vectors(rows, (1,), 1 if norm == "L1" else 2)
    return np.asarray(y, FLOAT32).reshape(x.shape)


@ml_op("Binarizer", infer=like_input, rows=first_input, kind="elementwise")
def binarizer(x: Array, /, *, threshold: float = 0.0) -> Array:
    return np.asarray(x > threshold, x.dtype)


@prepared_ml_op("Imputer", infer=like_input, rows=before_last)
def imputer(
    _: Array | None,
    /,
    *,
    imputed_value_floats: Floats | None = None,
    imputed_value_int64s: Ints | None = None,
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Callable[[Array], Array]:
    values = one_list(
        imputed_value_floats=imputed_value_floats, imputed_value_int64s=imputed_value_int64s
    )
    replaced = replaced_value_float if values.dtype == FLOAT32 else replaced_value_int64

    def run(x: Array) -> Array:
        fill = _per_feature("the imputed values", values, x).astype(x.dtype, copy=False)
        if x.dtype.kind != values.dtype.kind or (x.dtype.kind == "i" and (fill != values).any()):
            raise ValueError(f"the imputed values, of type {values.dtype}, do not fit {x.dtype}")
        return np.where(np.isnan(x) if np.isnan(replaced) else x == replaced, fill, x)

    return run


def _infer_extractor(call: Call) -> Spec:
    x, count = call[0], call[1].size
    if not x.shape:
        return Spec(x.dtype)
    return Spec(x.dtype, (*(x.shape[:-1] or (1,)), sizes.unknown() if count is None else count))


def _extractor_rows(call: Call) -> Iterator[BatchAxis]:
    yield from before_last(call)
    last = max(rank_of(call), 2) - 1
    yield from (BatchAxis({1: axis}, last) for axis in range(rank_of(call, 1)))


@ml_op("ArrayFeatureExtractor", infer=_infer_extractor, rows=_extractor_rows)
def array_feature_extractor(x: Array, indices: Array, /) -> Array:
    """The indices are flattened, and a vector gives a matrix of one row."""
    if not x.ndim:
        raise ValueError("the input must have at least one axis")
    outside = indices[(indices < 0) | (indices >= x.shape[-1])]
    if outside.size:
        raise IndexError(f"index {outside[0]} is out of range for {x.shape[-1]} features")
    return np.atleast_2d(x).take(indices.ravel(), axis=-1)


def _infer_vectorizer(call: Call) -> Spec:
    return Spec(FLOAT32, (row_count(call[0]), sum(_widths(call.attributes["inputdimensions"]))))


def _widths(inputdimensions: Ints) -> Ints:
    if min(inputdimensions, default=-1) < 0:
        raise ValueError(f"inputdimensions must list the widths, got {list(inputdimensions)}")
    return inputdimensions


def _vectorizer_rows(call: Call) -> Iterable[BatchAxis]:
    inputs = range(len(call.inputs))
    return leading(*inputs)(call) if all(rank_of(call, index) > 1 for index in inputs) else []


@ml_op("FeatureVectorizer", infer=_infer_vectorizer, rows=_vectorizer_rows)
def feature_vectorizer(*inputs: Array, inputdimensions: Ints) -> Array:
    """Each input is cut to its stated width, or padded to it with zeros."""
    if len(inputs) != len(_widths(inputdimensions)):
        raise ValueError(f"it has {len(inputs)} inputs, but {len(inputdimensions)} inputdimensions")
    parts = [np.atleast_2d(x) for x in inputs]
    rows, start = len(parts[0]), 0
    result = np.zeros((rows, sum(inputdimensions)), FLOAT32)
    for part, width in zip(parts, inputdimensions, strict=True):
        if len(part) != rows:
            raise ValueError(f"all inputs must have {rows} rows, got {len(part)}")
        kept = part.reshape(rows, part.size // max(rows, 1))[:, :width]
        result[:, start : start + kept.shape[1]] = kept
        start += width
    return result

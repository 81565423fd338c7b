"""Operators that turn maps into tensors, and tensors into maps."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from flowrt_kernels import sizes
from flowrt_kernels.dtypes import FLOAT32, INT64, STRING, Array, DType, to_code
from flowrt_kernels.ops.common.operands import require_choice
from flowrt_kernels.ops.common.row_rules import before_last
from flowrt_kernels.ops.ml.domain import Ints, Strings, as_matrix, ml_op, one_list, prepared_ml_op
from flowrt_kernels.registry import Call, require_operator
from flowrt_kernels.specs import Spec, TypedMap

_CAST_TYPES = {"TO_FLOAT": FLOAT32, "TO_INT64": INT64, "TO_STRING": STRING}


def _value_dtype(x: Mapping[Any, Any]) -> DType:
    if isinstance(x, TypedMap):
        return x.dtype
    sample = next(iter(x.values()), 0.0)
    return STRING if isinstance(sample, str) else INT64 if isinstance(sample, int) else FLOAT32


def _blank_row(width: int, dtype: DType, blank_text: str) -> Array:
    return np.full((1, width), blank_text if dtype == STRING else 0, dtype)


def _infer_zip_map(call: Call) -> Spec:
    names = "classlabels_int64s", "classlabels_strings"
    keys = one_list(**{name: call.attributes[name] for name in names})
    each = Spec(kind="map", key=keys.dtype, element=Spec(FLOAT32, ()))
    return Spec(kind="sequence", element=each)


@prepared_ml_op("ZipMap", infer=_infer_zip_map, rows=before_last)
def zip_map(
    _: Array | None,
    /,
    *,
    classlabels_int64s: Ints | None = None,
    classlabels_strings: Strings | None = None,
) -> Callable[[Array], list[dict[Any, float]]]:
    """Each map has its keys in ascending order, which programs written for ONNX Runtime expect."""
    labels = one_list(
        classlabels_int64s=classlabels_int64s, classlabels_strings=classlabels_strings
    )
    order = np.argsort(labels, kind="stable")
    keys = labels[order].tolist()

    def run(x: Array) -> list[dict[Any, float]]:
        rows = as_matrix(x, len(keys)).take(order, axis=1).tolist()
        return [dict(zip(keys, row)) for row in rows]  # noqa: B905 (checked, and a keyword is slow)

    return run


def _infer_dict_vectorizer(call: Call) -> Spec:
    attributes, values = call.attributes, call[0].element or Spec()
    words = attributes["int64_vocabulary"] or attributes["string_vocabulary"]
    return Spec(values.dtype, (1, len(words)))


@prepared_ml_op("DictVectorizer", infer=_infer_dict_vectorizer)
def dict_vectorizer(
    _: Array | None, /, *, int64_vocabulary: Ints = (), string_vocabulary: Strings = ()
) -> Callable[[Mapping[Any, Any]], Array]:
    """A key outside the vocabulary is ignored, as it is in scikit-learn."""
    if bool(int64_vocabulary) == bool(string_vocabulary):
        raise ValueError("it needs exactly one of int64_vocabulary, string_vocabulary")
    words = int64_vocabulary or string_vocabulary
    places: dict[object, list[int]] = {}
    for place, word in enumerate(words):
        places.setdefault(word, []).append(place)

    def run(x: Mapping[Any, Any]) -> Array:
        if x and isinstance(next(iter(x)), str) != bool(string_vocabulary):
            raise ValueError("the map's keys and the vocabulary must have the same type")
        result = _blank_row(len(words), _value_dtype(x), "")
        found = {place: value for key, value in x.items() for place in places.get(key, ())}
        result[0, list(found)] = list(found.values())
        return result

    return run


def _infer_cast_map(call: Call) -> Spec:
    attributes = call.attributes
    require_choice("cast_to", attributes["cast_to"], _CAST_TYPES)
    require_choice("map_form", attributes["map_form"], ("DENSE", "SPARSE"))
    sparse = attributes["map_form"] == "SPARSE"
    if sparse and attributes["max_map"] < 1:
        raise ValueError(f"max_map must be positive, got {attributes['max_map']}")
    width = attributes["max_map"] if sparse else sizes.unknown()
    return Spec(_CAST_TYPES[attributes["cast_to"]], (1, width))


@ml_op("CastMap", infer=_infer_cast_map)
def cast_map(
    x: Mapping[int, Any], /, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> Array:
    """One row of the values: in the order of their keys, or if sparse, at their keys."""
    keys, dtype = sorted(x), _CAST_TYPES[cast_to]
    given = np.array([[x[key] for key in keys]], _value_dtype(x))
    values: Array = require_operator("Cast").kernel(given, to=to_code(dtype))
    if map_form == "DENSE":
        return values
    if keys and not 0 <= keys[0] <= keys[-1] < max_map:
        raise IndexError(f"keys must lie in [0, {max_map - 1}], got {keys[0]} to {keys[-1]}")
    result = _blank_row(max_map, dtype, "0")
    result[:, keys] = values
    return result

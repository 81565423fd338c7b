"""Operators that look each element up in a list of strings or numbers."""

from collections.abc import Callable
from itertools import repeat

import numpy as np

from flowrt_kernels.dtypes import FLOAT32, INT64, STRING, Array, display_name
from flowrt_kernels.ops.common.row_rules import first_input
from flowrt_kernels.ops.ml.domain import Floats, Ints, Strings, one_list, prepared_ml_op, sized
from flowrt_kernels.registry import Call
from flowrt_kernels.specs import Spec

_ABSENT = -1
_VALUE_LISTS = "values_floats", "values_int64s", "values_strings", "values_tensor"


class _Index:
    """Looks up elements in `keys`. NaN matches NaN, and a repeated key gives its last index."""

    def __init__(self, keys: Array) -> None:
        self._dtype = keys.dtype
        if keys.dtype == STRING:
            self._by_text = {key: place for place, key in enumerate(keys.tolist())}
        else:
            self._places = np.argsort(keys, kind="stable")
            self._sorted = keys[self._places]

    def find(self, x: Array) -> Array:
        """A flat array of indices, with `_ABSENT` for an element that is not a key."""
        if x.dtype != self._dtype:
            raise ValueError(
                f"its keys are {display_name(self._dtype)}, but the input is "
                f"{display_name(x.dtype)}; add a Cast"
            )
        x = x.ravel()
        if x.dtype == STRING:
            return np.fromiter(map(self._by_text.get, x.tolist(), repeat(_ABSENT)), INT64, x.size)
        if not self._sorted.size:
            return np.full(x.size, _ABSENT)
        at = self._sorted.searchsorted(x, side="right") - 1
        nearest = self._sorted[at]
        return np.where((nearest == x) | np.isnan(nearest) & np.isnan(x), self._places[at], _ABSENT)


def _translation(keys: Array, values: Array, default: object) -> Callable[[Array], Array]:
    values = sized("the list of values", values, len(keys), values.dtype)
    # The default comes last, which is where `_ABSENT` points.
    table = np.concatenate((values, np.array([default], values.dtype)))
    index = _Index(keys)
    return lambda x: table[index.find(x)].reshape(x.shape)


def _infer_other_type(call: Call) -> Spec:
    dtype = call[0].dtype
    return Spec(None if dtype is None else INT64 if dtype == STRING else STRING, call[0].shape)


@prepared_ml_op("CategoryMapper", infer=_infer_other_type, rows=first_input, kind="elementwise")
def category_mapper(
    _: Array | None,
    /,
    *,
    cats_int64s: Ints = (),
    cats_strings: Strings = (),
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Callable[[Array], Array]:
    texts = np.array(cats_strings, STRING)
    numbers = sized("cats_int64s", cats_int64s, len(texts), INT64)
    to_number = _translation(texts, numbers, default_int64)
    to_text = _translation(numbers, texts, default_string)
    return lambda x: to_number(x) if x.dtype == STRING else to_text(x)


@prepared_ml_op("LabelEncoder", infer=_infer_other_type, rows=first_input, kind="elementwise")
def label_encoder_by_position(
    x: Array | None,
    /,
    *,
    classes_strings: Strings = (),
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Callable[[Array], Array]:
    return category_mapper(
        x,
        cats_int64s=range(len(classes_strings)),
        cats_strings=classes_strings,
        default_int64=default_int64,
        default_string=default_string,
    )


def _infer_label_encoder(call: Call) -> Spec:
    values = one_list(**{name: call.attributes[name] for name in _VALUE_LISTS})
    return Spec(values.dtype, call[0].shape)


@prepared_ml_op(
    "LabelEncoder", since=2, infer=_infer_label_encoder, rows=first_input, kind="elementwise"
)
def label_encoder(
    _: Array | None,
    /,
    *,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: Array | None = None,
    keys_floats: Floats | None = None,
    keys_int64s: Ints | None = None,
    keys_strings: Strings | None = None,
    keys_tensor: Array | None = None,
    values_floats: Floats | None = None,
    values_int64s: Ints | None = None,
    values_strings: Strings | None = None,
    values_tensor: Array | None = None,
) -> Callable[[Array], Array]:
    keys = one_list(
        keys_floats=keys_floats,
        keys_int64s=keys_int64s,
        keys_strings=keys_strings,
        keys_tensor=keys_tensor,
    )
    values = one_list(
        values_floats=values_floats,
        values_int64s=values_int64s,
        values_strings=values_strings,
        values_tensor=values_tensor,
    )
    default = {"O": default_string, "f": default_float}.get(values.dtype.kind, default_int64)
    if default_tensor is not None:
        if default_tensor.dtype != values.dtype or default_tensor.size != 1:
            raise ValueError(
                f"default_tensor must be one {display_name(values.dtype)}, "
                f"got {Spec(default_tensor.dtype, default_tensor.shape)}"
            )
        default = default_tensor.item()
    return _translation(keys, values, default)


def _infer_one_hot(call: Call) -> Spec:
    categories = one_list(**{n: call.attributes[n] for n in ("cats_int64s", "cats_strings")})
    shape = call[0].shape
    return Spec(FLOAT32, None if shape is None else (*shape, len(categories)))


@prepared_ml_op("OneHotEncoder", infer=_infer_one_hot, rows=first_input, kind="elementwise")
def one_hot_encoder(
    _: Array | None,
    /,
    *,
    cats_int64s: Ints | None = None,
    cats_strings: Strings | None = None,
    zeros: int = 1,
) -> Callable[[Array], Array]:
    categories = one_list(cats_int64s=cats_int64s, cats_strings=cats_strings)
    index = _Index(categories)

    def run(x: Array) -> Array:
        places = index.find(x if x.dtype == STRING else x.astype(INT64, copy=False))
        if x.dtype.kind == "f":  # Processors differ in what integer they make of NaN.
            places[~np.isfinite(x.ravel())] = _ABSENT
        known = places != _ABSENT
        if not zeros and not known.all():
            raise ValueError(f"{x.item(known.argmin())!r} is not among its categories")
        result = np.zeros((x.size, len(categories)), FLOAT32)
        result[known, places[known]] = 1
        return result.reshape(*x.shape, len(categories))

    return run

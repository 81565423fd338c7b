"""Convert between Arrow columns and NumPy arrays. A row's axes are nested lists."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from flowrt.errors import InvalidArgument
from flowrt_kernels.dtypes import STRING, Array, DType

JSON = pa.json_()
"""The type of a column whose values have no one Arrow type. It holds their JSON text."""
LABELS, SHAPE, KEPT = b"labels", b"shape", b"flowrt.kept"
"""Keys in a field's metadata. `SHAPE` is a row's, where the field's type does not fix it."""
MISSING = "a value is missing"

_NULL_WORDS = pa.array(pa.csv.ConvertOptions().null_values)
_EXACT_IN_FLOAT64 = 2**53
_MOST_AXES = 32


def is_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_text(kind: Any) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def from_values(values: Any, kind: Any = None) -> Any:
    """A column of Python values. Objects, and values of mixed types, are held as JSON."""
    if kind != JSON:
        with suppress(pa.ArrowException, ValueError, TypeError, OverflowError, RecursionError):
            column = pa.array(values, kind)
            column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
            if kind is not None or _is_plain(column.type):
                return column
    texts = [None if value is None else json.dumps(value, default=_listed) for value in values]
    return pa.array(texts, pa.string()).cast(JSON)


def _is_plain(kind: Any) -> bool:
    for _ in range(_MOST_AXES):
        if not is_list(kind):
            return not pa.types.is_struct(kind)
        kind = kind.value_type
    return False


def _listed(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def common_type(kinds: Iterable[Any]) -> Any:
    """A type that holds the values of all these, or else JSON."""
    distinct = list(dict.fromkeys(kinds))
    if len(distinct) > 1:
        # Arrow does not unify types that hold the same values in different ways.
        if not all(pa.types.is_dictionary(kind) or pa.types.is_null(kind) for kind in distinct):
            distinct = [k.value_type if pa.types.is_dictionary(k) else k for k in distinct]
        distinct = [*map(without_views, distinct)]
    schemas = [pa.schema({"": kind}) for kind in distinct]
    try:
        kind = pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return JSON
    # pandas gives categories an index of 8 bits, which those of all files together may outgrow.
    is_categorical = pa.types.is_dictionary(kind)
    return pa.dictionary(pa.int32(), kind.value_type, kind.ordered) if is_categorical else kind


def without_views(kind: Any) -> Any:
    """A type for the same values that pyarrow can take rows from. Polars gives text as views."""
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, without_views(kind.value_type), kind.ordered)
    if is_list(kind) and (item := without_views(kind.value_type)) != kind.value_type:
        return pa.large_list(item)
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(without_views(field.type)) for field in kind])
    if kind == pa.string_view():
        return pa.large_string()
    return pa.large_binary() if kind == pa.binary_view() else kind


def as_type(column: Any, kind: Any) -> Any:
    """The column in the type that `common_type` gave."""
    if kind is None or column.type == kind:
        return column
    if kind == JSON:
        return from_values(column.to_pylist(), JSON)
    if column.null_count < len(column):
        _check_cast(column.type, kind)
    return column.cast(kind)


def _check_cast(old: Any, new: Any) -> None:
    """Refuse the changes of value that Arrow's safe cast allows."""
    old, new = (k.value_type if pa.types.is_dictionary(k) else k for k in (old, new))
    if pa.types.is_decimal(old) and pa.types.is_floating(new):
        raise ValueError("decimals would be rounded")
    if is_text(old) and not is_text(new):
        raise ValueError("text would become bytes")
    for index in range(old.num_fields):
        field = old.field(index)
        _check_cast(field.type, new.field(field.name if pa.types.is_struct(new) else index).type)


def hides_booleans(column: Any, values: Iterable[Any]) -> bool:
    """Whether Arrow made numbers of `True` or `False`, as it does among floats."""
    kind = column.type
    if not pa.types.is_floating(item_type(kind)):
        return False
    while is_list(kind):
        rows = (row for row in values if isinstance(row, Iterable))
        kind, values = kind.value_type, [*chain.from_iterable(rows)]
    return not {bool, np.bool_}.isdisjoint(map(type, values))


def item_type(kind: Any) -> Any:
    """The type of the values, inside any lists."""
    return item_type(kind.value_type) if is_list(kind) else kind


def _as_float_type(kind: Any) -> Any:
    return pa.list_(_as_float_type(kind.value_type)) if is_list(kind) else pa.float64()


def integers_as_floats(column: Any) -> Any:
    is_whole = pa.types.is_integer(item_type(column.type))
    return column.cast(_as_float_type(column.type), safe=False) if is_whole else column


def has_long_integers(column: Any) -> bool:
    """Whether float64 would round one of its integers."""
    if not pa.types.is_integer(item_type(column.type)):
        return False
    while is_list(column.type):
        column = column.flatten()
    return any(abs(end or 0) > _EXACT_IN_FLOAT64 for end in pc.min_max(column).as_py().values())


def to_python(column: Any) -> list[Any]:
    values: list[Any] = column.to_pylist()
    return [text and json.loads(text) for text in values] if column.type == JSON else values


def copied(column: Any) -> Any:
    """A slice that no longer holds its whole buffer, which pickling would take along."""
    return pa.concat_arrays([column])


def to_numpy(column: Any, dtype: DType | None) -> Array:
    """Text and decimals are parsed if `dtype` is a number. A fault raises ValueError.

    A missing float is NaN, which is how pandas stores NaN.
    """
    kind, numeric = column.type, dtype is not None and dtype != STRING
    if kind == JSON:
        return _from_json(column.storage, dtype)
    if isinstance(kind, pa.FixedShapeTensorType) and not column.null_count:
        return np.asarray(column.to_numpy_ndarray() if len(column) else np.empty((0, *kind.shape)))
    if pa.types.is_dictionary(kind):
        return to_numpy(column.dictionary_decode(), dtype)
    if dtype is not None and numeric and is_text(kind):
        return _parsed(column.cast(pa.large_string()), dtype)
    if dtype is not None and numeric and (pa.types.is_decimal(kind) or pa.types.is_null(kind)):
        # Arrow rounds correctly from text, but not from a decimal.
        return _parsed(column.cast(pa.string()), dtype)
    if column.null_count and not pa.types.is_floating(kind):
        raise ValueError(MISSING)
    if dtype == STRING and pa.types.is_integer(kind):
        column = column.cast(pa.string())
    if not is_list(kind):
        return np.asarray(column.to_numpy(zero_copy_only=False))
    lengths = pc.unique(pc.list_value_length(column)).to_pylist()
    if len(lengths) > 1:
        raise ValueError(
            f"its lists have {lengths[0]} and {lengths[1]} items; pad them to one length"
        )
    items = to_numpy(column.flatten(), dtype)
    length = lengths[0] if lengths else getattr(kind, "list_size", 0)
    return items.reshape(len(column), length, *items.shape[1:])


def _from_json(texts: Any, dtype: DType | None) -> Array:
    try:
        column = from_values([text and json.loads(text) for text in texts.to_pylist()])
    except (ValueError, RecursionError):
        column = None
    if column is None or column.type == JSON:
        raise ValueError(
            f"{reprlib.repr(texts[0].as_py())} is not a value or a list of like values"
        )
    return to_numpy(column, dtype)


def _parsed(text: Any, dtype: DType) -> Array:
    """Numbers, `true` and `false`, or JSON lists. What pyarrow takes for null is missing."""
    is_whole = dtype.kind in "biu"
    exact = pa.uint64() if dtype == np.uint64 else pa.int64() if is_whole else pa.float64()
    for mark in "xX" if is_whole else "":  # Arrow would read 0x10 as 16.
        if len(marked := text.filter(pc.match_substring(text, mark))):
            raise ValueError(f"{reprlib.repr(marked[0].as_py())} is not a number")
    with suppress(pa.ArrowInvalid):
        return to_numpy(text.cast(exact), dtype)
    text = pc.utf8_trim_whitespace(text)
    text = pc.if_else(pc.is_in(text, _NULL_WORDS.cast(text.type)), None, text)
    if is_whole:
        text = pc.replace_substring_regex(text, r"^\+?(-?\d+)(\.0*)?$", r"\1")
    for kind in (exact, pa.float64(), pa.bool_()):
        with suppress(pa.ArrowInvalid):
            parsed = text.cast(kind)
            if is_whole and parsed.null_count:
                raise ValueError(MISSING)
            values = to_numpy(parsed if is_whole else parsed.cast(pa.float64()), dtype)
            if is_whole and kind == pa.float64() and (abs(values) >= _EXACT_IN_FLOAT64).any():
                raise ValueError(f"{dtype} cannot hold {text[0]} exactly")
            return values
    if pc.all(pc.starts_with(text, "[")).as_py():
        return _from_json(text, dtype)
    value = text[0].as_py() or ""
    advice = "; write it with a decimal point and no other marks" if "," in value else ""
    raise ValueError(f"{reprlib.repr(value)} is not a number{advice}")


def to_arrow(values: Array, valid: Array | None = None) -> Any:
    """A column with the array's rows. With `valid`, its other rows are null."""
    if 0 in values.shape[1:] or values.dtype.kind == "c":
        raise InvalidArgument(f"a table cannot hold rows of {values.dtype}{list(values.shape[1:])}")
    flat = values.astype(STRING if values.dtype.kind == "T" else values.dtype.newbyteorder("="))
    column = pa.array(flat.ravel(), pa.string() if flat.dtype == STRING else None)
    for length in reversed(values.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, length)
    if valid is None:
        return column
    if values.ndim > 1:
        # Parquet readers refuse a null where a list of fixed size should be.
        column = column.cast(pa.list_(column.type.value_type))
    return column if valid.all() else column.take(pa.array(np.arange(len(valid)), mask=~valid))


def labels_of(field: Any) -> list[Any] | None:
    text = (field.metadata or {}).get(LABELS)
    return json.loads(text) if text else None


def is_kept(field: Any) -> bool:
    return KEPT in (field.metadata or {})


def to_table(
    arrays: Mapping[str, Array], labels: Mapping[str, Sequence[Any]], valid: Array | None = None
) -> Any:
    """A table of outputs, with the labels of class probabilities in their fields' metadata."""
    fields, columns = [], []
    for name, values in arrays.items():
        metadata = {LABELS: json.dumps(list(labels[name]))} if name in labels else {}
        if valid is not None and values.ndim > 1:
            metadata[SHAPE] = json.dumps(values.shape[1:])
        columns.append(to_arrow(values, valid))
        fields.append(pa.field(name, columns[-1].type, metadata=metadata or None))
    return pa.table(columns, schema=pa.schema(fields))


def check_alike(schema: Any, later: Any) -> None:
    if schema != later:
        was, now = next(pair for pair in zip(schema, later, strict=True) if pair[0] != pair[1])
        raise InvalidArgument(
            f"the rows of {was.name!r} were {was.type} and are now {now.type}; "
            "one column cannot hold both"
        )


def concatenated(tables: Sequence[Any]) -> Any:
    for table in tables:
        check_alike(tables[0].schema, table.schema)
    return pa.concat_tables(tables).combine_chunks()


def spread(table: Any, *, unlabelled: bool) -> Any:
    """Give each class a column, `NAME_LABEL`, and make an output with one value a row plain.

    With `unlabelled`, every other list of outputs is spread too, as `NAME_0`, `NAME_1` and so on.
    """
    fields, columns = [], []
    for field, column in zip(table.schema, table.columns, strict=True):
        shape = [] if is_kept(field) else json.loads((field.metadata or {}).get(SHAPE, "null"))
        if shape is None:
            shape, kind = [], field.type
            while isinstance(kind, pa.FixedSizeListType):
                shape, kind = [*shape, kind.list_size], kind.value_type
        labels, size = labels_of(field), int(np.prod(shape))
        if not shape or not (labels or unlabelled or size == 1):
            fields.append(field)
            columns.append(column)
            continue
        items = column.combine_chunks()
        valid = items.is_valid().to_numpy(zero_copy_only=False)
        for _ in shape:
            items = items.flatten()
        firsts = pa.array((valid.cumsum() - 1) * size, mask=~valid)
        ends = labels or ["_".join(map(str, index)) for index in np.ndindex(*shape)]
        for number, end in enumerate(ends):
            name = f"{field.name}_{end}" if labels or size > 1 else field.name
            fields.append(pa.field(name, items.type))
            columns.append(items.take(pc.add(firsts, number)))
    names = [field.name for field in fields]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise InvalidArgument(f"two columns of the results would be named {twice!r}")
    return pa.table(columns, schema=pa.schema(fields))

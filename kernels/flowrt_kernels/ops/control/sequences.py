"""Sequences, which are lists of tensors, and optionals, which are their content or None."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from flowrt_kernels import sizes
from flowrt_kernels.dtypes import BOOL, INT64, Array, from_code
from flowrt_kernels.ops.common.operands import fixed, integers, replaced, scalar
from flowrt_kernels.ops.common.shape_rules import normalize_axis
from flowrt_kernels.ops.control.alternatives import either, element_of, sequence_of, type_only
from flowrt_kernels.ops.tensor.slicing import concat, cut
from flowrt_kernels.registry import Body, Call, op
from flowrt_kernels.sizes import Dim
from flowrt_kernels.specs import Spec, Value, describe


def _infer_empty(call: Call) -> Spec:
    return sequence_of(Spec(from_code(call.attributes["dtype"])))


@op("SequenceEmpty", since=11, infer=_infer_empty)
def sequence_empty(*, dtype: int = 1) -> list[Array]:
    return []


def _infer_construct(call: Call) -> Spec:
    return sequence_of(reduce(either, (call[i] for i in range(1, len(call.inputs))), call[0]))


@op("SequenceConstruct", since=11, infer=_infer_construct)
def sequence_construct(first: Array, /, *rest: Array) -> list[Array]:
    for tensor in rest:
        _require_same_type(first, tensor)
    return [first, *rest]


@op("SequenceLength", since=11, infer=lambda call: Spec(INT64, ()))
def sequence_length(sequence: list[Array], /) -> Array:
    return np.array(len(sequence), INT64)


@op("SequenceAt", since=11, infer=lambda call: element_of(call[0]))
def sequence_at(sequence: list[Array], position: Array, /) -> Array:
    return sequence[_position(position, len(sequence), last=len(sequence) - 1)]


def _infer_insert(call: Call) -> Spec:
    return sequence_of(either(element_of(call[0]), call[1]))


@op("SequenceInsert", since=11, infer=_infer_insert)
def sequence_insert(
    sequence: list[Array], tensor: Array, position: Array | None = None, /
) -> list[Array]:
    if sequence:
        _require_same_type(sequence[0], tensor)
    index = _position(position, len(sequence), last=len(sequence))
    return [*sequence[:index], tensor, *sequence[index:]]


@op("SequenceErase", since=11, infer=lambda call: call[0])
def sequence_erase(sequence: list[Array], position: Array | None = None, /) -> list[Array]:
    return list(replaced(sequence, _position(position, len(sequence), last=len(sequence) - 1)))


def _position(position: Array | None, length: int, last: int) -> int:
    index: int = last if position is None else scalar(position, "the position")
    if not -length <= index <= last:
        raise IndexError(f"position {index} is out of range for a sequence of {length}")
    return index + length if index < 0 else index


def _require_same_type(first: Array, other: Array) -> None:
    if first.dtype != other.dtype:
        raise ValueError(f"a sequence holds one type, got {describe(first)} and {describe(other)}")


def _infer_split(call: Call) -> Spec:
    x, split = call[0], call.optional(1)
    if x.shape is None:
        return sequence_of(x)
    axis = normalize_axis(call.attributes["axis"], len(x.shape))
    kept: Sequence[Dim] = [1] if call.attributes["keepdims"] else []
    if split is not None:
        lengths = fixed(split.dims) or [0]
        whole_parts = split.rank == 1 or (lengths[0] > 0 and x.shape[axis] % lengths[0] == 0)
        equal = split.constant is not None and whole_parts and len(set(lengths)) == 1
        kept = [lengths[0] if equal else sizes.unknown()]
    return sequence_of(Spec(x.dtype, replaced(x.shape, axis, *kept)))


@op("SplitToSequence", since=11, infer=_infer_split)
def split_to_sequence(
    x: Array, split: Array | None = None, /, *, axis: int = 0, keepdims: int = 1
) -> list[Array]:
    axis = normalize_axis(axis, x.ndim)
    if split is not None and split.ndim:
        return cut(x, axis, integers(split, "split"))
    size, length = x.shape[axis], 1 if split is None else split.item()
    if length < 1:
        raise ValueError(f"a scalar split must be positive, got {length}")
    parts = cut(x, axis, [min(length, size - start) for start in range(0, size, length)])
    return parts if keepdims or split is not None else [part.squeeze(axis) for part in parts]


def _infer_concat(call: Call) -> Spec:
    element, new_axis = element_of(call[0]), bool(call.attributes["new_axis"])
    if element.shape is None:
        return element
    axis = normalize_axis(call.attributes["axis"], len(element.shape) + new_axis)
    after = element.shape[axis:] if new_axis else element.shape[axis + 1 :]
    return Spec(element.dtype, (*element.shape[:axis], sizes.unknown(), *after))


@op("ConcatFromSequence", since=11, infer=_infer_concat)
def concat_from_sequence(sequence: list[Array], /, *, axis: int, new_axis: int = 0) -> Array:
    if not sequence:
        raise ValueError("the sequence must hold at least one tensor")
    return np.stack(sequence, axis, casting="no") if new_axis else concat(*sequence, axis=axis)


def _infer_map(call: Call) -> list[Spec]:
    given = [call[index] for index in range(len(call.inputs))]
    inputs = [element_of(spec) if spec.kind == "sequence" else spec for spec in given]
    return [sequence_of(spec) for spec in call.attributes["body"](*inputs)]


@op("SequenceMap", since=17, infer=_infer_map)
def sequence_map(
    sequence: list[Array], /, *others: Value, body: Body, output_count: int
) -> tuple[list[Array], ...]:
    columns = [other if isinstance(other, list) else [other] * len(sequence) for other in others]
    lengths = [len(sequence), *map(len, columns)]
    if len(set(lengths)) > 1:
        raise ValueError(f"all sequences must be equally long, got {lengths}")
    rows = [body(*inputs) for inputs in zip(sequence, *columns, strict=True)]
    return tuple([row[index] for row in rows] for index in range(output_count))


def _infer_optional(call: Call) -> Spec:
    given, declared = call.optional(0), call.attributes["type"]
    if given is not None:
        return Spec(kind="optional", element=replace(given, content=None))
    if declared is None:
        raise ValueError("it needs an input or the attribute 'type'")
    return Spec(kind="optional", element=type_only(declared))


@op("Optional", since=15, infer=_infer_optional)
def optional(value: Value = None, /, *, type: Spec | None = None) -> Value:
    return value


@op("OptionalHasElement", since=15, infer=lambda call: Spec(BOOL, ()))
def optional_has_element(value: Value = None, /) -> Array:
    return np.array(value is not None)


def _infer_get_element(call: Call) -> Spec:
    return element_of(call[0]) if call[0].kind == "optional" else call[0]


@op("OptionalGetElement", since=15, infer=_infer_get_element)
def optional_get_element(value: Value, /) -> Value:
    if value is None:
        raise ValueError("the optional is empty")
    return value

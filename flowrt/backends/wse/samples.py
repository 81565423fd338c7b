"""Splits a batch into samples, since the wafer is arranged for the shapes of one sample."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from flowrt.backends.wse.layout import Ints
from flowrt.device.work import estimate, size_with
from flowrt.errors import InvalidArgument, InvalidGraph
from flowrt.graph import Graph, Node, Weight
from flowrt.graph.infer import infer_graph
from flowrt.partition.batching.proof import SeparateRows, separate_rows
from flowrt_kernels import sizes
from flowrt_kernels.dtypes import Array, DType
from flowrt_kernels.registry import require_operator
from flowrt_kernels.sizes import Dim, Shape
from flowrt_kernels.specs import Spec


class InputKey(NamedTuple):
    """The properties of one input that an arrangement depends on."""

    shape: Ints
    content: Ints = ()
    """The elements of an integer input, such as a Reshape's target."""

    @staticmethod
    def of(x: Array) -> InputKey:
        return InputKey(x.shape, tuple(x.ravel().tolist()) if is_setting(x.dtype) else ())


Sample = tuple[InputKey, ...]


@dataclass(frozen=True)
class Batch:
    sample: Sample
    count: int = 1
    rows: SeparateRows | None = None
    """The batch axes. None if the inputs go through whole, as one sample."""


def sample_at(graph: Graph, free_sizes: Mapping[str, int]) -> Sample:
    """The graph's inputs at these sizes, with a guess for any that depend on data."""

    def numbers(dims: Shape | None) -> Ints:
        fixed = (size_with(dim, free_sizes) for dim in dims or ())
        return tuple(dim if isinstance(dim, int) else estimate(dim) for dim in fixed)

    return tuple(
        InputKey(numbers(spec.shape), numbers(spec.dims) if is_setting(spec.dtype) else ())
        for spec in map(graph.spec, graph.inputs)
    )


def is_setting(dtype: DType | None) -> bool:
    """Integers reach a wafer partition only as shapes, axes and indices."""
    return dtype is not None and dtype.kind in "iu"


def streamable_rows(graph: Graph) -> SeparateRows | None:
    """The batch axes, if one sample's values do not depend on the others or on their number."""
    # The proof knows that a setting holds the batch size only if it sees a node produce it.
    traced = graph.copy()
    for name in graph.inputs:
        if is_setting(graph.spec(name).dtype):
            stated = traced.fresh_name(name)
            traced.specs[stated] = graph.spec(name)
            traced.redirect(name, stated)
            traced.add(Node(stated, require_operator("Identity"), (name,), (stated,)))
    rows = separate_rows(traced)
    return rows if isinstance(rows, SeparateRows) else None


def into_samples(graph: Graph, rows: SeparateRows | None, inputs: Sample) -> Batch:
    if rows is None:
        return Batch(inputs)
    given = dict(zip(graph.inputs, inputs, strict=True))
    lengths = {given[name].shape[axis] for name, axis in rows.inputs.items()}
    if len(lengths) != 1 or 0 in lengths:
        return Batch(inputs)
    pairs = [pair for name, item in given.items() for pair in _pairs(graph.spec(name), item)]
    batch = {repr((graph.spec(name).shape or ())[axis]) for name, axis in rows.inputs.items()}
    values = {repr(dim): number for dim, number in pairs} | dict.fromkeys(batch, 1)
    sample = []
    for name, item in given.items():
        spec = graph.spec(name)
        numbers = [_size_in_sample(dim, n, batch, values) for dim, n in _pairs(spec, item)]
        fixed = tuple(number for number in numbers if isinstance(number, int))
        one = InputKey(fixed[: len(item.shape)], fixed[len(item.shape) :])
        if len(fixed) < len(numbers) or (name not in rows.inputs and one.shape != item.shape):
            return Batch(inputs)
        sample.append(one)
    return Batch(tuple(sample), lengths.pop(), rows)


def _pairs(spec: Spec, given: InputKey) -> list[tuple[Dim, int]]:
    """Each size as it was inferred, with what it turned out to be."""
    content = spec.dims or () if is_setting(spec.dtype) else ()
    return list(zip((*(spec.shape or ()), *content), given.shape + given.content, strict=True))


def _size_in_sample(dim: Dim, number: int, batch: set[str], values: dict[str, int]) -> Dim:
    if repr(dim) in batch:
        return 1
    depends = any(symbol.text in batch for symbol in sizes.symbols(dim))
    return size_with(dim, values) if depends else number


def at_fixed_sizes(graph: Graph, sample: Sample) -> Graph:
    """A copy with every shape known, in which integer inputs have become constants."""
    fixed = graph.copy()
    for name, given in zip(graph.inputs, sample, strict=True):
        spec = graph.spec(name)
        fixed.specs[name] = replace(spec, shape=given.shape, content=None)
        if is_setting(spec.dtype):
            fixed.inputs.remove(name)
            fixed.constants[name] = Weight.of(
                np.array(given.content, spec.dtype).reshape(given.shape)
            )
    try:
        infer_graph(fixed)
    except InvalidGraph as error:
        raise InvalidArgument(str(error)) from error
    _require_fixed(fixed, [value for node in fixed.ordered() for value in node.writes])
    return fixed


def _require_fixed(graph: Graph, values: Sequence[str]) -> None:
    for value in values:
        shape = graph.spec(value).static_shape
        if shape is None:
            raise InvalidArgument(
                f"{graph.producer(value)} cannot be placed on the wafer: the shape of {value!r} "
                "does not follow from the inputs' shapes. Keep it on the CPU with options.placement"
            )
        if min(shape, default=0) < 0:
            raise InvalidArgument(f"{graph.producer(value)}: its input is smaller than its window")

"""Einsum. The kernel and its shape rule read the equation through one parser."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, cast

import numpy as np

from flowrt_kernels import sizes
from flowrt_kernels.dtypes import FLOAT32, Array
from flowrt_kernels.ops.common.elementwise import common_type, type_of
from flowrt_kernels.ops.common.precision import narrow, widen
from flowrt_kernels.ops.common.row_rules import rank_of
from flowrt_kernels.ops.common.summation import LONGEST_PRODUCT, LONGEST_RUN
from flowrt_kernels.registry import BatchAxis, Call, Shapes, op
from flowrt_kernels.sizes import Dim, Shape
from flowrt_kernels.specs import Spec

_TERM = re.compile(r"[A-Za-z]*(\.\.\.[A-Za-z]*)?")
_ELLIPSIS = "..."
# NumPy's limit.
_MAX_LABELS = 52
# Below this many products, choosing an order and calling BLAS takes longer than the plain loop.
_PLAIN_LOOP_WORK = 20_000

_Labels = tuple[int, ...]


def _split(equation: str, count: int) -> tuple[list[str], str]:
    """The input terms and the output term, which an implicit equation leaves out."""
    left, arrow, output = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if not all(map(_TERM.fullmatch, (*terms, output))):
        raise ValueError(f"each term must be letters with at most one '...', got {equation!r}")
    if len(terms) != count:
        raise ValueError(f"{equation!r} has {len(terms)} terms for {count} inputs")
    uses = Counter(filter(str.isalpha, left))
    if not arrow:
        output = _ELLIPSIS + "".join(sorted(letter for letter, n in uses.items() if n == 1))
    letters = output.replace(_ELLIPSIS, "")
    if len(set(letters) & set(uses)) < len(letters):
        raise ValueError(f"the output of {equation!r} must use distinct letters of its inputs")
    return terms, output


@lru_cache(maxsize=1024)
def parse_equation(equation: str, ranks: tuple[int, ...]) -> tuple[tuple[_Labels, ...], _Labels]:
    """A number for each axis of each input and of the output, equal where the axes pair up."""
    terms, output = _split(equation, len(ranks))
    numbers: dict[str | int, int] = {}

    def labels(term: str, hidden: int) -> _Labels:
        before, ellipsis, after = term.partition(_ELLIPSIS)
        names: list[str | int] = [*before, *range(-hidden if ellipsis else 0, 0), *after]
        return tuple(numbers.setdefault(name, len(numbers)) for name in names)

    inputs, most_hidden = [], 0
    for term, rank in zip(terms, ranks, strict=True):
        hidden = rank - len(term.replace(_ELLIPSIS, ""))
        if hidden < 0 or (hidden and _ELLIPSIS not in term):
            raise ValueError(f"the term {term!r} does not fit an input of rank {rank}")
        inputs.append(labels(term, hidden))
        most_hidden = max(most_hidden, hidden)
    if len(numbers) > _MAX_LABELS:
        raise ValueError(f"an equation may span {_MAX_LABELS} axes, got {len(numbers)}")
    return tuple(inputs), labels(output, most_hidden)


def _lengths(inputs: Sequence[_Labels], shapes: Sequence[Shape]) -> dict[int, Dim]:
    lengths: dict[int, Dim] = {}
    for labels, shape in zip(inputs, shapes, strict=True):
        for label, dim in zip(labels, shape, strict=True):
            lengths[label] = sizes.broadcast(lengths.get(label, 1), dim)
    return lengths


def _infer_einsum(call: Call) -> Spec:
    equation, dtype = call.attributes["equation"], type_of(*call.inputs)
    terms, _ = _split(equation, len(call.inputs))
    shapes: list[Shape] = []
    for index, term in enumerate(terms):
        shape = call[index].shape
        if shape is None and _ELLIPSIS in term:
            return Spec(dtype)
        shapes.append(tuple(sizes.unknown() for _ in term) if shape is None else shape)
    inputs, output = parse_equation(equation, tuple(map(len, shapes)))
    lengths = _lengths(inputs, shapes)
    return Spec(dtype, tuple(lengths[label] for label in output))


def _einsum_rows(call: Call) -> Iterator[BatchAxis]:
    ranks = tuple(rank_of(call, index) for index in range(len(call.inputs)))
    terms, output = parse_equation(call.attributes["equation"], ranks)
    for axis, label in enumerate(output):
        if all(term.count(label) <= 1 for term in terms):
            axes = {index: term.index(label) for index, term in enumerate(terms) if label in term}
            yield BatchAxis(axes, axis, broadcast=axes)


def _einsum_flops(node: Shapes) -> int:
    """Operands are taken to be multiplied from left to right."""
    inputs, output = parse_equation(node.attributes["equation"], tuple(map(len, node.inputs)))
    lengths = _lengths(inputs, node.inputs)
    total, held = 0, set(inputs[0])
    for index in range(1, len(inputs)):
        held.update(inputs[index])
        total += 2 * math.prod(cast(int, lengths[label]) for label in held)
        held &= set(output).union(*inputs[index + 1 :])
    return total if len(inputs) > 1 else math.prod(node.inputs[0])


@op("Einsum", since=12, infer=_infer_einsum, rows=_einsum_rows, flops=_einsum_flops)
def einsum(first: Array, /, *rest: Array, equation: str) -> Array:
    operands = (first, *rest)
    common_type(*(x.dtype for x in operands))
    inputs, output = parse_equation(equation, tuple(x.ndim for x in operands))
    lengths: dict[int, Any] = _lengths(inputs, [x.shape for x in operands])
    optimize = math.prod(lengths.values()) > _PLAIN_LOOP_WORK
    summed = {label: length for label, length in lengths.items() if label not in output}
    # An axis that one operand alone has is summed outside BLAS, in one running total.
    alone = [label for label in summed if sum(label in labels for labels in inputs) == 1]
    drifts = math.prod(summed[label] for label in alone) > LONGEST_RUN
    drifts |= math.prod(summed.values()) > (LONGEST_PRODUCT if optimize else LONGEST_RUN)
    arguments: list[Any] = []
    for x, labels in zip(map(widen, operands), inputs, strict=True):
        arguments += [x.astype(np.float64) if drifts and x.dtype == FLOAT32 else x, labels]
    return narrow(np.einsum(*arguments, output, optimize=optimize), first.dtype)

"""Narrow a wrong output down to a tensor, and then to an operator, a rewrite or a kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from flowrt.backends import rewrite_names
from flowrt.errors import FlowrtError
from flowrt.observe.compare import largest_error, worst_element
from flowrt.observe.verify.runners import NumpyRunner, Runner, SessionRunner, Values

Cause = Literal["random", "rounding", "operator", "rewrite", "kernel"]

# Inner tensors are held for both runners at once, so a large model's are compared in turns.
_TENSORS_AT_ONCE = 512


@dataclass(frozen=True)
class Difference:
    tensor: str
    node: str
    """The model's node that writes it."""
    error: float
    where: str
    """The element that is furthest off, or how the types differ."""
    one_step: bool
    """It is a quantizer's result, and no element is off by more than 1."""


@dataclass(frozen=True)
class Verdict:
    errors: Mapping[str, float]
    """For each output, as `largest_error` gives it."""
    cause: Cause | None = None
    """None if every output matches."""
    first: Difference | None = None
    step: str | None = None
    """What computed the first tensor that differs, after fusion."""
    rewrites: Sequence[str] = field(default_factory=list)
    failure: str | None = None
    """The error, if the model runs only with the reference."""


def verify(
    subject: SessionRunner, reference: Runner, oracle: NumpyRunner, tolerance: float
) -> Verdict:
    """`oracle` is the same model and feeds with no rewrite, and may be the reference too."""
    return _Diagnosis(subject, reference, oracle, tolerance).verdict()


class _Diagnosis:
    def __init__(
        self, subject: SessionRunner, reference: Runner, oracle: NumpyRunner, tolerance: float
    ) -> None:
        self._subject, self._reference, self._oracle = subject, reference, oracle
        self._tolerance, self._graph = tolerance, oracle.model.graph
        self._outputs = list(oracle.model.outputs)
        self._expected = reference.compute(self._outputs)

    def verdict(self) -> Verdict:
        try:
            found = Verdict(self._errors(self._subject.compute(self._outputs)))
        except FlowrtError as error:
            found = Verdict({}, failure=str(error))
        if found.failure is None and max(found.errors.values(), default=0) <= self._tolerance:
            return found
        needed = self._oracle.rewritten(self._outputs)[0]
        tensors = [value for node in needed.ordered() for value in node.writes]
        drawn = [value for node in needed if not node.pure for value in node.writes]
        if drawn and (first := self._first_difference(self._oracle, self._oracle, drawn)):
            return replace(found, cause="random", first=first)
        if self._reference is not self._oracle and not self._agrees(self._oracle):
            failed = found.failure is not None
            first = (
                None if failed else self._first_difference(self._oracle, self._reference, tensors)
            )
            return _blame(found, "operator", first)
        return self._blame_the_compiler(found, tensors)

    def _blame_the_compiler(self, found: Verdict, tensors: Sequence[str]) -> Verdict:
        """The model as written gives the right answer, so a rewrite or a kernel does not."""
        first = None
        if found.failure is None:
            steps = self._subject.steps()
            kept = [name for name in tensors if name in steps or name in self._expected]
            first = self._first_difference(self._subject, self._reference, kept)
            found = replace(found, step=steps.get(first.tensor) if first else None)
        if first is not None and first.one_step:
            return _blame(found, "rounding", first)
        if rewrites := self._wrong_rewrites():
            return _blame(replace(found, rewrites=rewrites), "rewrite", first)
        return _blame(found, "kernel", first)

    def _errors(self, actual: Values) -> dict[str, float]:
        return {name: largest_error(actual[name], self._expected[name]) for name in self._outputs}

    def _agrees(self, runner: Runner) -> bool:
        try:
            return max(self._errors(runner.compute(self._outputs)).values()) <= self._tolerance
        except FlowrtError:
            return False

    def _first_difference(
        self, runner: Runner, reference: Runner, tensors: Sequence[str]
    ) -> Difference | None:
        for start in range(0, len(tensors), _TENSORS_AT_ONCE):
            names = tensors[start : start + _TENSORS_AT_ONCE]
            # With the outputs too, no reader is pruned, and the same rewrites apply.
            asked = list(dict.fromkeys([*names, *self._outputs]))
            actual, expected = runner.compute(asked), reference.compute(asked)
            for name in filter(expected.__contains__, names):
                if largest_error(actual[name], expected[name]) > self._tolerance:
                    return self._difference(name, actual, expected)
        return None

    def _difference(self, name: str, actual: Values, expected: Values) -> Difference:
        got, wanted, node = actual[name], expected[name], self._graph.producer(name)
        quantized = node is not None and node.operator.name.endswith("QuantizeLinear")
        one_step = (
            quantized
            and (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
            and got.dtype.kind in "iu"
            and bool(np.abs(got.astype(np.int64) - wanted).max() <= 1)
        )
        error, where = largest_error(got, wanted), worst_element(got, wanted)
        return Difference(name, repr(node), error, where, one_step)

    def _wrong_rewrites(self) -> list[str]:
        """Turn rules on in the order that they first apply, and keep off those that do harm.

        A rule that only prepares the ground for a wrong one is on by then, and is not blamed.
        """
        try:
            edits = replace(self._oracle, disabled=frozenset()).rewritten(self._outputs)[1]
        except FlowrtError:
            edits = []
        rules = list(dict.fromkeys([*(edit.rule for edit in edits), *rewrite_names()]))
        disabled, wrong = set(rules), []

        def turn_on(group: Sequence[str]) -> None:
            if self._agrees(replace(self._oracle, disabled=frozenset(disabled.difference(group)))):
                disabled.difference_update(group)
            elif len(group) == 1:
                wrong.append(group[0])
            else:
                turn_on(group[: len(group) // 2])
                turn_on(group[len(group) // 2 :])

        turn_on(rules)
        return wrong


def _blame(found: Verdict, cause: Cause, first: Difference | None) -> Verdict:
    return replace(found, cause="rounding" if first and first.one_step else cause, first=first)

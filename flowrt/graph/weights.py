"""Handles to constant tensors, so that a graph can be copied and rewritten without its bytes."""

from __future__ import annotations

import hashlib
import math
import uuid
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from flowrt_kernels.dtypes import STRING, Array, DType
from flowrt_kernels.locks import ForkSafeLock, cached_property
from flowrt_kernels.specs import MAX_CONTENT, Spec

Form = TypeVar("Form")

# A weight derived in more steps is computed at once, to bound the time and recursion of a read.
_MAX_STEPS = 24


@dataclass(frozen=True, eq=False)
class Weight:
    key: str
    """Weights with equal keys hold equal elements."""
    dtype: DType
    shape: tuple[int, ...]
    load: Callable[[], Array]
    steps: int = 0
    """How many `derived` computations one read runs."""
    original: Weight | None = None
    """The weight that this one is a reshape of."""

    @staticmethod
    def of(array: Array, key: str | None = None) -> Weight:
        """Hold an array that nobody else will write to."""
        array = np.asarray(array, order="C")
        if key is None:
            small = array.size <= MAX_CONTENT and array.dtype != STRING
            key = digest(array.dtype, array.shape, array.tobytes()) if small else uuid.uuid4().hex
        return Weight(key, array.dtype, array.shape, lambda: array)

    @staticmethod
    def derived(
        recipe: str,
        compute: Callable[..., Array],
        *sources: Weight,
        dtype: DType,
        shape: tuple[int, ...],
    ) -> Weight:
        """A lazy weight, `compute(*arrays)`. `recipe` must identify the computation."""
        key = digest(recipe, dtype, shape, [source.key for source in sources])
        steps = 1 + sum(source.steps for source in sources)
        weight = Weight(key, dtype, shape, lambda: compute(*(s.read() for s in sources)), steps)
        return weight if steps <= _MAX_STEPS else Weight.of(weight.read(), key)

    def reshaped(self, shape: tuple[int, ...]) -> Weight:
        """Any chain of reshapes that ends in one shape gives the same key."""
        original = self.original or self
        if shape == original.shape:
            return original
        key, load = digest("reshape", original.key, shape), original.read
        return Weight(key, self.dtype, shape, lambda: load().reshape(shape), self.steps, original)

    def read(self) -> Array:
        """The elements, read-only. They may come from disk on every call: keep what you need."""
        array = np.asarray(self.load(), order="C").view()
        array.flags.writeable = False
        return array

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @cached_property
    def spec(self) -> Spec:
        return Spec.of(self.read()) if self.size <= MAX_CONTENT else Spec(self.dtype, self.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle the elements, since the receiving process may not see the model's files.
        return Weight.of, (self.read(), self.key)


class WeightStore:
    """A cache of packed or converted weights, shared by all programs of a session."""

    def __init__(self) -> None:
        self._forms: dict[tuple[str, Hashable], Any] = {}
        self._lock = ForkSafeLock()

    def form(self, weight: Weight, name: Hashable, make: Callable[[Array], Form]) -> Form:
        """`make(elements)`, cached by the weight's key and `name`."""
        with self._lock:
            if (weight.key, name) not in self._forms:
                self._forms[weight.key, name] = make(weight.read())
            form: Form = self._forms[weight.key, name]
            return form

    def array(self, weight: Weight) -> Array:
        return self.form(weight, "array", lambda array: array)


def digest(*parts: object) -> str:
    """A hash of `parts`, for use as a weight's key."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]

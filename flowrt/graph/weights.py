"""Handles to constant tensors, so that a graph can be copied and rewritten without its bytes."""

from __future__ import annotations

import hashlib
import math
import uuid
from collections.abc import Callable, Hashable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from flowrt_kernels.dtypes import FLOAT32, STRING, Array, DType
from flowrt_kernels.locks import ForkSafeLock, cached_property
from flowrt_kernels.registry import require_operator
from flowrt_kernels.specs import MAX_CONTENT, Spec

Form = TypeVar("Form")

# A weight derived in more steps is computed at once, to bound the time and recursion of a read.
_MAX_STEPS = 24

PIECE_BYTES = 8 * 2**20


class Quantized(NamedTuple):
    """The operands of a DequantizeLinear to float32. `axis` is None if there is one scale."""

    codes: Weight
    scale: Weight
    zero: Weight
    axis: int | None = None
    block_size: int = 0


@dataclass(frozen=True, eq=False)
class Weight:
    key: str
    """Weights with equal keys hold equal elements."""
    dtype: DType
    shape: tuple[int, ...]
    load: Callable[[], Array]
    steps: int = 0
    """How many `derived` computations one read runs."""
    _: KW_ONLY
    original: Weight | None = None
    """The weight that this one is a reshape of."""
    transpose_of: Weight | None = None
    """The matrix that this one is the transpose of."""
    load_range: Callable[[int, int], Array] | None = None
    """Reads the flat elements from one index up to another, where that is less than a `load`."""
    quantized: Quantized | None = None
    """What it is dequantized from, for back ends that can compute with the codes."""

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
        return Weight(
            digest("reshape", original.key, shape),
            self.dtype,
            shape,
            lambda: original.read().reshape(shape),
            self.steps,
            original=original,
            load_range=original.load_range,
        )

    @staticmethod
    def dequantized(form: Quantized) -> Weight:
        """A lazy weight that remembers its codes."""
        attributes = {"axis": form.axis or 0, "block_size": form.block_size}
        compute = partial(require_operator("DequantizeLinear").kernel, **attributes)
        recipe, shape = f"dequantize {attributes}", form.codes.shape
        weight = Weight.derived(recipe, compute, *form[:3], dtype=FLOAT32, shape=shape)
        return replace(weight, quantized=form)

    def transposed(self, axes: tuple[int, ...]) -> Weight:
        """Lazily, and with its codes if it has any. No axis may be negative."""
        if (form := self.quantized) is None:
            shape = tuple(self.shape[axis] for axis in axes)
            compute = partial(np.transpose, axes=axes)
            return Weight.derived(f"transpose {axes}", compute, self, dtype=self.dtype, shape=shape)
        scale, zero = (w.transposed(axes) if form.block_size else w for w in form[1:3])
        axis = None if form.axis is None else axes.index(form.axis)
        moved = Quantized(form.codes.transposed(axes), scale, zero, axis, form.block_size)
        return Weight.dequantized(moved)

    def read(self) -> Array:
        """The elements, read-only. They may come from disk on every call: keep what you need."""
        array = np.asarray(self.load(), order="C").view()
        array.flags.writeable = False
        return array

    def pieces(self, multiple: int) -> Iterator[Array]:
        """Slices of the first axis, so that a large weight can be packed without being held twice.

        The length of each but the last is a multiple of `multiple`.
        """
        if self.nbytes <= PIECE_BYTES:
            yield self.read()
            return
        row = self.size // self.shape[0]
        step = max(PIECE_BYTES // (row * multiple * self.dtype.itemsize), 1) * multiple * row
        read_all = cache(lambda: self.read().reshape(-1))
        load = self.load_range or (lambda start, stop: read_all()[start:stop])
        for start in range(0, self.size, step):
            yield load(start, min(start + step, self.size)).reshape(-1, *self.shape[1:])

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
        if self.quantized:
            return Weight.dequantized, (self.quantized,)
        # Pickle the elements, since the receiving process may not see the model's files.
        return Weight.of, (self.read(), self.key)


class WeightStore:
    """A cache of packed or converted weights, shared by all programs of a session."""

    def __init__(self) -> None:
        self._forms: dict[tuple[str, Hashable], Any] = {}
        self._lock = ForkSafeLock()

    def form(self, weight: Weight, name: Hashable, make: Callable[[Array], Form]) -> Form:
        """`make(elements)`, cached by the weight's key and `name`."""
        return self.cached(weight, name, lambda: make(weight.read()))

    def cached(self, weight: Weight, name: Hashable, make: Callable[[], Form]) -> Form:
        """As `form`, for a maker that reads the weight itself."""
        with self._lock:
            if (weight.key, name) not in self._forms:
                self._forms[weight.key, name] = make()
            form: Form = self._forms[weight.key, name]
            return form

    def array(self, weight: Weight) -> Array:
        return self.form(weight, "array", lambda array: array)


def digest(*parts: object) -> str:
    """A hash of `parts`, for use as a weight's key."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]

"""The primitives that operators are lowered to: an elementwise map, and a fold over some axes.

A formula is a C expression of its named operands, written for double: `exp(x) * 0.5` becomes
`expf(x) * 0.5f` where no operand is a double. It may call libm and templates/helpers.h.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from flowrt.cgen.elements import FLOAT64, INT32, UINT64, element, literal, wide
from flowrt.cgen.program import CFunction
from flowrt.cgen.step import RESULT, Operand, Step, common_shape, tensors_of
from flowrt.cgen.tensor import Gathered, Shape, Tensor, constant
from flowrt_kernels.dtypes import BOOL, FLOAT32, DType
from flowrt_kernels.ops.common.precision import is_float
from flowrt_kernels.ops.common.summation import LONGEST_RUN
from flowrt_kernels.ops.tensor.slicing import joined_shape


class Emitter:
    def __init__(self, program: CFunction, accumulate: DType) -> None:
        self.program = program
        self.empty = program.empty
        self._accumulate = accumulate

    def accumulator(self, dtype: DType) -> DType:
        """The type in which to sum. Integers use an unsigned one, whose overflow C defines."""
        if is_float(dtype):
            return np.promote_types(wide(dtype), self._accumulate)
        return UINT64

    def map(self, formula: str, dtype: DType, /, **operands: Operand) -> Tensor:
        """A new tensor, laid out like the first operand that has its shape."""
        shape = common_shape(operands.values())
        result = self.empty(shape, dtype, _layout(shape, operands.values()))
        self.assign(result, formula, **operands)
        return result

    def assign(self, target: Tensor | Gathered, formula: str, /, **operands: Operand) -> None:
        """Along each axis the elements are written in order, so a formula may read earlier ones."""
        shape = common_shape([target])
        if math.prod(shape):
            step = Step(shape, {**operands, RESULT: target})
            loops = step.loops(step.tensors[RESULT].order, "i")
            stem = {"x": "copy", "fill": "fill"}.get(formula, "")
            self.program.call(step, "map.c", stem=stem, loops=loops, formula=formula)

    def require(self, condition: str, failure: str, /, **operands: Operand) -> None:
        """End the run with the status `failure`, unless this holds for every element."""
        shape = common_shape(operands.values())
        if math.prod(shape):
            step = Step(shape, operands)
            loops = step.loops(range(len(shape)), "i")
            self.program.call(
                step, "require.c", failure=failure, stem="check", loops=loops, condition=condition
            )

    def fold(
        self,
        axes: Iterable[int],
        start: np.generic,
        update: str,
        dtype: DType,
        finish: str = "total",
        /,
        **operands: Operand,
    ) -> Tensor:
        """`total` begins as `start`, in its type, and becomes `update` at each element.

        The folded axes are walked in C order, and remain with size 1. Operands that `finish`
        names must not vary along them.
        """
        return self._fold(axes, start, dtype, finish, operands, update=update)

    def sum(
        self,
        axes: Iterable[int],
        term: str,
        dtype: DType,
        finish: str = "total",
        /,
        **operands: Operand,
    ) -> Tensor:
        """A fold that adds up `term`, in the accumulator for the first operand's type."""
        start = self.accumulator(tensors_of(operands.values())[0].dtype).type(0)
        return self._fold(axes, start, dtype, finish, operands, term=term)

    def sum_in_double(
        self, axes: Iterable[int], term: str, dtype: DType, finish: str, /, **operands: Operand
    ) -> Tensor:
        """As `sum`, whatever the accumulator is."""
        return self._fold(axes, FLOAT64.type(0), dtype, finish, operands, term=term)

    def copy(self, x: Tensor, order: Sequence[int] | None = None) -> Tensor:
        result = self.empty(x.shape, x.dtype, order)
        self.assign(result, "x", x=x)
        return result

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        try:
            return x.reshape(*shape)
        except ValueError:
            return self.copy(x).reshape(*shape)

    def cast(self, x: Tensor, dtype: DType) -> Tensor:
        if x.dtype == dtype:
            return x
        if x.values is not None and is_float(x.dtype) and wide(dtype) == dtype and is_float(dtype):
            return constant(x.values, dtype, x.buffer.label)
        return self.map(_conversion(x.dtype, dtype), dtype, x=x)

    def pad(
        self,
        x: Tensor,
        borders: Sequence[tuple[int, int]],
        fill: Operand,
        order: Sequence[int] | None = None,
    ) -> Tensor:
        """`x` with cells added before and after on each axis."""
        if not any(map(any, borders)):
            return x
        shape = tuple(size + sum(border) for size, border in zip(x.shape, borders, strict=True))
        result = self.empty(shape, x.dtype, order or x.order)
        inside = (slice(low, low + size) for size, (low, _) in zip(x.shape, borders, strict=True))
        self.assign(result, "fill", fill=fill)
        self.assign(result[*inside], "x", x=x)
        return result

    def concatenate(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        shape, start = joined_shape([part.shape for part in parts], axis), 0
        first = next((part for part in parts if part.size), parts[0])
        result = self.empty(shape, first.dtype, _layout(first.shape, parts))
        for part in parts:
            self.assign(result.along(axis, slice(start, start + part.shape[axis])), "x", x=part)
            start += part.shape[axis]
        return result

    def _fold(
        self,
        axes: Iterable[int],
        start: np.generic,
        dtype: DType,
        finish: str,
        operands: dict[str, Operand],
        *,
        update: str = "",
        term: str = "",
    ) -> Tensor:
        shape = common_shape(operands.values())
        folded = sorted({axis % len(shape) for axis in axes})
        order = _layout(shape, operands.values())
        kept = tuple(1 if axis in folded else size for axis, size in enumerate(shape))
        result = self.empty(kept, dtype, order)
        if not result.size:
            return result
        count = math.prod(shape[axis] for axis in folded)
        step = Step(shape, {**operands, RESULT: result}, start.dtype)
        self.program.call(
            step,
            "fold.c",
            outer=step.loops([axis for axis in order if axis not in folded], "i"),
            inner=step.loops([axis for axis in order if axis in folded] if term else folded, "k"),
            total=element(start.dtype).working,
            start=literal(start),
            term=term,
            update=update,
            finish=finish,
            run=LONGEST_RUN if term and start.dtype == FLOAT32 and count > LONGEST_RUN else 0,
        )
        return result


def _layout(shape: Shape, operands: Iterable[Operand]) -> list[int]:
    for tensor in tensors_of(operands):
        axes = zip(tensor.shape, tensor.strides, strict=True)
        if tensor.shape == shape and all(stride or size == 1 for size, stride in axes):
            return tensor.order
    return list(range(len(shape)))


def _conversion(source: DType, target: DType) -> str:
    if target == BOOL:
        return "x != 0"
    if is_float(target) or not is_float(source):
        return "x"
    if target.kind not in "iu":  # casts to sub-byte integers round, and the others truncate
        return "to_int64(rint(x))"
    return "to_int32(x)" if np.can_cast(target, INT32) else "to_int64(x)"

"""`MLTensor`, which holds data between dispatches, and the conversion of arrays into one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from flowrt.formats.onnx.declarations import check_shape
from flowrt.formats.webnn.arguments import fixed_shape
from flowrt.formats.webnn.datatypes import FLOATS, dtype_named
from flowrt.webnn.errors import BadState
from flowrt_kernels.dtypes import Array, DType

if TYPE_CHECKING:
    from flowrt.webnn.context import MLContext


class MLTensor:
    """Made by `MLContext.create_tensor`, and zero until written.

    Its array is replaced, never changed, so a tensor may be an input and an output at once.
    """

    def __init__(
        self,
        context: MLContext,
        shape: Sequence[int],
        data_type: str,
        readable: bool,
        writable: bool,
    ) -> None:
        self._context = context
        self._dtype = dtype_named(data_type)
        self._shape = tensor_shape(shape)
        self._array: Array | None = np.zeros(self._shape, self._dtype)
        self._readable, self._writable = readable, writable

    @property
    def shape(self) -> list[int]:
        return list(self._shape)

    @property
    def data_type(self) -> str:
        return self._dtype.name

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    @property
    def readable(self) -> bool:
        return self._readable

    @property
    def writable(self) -> bool:
        return self._writable

    def destroy(self) -> None:
        """Free its memory. Any later use is an error."""
        self._content()
        self._array = None

    def _content(self) -> Array:
        if self._array is None:
            raise BadState("the tensor has already been destroyed")
        return self._array

    def _hold(self, array: Array) -> None:
        self._array, self._shape = array, array.shape

    def __repr__(self) -> str:
        return f"MLTensor(shape={self.shape}, data_type={self.data_type!r})"


def tensor_shape(shape: Sequence[int]) -> tuple[int, ...]:
    checked = fixed_shape(shape)
    check_shape(checked)
    return checked


def copied_as(value: Any, dtype: DType) -> Array:
    """A copy that the caller cannot change. Floats are rounded, but no integer may be altered."""
    given = np.asarray(value)
    if not np.can_cast(given.dtype, np.float64):
        raise ValueError(f"the data must be numbers, got {given.dtype.name}")
    try:
        with np.errstate(all="ignore"):
            array = np.array(value, dtype, order="C")
        if dtype in FLOATS or given.dtype == dtype or np.array_equal(array, given):
            return array
    except OverflowError:
        pass
    raise ValueError(f"the data holds numbers that {dtype.name} cannot")

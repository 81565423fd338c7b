"""What is known about a value before the model runs."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, TypeAlias

import numpy as np

from flowrt_kernels.dtypes import STRING, Array, DType, display_name
from flowrt_kernels.sizes import Dim, Shape, Size

# At run time a tensor is an array, a sequence a list, a map a dict, and an optional is its
# content or None.
Value: TypeAlias = Any

# Enough for shapes, axes, pads and scales, and small enough to carry everywhere.
MAX_CONTENT = 64
# NumPy's limit.
MAX_RANK = 64


class TypedMap(dict[Any, Any]):
    """A map with its values' dtype, which a Python float or an empty dict would lose."""

    def __init__(self, items: Iterable[tuple[Any, Any]], dtype: DType) -> None:
        super().__init__(items)
        self.dtype = dtype


@dataclass(frozen=True, eq=False)
class Spec:
    """Facts that hold on every run. `None` means not known."""

    dtype: DType | None = None
    shape: Shape | None = None
    content: Array | None = None
    """The elements of a small numeric tensor. An object array if some are symbolic sizes."""
    kind: Literal["tensor", "sequence", "optional", "map"] = "tensor"
    element: Spec | None = None
    """What a sequence or an optional holds, or a map's values."""
    key: DType | None = None

    @staticmethod
    def of(array: Array) -> Spec:
        small = array.size <= MAX_CONTENT and array.dtype != STRING
        return Spec(array.dtype, array.shape, array if small else None)

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        if self.shape is None:
            return None
        fixed = tuple(dim for dim in self.shape if not isinstance(dim, Size))
        return fixed if len(fixed) == len(self.shape) else None

    @property
    def size(self) -> Dim | None:
        if self.shape is None:
            return None
        symbolic = Size in map(type, self.shape)
        return _symbolic_product(self.shape) if symbolic else math.prod(self.shape)

    @property
    def constant(self) -> Array | None:
        """The content, if none of it is symbolic."""
        return None if self.content is None or self.content.dtype == object else self.content

    @property
    def dims(self) -> Shape | None:
        """The content of an integer tensor, flattened, such as the target of a Reshape."""
        return None if self.content is None else tuple(self.content.ravel().tolist())

    def __repr__(self) -> str:
        if self.kind == "map":
            return f"map({'?' if self.key is None else display_name(self.key)}, {self.element})"
        if self.kind != "tensor":
            return f"{self.kind}({self.element})"
        dtype = "?" if self.dtype is None else display_name(self.dtype)
        return f"{dtype}[{'...' if self.shape is None else ','.join(map(str, self.shape))}]"


def describe(value: Value) -> str:
    """A run-time value's type and shape, for messages."""
    if isinstance(value, np.ndarray):
        return repr(Spec(value.dtype, value.shape))
    if isinstance(value, list):
        return f"a sequence of {len(value)}"
    return "nothing" if value is None else f"a {type(value).__name__}"


def spec_of(value: Value) -> Spec:
    """A run-time tensor's type and shape. Nothing is recorded of other values."""
    return Spec(value.dtype, value.shape) if isinstance(value, np.ndarray) else Spec()


def read_only(value: Value) -> Value:
    """The same elements, through views that cannot change them."""
    if isinstance(value, np.ndarray):
        view = value.view()
        view.setflags(write=False)
        return view
    return [read_only(item) for item in value] if isinstance(value, list) else value


@lru_cache(maxsize=512)
def _symbolic_product(shape: Shape) -> Dim:
    """It is slow, and a model's layers repeat a few shapes."""
    size: Dim = math.prod(shape)
    return size

"""Move values to and from one device, through whichever optional methods its back end has."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from flowrt.device.backend import Backends
from flowrt.errors import EPFail, FlowrtError
from flowrt_kernels.dtypes import Array, DType
from flowrt_kernels.specs import Value, read_only


class DeviceTensor(ABC):
    """A back end's tensor that a caller may hold, in an OrtValue. Those are always in C order."""

    dtype: DType
    shape: tuple[int, ...]

    @property
    @abstractmethod
    def device(self) -> str:
        """Its device, as the back end's `resolve` names it."""

    @property
    @abstractmethod
    def address(self) -> int: ...

    @abstractmethod
    def wait(self) -> None:
        """Return once it has been computed, or raise the error of a step that led to it."""

    @abstractmethod
    def numpy(self) -> Array:
        """A copy in host memory."""

    @abstractmethod
    def copy(self) -> DeviceTensor:
        """A copy on the same device, in C order."""

    @abstractmethod
    def write(self, source: Array | DeviceTensor) -> None:
        """Take the elements of a tensor of the same type and size."""

    @abstractmethod
    def __dlpack__(self, **options: Any) -> Any: ...

    @abstractmethod
    def __dlpack_device__(self) -> Any: ...

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError(f"a tensor on {self.device} cannot become an array without a copy")
        return np.asarray(self.numpy(), dtype)


class Device:
    """A sequence moves item by item. A map and an absent optional stay as they are."""

    def __init__(self, backends: Backends, name: str) -> None:
        self._name = name
        self._backend = backends[name]
        self.has_tensors = hasattr(self._backend, "to_device")
        if self.has_tensors != hasattr(self._backend, "to_host"):
            raise EPFail(f"the back end of {name} needs both to_device and to_host, or neither")

    def synchronize(self) -> None:
        if hasattr(self._backend, "synchronize"):
            self._call("synchronize", self._name)

    def from_host(self, value: Value) -> Value:
        if not self.has_tensors:
            return value
        return _each(value, lambda array: self._call("to_device", array, self._name))

    def to_host(self, value: Value) -> Value:
        self.synchronize()
        if self.has_tensors:
            value = _each(value, lambda tensor: self._call("to_host", tensor))
        return self.checked(value)

    def send(self, value: Value, target: Device) -> Value:
        if target._backend is self._backend and hasattr(self._backend, "copy_to"):
            return _each(value, lambda tensor: self._call("copy_to", tensor, target._name))
        return target.from_host(self.to_host(value))

    def checked(self, value: Value) -> Value:
        """A value that is in host memory already, as read-only arrays."""
        # Programs never write to what they have returned, so a view is as safe as a copy.
        return _each(value, self._as_array)

    def _as_array(self, tensor: Value) -> Value:
        if not isinstance(tensor, np.ndarray | np.generic | int | float):
            raise EPFail(
                f"{self._name} gave a {type(tensor).__name__} where the host needs a NumPy array; "
                "a back end with its own tensor type must convert it in to_host"
            )
        return read_only(np.asarray(tensor))

    def _call(self, method: str, *arguments: Value) -> Value:
        try:
            return getattr(self._backend, method)(*arguments)
        except FlowrtError:
            raise
        except Exception as error:
            raise EPFail(f"{method} failed on {self._name}: {error!r}") from error


def _each(value: Value, move: Callable[[Value], Value]) -> Value:
    if isinstance(value, list):
        return [_each(item, move) for item in value]
    return value if value is None or isinstance(value, dict) else move(value)

"""`IOBinding`: inputs and outputs named ahead of a run, perhaps in memory that the caller owns."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from flowrt.api.devices import backend_of, memory_named
from flowrt.api.ort_value import OrtValue, Target, deliver, destinations, raw_dtype
from flowrt.api.ort_value_vector import OrtValueVector
from flowrt.device.tensors import DeviceTensor
from flowrt.errors import InvalidArgument
from flowrt_kernels.dtypes import Array
from flowrt_kernels.specs import Value

if TYPE_CHECKING:
    from flowrt.api.options import RunOptions
    from flowrt.api.session import InferenceSession


class IOBinding:
    """Bound inputs are read at each run, so changes to their memory show.

    An input and an output that are bound to one buffer are updated in place where that is safe.
    """

    def __init__(self, session: InferenceSession) -> None:
        self._inputs: dict[str, Any] = {}
        self._targets: dict[str, Target] = {}
        self._results: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        device = memory_named(device_type, device_id)
        self._inputs[name] = _at_address(name, element_type, shape, buffer_ptr, device)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._targets[name] = self._results[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without `buffer_ptr`, each run allocates the output."""
        device = memory_named(device_type, device_id)
        if buffer_ptr is None:
            self._targets[name] = device
        elif element_type is None or shape is None:
            raise ValueError("element_type and shape must be given along with buffer_ptr")
        else:
            target = OrtValue(_at_address(name, element_type, shape, buffer_ptr, device))
            self.bind_ortvalue_output(name, target)

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were first bound."""
        return [self._results.get(name, OrtValue(None)) for name in self._targets]

    def get_outputs_as_ortvaluevector(self) -> OrtValueVector:
        return OrtValueVector(self.get_outputs())

    def copy_outputs_to_cpu(self) -> list[Value]:
        return [_copy_to_host(value._value) for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._targets.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """Memory that is bound by its address must have been written before the run begins."""

    def synchronize_outputs(self) -> None:
        """A run returns only once its outputs are written."""

    def _run(self, session: InferenceSession, run_options: RunOptions | None) -> None:
        if not self._targets:
            raise InvalidArgument("no output is bound; call bind_output first")
        names, targets = list(self._targets), list(self._targets.values())
        results = session._run(names, self._inputs, run_options, destinations(names, targets))
        self._results = dict(zip(names, deliver(names, results, targets), strict=True))


def _copy_to_host(value: Value) -> Value:
    if isinstance(value, DeviceTensor):
        return value.numpy()
    return None if value is None else value.copy()


def _at_address(
    name: str, element_type: Any, shape: Sequence[int], address: int, device: str | None
) -> Value:
    dtype, shape = raw_dtype(element_type), tuple(map(int, shape))
    size = math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or (size and not address):
        raise InvalidArgument(f"cannot bind {name!r} to {dtype}{list(shape)} at address {address}")
    if device is not None:
        return backend_of(device).at_address(address, dtype, shape, device)
    if not size:
        return np.empty(shape, dtype)
    memory = memoryview((ctypes.c_char * size).from_address(address))
    return np.frombuffer(memory, dtype).reshape(shape)

"""The back end's own tensor type, and conversions between torch's tensors and NumPy's arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowrt import errors
from flowrt.backends.torch.checks import PendingChecks
from flowrt.backends.torch.devices import allocating, device_name, synchronize, using
from flowrt.device.tensors import DeviceTensor
from flowrt_kernels.dtypes import BFLOAT16, Array, DType, display_name
from flowrt_kernels.specs import Spec

# torch also stores the wider unsigned types and 8-bit floats, but few of its kernels take them.
_NAMES = ("float32", "float16", "float64", "bool", "uint8", "int8", "int16", "int32", "int64")
TORCH_TYPES: dict[DType, torch.dtype] = {
    dtype: getattr(torch, dtype.name) for dtype in (*map(np.dtype, _NAMES), BFLOAT16)
}
NUMPY_TYPES = {ours: theirs for theirs, ours in TORCH_TYPES.items()}


def torch_type(dtype: DType) -> torch.dtype:
    if dtype not in TORCH_TYPES:
        raise errors.NotImplemented(f"the torch back end has no {display_name(dtype)}")
    return TORCH_TYPES[dtype]


def numpy_type(dtype: torch.dtype) -> DType:
    if dtype not in NUMPY_TYPES:
        raise errors.NotImplemented(f"flowrt cannot take a tensor of {dtype}")
    return NUMPY_TYPES[dtype]


def widened(x: Tensor) -> Tensor:
    """A 16-bit float as float32, and any other tensor as it is."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def spec_of(value: Tensor | Array) -> Spec:
    dtype = value.dtype if isinstance(value, np.ndarray) else NUMPY_TYPES[value.dtype]
    return Spec(dtype, tuple(value.shape))


def as_tensor(array: Array) -> Tensor:
    """A CPU tensor that may share the array's memory. DLPack, unlike `from_numpy`, takes
    a read-only array."""
    dtype = torch_type(array.dtype)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype, device="cpu")
    dense = np.require(array, requirements=["C", "A"])
    if dtype == torch.bfloat16:
        return torch.from_dlpack(dense.view(np.int16)).view(dtype)
    return torch.from_dlpack(dense)


def as_array(tensor: Tensor) -> Array:
    """An array that shares a CPU tensor's memory. `numpy()` would forbid resizing the tensor."""
    dtype, plain = numpy_type(tensor.dtype), tensor.detach().resolve_neg()
    if not plain.numel():
        return np.empty(plain.shape, dtype)
    if dtype == BFLOAT16:
        return np.from_dlpack(plain.view(torch.int16)).view(dtype)
    return np.from_dlpack(plain)


def upload(array: Array, device: torch.device) -> Tensor:
    """CUDA copies from pinned memory without waiting for the work that is queued."""
    if device.type == "cuda" and array.size:
        return as_tensor(array).pin_memory().to(device, non_blocking=True)
    return as_tensor(array).to(device)


def at_address(address: int, dtype: DType, shape: Sequence[int], device: torch.device) -> Tensor:
    """A tensor on CUDA memory that the caller owns."""
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return torch.empty(tuple(shape), dtype=torch_type(dtype), device=device)
    if device.type != "cuda":
        raise errors.NotImplemented(f"an address on {device} cannot be bound; bind an OrtValue")
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    # Given a device, torch would copy memory that lies on another, and writes would be lost.
    memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface))
    if memory.device != device:
        raise errors.InvalidArgument(f"address {address} is on {memory.device}, not on {device}")
    return memory.view(torch_type(dtype)).view(tuple(shape))


class TorchTensor(DeviceTensor):
    """What the back end's programs take and return."""

    def __init__(
        self, tensor: Tensor, on_host: Array | None = None, pending: Sequence[PendingChecks] = ()
    ) -> None:
        self.tensor = tensor
        self.on_host = on_host
        """The same elements, if they are few and came from the host. They may be a shape."""
        self.pending = pending
        """The checks of all the steps that led to it."""
        self.dtype, self.shape = numpy_type(tensor.dtype), tuple(tensor.shape)

    @property
    def device(self) -> str:
        return device_name(self.tensor.device)

    @property
    def address(self) -> int:
        return int(self.tensor.data_ptr())

    def wait(self) -> None:
        synchronize(self.tensor.device)
        for checks in self.pending:
            checks.verify()

    def to_host(self) -> Array:
        """On the CPU, a view."""
        self.wait()
        if self.on_host is not None:
            return self.on_host
        if self.tensor.is_cpu:
            return as_array(self.tensor)
        with allocating(self.tensor.device, self):
            return as_array(self.tensor.contiguous().cpu())

    def numpy(self) -> Array:
        return self.to_host().copy()

    def copy(self) -> TorchTensor:
        with allocating(self.tensor.device, self):
            dense = self.tensor.clone(memory_format=torch.contiguous_format)
        return TorchTensor(dense, pending=self.pending)

    def write(self, source: Array | DeviceTensor) -> None:
        given = source.tensor if isinstance(source, TorchTensor) else as_tensor(np.asarray(source))
        with using(self.tensor.device):
            self.tensor.detach().copy_(given.reshape(self.shape))
        synchronize(self.tensor.device)

    def __dlpack__(self, **options: Any) -> Any:
        with using(self.tensor.device):
            return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.tensor.__dlpack_device__()

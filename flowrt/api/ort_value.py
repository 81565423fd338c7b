"""`OrtValue`: ONNX Runtime's handle to a value. It wraps host memory, or a device's tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from flowrt import errors
from flowrt.api.devices import OrtDevice, OrtMemoryInfo, backend_of, memory_named
from flowrt.api.node_arg import type_string
from flowrt.device.backend import device_kind
from flowrt.device.tensors import DeviceTensor
from flowrt_kernels.dtypes import (
    FLOAT32,
    INT64,
    STRING,
    Array,
    DType,
    display_name,
    from_code,
    to_code,
)
from flowrt_kernels.specs import Spec, Value, describe

# ONNX Runtime packs several of these into a byte, and NumPy gives each its own.
_PACKED = ("int2", "uint2", "int4", "uint4", "float4", "float6")
# DLPack's numbers for the memory that NumPy cannot read. 10 is ROCm, and 14 is oneAPI.
_DLPACK_DEVICES = {2: "cuda", 8: "mps", 10: "cuda", 14: "xpu"}
_TENSORS = np.ndarray, DeviceTensor


def element_dtype(element_type: Any) -> DType:
    """An ONNX element type's number, or anything that NumPy takes as a dtype."""
    dtype: DType = from_code(element_type) if type(element_type) is int else np.dtype(element_type)
    return dtype


def raw_dtype(element_type: Any) -> DType:
    """The same, for memory that was laid out for ONNX Runtime."""
    dtype = element_dtype(element_type)
    if dtype == STRING or dtype.name.startswith(_PACKED):
        raise errors.InvalidArgument(
            f"{display_name(dtype)} cannot be read from raw memory; feed an array of that type"
        )
    return dtype


class OrtValue:
    """ONNX Runtime has a native class of this name and a wrapper of it. This one is both."""

    def __init__(self, value: Value | OrtValue) -> None:
        self._value: Value = value._value if isinstance(value, OrtValue) else value

    def _get_c_value(self) -> OrtValue:
        return self

    _ortvalue = property(_get_c_value)

    @staticmethod
    def ortvalue_from_numpy(
        numpy_obj: Array,
        device_type: str | OrtDevice = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        """On the host it shares the array's memory, if that is contiguous and in native order."""
        device = memory_named(device_type, device_id)
        array = np.asarray(numpy_obj)
        dtype = STRING if array.dtype.kind in "UST" else array.dtype.newbyteorder("=")
        return OrtValue(_placed(np.asarray(array, dtype, order="C"), device))

    @staticmethod
    def ortvalue_from_numpy_with_onnx_type(data: Array, /, onnx_element_type: int) -> OrtValue:
        """The same bits as another type of equal width, such as uint16 as bfloat16."""
        dtype = raw_dtype(onnx_element_type)
        if dtype.itemsize != data.itemsize:
            raise errors.InvalidArgument(f"cannot read {describe(data)} as {dtype}")
        return OrtValue(OrtValue.ortvalue_from_numpy(data).numpy().view(dtype))

    @staticmethod
    def ortvalue_from_shape_and_type(
        shape: Sequence[int],
        element_type: Any,
        device_type: str | OrtDevice = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> OrtValue:
        if memory_info is not None:
            device_type, device_id = memory_info.name, memory_info.device_id
        device = memory_named(device_type, device_id)
        return OrtValue(_placed(np.zeros(shape, element_dtype(element_type)), device))

    @staticmethod
    def from_dlpack(data: Any, /) -> OrtValue:
        """From an array of any library, or from a DLPack capsule. A GPU's tensor stays there."""
        if device := dlpack_device(data):
            return OrtValue(backend_of(device).from_dlpack(data))
        source = data if hasattr(data, "__dlpack__") else _Capsule(data)
        try:
            return OrtValue.ortvalue_from_numpy(np.from_dlpack(source))
        except (BufferError, RuntimeError) as error:
            # A capsule does not name its device, but NumPy leaves one that it refuses unused.
            if source is data or "device" not in str(error):
                raise
        return OrtValue(backend_of("cuda").from_dlpack(data))

    @property
    def _tensor(self) -> Array | DeviceTensor:
        if not isinstance(self._value, _TENSORS):
            raise errors.InvalidArgument(f"this OrtValue holds {describe(self._value)}")
        return self._value

    def numpy(self) -> Array:
        """The array itself on the host, and a copy of a tensor on a device."""
        return np.asanyarray(self._tensor)

    def shape(self) -> list[int]:
        return list(self._tensor.shape)

    def data_ptr(self) -> int:
        tensor = self._tensor
        return tensor.ctypes.data if isinstance(tensor, np.ndarray) else tensor.address

    def data_type(self) -> str:
        return type_string(_spec(self._value))

    def element_type(self) -> int:
        return to_code(self._tensor.dtype)

    def tensor_size_in_bytes(self) -> int:
        return self._tensor.nbytes

    def device_name(self) -> str:
        return device_kind(self._value.device) if isinstance(self._value, DeviceTensor) else "cpu"

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, _TENSORS)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list) and not any(isinstance(v, dict) for v in self._value)

    def is_sparse_tensor(self) -> bool:
        return False

    def update_inplace(self, data: Array | OrtValue) -> None:
        target, given = self._tensor, OrtValue(data)._value
        source = given if isinstance(given, DeviceTensor) else np.asarray(data)
        if (source.dtype, source.size) != (target.dtype, target.size):
            raise errors.InvalidArgument(f"cannot put {_described(source)} in {_described(target)}")
        if isinstance(target, np.ndarray):
            target[...] = np.asarray(source).reshape(target.shape)
        else:
            target.write(source)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._tensor, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._tensor.__dlpack__(**options)

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    def __dlpack_device__(self) -> Any:
        return self._tensor.__dlpack_device__()


Target = OrtValue | str | None
"""Where an output goes: into a value, to a device, or to the host."""


def dlpack_device(data: Any) -> str | None:
    """The kind of device that another library's tensor is on, or None for the host."""
    locate = getattr(data, "__dlpack_device__", None)
    return _DLPACK_DEVICES.get(locate()[0]) if locate else None


def destinations(names: Sequence[str], targets: Sequence[Target]) -> dict[str, Value]:
    """The targets as `Engine.run` takes them."""
    return {
        name: target if isinstance(target, str) else target._value
        for name, target in zip(names, targets, strict=True)
        if isinstance(target, str) or (target is not None and target.is_tensor())
    }


def deliver(
    names: Sequence[str], results: Sequence[Value], targets: Sequence[Target]
) -> list[OrtValue]:
    """Copy each result into its target, or wrap it if it has none. A misfit changes no target."""
    for name, result, target in zip(names, results, targets, strict=True):
        if (
            isinstance(target, OrtValue)
            and result is not target._value
            and target.is_tensor()
            and _described(result) != _described(target._value)
        ):
            raise errors.InvalidArgument(
                f"output {name!r} is {_described(result)}, "
                f"but is bound to {_described(target._value)}"
            )
    delivered = []
    for result, target in zip(results, targets, strict=True):
        if isinstance(target, OrtValue) and target.is_tensor():
            if result is not target._value:  # State has been written in place.
                target.update_inplace(result)
            delivered.append(target)
        else:
            delivered.append(OrtValue(_placed(result, target if isinstance(target, str) else None)))
    return delivered


def _placed(value: Value, device: str | None) -> Value:
    """An array as a tensor of its own on the device. Other values stay as they are."""
    if device is None or not isinstance(value, np.ndarray):
        return value
    tensor: DeviceTensor = backend_of(device).to_device(value, device).copy()
    tensor.wait()
    return tensor


def _described(value: Value) -> str:
    return repr(Spec(value.dtype, value.shape)) if isinstance(value, _TENSORS) else describe(value)


class _Capsule:
    """NumPy takes only the object that makes a capsule."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: Any) -> Any:
        return self._capsule


def _spec(value: Value) -> Spec:
    if isinstance(value, dict):
        key = STRING if any(isinstance(key, str) for key in value) else INT64
        return Spec(kind="map", element=Spec(getattr(value, "dtype", FLOAT32)), key=key)
    if isinstance(value, list):
        return Spec(kind="sequence", element=_spec(value[0]) if value else None)
    return Spec(value.dtype) if isinstance(value, _TENSORS) else Spec()

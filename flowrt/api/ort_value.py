"""`OrtValue`: ONNX Runtime's handle to a value. Here it always wraps host memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from flowrt import errors
from flowrt.api.devices import OrtDevice, OrtMemoryInfo, require_host
from flowrt.api.node_arg import type_string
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
        """It shares the array's memory, if that is contiguous and in native byte order."""
        require_host(device_type)
        array = np.asarray(numpy_obj)
        dtype = STRING if array.dtype.kind in "UST" else array.dtype.newbyteorder("=")
        return OrtValue(np.asarray(array, dtype, order="C"))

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
        require_host(device_type if memory_info is None else memory_info.name)
        return OrtValue(np.zeros(shape, element_dtype(element_type)))

    @staticmethod
    def from_dlpack(data: Any, /) -> OrtValue:
        """From an array of any library, or from a DLPack capsule."""
        source = data if hasattr(data, "__dlpack__") else _Capsule(data)
        return OrtValue.ortvalue_from_numpy(np.from_dlpack(source))

    def numpy(self) -> Array:
        if not isinstance(self._value, np.ndarray):
            raise errors.InvalidArgument(f"this OrtValue holds {describe(self._value)}")
        return self._value

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def data_type(self) -> str:
        return type_string(_spec(self._value))

    def element_type(self) -> int:
        return to_code(self.numpy().dtype)

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list) and not any(isinstance(v, dict) for v in self._value)

    def is_sparse_tensor(self) -> bool:
        return False

    def update_inplace(self, data: Array | OrtValue) -> None:
        target, source = self.numpy(), np.asarray(data)
        if (source.dtype, source.size) != (target.dtype, target.size):
            raise errors.InvalidArgument(f"cannot put {describe(source)} in {describe(target)}")
        target[...] = source.reshape(target.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    def __dlpack_device__(self) -> Any:
        return self.numpy().__dlpack_device__()


def deliver(
    names: Sequence[str], results: Sequence[Value], targets: Sequence[OrtValue | None]
) -> list[OrtValue]:
    """Copy each result into its target, or wrap it if it has none. A misfit changes no target."""
    for name, result, target in zip(names, results, targets, strict=True):
        if (
            target is not None
            and result is not target._value
            and target.is_tensor()
            and describe(result) != describe(target._value)
        ):
            raise errors.InvalidArgument(
                f"output {name!r} is {describe(result)}, but is bound to {describe(target._value)}"
            )
    delivered = []
    for result, target in zip(results, targets, strict=True):
        if target is not None and target.is_tensor():
            if result is not target._value:  # State has been written in place.
                target.update_inplace(result)
            delivered.append(target)
        else:
            delivered.append(OrtValue(result))
    return delivered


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
    return Spec(value.dtype) if isinstance(value, np.ndarray) else Spec()

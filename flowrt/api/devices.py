"""ONNX Runtime's descriptions of where a value lives, and flowrt's devices for them."""

from __future__ import annotations

from enum import IntEnum
from functools import cache
from typing import Any

from flowrt import errors
from flowrt.device.backend import Backends
from flowrt.device.settings import Settings


class OrtAllocatorType(IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


class OrtDeviceMemoryType(IntEnum):
    DEFAULT = 0
    HOST_ACCESSIBLE = 5


class OrtMemoryInfoDeviceType(IntEnum):
    CPU = 0
    GPU = 1
    FPGA = 2
    NPU = 3


class OrtDeviceVendorId(IntEnum):
    NONE = 0x0000
    AMD = 0x1002
    NVIDIA = 0x10DE
    ARM = 0x13B5
    MICROSOFT = 0x1414
    HUAWEI = 0x19E5
    QUALCOMM = 0x5143
    INTEL = 0x8086


_Type, _Vendor = OrtMemoryInfoDeviceType, OrtDeviceVendorId
_DML = 4  # a device made with this type is a GPU of Microsoft's
_DEVICES = {
    "cpu": (_Type.CPU, _Vendor.NONE),
    "gpu": (_Type.GPU, _Vendor.NONE),
    "npu": (_Type.NPU, _Vendor.NONE),
    "webgpu": (_Type.GPU, _Vendor.NONE),
    "cuda": (_Type.GPU, _Vendor.NVIDIA),
    "dml": (_DML, _Vendor.MICROSOFT),
    "cann": (_Type.NPU, _Vendor.HUAWEI),
}


class OrtDevice:
    """ONNX Runtime has a native class of this name and a wrapper of it. This one is both."""

    cpu = staticmethod(lambda: _Type.CPU.value)
    gpu = cuda = webgpu = staticmethod(lambda: _Type.GPU.value)
    dml = staticmethod(lambda: _DML)
    fpga = staticmethod(lambda: _Type.FPGA.value)
    npu = cann = staticmethod(lambda: _Type.NPU.value)
    default_memory = staticmethod(lambda: OrtDeviceMemoryType.DEFAULT.value)

    _type: int
    _memory: int
    _vendor: int
    _id: int

    def __init__(self, c_ort_device: OrtDevice | int, *numbers: int) -> None:
        """From another device, or from a type, a memory type, perhaps a vendor, and an id."""
        if isinstance(c_ort_device, OrtDevice) and not numbers:
            vars(self).update(vars(c_ort_device))
        elif isinstance(c_ort_device, int) and len(numbers) in (2, 3):
            self._type, self._memory, self._id = (
                int(c_ort_device),
                int(numbers[0]),
                int(numbers[-1]),
            )
            self._vendor = int(numbers[1]) if len(numbers) == 3 else 0
            if self._type == _DML:
                self._type, self._vendor = _Type.GPU.value, _Vendor.MICROSOFT.value
        else:
            raise ValueError("make an OrtDevice from a name, as in OrtDevice.make('cpu', 0)")

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        if ort_device_name not in _DEVICES:
            raise errors.InvalidArgument(
                f"the device type must be one of {', '.join(_DEVICES)}, got {ort_device_name!r}"
            )
        kind, usual_vendor = _DEVICES[ort_device_name]
        vendor = usual_vendor if vendor_id < 0 else vendor_id
        return OrtDevice(kind, OrtDeviceMemoryType.DEFAULT, vendor, device_id)

    def _get_c_device(self) -> OrtDevice:
        return self

    def device_id(self) -> int:
        return self._id

    def device_type(self) -> int:
        return self._type

    def device_vendor_id(self) -> int:
        return self._vendor

    def device_mem_type(self) -> int:
        return self._memory

    vendor_id = device_vendor_id
    mem_type = device_mem_type


class OrtMemoryInfo:
    device_mem_type = OrtDeviceMemoryType.DEFAULT
    device_vendor_id = 0

    def __init__(self, name: str, allocator: OrtAllocatorType, id: int, kind: OrtMemType) -> None:
        self.name, self.allocator_type, self.device_id, self.mem_type = name, allocator, id, kind


def host_memory(*, arena: bool) -> OrtMemoryInfo:
    kinds = OrtAllocatorType
    allocator = kinds.ORT_ARENA_ALLOCATOR if arena else kinds.ORT_DEVICE_ALLOCATOR
    return OrtMemoryInfo("Cpu", allocator, 0, OrtMemType.DEFAULT)


def memory_named(device: str | OrtDevice, index: int = 0) -> str | None:
    """The device that holds values for a name such as "cuda" or "torch:cpu". None is the host."""
    if isinstance(device, OrtDevice):
        kind, index = _Type(device.device_type()), device.device_id()
        is_cuda = kind == _Type.GPU and device.device_vendor_id() in (_Vendor.NVIDIA, _Vendor.AMD)
        device = "cuda" if is_cuda else kind.name
    if (name := device.lower()) == "cpu":
        return None
    try:
        resolved: str = backend_of(name).resolve(name if ":" in name else f"{name}:{index}")
    except (errors.FlowrtError, AttributeError) as error:
        cause = "its back end does not share them" if type(error) is AttributeError else error
        raise errors.NotImplemented(f"values cannot live on {device!r}: {cause}") from error
    return resolved


def backend_of(device: str) -> Any:
    """For values, which belong to no session."""
    return _backends()[device]


@cache
def _backends() -> Backends:
    return Backends(Settings())

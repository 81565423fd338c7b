"""An ONNX inference runtime on Dask and vector kernels, with ONNX Runtime's API.

What this module exports, with `flowrt.errors`, `flowrt.extend`, `flowrt.backend`,
`flowrt.serve`, `flowrt.testing`, `flowrt.torch` and `flowrt.webnn`, is the public API. Other
modules may change.
"""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from flowrt_kernels.collector import collector_paused as _collector_paused
from flowrt_kernels.interrupts import import_whole as _import_whole
from flowrt_kernels.interrupts import signals_deferred as _signals_deferred

# NumPy and others cannot be imported again once Ctrl-C has cut their import short.
with _signals_deferred(), _collector_paused():
    from flowrt import errors
    from flowrt.api.alias import install_as_onnxruntime
    from flowrt.api.assignment import OrtEpAssignedNode, OrtEpAssignedSubgraph
    from flowrt.api.custom_ops import register_op
    from flowrt.api.devices import (
        OrtAllocatorType,
        OrtDevice,
        OrtDeviceMemoryType,
        OrtDeviceVendorId,
        OrtMemoryInfo,
        OrtMemoryInfoDeviceType,
        OrtMemType,
    )
    from flowrt.api.io_binding import IOBinding
    from flowrt.api.node_arg import NodeArg
    from flowrt.api.options import (
        ExecutionMode,
        ExecutionOrder,
        GraphOptimizationLevel,
        RunOptions,
        SessionOptions,
    )
    from flowrt.api.ort_value import OrtValue
    from flowrt.api.ort_value_vector import OrtValueVector
    from flowrt.api.providers import get_all_providers, get_available_providers, get_device
    from flowrt.api.pyflamert import OptLevel
    from flowrt.api.runtime import (
        disable_telemetry_events,
        enable_telemetry_events,
        set_default_logger_severity,
        set_default_logger_verbosity,
    )
    from flowrt.api.session import InferenceSession
    from flowrt.device.backend import register_backend
    from flowrt.graph.model import ModelMetadata
    from flowrt.version import __version__

if _TYPE_CHECKING:
    from flowrt.pipelines import Pipeline, pipeline

# PyFlameRT's names.
create_session = InferenceSession
PyFlameRTError = errors.FlowrtError

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OptLevel",
    "OrtAllocatorType",
    "OrtDevice",
    "OrtDeviceMemoryType",
    "OrtDeviceVendorId",
    "OrtEpAssignedNode",
    "OrtEpAssignedSubgraph",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtMemoryInfoDeviceType",
    "OrtValue",
    "OrtValueVector",
    "Pipeline",
    "PyFlameRTError",
    "RunOptions",
    "SessionOptions",
    "__version__",
    "create_session",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "errors",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "install_as_onnxruntime",
    "pipeline",
    "register_backend",
    "register_op",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]


def __getattr__(name: str) -> object:
    """These are imported on first use, since they need extras or would slow every start."""
    if name in ("serve", "torch"):
        return _import_whole(f"{__name__}.{name}")
    if name in ("Pipeline", "pipeline"):
        return getattr(_import_whole(f"{__name__}.pipelines"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

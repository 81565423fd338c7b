"""The devices that ship with flowrt. Importing this package registers them."""

from functools import partial

from flowrt.backends.cpu import CpuBackend
from flowrt.backends.cpu.rewrites import fusions
from flowrt.device.backend import Backend, device_kind, register_backend
from flowrt.device.settings import Settings
from flowrt.passes import rule_names
from flowrt_kernels.interrupts import import_whole

WAFERS = {"wse": "wse2", "wse2": "wse2", "wse3": "wse3"}
"""The wafer devices, each with the name of its profile."""


def _wafer(profile: str, settings: Settings) -> Backend:
    import_whole("numpy.ma")  # `np.unique` would import it later.
    import_whole("flowrt.backends.wse.backend")
    from flowrt.backends.wse.backend import WaferBackend

    return WaferBackend(profile, settings)


register_backend("cpu", CpuBackend)
for _device, _profile in WAFERS.items():
    register_backend(_device, partial(_wafer, _profile))


def provider_name(device: str) -> str:
    """What ONNX Runtime would call the device. All the wafers are one provider."""
    kind = device_kind(device)
    return f"{'WSE' if kind in WAFERS else kind.upper()}ExecutionProvider"


def rewrite_names() -> list[str]:
    """Every name that `disabled_rewrites` may hold, in the order that they apply."""
    return [*rule_names(), *(rule.name for stage in fusions.STAGES for rule in stage)]

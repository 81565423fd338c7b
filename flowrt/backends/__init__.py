"""The devices that ship with flowrt. Importing this package registers them."""

from dataclasses import dataclass

from flowrt.backends.cpu import CpuBackend
from flowrt.backends.cpu.rewrites import fusions
from flowrt.device.backend import Backend, device_kind, provider_of, register_backend
from flowrt.device.settings import Settings
from flowrt.passes import rule_names
from flowrt_kernels.interrupts import import_whole

CPU_PROVIDER = "CPUExecutionProvider"
WAFERS = {"wse": "wse2", "wse2": "wse2", "wse3": "wse3"}
"""The wafer devices, each with the name of its profile."""


@dataclass(frozen=True)
class _WaferFactory:
    profile: str
    option_names = ("fabric", "wafer_dtype")

    def __call__(self, settings: Settings) -> Backend:
        import_whole("numpy.ma")  # `np.unique` would import it later.
        import_whole("flowrt.backends.wse.backend")
        from flowrt.backends.wse.backend import WaferBackend

        return WaferBackend(self.profile, settings)


# The CPU comes first: many programs take the first provider, or pass all of them in this order.
register_backend("cpu", CpuBackend, provider=CPU_PROVIDER)
for _device, _profile in WAFERS.items():
    register_backend(_device, _WaferFactory(_profile), provider="WSEExecutionProvider")


def provider_name(device: str) -> str:
    """What ONNX Runtime would call the device."""
    return provider_of(device) or f"{device_kind(device).upper()}ExecutionProvider"


def rewrite_names() -> list[str]:
    """Every name that `disabled_rewrites` may hold, in the order that they apply."""
    on_cpu = [rule.name for stage in (*fusions.STAGES, fusions.INT8_STAGE) for rule in stage]
    return list(dict.fromkeys([*rule_names(), *on_cpu]))

"""The devices that ship with flowrt. Importing this package registers them."""

from dataclasses import dataclass

from flowrt.backends.cpu import CpuBackend
from flowrt.backends.cpu.rewrites import fusions
from flowrt.backends.torch.availability import has_cuda
from flowrt.device.backend import Backend, device_kind, provider_of, register_backend
from flowrt.device.settings import Settings
from flowrt.errors import EPFail
from flowrt.passes import rule_names
from flowrt_kernels.interrupts import import_whole

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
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


# These tune parts of ONNX Runtime's CUDA provider that flowrt does not have.
_WITHOUT_EFFECT = (
    *("arena_extend_strategy", "gpu_mem_limit", "do_copy_in_default_stream", "prefer_nhwc"),
    *("cudnn_conv_algo_search", "cudnn_conv_use_max_workspace", "cudnn_conv1d_pad_to_nc1d"),
    *("enable_skip_layer_norm_strict_mode", "sdpa_kernel", "use_ep_level_unified_stream"),
)


@dataclass(frozen=True)
class _TorchFactory:
    kind: str
    option_names = ("device_id", "use_tf32", "enable_cuda_graph", *_WITHOUT_EFFECT)

    def __call__(self, settings: Settings) -> Backend:
        try:
            import_whole("torch")
        except ModuleNotFoundError as error:
            raise EPFail(
                f"the device {self.kind!r} needs torch: run `pip install 'flowrt[torch]'`"
            ) from error
        import_whole("flowrt.backends.torch.backend")
        from flowrt.backends.torch.backend import TorchBackend

        return TorchBackend(self.kind, settings)

    def is_available(self) -> bool:
        return self.kind != "cuda" or has_cuda()


# The CPU comes first: many programs take the first provider, or pass all of them in this order.
register_backend("cpu", CpuBackend, provider=CPU_PROVIDER)
register_backend("cuda", _TorchFactory("cuda"), provider=CUDA_PROVIDER)
for _device in ("mps", "xpu", "torch"):
    register_backend(_device, _TorchFactory(_device))
for _device, _profile in WAFERS.items():
    register_backend(_device, _WaferFactory(_profile), provider="WSEExecutionProvider")


def provider_name(device: str) -> str:
    """What ONNX Runtime would call the device."""
    return provider_of(device) or f"{device_kind(device).upper()}ExecutionProvider"


def rewrite_names() -> list[str]:
    """Every name that `disabled_rewrites` may hold, in the order that they apply."""
    on_cpu = [rule.name for stage in (*fusions.STAGES, fusions.INT8_STAGE) for rule in stage]
    return list(dict.fromkeys([*rule_names(), *on_cpu]))

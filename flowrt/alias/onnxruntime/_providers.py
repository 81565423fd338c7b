"""The wafer simulator is not listed: programs take the last provider to be the CPU.

A session that names `WSEExecutionProvider` still gets it.
"""

from flowrt.backends import CPU_PROVIDER, CUDA_PROVIDER
from flowrt.device.backend import provider_kinds

__all__ = ["get_all_providers", "get_available_providers"]


def get_available_providers() -> list[str]:
    return [CUDA_PROVIDER, CPU_PROVIDER] if provider_kinds(CUDA_PROVIDER) else [CPU_PROVIDER]


def get_all_providers() -> list[str]:
    return get_available_providers()

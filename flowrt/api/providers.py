"""ONNX Runtime's execution providers, as names for flowrt's devices."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, repeat
from typing import Any

from flowrt.backends import CPU_PROVIDER, CUDA_PROVIDER
from flowrt.device.backend import available_providers, provider_kinds, provider_of
from flowrt.device.settings import Settings

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]
ProviderOptions = Sequence[Mapping[str, Any] | None] | Mapping[str, Any]


def get_available_providers() -> list[str]:
    return available_providers()


def get_all_providers() -> list[str]:
    return get_available_providers()


def get_device() -> str:
    return "GPU" if provider_kinds(CUDA_PROVIDER) else "CPU"


def choose_providers(
    providers: Providers | None, options: ProviderOptions | None, settings: Settings
) -> tuple[dict[str, dict[str, str]], Settings]:
    """The usable providers with their options, in order of preference, and the settings to use.

    A first provider other than the CPU's decides the device. Otherwise `settings.device` stands.
    """
    device, own = settings.device, dict(settings.backend_options)
    chosen: dict[str, dict[str, str]] = {}
    for name, given in _pairs(providers or (), options if providers else None):
        if isinstance(name, str) and provider_kinds(name):
            chosen.setdefault(name, {str(key): str(value) for key, value in given.items()})
        else:
            known = ", ".join(available_providers())
            warnings.warn(f"provider {name!r} is not available; flowrt has {known}", stacklevel=4)
    for name, given in chosen.items():
        if given and name != CPU_PROVIDER:  # ONNX Runtime lets any option pass for the CPU.
            own |= {kind: {**own.get(kind, {}), **given} for kind in provider_kinds(name)}
    preferred = next(iter(chosen), CPU_PROVIDER)
    if preferred not in (CPU_PROVIDER, provider_of(device)):
        device = provider_kinds(preferred)[0]
    names = [provider_of(device) or CPU_PROVIDER, *chosen, CPU_PROVIDER]
    settings = replace(settings, device=device, backend_options=own)
    return {name: chosen.get(name, {}) for name in names}, settings


def _pairs(
    providers: Providers, options: ProviderOptions | None
) -> list[tuple[object, Mapping[str, Any]]]:
    """ONNX Runtime lets malformed lists pass, so programs written for it hold them."""
    entries = [providers] if isinstance(providers, str) else list(providers)
    listed = [options] if isinstance(options, Mapping) else list(options or ())
    pairs: list[tuple[object, Mapping[str, Any]]] = []
    for entry, given in zip(entries, chain(listed, repeat(None)), strict=False):
        name, own = entry if isinstance(entry, tuple | list) and len(entry) == 2 else (entry, given)
        pairs.append((name, own if isinstance(own, Mapping) else {}))
    return pairs

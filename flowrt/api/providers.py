"""ONNX Runtime's execution providers, as names for flowrt's devices."""

import warnings
from collections.abc import Mapping, Sequence
from itertools import chain, repeat
from typing import Any

CPU_PROVIDER = "CPUExecutionProvider"

# The CPU comes first: many programs take the first provider, or pass all of them in this order.
PROVIDER_DEVICES = {CPU_PROVIDER: "cpu", "WSEExecutionProvider": "wse"}

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]
ProviderOptions = Sequence[Mapping[str, Any] | None] | Mapping[str, Any]


def get_available_providers() -> list[str]:
    return list(PROVIDER_DEVICES)


def get_all_providers() -> list[str]:
    return get_available_providers()


def get_device() -> str:
    return "CPU"


def choose_providers(
    providers: Providers | None, options: ProviderOptions | None, device: str
) -> tuple[dict[str, dict[str, str]], str]:
    """The usable providers with their options, in order of preference, and the device to use.

    A first provider other than the CPU's decides the device. Otherwise `device` stands.
    """
    chosen: dict[str, dict[str, str]] = {}
    for name, given in _pairs(providers or (), options if providers else None):
        if isinstance(name, str) and name in PROVIDER_DEVICES:
            chosen.setdefault(name, {str(key): str(value) for key, value in given.items()})
        else:
            available = ", ".join(PROVIDER_DEVICES)
            warnings.warn(
                f"provider {name!r} is not available; flowrt has {available}", stacklevel=4
            )
    preferred = PROVIDER_DEVICES[next(iter(chosen), CPU_PROVIDER)]
    if preferred != "cpu" and not device.startswith(preferred):
        device = preferred
    names = [provider_of(device) or CPU_PROVIDER, *chosen, CPU_PROVIDER]
    return {name: chosen.get(name, {}) for name in names}, device


def provider_of(device: str) -> str | None:
    return next((name for name, kind in PROVIDER_DEVICES.items() if device.startswith(kind)), None)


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

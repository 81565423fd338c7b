"""Show what runs where, and for how long. Most programs never ask, so its names load when used."""

from typing import TYPE_CHECKING

from flowrt_kernels.interrupts import import_whole

if TYPE_CHECKING:
    from flowrt.observe.plan import Plan
    from flowrt.observe.profiler import Profiler
    from flowrt.observe.trace import Trace

__all__ = ["Plan", "Profiler", "Trace"]


def __getattr__(name: str) -> object:
    if name in __all__:
        return getattr(import_whole(f"{__name__}.{name.lower()}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

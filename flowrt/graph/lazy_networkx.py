"""networkx, imported when it is first used. That takes 0.1 s and 20 MB, and a run has no need."""

from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Any

from flowrt_kernels.interrupts import import_whole
from flowrt_kernels.locks import after_fork, renew_cached_properties

__all__ = ["nx"]


@cache
def _networkx() -> ModuleType:
    module = import_whole("networkx")
    after_fork(lambda: renew_cached_properties(module.Graph, module.DiGraph))
    return module


class _LazyModule:
    def __getattr__(self, name: str) -> Any:
        return getattr(_networkx(), name)


if TYPE_CHECKING:
    import networkx as nx
else:
    nx = _LazyModule()

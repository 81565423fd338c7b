"""Load a model's kernels together, and compile those that are missing on all the cores."""

import atexit
import contextlib
import gc
import importlib
import os
import pkgutil
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from flowrt_kernels.collector import collector_paused
from flowrt_kernels.cores import available_cores, requested_threads
from flowrt_kernels.interrupts import uninterrupted
from flowrt_kernels.locks import ForkSafeLock
from flowrt_kernels.simd.compiler.fingerprint import code_size
from flowrt_kernels.simd.compiler.kernel import BY_MODULE, EXPECTED, Compiled
from flowrt_kernels.simd.compiler.pool import Pool, can_start_python, claimed_from_input

_KERNELS = "flowrt_kernels.simd"
_CODEGEN = f"{__package__}.codegen"
# Starting a process costs about as much as compiling half of this much bytecode.
_BYTES_PER_PROCESS = 12_000
_MOST_PROCESSES = 8  # Each takes about 200 MB.

_lock = ForkSafeLock()
_pool: Pool | None = None
"""The pool that compiles ahead, until a call of `load_modules` takes it over."""
_loading: list[list[Compiled]] = []
"""The calls of `load_modules` under way. They share out the cores themselves."""


def load_expected() -> None:
    """Load the modules of the kernels that tapes have been given.

    Whole modules load, so that a later shape which picks another kernel does not stop to compile.
    """
    if EXPECTED or _pool:
        with _lock:
            load_modules([EXPECTED.pop() for _ in range(len(EXPECTED))])


def load_modules(modules: Iterable[str]) -> int:
    """Load their kernels, and return how many there are."""
    kernels = [kernel for module in modules for kernel in BY_MODULE[module]]
    _loading.append(kernels)
    try:
        _share([kernel for kernel in kernels if not kernel.load(may_compile=False)], Compiled.load)
        return len([kernel.load() for kernel in kernels])
    finally:
        _loading.remove(kernels)


def compile_modules(modules: Iterable[str]) -> int:
    """As `load_modules`, but only into the cache, so the code may be for another processor."""
    kernels = [kernel for module in modules for kernel in BY_MODULE[module]]
    _share([kernel for kernel in kernels if not kernel.cached()], Compiled.compile)
    return len([kernel.cached() or kernel.compile() for kernel in kernels])


def all_modules() -> list[str]:
    """Import every module that may hold vector kernels, and return their names."""
    found = pkgutil.walk_packages(importlib.import_module(_KERNELS).__path__, f"{_KERNELS}.")
    # The compiler's own modules hold no kernels, and would import Numba.
    names = [module.name for module in found if not module.name.startswith(__package__)]
    return [importlib.import_module(name).__name__ for name in names]


def compile_ahead(needed: Compiled) -> None:
    """While this process compiles `needed`, let others start on what else the model will need.

    Packing a model's weights compiles a few small kernels before the others are known.
    """
    if needed.function.__module__.startswith(_KERNELS) and not _loading:
        expected = [kernel for module in [*EXPECTED] for kernel in BY_MODULE[module]]
        others = [kernel for kernel in expected if kernel is not needed and not kernel.is_loaded]
        sizes = _sizes([kernel for kernel in others if not kernel.cached()])
        # A first compile is seldom the last, and another process can import Numba meanwhile.
        _offer(sizes, max(sum(sizes.values()) // _BYTES_PER_PROCESS, _CODEGEN not in sys.modules))


def _share(missing: Sequence[Compiled], compile: Callable[[Compiled], object]) -> None:
    """Compile some of the kernels here while other processes compile the rest, if that pays."""
    sizes = _sizes(missing)
    worthwhile = sum([*sizes.values()][1:]) // _BYTES_PER_PROCESS
    with contextlib.ExitStack() as stack:
        if pool := uninterrupted(_take_pool, sizes, min(len(sizes) - 1, worthwhile), stack):
            for module in filter(pool.claim, _apart_first(sizes, pool)):
                for kernel in missing:
                    if kernel.function.__module__ == module:
                        compile(kernel)
            if not all(map(pool.claim, sizes)):
                gc.collect()  # Numba's garbage is freed now, while there is nothing else to do.
                pool.wait()


def _take_pool(modules: Iterable[str], processes: int, owner: contextlib.ExitStack) -> Pool | None:
    """From here on, no other thread can add to the pool. It closes with its `owner`."""
    global _pool
    _offer(modules, processes)
    pool, _pool = _pool, None
    if pool:
        owner.callback(pool.close)
    return pool


def _apart_first(modules: Iterable[str], pool: Pool) -> list[str]:
    """A package's modules share helper functions, so it is best left to one who has begun it."""
    begun = {module.rpartition(".")[0] for module in pool.claimed_by_others()}
    return sorted(modules, key=lambda module: module.rpartition(".")[0] in begun)


def _sizes(kernels: Iterable[Compiled]) -> dict[str, int]:
    """The bytecode that each module compiles, largest first. Users' own modules are left out."""
    sizes: dict[str, int] = {}
    for kernel in kernels:
        if (module := kernel.function.__module__).startswith(_KERNELS):
            sizes[module] = max(sizes.get(module, 0), code_size(kernel.function))
    return dict(sorted(sizes.items(), key=lambda pair: (-pair[1], pair[0])))


def _offer(modules: Iterable[str], processes: int) -> None:
    """Offer modules to the pool, after growing it to this many processes, as far as cores allow."""
    global _pool
    if _pool and _pool.is_inherited:
        _pool = None
    cores = min(available_cores(), requested_threads() or _MOST_PROCESSES, _MOST_PROCESSES)
    if (count := min(cores - 1, processes)) > 0 and can_start_python():
        # There may be no cache to write, or no room for a process.
        with contextlib.suppress(OSError, RuntimeError):
            _pool = _pool or Pool(__name__)
            _pool.grow_to(count)
    if _pool:
        _pool.offer(modules)


@atexit.register
def _close_pool() -> None:
    global _pool
    pool, _pool = _pool, None
    if pool:
        pool.close()


def _serve(claims: Path) -> None:
    with collector_paused():
        importlib.import_module(_CODEGEN).prepare()
    for module in claimed_from_input(claims):
        importlib.import_module(module)
        # Last first, since a module's packing kernel comes first, and the parent needs it now.
        for kernel in reversed(BY_MODULE[module]):
            kernel.cached() or kernel.compile()
    os._exit(0)  # Freeing Numba's objects would keep the parent waiting.


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))

"""Compile many kernels at once, on all the cores.

Numba holds the GIL, so the other cores get processes of their own. Each process goes through one
list of modules, and claims a module by making a folder of its name. Results come back through the
cache. Whatever a helper process fails to leave there is compiled as usual, so none is relied on.
"""

import importlib
import os
import pkgutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from flowrt_kernels.cores import available_cores, requested_threads
from flowrt_kernels.locks import ForkSafeLock
from flowrt_kernels.simd.compiler import cache
from flowrt_kernels.simd.compiler.fingerprint import code_size
from flowrt_kernels.simd.compiler.kernel import BY_MODULE, EXPECTED, Compiled

_KERNELS = "flowrt_kernels.simd"
# Starting a process costs about as much as compiling half of this much bytecode.
_BYTES_PER_HELPER = 12_000
_MOST_PROCESSES = 8  # Each takes about 200 MB.

_lock = ForkSafeLock()


def load_expected() -> None:
    """Load the modules of the kernels that tapes have been given.

    Whole modules load, so that a later shape which picks another kernel does not stop to compile.
    """
    if EXPECTED:
        with _lock:
            load_modules([EXPECTED.pop() for _ in range(len(EXPECTED))])


def load_modules(modules: Iterable[str]) -> int:
    """Load their kernels, and return how many there are."""
    kernels = [kernel for module in modules for kernel in BY_MODULE[module]]
    _share([kernel for kernel in kernels if not kernel.load(may_compile=False)], Compiled.load)
    return len([kernel.load() for kernel in kernels])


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


def _share(missing: Sequence[Compiled], compile: Callable[[Compiled], object]) -> None:
    """Compile some of the kernels here while helpers compile the rest, if that pays."""
    sizes: dict[str, int] = {}
    for kernel in missing:
        if (module := kernel.function.__module__).startswith(_KERNELS):
            sizes[module] = max(sizes.get(module, 0), code_size(kernel.function))
    modules = sorted(sizes, key=lambda module: (-sizes[module], module))
    cores = min(available_cores(), requested_threads() or _MOST_PROCESSES, _MOST_PROCESSES)
    worthwhile = sum(map(sizes.__getitem__, modules[1:])) // _BYTES_PER_HELPER
    count = min(cores - 1, len(modules) - 1, worthwhile)
    if count < 1 or not _can_start_python():
        return
    with ExitStack() as stack:
        try:
            claims = TemporaryDirectory(dir=cache.made_directory(), ignore_cleanup_errors=True)
            folder = Path(stack.enter_context(claims))
            helpers = [_start_helper(folder, modules, stack) for _ in range(count)]
        except (OSError, RuntimeError):  # There is no cache to write, or no room for a process.
            return
        for module in _claimed(folder, modules):
            for kernel in missing:
                if kernel.function.__module__ == module:
                    compile(kernel)
        for helper in helpers:
            helper.wait()


def _can_start_python() -> bool:
    """In a frozen or embedding program, `sys.executable` would start that program again."""
    is_python = Path(sys.executable or "").name.lower().startswith("python")
    return is_python and not hasattr(sys, "frozen")


def _start_helper(folder: Path, modules: list[str], stack: ExitStack) -> "subprocess.Popen[bytes]":
    helper = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, folder, *modules],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    stack.enter_context(helper)
    stack.callback(helper.kill)
    return helper


def _claimed(folder: Path, modules: Iterable[str]) -> Iterator[str]:
    for module in modules:
        try:
            (folder / module).mkdir()
        except OSError:
            continue
        yield module


if __name__ == "__main__":
    for claimed in _claimed(Path(sys.argv[1]), sys.argv[2:]):
        compile_modules([importlib.import_module(claimed).__name__])

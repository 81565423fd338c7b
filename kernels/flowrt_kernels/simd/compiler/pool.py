"""Processes that compile beside this one, since Numba holds the GIL.

Each is sent the same names of modules, and claims a module by making a folder of its name. So does
this process. Results come back through the cache, and what is missing there is compiled as usual,
so no process is relied on.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

from flowrt_kernels.simd.compiler import cache

_IDLE_SECONDS = 20


class Pool:
    def __init__(self, main_module: str) -> None:
        """Each process runs `main_module`, which gets the folder of claims and reads the names."""
        self._main_module, self._owner = main_module, os.getpid()
        self._claims = Path(tempfile.mkdtemp(dir=cache.made_directory()))
        self._processes: list[subprocess.Popen[bytes]] = []
        self._offered: list[str] = []
        self._own: set[str] = set()

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child, which must leave its parent's processes alone."""
        return self._owner != os.getpid()

    def grow_to(self, count: int) -> None:
        for _ in range(count - sum(process.poll() is None for process in self._processes)):
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", self._main_module, self._claims],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            self._processes.append(process)
            _send(process, self._offered)

    def offer(self, modules: Iterable[str]) -> None:
        new = [module for module in modules if module not in self._offered]
        self._offered += new
        for process in self._processes:
            _send(process, new)

    def claim(self, module: str) -> bool:
        """Whether the module is this process's to compile."""
        if claim(self._claims, module):
            self._own.add(module)
        return module in self._own

    def claimed_by_others(self) -> set[str]:
        return {name for name in self._offered if (self._claims / name).exists()} - self._own

    def wait(self) -> None:
        for process in self._processes:
            # An empty line ends the list. Closing would not, if a forked child holds the pipe.
            _send(process, [""])
        for process in self._processes:
            process.wait()

    def close(self) -> None:
        if not self.is_inherited:
            for process in self._processes:
                with process:
                    process.kill()
            shutil.rmtree(self._claims, ignore_errors=True)


def can_start_python() -> bool:
    """In a frozen or embedding program, `sys.executable` would start that program again."""
    is_python = Path(sys.executable or "").name.lower().startswith("python")
    return is_python and not hasattr(sys, "frozen")


def claimed_from_input(claims: Path) -> Iterator[str]:
    """In a pool's process: each module that it wins. It exits if a session is made but not run."""
    while True:
        idle = threading.Timer(_IDLE_SECONDS, os._exit, [0])
        idle.start()
        line = sys.stdin.readline()
        idle.cancel()
        if not line:  # The parent has died.
            shutil.rmtree(claims, ignore_errors=True)
        if not (module := line.strip()):
            return
        if claim(claims, module):
            yield module


def claim(folder: Path, module: str) -> bool:
    try:
        (folder / module).mkdir()
    except OSError:
        return False
    return True


def _send(process: "subprocess.Popen[bytes]", lines: Iterable[str]) -> None:
    if process.stdin and process.poll() is None:
        with contextlib.suppress(OSError):  # It has just died.
            process.stdin.write("".join(f"{line}\n" for line in lines).encode())

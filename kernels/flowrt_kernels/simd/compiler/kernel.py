"""Decorators that mark functions for compiling, which happens when one is first needed.

With a warm cache, a process loads object code through llvmlite and never imports Numba.
"""

from __future__ import annotations

import ctypes
import importlib
import logging
import pkgutil
import typing
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, ClassVar, TypeVar

from flowrt_kernels.interrupts import uninterrupted
from flowrt_kernels.locks import cached_property
from flowrt_kernels.simd.compiler import cache, host
from flowrt_kernels.simd.compiler.fingerprint import fingerprint

_Function = TypeVar("_Function", bound=Callable[..., Any])

_log = logging.getLogger("flowrt.compile")
_by_module: defaultdict[str, list[Compiled]] = defaultdict(list)


def inline(function: _Function) -> _Function:
    """A helper for compiled code, expanded at each call: constant arguments specialize it."""
    vars(function)["linkage"] = "alwaysinline"
    return function


def noinline(function: _Function) -> _Function:
    """A large helper for compiled code, of which a kernel holds one copy."""
    vars(function)["linkage"] = "noinline"
    return function


class NativeCodeError(RuntimeError):
    """Machine code could not be made or loaded, so the caller should use NumPy's operators."""


class Compiled:
    """A function with machine code of its own, entered with 64-bit integers."""

    # How many leading parameters are passed directly. The rest come in a record. None means all.
    direct: ClassVar[int | None] = None

    def __init__(self, function: Callable[..., int | None]) -> None:
        self.function = typing.cast(FunctionType, inline(function))
        self.name = f"{function.__module__.rpartition('.')[2]}.{function.__name__.lstrip('_')}"
        self._address = 0
        self._problem = ""
        _by_module[function.__module__].append(self)

    def load(self) -> int:
        """The address of the machine code.

        A module's kernels load together, so that a shape which picks another of them later
        does not stop to compile.
        """
        if not self._address:
            for sibling in _by_module[self.function.__module__]:
                if not sibling._address:
                    uninterrupted(sibling._link)
        return self._address

    def _link(self) -> None:
        """A failure is remembered, since each attempt may compile for seconds."""
        if self._problem:
            raise NativeCodeError(self._problem)
        try:
            host.require_llvm()
            self._address = self._address or host.link(self._code(), "entry")
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            self._problem = f"the {self.name} kernel cannot be compiled or loaded ({cause})"
            raise NativeCodeError(self._problem) from error

    def _code(self) -> bytes:
        key = f"{self.name}-{fingerprint(self.function)}"
        code = cache.read(key)
        if code is None:
            _log.info("compiling the %s kernel for this processor (first use only)", self.name)
            from flowrt_kernels.simd.compiler.codegen import object_code

            code = object_code(self.function, self.direct)
            cache.write(key, code)
        return code


class Kernel(Compiled):
    """`function(lo, hi, thread, ...)` does jobs `lo` to `hi - 1`, and may return True to fail.

    The other parameters are pointers, `int`, `float` (32 bits), `bool`, and tuples of these.
    """

    direct = 3

    @cached_property
    def parameters(self) -> tuple[type, ...]:
        """The type of each word of the record."""
        hints = typing.get_type_hints(self.function)
        hints.pop("return", None)
        return tuple(word for hint in list(hints.values())[self.direct :] for word in _words(hint))


class Routine(Compiled):
    """A function that Python calls with integers and addresses. It runs without the GIL."""

    @cached_property
    def call(self) -> Callable[..., int]:
        words = [ctypes.c_void_p] * self.function.__code__.co_argcount
        return ctypes.CFUNCTYPE(ctypes.c_int64, *words)(self.load())


kernel = Kernel
routine = Routine


def fields(hint: Any) -> tuple[Any, ...]:
    """The annotations of a tuple's items. Empty for any other type."""
    if typing.get_origin(hint) is tuple:
        return typing.get_args(hint)
    if isinstance(hint, type) and issubclass(hint, tuple):
        return tuple(typing.get_type_hints(hint).values())
    return ()


def _words(hint: Any) -> Iterator[type]:
    if not fields(hint):
        yield hint
    for field in fields(hint):
        yield from _words(field)


def warm() -> int:
    """Compile every kernel that the cache lacks, and return how many kernels there are."""
    package = importlib.import_module("flowrt_kernels.simd")
    modules = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    # The compiler's own modules hold no kernels, and would import Numba.
    names = [found.name for found in modules if not found.name.startswith(__package__)]
    for name in names:
        importlib.import_module(name)
    return len([compiled.load() for name in names for compiled in _by_module[name]])

"""Decorators that mark functions for compiling, which happens when one is first needed.

With a warm cache, a process loads object code through llvmlite and never imports Numba.
"""

from __future__ import annotations

import ctypes
import logging
import typing
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, ClassVar, TypeVar

from flowrt_kernels.collector import collector_paused
from flowrt_kernels.interrupts import uninterrupted
from flowrt_kernels.locks import cached_property
from flowrt_kernels.simd.compiler import cache, host
from flowrt_kernels.simd.compiler.fingerprint import fingerprints

_Function = TypeVar("_Function", bound=Callable[..., Any])

_log = logging.getLogger("flowrt.compile")

BY_MODULE: defaultdict[str, list[Compiled]] = defaultdict(list)
"""All that has been declared so far. A module's kernels share helpers, so they compile together."""

EXPECTED: set[str] = set()
"""Modules whose kernels a model may need, if not for this shape then for another."""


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
        BY_MODULE[function.__module__].append(self)

    @property
    def is_loaded(self) -> bool:
        return bool(self._address)

    def expect(self) -> None:
        """Have this kernel's module compiled with the rest of the model: see `batch`."""
        if not self._address:
            EXPECTED.add(self.function.__module__)

    def load(self, may_compile: bool = True) -> int:
        """The address of the machine code. 0 if it is not in the cache and may not be compiled."""
        if not self._address:
            uninterrupted(self._link, may_compile)
        return self._address

    def _link(self, may_compile: bool) -> None:
        """A failure is remembered, since each attempt may compile for seconds."""
        if self._problem:
            raise NativeCodeError(self._problem)
        try:
            host.require_llvm()
            if not self._address and (code := self.cached() or (may_compile and self._make())):
                self._address = host.link(code, "entry")
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            self._problem = f"the {self.name} kernel cannot be compiled or loaded ({cause})"
            raise NativeCodeError(self._problem) from error

    def _make(self) -> bytes:
        from flowrt_kernels.simd.compiler.batch import compile_ahead

        compile_ahead(self)
        return self.compile()

    def _keys(self) -> list[str]:
        return [f"{self.name}-{digest}" for digest in fingerprints(self.function)]

    def cached(self) -> bytes | None:
        return next(filter(None, map(cache.read, self._keys())), None)

    def compile(self) -> bytes:
        """Make the object code, and keep it in the cache."""
        _log.info("compiling the %s kernel for this processor (first use only)", self.name)
        with collector_paused():
            from flowrt_kernels.simd.compiler.codegen import object_code

        code = object_code(self.function, self.direct)
        cache.write(self._keys()[0], code)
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
        # A routine may be needed where compiling would be too late, as while Python exits.
        for sibling in BY_MODULE[self.function.__module__]:
            sibling.load()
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

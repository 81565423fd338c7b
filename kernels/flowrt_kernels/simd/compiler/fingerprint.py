"""A digest of everything that decides a kernel's machine code, so that the cache is never stale.

It follows the code that is in memory, not the files: a file may have changed since it was
imported, and an edit to a launcher or a comment should compile nothing.
"""

import enum
import functools
import hashlib
import importlib.util
import sys
import typing
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

import numpy as np

from flowrt_kernels.simd.compiler import host


def fingerprints(function: FunctionType) -> list[str]:
    """Of the code that would be compiled here, and then of code for this processor's family."""
    own = host.CPU, sorted(host.FEATURES.items())
    targets = [host.FAMILY] if host.PORTABLE else [own, host.FAMILY]
    return [
        hashlib.sha256(repr((_toolchain(), target, _digest(function))).encode()).hexdigest()[:32]
        for target in targets
    ]


def code_size(function: FunctionType) -> int:
    """The bytes of bytecode in it and its helpers, which tell roughly how long it compiles."""
    found, pending = {function}, [function]
    while pending:
        caller = pending.pop()
        for value in map(caller.__globals__.get, caller.__code__.co_names):
            if isinstance(value, FunctionType) and hasattr(value, "linkage") and value not in found:
                found.add(value)
                pending.append(value)
    return sum(len(each.__code__.co_code) for each in found)


@functools.cache
def _toolchain() -> bytes:
    import llvmlite

    numba = importlib.util.find_spec("numba")
    if numba is None or numba.origin is None:
        raise ModuleNotFoundError("flowrt's vector kernels need numba: pip install numba")
    # Importing Numba, or the package metadata, would cost more than loading every kernel.
    files = [Path(numba.origin).with_name("_version.py")]
    files += sorted(Path(__file__).parent.rglob("*.py"))
    machine = host.ARCHITECTURE, sys.platform, host.DISABLED_FEATURES, host.LANES
    versions = (sys.version_info[:2], llvmlite.__version__)
    sources = b"".join(file.read_bytes() for file in files)
    return hashlib.sha256(repr((machine, versions)).encode() + sources).digest()


@functools.cache
def _digest(function: FunctionType) -> str:
    code = function.__code__
    parts = [
        function.__qualname__,
        code,
        function.__defaults__,
        function.__kwdefaults__,
        vars(function),
        typing.get_type_hints(function),
        [cell.cell_contents for cell in function.__closure__ or ()],
        list(_reached(function.__globals__, code.co_names)),
    ]
    return hashlib.sha256(_describe(parts).encode()).hexdigest()


def _reached(namespace: dict[str, object], names: tuple[str, ...]) -> Iterator[object]:
    """The globals that `names` refer to, and their attributes where they are modules."""
    for name in names:
        value = namespace.get(name)
        if isinstance(value, ModuleType):
            yield value.__name__, [vars(value).get(attribute) for attribute in names]
        else:
            yield value


def _describe(value: object) -> str:
    match value:
        case None | str() | bytes() | int() | float():
            return repr(value)
        case FunctionType():
            return _digest(value) if hasattr(value, "linkage") else value.__qualname__
        case CodeType():
            return _describe((value.co_code, value.co_consts, value.co_names, value.co_varnames))
        case enum.EnumType():
            return repr(list(value))
        case type() if issubclass(value, tuple):
            return _describe_fields(value)
        case dict():
            return _describe(list(value.items()))
        case tuple() | list():
            return f"{type(value).__name__}({', '.join(map(_describe, value))})"
        case np.ndarray():
            return repr((value.dtype, value.shape, value.tobytes()))
        case _ if typing.get_origin(value):
            return _describe(typing.get_args(value))
    # A function's repr holds its address, which differs in each process.
    if callable(value) and hasattr(value, "__name__"):
        return f"{getattr(value, '__module__', '')}.{value.__name__}"
    return repr(value)


@functools.cache
def _describe_fields(record: type) -> str:
    fields = typing.get_type_hints(record), getattr(record, "_field_defaults", None)
    return record.__name__ + _describe(fields)

"""What decides a pipeline's results: its code, its settings and its files.

A data-set job resumes only if all of them are the same. Code counts by what it does, so comments,
line numbers and the rest of a script may change. A pickle would not do: it holds those, names a
class without its code, and orders sets differently in each process.
"""

from __future__ import annotations

import copyreg
import hashlib
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from flowrt.api.identity import engine_identity
from flowrt.api.session import InferenceSession
from flowrt.pipelines.base import Pipeline
from flowrt.pipelines.folder import ModelFolder
from flowrt.pipelines.tokenizer import Tokenizer
from flowrt.schedule.serialization import is_users
from flowrt.version import __version__

_NOT_CODE = ("__doc__", "__module__", "__firstlineno__", "__slotnames__", "__annotations__")
_NOT_SETTINGS = ("session", "folder", "defaults", "allow_paths")
_MOST_DEPTH = 100


def pipeline_identity(pipeline: Pipeline) -> dict[str, Any]:
    """An error about resuming names the keys that differ."""
    state = {name: v for name, v in pipeline.__getstate__().items() if name not in _NOT_SETTINGS}
    state["settings"] = sorted(pipeline.settings.items())
    digest = _Digests(type(pipeline))
    return engine_identity(pipeline.session._engine) | {
        "pipeline": type(pipeline).__name__,
        "version of the pipeline's code": [__version__, digest(type(pipeline))],
        "version of the model folder's files": digest(pipeline.folder),
        "choice of pipeline settings": digest(sorted(state.items())),
    }


class _Digests:
    """Hashes any value, alike in every process."""

    def __init__(self, pipeline: type) -> None:
        self._packages = {_package(base) for base in pipeline.__mro__ if issubclass(base, Pipeline)}
        # Each value is kept beside its digest, so that no other gets its id.
        self._known: dict[int, tuple[object, str]] = {}

    def __call__(self, value: Any, depth: int = 0) -> str:
        if value is None or type(value) in (str, int, float, complex, bool):
            return ascii(value)
        if isinstance(value, bytes):
            return hashlib.blake2b(value, digest_size=16).hexdigest()
        if id(value) not in self._known:
            self._known[id(value)] = value, "itself"
            parts = [self(part, depth + 1) for part in self._parts(value) if depth < _MOST_DEPTH]
            if isinstance(value, set | frozenset):
                parts.sort()
            self._known[id(value)] = value, self(" ".join([type(value).__name__, *parts]).encode())
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> Iterable[Any]:
        match value:
            case list() | tuple() | set() | frozenset():
                return value
            case dict():
                return value.items()
            case np.ndarray():
                content = value.tolist() if value.dtype.hasobject else value.tobytes()
                return [str(value.dtype), value.shape, content]
            case InferenceSession():
                return [engine_identity(value._engine)]
            case ModelFolder():
                return sorted(item for item in value.contents.items() if item[1] is not None)
            case Tokenizer():
                return [value.folder]
            case ModuleType():
                return [value.__name__]
            case CodeType():
                return [value.co_code, value.co_names, value.co_consts]
            case property():
                return [value.fget]
            case object(func=method) if type(value).__name__ == "cached_property":
                return [method]
            case FunctionType() if self._is_own(value):
                cells = [cell.cell_contents for cell in value.__closure__ or ()]
                defaults = [value.__defaults__, value.__kwdefaults__]
                return [value.__code__, *defaults, *cells, *self._globals_used(value)]
            case type() if self._is_own(value):
                return [
                    *value.__bases__,
                    *(i for i in vars(value).items() if i[0] not in _NOT_CODE),
                ]
            case FunctionType() | type():
                return [value.__module__, value.__qualname__]
        return [value.__wrapped__] if hasattr(value, "__wrapped__") else _pickled_parts(value)

    def _is_own(self, value: Any) -> bool:
        """Whether its code counts. A library's does not, unless the pipeline comes from it."""
        module = value.__name__ if isinstance(value, ModuleType) else value.__module__ or ""
        package = module.partition(".")[0]
        is_own = package in self._packages or module not in sys.modules or is_users(module)
        return is_own and package != "flowrt"

    def _globals_used(self, function: FunctionType) -> Iterator[Any]:
        """The values that a function names, also those inside the user's other modules."""
        names = sorted(set(_names(function.__code__)))
        scopes, done = [function.__globals__], set()
        for scope in scopes:
            for value in (scope[name] for name in names if name in scope):
                yield value
                if isinstance(value, ModuleType) and value not in done and self._is_own(value):
                    done.add(value)
                    scopes.append(vars(value))


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _pickled_parts(value: Any) -> Iterable[Any]:
    """Nothing for what cannot be pickled, such as a lock, which then counts only by its type."""
    reduce = copyreg.dispatch_table.get(type(value), lambda each: each.__reduce_ex__(4))
    try:
        parts = reduce(value)
    except Exception:  # Each class refuses in its own way.
        return []
    if isinstance(parts, str):
        return [parts]
    return [list(part) if isinstance(part, Iterator) else part for part in parts]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)

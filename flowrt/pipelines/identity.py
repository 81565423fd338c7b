"""What decides a pipeline's results: its code, its settings and its files.

A data-set job resumes only if all of them are the same. Code counts by what it does, so comments,
line numbers and the rest of a script may change.
"""

from __future__ import annotations

import hashlib
import pickle
import sys
from collections.abc import Iterator
from functools import cached_property
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from flowrt.api.identity import engine_identity
from flowrt.api.session import InferenceSession
from flowrt.pipelines.base import Pipeline
from flowrt.pipelines.folder import ModelFolder
from flowrt.pipelines.tokenizer import Tokenizer
from flowrt.schedule.serialization import is_users
from flowrt.version import __version__

_NOT_CODE = ("__doc__", "__module__", "__firstlineno__", "__slotnames__", "__annotations__")
_NOT_SETTINGS = ("session", "folder", "defaults", "allow_paths")


def pipeline_identity(pipeline: Pipeline) -> dict[str, Any]:
    """An error about resuming names the keys that differ."""
    state = {name: v for name, v in pipeline.__getstate__().items() if name not in _NOT_SETTINGS}
    return engine_identity(pipeline.session._engine) | {
        "pipeline": type(pipeline).__name__,
        "version of the pipeline's code": [__version__, _digest(type(pipeline), set())],
        "version of the model folder's files": _digest(pipeline.folder, set()),
        "choice of pipeline settings": {name: _digest(state[name], set()) for name in state},
    }


def _digest(value: object, seen: set[int]) -> str:
    """Equal in any process. What cannot be pickled, such as a lock, counts by its type."""
    digest = hashlib.blake2b(digest_size=16)
    try:
        _Hasher(SimpleNamespace(write=digest.update), seen).dump(value)
    except (pickle.PicklingError, TypeError, ValueError, AttributeError, RecursionError):
        return type(value).__name__
    return digest.hexdigest()


class _Hasher(pickle.Pickler):
    def __init__(self, file: Any, seen: set[int]) -> None:
        super().__init__(file, protocol=4)
        self.fast = True  # Without a memo, equal values give equal bytes whether shared or not.
        self._seen = seen

    def persistent_id(self, value: Any) -> str | None:
        if (parts := _parts(value)) is None:
            return None
        if id(value) in self._seen:
            return "itself"
        digests = [_digest(part, self._seen | {id(value)}) for part in parts]
        return " ".join(sorted(digests) if isinstance(value, set | frozenset) else digests)


def _parts(value: Any) -> Any:
    """What stands for a value whose pickle would be only a name, or would vary between runs."""
    match value:
        case set() | frozenset():
            return value
        case dict() if type(value) is dict and all(isinstance(key, str) for key in value):
            return [part for key in sorted(value) for part in (key, value[key])]
        case InferenceSession():
            return [engine_identity(value._engine)]
        case ModelFolder():
            return [{name: data for name, data in value.contents.items() if data is not None}]
        case Tokenizer():
            return [value.folder]
        case ModuleType():
            return [value.__name__]
        case CodeType():
            return [value.co_code, value.co_names, *value.co_consts]
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget]
        case cached_property():
            return [value.func]
        case FunctionType() if _is_own(value):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            defaults = [value.__defaults__, value.__kwdefaults__]
            return [value.__code__, *defaults, *cells, *_globals_used(value)]
        case type() if _is_own(value):
            return [*value.__bases__, {k: v for k, v in vars(value).items() if k not in _NOT_CODE}]
    return [value.__wrapped__] if callable(value) and hasattr(value, "__wrapped__") else None


def _is_own(value: Any) -> bool:
    """Whether it is the user's code. A library's counts by its name, unless it is a pipeline."""
    module = value.__module__ or ""
    if module.partition(".")[0] == "flowrt":
        return False
    return module == "__main__" or module not in sys.modules or is_users(module)


def _globals_used(function: FunctionType) -> Iterator[Any]:
    """The values that a function names, also those inside the user's other modules."""
    names = sorted(set(_names(function.__code__)))
    scopes, done = [function.__globals__], set()
    for scope in scopes:
        for value in (scope[name] for name in names if name in scope):
            if not isinstance(value, ModuleType):
                yield value
            elif value not in done and is_users(value.__name__):
                done.add(value)
                scopes.append(vars(value))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)

"""Pickle models and partitions for a process that has flowrt, but none of the user's files."""

import csv
import importlib.metadata
import io
import pickle
import site
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import fields
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, Protocol

import cloudpickle

from flowrt.errors import Fail
from flowrt.graph.weights import WeightStore
from flowrt_kernels.locks import ForkSafeLock
from flowrt_kernels.registry import Operator

# A process that has flowrt has these too, even in a bundle whose install records were removed.
_REQUIRED = frozenset(
    {"flowrt", "flowrt_kernels", "cloudpickle", "dask", "distributed", "llvmlite", "ml_dtypes"}
    | {"networkx", "numba", "numpy", "onnx", "scipy"}
)
_SITE_FOLDER_NAMES = frozenset({"site-packages", "dist-packages"})

# cloudpickle's list of modules to pickle by value is one for the whole process.
_pickling = ForkSafeLock()


class PortableModel(Protocol):
    """A session's engine, as the layers below the API see it."""

    token: str

    def open(self) -> Any:
        """The engine in this process."""

    def constructor(self) -> Callable[[WeightStore], Any]:
        """A function that makes the engine again on a store, for `dumps` to pickle."""


def dumps(value: object, set_aside: Callable[[object], object] = lambda _: None) -> bytes:
    """Custom operators and back ends go by value, with all of the user's code that they call.

    Where `set_aside` gives something other than None for an object, that is pickled instead.
    """
    file = io.BytesIO()
    pickler = _Pickler(file, set_aside)
    with _pickling:
        try:
            pickler.dump(value)
        except (pickle.PicklingError, TypeError) as error:
            raise Fail(
                f"a custom operator, back end or pipeline cannot be pickled: {error}"
            ) from error
        finally:
            for module in pickler.registered:
                cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()


def loads(payload: bytes, take_back: Callable[[Any], object] = lambda _: None) -> Any:
    """`take_back` gets what `set_aside` gave, and returns the object."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, shape_only_array: Any) -> object:
            return take_back(shape_only_array)

    try:
        return Unpickler(io.BytesIO(payload)).load()
    except ImportError as error:
        raise Fail(
            f"a custom operator, back end or pipeline needs a package here: {error}"
        ) from error


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, set_aside: Callable[[object], object]) -> None:
        self._set_aside = set_aside
        self.registered: list[ModuleType] = []
        super().__init__(file, pickle.HIGHEST_PROTOCOL)

    def persistent_id(self, value: object) -> object:
        return self._set_aside(value)

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, Operator) and value.custom:
            return Operator, tuple(getattr(value, item.name) for item in fields(value))
        if isinstance(value, FunctionType | type):
            self._send_by_value(value.__module__)
        elif isinstance(value, ModuleType):
            self._send_by_value(value.__name__)
        return super().reducer_override(value)

    def _send_by_value(self, name: str) -> None:
        if is_users(name) and name not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            self.registered.append(sys.modules[name])


def is_users(module: str) -> bool:
    """Whether it is Python source that no installer put there."""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    if not file.endswith(".py") or module.partition(".")[0] in _REQUIRED:
        return False
    path = Path(file)
    if _SITE_FOLDER_NAMES & set(path.parts) or any(map(path.is_relative_to, _library_folders())):
        return False
    # `pip install --target` may put libraries in the very folder that holds the user's modules.
    roots = path.parents[: module.count(".") + 2]
    return not any(path.relative_to(root).as_posix() in _installed_in(root) for root in roots)


@cache
def _installed_in(folder: Path) -> frozenset[str]:
    """The source files that installers recorded. An editable install records none of its own."""
    found = importlib.metadata.distributions(path=[str(folder)])
    lines = [line for package in found for line in (package.read_text("RECORD") or "").splitlines()]
    return frozenset(row[0] for row in csv.reader(lines) if row and row[0].endswith(".py"))


@cache
def _library_folders() -> list[str]:
    return [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]

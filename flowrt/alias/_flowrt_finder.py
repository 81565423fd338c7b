"""Import the stand-in's code under the real ONNX Runtime's paths, if that is installed.

Packages such as onnxruntime-genai look for the native library in the folder that `find_spec`,
`__path__` or `__file__` names. So those name the real package, and what the stand-in lacks, such as
`onnxruntime.quantization`, is imported from there. This runs as Python starts: keep it light.
"""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

_HERE = Path(__file__)


class Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        parts = name.split(".")
        if parts[0] != "onnxruntime" or not any(map(is_stand_in, sys.path)):
            return None
        spec = PathFinder.find_spec(name, [str(_HERE.parent.joinpath(*parts[:-1]))])
        if spec is not None and spec.submodule_search_locations is not None:
            relocate(spec, path)
        return spec


def relocate(spec: ModuleSpec, path: Sequence[str] | None) -> None:
    """Give a package of the stand-in the real one's paths. Its loader still reads our file."""
    entries = sys.path if path is None else path
    real = PathFinder.find_spec(spec.name, [entry for entry in entries if not is_stand_in(entry)])
    if real is not None and real.origin and real.submodule_search_locations:
        spec.origin = real.origin
        spec.submodule_search_locations = list(real.submodule_search_locations)
        # For importlib.resources.
        spec.loader.get_resource_reader = real.loader.get_resource_reader  # type: ignore[union-attr]


def is_stand_in(folder: str) -> bool:
    return os.path.exists(Path(folder, _HERE.name))  # noqa: PTH110 (Path.exists can raise)


def install() -> None:
    if Finder not in sys.meta_path:
        sys.meta_path.insert(0, Finder)

"""Find out whether torch has a GPU, if possible without the seconds that importing it takes."""

import runpy
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from flowrt_kernels.interrupts import import_whole


def has_cuda() -> bool:
    """ROCm counts, since torch calls AMD's devices "cuda" too."""
    if sys.modules.get("torch") is None and not _built_for_cuda():
        return False
    return bool(import_whole("torch").cuda.is_available())


@cache
def _built_for_cuda() -> bool:
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return False
    build = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    return bool(build.get("cuda") or build.get("hip"))

"""The libraries that only some pipelines need."""

from types import ModuleType

from flowrt.errors import Fail
from flowrt_kernels.interrupts import import_whole


def require(module: str, package: str, extra: str) -> ModuleType:
    try:
        return import_whole(module)
    except ModuleNotFoundError as error:
        raise Fail(f"this pipeline needs {package}: run `pip install 'flowrt[{extra}]'`") from error

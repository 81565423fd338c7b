"""Run PyTorch's modules on flowrt. See docs/guides/pytorch.md."""

from flowrt.errors import Fail
from flowrt_kernels.interrupts import import_whole

try:
    import_whole("torch")
    import_whole("onnxscript")
except ModuleNotFoundError as error:
    raise Fail(f"PyTorch's models need {error.name}: run `pip install 'flowrt[torch]'`") from error

from flowrt.torch.compiler import compile_graph
from flowrt.torch.modules import session

__all__ = ["compile_graph", "session"]

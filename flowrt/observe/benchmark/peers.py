"""Other runtimes, to compare with. flowrt never computes through them."""

import importlib
import os
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from types import ModuleType

from flowrt_kernels.specs import Value

Peer = Callable[[Mapping[str, Value]], list[Value]]


def import_onnxruntime() -> ModuleType:
    """The real one. Comparing with it should not report the user's models to its maker."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    module = importlib.import_module("onnxruntime")
    if hasattr(module, "flowrt_version"):
        raise ImportError("the onnxruntime that this process imports is flowrt itself")
    return module


def open_onnxruntime(path: str, threads: int) -> Peer:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3  # Warnings printed on every run would count as its time.
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda feeds: list(session.run(None, dict(feeds)))


def open_openvino(path: str, threads: int) -> Peer:
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda feeds: list(request.infer(dict(feeds), share_inputs=True).to_tuple())


def installed_peers() -> dict[str, Callable[[str, int], Peer]]:
    """For each runtime, a function that opens a model's path with a number of threads."""
    peers = {"onnxruntime": open_onnxruntime, "openvino": open_openvino}
    return {name: open_peer for name, open_peer in peers.items() if find_spec(name)}

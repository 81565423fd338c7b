"""`ML` and `MLContext`: tensors, dispatch and export."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flowrt.api.options import SessionOptions
from flowrt.formats.onnx.export import save_onnx
from flowrt.webnn.builder import MLGraphBuilder
from flowrt.webnn.errors import BadState, BadValue, NoBackend, during
from flowrt.webnn.graph import FilePath, MLGraph
from flowrt.webnn.tensor import MLTensor, copied_as, tensor_shape
from flowrt_kernels.dtypes import Array
from flowrt_kernels.specs import describe

_OWN_BACKENDS = ("auto", "onnx")
_OTHER_BACKENDS = ("coreml", "trtx", "litert", "cann")
_CHOICES = {
    "power_preference": ("default", "high-performance", "low-power"),
    "device_type": ("auto", "cpu", "gpu", "npu"),
    "backend": _OWN_BACKENDS + _OTHER_BACKENDS,
}


class ML:
    def create_context(
        self,
        power_preference: str = "default",
        accelerated: bool = True,
        device_type: str = "auto",
        backend: str = "auto",
        *,
        options: SessionOptions | None = None,
    ) -> MLContext:
        """The first three are hints. `options` applies to the session of each graph."""
        for name, given in zip(_CHOICES, (power_preference, device_type, backend), strict=True):
            if given not in _CHOICES[name]:
                raise BadValue(f"{name} must be one of {_CHOICES[name]}, got {given!r}")
        if backend in _OTHER_BACKENDS:
            raise NoBackend(
                f"the back end {backend!r} is not installed or available in flowrt; "
                "use 'onnx' or 'auto', which run on flowrt's own CPU back end"
            )
        return MLContext(power_preference, options)


class MLContext:
    """Made by `ML.create_context`."""

    def __init__(self, power_preference: str, options: SessionOptions | None) -> None:
        self._power_preference = power_preference
        self._options = options and options._snapshot()

    @property
    def accelerated(self) -> bool:
        """Whether a GPU or an NPU is used."""
        return False

    @property
    def power_preference(self) -> str:
        return self._power_preference

    def create_graph_builder(self) -> MLGraphBuilder:
        builder = MLGraphBuilder.new_uncompiled()
        builder._context = self
        return builder

    def load_graph(self, path: FilePath) -> MLGraph:
        """Read a `.webnn` file and compile it for this context."""
        graph = MLGraph.load(path)
        graph._session_in(self)
        return graph

    def convert_to_onnx(self, graph: MLGraph, output_path: FilePath) -> None:
        with during("convert_to_onnx"):
            graph._network.require_distinct_names()
            save_onnx(graph._network.model(), Path(output_path))

    def create_tensor(
        self, shape: Sequence[int], data_type: str, readable: bool = False, writable: bool = False
    ) -> MLTensor:
        with during("create_tensor"):
            return MLTensor(self, shape, data_type, bool(readable), bool(writable))

    def create_host_tensor(self, shape: Sequence[int], data_type: str) -> MLTensor:
        return self.create_tensor(shape, data_type, readable=True, writable=True)

    def write_tensor(self, tensor: MLTensor, data: Any) -> None:
        """Copy `data` in, converted to the tensor's type."""
        with during("write_tensor"):
            held = self._content(tensor)
            if not tensor.writable:
                raise BadState("the tensor is not writable; create it with writable=True")
            array = copied_as(data, held.dtype)
            if array.shape != held.shape:
                raise ValueError(
                    f"Shape mismatch: the tensor has shape {tensor.shape}, "
                    f"and the data {list(array.shape)}"
                )
            tensor._hold(array)

    def read_tensor(self, tensor: MLTensor) -> Array:
        """A copy that the caller owns."""
        with during("read_tensor"):
            held = self._content(tensor)
        if not tensor.readable:
            raise BadState("the tensor is not readable; create it with readable=True")
        return held.copy()

    def resize_tensor(self, tensor: MLTensor, shape: Sequence[int]) -> None:
        """Elements stay in their flat order, and new ones are zero."""
        with during("resize_tensor"):
            held = self._content(tensor)
            resized = np.zeros(tensor_shape(shape), held.dtype)
        kept = min(held.size, resized.size)
        resized.reshape(-1)[:kept] = held.reshape(-1)[:kept]
        tensor._hold(resized)

    def set_tensor_capacity(self, tensor: MLTensor, max_shape: Sequence[int]) -> None:
        """Check that the tensor fits. Nothing needs reserving: any tensor can be resized."""
        with during("set_tensor_capacity"):
            if self._content(tensor).size > np.prod(tensor_shape(max_shape)):
                raise ValueError(f"{list(max_shape)} cannot hold the tensor's {tensor.shape}")

    def dispatch(
        self, graph: MLGraph, inputs: Mapping[str, MLTensor], outputs: Mapping[str, MLTensor]
    ) -> None:
        """Run the graph, and return when `outputs` hold its results. A failure changes none."""
        with during("dispatch"):
            graph._session_in(self)
            if outputs.keys() != set(graph.get_output_names()):
                raise ValueError(
                    f"the graph's outputs are {graph.get_output_names()}, got {list(outputs)}"
                )
            if len({id(tensor) for tensor in outputs.values()}) < len(outputs):
                raise ValueError("one tensor is given for two outputs")
            targets = {name: self._content(tensor) for name, tensor in outputs.items()}
            results = graph._run(self, {k: self._content(tensor) for k, tensor in inputs.items()})
            for name, result in results.items():
                if (result.dtype, result.shape) != (targets[name].dtype, targets[name].shape):
                    raise ValueError(
                        f"output {name!r} is {describe(result)}, "
                        f"but its tensor is {describe(targets[name])}"
                    )
        for name, result in results.items():
            outputs[name]._hold(result)

    def compute(self, graph: MLGraph, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Run the graph on arrays, each converted to its input's type."""
        with during("compute"):
            feeds = {k: copied_as(value, graph._input(k).dtype) for k, value in inputs.items()}
            return graph._run(self, feeds)

    def _content(self, tensor: MLTensor) -> Array:
        if not isinstance(tensor, MLTensor):
            raise TypeError(f"an MLTensor is required, got {type(tensor).__name__}")
        if tensor._context is not self:
            raise ValueError("the tensor belongs to a different MLContext")
        return tensor._content()

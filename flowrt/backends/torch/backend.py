"""Say which nodes torch can run, compile them, and move tensors to and from its devices."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from flowrt.backends.torch import devices
from flowrt.backends.torch import lowerings as lowerings
from flowrt.backends.torch.cuda_graphs import CudaGraphs
from flowrt.backends.torch.host_values import follows_from_shapes, host_nodes, parameter_reader
from flowrt.backends.torch.lowerings.registry import find_lowering
from flowrt.backends.torch.program import TorchProgram
from flowrt.backends.torch.rewrites import RULES
from flowrt.backends.torch.steps import Steps
from flowrt.backends.torch.tensors import TORCH_TYPES, TorchTensor, at_address, upload
from flowrt.device.backend import Partition
from flowrt.device.description import StepDescription
from flowrt.device.settings import Settings
from flowrt.device.work import busy_seconds, node_work
from flowrt.errors import InvalidArgument
from flowrt.graph import Graph, Node
from flowrt.graph.weights import WeightStore
from flowrt.passes import rewrite
from flowrt_kernels.dtypes import Array, DType, display_name
from flowrt_kernels.registry import OVERWRITE
from flowrt_kernels.specs import MAX_CONTENT

# Round figures for a data-centre GPU. Only pictures and estimates read them.
_FLOPS_PER_SECOND = 20e12
_BYTES_PER_SECOND = 1e12
_SECONDS_PER_STEP = 5e-6

_WITH_GRAPHS = ("cuda",)
_FLAGS = {"1": True, "true": True, "0": False, "false": False}


class TorchBackend:
    def __init__(self, kind: str, settings: Settings) -> None:
        """No device is touched until a program is compiled, since a cluster's client has none."""
        self._kind, self._settings = kind, settings
        self._tf32 = _flag(settings.options, "use_tf32", False)
        self._use_graphs = _flag(settings.options, "enable_cuda_graph", True)
        self._index = _index(settings.options.get("device_id"))
        self._found: dict[str, torch.device] = {}
        # A GPU is quicker in float16 than in float32, and a CPU is slower.
        self.disabled_rewrites = frozenset(() if kind == "torch" else {"widen_float16"})

    def __reduce__(self) -> tuple[object, ...]:
        return TorchBackend, (self._kind, self._settings)

    def refuses(self, graph: Graph, node: Node) -> str | None:
        if node.subgraphs:
            return "it has subgraphs"
        if node.operator.custom:
            return "it is a custom operator"
        if problem := self._unusable_value(graph, node):
            return problem
        if lowering := find_lowering(node):
            problem = lowering.refusal(graph, node)
        else:
            problem = f"there is no lowering to torch for {node.op}-{node.operator.since}"
        if not problem and (reader := parameter_reader(graph, node)):
            problem = f"{reader} needs its result on the host, which would have to wait for it"
        return problem if problem and not follows_from_shapes(graph, node) else None

    def _unusable_value(self, graph: Graph, node: Node) -> str | None:
        for value in (*node.reads, *node.writes):
            spec = graph.spec(value)
            if spec.kind != "tensor" or spec.dtype is None:
                return f"{value!r} is not a tensor of a known type"
            if spec.dtype not in TORCH_TYPES or (self._kind == "mps" and spec.dtype == np.float64):
                return f"{value!r} is {display_name(spec.dtype)}"
        return None

    def cost(self, graph: Graph, node: Node, sizes: Mapping[str, int]) -> float:
        work = node_work(graph, node, sizes)
        return busy_seconds(work, _FLOPS_PER_SECOND, _BYTES_PER_SECOND) + _SECONDS_PER_STEP

    def compile(self, partition: Partition, weights: WeightStore) -> TorchProgram:
        device, graph = self._device(partition.device), self._fused(partition.graph)
        with devices.using(device):
            steps = Steps(graph, device, weights)
        graphs = None
        if device.type in _WITH_GRAPHS and self._use_graphs:
            graphs = CudaGraphs(device, state_inputs(graph))
        describe = partial(_describe, partition.graph, graph)
        return TorchProgram(steps, device, self._tf32, graphs, describe)

    def predict_steps(self, partition: Partition) -> list[StepDescription]:
        return _describe(partition.graph, self._fused(partition.graph))

    def _fused(self, source: Graph) -> Graph:
        graph = source.copy()
        if self._settings.optimize:
            rewrite(graph, RULES, disabled=self._settings.disabled_rewrites)
        return graph

    def _device(self, name: str) -> torch.device:
        if name not in self._found:
            self._found[name] = devices.find_device(name, self._index)
        return self._found[name]

    def resolve(self, device: str) -> str:
        return devices.device_name(self._device(device))

    def to_device(self, array: Array, device: str) -> TorchTensor:
        with devices.allocating(target := self._device(device), array):
            return TorchTensor(upload(array, target), array if array.size <= MAX_CONTENT else None)

    def to_host(self, tensor: TorchTensor) -> Array:
        return tensor.to_host()

    def copy_to(self, tensor: TorchTensor, device: str) -> TorchTensor:
        target = self._device(device)
        with devices.using(tensor.tensor.device), devices.allocating(target, tensor):
            return TorchTensor(tensor.tensor.to(target), tensor.on_host, tensor.pending)

    def synchronize(self, device: str) -> None:
        devices.synchronize(self._device(device))

    def from_dlpack(self, data: Any) -> TorchTensor:
        with torch.inference_mode(False):
            # torch's own DLPack export refuses a tensor that is not on the current GPU.
            shared = data.detach() if isinstance(data, torch.Tensor) else torch.from_dlpack(data)
            tensor = shared.contiguous()
        # The producer's work is now ahead of the caller's stream, which may not be flowrt's.
        if tensor.is_cuda:
            own = torch.cuda.default_stream(tensor.device)
            own.wait_stream(torch.cuda.current_stream(tensor.device))
        return TorchTensor(tensor)

    def at_address(
        self, address: int, dtype: DType, shape: Sequence[int], device: str
    ) -> TorchTensor:
        with devices.using(target := self._device(device)):
            return TorchTensor(at_address(address, dtype, shape, target))


def state_inputs(graph: Graph) -> list[int]:
    """The indices of the inputs that a node may write in place."""
    written = {node.inputs[i] for node in graph for i in node.attributes.get(OVERWRITE, ())}
    return [index for index, name in enumerate(graph.inputs) if name in written]


def _describe(source: Graph, fused: Graph) -> list[StepDescription]:
    stands_for: dict[Node, list[Node]] = {node: [] for node in fused.ordered()}
    step_of: dict[Node, Node] = {}
    for node in reversed(source.ordered()):
        # A node that was fused writes nothing any more, and belongs to the step of its reader.
        readers = (step_of.get(r) for value in node.writes for r in source.consumers(value))
        if step := next(filter(None, (*map(fused.producer, node.writes), *readers)), None):
            step_of[node] = step
            stands_for[step].insert(0, node)
    on_host = host_nodes(fused)
    return [
        StepDescription(step, nodes, "host" if step in on_host else "torch")
        for step, nodes in stands_for.items()
    ]


def _flag(options: Mapping[str, Any], name: str, default: bool) -> bool:
    """A provider's options arrive as strings."""
    given = options.get(name, default)
    if (text := str(given).lower()) not in _FLAGS:
        raise InvalidArgument(f"the option {name} must be true or false, got {given!r}")
    return _FLAGS[text]


def _index(given: object) -> int | None:
    if given is not None and not str(given).isdecimal():
        raise InvalidArgument(f"the option device_id must be a number from 0 up, got {given!r}")
    return None if given is None else int(str(given))

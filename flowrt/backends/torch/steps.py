"""Turn a partition into a flat list of torch calls over numbered slots."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flowrt.backends.cpu.runtime.shape_only import shape_only_array
from flowrt.backends.torch.devices import is_out_of_memory
from flowrt.backends.torch.host_values import host_nodes
from flowrt.backends.torch.lowerings.registry import Layout, find_lowering
from flowrt.backends.torch.run_state import Constants, RunState
from flowrt.backends.torch.tensors import as_tensor
from flowrt.errors import EPFail
from flowrt.graph import Graph, Node
from flowrt.graph.evaluate import NodeKernel, bind_node
from flowrt.graph.weights import WeightStore
from flowrt_kernels.dtypes import Array
from flowrt_kernels.specs import read_only

# Omitted inputs read the first slot, and omitted outputs go to the second.
_ABSENT, _DISCARDED = 0, 1


@dataclass(slots=True)
class Step:
    node: Node
    call: Callable[[RunState, list[Any]], Sequence[Any]]
    reads: Sequence[int]
    writes: Sequence[int]
    freed: list[int] = field(default_factory=list)
    """The slots that no later step reads."""
    is_upload: bool = False
    """It only takes a result of `node` to the device."""


class Steps:
    """A value has a slot for its tensor, a slot for its array on the host, or both."""

    def __init__(self, graph: Graph, device: torch.device, weights: WeightStore) -> None:
        self._graph, self._device, self._weights = graph, device, weights
        self._slots: dict[tuple[str, bool, Layout | None], int] = {}
        self._on_host = host_nodes(graph)
        self.constants = Constants()
        self.initial: list[Any] = [None, None]
        self.steps: list[Step] = []
        self.inputs = [self._new_slot(name, host=False) for name in graph.inputs]
        self.host_inputs: dict[int, int] = {}
        """For each input that is read on the host, by index, the slot of its array."""
        for node in graph.ordered():
            self.steps.append(self._host_step(node) if node in self._on_host else self._step(node))
        self.outputs = [self._slot(name, host=False) for name in graph.outputs]
        last = {slot: step for step in self.steps for slot in (*step.reads, *step.writes)}
        for slot in last.keys() - self.outputs:
            last[slot].freed.append(slot)

    def _step(self, node: Node) -> Step:
        lowering = find_lowering(node)
        assert lowering is not None
        reads = [
            self._slot(name, index in lowering.host, lowering.layouts.get(index))
            for index, name in enumerate(node.inputs[: lowering.input_count])
        ]
        writes = [self._new_slot(name, host=False) for name in node.outputs]
        return Step(node, lowering.bind(node), reads, writes)

    def _host_step(self, node: Node) -> Step:
        graph = self._graph
        kernel = bind_node(node, lambda: [graph.spec(name).constant for name in node.inputs])
        if node.operator.kind == "shape":
            call = partial(_on_shapes, kernel)
            reads = [self._slot(n, graph.producer(n) in self._on_host) for n in node.inputs]
        else:
            call, reads = partial(_on_arrays, kernel), [self._slot(n, True) for n in node.inputs]
        return Step(node, call, reads, [self._new_slot(name, host=True) for name in node.outputs])

    def _new_slot(self, name: str, host: bool, layout: Layout | None = None) -> int:
        if not name:
            return _DISCARDED
        self._slots[name, host, layout] = len(self.initial)
        self.initial.append(None)
        return len(self.initial) - 1

    def _slot(self, name: str, host: bool, layout: Layout | None = None) -> int:
        """The slot to read. If the value is not on that side yet, this sees that it gets there."""
        graph = self._graph
        layout = layout if name in graph.constants else None
        if not name or (name, host, layout) in self._slots:
            return self._slots.get((name, host, layout), _ABSENT)
        slot = self._new_slot(name, host, layout)
        if name in graph.constants:
            weight = graph.constants[name]
            self.initial[slot] = self._weights.array(weight) if host else self._weight(name, layout)
        elif source := graph.producer(name):
            origin = self._slots[name, True, None]
            self.steps.append(Step(source, _upload, [origin], [slot], is_upload=True))
        else:
            self.host_inputs[graph.inputs.index(name)] = slot
        return slot

    def _weight(self, name: str, layout: Layout | None) -> Tensor:
        def move(array: Array) -> Tensor:
            # On the CPU too it is copied, since torch's own memory is aligned for its kernels.
            tensor = as_tensor(array).to(self._device, copy=True)
            return layout(tensor) if layout else tensor

        weight = self._graph.constants[name]
        try:
            tensor = self._weights.form(weight, (self._device, layout), move)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise EPFail(
                f"{self._graph.consumers(name)[0]}: {self._device} ran out of memory for its "
                f"weight {name!r}, which takes {weight.nbytes / 1e6:,.1f} MB; "
                "keep part of the model on another device with options.placement"
            ) from None
        self.constants.arrays[id(tensor)] = weight.spec.constant
        return tensor


def _on_shapes(kernel: NodeKernel, _: RunState, inputs: list[Any]) -> Sequence[Any]:
    return kernel([shape_only_array(value.shape) for value in inputs])


def _on_arrays(kernel: NodeKernel, _: RunState, inputs: list[Any]) -> Sequence[Any]:
    return kernel(read_only(inputs))


def _upload(run: RunState, inputs: list[Any]) -> Sequence[Any]:
    return [run.upload(inputs[0])]

"""Steps that call one node's NumPy kernel."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter_ns

import numpy as np

from flowrt.backends.cpu.runtime.program import CpuProgram
from flowrt.device.backend import RunContext
from flowrt.errors import Fail
from flowrt.graph import Graph, Node
from flowrt.graph.evaluate import NodeKernel, bind_node
from flowrt.graph.weights import WeightStore
from flowrt_kernels.dtypes import Array
from flowrt_kernels.sizes import Size
from flowrt_kernels.specs import Spec, Value, describe, read_only, spec_of


class NumpyStep:
    native = False

    def __init__(self, graph: Graph, node: Node, weights: WeightStore) -> None:
        def constants() -> list[Array | None]:
            held = [graph.constants.get(name) for name in node.inputs]
            return [None if weight is None else weights.array(weight) for weight in held]

        self.inputs: Sequence[str] = node.inputs
        self.outputs: Sequence[str] = node.outputs
        self._node = node
        self.may_use_blas = node.operator.kind in ("product", "other")
        self._kernel = bind_node(node, constants)
        if node.operator.custom:
            self._kernel = _guarded(node, self._kernel, [*map(graph.spec, node.outputs)])

    def run(self, inputs: list[Value], context: RunContext) -> list[Value]:
        if context.recorder is None:
            return self._kernel(inputs)
        return _timed(self._node, self._kernel, inputs, context)


class ControlFlowStep:
    """A node with subgraphs, each compiled to a program of its own."""

    native = False
    may_use_blas = True

    def __init__(self, node: Node, bodies: Mapping[str, CpuProgram]) -> None:
        self.inputs: Sequence[str] = node.inputs + node.captures
        self.outputs: Sequence[str] = node.outputs
        self._node = node
        self._bodies = bodies

    def run(self, inputs: list[Value], context: RunContext) -> list[Value]:
        count = len(self._node.inputs)
        bodies = {name: _Body(body, inputs[count:], context) for name, body in self._bodies.items()}
        return _timed(self._node, bind_node(self._node, list, bodies), inputs[:count], context)


@dataclass
class _Body:
    program: CpuProgram
    captured: Sequence[Value]
    context: RunContext

    @property
    def output_specs(self) -> Sequence[Spec]:
        return self.program.output_specs

    def __call__(self, *inputs: Value) -> list[Value]:
        return self.program.run_steps([*inputs, *self.captured], self.context)


def _guarded(node: Node, kernel: NodeKernel, promised: Sequence[Spec]) -> NodeKernel:
    """A user's kernel may write to its inputs, reuse its results, or break its shape rule."""

    def run(inputs: Sequence[Value]) -> list[Value]:
        results = kernel([read_only(value) for value in inputs])
        for result, spec in zip(results, promised, strict=True):
            if not _fits(result, spec):
                raise Fail(f"{node} must give {spec}, but its kernel gave {describe(result)}")
        return copy.deepcopy(results)

    return run


def _fits(value: Value, spec: Spec) -> bool:
    if spec.dtype is None and spec.shape is None:
        return value is None or isinstance(value, np.ndarray | list | dict)
    if not isinstance(value, np.ndarray) or (spec.dtype is not None and spec.dtype != value.dtype):
        return False
    if spec.shape is None:
        return True
    pairs = zip(spec.shape, value.shape, strict=False)
    return spec.rank == value.ndim and all(isinstance(d, Size) or d == size for d, size in pairs)


def _timed(node: Node, kernel: NodeKernel, inputs: list[Value], context: RunContext) -> list[Value]:
    start = perf_counter_ns()
    outputs = kernel(inputs)
    if context.recorder is not None:
        end = perf_counter_ns()
        context.recorder.step(node, start, end, [*map(spec_of, inputs)], [*map(spec_of, outputs)])
    return outputs

"""The inputs and outputs of the model's function, and the lowering of the graph between them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from flowrt.cgen.elements import Element, Unsupported, element
from flowrt.cgen.emitter import Emitter
from flowrt.cgen.lowering import GraphLowering, held, shape_and_type, store
from flowrt.cgen.names import Names
from flowrt.cgen.tensor import Buffer, OptionalTensor, Shape, Tensor, Value, constant
from flowrt.graph import Graph
from flowrt_kernels.dtypes import BOOL, DType
from flowrt_kernels.specs import Spec


@dataclass(frozen=True)
class Port:
    name: str
    """The model's own. Only `identifier` and `flag` are safe in C."""
    identifier: str
    shape: Shape
    dtype: DType
    flag: str
    """The parameter that says whether an optional is present. Empty for a plain tensor."""

    @property
    def element(self) -> Element:
        return element(self.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def type(self) -> str:
        return f"{'optional ' * bool(self.flag)}{Spec(self.dtype, self.shape)}"

    def value(self, flag_address: str) -> Value:
        tensor = Tensor.over(Buffer(self.dtype, self.size, address=self.identifier), self.shape)
        present = Tensor.over(Buffer(BOOL, 1, address=flag_address), ())
        return OptionalTensor(tensor, present) if self.flag else tensor


def lower_model(
    emit: Emitter, graph: Graph, declared_outputs: Mapping[str, Spec], names: Names
) -> tuple[list[Port], list[Port]]:
    """Write the whole program, and give its inputs and outputs."""
    walk = GraphLowering(emit, graph)
    inputs: list[Port] = []
    given: list[Value | None] = []
    for name in graph.inputs:
        try:
            port = _input_port(name, graph.spec(name), names)
            given.append(port.value(f"&{port.flag}"))
            inputs.append(port)
        except Unsupported as reason:
            walk.refuse("input", name, reason)
            given.append(None)
    results = walk.graph(graph, given)
    walk.require_all_supported()
    outputs = []
    for (name, spec), result in zip(declared_outputs.items(), filter(None, results), strict=True):
        # Folding may have made a plain constant of an optional.
        if spec.kind == "optional" and isinstance(result, Tensor):
            result = OptionalTensor(result, constant(True))
        outputs.append(_deliver(emit, name, result, names))
    return inputs, outputs


def _input_port(name: str, spec: Spec, names: Names) -> Port:
    tensor = held(spec)
    if tensor.kind == "tensor" and (tensor.shape is None or tensor.dtype is None):
        raise Unsupported("the model does not declare its rank and type")
    return _port("in", name, *shape_and_type(spec), spec.kind == "optional", names)


def _port(role: str, name: str, shape: Shape, dtype: DType, optional: bool, names: Names) -> Port:
    identifier = names.claim(role, name)
    flag = names.claim(identifier, "present") if optional else ""
    return Port(name, identifier, shape, dtype, flag)


def _deliver(emit: Emitter, name: str, result: Value, names: Names) -> Port:
    tensor = result.value if isinstance(result, OptionalTensor) else result
    port = _port("out", name, tensor.shape, tensor.dtype, isinstance(result, OptionalTensor), names)
    buffer = tensor.buffer
    if result is tensor and buffer.created_at >= 0 and not buffer.address and tensor.is_whole:
        # The step that makes it can write straight to the caller's array.
        buffer.address = port.identifier
    else:
        emit.program.begin("copy", f"output {name}")
        store(emit, port.value(port.flag), result)
    return port

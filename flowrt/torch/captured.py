"""A graph that dynamo has captured: what each of its arguments is, and its export to a `Model`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx
from torch.export import Dim

from flowrt import errors
from flowrt.backends.torch.tensors import numpy_type
from flowrt.graph.model import Model
from flowrt.torch.decompositions import DecomposingInterpreter
from flowrt.torch.export import exporting, to_model
from flowrt.torch.outputs import Outputs, Symbols, formula
from flowrt_kernels import sizes


class Exported(NamedTuple):
    model: Model
    """Its inputs are the arguments in `CapturedGraph.fed`, weights included."""
    check: Callable[..., None]
    """Takes those arguments. It raises AssertionError for sizes that the export does not cover."""


class CapturedGraph:
    """Raises `NotImplemented`, with the cause, for a graph that flowrt cannot take."""

    def __init__(self, module: fx.GraphModule, arguments: Sequence[Any]) -> None:
        if held := [*module.state_dict()]:
            raise errors.NotImplemented(
                f"torch has frozen {held[0]!r}, so a change would be missed"
            )
        if module.graph.find_nodes(op="call_function", target=torch._assert_async):
            raise errors.NotImplemented("it has an assert on data, which the exporter would drop")
        self._module = module
        nodes = module.graph.find_nodes(op="placeholder")
        inputs = [*map(_example, nodes)]
        outputs = [*map(_example, module.graph.output_node().args[0])]
        self.floats = [index for index, node in enumerate(nodes) if _is_python_float(node)]
        """With `dynamic=True`, dynamo wraps each float in a tensor. An export fixes its value."""
        tensors = {
            i: v for i, v in enumerate(inputs) if isinstance(v, Tensor) and i not in self.floats
        }
        self._shapes = {index: [*map(formula, tensor.shape)] for index, tensor in tensors.items()}
        self._numbers = {i: formula(v) for i, v in enumerate(inputs) if isinstance(v, torch.SymInt)}
        if others := [v for v in inputs if not isinstance(v, Tensor | torch.SymInt)]:
            raise errors.NotImplemented(f"it takes a {type(others[0]).__name__}")
        results = [value for value in outputs if isinstance(value, Tensor)]
        _refuse_modes(module, results)
        self.device = _sole_device([*(arguments[index] for index in tensors), *results])
        self.outputs = Outputs(inputs, outputs)
        axes = {s: (i, axis) for i, shape in self._shapes.items() for axis, s in enumerate(shape)}
        self._sizes = {i: axes[number] for i, number in self._numbers.items() if number in axes}
        """The integers that are sizes of tensors, each with its tensor and axis."""
        loose = [i for i in self._numbers if i not in self._sizes and nodes[i].users]
        self.fed = [*tensors, *loose]
        self.weights = {
            index
            for index, shape in self._shapes.items()
            if _is_weight(arguments[index]) and all(type(size) is int for size in shape)
        }

    def symbols(self, args: Sequence[Any]) -> Symbols:
        return {number: args[index] for index, number in self._numbers.items()}

    def export(self, args: Sequence[Any]) -> Exported:
        fixed = [np.float64(v.item()) if i in self.floats else v for i, v in enumerate(args)]

        def forward(*given: Any) -> tuple[Tensor, ...]:
            values = dict(enumerate(fixed)) | dict(zip(self.fed, given, strict=True))
            values |= {i: values[tensor].shape[axis] for i, (tensor, axis) in self._sizes.items()}
            results = DecomposingInterpreter(self._module).run(*values.values())
            return tuple(value for value in results if isinstance(value, Tensor))

        free = [
            {axis: Dim.AUTO for axis, size in enumerate(self._shapes[i]) if type(size) is not int}
            if i in self._shapes
            else Dim.AUTO
            for i in self.fed
        ]
        with exporting():
            example = tuple(args[i].detach() if i in self._shapes else args[i] for i in self.fed)
            program = torch.export.export(_Call(forward), example, dynamic_shapes=(tuple(free),))
            check = program.module()._guards_fn
        model = to_model(program)
        types = [spec.dtype for spec in model.outputs.values()]
        if len(model.inputs) != len(self.fed) or types != [*map(numpy_type, self.outputs.types)]:
            raise errors.NotImplemented("torch's exporter changes its inputs or its outputs' types")
        return Exported(self._with_tied_sizes(model), check)

    def _with_tied_sizes(self, model: Model) -> Model:
        """Rewrites can do more where they know, as dynamo does, that two sizes are equal."""
        graph = model.graph.copy()
        for (name, spec), index in zip(model.inputs.items(), self.fed, strict=True):
            if index in self._shapes:
                pairs = zip(spec.shape or (), self._shapes[index], strict=True)
                shape = [d if type(d) is int else sizes.symbol(str(s), least=1) for d, s in pairs]
                graph.specs[name] = replace(spec, shape=tuple(shape))
        return replace(
            model, graph=graph, inputs={name: graph.specs[name] for name in model.inputs}
        )


class _Call(torch.nn.Module):  # type: ignore[misc]
    """`torch.export` takes only modules."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function = function

    def forward(self, *args: Any) -> Any:
        return self._function(*args)


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def _is_python_float(node: fx.Node) -> bool:
    example = _example(node)
    wrapped = isinstance(example, Tensor) and example.ndim == 0 and example.dtype == torch.float64
    return wrapped and all(user.target == "item" for user in node.users)


def _is_weight(tensor: Tensor) -> bool:
    """dynamo marks a module's buffers as static."""
    return isinstance(tensor, torch.nn.Parameter) or hasattr(tensor, "_dynamo_static_input_type")


def _refuse_modes(module: fx.GraphModule, results: Sequence[Tensor]) -> None:
    switches = module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    records = torch.is_grad_enabled() or any(switch.args[0] for switch in switches)
    if records and any(result.requires_grad for result in results):
        raise errors.NotImplemented(
            "it needs gradients; for inference, call it under torch.no_grad()"
        )
    if not results:
        raise errors.NotImplemented("it returns no tensor")
    if torch.is_autocast_enabled(results[0].device.type):
        raise errors.NotImplemented("autocast is on; use the option precision='bfloat16'")
    if switches and switches[-1].args[0] != torch.is_grad_enabled():
        raise errors.NotImplemented("it turns gradients on or off for its caller")


def _sole_device(tensors: Sequence[Tensor]) -> torch.device:
    for tensor in tensors:
        numpy_type(tensor.dtype)
        if (
            tensor.layout != torch.strided
            or tensor.is_nested
            or hasattr(tensor, "__tensor_flatten__")
        ):
            raise errors.NotImplemented("it has a sparse, nested or wrapped tensor")
    devices = {tensor.device for tensor in tensors}
    if len(devices) > 1 or any(device.type == "meta" for device in devices):
        raise errors.NotImplemented(f"its tensors are on {', '.join(sorted(map(str, devices)))}")
    return devices.pop()

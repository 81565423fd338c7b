"""What session options change in a model before anything is planned."""

from dataclasses import replace

from flowrt.api.options import SessionOptions
from flowrt.device.work import with_sizes
from flowrt.errors import InvalidArgument
from flowrt.graph import Weight
from flowrt.graph.model import Model
from flowrt_kernels.specs import Spec, describe


def with_overrides(model: Model, options: SessionOptions) -> Model:
    if options._free_sizes or options._denoted_sizes:
        inputs = {name: _fixed(model, name, options) for name in model.inputs}
        model = replace(model, inputs=inputs)
    if options._initializers:
        model = replace(model, graph=model.graph.copy(), defaults=dict(model.defaults))
    for name, value in options._initializers.items():
        array = value.numpy()
        old = model.defaults.get(name) or model.graph.constants.get(name)
        if old is None:
            continue
        if (old.dtype, old.shape) != (array.dtype, array.shape):
            raise InvalidArgument(f"initializer {name!r} is {old.spec}, got {describe(array)}")
        new = Weight.of(array.copy())
        if name in model.defaults:
            model = replace(model, defaults={**model.defaults, name: new})
        pending = [model.graph]
        for graph in pending:
            pending += [body for node in graph for body in node.subgraphs.values()]
            if name in graph.constants:
                graph.constants[name] = new
    return model


def _fixed(model: Model, name: str, options: SessionOptions) -> Spec:
    spec = with_sizes(model.inputs[name], options._free_sizes)
    if spec.shape is None:
        return spec
    shape = list(spec.shape)
    for axis, denotation in enumerate(model.denotations.get(name, ())):
        size = options._denoted_sizes.get(denotation.upper(), shape[axis])
        if isinstance(shape[axis], int) and size != shape[axis]:
            raise InvalidArgument(
                f"axis {axis} of input {name!r} is fixed at {shape[axis]}, "
                f"but the override for {denotation} is {size}"
            )
        shape[axis] = size
    return replace(spec, shape=tuple(shape))

"""A model becomes one graph for each kind of call, so that the usual call can assume the most."""

from dataclasses import dataclass, replace

from flowrt.graph import Graph
from flowrt.graph.model import Model
from flowrt_kernels import sizes
from flowrt_kernels.ops.control.alternatives import type_only
from flowrt_kernels.sizes import Dim, Size
from flowrt_kernels.specs import Spec


@dataclass(frozen=True)
class Variant:
    """How a call differs from the usual one."""

    outputs: tuple[str, ...] | None = None
    """The values wanted, if some are not outputs of the model."""
    overridden: frozenset[str] = frozenset()
    """Initializers that are fed, and so are not constants."""
    empty: bool = False
    """A free size may be 0, which gives it another meaning in a Reshape."""
    untied: bool = False
    """Sizes that share a name may differ. Exporters reuse names, and ONNX Runtime lets them."""
    unshaped: frozenset[str] = frozenset()
    """Inputs declared as scalars and fed with a shape, as ONNX Runtime allows."""
    state: frozenset[str] = frozenset()
    """Inputs that may be overwritten, because the caller has bound an output to the same buffer."""
    input_devices: frozenset[tuple[str, str]] = frozenset()
    """Inputs that are fed in a device's own memory, each with that device."""
    output_devices: frozenset[tuple[str, str]] = frozenset()
    """Outputs that stay on a device if they are computed there, each with that device."""


def specialize(model: Model, variant: Variant) -> Graph:
    graph = model.graph.copy()
    kept = {name: w for name, w in model.defaults.items() if name not in variant.overridden}
    graph.constants.update(kept)
    graph.inputs = [name for name in model.inputs if name not in kept]
    for name in graph.inputs:
        graph.specs[name] = _input_spec(name, model.inputs[name], variant)
    if variant.outputs is not None:
        declared = dict(zip(model.outputs, graph.outputs, strict=True))
        graph.outputs = [declared.get(name, name) for name in variant.outputs]
    return graph


def _input_spec(name: str, declared: Spec, variant: Variant) -> Spec:
    if declared.element is not None:
        # Shapes inside containers are not checked when fed, so nothing may rely on them.
        return replace(declared, element=type_only(declared.element))
    if declared.shape is None or name in variant.unshaped:
        return replace(declared, shape=None)

    def free(axis: int, dim: Size) -> Dim:
        text = f"{name}[{axis}]" if variant.untied or sizes.is_unknown(dim) else repr(dim)
        return sizes.symbol(text, least=0 if variant.empty else 1)

    dims = enumerate(declared.shape)
    return replace(declared, shape=tuple(free(i, d) if isinstance(d, Size) else d for i, d in dims))

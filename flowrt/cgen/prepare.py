"""From a loaded model to the graph that C is written from: fixed sizes, simplified and fused."""

from collections.abc import Mapping
from dataclasses import replace

from flowrt.cgen.lowering import held
from flowrt.errors import InvalidArgument
from flowrt.formats import check_types
from flowrt.graph import Graph
from flowrt.graph.infer import infer_graph
from flowrt.graph.model import Model
from flowrt.partition.variant import Variant, specialize
from flowrt.passes import prune, rewrite, simplify
from flowrt.passes.rules.epilogues import fuse_activation, fuse_bias, fuse_residual, make_linear
from flowrt_kernels import sizes
from flowrt_kernels.specs import Spec


def prepare(model: Model, dims: Mapping[str, int]) -> Graph:
    """Inputs that have an initializer become constants."""
    graph = specialize(model, Variant())
    declared = {name: model.inputs[name] for name in graph.inputs}
    _check_dims(declared, dims)
    for name, spec in declared.items():
        graph.specs[name] = _with_sizes(name, spec, dims)
    prune(graph)
    infer_graph(graph)
    check_types(graph)
    simplify(graph)
    rewrite(graph, [make_linear, fuse_bias, fuse_residual, fuse_activation])
    return graph


def _size_names(name: str, spec: Spec) -> list[int | str]:
    """A size without a name goes by its place, as in `x[0]`."""
    return [
        dim if isinstance(dim, int) else f"{name}[{axis}]" if sizes.is_unknown(dim) else repr(dim)
        for axis, dim in enumerate(held(spec).shape or ())
    ]


def _check_dims(inputs: Mapping[str, Spec], dims: Mapping[str, int]) -> None:
    axes = (dim for name, spec in inputs.items() for dim in _size_names(name, spec))
    free = list(dict.fromkeys(dim for dim in axes if isinstance(dim, str)))
    for name in dims:
        if name not in free:
            listed = ", ".join(map(repr, free)) or "none"
            raise InvalidArgument(f"--dim: no free size is named {name!r}; the model has {listed}")
    if missing := [name for name in free if name not in dims]:
        flags = " ".join(f"--dim {name}=SIZE" for name in missing)
        raise InvalidArgument(f"C needs every size of the inputs fixed: give {flags}")


def _with_sizes(name: str, spec: Spec, dims: Mapping[str, int]) -> Spec:
    tensor = held(spec)
    if tensor.shape is None:
        return spec
    shape = tuple(dims[dim] if isinstance(dim, str) else dim for dim in _size_names(name, spec))
    sized = replace(tensor, shape=shape)
    return sized if tensor is spec else replace(spec, element=sized)

"""The graph of one decoding step: one new token of one request, after a full cache."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from flowrt.backends.wse.decoding.rules import STAGES, shape_only
from flowrt.device.work import with_sizes
from flowrt.errors import InvalidArgument
from flowrt.graph import Graph, Weight
from flowrt.graph.infer import infer_graph
from flowrt.graph.model import Model
from flowrt.partition.variant import Variant, specialize
from flowrt.passes import prune, rewrite, simplify
from flowrt.passes.rules.cleanup import merge_duplicates
from flowrt_kernels.dtypes import BOOL
from flowrt_kernels.sizes import Size
from flowrt_kernels.specs import Spec


def cache_inputs(inputs: Mapping[str, Spec]) -> list[str]:
    """Exporters agree on [batch, head, position, feature], and nearly on the name."""
    named = [name for name in inputs if "past" in name.lower() or "cache" in name.lower()]
    return [name for name in named if inputs[name].rank == 4]


def decoding_step(model: Model, context: int, sizes: Mapping[str, int]) -> Graph:
    """The step whose token is the last of `context`. `sizes` overrides free sizes of the inputs.

    The cache's inputs become constants with their names as keys, and its outputs are dropped.
    """
    graph, cache = specialize(model, Variant()), cache_inputs(model.inputs)
    if not cache:
        raise InvalidArgument(
            "decoding needs a model with a key-value cache: inputs of four axes with names such as "
            f"past_key_values.0.key; this one has {', '.join(map(repr, graph.inputs[:5]))}"
        )
    free = {repr(d) for v in graph.inputs for d in graph.spec(v).shape or () if isinstance(d, Size)}
    if unknown := sizes.keys() - free:
        listed = ", ".join(map(repr, sorted(free))) or "none"
        raise InvalidArgument(f"no free size is named {min(unknown)!r}; the model has {listed}")
    tokens = next((name for name in graph.inputs if name not in cache), cache[0])
    for name in list(graph.inputs):
        spec = with_sizes(graph.spec(name), sizes)
        graph.specs[name] = spec = _one_token(name, spec, context, name in cache)
        if spec.dtype == BOOL and spec.size == 1:  # A merged decoder's switch to its cached branch.
            graph.inputs.remove(name)
            graph.constants[name] = Weight.of(np.ones(spec.static_shape or (), BOOL))
    if (graph.spec(tokens).shape or ())[:2] not in ((1,), (1, 1)):
        raise InvalidArgument(
            f"a step takes one token of one request, but {tokens!r} is {graph.spec(tokens)}"
        )
    declared = zip(graph.outputs, model.outputs.values(), strict=True)
    graph.outputs = [value for value, spec in declared if spec.rank != 4]
    prune(graph)
    infer_graph(graph)
    simplify(graph)
    graph.outputs = [value for value in graph.outputs if graph.spec(value).rank != 4]
    rewrite(graph, *STAGES, [merge_duplicates])
    # What is left is read as it is, as an encoder's keys and values are.
    for name in set(cache) & set(graph.inputs):
        spec = graph.spec(name)
        graph.constants[name] = shape_only(name, spec.static_shape or (), spec.dtype)
    graph.inputs = [name for name in graph.inputs if name not in cache]
    prune(graph)
    return graph


def _one_token(name: str, spec: Spec, context: int, cache: bool) -> Spec:
    shape = list(spec.shape or ())
    for axis, dim in enumerate(shape):
        if isinstance(dim, Size):
            spans_context = "mask" in name.lower() and axis == len(shape) - 1
            shape[axis] = context - 1 if cache and axis == 2 else context if spans_context else 1
    return spec if spec.shape is None else replace(spec, shape=tuple(shape))

"""The shapes of a plan's values, as numbers wherever the inputs' sizes or a run tell them."""

from collections.abc import Iterator, Mapping

from flowrt.device.work import with_sizes
from flowrt.graph import Graph
from flowrt.partition.derived_sizes import derive_sizes
from flowrt_kernels import sizes
from flowrt_kernels.specs import Spec


class ValueSpecs:
    def __init__(self, graph: Graph, given: Mapping[str, int], seen: Mapping[str, Spec]) -> None:
        """`seen` is what a run's steps read and wrote. It lacks values that were fused away."""
        self._seen = seen
        self.sizes = dict(_sizes_seen(graph, seen)) | dict(given)
        """The value of each named size that is known."""
        self.sizes |= derive_sizes(graph, self.sizes).known
        self._resolved: dict[object, tuple[Spec, bool]] = {}

    def of(self, graph: Graph, value: str) -> Spec:
        spec = graph.spec(value)
        if spec.kind != "tensor":
            return spec
        # Layers repeat a few shapes, and arithmetic on symbols is slow.
        if (key := (spec.dtype, spec.shape)) not in self._resolved:
            sized = with_sizes(spec, self.sizes)
            self._resolved[key] = sized, sized.static_shape is not None
        sized, is_static = self._resolved[key]
        return sized if is_static else self._seen.get(value, sized)


def _sizes_seen(graph: Graph, seen: Mapping[str, Spec]) -> Iterator[tuple[str, int]]:
    if not seen:
        return
    for node in graph:
        for value in filter(seen.__contains__, node.outputs):
            for dim, size in zip(
                graph.spec(value).shape or (), seen[value].shape or (), strict=False
            ):
                for symbol in sizes.symbols(dim):
                    if symbol.text == repr(dim) and isinstance(size, int):
                        yield symbol.text, size
        for body in node.subgraphs.values():
            yield from _sizes_seen(body, seen)

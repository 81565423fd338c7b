"""Run samples through an arrangement, with every tensor on the cores where it was placed.

A stage's inputs are scattered by its layouts, its kernel works on the tiles, and its results are
read back by its output layout. Nodes that move data only permute cells between stages. The first
axis of every array here counts samples, and has length 1 if all samples share the value.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter_ns

import numpy as np

from flowrt.backends.wse import lowering
from flowrt.backends.wse.arrangement import Arrangement, Site
from flowrt.backends.wse.layout import gather, scatter
from flowrt.device.backend import RunContext
from flowrt.graph import Node
from flowrt.graph.evaluate import bind_node, failure
from flowrt.graph.weights import WeightStore
from flowrt_kernels.dtypes import BOOL, FLOAT32, Array


class Simulation:
    def __init__(self, arrangement: Arrangement, weights: WeightStore, context: RunContext) -> None:
        self._arrangement = arrangement
        self._machine = arrangement.machine
        self._graph = arrangement.pipeline.graph
        self._weights = weights
        self._context = context
        self.nanoseconds: Counter[Node] = Counter()
        """How long each node has taken to simulate, in the order that they run."""
        self._values: dict[str, Array] = {}
        self._readers: Counter[str] = Counter()

    def run(self, inputs: Mapping[str, Array]) -> list[Array]:
        """One pass of some samples through all the epochs."""
        self._readers = Counter(value for node in self._graph for value in node.reads)
        self._readers.update(self._graph.outputs)
        self._values = {name: self._machine.round(x) for name, x in inputs.items()}
        moves = self._arrangement.pipeline.moves
        for index, site in enumerate([None, *self._arrangement.sites], start=-1):
            self._context.check_stopped()
            if site is not None:
                self._run_stage(site)
            for node in moves.get(index, ()):
                self._values.update(zip(node.outputs, self._step(node, self._move), strict=True))
        return [self._read(name) for name in self._graph.outputs]

    def _run_stage(self, site: Site) -> None:
        stage, grid = site.stage, site.grid
        tiles: dict[int | str, Array] = {}

        def compute(node: Node) -> list[Array]:
            if not tiles:
                placed = zip(stage.inputs, site.inputs, strict=True)
                tiles.update(
                    enumerate(scatter(self._read(v), layout, grid) for v, layout in placed)
                )
            if node is stage.head:
                count = len(stage.inputs) - len(stage.workload.operands)
                y = stage.workload.kernel.run([tiles[i] for i in range(count)], grid, self._machine)
            else:
                y = self._elementwise(node, [tiles[source] for source in stage.tail[node]])
            return [self._machine.round(y)]

        for node in stage.nodes:
            (tiles[node.outputs[0]],) = self._step(node, compute)
        for value in stage.outputs:
            self._values[value] = gather(tiles[value], site.output, grid)

    def _step(self, node: Node, compute: Callable[[Node], list[Array]]) -> list[Array]:
        start = perf_counter_ns()
        try:
            results = compute(node)
        except ValueError as error:
            raise failure(node, error, [repr(self._graph.spec(v)) for v in node.reads]) from error
        for value in node.reads:
            self._readers[value] -= 1
            if not self._readers[value]:
                self._values.pop(value, None)
        self.nanoseconds[node] += perf_counter_ns() - start
        return results

    def _read(self, value: str) -> Array:
        if value in self._values:
            return self._values[value]
        return self._machine.round_weight(self._constant(value))[None]

    def _elementwise(self, node: Node, tiles: Sequence[Array]) -> Array:
        """Each core applies the operator to the cells that it holds."""
        if node.op == "BatchNormalization":
            x, scale, bias, mean, variance = tiles
            y: Array = (x - mean) * (scale / np.sqrt(variance + node.attribute("epsilon"))) + bias
            return y
        return self._apply(node, np.broadcast_arrays(*tiles))[0]

    def _move(self, node: Node) -> list[Array]:
        sources = [self._read(value) for value in lowering.operands(self._graph, node)]
        count = max(map(len, sources))
        moved = [self._apply(node, [x[i % len(x), ...] for x in sources]) for i in range(count)]
        return [self._machine.round(np.stack(samples)) for samples in zip(*moved, strict=True)]

    def _apply(self, node: Node, operands: Sequence[Array]) -> list[Array]:
        """The operands come first among a node's inputs, and its settings after them."""
        inputs: list[Array | None] = [
            x.astype(BOOL) if self._graph.spec(value).dtype == BOOL else x
            for value, x in zip(node.inputs, operands, strict=False)
        ]
        inputs += [self._constant(value) if value else None for value in node.inputs[len(inputs) :]]
        results = bind_node(node, lambda: [None] * len(inputs))(inputs)
        return [result.astype(FLOAT32, copy=False) for result in results]

    def _constant(self, value: str) -> Array:
        return self._weights.array(self._graph.constants[value])

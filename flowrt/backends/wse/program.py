"""A wafer partition: arranged for each shape of sample when that first comes, then simulated."""

import math
from collections.abc import Iterator, Mapping, Sequence
from time import perf_counter_ns
from weakref import WeakSet

import numpy as np

from flowrt.backends.wse.arrangement import Arrangement, arrange
from flowrt.backends.wse.checker_input import check_arrangement
from flowrt.backends.wse.machine import Machine
from flowrt.backends.wse.samples import (
    Batch,
    InputKey,
    Sample,
    at_fixed_sizes,
    into_samples,
    sample_at,
    streamable_rows,
)
from flowrt.backends.wse.simulation import Simulation
from flowrt.device.backend import Recorder, RunContext
from flowrt.graph import Graph
from flowrt.graph.weights import WeightStore
from flowrt.partition.batching.proof import SeparateRows
from flowrt_kernels.caches import BoundedCache
from flowrt_kernels.dtypes import Array
from flowrt_kernels.locks import ForkSafeLock, cached_property
from flowrt_kernels.specs import Value

_ARRANGEMENTS_KEPT = 32
# Samples are simulated together until the largest stage's cores would hold this many bytes.
_BYTES_AT_ONCE = 256 * 2**20


class WaferProgram:
    def __init__(self, graph: Graph, machine: Machine, weights: WeightStore) -> None:
        self._graph = graph
        self._machine = machine
        self._weights = weights
        self._arranging = ForkSafeLock()
        self._arranged = BoundedCache[Arrangement](_ARRANGEMENTS_KEPT)
        self._checked = WeakSet[Arrangement]()

    @cached_property
    def _rows(self) -> SeparateRows | None:
        return streamable_rows(self._graph)

    def arrangement(self, free_sizes: Mapping[str, int]) -> tuple[Arrangement, int]:
        """What a run at these sizes uses, and how many samples it streams through."""
        batch = into_samples(self._graph, self._rows, sample_at(self._graph, free_sizes))
        return self._arrangement(batch.sample), batch.count

    def _arrangement(self, sample: Sample) -> Arrangement:
        with self._arranging:
            return self._arranged.get(sample) or self._arranged.put(
                sample, arrange(at_fixed_sizes(self._graph, sample), self._machine)
            )

    def run(self, inputs: Sequence[Value], context: RunContext) -> list[Value]:
        given = tuple(map(InputKey.of, inputs))
        batch = into_samples(self._graph, self._rows, given)
        arrangement = self._arrangement(batch.sample)
        if arrangement not in self._checked:
            # The simulation would give the right values for overlapping or overfull rectangles.
            check_arrangement(arrangement)
            self._checked.add(arrangement)
        named = dict(zip(self._graph.inputs, inputs, strict=True))
        streams = {n: _unstacked(n, named[n], batch) for n in arrangement.pipeline.graph.inputs}
        simulation = Simulation(arrangement, self._weights, context)
        start_ns = perf_counter_ns()
        with np.errstate(all="ignore"):
            parts = _simulate(simulation, streams, batch.count, _samples_at_once(arrangement))
            by_output = enumerate(zip(*parts, strict=True))
            outputs = [self._restacked(index, pieces, batch) for index, pieces in by_output]
        if context.recorder is not None:
            _record(context.recorder, at_fixed_sizes(self._graph, given), simulation, start_ns)
        return outputs

    def _restacked(self, index: int, pieces: Sequence[Array], batch: Batch) -> Array:
        dtype = self._graph.spec(self._graph.outputs[index]).dtype
        samples = np.concatenate(pieces).astype(dtype, copy=False)
        if batch.rows is None:
            return samples[0, ...]
        axis = 1 + batch.rows.outputs[index]
        return np.ascontiguousarray(samples.swapaxes(0, axis)[0])


def _unstacked(name: str, x: Array, batch: Batch) -> Array:
    if batch.rows is None or name not in batch.rows.inputs:
        return x[None]
    return x[None].swapaxes(0, 1 + batch.rows.inputs[name])


def _simulate(
    simulation: Simulation, streams: Mapping[str, Array], count: int, step: int
) -> Iterator[list[Array]]:
    """The outputs for each `step` samples in turn."""
    for start in range(0, count, step):
        part = {name: x if len(x) == 1 else x[start : start + step] for name, x in streams.items()}
        # An output that reads no streamed input is computed once, for all the samples.
        length = min(step, count - start)
        yield [np.broadcast_to(y, (length, *y.shape[1:])) for y in simulation.run(part)]


def _samples_at_once(arrangement: Arrangement) -> int:
    held = (math.prod(site.rectangle[2:]) * site.core_bytes for site in arrangement.sites)
    return max(_BYTES_AT_ONCE // max(held, default=1), 1)


def _record(recorder: Recorder, graph: Graph, simulation: Simulation, start_ns: int) -> None:
    """One step for each node, as long as it took to simulate over all the parts of the batch."""
    for node, duration in simulation.nanoseconds.items():
        inputs, outputs = ([graph.spec(v) for v in side] for side in (node.inputs, node.writes))
        recorder.step(node, start_ns, start_ns + duration, inputs, outputs)
        start_ns += duration

"""Turn a partition into a flat list of steps."""

import weakref
from collections import defaultdict
from collections.abc import Hashable, Mapping
from functools import partial

from flowrt.backends.cpu import lowerings as lowerings
from flowrt.backends.cpu.decoding import growing_nodes, opening_nodes, signature
from flowrt.backends.cpu.lowerings.registry import Lowered, Site, lower
from flowrt.backends.cpu.rewrites import fusions
from flowrt.backends.cpu.runtime.fallback import warn_no_native_code
from flowrt.backends.cpu.runtime.numpy_steps import ControlFlowStep, NumpyStep
from flowrt.backends.cpu.runtime.program import CpuProgram, Step
from flowrt.backends.cpu.runtime.segment import RecordingCache, Recordings, Segment
from flowrt.backends.cpu.segmentation import divide
from flowrt.device.backend import Partition
from flowrt.device.settings import Settings
from flowrt.device.work import node_work
from flowrt.graph import Graph, Node
from flowrt.graph.regions import extract
from flowrt.graph.weights import WeightStore
from flowrt.passes import rewrite
from flowrt_kernels.simd.compiler.kernel import NativeCodeError
from flowrt_kernels.simd.runtime.memory import release_arenas

# One core of a recent x86 server. Only the ratios matter when balancing stages.
_FLOPS_PER_SECOND = 80e9
_BYTES_PER_SECOND = 20e9
_SECONDS_PER_STEP = 1e-6

# For all of a session's recordings. One takes some kilobytes, unless it has tables as Resize does.
_RECORDING_BYTES = 48 * 2**20


class CpuBackend:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._recordings = RecordingCache(_RECORDING_BYTES)
        # Segments hold the cache, so it goes when the session is closed and its last run ends.
        weakref.finalize(self._recordings, release_arenas)

    def __reduce__(self) -> tuple[object, ...]:
        """Recordings hold this process's addresses, so they stay behind."""
        return CpuBackend, (self._settings,)

    def refuses(self, graph: Graph, node: Node) -> str | None:
        return None

    def cost(self, graph: Graph, node: Node, sizes: Mapping[str, int]) -> float:
        work = node_work(graph, node, sizes)
        busy = max(work.flops / _FLOPS_PER_SECOND, work.bytes / _BYTES_PER_SECOND)
        return busy + _SECONDS_PER_STEP

    def compile(self, partition: Partition, weights: WeightStore) -> CpuProgram:
        graph = partition.graph.copy()
        if self._settings.optimize and self._settings.kernels == "vector":
            inexact = fusions.NOT_STRICT if self._settings.strict_math else frozenset()
            disabled = self._settings.disabled_rewrites | inexact
            try:
                rewrite(graph, *fusions.STAGES, disabled=disabled)
            except NativeCodeError as error:  # A rule has used a kernel to look at weights.
                warn_no_native_code(error)
                return self._numpy_program(partition.graph, weights)
        return self._program(graph, weights)

    def _program(self, graph: Graph, weights: WeightStore) -> CpuProgram:
        lowered = self._lowered(graph, weights) if self._settings.kernels == "vector" else {}
        steps: list[Step] = []
        if growing := growing_nodes(graph):
            for node in growing & opening_nodes(graph, lowered):
                lowered.pop(node, None)
        new = partial(Recordings, self._recordings)
        shared: defaultdict[Hashable, Recordings] = defaultdict(new)
        in_numpy = partial(self._numpy_program, weights=weights)
        for nodes, launches in divide(graph, lowered, growing):
            if launches:
                region = extract(graph, nodes, graph.name)
                grows = not growing.isdisjoint(launches)
                kept = shared[signature(region, nodes, launches)] if grows else new()
                steps.append(Segment(region, nodes, launches, weights, kept, in_numpy))
            else:
                steps += [self._numpy_step(graph, node, weights) for node in nodes]
        return CpuProgram(graph, steps, weights)

    def _lowered(self, graph: Graph, weights: WeightStore) -> dict[Node, Lowered]:
        lowered = {}
        for node in graph.ordered():
            try:
                if offer := lower(Site(graph, node, weights, self._settings)):
                    lowered[node] = offer
            except NativeCodeError as error:  # Weights are packed by kernels.
                warn_no_native_code(error)
        return lowered

    def _numpy_program(self, graph: Graph, weights: WeightStore) -> CpuProgram:
        steps = [self._numpy_step(graph, node, weights) for node in graph.ordered()]
        return CpuProgram(graph, steps, weights)

    def _numpy_step(self, graph: Graph, node: Node, weights: WeightStore) -> Step:
        if not node.subgraphs:
            return NumpyStep(graph, node, weights)
        bodies = {name: self._program(body, weights) for name, body in node.subgraphs.items()}
        return ControlFlowStep(node, bodies)

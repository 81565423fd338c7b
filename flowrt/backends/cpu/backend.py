"""Turn a partition into a flat list of steps."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from functools import partial
from typing import NoReturn

from flowrt.backends.cpu.decoding import signature
from flowrt.backends.cpu.description import describe_steps
from flowrt.backends.cpu.lowerings.registry import Lowered, Refusal, Site, lower
from flowrt.backends.cpu.rewrites import fusions
from flowrt.backends.cpu.rewrites.translations import TRANSLATIONS
from flowrt.backends.cpu.runtime.fallback import warn_no_native_code
from flowrt.backends.cpu.runtime.numpy_steps import ControlFlowStep, NumpyStep
from flowrt.backends.cpu.runtime.program import CpuProgram, Step
from flowrt.backends.cpu.runtime.recordings import RecordingCache, Recordings
from flowrt.backends.cpu.runtime.segment import Segment
from flowrt.backends.cpu.segmentation import Segmentation, all_in_numpy, segment
from flowrt.device.backend import Partition
from flowrt.device.description import NUMPY, StepDescription
from flowrt.device.settings import Settings
from flowrt.device.work import busy_seconds, node_work
from flowrt.graph import Graph, Node, Weight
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

    def close(self) -> None:
        release_arenas()

    def __reduce__(self) -> tuple[object, ...]:
        """Recordings hold this process's addresses, so they are not pickled."""
        return CpuBackend, (self._settings,)

    def refuses(self, graph: Graph, node: Node) -> str | None:
        return None

    def cost(self, graph: Graph, node: Node, sizes: Mapping[str, int]) -> float:
        work = node_work(graph, node, sizes)
        return busy_seconds(work, _FLOPS_PER_SECOND, _BYTES_PER_SECOND) + _SECONDS_PER_STEP

    def compile(self, partition: Partition, weights: WeightStore) -> CpuProgram:
        return self._program(partition.graph, self._segment(partition.graph, weights), weights)

    def predict_steps(self, partition: Partition) -> list[StepDescription]:
        return describe_steps(partition.graph, self._segment(partition.graph, _NoWeights()))

    def _segment(self, source: Graph, weights: WeightStore) -> Segmentation:
        settings = self._settings
        if settings.kernels == NUMPY:
            return all_in_numpy(source, "options.kernels is 'numpy'")
        graph, stages = source.copy(), fusions.STAGES if settings.optimize else [TRANSLATIONS]
        int8 = [fusions.INT8_STAGE] if settings.precision == "int8" else []
        inexact = fusions.NOT_STRICT if settings.strict_math else frozenset()
        try:
            rewrite(graph, *stages, *int8, disabled=settings.disabled_rewrites | inexact)
        except NativeCodeError as error:  # A rule has used a kernel to look at weights.
            return all_in_numpy(source, warn_no_native_code(error))
        return segment(graph, partial(self._lower, weights))

    def _lower(self, weights: WeightStore, graph: Graph, node: Node) -> Lowered:
        try:
            return lower(Site(graph, node, weights, self._settings))
        except NativeCodeError as error:  # Weights are packed by kernels.
            raise Refusal(warn_no_native_code(error)) from error
        except _WouldPack:  # The lowering took the node, and a prediction needs no launch.
            return Lowered(tuple, node.inputs)

    def _program(self, source: Graph, divided: Segmentation, weights: WeightStore) -> CpuProgram:
        def fall_back(region: Graph, error: NativeCodeError) -> CpuProgram:
            plain = all_in_numpy(region, warn_no_native_code(error))
            divided.reasons.update(plain.reasons)
            return self._program(region, plain, weights)

        graph, new = divided.graph, partial(Recordings, self._recordings)
        shared: defaultdict[Hashable, Recordings] = defaultdict(new)
        steps: list[Step] = []
        for nodes, launches in divided.runs:
            if launches:
                region = extract(graph, nodes, graph.name)
                grows = any(node in divided.growing for node in launches)
                recordings = shared[signature(region, nodes, launches)] if grows else new()
                steps.append(Segment(region, nodes, launches, weights, recordings, fall_back))
            else:
                steps += [self._numpy_step(divided, node, weights) for node in nodes]
        return CpuProgram(graph, steps, weights, partial(describe_steps, source, divided))

    def _numpy_step(self, divided: Segmentation, node: Node, weights: WeightStore) -> Step:
        if not node.subgraphs:
            return NumpyStep(divided.graph, node, weights)
        bodies = divided.bodies[node].items()
        return ControlFlowStep(node, {k: self._program(b.graph, b, weights) for k, b in bodies})


class _WouldPack(Exception):
    pass


class _NoWeights(WeightStore):
    """Stops a lowering where it would pack a weight."""

    def cached(self, weight: Weight, name: Hashable, make: object) -> NoReturn:
        raise _WouldPack

"""Turn a partition into a flat list of steps."""

from collections import defaultdict
from collections.abc import Hashable, Mapping

from flowrt.backends.cpu import fusions
from flowrt.backends.cpu import lowerings as lowerings
from flowrt.backends.cpu.decoding import growing_nodes, opening_nodes, outline
from flowrt.backends.cpu.division import divide
from flowrt.backends.cpu.lowering import Lowered, Site, lower
from flowrt.backends.cpu.numpy_steps import ControlFlowStep, NumpyStep
from flowrt.backends.cpu.program import CpuProgram, Step
from flowrt.backends.cpu.segment import Recordings, Segment
from flowrt.graph import Graph, Node
from flowrt.graph.regions import extract
from flowrt.graph.weights import WeightStore
from flowrt.partition.backend import Partition
from flowrt.partition.settings import Settings
from flowrt.partition.work import node_work
from flowrt.passes import rewrite

# One core of a recent x86 server. Only the ratios matter when balancing stages.
_FLOPS_PER_SECOND = 80e9
_BYTES_PER_SECOND = 20e9
_SECONDS_PER_STEP = 1e-6


class CpuBackend:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def refuses(self, graph: Graph, node: Node) -> str | None:
        return None

    def cost(self, graph: Graph, node: Node, sizes: Mapping[str, int]) -> float:
        work = node_work(graph, node, sizes)
        busy = max(work.flops / _FLOPS_PER_SECOND, work.bytes / _BYTES_PER_SECOND)
        return busy + _SECONDS_PER_STEP

    def compile(self, partition: Partition, weights: WeightStore) -> CpuProgram:
        graph = partition.graph.copy()
        if self._settings.optimize:
            inexact = fusions.NOT_STRICT if self._settings.strict_math else frozenset()
            rewrite(graph, *fusions.STAGES, disabled=self._settings.disabled_rewrites | inexact)
        return self._program(graph, weights)

    def _program(self, graph: Graph, weights: WeightStore) -> CpuProgram:
        lowered: dict[Node, Lowered] = {}
        for node in graph.ordered() if self._settings.optimize else ():
            if offer := lower(Site(graph, node, weights, self._settings)):
                lowered[node] = offer
        steps: list[Step] = []
        if growing := growing_nodes(graph):
            for node in growing & opening_nodes(graph, lowered):
                lowered.pop(node, None)
        shared: defaultdict[Hashable, Recordings] = defaultdict(dict)
        for nodes, launches in divide(graph, lowered, growing):
            if launches:
                region = extract(graph, nodes, graph.name)
                grows = not growing.isdisjoint(launches)
                kept = shared[outline(region, nodes, launches)] if grows else {}
                steps.append(Segment(region, nodes, launches, weights, kept))
            else:
                steps += [self._numpy_step(graph, node, weights) for node in nodes]
        return CpuProgram(graph, steps, weights)

    def _numpy_step(self, graph: Graph, node: Node, weights: WeightStore) -> Step:
        if not node.subgraphs:
            return NumpyStep(graph, node, weights)
        bodies = {name: self._program(body, weights) for name, body in node.subgraphs.items()}
        return ControlFlowStep(node, bodies)

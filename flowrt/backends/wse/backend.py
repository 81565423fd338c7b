"""The wafer as a flowrt device."""

import os
from collections.abc import Mapping

from flowrt.backends.wse import lowering
from flowrt.backends.wse.candidates import candidates
from flowrt.backends.wse.floorplan import WaferFloorplan
from flowrt.backends.wse.machine import DTYPES, Machine
from flowrt.backends.wse.profile import built_in, read_profile
from flowrt.backends.wse.program import WaferProgram
from flowrt.backends.wse.refusals import refusal
from flowrt.backends.wse.samples import at_fixed_sizes, sample_at
from flowrt.backends.wse.stages import make_pipeline
from flowrt.backends.wse.timing import Timing
from flowrt.device.backend import Partition
from flowrt.device.settings import Settings
from flowrt.errors import InvalidArgument
from flowrt.graph import Graph, Node
from flowrt.graph.regions import extract
from flowrt.graph.weights import WeightStore
from flowrt_kernels import sizes


class WaferBackend:
    def __init__(self, device: str, settings: Settings) -> None:
        dtype = settings.options.get("wafer_dtype", settings.wafer_dtype)
        if not isinstance(dtype, str) or dtype not in DTYPES:
            raise InvalidArgument(f"wafer_dtype must be one of {', '.join(DTYPES)}, got {dtype!r}")
        profile = built_in(device)
        if (fabric := settings.options.get("fabric", settings.fabric)) is not None:
            profile = read_profile(os.fspath(fabric), profile)
        self.machine = Machine(profile, DTYPES[dtype])

    def refuses(self, graph: Graph, node: Node) -> str | None:
        return refusal(graph, node) or self._too_large(graph, node)

    def cost(self, graph: Graph, node: Node, sizes: Mapping[str, int]) -> float:
        """With the whole wafer to itself."""
        pipeline = make_pipeline(_alone(graph, node, sizes), self.machine)
        offers = (candidates(stage.workload, self.machine) for stage in pipeline.stages)
        cycles = sum(min(shape.cycles for shape in offer.shapes) for offer in offers)
        return cycles / self.machine.profile.clock_hz

    def transfer_cost(self, byte_count: int) -> float:
        profile = self.machine.profile
        return profile.host_latency_seconds + profile.host_seconds(byte_count)

    def compile(self, partition: Partition, weights: WeightStore) -> WaferProgram:
        return WaferProgram(partition.graph, self.machine, weights)

    def floorplan(
        self,
        program: WaferProgram,
        sizes: Mapping[str, int],
        names: Mapping[Node, str],
        shared: bool,
    ) -> WaferFloorplan:
        return WaferFloorplan(Timing(*program.arrangement(sizes), shared), names)

    def _too_large(self, graph: Graph, node: Node) -> str | None:
        """Judged at the least sizes. A node that outgrows the wafer later fails when placed."""
        if lowering.is_routed(node):
            return None
        dims = [dim for value in node.reads for dim in graph.spec(value).shape or ()]
        least = {symbol.text: 1 for dim in dims for symbol in sizes.symbols(dim)}
        try:
            fixed = _alone(graph, node, least)
        except InvalidArgument:
            return None  # it needs larger sizes, as a window may
        try:
            make_pipeline(fixed, self.machine)
        except InvalidArgument as error:
            return str(error)
        return None


def _alone(graph: Graph, node: Node, free_sizes: Mapping[str, int]) -> Graph:
    region = extract(graph, [node], node.name)
    return at_fixed_sizes(region, sample_at(region, free_sizes))

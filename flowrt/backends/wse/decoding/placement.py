"""Place a decoding step, and turn its latency into tokens a second."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from flowrt.backends import WAFERS
from flowrt.backends.wse.arrangement import arrange_for_latency
from flowrt.backends.wse.backend import WaferBackend
from flowrt.backends.wse.decoding.step import cache_inputs, decoding_step
from flowrt.backends.wse.floorplan import WaferFloorplan
from flowrt.backends.wse.samples import at_fixed_sizes, sample_at
from flowrt.backends.wse.timing import Timing
from flowrt.device.backend import Backends
from flowrt.device.settings import Settings
from flowrt.display.units import format_bytes, format_seconds
from flowrt.errors import InvalidArgument
from flowrt.graph import Graph, Node
from flowrt.graph.model import Model
from flowrt.graph.regions import extract, group_by_label
from flowrt.partition.assign import Patterns, Placement, assign

MAX_CONTEXT = 2**20
_REASONS_SHOWN = 5


class DecodingFloorplan(WaferFloorplan):
    """A token needs the one before it, so a request goes at one token for each latency."""

    def __init__(self, timing: Timing, cache: Mapping[str, int], context: int) -> None:
        """`cache` has the cells of each of the cache's tensors."""
        super().__init__(timing, {})
        self.context = context
        self._cache_bytes = sum(cache.values()) * timing.arrangement.machine.dtype.itemsize

    def _figures(self) -> dict[str, Any]:
        timing, figures = self._timing, super()._figures()
        sites, clock = self._arrangement.sites, self._profile.clock_hz
        in_kernels = on_wafer = 0.0
        for epoch in timing.epochs:
            first, last = epoch.critical_path[0], epoch.critical_path[-1]
            in_kernels += sum(sites[index].cycles for index in epoch.critical_path) / clock
            on_wafer += epoch.starts[last] + sites[last].cycles / clock - epoch.starts[first]
        return figures | {
            "weight_bytes": figures["weight_bytes"] - self._cache_bytes,
            "cache_bytes": self._cache_bytes,
            "samples_per_second": 1 / timing.latency,
            "tokens_per_second": 1 / timing.latency,
            "utilization": figures["utilization"] * timing.seconds_per_sample / timing.latency,
            "token_seconds": {
                "kernels": in_kernels,
                "routes": on_wafer - in_kernels,
                "host": timing.latency - timing.reload_seconds - on_wafer,
                "reloads": timing.reload_seconds,
            },
        }

    def _speed_lines(self, figures: Mapping[str, Any]) -> list[str]:
        parts, limit = figures["token_seconds"], figures["bottleneck"]
        shares = ", ".join(f"{name} {format_seconds(s)}" for name, s in parts.items() if s)
        rate, alone = figures["tokens_per_second"], 1 / (figures["latency_seconds"] - parts["host"])
        digits = 0 if rate >= 100 else 2
        held = "reloaded for every token" if self._timing.reloads else "kept on the wafer"
        return [
            f"Cache:                {format_bytes(figures['cache_bytes'])} more for "
            f"{self.context:,} tokens, {held}",
            f"Modelled latency:     {format_seconds(figures['latency_seconds'])} a token: {shares}",
            f"Modelled decoding:    {rate:,.{digits}f} tokens/s for one request, "
            f"or {alone:,.{digits}f} without the trips to the host",
            self._utilization_line(figures),
            f"Modelled bottleneck:  {limit['kind']}, {limit['name']}: "
            f"{format_seconds(limit['seconds'])} a token",
        ]


class PlacedDecoder(NamedTuple):
    graph: Graph
    placements: Mapping[Node, Placement]
    floorplan: DecodingFloorplan


def place_decoder(
    model: Model, settings: Settings, context: int, sizes: Mapping[str, int]
) -> PlacedDecoder:
    """`settings.device` is a wafer. `context` counts the new token and those in the cache."""
    if not 2 <= context <= MAX_CONTEXT:
        raise InvalidArgument(f"the context must be 2 to {MAX_CONTEXT:,} tokens, got {context:,}")
    wafer = WaferBackend(WAFERS[settings.device], settings)
    graph = decoding_step(model, context, sizes)
    names = set(cache_inputs(model.inputs))
    cache = {name: w.size for name, w in graph.constants.items() if w.key in names}
    attending = [node for node in graph if node.op == "Attention" and node.input(4) in cache]
    readers = [node for name in cache for node in graph.consumers(name)]
    if not attending or any(node.op in ("Concat", "TensorScatter") for node in readers):
        raise InvalidArgument(
            "the model's attention to its cache was not recognized; it must be "
            "GroupQueryAttention, MultiHeadAttention, Attention, or a softmax after a Concat"
        )
    placements = assign(
        graph, Patterns(settings.placement, model.graph), settings, Backends(settings)
    )
    if all(placement.device != settings.device for placement in placements.values()):
        everything = replace(settings, placement=(("*", settings.device), *settings.placement))
        patterns = Patterns(everything.placement, model.graph)
        placements = assign(graph, patterns, everything, Backends(everything))
    step = extract(graph, _wafer_nodes(graph, placements, settings.device, readers), "step")
    arrangement = arrange_for_latency(at_fixed_sizes(step, sample_at(step, {})), wafer.machine)
    # A cache of a fixed length overrides the context that was asked for.
    held = max(graph.constants[node.inputs[4]].shape[2] for node in attending)
    floorplan = DecodingFloorplan(Timing(arrangement, 1), cache, held + 1)
    return PlacedDecoder(graph, placements, floorplan)


def _wafer_nodes(
    graph: Graph, placements: Mapping[Node, Placement], device: str, readers: Sequence[Node]
) -> list[Node]:
    """A cache can stay on the wafer only if no other partition needs the wafer in between."""
    groups = group_by_label(graph, lambda node: placements[node].device)
    on_wafer = [nodes for label, nodes in groups if label == device]
    if len(on_wafer) == 1 and all(placements[node].device == device for node in readers):
        return on_wafer[0]
    between = [node for _, nodes in groups[1:-1] for node in nodes]
    causes = {
        placements[node].reason: node
        for node in reversed([*between, *readers])
        if placements[node].device != device
    }
    listed = [f"\n  {node}: {reason}" for reason, node in causes.items()][-_REASONS_SHOWN:]
    raise InvalidArgument(
        "the cache cannot stay on the wafer, because the step would return to the CPU for"
        + "".join(reversed(listed))
    )

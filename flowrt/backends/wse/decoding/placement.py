"""Choose the part of a decoding step that goes on the wafer, and place it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from flowrt.backends import WAFERS
from flowrt.backends.wse.arrangement import arrange_for_latency
from flowrt.backends.wse.backend import WaferBackend
from flowrt.backends.wse.decoding.floorplan import DecodingFloorplan
from flowrt.backends.wse.decoding.step import cache_inputs, decoding_step
from flowrt.backends.wse.samples import at_fixed_sizes, sample_at
from flowrt.device.backend import Backends
from flowrt.device.settings import Settings
from flowrt.errors import InvalidArgument
from flowrt.graph import Graph, Node
from flowrt.graph.model import Model
from flowrt.graph.regions import extract, group_by_label
from flowrt.partition.assign import Patterns, Placement, assign

MAX_CONTEXT = 2**20
_REASONS_SHOWN = 5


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
    floorplan = DecodingFloorplan(arrangement, sum(cache.values()), held + 1)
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

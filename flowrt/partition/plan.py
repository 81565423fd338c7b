"""The pipeline from a loaded model to tasks: infer, simplify, assign, split."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from flowrt.device.backend import Backends, Partition
from flowrt.device.settings import Settings
from flowrt.formats import check_types
from flowrt.graph import Graph, Node
from flowrt.graph.infer import infer_graph
from flowrt.graph.model import Model
from flowrt.partition.assign import Patterns, Placement, assign
from flowrt.partition.in_place import allow_overwriting
from flowrt.partition.split import split
from flowrt.partition.transfer import Transfer, insert_transfers
from flowrt.partition.variant import Variant, specialize
from flowrt.passes import Rewrite, prune, simplify


@dataclass(frozen=True, eq=False)
class TaskPlan:
    """What runs where, for every input shape."""

    graph: Graph
    """The whole simplified graph, with its Transfer nodes."""
    output_names: Sequence[str]
    """What the caller knows `graph.outputs` as."""
    placements: Mapping[Node, Placement]
    tasks: Sequence[Partition | Transfer]
    """Each after all those that it reads from."""
    rewrites: Sequence[Rewrite]
    state: frozenset[str] = frozenset()
    """The inputs that it may overwrite."""
    on_host: bool = True
    """Whether all its feeds and results are in host memory."""

    @property
    def partitions(self) -> list[Partition]:
        return [task for task in self.tasks if isinstance(task, Partition)]

    @property
    def transfers(self) -> list[Transfer]:
        return [task for task in self.tasks if isinstance(task, Transfer)]


def make_plan(model: Model, variant: Variant, settings: Settings, backends: Backends) -> TaskPlan:
    patterns = Patterns(settings.placement, model.graph)
    graph = specialize(model, variant)
    if variant.outputs is not None:
        prune(graph)
    infer_graph(graph)
    check_types(graph)
    unwanted: frozenset[str] = getattr(backends[settings.device], "disabled_rewrites", frozenset())
    rewrites = simplify(graph, settings.disabled_rewrites | unwanted) if settings.optimize else []
    placements = assign(graph, patterns, settings, backends)
    names, wanted = list(variant.outputs or model.outputs), dict(variant.output_devices)
    kept = {(index, wanted[name]) for index, name in enumerate(names) if name in wanted}
    insert_transfers(graph, placements, variant.input_devices, kept)
    allow_overwriting(graph, placements, variant.state)
    tasks, on_host = split(graph, placements), not (variant.input_devices or kept)
    return TaskPlan(graph, names, placements, tasks, rewrites, variant.state, on_host)

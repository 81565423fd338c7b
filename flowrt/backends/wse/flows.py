"""The tensors that must travel between a pipeline's stages, and to and from the host."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from flowrt.backends.wse.stages import Pipeline


class Flow(NamedTuple):
    """The cells of a value that one stage needs from another. None is the host."""

    value: str
    source: int | None
    target: int | None
    cells: int
    read_as: str
    """The target's name for them, which differs if moves lie between."""


def pipeline_flows(pipeline: Pipeline) -> list[Flow]:
    readers: list[tuple[int | None, Sequence[str]]] = [
        *enumerate(stage.inputs for stage in pipeline.stages),
        (None, pipeline.graph.outputs),
    ]
    flows = []
    for target, values in readers:
        for value in dict.fromkeys(values):
            for origin in pipeline.origins[value]:
                cells = min(math.prod(pipeline.shape(name)) for name in (origin, value))
                flows.append(Flow(origin, pipeline.writers.get(origin), target, cells, value))
    return [flow for flow in flows if flow.cells]


def epoch_flows(flows: Sequence[Flow], members: range) -> list[Flow]:
    """One epoch's flows. A value goes to the host once, however many later stages read it."""
    entering, leaving = [], dict[str, Flow]()
    for flow in flows:
        source = flow.source if flow.source in members else None
        if flow.target in members:
            entering.append(flow._replace(source=source))
        elif source is not None:
            known = leaving.get(flow.value, flow)
            leaving[flow.value] = flow._replace(target=None, cells=max(flow.cells, known.cells))
    return [*entering, *leaving.values()]

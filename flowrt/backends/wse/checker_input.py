"""Converts an arrangement to dictionaries and lists, so the checker needs none of our classes."""

from typing import Any

from flowrt.backends.wse.arrangement import Arrangement, Epoch, Site
from flowrt.backends.wse.checker import check_floorplan
from flowrt.backends.wse.layout import Layout
from flowrt.backends.wse.routing import KERNEL_COLORS

Data = dict[str, Any]
Names = dict[int | None, str]


def check_arrangement(arrangement: Arrangement) -> None:
    for epoch in checker_input(arrangement):
        check_floorplan(epoch)


def checker_input(arrangement: Arrangement) -> list[Data]:
    profile = arrangement.machine.profile
    fabric = {
        "width": profile.width,
        "height": profile.height,
        "memory": profile.memory_bytes,
        "colors": profile.colors,
        "kept_colors": list(KERNEL_COLORS),
        "multiply_add_cycles": arrangement.machine.multiply_add_cycles,
        "setup_cycles": profile.vector_setup_cycles,
    }
    return [fabric | _epoch(arrangement, epoch) for epoch in arrangement.epochs]


def _epoch(arrangement: Arrangement, epoch: Epoch) -> Data:
    # A stage of another epoch has no name here: its results come from the host, which is None.
    names: Names = {
        index: f"{block[0]}: {epoch.sites[block[0]].stage.name}"
        for block in epoch.blocks
        for index in block
    }
    blocks = [
        {"name": names[block[0]]} | _block(arrangement, [epoch.sites[i] for i in block], names)
        for block in epoch.blocks
    ]
    return {"blocks": blocks, "routes": _routes(epoch, names)}


def _block(arrangement: Arrangement, turns: list[Site], names: Names) -> Data:
    site = turns[0]
    operands = zip(site.inputs, site.stage.workload.streamed, strict=True)
    return {
        **site.rectangle._asdict(),
        "memory": site.core_bytes,
        "kernel": type(site.stage.workload.kernel).__name__,
        "cycles": min(turn.cycles for turn in turns),
        "turns": len(turns),
        "sources": [names.get(stage) for turn in turns for stage in _sources(arrangement, turn)],
        "split": site.grid.counts,
        "cell_bytes": arrangement.machine.dtype.itemsize,
        "operands": [_tensor(x) | {"resident": not streamed} for x, streamed in operands],
        "result": _tensor(site.output),
    }


def _sources(arrangement: Arrangement, site: Site) -> list[int | None]:
    pipeline = arrangement.pipeline
    origins = (origin for value in site.stage.inputs for origin in pipeline.origins[value])
    return [pipeline.writers.get(origin) for origin in origins if all(pipeline.shape(origin))]


def _tensor(layout: Layout) -> Data:
    return {"lengths": layout.lengths, "cuts": [cut._asdict() for cut in layout.cuts]}


def _routes(epoch: Epoch, names: Names) -> list[Data]:
    return [
        {
            "source": names.get(flow.source),
            "target": names.get(flow.target),
            "stream": "host" if None in (flow.source, flow.target) else str(number),
            "color": route.color,
            "path": path,
            "load": route.path_wavelets * (1 + len(later)),
        }
        for number, ((flow, route, _), *later) in enumerate(epoch.routes)
        for path in route.paths.tolist()
    ]

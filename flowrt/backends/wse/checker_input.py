"""Converts an arrangement to dictionaries and lists, so the checker needs none of our classes."""

from typing import Any

from flowrt.backends.wse.arrangement import Arrangement, Epoch, Site
from flowrt.backends.wse.layout import Layout
from flowrt.backends.wse.routing import KERNEL_COLORS

Data = dict[str, Any]


def checker_input(arrangement: Arrangement) -> list[Data]:
    profile = arrangement.machine.profile
    fabric = {
        "width": profile.width,
        "height": profile.height,
        "memory": profile.memory_bytes,
        "colors": profile.colors,
        "kept_colors": list(KERNEL_COLORS),
    }
    return [
        fabric | {"blocks": _blocks(arrangement, epoch), "routes": _routes(epoch)}
        for epoch in arrangement.epochs
    ]


def _name(epoch: Epoch, stage: int | None) -> str | None:
    """None is the host, which also holds the results of other epochs."""
    return f"{stage}: {epoch.sites[stage].stage.name}" if stage in epoch.sites else None


def _blocks(arrangement: Arrangement, epoch: Epoch) -> list[Data]:
    return [
        {
            "name": _name(epoch, index),
            **site.rectangle._asdict(),
            "memory": site.core_bytes,
            "sources": [_name(epoch, stage) for stage in _sources(arrangement, site)],
            "split": site.grid.counts,
            "cell_bytes": arrangement.machine.dtype.itemsize,
            "operands": [_tensor(layout) for layout in site.inputs],
            "result": _tensor(site.output),
        }
        for index, site in epoch.sites.items()
    ]


def _sources(arrangement: Arrangement, site: Site) -> list[int | None]:
    pipeline = arrangement.pipeline
    origins = (origin for value in site.stage.inputs for origin in pipeline.origins[value])
    return [pipeline.writers.get(origin) for origin in origins if all(pipeline.shape(origin))]


def _tensor(layout: Layout) -> Data:
    return {"lengths": layout.lengths, "cuts": [cut._asdict() for cut in layout.cuts]}


def _routes(epoch: Epoch) -> list[Data]:
    return [
        {
            "source": _name(epoch, flow.source),
            "target": _name(epoch, flow.target),
            "stream": "host" if None in (flow.source, flow.target) else str(number),
            "color": route.color,
            "path": path,
            "load": route.path_wavelets,
        }
        for number, (flow, route, _) in enumerate(epoch.streams)
        for path in route.paths.tolist()
    ]

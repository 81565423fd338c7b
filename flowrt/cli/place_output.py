"""What `flowrt place` prints and draws: what is on the wafer, how fast, and whether it fits."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from flowrt.cli.output import notice, print_table, say
from flowrt.device.simulated import Floorplan
from flowrt.display.names import counted
from flowrt.display.units import format_bytes, format_seconds
from flowrt.partition.totals import ModelledTotal, modelled_total
from flowrt_kernels.locks import cached_property

_ROWS_SHOWN = 10


class HostNode(NamedTuple):
    op: str
    reason: str
    flops: int
    refused: bool
    too_large: bool


@dataclass(frozen=True)
class Placed:
    sizes: Mapping[str, int]
    floorplans: Mapping[str, Floorplan]
    on_host: Sequence[HostNode]
    flops: int

    @cached_property
    def summaries(self) -> dict[str, dict[str, Any]]:
        return {name: floorplan.summary() for name, floorplan in self.floorplans.items()}

    @cached_property
    def total(self) -> ModelledTotal:
        total = modelled_total(self.summaries)
        assert total is not None, "a model with no floorplan is refused before it is printed"
        return total

    @property
    def empty_nodes(self) -> list[str]:
        return [name for part in self.summaries.values() for name in part["empty_nodes"]]

    @property
    def has_kernels(self) -> bool:
        return any(summary["kernels"] for summary in self.summaries.values())

    def share(self, nodes: Iterable[HostNode]) -> float:
        """Of the model's arithmetic."""
        return sum(node.flops for node in nodes) / (self.flops or 1)

    @property
    def mostly_refused(self) -> bool:
        return self.share(node for node in self.on_host if node.refused) > 0.5

    def summary(self) -> dict[str, Any]:
        fits, why = self.verdict()
        return {
            "sizes": self.sizes,
            "arithmetic_on_wafer": 1 - self.share(self.on_host) if self.flops else 0.0,
            "nodes_on_cpu": Counter(node.reason for node in self.on_host),
            "fits": fits,
            "fits_reason": why,
            "total": asdict(self.total),
            "floorplans": self.summaries,
        }

    def verdict(self) -> tuple[bool, str]:
        """Whether the model can stay on the wafer whole, and why."""
        if large := sum(node.too_large for node in self.on_host):
            return False, f"{counted(large, 'node')} would not fit even alone"
        if self.mostly_refused:
            op = max((n for n in self.on_host if n.refused), key=lambda node: node.flops).op
            return False, f"most of its arithmetic is in nodes that the wafer refuses, such as {op}"
        if cause := self._why_in_epochs():
            epochs = counted(sum(part["epochs"] for part in self.summaries.values()), "epoch")
            why = f"{cause}, so it runs in {epochs}, which every run reloads"
            wide = any(part["dtype"] == "float32" for part in self.summaries.values())
            return False, why + ". Try --wafer-dtype float16" * wide
        caveats = []
        if self.total.partitions > 1:
            caveats.append("CPU nodes divide it, and each partition is loaded in turn")
        if (share := self.share(self.on_host)) >= 0.01:
            caveats.append(f"{share:.0%} of its arithmetic is on the CPU")
        if self.empty_nodes:
            caveats.append(f"these sizes leave {counted(len(self.empty_nodes), 'node')} empty")
        if caveats:
            return True, f"but {'; '.join(caveats)}"
        return True, "with all its kernels on the wafer at once"

    def _why_in_epochs(self) -> str | None:
        total, parts = self.total, self.summaries.values()
        held = total.weight_bytes + sum(part.get("cache_bytes", 0) for part in parts)
        if held > total.memory_bytes:
            return f"it would hold {held / total.memory_bytes:.2f} times the memory"
        if total.fewest_cores > total.cores:
            return "with their activations its kernels need too many cores"
        if any(part["epochs"] > 1 for part in parts):
            return "its kernels could not all be packed and routed at once"
        return None


def print_placed(placed: Placed) -> None:
    say(f"{1 - placed.share(placed.on_host):.1%} of the arithmetic is on the wafer.", "")
    if placed.on_host:
        _print_host_nodes(placed)
    if len(placed.floorplans) == 1:
        [(name, floorplan)] = placed.floorplans.items()
        _print_slowest_kernels(name, placed.summaries[name]["placements"])
        say(*floorplan.lines())
    else:
        _print_slowest_partitions(placed.summaries)
        say(*placed.total.lines())
    fits, why = placed.verdict()
    say(f"Fits:                 {f'yes, {why}' if fits else f'no: {why}'}")


def _print_host_nodes(placed: Placed) -> None:
    groups: dict[str, list[HostNode]] = {}
    for node in placed.on_host:
        # The figures after the colon differ from node to node. --json has them.
        why = node.reason if node.refused else node.reason.partition(": an estimated")[0]
        groups.setdefault(why, []).append(node)
    ranked = sorted(groups.items(), key=lambda group: -placed.share(group[1]))
    print_table(
        "On the CPU" + _cut_short(len(ranked), "reasons with the most arithmetic"),
        (">nodes", ">arithmetic", "operators", "why"),
        [
            (len(nodes), f"{placed.share(nodes):.1%}", " ".join(sorted({n.op for n in nodes})), why)
            for why, nodes in ranked[:_ROWS_SHOWN]
        ],
    )


def _print_slowest_partitions(summaries: Mapping[str, Mapping[str, Any]]) -> None:
    ranked = sorted(summaries.items(), key=lambda item: -item[1]["latency_seconds"])
    print_table(
        "On the wafer" + _cut_short(len(ranked), "slowest partitions"),
        ("partition", ">kernels", ">epochs", ">weights", ">fewest cores", ">modelled latency"),
        [
            (
                *(name, part["kernels"], part["epochs"], format_bytes(part["weight_bytes"])),
                *(f"{part['fewest_cores']:,}", format_seconds(part["latency_seconds"])),
            )
            for name, part in ranked[:_ROWS_SHOWN]
        ],
    )


def _cut_short(count: int, chosen: str) -> str:
    return f": the {_ROWS_SHOWN} {chosen}, of {count}" if count > _ROWS_SHOWN else ""


def _print_slowest_kernels(partition: str, placements: list[dict[str, Any]]) -> None:
    slowest = sorted(placements, key=lambda place: -place["cycles"] * place["turns"])
    print_table(
        f"The slowest kernels of {partition}",
        ("node", "kernel", ">epoch", ">cores", "split", ">a core holds", ">modelled cycles"),
        [
            (
                *(place["name"], place["kind"], place["epoch"] + 1),
                *(f"{place['width']} x {place['height']}", place["layout"]),
                format_bytes(place["bytes_per_core"]),
                f"{place['turns']} x " * (place["turns"] > 1) + f"{place['cycles']:,}",
            )
            for place in slowest[:_ROWS_SHOWN]
        ],
    )


def draw_placed(placed: Placed, output: Path) -> None:
    """The floorplan with the most kernels goes to `output`, and any others beside it."""
    main = max(placed.summaries, key=lambda name: placed.summaries[name]["kernels"])
    for name, floorplan in placed.floorplans.items():
        floorplan.draw(output if name == main else output.with_stem(f"{output.stem}-{name}"))
    others = len(placed.floorplans) - 1
    beside = f", and {others} more named {output.stem}-partitionN{output.suffix}"
    notice(f"Wrote {output}{beside * bool(others)}")

"""One set of modelled figures for a model that a simulated device runs in several partitions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from flowrt.display.names import counted
from flowrt.display.units import format_bytes, format_seconds


@dataclass(frozen=True)
class ModelledTotal:
    """The partitions take turns on one device. The CPU's time between them is left out."""

    partitions: int
    samples: int
    latency_seconds: float
    seconds: float
    samples_per_second: float
    reload_seconds: float
    bottleneck: Mapping[str, Any]
    """The `kind`, `name` and `seconds` a sample of the tightest limit, and its `partition`."""
    bottleneck_nodes: Sequence[str]
    remedy: str
    weight_bytes: int
    memory_bytes: int
    fewest_cores: int
    cores: int

    def lines(self) -> list[str]:
        limit = self.bottleneck
        return [
            f"{counted(self.partitions, 'partition')} in all, without the CPU's time between them",
            memory_line(vars(self)),
            f"Modelled latency:     {format_seconds(self.latency_seconds)}, "
            f"of which {format_seconds(self.reload_seconds)} reloading",
            f"Modelled throughput:  {format_figure(self.samples_per_second)} samples/s, "
            f"in runs of {self.samples}",
            f"Modelled bottleneck:  {limit['kind']}, {limit['name']} in {limit['partition']}: "
            f"{format_seconds(limit['seconds'])} a sample",
        ]


def format_figure(amount: float) -> str:
    """A whole number, unless that would leave fewer than three digits."""
    return f"{amount:,.0f}" if amount >= 100 else f"{amount:.3g}"


def memory_line(figures: Mapping[str, Any]) -> str:
    needed, cores = figures["fewest_cores"], figures["cores"]
    counts = f"of the {cores:,} cores" if needed <= cores else f"cores, and there are {cores:,}"
    return (
        f"Memory:               {format_bytes(figures['weight_bytes'])} of weights in "
        f"{format_bytes(figures['memory_bytes'])}; it needs at least {needed:,} {counts}"
    )


def modelled_total(summaries: Mapping[str, Mapping[str, Any]]) -> ModelledTotal | None:
    """The total of floorplans' summaries, by partition. None if they lack the wafer's figures."""
    parts = list(summaries.values())
    if not parts or not all("fewest_cores" in part for part in parts):
        return None

    def total(key: str) -> Any:
        return sum(part[key] for part in parts)

    # A partition whose rows interact counts the whole batch as one sample.
    samples = max(part["samples"] for part in parts)
    busy = sum(p["samples"] / p["samples_per_second"] for p in parts if p["samples_per_second"])
    limits = {name: p["bottleneck"]["seconds"] * p["samples"] for name, p in summaries.items()}
    name = max(limits, key=limits.__getitem__)
    tightest = summaries[name]
    return ModelledTotal(
        partitions=len(parts),
        samples=samples,
        latency_seconds=total("latency_seconds"),
        seconds=total("seconds"),
        samples_per_second=samples / busy if busy else 0.0,
        reload_seconds=total("reload_seconds"),
        bottleneck=tightest["bottleneck"] | {"partition": name, "seconds": limits[name] / samples},
        bottleneck_nodes=tightest["bottleneck_nodes"],
        remedy=tightest["remedy"],
        weight_bytes=total("weight_bytes"),
        memory_bytes=tightest["memory_bytes"],
        fewest_cores=total("fewest_cores"),
        cores=tightest["cores"],
    )

"""A trace's summary in words, for the terminal and the report alike."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from flowrt.display.names import counted
from flowrt.display.units import format_bytes, format_flops, format_seconds


class Fact(NamedTuple):
    label: str
    figure: str
    note: str


def describe_run(summary: Mapping[str, Any]) -> list[Fact]:
    def time(key: str) -> str:
        return format_seconds(summary[key])

    def share(key: str) -> str:
        return f"{summary[key] / summary['seconds']:.1%} of a run"

    extremes = f"{time('fastest_seconds')} to {time('slowest_seconds')}"
    rate = f"{summary['flops'] / summary['seconds'] / 1e9:,.1f} GFLOP/s"
    path = counted(len(summary["critical_path"]), "node")
    slow = f"{counted(summary['slow_kernel_nodes'], 'node')}; {share('slow_kernel_seconds')}"
    memory = f"of tensors; weights {format_bytes(summary['weight_bytes'])}"
    if summary["peak_process_bytes"]:
        memory += f"; process {format_bytes(summary['peak_process_bytes'])}"
    return [
        Fact("Run", time("seconds"), f"median of {summary['runs']:,}; {extremes}; {rate}"),
        Fact("Nodes", time("node_seconds"), format_flops(summary["flops"])),
        Fact("Slow kernels", time("slow_kernel_seconds"), slow),
        Fact("Scheduling overhead", time("scheduling_seconds"), share("scheduling_seconds")),
        Fact("Between nodes", time("between_nodes_seconds"), share("between_nodes_seconds")),
        Fact("Critical path", time("critical_path_seconds"), path),
        Fact("Parallelism", f"{summary['parallelism']:.2f}", "nodes / critical path"),
        Fact("Peak memory", format_bytes(summary["peak_tensor_bytes"]), memory),
        Fact("Shards", str(summary["sharding"]["count"]), summary["sharding"]["reason"]),
    ]

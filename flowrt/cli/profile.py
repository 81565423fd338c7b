"""`flowrt profile`: where a run's time goes."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from flowrt.cli import flags
from flowrt.cli.inputs import complete_inputs
from flowrt.cli.output import notice, print_json, print_table, say
from flowrt.cli.plan import PICTURES, Expand, check_expand
from flowrt.display.units import format_bytes, format_seconds
from flowrt.observe.trace import Trace
from flowrt.observe.traces.baseline import (
    Baseline,
    Change,
    compare_nodes,
    compare_operators,
    read_baseline,
)
from flowrt.observe.traces.facts import describe_placement, describe_run, noise_warning
from flowrt.observe.traces.roofline import Roofline
from flowrt.observe.traces.timings import GroupTime, NodeTime, Timing

_FIGURES = (">time", ">share", ">spread", ">GFLOP/s", ">bytes")


def profile(
    model: flags.Model,
    inputs: flags.Inputs = None,
    outputs: Annotated[
        list[Path] | None,
        Option(
            "--output",
            "-o",
            help="Write the report (.html), the trace (.json), the table (.csv) or a picture "
            "with times (.svg, .png, .pdf, .dot). May be repeated.",
        ),
    ] = None,
    against: Annotated[
        Path | None,
        Option(metavar="TRACE.json", help="Compare with a trace of flowrt's or ONNX Runtime's."),
    ] = None,
    runs: Annotated[int, Option(min=1, help="How many runs to time.")] = 10,
    top: Annotated[int, Option(min=1, help="How many rows of each table to show.")] = 10,
    expand: Expand = None,
    dims: flags.Dims = None,
    *,
    shared: flags.SessionFlags,
    json: flags.Json = False,
) -> None:
    """Time every node of a model."""
    for output in outputs or ():
        flags.check_destination(output, (".html", ".json", ".csv", *PICTURES))
    check_expand(expand, outputs or ())
    baseline = None if against is None else read_baseline(against)
    with shared.open(model) as session:
        trace = session.profile(complete_inputs(session, inputs, dims), runs)
    if json:
        print_json(_as_data(trace, baseline))
    else:
        _print_profile(trace, top)
        if baseline is not None:
            _print_comparison(trace, baseline, top)
    for output in outputs or ():
        _write(trace, output, Path(model).name, expand or ())
        notice(f"Wrote {output}")


def _write(trace: Trace, output: Path, title: str, expand: Sequence[str]) -> None:
    match output.suffix.lower():
        case ".html":
            trace.report(output, title=title)
        case ".json":
            trace.save(output)
        case ".csv":
            trace.save_table(output)
        case _:
            trace.plan.draw(output, trace, expand=expand)


def _as_data(trace: Trace, baseline: Baseline | None) -> dict[str, Any]:
    def listed(rows: Sequence[Timing]) -> list[dict[str, Any]]:
        return [asdict(row) | {"gflops_per_second": row.gflops_per_second} for row in rows]

    nodes, roofline = trace.node_times(), trace.roofline()
    bounds = [roofline and roofline.bound(row) for row in nodes]
    data = trace.summary() | {
        "advice": [*map(asdict, trace.advice())],
        "noise": noise_warning(trace),
        "machine": roofline and asdict(roofline.machine),
        "nodes": [
            row | {"bound": bound and asdict(bound)}
            for row, bound in zip(listed(nodes), bounds, strict=True)
        ],
        "operators": listed(trace.operator_times()),
        "scopes": listed(trace.scope_times()),
        "modelled": {name: floor.summary() for name, floor in trace.plan.floorplans.items()},
    }
    if baseline is not None:
        data["against"] = {
            "runtime": baseline.runtime,
            "seconds": baseline.seconds,
            "nodes": [*map(asdict, compare_nodes(nodes, baseline))],
            "operators": [*map(asdict, compare_operators(nodes, baseline))],
        }
    return data


def _print_profile(trace: Trace, count: int) -> None:
    _print_advice(trace)
    print_slowest(trace, count, roofline=trace.roofline())
    _print_groups("operator", trace.operator_times()[:count])
    _print_groups("scope", trace.scope_times()[:count])
    print_table("Summary", ("measure", ">value", "note"), describe_run(trace))


def _print_advice(trace: Trace) -> None:
    for title, lines in describe_placement(trace):
        say(f"{title}:", *(f"  {line}" for line in lines), "")
    if warning := noise_warning(trace):
        say(warning, "")
    for advice in trace.advice():
        saving = advice.saving and f" ({advice.saving} of {format_seconds(trace.seconds)})"
        said = filter(None, [advice.evidence, advice.option])
        say(advice.title + saving, *(f"  {line}" for line in said), "")


def print_slowest(trace: Trace, count: int, roofline: Roofline | None = None) -> None:
    """With a roofline, each row also has its share of the limit that bounds it."""

    def limit(row: NodeTime) -> list[str]:
        bound = roofline and roofline.bound(row)
        return [f"{bound.share:.0%} of {bound.limit}" if bound else ""] if roofline else []

    title = f"Slowest nodes, in a run of {format_seconds(trace.seconds)}"
    if (shards := trace.plan.sharding.count) > 1:
        title += f". Their times are summed over {shards} shards"
    if device := trace.plan._simulated_name:
        title += f". Times on {device} are the simulator's, not the device's"
    print_table(
        title,
        ("node", "operator", "device", "kernel", *_FIGURES, *[">limit"] * bool(roofline)),
        [
            (row.path, row.op, row.device, row.kernel, *_figures(row), *limit(row))
            for row in trace.node_times()[:count]
        ],
    )


def _print_groups(kind: str, rows: Sequence[GroupTime]) -> None:
    if rows:
        cells = [(row.name, row.nodes, *_figures(row)) for row in rows]
        print_table(f"Slowest {kind}s", (kind, ">steps", *_FIGURES), cells)


def _figures(row: Timing) -> tuple[str, ...]:
    return (
        format_seconds(row.seconds),
        f"{row.share:.1%}",
        f"±{row.spread:.0%}",
        f"{row.gflops_per_second:,.1f}" if row.flops else "",
        format_bytes(row.bytes),
    )


def _print_comparison(trace: Trace, baseline: Baseline, count: int) -> None:
    rows = trace.node_times()
    nodes = compare_nodes(rows, baseline)
    if all(None in (change.seconds, change.other_seconds) for change in nodes):
        notice("The two traces have no node in common. Are they of the same model?")
    whole = Change("(whole run)", trace.seconds, baseline.seconds)
    operators = [whole, *compare_operators(rows, baseline)[:count]]
    for kind, changes in (("operator", operators), ("node", nodes[:count])):
        print_table(
            f"Against {baseline.runtime}'s trace, by {kind}",
            (kind, ">this", ">other", ">difference", ">ratio"),
            map(_change_cells, changes),
        )


def _change_cells(change: Change) -> tuple[str, ...]:
    this, other = change.seconds, change.other_seconds
    return (
        change.name,
        *("" if seconds is None else format_seconds(seconds) for seconds in (this, other)),
        ("-" if change.difference < 0 else "+") + format_seconds(abs(change.difference)),
        f"{this / other:.2f}" if this and other else "",
    )

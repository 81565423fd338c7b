"""`flowrt plan`: partitions, reasons and transfers, and the picture of them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Option

from flowrt.cli import flags
from flowrt.cli.inputs import input_shapes, read_inputs
from flowrt.cli.output import notice, print_json, print_table, say
from flowrt.display.names import counted
from flowrt.display.units import format_bytes, format_flops
from flowrt.errors import InvalidArgument
from flowrt.observe.pictures.picture import FORMATS
from flowrt.observe.plan import Plan

Expand = Annotated[
    list[str] | None,
    Option(metavar="PATTERN", help="Unfold this node, scope or partition in the picture."),
]

PICTURES = tuple(f".{name}" for name in FORMATS)

_MOST_ROWS = 40
_MOST_LISTED = 4


def plan(
    model: flags.Model,
    inputs: flags.Inputs = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Draw to this .svg, .png, .pdf or .dot file.")
    ] = None,
    expand: Expand = None,
    dims: flags.Dims = None,
    *,
    shared: flags.SessionFlags,
    json: flags.Json = False,
) -> None:
    """Show what would run where, and why. Runs nothing."""
    flags.check_destination(output, PICTURES)
    check_expand(expand, [output] if output else [])
    with shared.open(model) as session:
        feeds = read_inputs(session, inputs)
        planned = session.plan({**feeds, **input_shapes(session, dims, feeds)})
    if output is not None:
        planned.draw(output, expand=expand or ())
    if json:
        print_json(planned.summary())
    else:
        print_plan(planned)
    if output is not None:
        notice(f"Wrote {output}")


def check_expand(expand: list[str] | None, outputs: Sequence[Path]) -> None:
    if expand and not any(output.suffix.lower() in PICTURES for output in outputs):
        raise InvalidArgument("--expand needs a picture, such as --output plan.svg")


def print_plan(planned: Plan) -> None:
    summary = planned.summary()
    print_table(
        "Partitions",
        ("name", "device", ">nodes", ">arithmetic", ">weights", "why"),
        [
            (
                *(part["name"], part["device"], part["nodes"]),
                *(format_flops(part["flops"]), format_bytes(part["weight_bytes"])),
                _first(part["reasons"]),
            )
            for part in summary["partitions"][:_MOST_ROWS]
        ],
    )
    slow = [
        (part["name"], row["nodes"], format_flops(row["flops"]), _first(row["ops"]), row["reason"])
        for part in summary["partitions"]
        for row in part["kernels"]
        if row["reason"]
    ]
    if slow:
        columns = ("partition", ">nodes", ">arithmetic", "operators", "why")
        print_table("Nodes on slow kernels", columns, slow[:_MOST_ROWS])
    if summary["transfers"]:
        print_table(
            "Transfers",
            ("value", "type", "from", "to", ">size"),
            [
                (t["value"], t["type"], t["source"], t["target"], format_bytes(t["bytes"]))
                for t in summary["transfers"][:_MOST_ROWS]
            ],
        )
    for kind in ("partitions", "transfers"):
        if len(summary[kind]) > _MOST_ROWS:
            say(f"These are the first {_MOST_ROWS} of {len(summary[kind]):,} {kind}: see --json.")
    say(f"{counted(planned.sharding.count, 'shard')}: {planned.sharding.reason}.", "")


def _first(items: list[str]) -> str:
    others = len(items) - _MOST_LISTED
    return "; ".join(items[:_MOST_LISTED] + ([f"and {others:,} more"] if others > 0 else []))

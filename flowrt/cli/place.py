"""`flowrt place`: a model's floorplan on the wafer, or a solution to an ISPD 2020 contest graph."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from flowrt.api.options import SessionOptions
from flowrt.api.session import InferenceSession
from flowrt.backends import WAFERS
from flowrt.cli import flags
from flowrt.cli.inputs import input_shapes, read_inputs
from flowrt.cli.output import notice, print_json, print_table, say
from flowrt.device.simulated import Floorplan
from flowrt.display import drawing
from flowrt.display.units import format_bytes
from flowrt.errors import InvalidArgument
from flowrt.observe.plan import Plan

_KERNELS_SHOWN = 10


def place(
    model: Annotated[str, Argument(help="A model, or a contest .kgraph.", show_default=False)],
    inputs: flags.Inputs = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="Draw to .svg, .png or .pdf. For a .kgraph, write a .paint."),
    ] = None,
    dims: flags.Dims = None,
    device: Annotated[str, Option(help="wse (which is wse2) or wse3.")] = "wse",
    fabric: flags.Fabric = None,
    wafer_dtype: flags.WaferDtype = "float32",
    effort: Annotated[float, Option(min=0, help="For a .kgraph: how long to search.")] = 1.0,
    check: Annotated[
        Path | None, Option(help="For a .kgraph: only check and score this .paint file.")
    ] = None,
    json: flags.Json = False,
) -> None:
    """Place a model on the Cerebras wafer, and show its modelled speed. Runs nothing."""
    if model.lower().endswith(".kgraph"):
        if inputs or dims or fabric or (device, wafer_dtype) != ("wse", "float32"):
            raise InvalidArgument(
                "a .kgraph sets its own sizes and fabric, so it takes no --input, --dim, --device, "
                "--fabric or --wafer-dtype"
            )
        _place_contest_graph(Path(model), output, effort, check, json)
        return
    if check is not None:
        raise InvalidArgument("--check scores a .paint file, so it needs a .kgraph, not a model")
    if device not in WAFERS:
        raise InvalidArgument(f"--device must be one of {', '.join(WAFERS)}, got {device!r}")
    flags.check_destination(output, [f".{name}" for name in drawing.FORMATS])
    options = SessionOptions(device=device, fabric=fabric, wafer_dtype=wafer_dtype)
    planned = _plan(model, options, inputs, dims)
    for floorplan in planned.floorplans.values():
        floorplan.check()
    summary = _summary(planned)
    if json:
        print_json(summary)
    else:
        _print_floorplans(planned, summary)
    if output is not None:
        _draw(planned.floorplans, output)


def _place_contest_graph(
    graph: Path, output: Path | None, effort: float, check: Path | None, json: bool
) -> None:
    from flowrt.backends.wse.checker import check_paint
    from flowrt.backends.wse.contest import solve_file

    if check is not None and output is not None:
        raise InvalidArgument("--check writes nothing, so it cannot go with --output")
    flags.check_destination(output, [".paint"])
    score = check_paint(graph, check or solve_file(graph, output, effort=effort))
    if json:
        print_json(asdict(score))
    else:
        say(*score.lines())
    if output is not None:
        notice(f"Wrote {output}")


def _plan(
    model: str, options: SessionOptions, inputs: list[str] | None, dims: list[str] | None
) -> Plan:
    with InferenceSession(model, options) as session:
        given = read_inputs(session, inputs)
        feeds = {**given, **input_shapes(session, dims, given)}
        planned = session.plan(feeds)
    too_small = not _has_kernels(planned) and len(planned.graph) > 0
    if too_small:
        with InferenceSession(model, replace(options, placement={"*": options.device})) as session:
            planned = session.plan(feeds)
    if not planned.floorplans:
        reasons = "".join(f"\n  {reason}" for reason in _host_reasons(planned))
        raise InvalidArgument(f"no node of this model can go on the wafer{reasons}")
    if not _has_kernels(planned):
        raise InvalidArgument(
            "there is nothing to place: the nodes that the wafer takes only move data, or their "
            "tensors are empty"
        )
    if too_small:
        notice(
            "This model is too small to pay for its transfers, so a session keeps it on the "
            f'CPU. It is placed here as with options.placement = {{"*": "{options.device}"}}.'
        )
    return planned


def _has_kernels(planned: Plan) -> bool:
    return any(floorplan.summary()["kernels"] for floorplan in planned.floorplans.values())


def _host_reasons(planned: Plan) -> Counter[str]:
    nodes = planned.graph.nodes.values()
    on_host = (
        n for n in nodes if n["op"] != "Transfer" and n["partition"] not in planned.floorplans
    )
    return Counter(node["reason"] for node in on_host)


def _summary(planned: Plan) -> dict[str, Any]:
    nodes = planned.graph.nodes.values()
    total = sum(node["flops"] for node in nodes)
    on_wafer = sum(node["flops"] for node in nodes if node["partition"] in planned.floorplans)
    return {
        "sizes": planned.sizes,
        "arithmetic_on_wafer": on_wafer / total if total else 0.0,
        "nodes_on_cpu": _host_reasons(planned),
        "floorplans": {name: plan.summary() for name, plan in planned.floorplans.items()},
    }


def _print_floorplans(planned: Plan, summary: Mapping[str, Any]) -> None:
    say(f"{summary['arithmetic_on_wafer']:.1%} of the arithmetic is on the wafer.", "")
    if summary["nodes_on_cpu"]:
        rows = [(count, reason) for reason, count in summary["nodes_on_cpu"].items()]
        print_table("On the CPU", (">nodes", "why"), rows)
    for name, floorplan in planned.floorplans.items():
        _print_slowest_kernels(name, summary["floorplans"][name]["placements"])
        say(*floorplan.lines(), "")


def _print_slowest_kernels(partition: str, placements: list[dict[str, Any]]) -> None:
    slowest = sorted(placements, key=lambda place: -place["cycles"])[:_KERNELS_SHOWN]
    print_table(
        f"The slowest kernels of {partition}",
        ("node", "kernel", ">epoch", ">cores", "split", ">a core holds", ">modelled cycles"),
        [
            (
                *(place["name"], place["kind"], place["epoch"] + 1),
                *(f"{place['width']} x {place['height']}", place["layout"]),
                *(format_bytes(place["bytes_per_core"]), f"{place['cycles']:,}"),
            )
            for place in slowest
        ],
    )


def _draw(floorplans: Mapping[str, Floorplan], output: Path) -> None:
    """The floorplan with the most kernels goes to `output`, and any others beside it."""
    main = max(floorplans, key=lambda name: floorplans[name].summary()["kernels"])
    for name, floorplan in floorplans.items():
        path = output if name == main else output.with_stem(f"{output.stem}-{name}")
        floorplan.draw(path)
        notice(f"Wrote {path}")

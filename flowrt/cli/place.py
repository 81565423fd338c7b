"""`flowrt place`: a model's floorplan on the wafer, or a solution to an ISPD 2020 contest graph."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from flowrt.api.options import SessionOptions
from flowrt.api.session import InferenceSession
from flowrt.backends import WAFERS
from flowrt.cli import flags
from flowrt.cli.inputs import input_shapes, parse_dims, read_inputs
from flowrt.cli.output import notice, print_json, say
from flowrt.cli.place_output import HostNode, Placed, draw_placed, print_placed
from flowrt.device.settings import Settings
from flowrt.device.work import node_work
from flowrt.display import drawing
from flowrt.display.names import counted
from flowrt.errors import InvalidArgument
from flowrt.formats.load import load_model
from flowrt.observe.plan import Plan
from flowrt.partition.assign import REFUSES

_CONTEXT = 2048


def place(
    model: Annotated[
        str,
        Argument(
            help="A model, a decoder's config.json, or a contest .kgraph.", show_default=False
        ),
    ],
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
    place: Annotated[
        list[str] | None,
        Option(metavar="PATTERN=DEVICE", help="Put the nodes of these names on a device."),
    ] = None,
    decode: Annotated[
        bool, Option("--decode", help="Place one token's step, with its cache on the wafer.")
    ] = False,
    context: Annotated[
        int | None,
        Option(help=f"Decode the last of this many tokens. {_CONTEXT} by default."),
    ] = None,
) -> None:
    """Place a model on the Cerebras wafer, and show its modelled speed. Runs nothing."""
    decode = decode or context is not None or _is_config(model)
    if model.lower().endswith(".kgraph"):
        if any((inputs, dims, fabric, place, decode)) or (device, wafer_dtype) != (
            "wse",
            "float32",
        ):
            raise InvalidArgument(
                "a .kgraph sets its own sizes and fabric, so it takes no --input, --dim, --device, "
                "--fabric, --wafer-dtype, --place or --decode"
            )
        _place_contest_graph(Path(model), output, effort, check, json)
        return
    if check is not None:
        raise InvalidArgument("--check scores a .paint file, so it needs a .kgraph, not a model")
    if device not in WAFERS:
        raise InvalidArgument(f"--device must be one of {', '.join(WAFERS)}, got {device!r}")
    flags.check_destination(output, [f".{name}" for name in drawing.FORMATS])
    options = SessionOptions(
        device=device, fabric=fabric, wafer_dtype=wafer_dtype, placement=flags.placement(place)
    )
    if decode and inputs:
        raise InvalidArgument("--decode works from shapes alone, so it takes no --input")
    if decode:
        placed = _place_decoder(model, options, _CONTEXT if context is None else context, dims)
    else:
        placed = _place_model(model, options, inputs, dims)
    for floorplan in placed.floorplans.values():
        floorplan.check()
    if json:
        print_json(placed.summary())
    else:
        print_placed(placed)
    if output is not None:
        draw_placed(placed, output)


def _is_config(model: str) -> bool:
    """WebNN graphs are JSON too, so look for a size that every decoder's config has."""
    path = Path(model)
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    with path.open("rb") as file:
        return path.name == "config.json" or b'"hidden_size"' in file.read(2**14)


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


def _place_model(
    model: str, options: SessionOptions, inputs: list[str] | None, dims: list[str] | None
) -> Placed:
    from flowrt.backends.wse.decoding import cache_inputs

    with InferenceSession(model, options) as session:
        if cache_inputs(session._engine.model.inputs):
            notice("This model's cache would cross to the host in every run. Try --decode.")
        given = read_inputs(session, inputs)
        feeds = {**given, **input_shapes(session, dims, given)}
        placed = _placed(session.plan(feeds))
    forced = not placed.has_kernels and bool(placed.on_host or placed.floorplans)
    if forced:
        everything = replace(options, placement={"*": options.device, **options.placement})
        with InferenceSession(model, everything) as session:
            placed = _placed(session.plan(feeds))
    if not placed.floorplans:
        reasons = "".join(dict.fromkeys(f"\n  {node.reason}" for node in placed.on_host))
        raise InvalidArgument(f"no node of this model can go on the wafer{reasons}")
    if not placed.has_kernels:
        raise InvalidArgument(
            "there is nothing to place: the nodes that the wafer takes only move data, or their "
            "tensors are empty"
        )
    if empty := placed.empty_nodes:
        notice(
            f"The figures leave out {counted(len(empty), 'node')}, from {empty[0]!r} on, whose "
            "tensors are empty at these sizes. Choose larger ones with --dim."
        )
    if forced:
        cause = "This model is too small to pay for its transfers"
        if placed.mostly_refused:
            cause = "The wafer refuses most of this model's arithmetic"
        elif len(placed.floorplans) > 1:
            cause = "Nodes that the wafer refuses cut this model into pieces too small to send"
        notice(
            f"{cause}, so a session keeps it on the CPU. "
            f'It is placed here as with options.placement = {{"*": "{options.device}"}}.'
        )
    return placed


def _placed(planned: Plan) -> Placed:
    nodes = planned.graph.nodes.values()
    on_host = [
        _host_node(node["op"], node["reason"], node["flops"])
        for node in nodes
        if node["op"] != "Transfer" and node["partition"] not in planned.floorplans
    ]
    return Placed(planned.sizes, planned.floorplans, on_host, sum(n["flops"] for n in nodes))


def _place_decoder(
    source: str, options: SessionOptions, context: int, dims: list[str] | None
) -> Placed:
    from flowrt.backends.wse.decoding import model_from_config, place_decoder

    settings = Settings(
        device=options.device,
        placement=tuple(options.placement.items()),
        fabric=None if options.fabric is None else str(options.fabric),
        wafer_dtype=options.wafer_dtype,
    )
    model = model_from_config(Path(source)) if _is_config(source) else load_model(source)
    sizes = parse_dims(dims)
    graph, placements, floorplan = place_decoder(model, settings, context, sizes)
    flops = {node: node_work(graph, node, {}).flops for node in graph}
    on_host = [
        _host_node(node.op, placement.reason, flops[node])
        for node, placement in placements.items()
        if placement.device != options.device
    ]
    sizes["context"] = floorplan.context
    return Placed(sizes, {"step": floorplan}, on_host, sum(flops.values()))


def _host_node(op: str, reason: str, flops: int) -> HostNode:
    from flowrt.backends.wse.stages import FITS_NOWHERE

    return HostNode(op, reason, flops, REFUSES in reason, FITS_NOWHERE in reason)

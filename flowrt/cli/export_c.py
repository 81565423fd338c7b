"""`flowrt export-c`: a model with fixed sizes as portable C."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from flowrt.api.options import SessionOptions
from flowrt.api.session import InferenceSession
from flowrt.cgen.settings import Accumulation, Settings, Storage
from flowrt.cli import flags
from flowrt.cli.inputs import parse_dims, read_inputs
from flowrt.cli.output import notice, print_json, print_table, say
from flowrt.display.units import format_bytes, format_seconds
from flowrt.errors import Fail, InvalidArgument

if TYPE_CHECKING:
    from flowrt.cgen.export import Export

# Past this, weights as C text make the C compiler slow, and need gigabytes of memory.
_LARGE_WEIGHT_BYTES = 20_000_000


def export_c(
    model: flags.Model,
    output: Annotated[
        Path, Option("--output", "-o", help="The .c file. The other files go beside it.")
    ],
    dims: flags.Dims = None,
    weights: Annotated[
        Storage, Option(help="In the C file, in a second C file, or in a binary file.")
    ] = Storage.INLINE,
    accumulate: Annotated[
        Accumulation, Option(help="The type in which floats are summed.")
    ] = Accumulation.FLOAT32,
    name: Annotated[
        str | None, Option(help="What the C names begin with. By default, the file's name.")
    ] = None,
    testbench: Annotated[bool, Option("--testbench", help="Also write a main().")] = False,
    verify: Annotated[
        bool, Option("--verify", help="Compile with $CC, run, and compare with flowrt.")
    ] = False,
    inputs: flags.Inputs = None,
    tolerance: Annotated[
        float | None, Option(min=0, help="For --verify: a share of each output's largest value.")
    ] = None,
    timings: Annotated[bool, Option("--timings", help="Show the time of each stage.")] = False,
    json: flags.Json = False,
) -> None:
    """Write the model as C99 that needs no heap and no library but libm."""
    from flowrt.cgen.export import export

    flags.check_destination(output, [".c"])
    if not verify and (inputs or tolerance is not None):
        raise InvalidArgument("--input and --tolerance are for --verify")
    compiler = _require_compiler() if verify else []
    done = export(model, output, Settings(parse_dims(dims), weights, accumulate, testbench, name))
    if weights != Storage.BINARY and done.weight_bytes > _LARGE_WEIGHT_BYTES:
        notice("Weights this large compile slowly as text. --weights binary avoids that.")
    report = _summary(done)
    if verify:
        report["verify"] = _verify(done, model, inputs, tolerance, compiler)
    if timings:
        report["seconds"] = dict(done.stages)
    (print_json if json else _print)(report)
    if verify and not report["verify"]["matches"]:
        raise Fail("the C does not match flowrt")


def _require_compiler() -> list[str]:
    from flowrt.cgen.bench import find_compiler

    if (compiler := find_compiler()) is None:
        raise InvalidArgument("--verify needs a C compiler: install one, or name it in $CC")
    return compiler


def _summary(done: Export) -> dict[str, Any]:
    ports = {
        role: [{"name": p.name, "c_name": p.identifier, "type": p.type} for p in listed]
        for role, listed in (("inputs", done.inputs), ("outputs", done.outputs))
    }
    return {
        "function": f"{done.prefix}_run",
        "files": {role: str(path) for role, path in done.files.items()},
        **ports,
        "workspace_bytes": done.workspace_bytes,
        "weight_bytes": done.weight_bytes,
    }


def _verify(
    done: Export,
    model: str,
    inputs: Sequence[str] | None,
    tolerance: float | None,
    compiler: Sequence[str],
) -> dict[str, Any]:
    from flowrt.cgen.verify import compare, trials, usual_tolerance

    with InferenceSession(model, SessionOptions(kernels="numpy")) as session:
        given = read_inputs(session, inputs)
        if made_up := [f"{p.name} {p.type}" for p in done.inputs if p.name not in given]:
            notice(f"Made-up inputs: {', '.join(made_up)}. Give real ones with --input.")
        differences = compare(done, session, trials(done.inputs, given), compiler)
    allowed = usual_tolerance(done.dtypes) if tolerance is None else tolerance
    return {
        "matches": all(error <= allowed for _, error in differences),
        "tolerance": allowed,
        "errors": {name: error if math.isfinite(error) else None for name, error in differences},
    }


def _print(report: dict[str, Any]) -> None:
    ports = [*report["inputs"], *report["outputs"]]
    rows = [(port["c_name"], port["type"], port["name"]) for port in ports]
    print_table(f"{report['function']}()", ("parameter", "type", "in the model"), rows)
    say(f"Wrote {', '.join(report['files'].values())}")
    workspace, weights = (format_bytes(report[key]) for key in ("workspace_bytes", "weight_bytes"))
    say(f"Memory: {workspace} of workspace, {weights} of weights, no heap")
    if verified := report.get("verify"):
        for name, error in verified["errors"].items():
            found = "differs" if error is None else f"differs by {error:.2g} of its largest value"
            say(f"{name}: {'is equal' if error == 0 else found}")
        if verified["matches"]:
            say(f"The C matches flowrt, within {verified['tolerance']:.2g}.")
    if seconds := report.get("seconds"):
        times = [(stage, format_seconds(spent)) for stage, spent in seconds.items()]
        print_table("Stages", ("stage", ">time"), times)

"""`flowrt demo`: the whole job on a small trained model, with no network."""

from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Option

from flowrt.api.session import InferenceSession
from flowrt.cli import flags
from flowrt.cli.output import print_json, say
from flowrt.cli.plan import print_plan
from flowrt.cli.profile import print_slowest
from flowrt.display.units import format_seconds
from flowrt.observe.benchmark.timing import time_calls
from flowrt.observe.trace import Trace
from flowrt_kernels.dtypes import Array

_CONVOLUTIONS = "/features/*"
_RUNS = 3
_TIMING_SECONDS = 0.2
_DIGITS_SHOWN = 7
_SHADES = " .+#"


def demo(
    output: Annotated[
        Path,
        Option("--output", "-o", help="The folder for the report and the pictures."),
    ] = Path("flowrt-demo"),
    *,
    shared: flags.SessionFlags,
    json: flags.Json = False,
) -> None:
    """Classify handwritten digits on the CPU, then on a simulated wafer, and show both speeds."""
    output.mkdir(parents=True, exist_ok=True)
    device = "wse" if shared.device == "cpu" else shared.device
    rules = shared.place or [f"{_CONVOLUTIONS}={device}"]
    with resources.as_file(resources.files("flowrt") / "demo") as folder:
        with np.load(folder / "test_digits.npz") as digits:
            images, labels = digits["images"], digits["labels"]
        model = str(folder / "digits.onnx")
        feeds = {"images": images[:, None].astype(np.float32)}
        with replace(shared, device="cpu", place=None).open(model) as session:
            predictions = _read_digits(session, feeds)
            calls = {"cpu": lambda: session.run(None, feeds)}
            seconds = time_calls(calls, 1, _TIMING_SECONDS)["cpu"].median
            on_cpu = session.profile(feeds, runs=_RUNS)
        with replace(shared, place=rules).open(model) as session:
            agreeing = int((_read_digits(session, feeds) == predictions).sum())
            trace = session.profile(feeds, runs=_RUNS)
    files = _write_files(trace, output)
    right, count = int((predictions == labels).sum()), len(labels)
    if json:
        score = {"accuracy": right / count, "predictions": predictions.tolist()}
        rest = {"cpu_seconds": seconds, "files": list(map(str, files.values()))}
        print_json(score | trace.plan.summary() | rest)
        return
    say("A small convolutional network reads handwritten digits that it was not trained on.")
    _print_digits(images, predictions, labels)
    flops = sum(node["flops"] for node in on_cpu.plan.graph.nodes.values())
    say(
        f"Accuracy: {right / count:.1%} ({right} of {count})",
        f"Speed:    {count / seconds:,.0f} digits/s on this CPU: {format_seconds(seconds)} for all "
        f"{count}, or {flops / seconds / 1e9:,.1f} GFLOP/s",
        "",
    )
    print_slowest(on_cpu, 5)
    say(f"Now it is split between devices by an explicit placement: {flags.placement(rules)}.")
    say("Left to itself it would stay on the CPU, being too small to pay for its transfers.", "")
    print_plan(trace.plan)
    for floorplan in trace.plan.floorplans.values():
        say(*floorplan.lines(), "")
    if trace.plan.floorplans:
        say("No Cerebras hardware is used: the wafer is simulated from its placement.")
    say(f"The split model gives the same digit for {agreeing} of the {count}.", "")
    for title, path in files.items():
        say(f"{title + ':':11}{path}")


def _read_digits(session: InferenceSession, feeds: dict[str, Array]) -> Array:
    digits: Array = session.run(["probabilities"], feeds)[0].argmax(axis=1)
    return digits


def _write_files(trace: Trace, folder: Path) -> dict[str, Path]:
    names = {"Report": "report.html", "Plan": "plan.svg", "Trace": "trace.json"}
    files = {title: folder / name for title, name in names.items()}
    trace.report(files["Report"], title="digits")
    trace.plan.draw(files["Plan"], trace)
    trace.save(files["Trace"])
    if floorplans := list(trace.plan.floorplans.values()):
        files["Floorplan"] = folder / "floorplan.svg"
        floorplans[0].draw(files["Floorplan"])
    return files


def _print_digits(images: Array, predictions: Array, labels: Array) -> None:
    shades = np.minimum(images[:_DIGITS_SHOWN] // 4, len(_SHADES) - 1)
    say()
    for rows in shades.swapaxes(0, 1):
        say(" " * 10 + "  ".join("".join(_SHADES[shade] for shade in row) for row in rows))
    for title, digits in (("predicted", predictions), ("label", labels)):
        say(f"{title:10}" + "  ".join(f"{digit:^8}" for digit in digits[:_DIGITS_SHOWN]), "")

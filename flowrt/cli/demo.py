"""`flowrt demo`: the whole job on a small trained model, with no network."""

from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Option

from flowrt.cli import flags
from flowrt.cli.output import print_json, say
from flowrt.cli.plan import print_plan
from flowrt.cli.profile import print_slowest
from flowrt.observe.trace import Trace
from flowrt_kernels.dtypes import Array

_CONVOLUTIONS = "/features/*"
_RUNS = 3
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
    """Classify handwritten digits on the CPU and a simulated wafer, and show what ran where."""
    output.mkdir(parents=True, exist_ok=True)
    device = "wse" if shared.device == "cpu" else shared.device
    rules = shared.place or [f"{_CONVOLUTIONS}={device}"]
    with resources.as_file(resources.files("flowrt") / "demo") as folder:
        with np.load(folder / "test_digits.npz") as digits:
            images, labels = digits["images"], digits["labels"]
        session = replace(shared, place=rules).open(str(folder / "digits.onnx"))
    with session:
        feeds = {"images": images[:, None].astype(np.float32)}
        predictions = session.run(["probabilities"], feeds)[0].argmax(axis=1)
        trace = session.profile(feeds, runs=_RUNS)
    files = _write_files(trace, output)
    right = int((predictions == labels).sum())
    if json:
        score = {"accuracy": right / len(labels), "predictions": predictions.tolist()}
        print_json(score | trace.plan.summary() | {"files": list(map(str, files.values()))})
        return
    say("A small convolutional network reads handwritten digits that it was not trained on.")
    _print_digits(images, predictions, labels)
    say(f"Accuracy: {right / len(labels):.1%} ({right} of {len(labels)})", "")
    say(f"The model is split between devices by an explicit placement: {flags.placement(rules)}.")
    say("Left to itself it would stay on the CPU, being too small to pay for its transfers.")
    if trace.plan.floorplans:
        say("The wafer is simulated from its placement. No Cerebras hardware is used.", "")
    print_plan(trace.plan)
    for floorplan in trace.plan.floorplans.values():
        say(*floorplan.lines(), "")
    say("The times below are measured. For a wafer node, that is the time to simulate it.")
    print_slowest(trace, 5)
    for title, path in files.items():
        say(f"{title + ':':11}{path}")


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

"""Time the C of `flowrt export-c` against emx-onnx-cgen's, on ResNet-18 or another image model.

    python -m venv peer && peer/bin/pip install emx-onnx-cgen
    python examples/benchmarks/models.py models/ resnet18
    python examples/benchmarks/export_c.py models/resnet18.onnx --peer peer/bin/emx-onnx-cgen

Both are built as shared libraries with the same compiler and flags, sum in float32, run on one
thread, and take turns. Each must match flowrt's own result before it is timed.
"""

import argparse
import ctypes
import json
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

import flowrt
from flowrt.observe.benchmark.timing import time_calls
from flowrt.observe.compare import MATCH_TOLERANCE, largest_error

Run = Callable[[], None]


def build(source: Path, compiler: list[str]) -> ctypes.CDLL:
    library = source.with_suffix(".so")
    subprocess.run([*compiler, "-shared", "-fPIC", source, "-o", library, "-lm"], check=True)
    return ctypes.CDLL(str(library))


def ours(model: Path, folder: Path, compiler: list[str], x: np.ndarray, y: np.ndarray) -> Run:
    command = [sys.executable, "-m", "flowrt", "export-c", model, "--output", folder / "ours.c"]
    flags = ["--dim", "batch=1", "--weights", "binary", "--accumulate", "float32", "--json"]
    report = json.loads(subprocess.check_output([*command, *flags]))
    work = np.empty(report["workspace_bytes"], np.uint8)
    weights = np.fromfile(report["files"]["weights"], np.uint8)
    function = build(folder / "ours.c", compiler).ours_run
    return lambda: function(work.ctypes, weights.ctypes, x.ctypes, y.ctypes)


def theirs(
    peer: str, model: Path, folder: Path, compiler: list[str], x: np.ndarray, y: np.ndarray
) -> Run:
    flags = ["--input-dim", "batch=1", "--fp32-accumulation-strategy", "simple"]
    command = [peer, "compile", model, folder / "peer.c", "--model-name", "peer", *flags]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    library = build(folder / "peer.c", compiler)
    if (weights := folder / "peer.bin").exists():
        library.peer_load(bytes(weights))
    return lambda: library.peer(x.ctypes, y.ctypes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path, help="with one input and output, and a size `batch`")
    parser.add_argument("--peer", default="emx-onnx-cgen", help="that tool's command")
    parser.add_argument("--compiler", default="cc -std=c99 -O2", help="with its flags")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    model, compiler = arguments.model, shlex.split(arguments.compiler)

    with flowrt.InferenceSession(model) as session:
        [image] = session.get_inputs()
        x = np.random.default_rng(0).standard_normal((1, *image.shape[1:]), np.float32)
        [expected] = session.run(None, {image.name: x})
    y = np.empty_like(expected)
    with tempfile.TemporaryDirectory() as folder:
        runs = {
            "flowrt": ours(model, Path(folder), compiler, x, y),
            "emx-onnx-cgen": theirs(arguments.peer, model, Path(folder), compiler, x, y),
        }
        for name, run in runs.items():
            y.fill(np.nan)
            run()
            if largest_error(y, expected) > MATCH_TOLERANCE:
                sys.exit(f"the C of {name} does not match")
        timings = time_calls(runs, arguments.rounds, seconds_each=0.5)

    print(f"{model.name}, {arguments.compiler}, median of {arguments.rounds} rounds")
    for name, timing in timings.items():
        print(f"{name:15} {1000 * timing.median:8.1f} ms")
    low, high = timings["emx-onnx-cgen"].ratio_quartiles(timings["flowrt"])
    print(f"flowrt's is {low:.1f} to {high:.1f} times as fast (quartiles of the rounds)")


if __name__ == "__main__":
    main()

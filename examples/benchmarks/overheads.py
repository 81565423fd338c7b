"""What flowrt costs besides arithmetic, against onnxruntime: a call, a new shape, a start, memory.

python examples/benchmarks/overheads.py models/
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import onnx.parser
from models import get_model
from workloads import WORKLOADS, normal, text

import flowrt
from flowrt.display.units import format_seconds
from flowrt.observe.benchmark.peers import open_onnxruntime
from flowrt.observe.benchmark.timing import time_calls

THREADS = 2
ONE_NODE = """
<ir_version: 10, opset_import: ["": 18]>
one (float[1,16] x) => (float[1,16] y) { y = Relu(x) }
"""
# VmHWM is this program's own peak. `ru_maxrss` would start from its parent's size.
FIRST_RESULT = """
import sys, time
import {runtime} as runtime
from workloads import WORKLOADS
options = runtime.SessionOptions()
options.intra_op_num_threads = {threads}
session = runtime.InferenceSession(sys.argv[1], options)
for _ in range({runs}):
    session.run(None, WORKLOADS["{work}"].feeds())
print(time.time())
print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
"""
STARTS = "minilm-1x128", "resnet50-qdq", "smollm2-int4-prompt"
RUNTIMES = "flowrt", "onnxruntime"


class Process(NamedTuple):
    to_result: float
    to_exit: float
    peak_kibibytes: int


def report(what: str, ours: float, theirs: float, show=format_seconds) -> None:
    print(f"| {what} | {show(ours)} | {show(theirs)} | {ours / theirs:.2f} |", flush=True)


def one_node_call() -> None:
    model, feeds = onnx.parser.parse_model(ONE_NODE).SerializeToString(), {"x": normal(1, 16)}
    session, peer = flowrt.InferenceSession(model), open_onnxruntime(model, THREADS)
    timings = time_calls(
        {"ours": partial(session.run, None, feeds), "peer": partial(peer, feeds)}, 12, 0.1
    )
    report("a call to a one-node model", timings["ours"].seconds, timings["peer"].seconds)


def new_length(path: Path) -> float:
    """The first call at a length, less the third."""
    session = flowrt.InferenceSession(path, flowrt.SessionOptions(num_threads=THREADS))
    extra = []
    for length in range(5, 65):
        feeds, times = text(1, length), []
        for _ in range(3):
            start = time.perf_counter()
            session.run(None, feeds)
            times.append(time.perf_counter() - start)
        extra.append(times[0] - times[2])
    return statistics.median(extra)


def fresh_process(runtime: str, path: Path, work: str, runs: int = 1, **env: str) -> Process:
    program = FIRST_RESULT.format(runtime=runtime, threads=THREADS, work=work, runs=runs)
    command, start = [sys.executable, "-c", program, path.resolve()], time.time()
    env = os.environ | {"ORT_DISABLE_TELEMETRY": "1"} | env
    result, peak = subprocess.check_output(command, cwd=Path(__file__).parent, env=env).split()
    return Process(float(result) - start, time.time() - start, int(peak))


def median_of(processes: Iterable[Process]) -> Process:
    return Process(*map(statistics.median, zip(*processes, strict=True)))


def warm_start(path: Path, work: str) -> None:
    rounds = [[fresh_process(runtime, path, work) for runtime in RUNTIMES] for _ in range(16)]
    ours, theirs = map(median_of, zip(*rounds[1:], strict=True))
    report(f"process start to first result, {work}", ours.to_result, theirs.to_result)
    report(f"process start to exit, {work}", ours.to_exit, theirs.to_exit)


def cold_start(path: Path) -> Process:
    with TemporaryDirectory() as empty:
        return fresh_process("flowrt", path, "minilm-1x128", FLOWRT_CACHE=empty)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where the models are kept")
    folder = parser.parse_args().folder
    minilm = get_model(folder, "minilm")
    print("| cost | flowrt | onnxruntime | flowrt over onnxruntime |\n|---|---|---|---|")
    one_node_call()
    for work in STARTS:
        warm_start(get_model(folder, WORKLOADS[work].model), work)
    for work in ("vit", "minilm-32x128", "resnet50-qdq"):
        path = get_model(folder, WORKLOADS[work].model)
        peaks = [fresh_process(runtime, path, work, 3).peak_kibibytes for runtime in RUNTIMES]
        report(f"peak resident memory, {work}", *peaks, show=lambda size: f"{size >> 10} MiB")
    print(f"\nA text length not seen before adds {format_seconds(new_length(minilm))}.")
    result, end = map(format_seconds, median_of(cold_start(minilm) for _ in range(5))[:2])
    print(f"With an empty compile cache, MiniLM's first result takes {result}, and exit {end}.")


if __name__ == "__main__":
    main()

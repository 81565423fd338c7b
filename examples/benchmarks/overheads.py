"""What flowrt costs besides arithmetic, against onnxruntime: a call, a new shape, a start, memory.

python examples/benchmarks/overheads.py models/
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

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
import sys
import {runtime} as runtime
from workloads import WORKLOADS
options = runtime.SessionOptions()
options.intra_op_num_threads = {threads}
session = runtime.InferenceSession(sys.argv[1], options)
for _ in range({runs}):
    session.run(None, WORKLOADS["{work}"].feeds())
print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
"""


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


def fresh_process(runtime: str, path: Path, work: str, runs: int, **env: str) -> tuple[float, int]:
    """The seconds from start to exit, and the peak resident kibibytes."""
    program = FIRST_RESULT.format(runtime=runtime, threads=THREADS, work=work, runs=runs)
    command, start = [sys.executable, "-c", program, path.resolve()], time.perf_counter()
    peak = subprocess.check_output(command, cwd=Path(__file__).parent, env=os.environ | env)
    return time.perf_counter() - start, int(peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where the models are kept")
    folder = parser.parse_args().folder
    minilm, runtimes = get_model(folder, "minilm"), ("flowrt", "onnxruntime")
    print("| cost | flowrt | onnxruntime | flowrt over onnxruntime |\n|---|---|---|---|")
    one_node_call()
    for work in ("minilm-1x128", "resnet50-qdq", "smollm2-int4-prompt"):
        path = get_model(folder, WORKLOADS[work].model)
        rounds = [[fresh_process(each, path, work, 1)[0] for each in runtimes] for _ in range(9)]
        medians = map(statistics.median, zip(*rounds, strict=True))
        report(f"process start to first result, {work}", *medians)
    for work in ("vit", "minilm-32x128", "resnet50-qdq"):
        path = get_model(folder, WORKLOADS[work].model)
        peaks = [fresh_process(runtime, path, work, 3)[1] for runtime in runtimes]
        report(f"peak resident memory, {work}", *peaks, show=lambda size: f"{size >> 10} MiB")
    print(f"\nA text length not seen before adds {format_seconds(new_length(minilm))}.")
    with TemporaryDirectory() as empty:
        cold = fresh_process("flowrt", minilm, "minilm-1x128", 1, FLOWRT_CACHE=empty)[0]
    print(f"With an empty compile cache, MiniLM's first result takes {format_seconds(cold)}.")


if __name__ == "__main__":
    main()

"""Time flowrt, onnxruntime and OpenVINO on real models, in alternating rounds.

    pip install ".[heavy]" openvino && pip uninstall -y openvino-telemetry
    python examples/benchmarks/compare.py models/

A ratio is the other runtime's time over flowrt's, so more is better for flowrt. A runtime that
cannot run a file is "n/a". For a quantized model, the last column has the distances from the
float32 original, as `agreement.py` defines them.
"""

import argparse
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
from agreement import require_as_close, require_match
from models import get_model
from peak import peak_flops
from workloads import WORKLOADS, Feeds, Run, Workload

import flowrt
from flowrt.display.units import format_seconds
from flowrt.observe.benchmark.peers import installed_peers, open_onnxruntime
from flowrt.observe.benchmark.timing import Timing, time_calls

SECONDS_PER_TURN = 0.4
OWN_FLOAT32 = "flowrt in float32"
COLUMNS = (
    *("work", "flowrt", "onnxruntime", "OpenVINO", OWN_FLOAT32, "share of peak"),
    "error: flowrt, onnxruntime",
)


def time_runtimes(runs: dict[str, Run], workload: Workload, rounds: int) -> dict[str, Timing]:
    feeds = workload.feeds()
    if workload.job is None:
        calls = {name: partial(run, feeds) for name, run in runs.items()}
        return time_calls(calls, rounds, SECONDS_PER_TURN)
    jobs = {name: workload.job(run, feeds).__next__ for name, run in runs.items()}
    return time_calls(jobs, rounds, 0)


def ratio(timings: dict[str, Timing], peer: str, base: str = "flowrt") -> str:
    if peer not in timings:
        return "n/a"
    low, high = timings[peer].ratio_quartiles(timings[base])
    return f"{timings[peer].seconds / timings[base].seconds:.2f} ({low:.2f} to {high:.2f})"


def open_peers(path: Path, threads: int, feeds: Feeds) -> dict[str, Run]:
    """Those that can run the file. onnxruntime must, since it checks flowrt's answer."""
    peers = {}
    for name, open_peer in installed_peers().items():
        try:
            run = open_peer(str(path), threads)
            run(feeds)
            peers[name] = run
        except Exception as error:
            if name == "onnxruntime":
                raise
            reason = " ".join(str(error).split())[-200:]
            print(f"{name} cannot run {path.name}: {reason}", file=sys.stderr)
    return peers


def check(name: str, runs: dict[str, Run], folder: Path, threads: int) -> str:
    workload = WORKLOADS[name]
    feeds = workload.feeds()
    ours, theirs = (workload.answer(runs[runtime], feeds) for runtime in ("flowrt", "onnxruntime"))
    if workload.original is None:
        require_match(name, ours, theirs)
        return ""
    original = open_onnxruntime(str(get_model(folder, workload.original)), threads)
    feeds |= {key: x.astype(np.float32) for key, x in feeds.items() if x.dtype == np.float16}
    return require_as_close(name, ours, theirs, workload.answer(original, feeds))


def measure(name: str, folder: Path, threads: int, rounds: int, peak: float) -> list[str]:
    workload = WORKLOADS[name]
    path, feeds = get_model(folder, workload.model), workload.feeds()
    with ExitStack() as sessions:

        def open_flowrt(path: Path, precision: str = "float32") -> flowrt.InferenceSession:
            options = flowrt.SessionOptions(num_threads=threads, precision=precision)
            return sessions.enter_context(flowrt.InferenceSession(path, options))

        runs = open_peers(path, threads, feeds)
        if workload.precision == "float32":
            session = open_flowrt(path)
        else:
            original = get_model(folder, workload.original)
            session = open_flowrt(original, workload.precision)
            runs[OWN_FLOAT32] = partial(open_flowrt(original).run, None)
        runs["flowrt"] = partial(session.run, None)
        errors = check(name, runs, folder, threads)
        timings = time_runtimes(runs, workload, rounds)
        flops = sum(count for _, count in session.plan(feeds).graph.nodes(data="flops"))
    seconds = timings["flowrt"].seconds / workload.calls
    # The peak is that of float32, which says nothing of integer products.
    share = "" if workload.job or workload.original else f"{flops / seconds / peak:.0%}"
    peers = [ratio(timings, peer) for peer in ("onnxruntime", "openvino")]
    own = ratio(timings, OWN_FLOAT32) if OWN_FLOAT32 in timings else ""
    return [name, format_seconds(seconds), *peers, own, share, errors]


def noise(folder: Path, threads: int, rounds: int) -> str:
    """onnxruntime against itself, which shows how far to trust the other ratios."""
    workload = WORKLOADS["minilm-1x128"]
    path = str(get_model(folder, workload.model))
    twins = {name: open_onnxruntime(path, threads) for name in ("first", "second")}
    return ratio(time_runtimes(twins, workload, rounds), "second", "first")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where the models are kept")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=12)
    arguments = parser.parse_args()
    settings = arguments.folder, arguments.threads, arguments.rounds
    peak = peak_flops(arguments.threads)
    print(f"FMA peak on {arguments.threads} threads: {peak / 1e9:.0f} GFLOP/s")
    print(f"onnxruntime against itself: {noise(*settings)}\n")
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for name in arguments.only:
        print(f"| {' | '.join(measure(name, *settings, peak))} |", flush=True)


if __name__ == "__main__":
    main()

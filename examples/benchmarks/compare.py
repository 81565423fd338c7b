"""Time flowrt, onnxruntime and OpenVINO on real models, in alternating rounds.

    pip install ".[heavy]" openvino && pip uninstall -y openvino-telemetry
    python examples/benchmarks/compare.py models/

A ratio is the other runtime's time over flowrt's, so more is better for flowrt.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
from models import get_model
from peak import peak_flops
from workloads import WORKLOADS, Run, Workload

import flowrt
from flowrt.display.units import format_seconds
from flowrt.observe.benchmark.peers import installed_peers, open_onnxruntime
from flowrt.observe.benchmark.timing import Timing, time_calls
from flowrt.observe.compare import MATCH_TOLERANCE, largest_error

LEAST_COSINE = 0.985
SECONDS_PER_TURN = 0.4


def require_agreement(name: str, ours: list, theirs: list) -> None:
    """One flipped rounding spreads through a quantized model, so it is held to a cosine."""
    if "int8" in name:
        a, b = ours[0].mean(axis=1).ravel(), theirs[0].mean(axis=1).ravel()
        agrees = a @ b / np.linalg.norm(a) / np.linalg.norm(b) >= LEAST_COSINE
    else:
        agrees = largest_error(ours, theirs) <= MATCH_TOLERANCE
    if not agrees:
        raise SystemExit(f"{name}: flowrt's outputs differ from onnxruntime's")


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


def open_peers(path: Path, threads: int) -> dict[str, Run]:
    peers = installed_peers()
    if "lightgbm" in path.name:  # OpenVINO has no tree operators.
        peers.pop("openvino", None)
    return {name: open_peer(str(path), threads) for name, open_peer in peers.items()}


def measure(name: str, folder: Path, threads: int, rounds: int, peak: float) -> list[str]:
    workload = WORKLOADS[name]
    path, feeds = get_model(folder, workload.model), workload.feeds()
    with flowrt.InferenceSession(path, flowrt.SessionOptions(num_threads=threads)) as session:
        runs = {"flowrt": partial(session.run, None)} | open_peers(path, threads)
        require_agreement(name, runs["flowrt"](feeds), runs["onnxruntime"](feeds))
        timings = time_runtimes(runs, workload, rounds)
        flops = sum(count for _, count in session.plan(feeds).graph.nodes(data="flops"))
    seconds = timings["flowrt"].seconds / workload.calls
    share = "" if workload.job else f"{flops / seconds / peak:.0%}"
    peers = [ratio(timings, peer) for peer in ("onnxruntime", "openvino")]
    return [name, format_seconds(seconds), *peers, share]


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
    print("| work | flowrt | onnxruntime | OpenVINO | share of peak |\n|---|---|---|---|---|")
    for name in arguments.only:
        print(f"| {' | '.join(measure(name, *settings, peak))} |", flush=True)


if __name__ == "__main__":
    main()

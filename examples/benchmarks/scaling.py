"""How throughput grows with threads, beside ONNX Runtime on one thread.

    python examples/benchmarks/scaling.py models/ --threads 2

It also times both ways of using the threads, to check the cost model's choice between them.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from models import get_model

import flowrt
from flowrt.observe.benchmark.timing import Timing, time_calls


def text_feeds(rows: int, length: int = 128) -> dict[str, np.ndarray]:
    ids = np.random.default_rng(0).integers(1000, 30000, (rows, length))
    return {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "token_type_ids": np.zeros_like(ids),
    }


def image_feeds(rows: int) -> dict[str, np.ndarray]:
    return {"pixel_values": np.random.default_rng(0).random((rows, 3, 224, 224), np.float32)}


def one_thread_onnxruntime(model: str | bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options)


def require_match(way: str, result: np.ndarray, reference: np.ndarray) -> None:
    if not np.abs(result - reference).max() <= 1e-4 * np.abs(reference).max():
        raise SystemExit(f"{way} gives another result than onnxruntime")


def speed(timing: Timing, baseline: Timing) -> str:
    """The baseline's time over this one's, and the quartiles of that ratio over the rounds."""
    low, high = baseline.ratio_quartiles(timing)
    return f"{baseline.seconds / timing.seconds:.2f} ({low:.2f} to {high:.2f})"


def measure(path: Path, feeds: dict[str, np.ndarray], threads: int, rounds: int) -> None:
    def session(**options: int) -> flowrt.InferenceSession:
        return flowrt.InferenceSession(path, flowrt.SessionOptions(**options))

    chosen = session(num_threads=threads)
    sessions = {
        "onnxruntime, 1 thread": one_thread_onnxruntime(str(path)),
        "1 thread": session(num_threads=1),
        f"{threads} threads": chosen,
        "  inside operators": session(num_threads=threads, shards=1),
        "  as batch shards": session(num_threads=threads, shards=threads),
    }
    calls = {way: partial(each.run, None, feeds) for way, each in sessions.items()}
    results = {way: call()[0] for way, call in calls.items()}
    for way, result in results.items():
        require_match(way, result, results["onnxruntime, 1 thread"])
    timings = time_calls(calls, rounds, seconds_each=0.5)
    print(f"{path.stem}, {len(results['1 thread'])} rows: {chosen.plan(feeds).sharding.reason}")
    print(f"  {'':24}{'ms':>8}  {'speed against 1 thread':24}against onnxruntime")
    for way, timing in timings.items():
        own, peer = speed(timing, timings["1 thread"]), timings["onnxruntime, 1 thread"]
        print(f"  {way:24}{timing.seconds * 1e3:8.1f}  {own:24}{speed(timing, peer)}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Time MiniLM and ResNet-50 on 1 and more threads.")
    parser.add_argument("folder", type=Path, help="where models are kept, or put")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=12)
    arguments = parser.parse_args()
    for name, feeds in (("minilm", text_feeds(32)), ("resnet50", image_feeds(8))):
        measure(get_model(arguments.folder, name), feeds, arguments.threads, arguments.rounds)


if __name__ == "__main__":
    main()

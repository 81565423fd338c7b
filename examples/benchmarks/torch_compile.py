"""Check and time `torch.compile` with flowrt beside eager PyTorch, in alternating rounds.

    pip install ".[export]"
    python examples/benchmarks/torch_compile.py --inductor

A ratio is eager PyTorch's time over the other's. A compile time is the first call's. Inductor needs
a C++ compiler. Both keep compiled kernels on disk, so a first run on a machine takes longer.
"""

import argparse
import statistics
import time
from functools import partial

import torch
from torch_backend import MODELS, images, pretrained
from workloads import text

from flowrt.display.units import format_seconds
from flowrt.observe.benchmark.timing import time_calls
from flowrt.observe.compare import MATCH_TOLERANCE, largest_error

SECONDS_PER_TURN = 0.4
WORK = {
    "resnet50": (MODELS["resnet50"][0], images),
    "bert": (
        partial(pretrained, "AutoModel", "google-bert/bert-base-uncased"),
        partial(text, length=128),
    ),
    "vit": (MODELS["vit"][0], images),
}


def measure(name: str, backends: dict[str, dict], batch: int, rounds: int) -> dict[str, float]:
    """Print a row for each back end, and return its ratio."""
    torch.compiler.reset()
    load, make_feeds = WORK[name]
    module, feeds = load(), {n: torch.from_numpy(x) for n, x in make_feeds(batch).items()}
    calls, notes = {"eager": partial(module, **feeds)}, {}
    expected = [tensor.numpy() for tensor in calls["eager"]().values()]
    for label, settings in backends.items():
        calls[label] = partial(torch.compile(module, **settings), **feeds)
        start = time.perf_counter()
        results = [tensor.numpy() for tensor in calls[label]().values()]
        notes[label] = time.perf_counter() - start, largest_error(results, expected)
    timings, ratios = time_calls(calls, rounds, SECONDS_PER_TURN), {}
    for label, (seconds, error) in notes.items():
        eager, own = timings["eager"], timings[label]
        ratios[label], (low, high) = eager.seconds / own.seconds, eager.ratio_quartiles(own)
        cells = [name, label, format_seconds(eager.seconds), format_seconds(own.seconds)]
        cells += [
            f"{ratios[label]:.2f} ({low:.2f} to {high:.2f})",
            f"{seconds:.0f} s",
            f"{error:.0e}",
        ]
        print("|", " | ".join(cells), "|", flush=True)
        if error > MATCH_TOLERANCE:
            raise SystemExit(f"{label} does not match eager PyTorch on {name}")
    return ratios


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--inductor", action="store_true", help="also time torch's own back end")
    parser.add_argument("--version", action="store_true", help="also time check_weights='version'")
    parser.add_argument("--dynamic", action="store_true", help="also time dynamic=True")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    backends: dict[str, dict] = {"flowrt": {"backend": "flowrt"}}
    if arguments.version:
        backends["flowrt, version"] = {"backend": "flowrt", "options": {"check_weights": "version"}}
    if arguments.dynamic:
        backends["flowrt, dynamic"] = {"backend": "flowrt", "dynamic": True}
    if arguments.inductor:
        backends["Inductor"] = {"backend": "inductor"}
    print("| model | back end | eager PyTorch | compiled | ratio | compile time | error |")
    print("|---|---|---|---|---|---|---|")
    ratios = [measure(name, backends, arguments.batch, arguments.rounds) for name in arguments.only]
    for label in backends:
        mean = statistics.geometric_mean(each[label] for each in ratios)
        print(f"{label}: {mean:.2f} times as fast as eager PyTorch, as a geometric mean")


if __name__ == "__main__":
    main()

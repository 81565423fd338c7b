"""Check and time the back end on torch beside eager PyTorch, in alternating rounds.

    pip install ".[heavy]"
    python examples/benchmarks/torch_backend.py models/
    python examples/benchmarks/torch_backend.py models/ --device cuda --batch 1 32

flowrt runs each model's ONNX file, and PyTorch the module that it was exported from. Both start
from arrays on the host and end with them, in float32 without TF32. SmolLM2's cache stays on the
device. The ratio is eager PyTorch's time over flowrt's, so more is better for flowrt.
"""

import argparse
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from models import get_model
from workloads import Feeds, normal, smollm_prompt, text

import flowrt
from flowrt.display.units import format_seconds
from flowrt.observe.benchmark.timing import time_calls
from flowrt.observe.compare import MATCH_TOLERANCE, largest_error

SECONDS_PER_TURN = 0.3
LENGTH = 128
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

Call = Callable[[], np.ndarray]


def pretrained(kind: str, repository: str) -> torch.nn.Module:
    return getattr(transformers, kind).from_pretrained(repository, dtype=torch.float32).eval()


def images(batch: int) -> Feeds:
    return {"pixel_values": normal(batch, 3, 224, 224)}


def prompt(batch: int) -> Feeds:
    return {name: array.repeat(batch, 0) for name, array in smollm_prompt(LENGTH).items()}


MODELS: dict[str, tuple[Callable[[], torch.nn.Module], Callable[[int], Feeds]]] = {
    "minilm": (
        partial(pretrained, "AutoModel", "sentence-transformers/all-MiniLM-L6-v2"),
        partial(text, length=LENGTH),
    ),
    "resnet50": (
        partial(pretrained, "AutoModelForImageClassification", "microsoft/resnet-50"),
        images,
    ),
    "vit": (
        partial(pretrained, "AutoModelForImageClassification", "google/vit-base-patch16-224"),
        images,
    ),
    "whisper-encoder": (
        lambda: pretrained("AutoModel", "openai/whisper-tiny").encoder,
        lambda batch: {"input_features": normal(batch, 80, 3000)},
    ),
    "smollm2": (partial(pretrained, "AutoModelForCausalLM", SMOLLM), prompt),
}


def call_module(module: torch.nn.Module, feeds: Feeds, **more: object):
    device = next(module.parameters()).device
    given = {n: torch.from_numpy(x).to(device) for n, x in feeds.items() if "past" not in n}
    return module(**given, **more)


def whole_calls(
    session: flowrt.InferenceSession, module: torch.nn.Module, feeds: Feeds, device: str
) -> dict[str, Call]:
    binding, (first, *others) = session.io_binding(), session.get_outputs()
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output(first.name)
    for output in others:
        binding.bind_output(output.name, device)

    def ours() -> np.ndarray:
        session.run_with_iobinding(binding)
        return binding.get_outputs()[0].numpy()

    return {"flowrt": ours, "eager": lambda: call_module(module, feeds)[0].cpu().numpy()}


def token_calls(
    session: flowrt.InferenceSession, module: torch.nn.Module, feeds: Feeds, device: str
) -> dict[str, Call]:
    """The token after the prompt, again and again. flowrt writes it into its cache in place."""
    ids = feeds["input_ids"][:, :1]
    step = {"input_ids": ids, "attention_mask": np.ones((len(ids), LENGTH + 1), np.int64)}
    binding = session.io_binding()
    for name, array in step.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("logits")
    names = [output.name for output in session.get_outputs()[1:]]
    for name, array in zip(names, session.run(names, feeds), strict=True):
        roomy = np.pad(array, [(0, 0), (0, 0), (0, LENGTH), (0, 0)])
        state = flowrt.OrtValue.ortvalue_from_numpy(roomy, device)
        binding.bind_ortvalue_input(name.replace("present", "past_key_values"), state)
        binding.bind_ortvalue_output(name, state)
    cache = call_module(module, feeds).past_key_values

    def ours() -> np.ndarray:
        session.run_with_iobinding(binding)
        return binding.get_outputs()[0].numpy()

    def eager() -> np.ndarray:
        cache.crop(LENGTH)
        return call_module(module, step, past_key_values=cache)[0].cpu().numpy()

    return {"flowrt": ours, "eager": eager}


def share_in_one_partition(session: flowrt.InferenceSession, feeds: Feeds, device: str) -> float:
    nodes = session.plan(feeds).graph.nodes.values()
    flops = Counter()
    for node in nodes:
        flops[node["partition"]] += node["flops"] * (node["device"] == device)
    return max(flops.values()) / sum(node["flops"] for node in nodes)


def report(label: str, calls: dict[str, Call], share: float, rounds: int) -> bool:
    # A GPU captures a graph on the third call, and replays it from then on.
    error = largest_error([calls["flowrt"]() for _ in range(4)], [calls["eager"]()] * 4)
    timings = time_calls(calls, rounds, SECONDS_PER_TURN)
    ours, eager = timings["flowrt"], timings["eager"]
    low, high = eager.ratio_quartiles(ours)
    ratio = f"{eager.seconds / ours.seconds:.2f} ({low:.2f} to {high:.2f})"
    cells = [label, format_seconds(ours.seconds), format_seconds(eager.seconds), ratio]
    print("|", " | ".join([*cells, f"{share:.2%}", f"{error:.0e}"]), "|", flush=True)
    return error <= MATCH_TOLERANCE


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="where the models are kept")
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--device", default="torch:cpu")
    parser.add_argument("--batch", nargs="+", type=int, default=[1])
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    device, matches = arguments.device, []
    torch.backends.cudnn.allow_tf32 = False
    print("| work | flowrt | eager PyTorch | ratio | arithmetic in one partition | error |")
    print("|---|---|---|---|---|---|")
    for name in arguments.only:
        load, make_feeds = MODELS[name]
        module = load().to(device.removeprefix("torch:"))
        options = flowrt.SessionOptions(device=device, num_threads=torch.get_num_threads())
        with flowrt.InferenceSession(get_model(arguments.folder, name), options) as session:
            for batch in arguments.batch:
                feeds = make_feeds(batch)
                share = share_in_one_partition(session, feeds, device)
                jobs = {name: whole_calls} | (
                    {f"{name} token": token_calls} if name == "smollm2" else {}
                )
                for label, make_calls in jobs.items():
                    calls = make_calls(session, module, feeds, device)
                    matches.append(
                        report(f"{label}, batch {batch}", calls, share, arguments.rounds)
                    )
    if not all(matches):
        raise SystemExit(f"an error is past {MATCH_TOLERANCE:g}")


if __name__ == "__main__":
    main()

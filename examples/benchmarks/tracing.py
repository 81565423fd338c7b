"""What tracing costs, and how quickly a very large graph is loaded, drawn, opened and searched.

    python examples/benchmarks/tracing.py overhead minilm.onnx
    python examples/benchmarks/tracing.py scale

`scale` needs Playwright, and Chromium on the PATH.
"""

import argparse
import json
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

import flowrt

TIME_A_SEARCH = """async (text) => {
    const box = document.getElementById("search");
    const start = performance.now();
    box.value = text;
    box.dispatchEvent(new Event("input"));
    box.dispatchEvent(new KeyboardEvent("keydown", { key: "Enter" }));
    await new Promise((painted) => requestAnimationFrame(() => setTimeout(painted)));
    return (performance.now() - start) / 1000;
}"""


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def overhead(model: str, pairs: int, folder: Path) -> None:
    """One session, so that both kinds of run read the same weights from the same memory."""
    options = flowrt.SessionOptions(num_threads=1)
    session = flowrt.InferenceSession(model, options)
    feeds = {arg.name: np.ones((1, 128), np.int64) for arg in session.get_inputs()}
    session.profile(feeds, 1)
    plain, traced = [], []
    for _ in range(pairs):
        session.run(None, feeds)  # `profile` warms up too
        plain.append(seconds_of(lambda: session.run(None, feeds)))
        traced.append(session.profile(feeds, 1).seconds)
    low, middle, high = np.quantile(np.divide(traced, plain) - 1, [0.25, 0.5, 0.75])
    print(f"1x128 on one thread: {statistics.median(plain) * 1e3:.2f} ms")
    print(f"tracing adds {middle:.1%} (median of {pairs} pairs; quartiles {low:.1%}, {high:.1%})")

    session.profile(feeds, 50).save(folder / "trace.json")
    events = json.loads((folder / "trace.json").read_text())
    nodes = sum(event["dur"] for event in events if event["cat"] == "Node")
    whole = sum(event["dur"] for event in events if event["name"] == "model_run")
    print(f"Node events cover {nodes / whole:.1%} of model_run")


def large_model(count: int, *, scoped: bool) -> onnx.ModelProto:
    """Random operators with skip connections, so that nothing fuses or repeats."""
    random = np.random.default_rng(0)
    nodes = []
    for index in range(count):
        op = str(random.choice(["Sin", "Cos", "Atan", "Softmax", "Mean"]))
        inputs = [f"v{index}"]
        if op == "Mean":
            inputs.append(f"v{max(0, index - random.integers(1, 30))}")
        name = f"/stage.{index // 1000}/block.{index // 25}/{op}_{index}" if scoped else ""
        nodes.append(helper.make_node(op, inputs, [f"v{index + 1}"], name))
    first, last = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 8])
        for name in ("v0", f"v{count}")
    )
    graph = helper.make_graph(nodes, "large", [first], [last])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])


def scale(count: int, folder: Path, *, scoped: bool) -> None:
    model, report = folder / "large.onnx", folder / "report.html"
    onnx.save(large_model(count, scoped=scoped), model)
    feeds = {"v0": np.ones((1, 8), np.float32)}
    start = time.perf_counter()
    session = flowrt.InferenceSession(model)
    figures = {"load": time.perf_counter() - start}
    figures["draw"] = seconds_of(lambda: session.plan(feeds).draw(folder / "plan.svg"))
    figures["load and draw"] = figures["load"] + figures["draw"]
    trace = session.profile(feeds, 3)
    figures["write the report"] = seconds_of(lambda: trace.report(report))
    figures |= browse(report, [f"_{count - 7}", "s"])
    print(f"{count:,} nodes {'with' if scoped else 'without'} name scopes:")
    for name, seconds in figures.items():
        print(f"  {name:18}{seconds:6.2f} s")
    print(f"  {'the report':18}{report.stat().st_size / 1e6:6.1f} MB")


def browse(report: Path, queries: list[str]) -> dict[str, float]:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        program, offline = shutil.which("chromium"), "--host-resolver-rules=MAP * ~NOTFOUND"
        page = playwright.chromium.launch(executable_path=program, args=[offline]).new_page()
        page.set_default_timeout(0)

        def open_report() -> None:
            page.goto(report.as_uri())
            page.wait_for_selector("#graph .item")

        opening = seconds_of(open_report)
        searches = [page.evaluate(TIME_A_SEARCH, query) for query in queries]
    return {"open it": opening, "slowest search": max(searches)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    timed = commands.add_parser("overhead")
    timed.add_argument("model")
    timed.add_argument("--pairs", type=int, default=200)
    large = commands.add_parser("scale")
    large.add_argument("--nodes", type=int, default=100_000)
    large.add_argument("--unnamed", action="store_true", help="give the nodes no name scopes")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.command == "overhead":
            overhead(arguments.model, arguments.pairs, Path(folder))
        else:
            scale(arguments.nodes, Path(folder), scoped=not arguments.unnamed)


if __name__ == "__main__":
    main()

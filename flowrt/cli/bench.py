"""`flowrt bench`: latency and throughput, beside the other runtimes that are installed."""

from dataclasses import replace
from typing import Annotated, Any

from typer import Option

from flowrt.cli import flags
from flowrt.cli.inputs import complete_inputs
from flowrt.cli.output import notice, print_json, print_table
from flowrt.display.units import format_seconds
from flowrt.formats.load import as_onnx_file
from flowrt.observe.benchmark.peers import installed_peers
from flowrt.observe.benchmark.timing import time_calls
from flowrt.observe.compare import MATCH_TOLERANCE, largest_error
from flowrt.schedule.threads import default_thread_count


def bench(
    model: flags.Model,
    inputs: flags.Inputs = None,
    rounds: Annotated[int, Option(min=1, help="How many turns each runtime gets.")] = 12,
    seconds: Annotated[float, Option(min=0, help="How long each turn lasts.")] = 0.4,
    dims: flags.Dims = None,
    *,
    shared: flags.SessionFlags,
    json: flags.Json = False,
) -> None:
    """Time a model, in alternating rounds with onnxruntime and OpenVINO if they are installed."""
    threads = shared.threads or default_thread_count()
    with replace(shared, threads=threads).open(model) as session:
        feeds = complete_inputs(session, inputs, dims)
        if session.plan(feeds)._simulated:
            notice("This times the wafer's simulation. `flowrt place` gives its modelled time.")
        ours = session.run(None, feeds)
        calls: dict[str, Any] = {"flowrt": lambda: session.run(None, feeds)}
        errors = {}
        for name, open_peer in installed_peers().items():
            try:
                with as_onnx_file(session._model_path) as path:
                    peer = open_peer(path or model, threads)
                errors[name] = largest_error(ours, peer(feeds))
                calls[name] = lambda peer=peer: peer(feeds)
            except Exception as error:
                notice(f"Leaving out {name}, which cannot run this model: {error}")
        timings = time_calls(calls, rounds, seconds)
    batch = next((feed.shape[0] for feed in feeds.values() if feed.ndim), 1)
    results = {
        name: {
            "seconds": timing.seconds,
            "median_seconds": timing.median,
            "samples_per_second": batch / timing.seconds,
            "flowrt_speed": timing.seconds / timings["flowrt"].seconds,
            "flowrt_speed_quartiles": timing.ratio_quartiles(timings["flowrt"]),
            "error": errors.get(name),
        }
        for name, timing in timings.items()
    }
    if json:
        print_json({"threads": threads, "rounds": rounds, "batch": batch, "runtimes": results})
    else:
        print_table(
            f"{threads} threads, lower quartile of {rounds} alternating rounds",
            ("runtime", ">latency", ">samples/s", ">flowrt's speed", ">round by round", "outputs"),
            [_row(name, result) for name, result in results.items()],
        )


def _row(name: str, result: dict[str, Any]) -> list[str]:
    row = [name, format_seconds(result["seconds"]), f"{result['samples_per_second']:,.1f}"]
    if (error := result["error"]) is None:
        return row
    low, high = result["flowrt_speed_quartiles"]
    verdict = f"{'match' if error <= MATCH_TOLERANCE else 'DIFFER'} ({error:.0e})"
    return [*row, f"{result['flowrt_speed']:.2f}x", f"{low:.2f} to {high:.2f}", verdict]

"""A data-set job on a cluster, against local threads and against hand-written Dask code.

    python examples/benchmarks/cluster.py models/

The scheduler and each one-thread worker are processes of their own, on this machine.
"""

import argparse
import os
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime
from distributed import Client, get_worker
from models import get_model
from scaling import one_thread_onnxruntime, require_match, speed, text_feeds

import flowrt
from flowrt.observe.benchmark.timing import Timing

Feeds = dict[str, np.ndarray]
Way = Callable[[list[Feeds]], Iterable[list[np.ndarray]]]


@contextmanager
def start_cluster(workers: int, direct: bool) -> Iterator[Client]:
    with TemporaryDirectory() as folder:
        file = str(Path(folder) / "scheduler.json")
        common = ["--scheduler-file", file, "--host", "127.0.0.1", "--no-dashboard"]
        common += ["--dashboard-address", "127.0.0.1:0"]
        roles = [["scheduler", "--port", "0"]]
        roles += [["worker", "--nthreads", "1", "--no-nanny", "--memory-limit", "0"]] * workers
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "DASK_LOGGING__DISTRIBUTED": "error"}
        commands = [[sys.executable, "-m", "dask", *role, *common] for role in roles]
        processes = [subprocess.Popen(command, env=environment) for command in commands]
        try:
            with Client(scheduler_file=file, direct_to_workers=direct) as client:
                client.wait_for_workers(workers, timeout=120)
                yield client
        finally:
            for process in reversed(processes):
                process.kill()
                process.wait()


def hand_written(client: Client, path: Path) -> Way:
    """One cached ONNX Runtime session on each worker, and a task for each batch."""

    def score(model: str, feeds: Feeds) -> list[np.ndarray]:
        worker = get_worker()
        if not hasattr(worker, "session"):
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = 1
            worker.session = onnxruntime.InferenceSession(model, options)
        return worker.session.run(None, feeds)

    def job(batches: list[Feeds]) -> Iterator[list[np.ndarray]]:
        futures = deque(client.submit(score, str(path), feeds, pure=False) for feeds in batches)
        while futures:
            yield futures.popleft().result()

    return job


def cpu_seconds(client: Client) -> np.ndarray:
    """Used so far by the scheduler, and by this process."""
    return np.array([client.run_on_scheduler(time.process_time), time.process_time()])


def measure(client: Client, ways: dict[str, Way], batches: list[Feeds], rounds: int) -> None:
    timings = {name: Timing() for name in ways}
    costs: dict[str, list[np.ndarray]] = {name: [] for name in ways}
    order = deque(ways)
    for _ in range(rounds):
        for name in order:
            before, start = cpu_seconds(client), time.perf_counter()
            deque(ways[name](batches), maxlen=0)
            timings[name].rounds.append(time.perf_counter() - start)
            costs[name].append((cpu_seconds(client) - before) / len(batches))
        order.rotate()
    rows = sum(len(feeds["input_ids"]) for feeds in batches)
    ours = timings["flowrt, cluster"]
    print(f"{'':24}{'rows/s':>8}  speed of flowrt's cluster against it")
    for name, timing in timings.items():
        print(f"{name:24}{rows / timing.seconds:8.1f}  {speed(ours, timing)}")
    batch_seconds = ours.seconds * len(client.nthreads()) / len(batches)
    print(f"A batch takes a worker {batch_seconds * 1e3:.0f} ms.")
    own_costs = np.median(costs["flowrt, cluster"], axis=0)
    for part, cost in zip(("scheduler", "client"), own_costs, strict=True):
        fed = batch_seconds / cost
        print(f"It costs the {part} {cost * 1e3:.1f} ms of CPU: enough to feed {fed:.0f} workers.")


def main() -> None:
    parser = argparse.ArgumentParser(description="Time MiniLM over a data set, on a cluster.")
    parser.add_argument("folder", type=Path, help="where models are kept, or put")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--direct", action="store_true", help="fetch results from the workers")
    arguments = parser.parse_args()
    path, size = get_model(arguments.folder, "minilm").resolve(), arguments.batch_size
    data = text_feeds(arguments.rows)
    starts = range(0, arguments.rows, size)
    batches = [{name: rows[i : i + size] for name, rows in data.items()} for i in starts]
    reference = one_thread_onnxruntime(str(path)).run(None, batches[0])[0]
    local = flowrt.InferenceSession(path, flowrt.SessionOptions(num_threads=arguments.workers))
    with (
        start_cluster(arguments.workers, arguments.direct) as client,
        flowrt.InferenceSession(path, flowrt.SessionOptions(scheduler=client)) as remote,
    ):
        ways: dict[str, Way] = {
            "flowrt, cluster": remote.map,
            "flowrt, local threads": local.map,
            "onnxruntime, cluster": hand_written(client, path),
        }
        for name, way in ways.items():  # This also warms every worker up.
            for outputs in way([batches[0]] * 2 * arguments.workers):
                require_match(name, outputs[0], reference)
        measure(client, ways, batches, arguments.rounds)


if __name__ == "__main__":
    main()

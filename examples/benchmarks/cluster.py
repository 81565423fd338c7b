"""Data-set jobs that a cluster's workers read and write.

    python examples/benchmarks/cluster.py models/ [NAME ...]

    traffic    the bytes through the client and the scheduler, for narrow and for wide rows
    tasks      what a task costs, and so how many workers one job can feed
    sleep      16 workers whose model only waits
    minilm     MiniLM on two workers, against two local threads
    lightgbm   a million Parquet rows, against Dask DataFrame by hand and, with --ray, Ray Data
    memory     peak memory when the data grows tenfold

The scheduler and each one-thread worker are processes of their own, on this machine. Each time is
that of a whole job, from opening the input to the last file, on workers that have run it before.
`traffic` and `memory` need Linux.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import dask.dataframe as dd
import numpy as np
import onnx
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from distributed import Client, get_worker
from distributed.comm import tcp
from models import get_model

# Before onnxruntime is imported, here or by a worker.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

from scaling import one_thread_onnxruntime, require_match, speed, text_feeds

import flowrt
from flowrt.api.datasets import estimated_seconds
from flowrt.datasets import sizing
from flowrt.datasets.computation import Computation
from flowrt.observe.benchmark.timing import Timing

BATCH = 32
SLEEP_SECONDS = 0.2
HEADER = '<ir_version: 9, opset_import: ["": 17, "example": 1]>'
NEGATE = f"{HEADER} g (float[N,W] x) => (float[N,W] y) {{ y = Neg(x) }}"


@dataclass(frozen=True)
class Setup:
    client: Client
    folder: Path
    """An empty one."""
    models: Path
    rows: int
    rounds: int
    ray_python: str | None


@contextmanager
def start_cluster(workers: int, folder: Path) -> Iterator[Client]:
    file = str(folder / "scheduler.json")
    common = ["--scheduler-file", file, "--host", "127.0.0.1", "--no-dashboard"]
    common += ["--dashboard-address", "127.0.0.1:0"]
    roles = [["scheduler", "--port", "0"]]
    roles += [["worker", "--nthreads", "1", "--no-nanny", "--memory-limit", "0"]] * workers
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "DASK_LOGGING__DISTRIBUTED": "error"}
    commands = [[sys.executable, "-m", "dask", *role, *common] for role in roles]
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        with Client(scheduler_file=file) as client:
            client.wait_for_workers(workers, timeout=120)
            yield client
    finally:
        for process in reversed(processes):
            process.kill()
            process.wait()


def session_on(client: Client, model: Path | onnx.ModelProto) -> flowrt.InferenceSession:
    return flowrt.InferenceSession(model, flowrt.SessionOptions(scheduler=client))


def write_tokens(path: Path, rows: int) -> Path:
    feeds = text_feeds(rows).items()
    columns = {name: pa.FixedSizeListArray.from_arrays(ids.ravel(), 128) for name, ids in feeds}
    pq.write_table(pa.table({"id": np.arange(rows), **columns}), path)
    return path


def compare(ways: dict[str, Callable[[Path], object]], setup: Setup) -> None:
    """Each way writes a folder. The first is the one that the others are compared with."""
    timings, order = {name: Timing() for name in ways}, deque(ways)
    folder, rows = setup.folder, setup.rows
    for _ in range(setup.rounds):
        for name in order:
            start = time.perf_counter()
            ways[name](folder / "timed")
            timings[name].rounds.append(time.perf_counter() - start)
            shutil.rmtree(folder / "timed")
        order.rotate()
    first = next(iter(ways))
    print(f"{'':34}{'seconds':>8}{'rows/s':>10}  speed of '{first}' against it")
    for name, timing in timings.items():
        ratio = speed(timings[first], timing)
        print(f"{name:34}{timing.seconds:8.2f}{rows / timing.seconds:10,.0f}  {ratio}")


def write_wide(path: Path, rows: int, width: int) -> Path:
    values = np.random.default_rng(0).random(1000 * width, np.float32)
    group = pa.table({"x": pa.FixedSizeListArray.from_arrays(values, width)})
    with pq.ParquetWriter(path, group.schema, use_dictionary=False) as writer:
        for _ in range(rows // 1000):
            writer.write_table(group)
    return path


def bytes_taken_in() -> int:
    """From Dask's connections since the first call, and from files."""
    if not hasattr(tcp.from_frames, "total"):
        plain = tcp.from_frames

        async def counting(frames: list[bytes], **keywords: object) -> object:
            counting.total += sum(memoryview(frame).nbytes for frame in frames)
            return await plain(frames, **keywords)

        counting.total, tcp.from_frames = 0, counting
    return tcp.from_frames.total + int(Path("/proc/self/io").read_text().split()[1])


def traffic(setup: Setup) -> None:
    client, folder = setup.client, setup.folder

    def taken_in() -> np.ndarray:
        return np.array([bytes_taken_in(), client.run_on_scheduler(bytes_taken_in)])

    print(f"{'kB':18}{'input':>10}{'client':>10}{'scheduler':>10}")
    with session_on(client, onnx.parser.parse_model(NEGATE)) as session:
        for run, (width, parts) in enumerate([(1, True), (1, True), (4000, True), (4000, False)]):
            source, before = write_wide(folder / "in.parquet", setup.rows, width), taken_in()
            size = {"part_rows": 1000} if parts else {}
            session.map_dataset(source, folder / f"{run}.parquet", batch_size=250, **size)
            counts = [source.stat().st_size, *taken_in() - before]
            if run:  # The first run imports modules.
                way = "with parts" if parts else "without parts"
                print(f"{way:18}", *(f"{count / 1e3:10,.0f}" for count in counts), sep="")


def peak_bytes() -> int:
    """Resident, since the last call."""
    status = Path("/proc/self/status").read_text()
    Path("/proc/self/clear_refs").write_text("5")
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def memory(setup: Setup) -> None:
    client, folder = setup.client, setup.folder
    print(f"{'MB':18}{'input':>10}{'client':>10}{'worker':>10}")
    with session_on(client, onnx.parser.parse_model(NEGATE)) as session:
        for rows in (setup.rows // 10, setup.rows):
            source = write_wide(folder / "in.parquet", rows, 400)
            peak_bytes(), client.run(peak_bytes)
            session.map_dataset(source, folder / "out", parts=True, overwrite=True)
            counts = [source.stat().st_size, peak_bytes(), max(client.run(peak_bytes).values())]
            print(f"{rows:<18,}", *(f"{count / 1e6:10,.0f}" for count in counts), sep="")


def minilm(setup: Setup) -> None:
    client, folder = setup.client, setup.folder
    path, workers = get_model(setup.models, "minilm"), len(client.nthreads())
    few, tokens = write_tokens(folder / "few.parquet", 128), folder / "tokens.parquet"
    reference = one_thread_onnxruntime(str(path)).run(None, text_feeds(2))[0]
    local = flowrt.InferenceSession(path, flowrt.SessionOptions(num_threads=workers))
    with session_on(client, path) as remote:
        sessions = {"cluster": remote, f"{workers} local threads": local}
        for name, session in sessions.items():
            session.map_dataset(few, folder / name, parts=True)
            column = pq.read_table(folder / name).column(0)[:2]
            require_match(name, np.array(column.to_pylist()), reference)
        write_tokens(tokens, setup.rows)
        job = {"keep": ["id"], "parts": True}
        ways = {name: partial(s.map_dataset, tokens, **job) for name, s in sessions.items()}
        compare(ways, setup)


def tasks(setup: Setup) -> None:
    """Many short tasks over MiniLM's columns, so that idle time does not count as their cost."""
    client, folder, rows = setup.client, setup.folder, setup.rows
    inputs = ", ".join(f"int64[N,128] {name}" for name in text_feeds(1))
    model = onnx.parser.parse_model(f"{HEADER} g ({inputs}) => (y) {{ y = Identity(input_ids) }}")
    tokens, costs = folder / "tokens.parquet", []
    pq.write_table(pq.read_table(write_tokens(tokens, rows)), tokens, row_group_size=BATCH * 8)
    with session_on(client, model) as session:
        for number in range(setup.rounds + 1):
            before = client.run_on_scheduler(time.process_time), time.process_time()
            session.map_dataset(tokens, folder / str(number), keep=["id"], part_rows=BATCH)
            after = client.run_on_scheduler(time.process_time), time.process_time()
            costs.append(np.subtract(after, before) / len([*folder.glob(f"{number}/part-*")]))
    path = get_model(setup.models, "minilm")
    one = flowrt.InferenceSession(path, flowrt.SessionOptions(num_threads=1))
    times = []
    for _ in range(4):
        start = time.perf_counter()
        one.run(None, text_feeds(BATCH))
        times.append(time.perf_counter() - start)
    computation = Computation({}, [], dict, partial(estimated_seconds, one._engine))
    size = sizing.RowSize(3 * 128, 3 * 128 * 8)
    batches = sizing.PartSizes.of(computation, 10**7, size, BATCH, 1000).rows // BATCH
    print(f"A batch of MiniLM takes one thread {min(times) * 1e3:.0f} ms.")
    print(f"With ten million rows and 1,000 workers, a task holds {batches} batches.")
    for name, cost in zip(("scheduler", "client"), np.median(costs[1:], axis=0), strict=True):
        fed = batches * min(times) / cost
        print(f"A task costs the {name} {cost * 1e3:.1f} ms of CPU: enough for {fed:,.0f} workers.")


def sleep(setup: Setup) -> None:
    client, folder, rows = setup.client, setup.folder, setup.rows

    @flowrt.register_op("Sleep", domain="example")
    def wait(x: np.ndarray, /) -> np.ndarray:
        time.sleep(SLEEP_SECONDS)
        return x

    text = f"{HEADER} g (float[N] x) => (float[N] y) {{ y = example.Sleep(x) }}"
    workers = len(client.nthreads())
    for name, count in {"few": 4 * BATCH * workers, "all": rows}.items():
        pq.write_table(pa.table({"x": np.arange(count, dtype="f4")}), folder / f"{name}.parquet")
    with session_on(client, onnx.parser.parse_model(text)) as session:
        session.map_dataset(folder / "few.parquet", folder / "few", parts=True)
        for number in range(setup.rounds):
            start = time.perf_counter()
            session.map_dataset(folder / "all.parquet", folder / str(number), parts=True)
            seconds, ideal = time.perf_counter() - start, rows / BATCH * SLEEP_SECONDS / workers
            require_match("the job", pq.read_table(folder / str(number))["y"], np.arange(rows))
            print(f"{workers} workers took {seconds:.2f} s: {ideal / seconds:.1%} of ideal speed.")


def by_hand(model: Path, source: Path, output: Path) -> None:
    """One cached ONNX Runtime session on each worker, and one call for each partition."""

    def score(frame: pd.DataFrame) -> pd.DataFrame:
        import onnxruntime

        worker = get_worker()
        if not hasattr(worker, "session"):
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = 1, 3
            worker.session = onnxruntime.InferenceSession(str(model), options)
        features = frame.drop(columns="id").to_numpy(np.float32)
        label, chances = worker.session.run(None, {"features": features})
        return frame[["id"]].assign(label=label, p0=chances[:, 0], p1=chances[:, 1])

    types = {"id": "i8", "label": "i8", "p0": "f4", "p1": "f4"}
    dd.read_parquet(source).map_partitions(score, meta=types).to_parquet(output, write_index=False)


@contextmanager
def ray_data(python: str, model: Path, workers: int) -> Iterator[Callable[[Path, Path], None]]:
    """A function that runs one job in `ray_data.py`, which keeps Ray running meanwhile."""
    command = [python, Path(__file__).with_name("ray_data.py"), model, str(workers)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as ray:

        def run(source: Path, output: Path) -> None:
            print(source, output, sep="\t", file=ray.stdin, flush=True)
            if "finished\n" not in ray.stdout:
                raise SystemExit("Ray Data failed")

        yield run


def lightgbm(setup: Setup) -> None:
    client, folder, rows = setup.client, setup.folder, setup.rows
    path, chance = get_model(setup.models, "lightgbm").resolve(), np.random.default_rng(0)
    for name, count in {"few": 2**15, "all": rows}.items():
        (folder / name).mkdir()
        for number, ids in enumerate(np.array_split(np.arange(count), 8)):
            columns = {f"f{i}": chance.standard_normal(len(ids), np.float32) for i in range(50)}
            pq.write_table(pa.table({"id": ids, **columns}), folder / name / f"{number}.parquet")
    with session_on(client, path) as session, ExitStack() as stack:
        ways = {
            "flowrt": partial(session.map_dataset, keep=["id"], parts=True),
            "Dask DataFrame and onnxruntime": partial(by_hand, path),
        }
        if setup.ray_python:
            ray = ray_data(setup.ray_python, path, len(client.nthreads()))
            ways["Ray Data and onnxruntime"] = stack.enter_context(ray)
        for name, way in ways.items():
            way(folder / "few", folder / name)
        ours, *others = (pd.read_parquet(folder / name).sort_values("id") for name in ways)
        for theirs in others:
            require_match("flowrt", np.stack(ours["probabilities"]), theirs[["p0", "p1"]].values)
        compare({name: partial(way, folder / "all") for name, way in ways.items()}, setup)


# Each with its usual number of workers and of rows.
BENCHMARKS = {
    "traffic": (traffic, 2, 8000),
    "tasks": (tasks, 2, 16_384),
    "sleep": (sleep, 16, 25_600),
    "minilm": (minilm, 2, 1024),
    "lightgbm": (lightgbm, 2, 1_000_000),
    "memory": (memory, 2, 500_000),
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure data-set jobs on a cluster.")
    parser.add_argument("folder", type=Path, help="where models are kept, or put")
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--workers", type=int)
    parser.add_argument("--rows", type=int)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--ray", metavar="PYTHON", help="one that has ray[data] and onnxruntime")
    given = parser.parse_args()
    if unknown := [name for name in given.names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]!r}")
    for name in given.names or BENCHMARKS:
        benchmark, workers, rows = BENCHMARKS[name]
        print(f"== {name}", flush=True)
        with (
            TemporaryDirectory() as folder,
            start_cluster(given.workers or workers, Path(folder)) as client,
        ):
            sizes = given.rows or rows, given.rounds
            benchmark(Setup(client, Path(folder), given.folder, *sizes, given.ray))


if __name__ == "__main__":
    main()

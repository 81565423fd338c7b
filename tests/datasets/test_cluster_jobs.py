"""Jobs that real worker processes read and write."""

import os
import random
import subprocess
import sys
import tracemalloc
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import flowrt
from flowrt.api.datasets import SessionExecutor
from flowrt.datasets.computation import Computation, Outputs, PythonValues
from flowrt.datasets.mapping import map_dataset
from flowrt.errors import InvalidArgument
from flowrt.schedule.cluster import connection
from tests.clusters import Cluster, eventually
from tests.datasets.scoring import DOUBLE, assert_scored, files, read, session, table, write_table
from tests.s3 import s3_environment
from tests.support import options, parse

WIDE = "g (float[N,W] x) => (float[N,W] y) { y = Neg(x) }"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")


@pytest.fixture(scope="module")
def processes(tmp_path_factory, s3_endpoint):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in s3_environment(s3_endpoint).items():
            patch.setenv(name, value)
        cluster = Cluster(tmp_path_factory.mktemp("cluster"))
        yield cluster
        cluster.close()


@pytest.fixture
def cluster(processes, flowrt_command, monkeypatch):
    monkeypatch.setattr(connection, "_CONNECT_SECONDS", 60)  # A busy machine answers late.
    return processes.resize(2)


def score(cluster, source, output, text=DOUBLE, **given):
    with session(text, scheduler=cluster.client) as remote:
        return remote.map_dataset(source, output, **{"keep": ["id"], "parts": True} | given)


@pytest.mark.parametrize("name", ["out", "out.zarr"])
def test_from_an_object_store_to_an_object_store(cluster, s3, caplog, name):
    for number in range(3):
        write_table(f"{s3}/in/{number}.parquet", 100, 100 * number)
    score(cluster, f"{s3}/in", f"{s3}/{name}")
    assert_scored(read(f"{s3}/{name}"), 300)
    assert "through the client" not in caplog.text
    assert len(files(f"{s3}/{name}")) >= 4  # The marker, and a part or more for each file.


def test_a_bad_row_on_a_worker_is_named_or_counted(cluster):
    Path("t.csv").write_text("id,x\n" + "a,1\n" * 200 + "b,bad\n")
    with pytest.raises(InvalidArgument, match=r"'t.csv', row 200 \(line 202\), column 'x'"):
        score(cluster, "t.csv", "out.jsonl")
    assert score(cluster, "t.csv", "out.jsonl", on_error="skip", overwrite=True).bad_rows == 1


@on_linux
@pytest.mark.parametrize("unshared", ["t.parquet", "out"])
def test_a_workers_own_file_of_the_same_name_is_not_taken(cluster, caplog, unshared):
    """Under /proc/self/cwd, each process has its own files."""
    write_table("t.parquet", 200)
    write_table(f"{cluster.folder}/t.parquet", 200, start=1)
    (cluster.folder / "out/_flowrt").mkdir(parents=True, exist_ok=True)
    (cluster.folder / "out/_flowrt/owner").write_text("0" * 32)
    score(cluster, *(f"/proc/self/cwd/{n}" if n == unshared else n for n in ("t.parquet", "out")))
    assert_scored(read("out"), 200)
    assert caplog.text.count(f"does not see the same '/proc/self/cwd/{unshared}'") == 1
    assert files(f"{cluster.folder}/out") == ["_flowrt/owner"]


def test_a_model_in_stages_says_that_rows_go_through_the_client(cluster, caplog):
    weights = "<float[1,2] a = {1, 1}, float[2] b = {1, 1}, int64[1] last = {1}>"
    body = "c = Unsqueeze(x, last) d = MatMul(c, a) y = MatMul(d, b)"
    write_table("t.parquet", 200)
    text = f"g (float[N] x) => (float[N] y) {weights} {{ {body} }}"
    with session(text, scheduler=cluster.client, stages=2) as staged:
        staged.map_dataset("t.parquet", "out", keep=["id"], parts=True)
    assert_scored(read("out"), 200)
    assert caplog.text.count("several stages, so rows go through the client") == 1


def test_frames_and_whole_files_on_a_cluster(cluster):
    score(cluster, table(200), "out")
    assert_scored(read("out"), 200)
    score(cluster, table(200), "out.csv", parts=False)
    assert_scored(read("out.csv"), 200)
    with session(scheduler=cluster.client) as remote, cluster.client.as_current():
        lazy = remote.map_dataset(dd.from_pandas(table(200).to_pandas(), 4), keep=["id"])
        assert_scored(cluster.client.compute(lazy).result(), 200)


@pytest.mark.parametrize("parts", [False, True])
def test_a_function_that_prepares_rows_runs_whole_on_the_workers(cluster, parts):
    def bind(engine, runner, run):
        def function(columns):
            [y] = engine.run(None, {"x": columns["id"].astype(np.float32)}, run, runner)
            return Outputs({"y": y, "pid": np.full(len(y), os.getpid())}, counts={"seen": len(y)})

        return function

    write_table("t.parquet", 500)
    computation = Computation({"id": PythonValues()}, ["y", "pid"], dict, prepares_rows=True)
    with session(scheduler=cluster.client) as remote:
        job = computation, SessionExecutor(remote, bind), "t.parquet", "out.csv"
        assert map_dataset(*job, keep=["id"], parts=parts).counts == {"seen": 500}
    assert_scored(read("out.csv"), 500)
    assert set(read("out.csv").pid) <= {worker.pid for worker in cluster.workers.values()}


def count_received():
    """Defined inside a function, so that it is pickled by value."""

    def received():
        from distributed.comm import tcp

        if not hasattr(tcp.from_frames, "total"):
            plain = tcp.from_frames

            async def counting(frames, **given):
                counting.total += sum(memoryview(frame).nbytes for frame in frames)
                return await plain(frames, **given)

            counting.total, tcp.from_frames = 0, counting
        with open("/proc/self/io") as counts:  # noqa: PTH123
            return tcp.from_frames.total + int(counts.readline().split()[1])

    return received


def write_wide(name, rows, width):
    values = np.random.default_rng(0).random(1000 * width, np.float32)
    group = pa.table({"x": pa.FixedSizeListArray.from_arrays(values, width)})
    with pq.ParquetWriter(name, group.schema, use_dictionary=False) as writer:
        for _ in range(rows // 1000):
            writer.write_table(group)


@on_linux
def test_no_rows_pass_through_the_client_or_the_scheduler(cluster, monkeypatch):
    from distributed.comm import tcp

    monkeypatch.setattr(tcp, "from_frames", tcp.from_frames)
    received, used = count_received(), []
    for run, (width, parts) in enumerate([(1, True), (1, True), (2000, True), (2000, False)]):
        write_wide("t.parquet", 2000, width)
        before = np.array([received(), cluster.client.run_on_scheduler(received)])
        score(cluster, "t.parquet", f"{run}.parquet", WIDE, keep=[], parts=parts, batch_size=250)
        used.append(np.array([received(), cluster.client.run_on_scheduler(received)]) - before)
    _, narrow, wide, through_the_client = used
    data_bytes = Path("t.parquet").stat().st_size
    assert (wide - narrow < data_bytes / 4).all()
    assert (through_the_client > data_bytes).all()


def test_memory_stays_flat_over_tenfold_data(cluster):
    """Counts the bytes in use. Resident size also depends on when allocators free pages."""

    def start():
        # Arrow's buffers point to their pool, so it must never be collected.
        pa.counting_pools = getattr(pa, "counting_pools", [pa.default_memory_pool()])
        pa.counting_pools.append(pa.proxy_memory_pool(pa.counting_pools[0]))
        pa.set_memory_pool(pa.counting_pools[-1])
        tracemalloc.start()

    def stop():
        peak = tracemalloc.get_traced_memory()[1] + pa.counting_pools[-1].max_memory()
        tracemalloc.stop()
        pa.set_memory_pool(pa.counting_pools[0])
        return peak

    def run(rows):
        # There are always two parts, so a task that held all its rows would grow too.
        given = {"keep": [], "part_rows": rows // 2, "batch_size": 500}
        score(cluster, f"{rows}.parquet", f"{rows}.zarr", WIDE, **given)

    for rows in (2000, 20_000, 200_000):
        write_wide(f"{rows}.parquet", rows, 400)
    run(2000)  # Imports would count towards the first peak.
    peaks = []
    for rows in (20_000, 200_000):
        start(), cluster.client.run(start)
        try:
            run(rows)
        finally:
            peaks.append(np.array([stop(), max(cluster.client.run(stop).values())]))
    assert peaks[0][1] > 4e6, "the count must see a worker's block of rows"
    assert (peaks[1] - peaks[0] < Path("200000.parquet").stat().st_size / 5).all()


@pytest.mark.parametrize(("store", "seed"), [("disk", 0), ("s3", 1)])
def test_killed_workers_and_clients_lose_and_repeat_no_row(cluster, request, store, seed):
    base = request.getfixturevalue("s3") if store == "s3" else str(Path.cwd())
    parts, chance = (200 if store == "disk" else 60), random.Random(seed)
    write_table(f"{base}/t.parquet", 50 * parts)
    onnx.save(parse(DOUBLE), "m.onnx")
    job = ["map", "m.onnx", "-i", f"{base}/t.parquet", "-o", f"{base}/out", "--keep", "id"]
    job += ["--part-rows", "50", "--batch-size", "2", "--scheduler", cluster.address]

    def finished():
        return sum(name.endswith(".done") for name in files(f"{base}/out"))

    def wait_for_more(client):
        goal = finished() + chance.randrange(1, parts // 10)
        eventually(lambda: client.poll() is not None or finished() >= goal)

    with subprocess.Popen([sys.executable, "-m", "flowrt", *job]) as client:
        try:
            wait_for_more(client)
            cluster.kill(chance.choice(list(cluster.workers)))
            wait_for_more(client)
        finally:
            client.kill()
    saved = finished()
    assert 0 < saved < parts
    assert "_SUCCESS" not in files(f"{base}/out")
    assert len(read(f"{base}/out")) % 50 == 0
    cluster.resize(2)
    goal = saved + chance.randrange(5, parts // 2)

    def kill_a_worker(done, _):
        if done >= 50 * goal and len(cluster.workers) > 1:
            cluster.kill(chance.choice(list(cluster.workers)))

    with flowrt.InferenceSession("m.onnx", options(scheduler=cluster.client)) as remote:
        summary = remote.map_dataset(
            job[3], job[5], keep=["id"], parts=True, batch_size=2, on_progress=kill_a_worker
        )
    assert summary.resumed_rows >= 50 * saved
    assert_scored(read(f"{base}/out"), 50 * parts)

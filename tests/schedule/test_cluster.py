import gc
import math
import multiprocessing
import os
import pickle
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from functools import partial

import dask.array as da
import numpy as np
import onnx
import psutil
import pytest
from distributed import Client, Security

import flowrt
from flowrt import errors
from flowrt.api import custom_ops
from flowrt.schedule.cluster import connection, dispatch, uploads, workers
from flowrt.schedule.weight_streams import WeightStream
from flowrt_kernels import registry
from tests.clusters import Cluster, eventually, local_cluster
from tests.ports import spare_port
from tests.schedule.models import WIDTH, layers, lookup, through_layers
from tests.support import assert_match, normal, options, parse

WEIGHT_BYTES = 4 * WIDTH * WIDTH * 4


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    started = Cluster(tmp_path_factory.mktemp("cluster"))
    yield started
    started.close()


@pytest.fixture
def cluster(processes):
    return processes.resize(2)


@pytest.fixture(autouse=True)
def no_time_limits(monkeypatch):
    """On a busy machine any process may seem slow or frozen. A test sets the limits it needs."""
    for name in ("_SLOW_SECONDS", "_STUCK_SECONDS", "_LEAST_SECONDS"):
        monkeypatch.setattr(dispatch, name, math.inf)
    monkeypatch.setattr(workers, "_SILENT_SECONDS", math.inf)
    monkeypatch.setattr(uploads, "_CLOSE_SECONDS", 240)
    monkeypatch.setattr(connection, "_CONNECT_SECONDS", 60)


@pytest.fixture
def sent(monkeypatch):
    """The bytes of each piece of a weight that this process sends."""
    sizes, parts = [], WeightStream.parts

    def counted(stream, *arguments):
        for part in parts(stream, *arguments):
            sizes.extend(len(piece.content) for piece in part if piece.key != stream.key)
            yield part

    monkeypatch.setattr(WeightStream, "parts", counted)
    return sizes


def session_on(cluster, model=None, **fields):
    fields = {"scheduler": cluster.client, "worker_wait": 240} | fields
    return flowrt.InferenceSession(model or layers(), options(**fields))


def batches(rows, size=8):
    return ({"v0": rows[start : start + size]} for start in range(0, len(rows), size))


def joined(results):
    return [np.concatenate([outputs[0] for outputs in results])]


def with_custom_op(name, kernel, monkeypatch):
    monkeypatch.setattr(registry, "_operators", dict(registry.all_operators()))
    custom_ops.register_op(name, domain="test")(kernel)
    model = parse(f"g (float[N] x) => (float[N] y) {{ [own] y = test.{name}(x) }}")
    model.opset_import.append(onnx.helper.make_opsetid("test", 1))
    return model


def test_weights_reach_each_worker_once_and_close_frees_them(cluster, sent, tmp_path):
    """The client sends every byte, so the workers have not read the model's files."""
    x, path = normal(200, WIDTH), tmp_path / "model.onnx"
    onnx.save(layers(), path, save_as_external_data=True)
    with session_on(cluster, path, scheduler=cluster.address, shards=2) as session:
        eventually(
            lambda: session.run(None, {"v0": x}) and all(cluster.weights_received().values())
        )
        for _ in range(2):
            assert_match(session.run(None, {"v0": x}), [through_layers(x)])
            assert_match(joined(session.map(batches(x))), [through_layers(x)])
            check_scores(list(map_tasks(session, score, range(10))), 10)
        assert_match(session.run(["v2"], {"v0": x}), [through_layers(x, 2)])
        assert list(cluster.weights_received().values()) == [WEIGHT_BYTES] * 2
        assert sum(sent) == 2 * WEIGHT_BYTES
        assert all(task._program is None for task in session._engine.usual.tasks)
    assert list(cluster.weights_received().values()) == [0, 0]
    with pytest.raises(errors.Fail, match="closed"):
        session.run(None, {"v0": x})


def test_a_job_does_not_make_the_scheduler_import_flowrt(cluster):
    def imported():
        return cluster.client.run_on_scheduler(lambda: "flowrt" in __import__("sys").modules)

    if imported():
        pytest.skip("an earlier test has computed a Dask collection")
    with session_on(cluster, stages=2) as session:
        assert session.profile({"v0": normal(2, WIDTH)}, runs=1)
    assert not imported()


def test_results_can_come_straight_from_the_workers(cluster):
    x = normal(40, WIDTH)
    direct = Client(cluster.address, direct_to_workers=True, set_as_default=False)
    with direct, session_on(cluster, scheduler=direct) as session:
        before = cluster.gathers()
        assert_match(joined(session.map(batches(x))), [through_layers(x)])
        assert not cluster.gathers() - before
    with session_on(cluster) as session:
        session.run(None, {"v0": x})
    assert cluster.gathers() - before


def test_a_session_that_is_dropped_frees_its_weights_too(cluster):
    session = session_on(cluster)
    session.run(None, {"v0": normal(1, WIDTH)})
    assert sum(cluster.weights_received().values()) == WEIGHT_BYTES
    del session
    gc.collect()
    eventually(lambda: not any(cluster.weights_received().values()))


def test_each_stage_has_a_worker_and_its_share_of_the_weights(cluster):
    x = normal(100, WIDTH)
    with session_on(cluster, stages=2) as session:
        assert_match(joined(session.map(batches(x))), [through_layers(x)])
        held = cluster.weights_received().values()
        assert sum(held) == WEIGHT_BYTES
        assert max(held) <= 0.6 * WEIGHT_BYTES
    assert cluster.tasks_run("partition1") >= 13


def test_no_task_is_pinned(cluster, monkeypatch):
    calls, submit = [], Client.submit
    monkeypatch.setattr(Client, "submit", lambda *a, **k: calls.append(k) or submit(*a, **k))
    for stages in (1, 2):
        with session_on(cluster, stages=stages) as session:
            session.run(None, {"v0": normal(1, WIDTH)})
    restrictions = [(len(call["workers"] or ()), call["allow_other_workers"]) for call in calls]
    assert restrictions == [(0, False), (1, True), (1, True)]


def test_an_idle_worker_takes_no_batch_of_another_stage(cluster, monkeypatch, tmp_path):
    def slow(x):
        with (tmp_path / "calls").open("a") as calls:
            print(os.getpid(), file=calls)
        time.sleep(0.6)
        return x

    with_custom_op("Slow", slow, monkeypatch)
    model = parse("g (float[N] x) => (float[N] y) { a = test.Slow(x)  [last] y = Neg(a) }")
    model.opset_import.append(onnx.helper.make_opsetid("test", 1))
    with session_on(cluster, model, placement={"last": "cpu:1"}) as session:
        assert_match(joined(session.map([{"x": normal(2)}] * 6)), [np.tile(-normal(2), 6)])
    assert len({*(tmp_path / "calls").read_text().split()}) == 1


def test_heavy_batches_are_spread_and_light_ones_are_not(cluster):
    with session_on(cluster) as session:
        assert session.plan({"v0": (2, WIDTH)}).sharding.count == 1
        assert session.plan({"v0": (12_000, WIDTH)}).sharding.count == 2
        x = normal(20_000, WIDTH)  # each shard is more than one task can carry
        before = cluster.tasks_run("partition0")
        assert_match(session.run(None, {"v0": x}), [through_layers(x)])
        assert cluster.tasks_run("partition0") == before + 2


def test_values_that_skip_stages_feeds_and_constants_all_arrive(cluster):
    text = """g (float[N,70] x, float[N,70] z) => (float[N,70] a, float[N,70] d, float[70] w) {
        [first] a = Mul(x, w)
        [second] b = Sin(a)
        [third] c = Add(b, z)
        [fourth] d = Sub(c, a)
    }"""
    w, x, z = normal(70), normal(3, 70), normal(3, 70, seed=1)
    placement = {"second": "cpu:1", "fourth": "cpu:1"}
    with session_on(cluster, parse(text, w=w), placement=placement) as session:
        results = session.run(None, {"x": x, "z": z})
    assert_match(results, [x * w, np.sin(x * w) + z - x * w, w])
    assert all(result.flags.writeable for result in results)


def test_a_trace_has_workers_and_shards_on_the_callers_clock(cluster):
    with session_on(cluster, stages=2, shards=2) as session:
        _, timeline = session._timed_run(None, {"v0": normal(4, WIDTH)}, session._plain_run)
    names = ["partition0", "partition1", "transfer0"]
    found = sorted((task.shard, task.name) for task in timeline.tasks)
    assert found == [(shard, name) for shard in (0, 1) for name in names]
    assert {task.worker for task in timeline.tasks} == set(cluster.workers)
    steps = [step for task in timeline.tasks for step in task.steps]
    assert all(timeline.start_ns < s.start_ns <= s.end_ns < timeline.end_ns for s in steps)
    assert {"mm0", "mm3"} <= {name for step in steps for name in step.node.origins}


@pytest.mark.parametrize(("kernels", "op"), [("vector", "Linear"), ("numpy", "MatMul")])
def test_workers_use_the_kernels_that_the_client_predicts(cluster, kernels, op):
    with session_on(cluster, kernels=kernels) as session:
        trace = session.profile({"v0": normal(4, WIDTH)}, runs=1)
        assert not any(task.is_compiled for task in session._engine.usual.tasks)
    assert (op, kernels) in {(row.op, row.kernel) for row in trace.node_times()}
    assert {node["kernel"] for node in trace.plan.graph.nodes.values()} == {kernels}


def triple(x):
    """The workers cannot import this module."""
    return scaled(x, 3)


def scaled(x, factor):
    return x * factor


def test_a_custom_operator_travels_with_the_code_that_it_calls(cluster, monkeypatch):
    with session_on(cluster, with_custom_op("Triple", triple, monkeypatch)) as session:
        assert_match(session.run(None, {"x": normal(5)}), [3 * normal(5)])
        assert session.profile({"x": normal(5)}, runs=1)


def test_a_failing_batch_is_named_after_the_earlier_ones_arrive(cluster):
    feeds = [{"i": np.array([0, 1, 7 if number == 4 else 2])} for number in range(9)]
    done = []
    with session_on(cluster, lookup()) as session:
        with pytest.raises(errors.InvalidArgument, match=r"rows 12 to 14\): node 'lookup'"):
            done.extend(session.map(feeds))
        assert len(done) == 4
        assert len(list(session.map(feeds[:4]))) == 4


def test_map_reads_only_a_little_ahead_and_copies_what_it_reads(cluster):
    x, buffer, read = normal(60, WIDTH), np.empty((1, WIDTH), np.float32), []

    def refilled():
        for row in x:
            read.append(row)
            buffer[:] = row
            yield {"v0": buffer}

    results = []
    with session_on(cluster) as session:
        for outputs in session.map(refilled()):
            results.append(outputs)
            assert len(read) - len(results) < 6
    assert_match(joined(results), [through_layers(x)])


def test_the_map_command_keeps_the_types_of_results_from_workers(cluster, flowrt_command):
    x = np.arange(100) + 2**40
    np.save("x.npy", x)
    text = "g (int64[N] x) => (y, d, s) { y = Neg(x)\n d = Cast<to=11>(x)\n s = Cast<to=8>(x) }"
    onnx.save(parse(text), "m.onnx")
    done = flowrt_command("map", "m.onnx", "-i", "x.npy", "-o", ".", "--scheduler", cluster.address)
    assert done.code == 0, done.err
    np.testing.assert_array_equal(np.load("y.npy"), -x, strict=True)
    np.testing.assert_array_equal(np.load("d.npy"), x.astype(np.float64), strict=True)
    assert np.load("s.npy").tolist() == [*map(str, x)]


def test_finished_batches_stay_in_neither_the_client_nor_the_workers(cluster):
    def batches_in_memory():
        held = gc.get_referents(*gc.get_objects())
        held += [item for group in held if type(group) is tuple for item in group]
        sizes = {id(i): i.nbytes for i in held if type(i) is np.ndarray}
        for item in (i for i in held if type(i) in (bytes, memoryview)):
            with suppress(ValueError):  # A view that has been released holds nothing.
                sizes[id(item)] = memoryview(item).nbytes
        return sum(size // 1024 == 333 for size in sizes.values())

    with session_on(cluster) as session:
        for _ in range(60):
            list(session.map([{"v0": np.ones((333, WIDTH), np.float32)}]))
        assert batches_in_memory() < 20
        assert max(cluster.client.run(batches_in_memory).values()) < 10
        eventually(lambda: not any(cluster.client.has_what().values()))


def test_a_fixed_batch_model_takes_one_task_for_each_batch(cluster):
    x, before = normal(14, WIDTH), cluster.tasks_run("partition0")
    with session_on(cluster, layers(batch=2)) as session:
        assert_match(joined(session.map(batches(x, 7))), [through_layers(x)])
    assert cluster.tasks_run("partition0") == before + 2


@pytest.mark.parametrize("on_cluster", [False, True])
def test_dask_collections_compute_on_the_cluster(cluster, on_cluster, sent):
    x = normal(40, WIDTH)
    scheduler = cluster.client if on_cluster else "threads"
    with session_on(cluster, scheduler=scheduler, stages=2) as session, cluster.client.as_current():
        lazy = session.delayed({"v0": x})["v4"]
        blocks = session.map_blocks({"v0": da.from_array(x, (16, 100))})["v4"]
        for collection in (lazy, blocks, lazy):
            assert_match([cluster.client.compute(collection).result()], [through_layers(x)])
        assert sum(sent) / WEIGHT_BYTES in ((1, 2) if on_cluster else (0,))
        assert_match([blocks.compute(scheduler="threads")], [through_layers(x)])
    assert not any(cluster.weights_received().values())


def test_a_session_runs_inside_a_users_task_on_the_workers_threads(cluster):
    def task(session, x):
        plan = session.plan({"v0": x})
        return session.run(None, {"v0": x}), plan.sharding.reason, id(session._engine)

    x, worker = normal(6, WIDTH), next(iter(cluster.workers))
    with session_on(cluster) as session:
        futures = [cluster.client.submit(task, session, x[:n], workers=[worker]) for n in (5, 6)]
        first, second = cluster.client.gather(futures)
    assert_match(second[0], [through_layers(x)])
    assert second[1] == "there is one thread"
    assert first[2] == second[2]


def test_a_pickled_or_forked_session_connects_again(cluster):
    x = normal(3, WIDTH)
    with session_on(cluster) as session:
        session.run(None, {"v0": x})
        with pickle.loads(pickle.dumps(session)) as twin:
            assert_match(twin.run(None, {"v0": x}), [through_layers(x)])

        def child():
            assert_match(session.run(None, {"v0": x}), [through_layers(x)])
            session.close()

        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
        process.join(240)
        assert process.exitcode == 0
        assert sum(cluster.weights_received().values()) == WEIGHT_BYTES


ENDLESS = """g (float[N,64] x, int64 n) => (float[N,64] y) {
    y = Loop<body = b(int64 i, bool c, float[N,64] v) => (bool d, float[N,64] w) {
        d = Identity(c)  w = Tanh(v) }>(n, "", x) }"""


def busy(cluster):
    """The workers whose threads are running a task, wanted or not."""
    counts = cluster.client.run(lambda dask_worker: len(dask_worker.active_keys))
    return [worker for worker, count in counts.items() if count]


@pytest.mark.parametrize("how", ["terminate", "Ctrl-C"])
def test_stopping_a_run_stops_the_task_on_its_worker(cluster, how, request):
    stop, x = flowrt.RunOptions(), normal(1, 64)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(partial(signal.signal, signal.SIGINT, before))

    def terminate():
        eventually(lambda: any(cluster.client.run(looping).values()))
        if how == "terminate":
            stop.terminate = True
        else:
            signal.raise_signal(signal.SIGINT)

    def looping():
        frames = sys._current_frames().values()
        walk = __import__("traceback").walk_stack
        return any(f.f_code.co_name == "on_host" for top in frames for f, _ in walk(top))

    with session_on(cluster, parse(ENDLESS)) as session:
        threading.Thread(target=terminate).start()
        terminated = pytest.raises(errors.Fail, match="terminate")
        with terminated if how == "terminate" else pytest.raises(KeyboardInterrupt):
            session.run(None, {"x": x, "n": np.array(2**62)}, stop)
        eventually(lambda: not busy(cluster))
        assert_match(session.run(None, {"x": x, "n": np.array(1)}), [np.tanh(x)])


def score(engine, runner, run, seed):
    x = np.random.default_rng(seed).standard_normal((2, 256), np.float32)
    return os.getpid(), x, engine.run(None, {"v0": x}, run, runner)


def map_tasks(session, function, items):
    return session._runner.map_tasks(session._require_open(), function, items, session._plain_run)


def check_scores(results, count):
    assert sorted(seed for seed, _ in results) == list(range(count))
    rows = np.concatenate([x for _, (_, x, _) in results])
    assert_match(joined(outputs for _, (_, _, outputs) in results), [through_layers(rows)])


@pytest.mark.parametrize("stages", [1, 2])
def test_map_tasks_runs_on_the_workers_unless_the_model_is_in_stages(cluster, stages):
    with session_on(cluster, stages=stages) as session:
        results = list(map_tasks(session, score, range(30)))
        assert session._runner.slots(session._plain_run) == 2
    check_scores(results, 30)
    pids = {process.pid for process in cluster.workers.values()} if stages == 1 else {os.getpid()}
    assert {pid for _, (pid, _, _) in results} <= pids


def spin_or_fail(engine, runner, run, item):
    if item == "fail":
        raise KeyError(item)
    while item == "spin":
        run.context.check_stopped()
        time.sleep(0.01)


def test_map_tasks_raises_a_tasks_error_and_cancels_on_exit(cluster):
    with session_on(cluster) as session:
        with pytest.raises(KeyError, match="fail"):
            list(map_tasks(session, spin_or_fail, ["fail"]))
        with closing(map_tasks(session, spin_or_fail, ["return", "spin"])) as results:
            assert next(results) == ("return", None)
            eventually(lambda: busy(cluster))
        eventually(lambda: not busy(cluster))


def test_a_result_that_cannot_be_pickled_is_an_error(cluster):
    with session_on(cluster) as session, pytest.raises(Exception, match=r"serialize|were lost"):
        list(map_tasks(session, lambda *_: threading.Lock(), [0]))


def slow_on(pid, engine, runner, run, seed):
    if os.getpid() == pid:
        spin_or_fail(engine, runner, run, "spin")
    return score(engine, runner, run, seed)


def test_a_worker_that_never_finishes_holds_up_nothing(cluster, monkeypatch):
    monkeypatch.setattr(dispatch, "_STUCK_SECONDS", 0.5)
    slow = partial(slow_on, next(iter(cluster.workers.values())).pid)
    with session_on(cluster) as session:
        check_scores(list(map_tasks(session, slow, range(30))), 30)
        eventually(lambda: not busy(cluster))


def test_a_slow_worker_is_avoided(cluster, monkeypatch):
    pid = next(iter(cluster.workers.values())).pid

    def was_slow(x):
        time.sleep(0.5 * (os.getpid() == pid))
        return x + (os.getpid() == pid)

    monkeypatch.setattr(dispatch, "_SLOW_SECONDS", 0.4)
    monkeypatch.setattr(workers, "_MOST_AVOIDED_SECONDS", math.inf)
    with session_on(cluster, with_custom_op("WasSlow", was_slow, monkeypatch)) as session:
        seen = ""
        for [slow] in session.map([{"x": np.zeros(1, np.float32)}] * 400):
            if (seen := seen + str(int(slow[0]))).endswith("1" + "0" * 50):
                return
    pytest.fail(f"the slow worker ran the batches marked 1: {seen}")


def test_a_paused_worker_is_passed_over(cluster):
    def set_status(name, dask_worker):
        dask_worker.status = type(dask_worker.status)[name]

    x, (paused, _) = normal(80, WIDTH), cluster.workers
    with session_on(cluster, stages=2) as session:
        results = session.map(batches(x))
        first = next(results)
        cluster.client.run(set_status, "paused", workers=[paused])
        try:
            assert_match(joined([first, *results]), [through_layers(x)])
        finally:
            cluster.client.run(set_status, "running", workers=[paused])

    def statuses():
        return {info["status"] for info in cluster.client.scheduler_info()["workers"].values()}

    eventually(lambda: statuses() == {"running"})


def test_results_left_on_a_frozen_worker_block_no_others(cluster, monkeypatch):
    def freeze_with_six_results_asked_for(dask_worker):
        import asyncio

        asked, get_data = [], dask_worker.handlers["get_data"]

        async def late(comm, **request):
            asked.extend(request["keys"])
            while len(asked) < 6:
                await asyncio.sleep(0.01)
            if dask_worker.handlers["get_data"] is late:
                dask_worker.handlers["get_data"] = get_data
                os.kill(os.getpid(), signal.SIGSTOP)
            return await get_data(comm, **request)

        dask_worker.handlers["get_data"] = late

    address, frozen = next(iter(cluster.workers.items()))

    def items():
        while psutil.Process(frozen.pid).status() != psutil.STATUS_STOPPED:
            yield 0
        monkeypatch.setattr(workers, "_SILENT_SECONDS", 1.5)
        yield from [0.001] * 10

    monkeypatch.setattr(dispatch, "_QUEUED", 16)
    with session_on(cluster) as session:
        cluster.client.run(freeze_with_six_results_asked_for, workers=[address])
        try:
            assert [item for item, _ in map_tasks(session, sleep, items())].count(0.001) == 10
        finally:
            frozen.send_signal(signal.SIGCONT)


def test_a_frozen_worker_holds_up_neither_an_old_session_nor_a_new_one(cluster, monkeypatch):
    x, frozen = normal(80, WIDTH), next(iter(cluster.workers.values()))
    with session_on(cluster) as old:
        list(old.map(batches(x)))
        frozen.send_signal(signal.SIGSTOP)
        monkeypatch.setattr(workers, "_SILENT_SECONDS", 1.5)
        try:
            with session_on(cluster, stages=2) as new:
                for session in (new, old):
                    assert_match(joined(session.map(batches(x))), [through_layers(x)])
        finally:
            frozen.send_signal(signal.SIGCONT)
    eventually(lambda: not any(cluster.weights_received().values()))


def test_a_worker_that_the_scheduler_cannot_call_is_given_up(cluster):
    def refuse_uploads(dask_worker):
        run = dask_worker.handlers["run"]

        async def refusing(comm, function, **request):
            if b"in_thread" in function:
                return comm.abort()
            return await run(comm, function=function, **request)

        dask_worker.handlers["run"] = refusing

    def restore(dask_worker):
        dask_worker.handlers["run"] = dask_worker.run

    cluster.client.run(refuse_uploads)
    try:
        given_up = pytest.raises(errors.ClusterUnavailable, match="unreachable")
        with session_on(cluster, worker_wait=0.3) as session, given_up:
            session.run(None, {"v0": normal(1, WIDTH)})
    finally:
        cluster.client.run(restore)
    eventually(lambda: not busy(cluster))


def test_a_run_outlasts_a_dropped_request_but_not_a_frozen_scheduler(cluster, monkeypatch):
    def drop_the_next_gather(dask_scheduler):
        def drop(comm, **_):
            dask_scheduler.handlers["gather"] = dask_scheduler.gather
            comm.abort()

        dask_scheduler.handlers["gather"] = drop

    x = normal(1, WIDTH)
    with session_on(cluster) as session:
        cluster.client.run_on_scheduler(drop_the_next_gather)
        assert_match(session.run(None, {"v0": x}), [through_layers(x)])
        cluster.scheduler.send_signal(signal.SIGSTOP)
        try:
            with monkeypatch.context() as patch:
                patch.setattr(workers, "_ANSWER_SECONDS", 0.3)
                with pytest.raises(errors.ClusterUnavailable, match="does not answer"):
                    session.run(None, {"v0": x})
        finally:
            cluster.scheduler.send_signal(signal.SIGCONT)
        assert_match(session.run(None, {"v0": x}), [through_layers(x)])


def test_a_model_that_would_pause_its_worker_asks_for_stages(cluster):
    x = normal(1, WIDTH)

    def limit(size, dask_worker):
        dask_worker.memory_manager.memory_limit = size

    # The scheduler still knows of no limit, so only the worker can tell.
    cluster.client.run(limit, 10**7)
    try:
        with session_on(cluster) as session, pytest.raises(errors.Fail, match=r"options\.stages"):
            session.run(None, {"v0": x})
    finally:
        cluster.client.run(limit, None)


def test_stages_fit_the_workers_memory(cluster):
    """Time alone would put both tables in the first stage, and a worker has room for one."""

    def limit(size, dask_scheduler):
        for worker in dask_scheduler.workers.values():
            worker.memory_limit = size

    products = "\n".join(f"v{i + 1} = MatMul(v{i}, w)" for i in range(40))
    text = f"""g (int64[N] i) => (float[N,100] v40) {{
        a = Gather(s, i)  b = Gather(t, i)  v0 = Add(a, b)  {products} }}"""
    table, i = normal(1000, 100), np.array([1, 999])
    model = parse(text, s=table, t=-2 * table, w=np.eye(100, dtype=np.float32))
    cluster.client.run_on_scheduler(limit, 3_000_000)  # A fifth of it is for weights.
    try:
        with session_on(cluster, model) as whole, pytest.raises(errors.Fail, match="stages"):
            whole.run(None, {"i": i})
        with session_on(cluster, model, stages=2) as session:
            assert_match(session.run(None, {"i": i}), [-table[i]])
            assert all(size >= table.nbytes for size in cluster.weights_received().values())
    finally:
        cluster.client.run_on_scheduler(limit, 0)


def test_close_gives_a_workers_memory_back_to_the_system(cluster):
    table = np.ones((40_000, 256), np.float32)
    model = parse("g (int64[N] i) => (float[N,256] y) { y = Gather(t, i) }", t=table)
    with session_on(cluster, model) as session:
        assert_match(session.run(None, {"i": np.array([39_999])}), [table[:1]])
        [holder] = [at for at, size in cluster.weights_received().items() if size]
        memory = psutil.Process(cluster.workers[holder].pid).memory_info
        held = memory().rss
    assert held - memory().rss > 0.8 * table.nbytes


JOB = """
import itertools, signal, sys, numpy as np, flowrt
signal.signal(signal.SIGINT, signal.default_int_handler)  # ignored under a shell's `&`
session = flowrt.InferenceSession(sys.argv[1], flowrt.SessionOptions(scheduler=sys.argv[2]))
for _ in session.map(itertools.repeat({"v0": np.ones((2, 256), np.float32)})):
    print(flush=True)
"""


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_or_killed_job_ends_and_leaves_nothing(cluster, tmp_path, how):
    onnx.save(layers(), tmp_path / "model.onnx")
    command = [sys.executable, "-c", JOB, tmp_path / "model.onnx", cluster.address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as job:
        try:
            assert job.stdout.readline()
            assert any(cluster.weights_received().values())
            time.sleep(random.Random(how).uniform(0, 0.5))
            job.send_signal(how)
            _, complaints = job.communicate(timeout=240)
        finally:
            job.kill()
    assert job.returncode == -how, complaints
    eventually(lambda: not any(cluster.weights_received().values()))


def test_a_client_killed_at_a_random_moment_of_its_upload_blocks_no_worker(cluster, tmp_path):
    onnx.save(layers(4, 2048), tmp_path / "model.onnx")
    command = [sys.executable, "-c", JOB.replace("256", "2048"), tmp_path / "model.onnx"]
    before = cluster.downloads()
    with subprocess.Popen([*command, cluster.address], stdout=subprocess.DEVNULL) as job:
        try:
            eventually(lambda: cluster.downloads() > before)
            time.sleep(random.Random(0).uniform(0, 0.1))
        finally:
            job.kill()
    eventually(lambda: not busy(cluster) and not any(cluster.weights_received().values()))


@pytest.mark.parametrize(("way", "seed"), [("map", 0), ("stages", 1), ("map_tasks", 2)])
def test_every_row_comes_once_when_a_worker_is_killed_and_another_joins(cluster, way, seed):
    x, chance, late = normal(8000, WIDTH), random.Random(seed), []
    victim, moment = chance.choice(list(cluster.workers)), chance.randrange(20)
    killer = threading.Timer(chance.uniform(0, 0.05), cluster.kill, [victim])

    def numbers():
        for number in range(1000):
            time.sleep(0.1 if number > 100 else 0)  # The newcomer may be slow to start.
            if number == moment:
                killer.start()
            if number == 30:
                killer.join()
                late.extend(cluster.add_workers())
            if late and cluster.weights_received()[late[0]]:
                return
            yield number

    with session_on(cluster, stages=2 if way == "stages" else 1) as session:
        if way == "map_tasks":
            results = list(map_tasks(session, score, numbers()))
            check_scores(results, len(results))
        else:
            results = list(session.map({"v0": x[8 * n :][:8]} for n in numbers()))
            assert_match(joined(results), [through_layers(x[: 8 * len(results)])])
        assert 30 <= len(results) < 1000


def test_a_worker_retires_in_the_middle_of_a_job(cluster):
    x = normal(400, WIDTH)
    with session_on(cluster) as session:
        results = session.map(batches(x))
        first = [next(results) for _ in range(20)]
        leaving = max(held := cluster.weights_received(), key=held.get)
        assert list(cluster.client.retire_workers([leaving])) == [leaving]
        assert_match(joined([*first, *results]), [through_layers(x)])
    cluster.kill(leaving)


def test_a_shard_whose_worker_dies_is_run_again(cluster):
    x, victim = normal(6, WIDTH), next(iter(cluster.workers))
    with session_on(cluster, shards=2) as session:
        session.run(None, {"v0": x})
        cluster.workers[victim].send_signal(signal.SIGSTOP)
        threading.Timer(0.5, cluster.kill, [victim]).start()
        assert_match(session.run(None, {"v0": x}), [through_layers(x)])


def test_weights_that_a_worker_has_lost_are_sent_again(processes):
    cluster, x = processes.resize(1), normal(2, WIDTH)
    with session_on(cluster) as session:
        session.run(None, {"v0": x})
        cluster.client.run(lambda: sys.modules["flowrt.schedule.cluster.downloads"]._caches.clear())
        assert_match(session.run(None, {"v0": x}), [through_layers(x)])


def test_a_worker_with_another_flowrt_is_named(processes):
    cluster = processes.resize(1)
    [worker] = cluster.workers
    cluster.client.run(lambda: setattr(__import__("flowrt"), "__version__", "0.0.0"))
    with (
        session_on(cluster) as session,
        pytest.raises(errors.Fail, match=f"{worker} has flowrt 0.0.0"),
    ):
        session.run(None, {"v0": normal(1, WIDTH)})
    cluster.client.run(lambda: __import__("sys").modules.update(flowrt=None))
    with session_on(cluster) as session, pytest.raises(errors.Fail, match="cannot import flowrt"):
        next(session.map(batches(normal(1, WIDTH))))
    cluster.kill(worker)


def test_a_cluster_without_workers_fails_after_the_wait(processes):
    with session_on(processes.resize(0), worker_wait=0.3) as session:
        assert "no workers" in session.plan({"v0": (4, WIDTH)}).sharding.reason
        with pytest.raises(errors.ClusterUnavailable, match=r"no workers after a wait of 0\.3 s"):
            session.run(None, {"v0": normal(1, WIDTH)})
        with pytest.raises(errors.ClusterUnavailable, match="no workers"):
            list(session.map(batches(normal(100, WIDTH))))


def test_a_fatal_batch_a_lost_scheduler_and_its_return(tmp_path, monkeypatch):
    (tmp_path / "again").mkdir()
    cluster, x = (
        Cluster(tmp_path, spare_port(), DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES="0"),
        normal(1, WIDTH),
    )
    with closing(cluster), session_on(cluster) as session:
        cluster.add_workers()
        crash = with_custom_op("Crash", lambda x: os._exit(1), monkeypatch)
        given_up = pytest.raises(errors.Fail, match=r"rows 0 to 2\): the batch lost its worker")
        with session_on(cluster, crash) as fatal, given_up:
            list(fatal.map([{"x": normal(3)}]))

        def kill_during_the_run():
            eventually(lambda: "start-worker" in str(cluster.client.run_on_scheduler(task_names)))
            cluster.scheduler.kill()

        def task_names(dask_scheduler):
            return list(dask_scheduler.tasks)

        threading.Thread(target=kill_during_the_run).start()
        with pytest.raises(errors.ClusterUnavailable, match=f"lost the .* at {cluster.address}"):
            session.run(None, {"v0": x})
        with closing(Cluster(tmp_path / "again", cluster.address.rpartition(":")[2])) as again:
            again.add_workers()
            assert_match(session.run(None, {"v0": x}), [through_layers(x)])
            session.close()


def sleep(engine, runner, run, seconds):
    time.sleep(seconds)
    return os.getpid()


def test_an_adaptive_tls_cluster_grows_from_nothing_and_shrinks_again(monkeypatch):
    monkeypatch.setattr(dispatch, "_LEAST_SECONDS", 0.02)
    tls = {"protocol": "tls", "security": Security.temporary()}
    x, pids = normal(2, WIDTH), set()
    with local_cluster(n_workers=0, worker_dashboard_address="127.0.0.1:0", **tls) as cluster:
        cluster.adapt(minimum=0, maximum=2, interval="200ms")
        with flowrt.InferenceSession(
            layers(), options(scheduler=cluster, worker_wait=240)
        ) as session:
            with closing(map_tasks(session, sleep, [0.2] * 2000)) as results:
                assert any(pids.add(pid) or len(pids) == 2 for _, pid in results)
            with pickle.loads(pickle.dumps(session)) as twin:
                assert_match(twin.run(None, {"v0": x}), [through_layers(x)])
            eventually(lambda: not cluster.scheduler.workers)


def test_an_unreachable_scheduler_is_named(monkeypatch):
    monkeypatch.setattr(connection, "_CONNECT_SECONDS", 0.3)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(errors.ClusterUnavailable, match=f"cannot reach .* at {address}"):
            flowrt.InferenceSession(lookup(), options(scheduler=address))


@pytest.mark.parametrize("scheduler", ["processes", None, 3, "pigeon://127.0.0.1:1"])
def test_what_is_no_scheduler_is_refused(scheduler):
    with pytest.raises(errors.InvalidArgument, match="scheduler"):
        flowrt.InferenceSession(lookup(), options(scheduler=scheduler))

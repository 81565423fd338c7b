import os
import threading
from types import SimpleNamespace

import pytest
import threadpoolctl

import flowrt
from flowrt.backends.cpu import CpuBackend
from flowrt.backends.cpu.runtime.blas import with_blas_threads
from flowrt.device import backend
from flowrt.schedule import threads
from flowrt_kernels import cores
from tests.schedule.processes import printed
from tests.support import normal, options, parse

V1 = {"cpu/job/cpu.cfs_quota_us": "250000\n", "cpu/job/cpu.cfs_period_us": "100000\n"}


@pytest.fixture(autouse=True)
def machine(monkeypatch, tmp_path):
    """Eight cores, and no limit on them."""
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(cores, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(cores, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(cores, "_OMP_AT_IMPORT", "")
    for name in cores._SET_BY_DASK:
        monkeypatch.delenv(name, raising=False)
    threads.review_budget()
    yield
    threads.review_budget()


@pytest.mark.parametrize(
    ("own", "files", "count"),
    [
        ("0::/a/b\n", {"a/b/cpu.max": "max 100000\n"}, 8),
        ("0::/a/b\n", {"a/b/cpu.max": "150000 100000\n"}, 2),
        ("0::/a/b\n", {"a/b/cpu.max": "max 100000\n", "a/cpu.max": "300000 100000\n"}, 3),
        ("0::/seen/from/the/host\n", {"cpu.max": "10000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "6400000 100000\n"}, 8),
        ("3:cpuset:/\n2:cpu,cpuacct:/job\n0::/\n", V1, 3),
        ("2:cpu:/job\n", V1 | {"cpu/job/cpu.cfs_quota_us": "-1\n"}, 8),
        ("2:cpuset:/job\n", V1, 8),
    ],
)
def test_the_budget_honours_cgroup_quotas(tmp_path, own, files, count):
    for name, text in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert threads.default_thread_count() == count


@pytest.mark.parametrize(
    ("text", "count"), [("3", 3), (" 4,2", 4), ("1", 1), ("64", 8), ("", 8), ("0", 8), ("many", 8)]
)
def test_the_budget_honours_omp_num_threads(monkeypatch, text, count):
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    assert threads.default_thread_count() == count


def test_what_a_local_cluster_leaves_set_is_not_the_users_wish(monkeypatch):
    import dask
    import distributed  # noqa: F401

    for name, value in dask.config.get("distributed.nanny.pre-spawn-environ").items():
        monkeypatch.setenv(name, str(value))
    assert threads.default_thread_count() == 8


@pytest.mark.parametrize(
    ("in_shell", "in_program", "wish"),
    [("", "", "None"), ("1", "", "1"), ("", "1", "1"), ("3", "", "3")],
)
@pytest.mark.linux
def test_a_local_cluster_made_before_the_import_changes_no_wish(in_shell, in_program, wish):
    program = f"""
    if {in_program!r}:
        os.environ["OMP_NUM_THREADS"] = {in_program!r}
    import dask, distributed
    for name, value in dask.config.get("distributed.nanny.pre-spawn-environ").items():
        os.environ.setdefault(name, str(value))  # What a nanny does before it starts its worker.
    from flowrt_kernels.cores import requested_threads
    print(requested_threads())
    """
    shell = {"MALLOC_TRIM_THRESHOLD_": in_shell, "OMP_NUM_THREADS": in_shell}
    assert printed(program, **shell) == [wish]


def test_a_dask_workers_own_count_stands(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    worker = SimpleNamespace(state=SimpleNamespace(nthreads=3))
    monkeypatch.setattr("distributed.get_worker", lambda: worker)
    assert threads.default_thread_count() == 3


def test_blas_gets_its_threads_back_when_another_threads_run_ends_last():
    blas = threadpoolctl.ThreadpoolController().select(user_api="blas")
    inside, leave = threading.Event(), threading.Event()
    other = threading.Thread(
        target=with_blas_threads, args=(1, lambda: (inside.set(), leave.wait(60)))
    )
    with blas.limit(limits=2):
        with_blas_threads(1, lambda: (other.start(), inside.wait(60)))
        leave.set()
        other.join()
        assert {library["num_threads"] for library in blas.info()} == {2}


def test_sessions_share_one_budget(monkeypatch):
    granted, inside, leave = [], threading.Semaphore(0), threading.Event()

    class Waiting(CpuBackend):
        def compile(self, partition, weights):
            return self

        def run(self, inputs, context):
            granted.append(context.threads)
            inside.release()
            assert leave.wait(60)
            return inputs

    monkeypatch.setattr(backend, "_factories", {**backend._factories, "cpu": Waiting})
    model, feeds = parse("g (float[2] x) => (float[2] y) { y = Sin(x) }"), {"x": normal(2)}
    sessions = [flowrt.InferenceSession(model, options(num_threads=n)) for n in (5, 0, 4)]
    callers = [threading.Thread(target=session.run, args=(None, feeds)) for session in sessions]
    for caller in callers:
        caller.start()
        assert inside.acquire(timeout=60)
    leave.set()
    for caller in callers:
        caller.join()
    sessions[1].run(None, feeds)
    assert granted == [5, 3, 1, 8]

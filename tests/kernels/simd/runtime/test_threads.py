import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from flowrt_kernels.dtypes import INT64
from flowrt_kernels.simd.compiler import cache
from flowrt_kernels.simd.compiler import kernel as kernels
from flowrt_kernels.simd.compiler.kernel import kernel
from flowrt_kernels.simd.compiler.language import Ints, atomic_add, atomic_load, pause
from flowrt_kernels.simd.runtime.tape import Tape

forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@kernel
def _count(lo: int, hi: int, thread: int, visits: Ints, workers: Ints, effort: int) -> None:
    for job in range(lo, hi):
        for _ in range(effort):
            pause()
        atomic_add(visits + job, 1)
        workers[job] = thread


@kernel
def _meet(lo: int, hi: int, thread: int, arrived: Ints, wanted: int) -> None:
    """Ends only once `wanted` threads are inside at the same moment."""
    atomic_add(arrived, 1)
    while atomic_load(arrived) < wanted:
        pause()


def workers_of(jobs, threads, effort=0, work=2**30):
    tape, (visits, workers) = Tape(), np.zeros((2, jobs), INT64)
    tape.call(_count, jobs, tape.constant(visits), tape.constant(workers), effort, work=work)
    tape.finish([]).run([], threads)
    assert (visits == 1).all()
    return set(workers.tolist())


def meet(threads, arrived=None, wanted=None):
    tape = Tape()
    arrived = np.zeros(1, INT64) if arrived is None else arrived
    tape.call(_meet, threads, tape.constant(arrived), wanted or threads, work=2**30)
    tape.finish([]).run([], threads)


def succeeds_in_a_child(action):
    if (pid := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(120)
            action()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


def test_every_job_runs_once_for_eight_callers_with_different_caps():
    def caller(number):
        threads = number % 4 + 1
        for jobs in range(400):
            assert workers_of(jobs % 40, threads, number * 5) <= set(range(threads))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(caller, range(8)))


def test_helpers_take_part_only_when_allowed_and_worthwhile():
    meet(4)
    assert workers_of(200, 2, 2000) <= {0, 1}
    assert workers_of(200, 4, 2000, work=100) == {0}


@forks
def test_while_the_team_is_busy_others_work_alone_and_a_child_gets_its_own():
    arrived = np.zeros(1, INT64)
    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(meet, 2, arrived, 3)
        try:
            while arrived[0] < 2 and not busy.done():
                os.sched_yield()
            assert workers_of(50, 4, 2000) == {0}
            assert succeeds_in_a_child(lambda: meet(3))
        finally:
            arrived[0] = 3
        busy.result()


@forks
def test_a_fork_waits_for_a_compile_and_the_child_can_compile(monkeypatch, tmp_path):
    def new_kernel(module):
        def nothing(lo: int, hi: int, thread: int) -> None:
            pass

        nothing.__module__, nothing.__qualname__ = module, module
        return kernel(nothing)

    compiling = threading.Event()
    monkeypatch.setattr(cache, "directory", lambda: tmp_path)
    monkeypatch.setattr(kernels._log, "info", lambda *_: compiling.set())
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(new_kernel("in_parent").load)
        assert compiling.wait(120)
        assert succeeds_in_a_child(new_kernel("in_child").load)
        assert loading.result()


def test_python_exits_cleanly_while_a_daemon_thread_is_running_kernels():
    program = """
import threading, numpy as np
from flowrt_kernels.simd.kernels.products.gemm import matmul, pack
from flowrt_kernels.simd.runtime.tape import Tape

tape, x, started = Tape(), np.ones((256, 256), "f4"), threading.Event()
recording = tape.finish([matmul(tape, tape.input(x.shape), pack(x))])

def work():
    while True:
        recording.run([x], 3)
        started.set()

threading.Thread(target=work, daemon=True).start()
started.wait()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, b"")

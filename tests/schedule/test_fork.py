import os
import re
from pathlib import Path

import pytest

import flowrt
import flowrt_kernels
from tests.schedule.processes import printed

forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")

IN_CHILD = """
import flowrt

def in_child(work):
    if not (child := os.fork()):
        signal.alarm(60)
        work()
        os._exit(0)
    return os.waitpid(child, 0)[1]
"""


@forks
def test_a_child_forked_in_another_threads_first_import_can_make_it():
    program = """
for module, work in {
    "scipy.special._basic": lambda: load("y = Erf(x)").run(None, {"x": x}),
    "dask.base": lambda: load(shards=2).run(None, {"x": x}),
    "flowrt.backends.wse.program": lambda: load(device="wse").run(None, {"x": x}),
}.items():
    inside, forking = threading.Event(), threading.Event()
    os.register_at_fork(before=forking.set)
    on_import(module, lambda: (inside.set(), forking.wait()))
    thread = threading.Thread(target=work)
    thread.start()
    inside.wait()
    print(in_child(work))
    thread.join()
"""
    assert printed(IN_CHILD + program) == ["0"] * 3


@forks
def test_a_child_forked_while_another_thread_loads_and_runs_can_do_both():
    program = """
def work():
    session, done = load("a = Softmax(x) y = Atan(a)", "float", shards=2), threading.Event()
    session.run_async(None, {"x": x.astype("f4")}, lambda *_: done.set())
    done.wait()

def busy():
    while not results[39:]:
        work()

results = []
work()
sys.setswitchinterval(1e-4)
threading.Thread(target=busy).start()
for _ in range(40):
    results.append(any(results) or in_child(work))
print(*set(results))
"""
    assert printed(IN_CHILD + program) == ["0"]


@forks
def test_a_child_forked_inside_a_cached_property_of_networkx_can_use_it():
    program = """
inside, forked = threading.Event(), threading.Event()

def pause(frame, event, argument):
    if event == "call" and frame.f_code.co_name == "in_degree":
        inside.set()
        forked.wait()

def work():
    return load().plan().graph.in_degree

thread = threading.Thread(target=lambda: (sys.setprofile(pause), work()))
thread.start()
print(inside.wait(60), in_child(work))
forked.set()
"""
    assert printed(IN_CHILD + program) == ["True", "0"]


@forks
def test_a_fork_waits_for_a_product_on_the_threads_of_blas():
    program = """
import time
session = load("t = Transpose(x) s = MatMul(x, t) p = MatMul(s, s) y = MatMul(p, x)", shards=1)
work, results = lambda: session.run(None, {"x": np.ones((300, 8))}), []

def busy():
    while not results[19:]:
        work()

work()
signal.alarm(120)
threading.Thread(target=busy).start()
for _ in range(20):
    time.sleep(0.002)
    results.append(in_child(work))
print(*set(results))
"""
    assert printed(IN_CHILD + program) == ["0"]


def test_fork_hooks_and_cached_properties_come_from_one_module():
    """`functools.cached_property` holds a lock in Python 3.11 that a child may never get."""
    banned = re.compile(r"register_at_fork|functools(\.| import .*)cached_property")
    folders = [Path(package.__file__).parent for package in (flowrt, flowrt_kernels)]
    files = [file for folder in folders for file in folder.rglob("*.py")]
    assert [file.name for file in files if banned.search(file.read_text())] == ["locks.py"]

import itertools
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl

import flowrt
from flowrt.backends.cpu import CpuBackend
from flowrt.device import backend
from flowrt.schedule import threads
from flowrt_kernels.interrupts import uninterrupted
from tests.schedule.processes import printed
from tests.support import assert_match, normal, options, parse

# An interrupt in a finalizer is reported and dropped by Python.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")

MIXED = """g (float[N,8] x) => (double[N,8] y) {
    a = Softmax(x)
    b = Cast<to = 11>(a)
    y = MatMul(b, w)
}"""


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def interrupt_at(moment, work):
    """Press Ctrl-C at one of the points where Python looks for signals. False if past the last."""
    count = itertools.count()

    def watch(frame, event, argument):
        # Python 3.14 alone can raise between taking any lock and entering its `with` block.
        if sys.version_info[:2] == (3, 14) and getattr(argument, "__name__", "") == "__enter__":
            return
        if event in ("call", "c_return") and next(count) == moment:
            signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(watch)
        work()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return next(count) > moment


@pytest.mark.parametrize(
    ("shards", "fresh", "step"),
    [(1, False, 1), (2, False, 3), (2, True, 47)],
    ids=["whole", "sharded", "loading"],
)
def test_ctrl_c_at_any_moment_leaves_the_process_as_it_was(shards, fresh, step):
    model, feeds = parse(MIXED, w=np.eye(8)), {"x": normal(4, 8)}
    chosen = options(shards=shards, num_threads=2)
    session = flowrt.InferenceSession(model, chosen)
    expected, errors = session.run(None, feeds), np.geterr()
    blas = threadpoolctl.ThreadpoolController().select(user_api="blas")

    def work():
        return (flowrt.InferenceSession(model, chosen) if fresh else session).run(None, feeds)

    with blas.limit(limits=2), ThreadPoolExecutor(1) as other_thread:
        counts, moment = blas.info(), 0
        while interrupt_at(moment, work):
            assert (blas.info(), threads._borrowed, np.geterr()) == (counts, {}, errors), moment
            assert_match(other_thread.submit(work).result(240), expected)
            moment += step
    assert moment > 20 * step


@pytest.mark.parametrize("failure", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("through_map", [False, True])
def test_no_shard_outlives_an_interrupt_or_a_siblings_failure(monkeypatch, failure, through_map):
    together, running, test_over = threading.Barrier(3, timeout=60), [], threading.Event()

    class Endless(CpuBackend):
        def compile(self, partition, weights):
            return self

        def run(self, inputs, context):
            running.append(None)
            try:
                if together.wait() == 0:
                    if failure is not KeyboardInterrupt:
                        raise failure
                    signal.raise_signal(signal.SIGINT)
                while not test_over.wait(0.01):
                    context.check_stopped()
            finally:
                running.pop()

    monkeypatch.setattr(backend, "_factories", {**backend._factories, "cpu": Endless})
    model, feeds = parse("g (float[N] x) => (float[N] y) { y = Sin(x) }"), {"x": normal(3)}
    session = flowrt.InferenceSession(model, options(shards=3, num_threads=3))
    try:
        with pytest.raises(failure):
            list(session.map([feeds])) if through_map else session.run(None, feeds)
        assert not running
    finally:
        test_over.set()


def test_signals_wait_for_uninterrupted_work_and_their_handlers_come_back():
    steps = []

    def work():
        uninterrupted(signal.raise_signal, signal.SIGINT)
        steps.append("finished")

    with pytest.raises(KeyboardInterrupt):
        uninterrupted(work)
    assert steps == ["finished"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_in_a_first_import_or_compile_spoils_no_later_one(tmp_path):
    program = """
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for module, work in {
        "llvmlite.binding.ffi": load,
        "networkx.classes.graph": lambda: load().plan().graph,
        "scipy.special._basic": lambda: load("y = Erf(x)").run(None, {"x": x}),
        "dask.base": lambda: load(shards=2).run(None, {"x": x}),
        "numba.core.types.abstract": lambda: load("y = Softmax(x)", "float").run(
            None, {"x": x.astype("f4")}
        ),
    }.items():
        on_import(module, lambda: signal.raise_signal(signal.SIGINT))
        try:
            work()
        except KeyboardInterrupt:
            print("interrupted", module in sys.modules)
        work()
    """
    assert printed(program, FLOWRT_CACHE=str(tmp_path)) == ["interrupted", "True"] * 5
    assert any(path.name.startswith("softmax") for path in tmp_path.iterdir())

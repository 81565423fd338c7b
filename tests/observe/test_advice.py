"""Advice and the roofline, for steps of chosen times on a machine of chosen limits."""

from dataclasses import replace

import pytest
from onnx import numpy_helper

from flowrt.observe.trace import Trace
from flowrt.observe.traces import advice, roofline
from flowrt.observe.traces.facts import noise_warning
from flowrt.observe.traces.machine import Machine, measure_machine
from tests.observe.models import MS, chain, layers, parsed, retimed, session_of, trace_of
from tests.support import normal

MACHINE = Machine("a processor", 4, 1, {"float32": 1e9, "int8": 4e9}, 1e8, 1e9)


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    monkeypatch.setattr(roofline, "measure_machine", lambda threads: MACHINE)
    monkeypatch.setattr(advice, "available_cores", lambda: 1)


def advice_for(model, gap=0.0, rows=2, worker="", **options):
    trace = retimed(trace_of(model, rows, runs=1, **options), gap=gap, worker=worker)
    return {each.title: each for each in trace.advice()}


def test_a_run_with_nothing_to_gain_gets_none():
    assert advice_for(layers(2)) == {}


def test_steps_in_numpy():
    [found] = advice_for(chain(["a", "b"])).values()
    assert (found.title, found.nodes) == ("2 steps in NumPy", ("a", "b"))
    assert "2 ms (100% of the nodes' time). Asinh: " in found.evidence
    assert found.seconds == pytest.approx(1.8e-3)
    assert "options.kernels" in advice_for(layers(1), kernels="numpy")["4 steps in NumPy"].option


def test_rewrites_that_are_off():
    assert "Rewrites are off" in advice_for(layers(1), optimize=False)


def test_idle_cores(monkeypatch):
    monkeypatch.setattr(advice, "available_cores", lambda: 4)
    found = advice_for(layers(2))["3 cores idle"]
    assert "options.num_threads = 4" in found.option
    assert 2e-3 < found.seconds < 3e-3
    assert advice_for(layers(2), num_threads=4) == {}


def test_idle_threads():
    found = advice_for(chain(["a", "b"]), num_threads=2, shards=1)["Idle threads"]
    assert (found.option, found.seconds) == ("Set options.shards = 2.", pytest.approx(1e-3))


def test_a_batch_that_could_not_be_split():
    model = parsed("""g (float[N,8] x) => (float[N,8] y) <int64 axis = {0}> {
        [mix] y = CumSum(x, axis)
    }""")
    assert "'mix'" in advice_for(model, num_threads=2)["The batch could not be split"].evidence
    assert "The batch could not be split" not in advice_for(model, rows=1, num_threads=2)


def test_transfers_and_waiting_workers():
    found = advice_for(layers(2), gap=1, stages=2, worker="tcp://127.0.0.1:{}")
    moves, overhead = found["1 transfer"], found["The tasks are small for their overhead"]
    assert moves.evidence == "They move 64 B. They take 1 ms, and the gaps between tasks 2 ms."
    assert (moves.option, moves.seconds) == ("Lower options.stages.", pytest.approx(3e-3))
    assert overhead.evidence == "No task runs for 3 ms of 8 ms."
    assert found["Workers wait for each other"].seconds == pytest.approx(2.5e-3)
    assert list(found)[-1] == "Workers wait for each other"


def test_precision():
    found = advice_for(layers(2, 128), rows=64)["Multiply in int8"]
    assert 'options.precision = "int8"' in found.option and "4.0 times as fast" in found.evidence
    assert (len(found.nodes), found.seconds) == (2, pytest.approx(1.5e-3))
    assert advice_for(layers(2, 128), precision="int8") == {}


def test_a_product_that_waits_for_its_weights_gains_by_their_size(monkeypatch):
    slow = replace(MACHINE, flops_per_second={"float32": 1e9, "int8": 1e9})
    monkeypatch.setattr(roofline, "measure_machine", lambda threads: slow)
    assert advice_for(layers(2, 128), rows=64) == {}
    assert advice_for(layers(2, 128), rows=1)["Multiply in int8"].seconds == pytest.approx(1.5e-3)


@pytest.mark.parametrize(
    ("slowdowns", "warning"), [((1, 1.05, 1.1), ""), ((1, 2, 3), "±25%"), ((1, 1), "2 runs cannot")]
)
def test_noise(slowdowns, warning):
    found = noise_warning(retimed(trace_of(layers(1), runs=1), slowdowns=slowdowns))
    assert warning in found and bool(found) == bool(warning)


@pytest.mark.parametrize(
    ("names", "warning"), [("abc", "steps' times spread by ±75%"), ("abcdef", "took 50% longer")]
)
def test_noise_that_slows_every_run_alike(names, warning):
    """In each run, another step is interrupted for 3 ms."""
    trace = retimed(trace_of(chain(names), runs=1), slowdowns=[1] * len(names))
    for number, run in enumerate(trace._runs):
        steps = run.tasks[0].steps
        steps[number] = steps[number]._replace(end_ns=steps[number].end_ns + 3 * MS)
    assert warning in noise_warning(Trace(trace._runs, trace.plan))


@pytest.mark.parametrize(
    ("op", "ms", "options", "bound"),
    [
        ("Linear", 10, {}, ("arithmetic", "float32", 2 * 128**3 / 1e9 / 0.01)),
        ("Int8Linear", 10, {"precision": "int8"}, ("memory", "int8", None)),
        ("Sin", 10, {}, ("memory", "float32", 8 * 128**2 / 1e8 / 0.01)),
        ("Sin", 1, {}, ("cache", "float32", 8 * 128**2 / 1e9 / 0.001)),
    ],
)
def test_each_step_is_held_to_what_bounds_it(op, ms, options, bound):
    trace = retimed(trace_of(layers(1, 128), 128, runs=1, **options), ms)
    [row] = [row for row in trace.node_times() if row.op == op]
    found = trace.roofline().bound(row)
    assert (found.limit, found.dtype) == bound[:2]
    assert found.share == pytest.approx(bound[2] or row.bytes / 1e8 / 0.01)


@pytest.mark.parametrize(("strict", "done"), [(True, {1}), (False, {1 / 4, 4 / 9})])
def test_winograds_method_is_held_to_the_arithmetic_that_it_does(strict, done):
    model = parsed("""g (float[1,64,28,28] x) => (float[1,64,28,28] y) {
        y = Conv <pads = [1, 1, 1, 1]> (x, w)
    }""")
    model.graph.initializer.append(numpy_helper.from_array(normal(64, 64, 3, 3), "w"))
    with session_of(model, strict_math=strict) as session:
        trace = retimed(session.profile({"x": normal(1, 64, 28, 28)}, 1), ms=100)
    [row] = trace.node_times()
    bound = trace.roofline().bound(row)
    assert row.flops == 2 * 64 * 64 * 9 * 28 * 28
    assert bound.flops / row.flops in done
    assert bound.share == pytest.approx(bound.flops / 1e9 / 0.1)


def test_another_machines_steps_are_not_held_to_this_ones_limits():
    trace = trace_of(layers(1), runs=1)
    assert retimed(trace, worker="tcp://127.0.0.1:1").roofline() is not None
    assert retimed(trace, worker="tcp://worker.invalid:1").roofline() is None


def test_the_machine_is_measured():
    """The limits are wide, and catch only a loop that the compiler has removed."""
    found = measure_machine(1)
    rates = [found.memory_bytes_per_second, found.cache_bytes_per_second]
    assert all(0 < rate < 5e12 for rate in [*rates, *found.flops_per_second.values()])
    assert {"float32", "int8"} <= found.flops_per_second.keys()

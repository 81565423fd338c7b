"""A back end's own tensors stay on its device, and it is synchronized, closed and given options."""

import copy
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import pytest

import flowrt
from flowrt.errors import EPFail, InvalidArgument
from flowrt.extend import Settings
from flowrt.testing import BackendSuite
from tests.device.opaque import Opaque, OpaqueProgram
from tests.models.test_spine import padded_text
from tests.support import assert_match, normal, options, parse, run

# x ─► first ─► soft (CPU) ─► last ─► y
#        └─────────────────────┘
SPLIT = """g (float[N,4] x) => (y, a, x, w) {
    [first] a = MatMul(x, w)  [soft] b = Softmax(a)  [last] y = Mul(a, b) }"""
FEEDS = {"x": normal(6, 4)}
CLOSED = ("close", None)


def split(**fields):
    return flowrt.InferenceSession(parse(SPLIT, w=normal(4, 4)), options(**fields))


def check(outputs):
    assert {type(output) for output in outputs} == {np.ndarray}
    assert_match(outputs, split(optimize=False).run(None, FEEDS))


def backend_of(session, kind="opaque"):
    return session._engine.backends[kind]


def devices(session):
    return [partition.device for partition in session._engine.usual.plan.partitions]


def moves(session, kind):
    return [entry for entry in backend_of(session, kind).log if entry[0] != "synchronize"]


class TestOpaque(BackendSuite):
    device = "opaque"


def test_transfers_move_only_what_crosses():
    session = split(device="opaque")
    assert devices(session) == ["opaque", "cpu:0", "opaque"]
    check(session.run(None, FEEDS))
    calls = sorted(call for call, _ in moves(session, "opaque"))
    assert calls == ["to_device"] * 2 + ["to_host"] * 2  # x and b; a and y


@pytest.mark.parametrize("fields", [{}, {"shards": 3}, {"scheduler": "synchronous"}])
def test_every_way_to_run_gives_arrays(fields):
    session = split(device="opaque", **fields)
    check(session.run(None, FEEDS))
    check(next(session.map([FEEDS])))
    names = ["b", "a", "y"]
    assert_match(session.run(names, FEEDS), split().run(names, FEEDS))
    assert_match([session.map_blocks(FEEDS, ["y"])["y"].compute()], split().run(["y"], FEEDS))


def test_shards_run_on_the_device():
    model = parse("g (float[N,4] x) => (y) { a = Neg(x) b = Softmax(a) y = Mul(a, b) }")
    session = flowrt.InferenceSession(model, options(device="opaque", shards=3))
    assert_match(session.run(None, FEEDS), run(model, FEEDS))
    assert moves(session, "opaque").count(("to_device", "opaque")) == 6


def test_delayed_tasks_hold_only_arrays():
    outputs = split(device="opaque").delayed(FEEDS)
    check(dask.compute(*outputs.values()))
    graph = dict(outputs["y"].dask)
    keys = [key for key in graph if key.startswith(("partition", "transfer"))]
    results = dask.get(graph, keys)
    assert {type(value) for result in results for value in result.values()} == {np.ndarray}


def test_a_cluster_moves_only_arrays(two_workers):
    fields = {"device": "opaque", "placement": {"soft": "cpu:1"}}
    with split(scheduler=two_workers.client, **fields) as session:
        check(session.run(None, FEEDS))
        assert "opaque" in {step.device for step in session.profile(FEEDS, 1).node_times()}


@pytest.mark.parametrize(("kind", "direct"), [("opaque", False), ("linked", True)])
def test_two_devices_of_one_back_end(kind, direct):
    session = split(placement={"first": f"{kind}:0", "last": f"{kind}:1"})
    check(session.run(None, FEEDS))
    assert (("copy_to", f"{kind}:1") in moves(session, kind)) == direct


def test_two_back_ends_meet_on_the_host():
    session = split(placement={"first": "linked", "last": "opaque"})
    check(session.run(None, FEEDS))
    assert {call for call, _ in moves(session, "linked")} == {"to_device", "to_host"}


@pytest.mark.parametrize("taken", ["make", "choose", "pick", "m*e", "*"])
def test_sequences_and_captures_cross(taken):
    model = parse("""g (float[N,4] x, bool c) => (s, y) {
        [more] a = Neg(x)  [make] s = SequenceConstruct(a, x)
        [choose] t = If(c) <then_branch = yes () => (p) { p = SequenceInsert(s, a) },
                            else_branch = no () => (q) { q = SequenceErase(s) }>
        [pick] y = ConcatFromSequence<axis=0>(t) }""")
    feeds = FEEDS | {"c": np.array(True)}
    assert_match(run(model, feeds, placement={taken: "opaque"}), run(model, feeds))


def test_a_trace_waits_for_each_task_and_knows_what_moved():
    session = split(device="opaque")
    session.run(None, FEEDS)
    log = backend_of(session).log
    untraced = log.count(("synchronize", "opaque"))
    log.clear()
    _, timeline = session._timed_run(None, FEEDS, session._plain_run)
    assert log.count(("synchronize", "opaque")) == untraced + 4  # 2 partitions, 2 moves to it
    steps = [step for task in timeline.tasks for step in task.steps if step.node.op == "Transfer"]
    assert [step.outputs[0].shape for step in steps] == [(6, 4)] * 4


@pytest.mark.minilm
def test_minilm_is_split_with_the_cpu(model_path):
    path, feeds = model_path("minilm"), padded_text(3, 37)
    session = flowrt.InferenceSession(path, options(placement={"*/layer.[13]/*": "opaque"}))
    assert devices(session).count("opaque") >= 2
    assert devices(session).count("cpu:0") >= 3
    outputs = session.run(None, feeds)
    assert type(outputs[0]) is np.ndarray
    assert_match(outputs, run(path, feeds))


def test_faults_of_a_back_end_are_named(monkeypatch):
    monkeypatch.setattr(Opaque, "to_host", lambda self, tensor: tensor)
    with pytest.raises(EPFail, match="opaque gave a Tensor where the host needs"):
        split(device="opaque").run(None, FEEDS)
    monkeypatch.setattr(Opaque, "to_device", lambda *_: 1 / 0)
    with pytest.raises(EPFail, match="to_device failed on opaque: ZeroDivisionError"):
        split(device="opaque").run(None, FEEDS)
    monkeypatch.delattr(Opaque, "to_host")
    with pytest.raises(EPFail, match="both to_device and to_host"):
        split(device="opaque")


def test_closing_and_changing_providers_close_the_back_end_once():
    session = flowrt.InferenceSession(parse(SPLIT, w=normal(4, 4)), None, "OpaqueExecutionProvider")
    first = backend_of(session)
    session.run(None, FEEDS)
    session.set_providers(["OpaqueExecutionProvider"])
    second, plan = backend_of(session), session.plan()
    assert (first.log.count(CLOSED), second.log.count(CLOSED)) == (1, 0)
    session.close()
    session.close()
    assert (first.log.count(CLOSED), second.log.count(CLOSED)) == (1, 1)
    assert plan.graph.nodes["first"]["device"] == "opaque"


@pytest.mark.parametrize("scheduler", ["threads", "synchronous"])
def test_a_failed_run_does_not_delay_closing(scheduler):
    model = parse("g (float[3] x, int64[1] i) => (y) { y = Gather(x, i) }")
    session = flowrt.InferenceSession(model, options(device="opaque", scheduler=scheduler))
    log = backend_of(session).log
    gc.disable()
    try:
        with pytest.raises(InvalidArgument):
            session.run(None, {"x": normal(3), "i": np.array([7])})
        session.close()
        assert log[-1] == CLOSED
    finally:
        gc.enable()


def test_a_copy_of_a_session_keeps_the_back_end_open():
    session = split(device="opaque")
    twin, log = copy.copy(session), backend_of(session).log
    session.close()
    check(twin.run(None, FEEDS))
    twin.close()
    assert log[-1] == CLOSED


def test_a_run_under_way_finishes_before_closing(monkeypatch):
    began, closed, unwrap = threading.Event(), threading.Event(), OpaqueProgram.unwrap

    def wait_for_close(self, tensor):
        began.set()
        assert closed.wait(60)
        return unwrap(self, tensor)

    monkeypatch.setattr(OpaqueProgram, "unwrap", wait_for_close)
    session = split(device="opaque")
    log = backend_of(session).log
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(session.run, None, FEEDS)
        assert began.wait(60)
        session.close()
        closed.set()
        check(running.result())
    assert log[-1] == CLOSED


def test_options_come_from_the_session_and_from_the_provider():
    given = options(backend_options={"opaque": {"label": "a", "speed": 1}})
    model, provider = parse(SPLIT, w=normal(4, 4)), "OpaqueExecutionProvider"
    session = flowrt.InferenceSession(model, given, [(provider, {"speed": 2})])
    assert backend_of(session).options == {"label": "a", "speed": "2"}
    assert flowrt.get_available_providers()[-1] == provider
    with pytest.raises(InvalidArgument, match="'opaque' has no option 'sped'; it has label, speed"):
        session.set_providers([provider], [{"sped": 2}])
    check(session.run(None, FEEDS))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"cpu": {"a": 1}}, "no option 'a'; it has none"),
        ({"absent": {}}, "unknown device 'absent'"),
        ({"opaque:1": {}}, "without ':'"),
        ({"label": "a"}, "to a dict"),
        ({"wse": {"wafer_dtype": "int8"}}, "wafer_dtype must be"),
        ({"wse": {"fabric": "absent.toml"}}, "absent.toml"),
    ],
)
def test_bad_options_are_refused(given, message):
    with pytest.raises(flowrt.errors.FlowrtError, match=message):
        split(device="wse", backend_options=given)


def test_the_wafers_options_have_three_spellings():
    model, provider = parse(SPLIT, w=normal(4, 4)), "WSEExecutionProvider"
    half = {"wafer_dtype": "float16"}

    def result(providers=None, **fields):
        chosen = options(device="wse3", placement={"first": "wse3"}, **fields)
        return flowrt.InferenceSession(model, chosen, providers).run(["a"], FEEDS)[0].tolist()

    assert result(**half) == result(backend_options={"wse3": half}) == result([(provider, half)])
    assert result(**half) != result()
    assert Settings(**half).wafer_dtype == "float16"


class Negating:
    """The manual's back end as first released, with none of the optional methods."""

    def __init__(self, settings): ...

    def refuses(self, graph, node):
        return None if node.op == "Neg" else "it only negates"

    def cost(self, graph, node, sizes):
        return 1e-6

    def compile(self, partition, weights):
        return NegatingProgram(partition.graph, weights)


class NegatingProgram:
    def __init__(self, graph, weights):
        self.graph = graph
        self.constants = {name: weights.array(w) for name, w in graph.constants.items()}

    def run(self, inputs, context):
        values = self.constants | dict(zip(self.graph.inputs, inputs))  # noqa: B905
        for node in self.graph.ordered():
            context.check_stopped()
            values[node.outputs[0]] = -values[node.inputs[0]]
        return [values[name] for name in self.graph.outputs]


@pytest.mark.parametrize("x", [normal(3), np.array(2, np.float32)])
def test_a_back_end_without_the_optional_methods_works(x):
    flowrt.register_backend("negating", Negating)
    model = parse("g (float x) => (y) { a = Neg(x) b = Exp(a) y = Neg(b) }")
    with flowrt.InferenceSession(model, options(device="negating")) as session:
        assert devices(session) == ["negating", "cpu:0", "negating"]
        assert_match(session.run(None, {"x": x}), [np.asarray(-np.exp(-x))])
        session.profile({"x": x}, 1)

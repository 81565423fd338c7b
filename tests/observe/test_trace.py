import csv
import json
from pathlib import Path

import pytest
from onnx import helper

import flowrt
from flowrt.backends.cpu import CpuBackend
from flowrt.device import backend
from flowrt.observe.trace import Trace
from flowrt.observe.traces import trace_file
from flowrt.schedule.timeline import StepEvent, TaskEvent, Timeline
from flowrt_kernels.specs import spec_of
from tests.observe.models import AWKWARD_NAMES, chain, layers, model_of, session_of, trace_of
from tests.support import normal

MS = 1_000_000


@pytest.fixture
def events_of(tmp_path):
    def saved(trace, category=None):
        trace.save(tmp_path / "trace.json")
        events = json.loads((tmp_path / "trace.json").read_text())
        return [event for event in events if category in (None, event["cat"])]

    return saved


def staged_trace(spans, workers=("", ""), slowdowns=(1,)):
    """A run of 20 ms, whose one task lasts from 2 to 18. Every tensor is 64 bytes.

           /-- /m/left --\\
    /top --               -- /m/join
           \\-- /m/right -/
    """
    nodes = [
        helper.make_node("Sin", ["x"], ["a"], "/top"),
        helper.make_node("Sin", ["a"], ["b"], "/m/left"),
        helper.make_node("Cos", ["a"], ["c"], "/m/right"),
        helper.make_node("Add", ["b", "c"], ["y"], "/m/join"),
    ]
    plan = session_of(model_of(nodes, ["y"])).plan({"x": (2, 8)})
    named, spec = {node.name: node for node in plan._tasks.graph}, spec_of(normal(2, 8))

    def run(number, slowdown):
        def at(ms):
            return 1000 * MS * number + ms * slowdown * MS

        steps = [
            StepEvent(named[name], at(start), at(end), [spec] * len(named[name].inputs), [spec])
            for name, (start, end) in spans.items()
        ]
        task = TaskEvent("partition0", "cpu:0", at(2), at(18), 7, steps, workers[number % 2])
        return Timeline(at(0), at(20), tasks=[task])

    return Trace([run(*pair) for pair in enumerate(slowdowns)], plan)


SPANS = {"/top": (2, 3), "/m/left": (3, 5), "/m/right": (5, 11), "/m/join": (14, 17)}


def test_the_summary_of_known_times():
    summary = staged_trace(SPANS).summary()
    assert summary["critical_path"] == ["/top", "/m/right", "/m/join"]
    wanted = {
        "seconds": 0.020,
        "node_seconds": 0.012,
        "scheduling_seconds": 0.004,
        "between_nodes_seconds": 0.004,
        "critical_path_seconds": 0.010,
        "parallelism": 1.2,
        "peak_tensor_bytes": 3 * 64,
    }
    assert {key: summary[key] for key in wanted} == pytest.approx(wanted)


def test_the_tables_of_known_times():
    trace = staged_trace(SPANS, slowdowns=(1, 2, 3))
    slowest = trace.node_times()[0]
    assert (slowest.name, slowest.flops, slowest.bytes) == ("/m/right", 16, 128)
    assert (slowest.seconds, slowest.share, slowest.spread) == pytest.approx((0.012, 0.5, 0.25))
    assert slowest.gflops_per_second == pytest.approx(16 / 0.012 / 1e9)
    operators = {row.name: (row.nodes, row.share) for row in trace.operator_times()}
    assert operators == {"Cos": (1, 0.5), "Sin": (2, 0.25), "Add": (1, 0.25)}
    [scope] = trace.scope_times()
    assert (scope.name, scope.nodes, scope.seconds) == ("/m", 3, pytest.approx(0.022))


def test_events_keep_onnxruntimes_schema(events_of):
    events = events_of(trace_of(layers(2), runs=1, stages=2))
    for event in events:
        assert event.keys() == {"cat", "pid", "tid", "dur", "ts", "ph", "name", "args"}
        assert event["ph"] == "X"
        assert all(type(event[key]) is int for key in ("pid", "tid", "dur", "ts"))
    named = {event["name"]: event for event in events}
    fused = named["/net/layer.0/dense/MatMul_kernel_time"]["args"]
    assert fused["origins"] == [f"/net/layer.0/{n}" for n in ("dense/MatMul", "dense/Add", "Relu")]
    assert (fused["activation_size"], fused["parameter_size"]) == ("64", "288")
    assert (fused["provider"], fused["output_type_shape"]) == (
        "CPUExecutionProvider",
        [{"float": [2, 8]}],
    )
    tasks = [event["name"] for event in events if event["cat"] == "Task"]
    assert tasks == ["partition0", "transfer0", "partition1"]
    assert "Transfer" in [event["args"].get("op_name") for event in events]
    whole = named["model_run"]
    assert all(0 <= e["ts"] - whole["ts"] <= whole["dur"] - e["dur"] for e in events)


def test_each_worker_is_a_named_process(events_of):
    trace = staged_trace(SPANS, workers=("one", "two"), slowdowns=(1, 1))
    names = {event["pid"]: event["args"]["name"] for event in events_of(trace, "Metadata")}
    assert [names[task["pid"]] for task in events_of(trace, "Task")] == ["worker one", "worker two"]


def test_modelled_time_has_a_track_of_its_own(events_of):
    trace = trace_of(layers(2), runs=1, placement={"*": "wse"})
    modelled, nodes = events_of(trace, "Modelled"), events_of(trace, "Node")
    [floorplan] = trace.plan.floorplans.values()
    total = sum(float(event["args"]["modelled_seconds"]) for event in modelled)
    assert total == pytest.approx(sum(span.duration for span in floorplan.spans()))
    assert total > 0
    assert {event["pid"] for event in modelled}.isdisjoint(event["pid"] for event in nodes)
    assert "WSEExecutionProvider" in {event["args"]["provider"] for event in nodes}


def test_a_sharded_step_counts_once_with_all_its_rows():
    trace = trace_of(layers(1), rows=4, shards=2, num_threads=2)
    assert trace.summary()["sharding"]["count"] == 2
    assert {row.op: row.flops for row in trace.node_times()} == {"Linear": 512, "Sin": 32}
    assert trace.summary()["parallelism"] == pytest.approx(2)


def test_a_full_trace_keeps_whole_runs_and_says_so(monkeypatch, tmp_path):
    monkeypatch.setattr(trace_file, "MOST_EVENTS", 10)
    session = session_of(layers(1), enable_profiling=True, profile_file_prefix=str(tmp_path / "p"))
    for _ in range(7):
        session.run(None, {"x": normal(2, 8)})
    assert len(session._profiler._runs) == 2
    with pytest.warns(UserWarning, match="first 2 runs, and leaves out 5"):
        events = json.loads(Path(session.end_profiling()).read_text())
    assert [event["name"] for event in events].count("model_run") == 2


class Silent(CpuBackend):
    def compile(self, partition, weights):
        self.program = super().compile(partition, weights)
        return self

    def run(self, inputs, context):
        return self.program.run(inputs, backend.RunContext())


def test_a_back_end_that_times_nothing_is_one_step(monkeypatch):
    monkeypatch.setattr(backend, "_factories", dict(backend._factories))
    flowrt.register_backend("silent", Silent)
    trace = trace_of(layers(2), placement={"*": "silent"})
    assert sorted(row.op for row in trace.node_times()) == ["Partition", "Transfer", "Transfer"]
    assert trace.summary()["critical_path"][1] == "partition0"


def test_names_stay_text_in_files(tmp_path, events_of):
    trace = trace_of(chain(AWKWARD_NAMES))
    assert {event["args"]["origins"][0] for event in events_of(trace, "Node")} == {*AWKWARD_NAMES}
    trace.save_table(tmp_path / "t.csv")
    with (tmp_path / "t.csv").open(encoding="utf-8-sig", newline="") as file:
        names = [row["name"] for row in csv.DictReader(file)]
    assert len(names) == len(AWKWARD_NAMES)
    assert {"'=1+1", 'say "hi"', "two\\nlines", "名前 🙂 é"} <= set(names)

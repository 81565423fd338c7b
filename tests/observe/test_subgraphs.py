"""A profile looks inside If and Loop, and counts no time twice."""

import json

import pytest

from flowrt.observe.traces.baseline import Baseline, SavedNode, compare_nodes, read_baseline
from flowrt.observe.traces.nesting import end_to_end, own_times
from flowrt.schedule.timeline import TaskEvent
from flowrt_kernels.specs import spec_of
from tests.observe.models import control_flow, session_of, trace_of
from tests.support import normal


@pytest.fixture(scope="module")
def trace():
    return trace_of(control_flow(), runs=1)


def test_each_inner_step_has_a_row_with_all_its_calls(trace):
    rows = {row.name: row for row in trace.node_times()}
    found = {
        name: (rows[name].parent, rows[name].calls) for name in ("choose", "repeat", "/cell/Atan")
    }
    assert found == {"choose": ("", 1), "repeat": ("choose", 1), "/cell/Atan": ("repeat", 5)}
    assert (rows["/cell/Atan"].flops, rows["/cell/Atan"].bytes) == (5 * 16, 5 * 128)
    assert (rows["choose"].flops, rows["/cell/Softmax"].kernel) == (0, "vector")
    assert "never" not in rows
    assert not rows["choose"].kernel_reason and not rows["repeat"].kernel_reason
    assert {row.name: row.nodes for row in trace.scope_times()} == {"/cell": 2}


def test_the_rows_add_up_to_the_outer_steps(trace):
    [task] = trace._runs[0].tasks
    outer = sum(step.end_ns - step.start_ns for step in task.steps if not step.parent)
    assert sum(row.seconds for row in trace.node_times()) == pytest.approx(outer / 1e9)
    assert trace.summary()["parallelism"] == pytest.approx(1)


def test_a_loops_calls_are_laid_end_to_end():
    graph = session_of(control_flow())._engine.model.graph
    loop = next(iter(graph.producer("y").subgraphs["then_branch"]))
    first, second = (loop.subgraphs["body"].producer(value) for value in "sw")
    task = TaskEvent("partition0", "cpu:0", 0)
    for start, rows in ((10, 1), (30, 2)):
        specs = [spec_of(normal(rows, 8))]
        task.step(first, start, start + 5, specs, specs)
        task.step(second, start + 6, start + 9, specs, specs)
    task.step(loop, 8, 50, [], [])
    steps = end_to_end(task.steps)
    assert [(step.start_ns, step.end_ns) for step in steps] == [(8, 18), (18, 24), (8, 50)]
    assert own_times(steps) == [10, 6, 26]
    assert steps[1].work.flops == 8 + 16


def test_a_saved_trace_nests_and_reads_back_as_own_times(trace, tmp_path):
    trace.save(tmp_path / "t.json")
    events = {e["name"]: e for e in json.loads((tmp_path / "t.json").read_text())}
    inner, outer = events["/cell/Atan_kernel_time"], events["repeat_kernel_time"]
    assert (inner["args"]["parent"], inner["args"]["calls"]) == ("repeat", "5")
    assert outer["ts"] <= inner["ts"] <= inner["ts"] + inner["dur"] <= outer["ts"] + outer["dur"]
    saved = {node.name: node.seconds for node in read_baseline(tmp_path / "t.json").nodes}
    assert saved == pytest.approx({r.name: r.seconds for r in trace.node_times()}, abs=4e-6)


def test_a_trace_that_timed_the_if_whole_is_compared_with_all_of_it(trace):
    old = Baseline("flowrt", 1, [SavedNode("choose", "If", 1, ("choose",))])
    [change] = [c for c in compare_nodes(trace.node_times(), old) if c.other_seconds]
    inside = [row for row in trace.node_times() if row.parent or row.name == "choose"]
    assert change.seconds == pytest.approx(sum(row.seconds for row in inside))


def test_the_picture_opens_the_subgraphs(trace, tmp_path):
    trace.plan.draw(tmp_path / "plan.dot", trace)
    source = (tmp_path / "plan.dot").read_text(encoding="utf-8")
    assert all(name in source for name in ("then_branch", "else_branch", "/cell/Atan"))
    assert "/cell/Atan" not in trace.plan.graph

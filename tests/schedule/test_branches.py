import networkx as nx
import numpy as np
import pytest

import flowrt
from tests.support import assert_match, normal, options, parse, run

# Doubles have no vector kernels, so NumPy computes these on one thread.
TOWERS = """g (double[1,S] x) => (double[1,S] y) {
    [top] t = Neg(x)
    [left1] a = Sin(t)
    [left2] b = Cos(a)
    [right1] c = Cos(t)
    [right2] d = Sin(c)
    [bottom] y = Add(b, d)
}"""


def partitions(session, shape):
    found = {}
    for name, node in session.plan({"x": shape}).graph.nodes.items():
        found.setdefault(node["partition"], []).append(name)
    return list(found.values())


def towers(size, **fields):
    return flowrt.InferenceSession(parse(TOWERS.replace("S]", f"{size}]")), options(**fields))


@pytest.mark.parametrize("size", [2**20, "S"])
def test_heavy_branches_become_tasks_that_run_executes(size):
    session, x = towers(size, num_threads=2, shards=1), normal(1, 2**20).astype(np.float64)
    assert partitions(session, x.shape) == [
        *(["top"], ["left1", "left2"], ["right1", "right2"], ["bottom"])
    ]
    assert "branch 2 of 2" in session.plan({"x": x}).graph.nodes["right1"]["reason"]
    results, timeline = session._timed_run(None, {"x": x}, session._plain_run)
    assert_match(results, [np.cos(np.sin(-x)) + np.sin(np.cos(-x))])
    assert sorted(task.name for task in timeline.tasks) == [f"partition{i}" for i in range(4)]


@pytest.mark.parametrize(
    ("size", "fields"),
    [(100, {}), (2**20, {"num_threads": 1}), (2**20, {"scheduler": "synchronous"})],
)
def test_branches_stay_together_where_they_would_not_pay(size, fields):
    session = towers("S", **{"num_threads": 2, "shards": 1, **fields})
    assert len(partitions(session, (1, size))) == 1


@pytest.mark.parametrize("seed", range(12))
def test_branches_of_any_graph_form_a_dag_and_give_the_same_answer(seed, monkeypatch):
    monkeypatch.setattr("flowrt.schedule.local.runner.TASK_SECONDS", 1e-9)
    rng = np.random.default_rng(seed)
    lines = [
        f"v{i} = {rng.choice(['Sub', 'Max'])}(v{rng.integers(i)}, v{rng.integers(i)})"
        for i in range(1, 15)
    ]
    outputs = ", ".join(f"double[N,9] v{i}" for i in range(8, 15))
    model = parse(f"g (double[N,9] v0) => ({outputs}) {{ {chr(10).join(lines)} }}")
    feeds = {"v0": normal(2000, 9).astype(np.float64)}
    session = flowrt.InferenceSession(model, options(num_threads=3, shards=1, stages=1 + seed % 2))
    graph = session.plan(feeds).graph
    tasks = nx.DiGraph([tuple(graph.nodes[end]["partition"] for end in e) for e in graph.edges])
    tasks.remove_edges_from(list(nx.selfloop_edges(tasks)))
    assert nx.is_directed_acyclic_graph(tasks)
    assert any("side by side" in node["reason"] for node in graph.nodes.values())
    assert_match(session.run(None, feeds), run(model, feeds, num_threads=1))

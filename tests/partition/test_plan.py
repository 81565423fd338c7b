import networkx as nx
import numpy as np
import pytest

import flowrt
from flowrt import errors
from flowrt.backends.cpu import CpuBackend
from flowrt.device import backend
from tests.support import assert_match, normal, options, parse, run

DIAMOND = """g (float[N,8] x) => (float[N,8] y) {
    [top] a = Tanh(x)
    [left] b = Sin(a)
    [right] c = Cos(a)
    [bottom] y = Add(b, c)
}"""


def layers(count):
    body = "\n".join(
        f"[mm{i}] p{i} = MatMul(v{i}, w{i})\n[act{i}] v{i + 1} = Tanh(p{i})" for i in range(count)
    )
    weights = {f"w{i}": normal(128, 128, seed=i) / 12 for i in range(count)}
    return parse(f"g (float[N,128] v0) => (float[N,128] v{count}) {{ {body} }}", **weights)


def plan_of(model, feeds=None, **fields):
    return flowrt.InferenceSession(model, options(**fields)).plan(feeds)


def devices(graph):
    return {name: node["device"] for name, node in graph.nodes.items() if node["op"] != "Transfer"}


def check_structure(graph):
    assert nx.is_directed_acyclic_graph(graph)
    tasks = nx.DiGraph()
    for source, target in graph.edges:
        before, after = graph.nodes[source], graph.nodes[target]
        if before["device"] != after["device"]:
            assert (after["op"], after["source"]) == ("Transfer", before["device"])
        if before["partition"] != after["partition"]:
            tasks.add_edge(before["partition"], after["partition"])
    assert nx.is_directed_acyclic_graph(tasks)
    assert all(node["reason"] for node in graph.nodes.values())


def test_stages_are_balanced_and_joined_by_transfers():
    plan = plan_of(layers(6), {"v0": (5, 128)}, stages=3)
    check_structure(plan.graph)
    assert devices(plan.graph) == {
        f"{kind}{i}": f"cpu:{i // 2}" for i in range(6) for kind in ("mm", "act")
    }
    assert [move["bytes"] for move in plan.summary()["transfers"]] == [5 * 128 * 4] * 2


def test_more_stages_than_nodes_gives_one_node_each():
    assert len(set(devices(plan_of(parse(DIAMOND), stages=9).graph).values())) == 4


def test_a_device_left_and_reentered_gets_two_partitions():
    """top -> left (cpu:1) -> bottom, and top -> right -> bottom."""
    plan = plan_of(parse(DIAMOND), placement={"l*": "cpu:1"})
    check_structure(plan.graph)
    assert [part["device"] for part in plan.summary()["partitions"]] == ["cpu:0", "cpu:1", "cpu:0"]
    assert "'l*'" in plan.graph.nodes["left"]["reason"]


def test_a_value_moves_once_to_each_device():
    plan = plan_of(parse(DIAMOND), placement={"*": "cpu:1", "top": "cpu"})
    assert [move["value"] for move in plan.summary()["transfers"]] == ["a"]


@pytest.mark.parametrize("seed", range(25))
def test_any_placement_forms_a_dag_and_gives_the_same_answer(seed):
    rng = np.random.default_rng(seed)
    lines = [
        f"[n{i}] v{i} = {rng.choice(['Sub', 'Max'])}(v{rng.integers(i)}, v{rng.integers(i)})"
        for i in range(1, 15)
    ]
    outputs = ", ".join(f"float[N,70] v{i}" for i in range(10, 15))
    model = parse(f"g (float[N,70] v0) => ({outputs}) {{ {chr(10).join(lines)} }}")
    placement = {f"n{i}": f"cpu:{rng.integers(3)}" for i in range(1, 15)}
    feeds = {"v0": normal(2, 70)}
    check_structure(plan_of(model, placement=placement).graph)
    assert_match(run(model, feeds, placement=placement), run(model, feeds, optimize=False))


@pytest.mark.parametrize(
    ("placement", "message"),
    [
        ({"middle": "cpu:1"}, "'middle' matches no node.*'top'"),
        ({"top": "cpu:one"}, "'cpu' or 'cpu:N'"),
        ({"top": "tpu"}, "unknown device 'tpu'"),
    ],
)
def test_a_bad_placement_is_refused(placement, message):
    with pytest.raises(errors.InvalidArgument, match=message):
        plan_of(parse(DIAMOND), placement=placement)


def test_a_plan_states_the_sizes_that_it_assumed():
    assert plan_of(parse(DIAMOND)).assumed == {"N": 1}
    given = plan_of(parse(DIAMOND), {"x": normal(6, 8)})
    assert (given.assumed, given.sizes) == ({}, {"N": 6})
    with pytest.raises(errors.InvalidArgument, match="size 8 on axis 1"):
        plan_of(parse(DIAMOND), {"x": (6, 9)})


class Picky(CpuBackend):
    def refuses(self, graph, node):
        return "no such unit" if node.op in ("Cos", "Gelu") else None


@pytest.fixture
def picky(monkeypatch):
    monkeypatch.setattr(backend, "_factories", dict(backend._factories))
    flowrt.register_backend("picky", Picky)


def test_a_registered_back_end_gets_what_it_accepts(picky):
    model, feeds = parse(DIAMOND), {"x": normal(3, 8)}
    graph = plan_of(model, placement={"*": "picky"}).graph
    check_structure(graph)
    assert devices(graph) == {"top": "picky", "left": "picky", "right": "cpu:0", "bottom": "picky"}
    assert "no such unit" in graph.nodes["right"]["reason"]
    assert [node["op"] for node in graph.nodes.values()].count("Transfer") == 4
    assert_match(run(model, feeds, device="picky"), run(model, feeds))


def test_a_refused_portable_node_is_expanded(picky):
    model, feeds = parse("g (float[9] x) => (float[9] y) { y = Gelu(x) }", 20), {"x": normal(9)}
    graph = plan_of(model, placement={"*": "picky"}).graph
    assert set(devices(graph).values()) == {"picky"}
    assert "Erf" in [node["op"] for node in graph.nodes.values()]
    assert_match(run(model, feeds, device="picky"), run(model, feeds))

"""The cluster's decisions that need no processes."""

import ast
import asyncio
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import flowrt
from flowrt.schedule.cluster.clocks import Clocks
from flowrt.schedule.cluster.workers import WorkerInfo, assign_devices
from flowrt.schedule.local.runner import LocalRunner
from flowrt.schedule.timeline import TaskEvent
from tests.support import normal, options, parse


def assigned(held, room=1000):
    workers = [WorkerInfo(str(i), 1, room, set(devices)) for i, devices in enumerate(held)]
    assign_devices(workers, {"a": 50, "b": 50})
    return ["".join(sorted(worker.devices)) for worker in workers]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (["", ""], ["a", "b"]),
        (["", "", "", ""], ["a", "b", "a", "b"]),
        (["b", ""], ["b", "a"]),
        (["b"], ["ab"]),
        (["ab", ""], ["b", "a"]),
        (["a", "a"], ["a", "b"]),
    ],
)
def test_devices_are_assigned_evenly_and_seldom_move(before, after):
    assert assigned(before) == after


def test_a_worker_takes_two_devices_only_if_they_fit():
    assert assigned(["b"], room=99) == ["b"]


def test_a_worker_is_avoided_for_longer_each_time_and_forgiven_at_once(monkeypatch):
    monkeypatch.setattr("flowrt.schedule.cluster.workers.time", SimpleNamespace(monotonic=int))
    worker, penalties = WorkerInfo("w", 1), []
    for slow in [True] * 5 + [False, True]:
        worker.record(slow)
        penalties.append(worker.avoided_until)
    assert penalties == [0, 2, 6, 10, 10, 0, 0]


@pytest.mark.parametrize("ahead", [0, 10**15])
def test_another_machines_clock_is_moved_to_ours(ahead):
    async def ask(*_):
        return time.perf_counter_ns() + ahead

    clocks, start = Clocks(SimpleNamespace(ask=ask)), time.perf_counter_ns()
    event = asyncio.run(clocks.shifted(TaskEvent("t", "cpu:0", ahead, worker="w")))
    assert abs(event.start_ns) <= (time.perf_counter_ns() - start if ahead else 0)


@pytest.mark.parametrize(("limit", "together"), [(10**9, True), (500_000, False), (1, False)])
def test_stages_split_cheap_tables_that_would_not_fit_one_worker(monkeypatch, limit, together):
    products = "\n".join(f"v{i + 1} = MatMul(v{i}, w)" for i in range(40))
    text = f"""g (int64[N] i) => (float[N,100] v40) {{
        [first] a = Gather(s, i)  [second] b = Gather(t, i)  v0 = Add(a, b)  {products} }}"""
    model = parse(text, s=normal(1000, 100), t=normal(1000, 100, seed=1), w=normal(100, 100))
    monkeypatch.setattr(LocalRunner, "weight_limit", lambda self: limit)
    placements = flowrt.InferenceSession(model, options(stages=2))._engine.usual.plan.placements
    devices = {node.name: placement.device for node, placement in placements.items()}
    assert (devices["first"] == devices["second"]) == together


def test_no_private_name_of_dask_no_actor_and_no_change_to_the_scheduler():
    root = Path(flowrt.__file__).parent
    files = [*(root / "schedule" / "cluster").glob("*.py"), root / "schedule" / "threads.py"]
    files += [root / "api" / f"{name}.py" for name in ("blocks", "lazy", "serialized_model")]
    banned = {"actor", "actors", "run_on_scheduler", "register_plugin"}
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                names = [node.attr]
            elif isinstance(node, ast.keyword):
                names = [node.arg or ""]
            elif isinstance(node, ast.ImportFrom) and node.module.startswith(("dask", "distrib")):
                names = [*node.module.split("."), *(alias.name for alias in node.names)]
            else:
                continue
            for name in names:
                private = name[:1] == "_" and name[-2:] != "__" and name != "_replace"
                assert not private, f"{file.name}:{node.lineno} uses {name}"
                assert name not in banned, f"{file.name}:{node.lineno} uses {name}"

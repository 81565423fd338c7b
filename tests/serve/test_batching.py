"""Which requests merge, and that merging changes no answer."""

import asyncio
import json
import logging

import numpy as np
import pytest

import flowrt
from flowrt.errors import ClusterUnavailable
from flowrt.serve import Limits, ModelEntry
from tests.serve.support import TABLE, Gate, batch_of, centre, lookup, outputs_of, serving
from tests.support import normal, parse

pytestmark = pytest.mark.anyio


async def together(model, requests, **keywords):
    """The replies to requests that all wait while the model is busy."""
    session = flowrt.InferenceSession(model)
    async with serving(session, **keywords) as client:
        calls = [client.infer(**feeds) for feeds in requests]
        return await Gate(session).together(client, client.infer(**requests[0]), calls)


def assert_as_alone(model, requests, replies):
    session = flowrt.InferenceSession(model)
    for feeds, reply in zip(requests, replies, strict=True):
        for got, wanted in zip(outputs_of(reply).values(), session.run(None, feeds), strict=True):
            np.testing.assert_array_equal(got, wanted)


async def test_requests_of_equal_shape_merge(caplog):
    shapes = [(1, 3), (1, 2), (4, 3), (2, 2), (1, 5), (2, 3), (0, 3)]
    requests = [{"ids": np.random.default_rng(s).integers(10, size=s)} for s in shapes]
    with caplog.at_level(logging.INFO, "flowrt"):
        replies = await together(lookup(), requests)
    assert [*map(batch_of, replies)] == [3, 2, 3, 2, 1, 3, 1]
    assert_as_alone(lookup(), requests, replies)
    assert "merged along 'b'" in caplog.text


async def test_rows_that_interact_never_merge(caplog):
    requests = [{"x": normal(3, 2, seed=seed)} for seed in range(4)]
    with caplog.at_level(logging.INFO, "flowrt"):
        replies = await together(centre(), requests)
    assert [*map(batch_of, replies)] == [1] * 4
    assert_as_alone(centre(), requests, replies)
    assert "never merged, because" in caplog.text and "ReduceMean" in caplog.text


async def test_an_input_without_rows_must_be_equal():
    model = parse("g (float[b, 2] x, float[1] gain) => (float[b, 2] y) { y = Mul(x, gain) }")
    gains = [2, 3, 2, 0.0, -0.0]
    requests = [{"x": normal(1, 2, seed=i), "gain": np.float32([g])} for i, g in enumerate(gains)]
    replies = await together(model, requests)
    assert [*map(batch_of, replies)] == [2, 1, 2, 1, 1]
    assert_as_alone(model, requests, replies)


async def test_inputs_that_broadcast_against_each_other_run_alone():
    model = parse("g (float[a, 2] x, float[a, 2] z) => (float[a, 2] y) { y = Add(x, z) }")
    rows = [(1, 3), (3, 1), (2, 2), (1, 1)]
    requests = [{"x": normal(a, 2), "z": normal(b, 2, seed=1)} for a, b in rows]
    replies = await together(model, requests)
    assert [*map(batch_of, replies)] == [1, 1, 2, 2]
    assert_as_alone(model, requests, replies)


async def test_rows_on_other_axes():
    model = parse("""g (float[2, b] x) => (float[b, 2] t, float[2, b] y)
        { t = Transpose(x)  y = Neg(x) }""")
    requests = [{"x": normal(2, rows)} for rows in (1, 3, 2)]
    replies = await together(model, requests)
    assert [*map(batch_of, replies)] == [3] * 3
    assert_as_alone(model, requests, replies)


async def test_a_sequence_has_an_item_for_each_row():
    model = parse("""g (float[b, 1] x) => (seq(map(int64, float)) y)
        { y = ai.onnx.ml.ZipMap <classlabels_int64s = [7]> (x) }""")
    replies = await together(model, [{"x": np.float32(x)} for x in ([[1], [2]], [[3]])])
    assert [*map(batch_of, replies)] == [2, 2]
    found = [[json.loads(item)["7"] for item in outputs_of(reply)["y"]] for reply in replies]
    assert found == [[1, 2], [3]]


async def test_a_batch_has_a_limit_and_a_larger_request_runs_alone():
    requests = [{"ids": np.ones((rows, 1), int)} for rows in (2, 9, 2, 1, 1)]
    replies = await together(lookup(), requests, limits=Limits(batch_rows=5))
    assert [*map(batch_of, replies)] == [3, 1, 3, 3, 1]


async def test_max_batch_size_refuses_more_rows():
    entry = ModelEntry("m", flowrt.InferenceSession(lookup()), max_batch_size=2)
    async with serving([entry]) as client:
        assert (await client.infer(ids=[[1]] * 2)).status_code == 200
        reply = await client.infer(ids=[[1]] * 3)
    assert reply.status_code == 400
    assert reply.json() == {"error": "the model's max_batch_size is 2, got 3 rows"}


async def test_bad_input_fails_only_its_own_request():
    ids = [0, 1, 50, 3, 4, 5, 60, 7]
    replies = await together(lookup(), [{"ids": [[i]]} for i in ids])
    for i, reply in zip(ids, replies, strict=True):
        if i < 10:
            np.testing.assert_array_equal(outputs_of(reply)["y"], TABLE[[[i]]])
        else:
            assert reply.status_code == 400 and "Gather" in reply.json()["error"]


async def test_an_outage_fails_a_batch_at_once_and_only_delays_readiness():
    session = flowrt.InferenceSession(lookup())
    run, calls = session.run, []

    def unsteady(names, feeds, options=None):
        calls.append(feeds["ids"].tolist())
        if len(calls) == 1 or [9] in calls[-1]:
            raise ClusterUnavailable("no answer from tcp://scheduler")
        return run(names, feeds, options)

    session.run = unsteady
    async with serving(session) as client:
        waiting = [client.infer(ids=[[9]]) for _ in range(4)]
        replies = await Gate(session).together(client, client.infer(ids=[[0]]), waiting)
    assert calls[-2:] == [[[0]], [[9]] * 4]
    assert [reply.status_code for reply in replies] == [503] * 4
    assert "cluster" in replies[0].text and "tcp" not in replies[0].text


async def test_a_full_queue_refuses_at_once_and_then_recovers():
    session = flowrt.InferenceSession(lookup())
    async with serving(session, limits=Limits(queue=2)) as client:
        gate = Gate(session)
        calls = [await gate.hold(client.infer(ids=[[0]]))]
        calls += [asyncio.create_task(client.infer(ids=[[1]])) for _ in range(2)]
        await client.until_waiting(2)
        refused = await client.infer(ids=[[2]])
        gate.opened.set()
        replies = [*await asyncio.gather(*calls), await client.infer(ids=[[2]])]
        assert await client.metric('flowrt_requests_total{model="m",status="429"') == 1
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
    assert "queue is full, at 2" in refused.json()["error"]
    assert [reply.status_code for reply in replies] == [200] * 4


async def test_abandoned_requests_leave_the_queue_and_stop_their_run():
    session = flowrt.InferenceSession(lookup())
    async with serving(session) as client:
        gate = Gate(session)
        running = await gate.hold(client.infer(ids=[[0]]))
        leaving, staying = (asyncio.create_task(client.infer(ids=[[i]])) for i in (1, 2))
        await client.until_waiting(2)
        leaving.cancel()
        await client.until_waiting(1)
        assert not gate.options[0].terminate
        running.cancel()
        await asyncio.wait([running])
        assert gate.options[0].terminate
        gate.opened.set()
        np.testing.assert_array_equal(outputs_of(await staying)["y"], TABLE[[[2]]])
    assert [feeds["ids"].tolist() for feeds in gate.feeds] == [[[0]], [[2]]]


async def test_a_batch_goes_on_while_one_client_waits():
    session = flowrt.InferenceSession(lookup())
    async with serving(session) as client:
        gate = Gate(session)
        first = await gate.hold(client.infer(ids=[[0]]))
        leaving, staying = (asyncio.create_task(client.infer(ids=[[i]])) for i in (1, 2))
        await client.until_waiting(2)
        second = Gate(session)
        gate.opened.set()
        await asyncio.to_thread(second.entered.wait, 240)
        leaving.cancel()
        await asyncio.wait([leaving, first])
        assert not second.options[0].terminate
        second.opened.set()
        reply = await staying
    assert batch_of(reply) == 2
    np.testing.assert_array_equal(outputs_of(reply)["y"], TABLE[[[2]]])

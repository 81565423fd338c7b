"""Readiness, the key, metrics, the report, and mounting."""

import logging
import subprocess
import sys

import httpx
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.routing import Mount

import flowrt
from flowrt.errors import InvalidArgument
from flowrt.serve import ModelEntry, create_app
from flowrt.serve.routes.monitoring import RUNS_KEPT
from tests.serve.support import TABLE, Client, Gate, lookup, outputs_of, save, serving, until
from tests.support import parse

pytestmark = pytest.mark.anyio


async def statuses(client, *paths):
    return [(await client.get(path)).status_code for path in paths]


async def becomes_ready(client):
    async def is_ready():
        return await statuses(client, "/v2/health/ready", "/v2/models/m/ready") == [200, 200]

    await until(is_ready)


async def test_it_is_live_but_not_ready_until_a_run_has_passed():
    gate = Gate(session := flowrt.InferenceSession(lookup()))
    async with serving(session, ready=False) as client:
        found = await statuses(client, "/v2/health/live", "/v2/health/ready", "/v2/models/m/ready")
        gate.opened.set()
        await becomes_ready(client)
    assert found == [200, 503, 503]


def choosy():
    """Made-up indices are 1, which is out of its range."""
    return parse("g (int64[b] i) => (float[b] y) { y = Gather(one, i) }", one=np.float32([7]))


async def test_a_model_that_refuses_made_up_inputs_waits_for_a_real_request(caplog):
    async def has_warned():
        return "is not ready until a request passes" in caplog.text

    with caplog.at_level(logging.WARNING, "flowrt"):
        async with serving(choosy(), ready=False) as client:
            await until(has_warned)
            assert (await client.infer(i=[1])).status_code == 400
            assert await statuses(client, "/v2/health/ready") == [503]
            assert outputs_of(await client.infer(i=[0]))["y"] == [7]
            await becomes_ready(client)


async def test_an_example_makes_such_a_model_ready():
    entry = ModelEntry("m", flowrt.InferenceSession(choosy()), example={"i": [0]})
    async with serving([entry], ready=False) as client:
        await becomes_ready(client)
        assert await client.metric("flowrt_ready") == 1


async def test_all_but_health_needs_the_key(monkeypatch):
    monkeypatch.setenv("FLOWRT_API_KEY", "sesame\n")
    paths = "/v2", "/v2/models/m", "/v1/models", "/metrics"
    async with serving(lookup()) as client:
        for header in (b"", b"Bearer sesam", b"sesame", b"Basic sesame", b"Bearer \xff"):
            client.headers = httpx.Headers({b"Authorization": header})
            assert await statuses(client, *paths, "/report") == [401] * 5
            assert (await client.infer(ids=[[1]])).status_code == 401
            assert await statuses(client, "/v2/health/live", "/v2/health/ready") == [200] * 2
        client.headers = {"Authorization": "bearer sesame"}
        assert await statuses(client, *paths) == [200] * 4


def test_an_empty_key_is_an_error(monkeypatch):
    monkeypatch.setenv("FLOWRT_API_KEY", "")
    with pytest.raises(InvalidArgument, match="the API key is empty"):
        create_app({"m": flowrt.InferenceSession(lookup())})


async def test_metrics_and_statistics_count_requests_rows_and_batches():
    session = flowrt.InferenceSession(lookup())
    async with serving(session) as client:
        await client.infer(ids=[[99]])
        await client.infer("unknown", ids=[[1]])
        calls = [client.infer(ids=[[1]] * rows) for rows in (2, 3)]
        await Gate(session).together(client, client.infer(ids=[[1]]), calls)
        families = text_string_to_metric_families((await client.get("/metrics")).text)
        [counts] = (await client.get("/v2/models/stats")).json()["model_stats"]
    samples = [s for family in families for s in family.samples if "model" in s.labels]
    assert {(s.labels["model"], s.labels["version"]) for s in samples} == {("m", "1")}
    values = {s.name + s.labels.get("status", ""): s.value for s in samples}
    assert (
        values.items()
        >= {
            "flowrt_requests_total200": 3,
            "flowrt_requests_total400": 1,
            "flowrt_request_seconds_count": 3,
            "nv_inference_request_failure": 1,
            "nv_inference_count": 6,
            "nv_inference_exec_count": 2,
        }.items()
    )
    assert (counts["inference_count"], counts["execution_count"]) == (6, 2)
    assert [each["batch_size"] for each in counts["batch_stats"]] == [1, 5]


async def test_the_report_shows_only_the_latest_live_runs(tmp_path):
    session = flowrt.InferenceSession(save(lookup(), tmp_path / "model.onnx"))
    async with serving({"<b>": session}, report=True) as client:
        early = await client.get("/report")
        await client.infer("<b>", ids=[[1, 2, 3]])
        first = await client.get("/report/<b>")
        for _ in range(RUNS_KEPT + 1):
            await client.infer("<b>", ids=[[1]])
        later = await client.get("/report")
    assert early.status_code == 404 and "has not run a request yet" in early.text
    assert first.headers["Content-Type"].startswith("text/html")
    assert "&lt;b&gt;: the last 1 run<" in first.text and "Gather" in first.text
    assert f"the last {RUNS_KEPT} runs" in later.text and str(tmp_path) not in later.text


async def test_the_report_needs_its_flag():
    async with serving(lookup()) as client:
        reply = await client.get("/report")
    assert reply.status_code == 404 and "--report" in reply.text


async def test_it_can_be_mounted_behind_middleware_with_no_lifespan():
    inner = create_app({"m": flowrt.InferenceSession(lookup())})
    middleware = Middleware(BaseHTTPMiddleware, dispatch=lambda request, rest: rest(request))
    outer = Starlette(routes=[Mount("/ml", inner)], middleware=[middleware])
    async with Client(transport=httpx.ASGITransport(outer), base_url="http://test/ml") as client:
        np.testing.assert_array_equal(outputs_of(await client.infer(ids=[[4]]))["y"], TABLE[[[4]]])
        await becomes_ready(client)


def test_a_missing_extra_is_named():
    program = "import sys; sys.modules['uvicorn'] = None; from flowrt.cli import main; main()"
    command = [sys.executable, "-c", program, "serve", "model.onnx"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stderr == "flowrt: serving needs uvicorn: run `pip install 'flowrt[serve]'`\n"

"""Limits, damaged bodies, and what an error may show."""

import asyncio
import base64
import copy
import gzip
import json
import logging
import random
import re

import numpy as np
import pytest

import flowrt
from flowrt.serve import Limits
from tests.pipelines.folders import image_folder, text_folder
from tests.pipelines.generation.models import genai_folder
from tests.serve.support import (
    JSON_LENGTH,
    Gate,
    binary_request,
    body_of,
    identity,
    lookup,
    outputs_of,
    serving,
    tensor,
)
from tests.support import parse

pytestmark = pytest.mark.anyio

INFER = "/v2/models/m/infer"
IDS = tensor("ids", [[1, 2]])
ODD_VALUES = [None, True, -1, 0, 1.5, 2**31, 2**63, 10**400, 1e308, float("nan"), "", "x", "\0"]
ODD_VALUES += ["../x", "x" * 5000, [], [[]], [None], [-1], [2**62] * 2, ["x"], [[1], [2, 3]]]
ODD_VALUES += [{}, {"x": 1}, [{}], {"b64": 1}, [1] * 70, json.loads("[" * 150 + "]" * 150)]


def message_of(reply):
    error = reply.json()["error"]
    return error if isinstance(error, str) else error["message"]


def assert_refused(reply, cause="", status=400):
    assert reply.status_code == status, reply.text
    message = message_of(reply)
    assert message and cause in message and len(message) <= 2000
    assert not re.search(r"Traceback|\.py\b|/tmp/|site-packages", message)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"name": "nope"}, "no input is named 'nope'; the model's inputs are 'ids'"),
        ({"datatype": "INT32"}, "its datatype must be INT64, got INT32"),
        ({"datatype": "int64"}, "no datatype is 'int64'"),
        ({"shape": [2]}, "must have rank 2, not 1"),
        ({"shape": [1, 3]}, "shape [1, 3] needs 3 values, got 2"),
        ({"shape": [-1, 2]}, "field 'inputs.0.shape.0'"),
        ({"shape": [True, 2]}, "field 'inputs.0.shape.0'"),
        ({"shape": [1] * 33}, "at most 32 items"),
        ({"shape": [2**40, 2**40]}, "past the limit of 268,435,456 bytes"),
        ({"shape": [0, 2**62], "data": []}, "past the limit"),
        ({"data": [[1], [2]]}, "its shape is [1, 2], but its data is [2, 1]"),
        ({"data": [[1], [2, 3]]}, "rows of unequal length"),
        ({"data": [1, 2.5]}, "must be whole numbers, got 2.5"),
        ({"data": [1, "2"]}, "must be whole numbers, got '2'"),
        ({"data": [1, None]}, "must be whole numbers, got None"),
        ({"data": [1, 2**63]}, "out of range for INT64"),
        ({"data": [1, 10]}, "Gather"),
        ({"data": None}, "it needs a list as `data`"),
        ({"parameters": {"binary_data_size": 0}}, "both `data` and binary_data_size"),
        ({"parameters": {"shared_memory_region": "r"}}, "'shared_memory_region' is not supported"),
    ],
)
async def test_a_bad_tensor_is_refused_with_its_cause(change, cause):
    async with serving(lookup()) as client:
        assert_refused(await client.post(INFER, json={"inputs": [IDS | change]}), cause)


@pytest.mark.parametrize(
    ("kind", "datatype", "value"),
    [
        ("uint8", "UINT8", -1),
        ("int8", "INT8", 128),
        ("float", "FP32", 1e39),
        ("double", "FP64", 10**400),
    ],
)
async def test_no_value_wraps_or_overflows(kind, datatype, value):
    described = {"name": "x", "datatype": datatype, "shape": [1, 1], "data": [value]}
    async with serving(identity(kind)) as client:
        assert_refused(await client.post(INFER, json={"inputs": [described]}), "out of range")


async def test_bad_bodies():
    good = json.dumps({"inputs": [IDS]}).encode()
    gzipped = {"Content-Encoding": "gzip"}
    cases = [
        (b"", {}, "not valid JSON"),
        (b"[]", {}, "must be a JSON object"),
        (b"{}", {}, "field 'inputs': field required"),
        (b'{"inputs": []}', {}, "nothing was fed for 'ids'"),
        (json.dumps({"inputs": [IDS, IDS]}), {}, "given twice"),
        (b"[" * 100_000, {}, "nested more than 200 levels deep"),
        (good, {JSON_LENGTH: "9999"}, "is 9,999, but the body has"),
        (good, {JSON_LENGTH: "-1"}, "must be a number of bytes"),
        (good + b"1234", {JSON_LENGTH: str(len(good))}, "last 4 bytes belong to no input"),
        (good, gzipped, "not gzip data"),
        (gzip.compress(good)[:-3], gzipped, "one whole gzip stream"),
    ]
    async with serving(lookup()) as client:
        for content, headers, cause in cases:
            assert_refused(await client.post(INFER, content=content, headers=headers), cause)
        reply = await client.post(INFER, content=good, headers={"Content-Encoding": "br"})
        assert_refused(reply, "gzip or deflate", 415)
        assert_refused(await client.get(INFER), "Method Not Allowed", 405)
        assert_refused(await client.get("/nowhere"), "Not Found", 404)
        assert (await client.post("/v1/responses")).json()["error"]["message"] == "Not Found"


async def test_json_may_nest_200_levels():
    def nested(depth):
        fields = json.dumps({"inputs": [IDS], "x": None})
        return fields.replace("null", "[" * (depth - 1) + "0" + "]" * (depth - 1))

    async with serving(lookup()) as client:
        assert (await client.post(INFER, content=nested(200))).status_code == 200
        assert_refused(await client.post(INFER, content=nested(201)), "200 levels")


async def test_a_body_past_its_limit_is_not_read_or_inflated():
    sent = 0

    async def chunks():
        nonlocal sent
        for _ in range(1000):
            sent += 600
            yield b" " * 600

    async with serving(lookup(), limits=Limits(body_bytes=1000)) as client:
        stated = await client.post(INFER, content=chunks(), headers={"Content-Length": "600000"})
        assert sent == 0
        chunked = await client.post(INFER, content=chunks())
        assert sent == 1200
        small = gzip.compress(b" " * 100_000)
        inflated = await client.post(INFER, content=small, headers={"Content-Encoding": "gzip"})
    for reply in (stated, chunked, inflated):
        assert_refused(reply, "limit of 1,000 bytes", 413)


async def test_the_bodies_of_waiting_requests_have_a_limit_together():
    session, body = flowrt.InferenceSession(lookup()), json.dumps({"inputs": [IDS]}).ljust(600)
    async with serving(session, limits=Limits(body_bytes=1000, held_bytes=1000)) as client:
        gate = Gate(session)
        held = await gate.hold(client.post(INFER, content=body))
        assert_refused(await client.post(INFER, content=body), "memory", 429)
        gate.opened.set()
        assert (await held).status_code == 200
        assert (await client.post(INFER, content=body)).status_code == 200


async def test_a_body_that_stalls_is_given_up():
    async def stalling():
        yield b"{"
        await asyncio.Event().wait()

    async with serving(lookup(), limits=Limits(body_seconds=1)) as client:
        assert_refused(await client.post(INFER, content=stalling()), "within 1 s", 408)


async def test_a_reply_has_a_limit_too():
    async with serving(lookup(), limits=Limits(tensor_bytes=100)) as client:
        assert outputs_of(await client.infer(ids=[[1] * 6]))["y"].nbytes == 96
        assert_refused(await client.infer(ids=[[1] * 7]), "takes the reply past the limit of 100")


async def test_an_output_that_fits_in_no_memory():
    model = parse("g (int64[2] shape) => (float[a, b] y) { y = Expand(x, shape) }", x=np.float32(1))
    async with serving(model) as client:
        assert_refused(await client.infer(shape=[2**25, 2**25]), "memory")


@pytest.mark.parametrize("kind", [StopIteration, SystemExit, asyncio.CancelledError])
async def test_no_exception_of_a_step_stops_the_queue(kind):
    class Raises(flowrt.Pipeline):
        def preprocess(self, columns):
            if columns["ids"] == [[0]]:
                raise kind
            return columns

    async with serving(Raises(lookup())) as client, asyncio.timeout(240):
        bad, good = [await client.post("/pipelines/m", json={"ids": [[i]]}) for i in (0, 1)]
    assert (bad.status_code, good.status_code) == (500, 200)


async def test_a_fault_of_the_server_is_only_logged(tmp_path, caplog):
    class Reads(flowrt.Pipeline):
        def preprocess(self, columns):
            return (tmp_path / "secret").read_text()

    async with serving(Reads(lookup())) as client:
        with caplog.at_level(logging.ERROR, "flowrt"):
            reply = await client.post("/pipelines/m", json={"ids": [[1]]})
    assert_refused(reply, "its log has the cause", 500)
    assert "secret" in caplog.text and "secret" not in reply.text


@pytest.mark.parametrize("seed", range(3))
async def test_wrong_lengths_and_absurd_shapes_always_get_a_400(seed):
    draw = random.Random(seed)
    async with serving({"m": identity("float"), "s": identity("string")}) as client:
        for _ in range(100):
            name, datatype = draw.choice([("m", "FP32"), ("s", "BYTES")])
            shape = [draw.randint(1, 4), draw.randint(1, 4)]
            raw = bytes(4 * shape[0] * shape[1])  # Zeros, or empty strings.
            size, shift, step = len(raw), 0, draw.choice([-3, -1, 1, 4, 2**31, 2**64])
            match draw.randrange(6):
                case 0:
                    shape[draw.randrange(2)] += step
                case 1:
                    shape = [draw.choice([0, 1, 2**20, 2**62]) for _ in range(draw.randint(3, 40))]
                case 2:
                    size += step
                case 3:
                    raw = raw[:step] if step < 0 else raw + bytes(min(step, 9))
                case 4:
                    shift = step
                case 5:
                    name, datatype, raw = "s", "BYTES", b"\xff" * 4 + raw[4:]
            described = {"name": "x", "datatype": datatype, "shape": shape}
            described["parameters"] = {"binary_data_size": size}
            request = binary_request({"inputs": [described]}, raw)
            request["headers"][JSON_LENGTH] = str(int(request["headers"][JSON_LENGTH]) + shift)
            assert_refused(await client.post(f"/v2/models/{name}/infer", **request))


@pytest.fixture(scope="module")
def pipelines(tmp_path_factory):
    new = tmp_path_factory.mktemp
    opened = {
        "e": flowrt.pipeline("embed", text_folder(new("e"))),
        "c": flowrt.pipeline("classify", text_folder(new("c"), "labels")),
        "r": flowrt.pipeline("rerank", text_folder(new("r"), "score")),
        "i": flowrt.pipeline("classify", image_folder(new("i"))),
        "g": flowrt.pipeline("generate", genai_folder(new("g")), max_new_tokens=2),
        "p": flowrt.Pipeline(lookup()),
    }
    yield opened
    for each in opened.values():
        each.close()


PIXEL = "UDYgMSAxIDI1NSD/AAA="
TEXTS = body_of(text=np.array(["a cat"], object))
GOOD = {
    INFER: {
        "id": "1",
        "inputs": [IDS | {"parameters": {}}],
        "outputs": [{"name": "y", "parameters": {"binary_data": False}}],
        "parameters": {"binary_data_output": False},
    },
    "/v2/models/c/infer": TEXTS | {"parameters": {"top_k": 2}},
    "/v2/models/g/infer": TEXTS | {"parameters": {"seed": 2}},
    "/v1/embeddings": {"model": "e", "input": ["a"], "dimensions": 2, "prompt_name": None},
    "/rerank": {"query": "a", "texts": ["a cat"], "raw_scores": True, "top_n": 1},
    "/pipelines/e": {"text": ["a"], "parameters": {"normalize": True, "prompt": "a "}},
    "/pipelines/c": {"text": ["a"], "parameters": {"top_k": 1, "activation": "none"}},
    "/pipelines/i": {"image": [PIXEL]},
    "/pipelines/p": {"ids": [[1, 2]]},
    "/pipelines/g": {"text": ["a"], "parameters": {"top_k": 2, "stop_tokens": [1]}},
    "/v1/completions": {
        "prompt": "a",
        "n": 1,
        "seed": 1,
        "top_p": 0.5,
        "stop": ["x"],
        "echo": False,
    },
    "/v1/chat/completions": {
        "messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}],
        "temperature": 1,
        "stream": False,
    },
}


def places(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in items:
        yield *path, key
        if isinstance(item, dict | list):
            yield from places(item, (*path, key))


def replaced(fields, path, value):
    fields = inner = copy.deepcopy(fields)
    for key in path[:-1]:
        inner = inner[key]
    inner[path[-1]] = value
    return fields


async def test_damaged_bodies_never_fail_the_server(pipelines):
    """A cut body is always refused. A changed one may still be valid, but is never a 500."""
    draw, refused = random.Random(0), 0
    async with serving({"m": lookup(), **pipelines}) as client:
        for route, fields in GOOD.items():
            text = json.dumps(fields).encode()
            assert (await client.post(route, content=text)).status_code == 200, route
            for _ in range(5):
                assert_refused(await client.post(route, content=text[: draw.randrange(len(text))]))
            at = draw.choices(range(len(text)), k=20)
            bodies = [text[:i] + draw.randbytes(1) + text[i + 1 :] for i in at]
            for path in places(fields):
                bodies += [json.dumps(replaced(fields, path, value)) for value in ODD_VALUES]
            for body in bodies:
                reply = await client.post(route, content=body)
                if reply.status_code != 200:
                    assert reply.status_code in (400, 404, 413), (route, body[:300])
                    assert_refused(reply, status=reply.status_code)
                    refused += 1
        assert await client.metric("nv_inference_pending_request_count") == 0
    assert refused > 1000


async def test_no_name_from_a_request_is_opened(pipelines, tmp_path):
    picture = tmp_path / "red.ppm"
    picture.write_bytes(base64.b64decode(PIXEL))
    async with serving(dict(pipelines)) as client:
        for name in (str(picture), picture.as_uri(), str(tmp_path)):
            for reply in (
                await client.post("/pipelines/i", json={"image": [name]}),
                await client.post("/pipelines/i", json={"image": name}),
                await client.post("/pipelines/i", json={"image": [{"path": name}]}),
                await client.infer("i", image=np.array([name], object)),
            ):
                assert_refused(reply)
        assert_refused(await client.post("/v2/repository/models/x/load"), "never by a request")
        assert_refused(await client.get("/v2/models/..%5Cx"), "no model is named", 404)

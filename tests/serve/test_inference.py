"""The Open Inference Protocol, for sessions."""

import gzip
import json
import struct
import zlib

import numpy as np
import pytest

import flowrt
from flowrt.errors import InvalidArgument
from flowrt.serve import ModelEntry, create_app
from flowrt.serve.tensors import DTYPES
from flowrt_kernels.dtypes import onnx_name
from tests.serve.support import (
    JSON_LENGTH,
    TABLE,
    binary_request,
    body_of,
    centre,
    identity,
    lookup,
    outputs_of,
    serving,
    tensor,
)
from tests.support import parse

pytestmark = pytest.mark.anyio

INFER = "/v2/models/m/infer"
TWO_OUTPUTS = """g (float[b] x) => (float[b] neg, float[b] abs)
    { t = Neg(x)  neg = Identity(t)  abs = Abs(x) }"""


def extremes(dtype):
    if dtype.kind in "iu":
        return np.array([[np.iinfo(dtype).min, 1, np.iinfo(dtype).max]], dtype)
    if dtype.kind in "bO":
        return np.array([[True, False, True]] if dtype.kind == "b" else [["", "é\0", "a"]], dtype)
    return np.array([[-1.5, np.inf, np.nan]], dtype)


def raw_of(array):
    if array.dtype.kind != "O":
        return array.tobytes()
    return b"".join(struct.pack("<I", len(s.encode())) + s.encode() for s in array.ravel())


@pytest.mark.parametrize("datatype", DTYPES)
async def test_every_datatype_survives_json_and_binary(datatype):
    x = extremes(DTYPES[datatype])
    raw = raw_of(x)
    described = {"name": "x", "datatype": datatype, "shape": [1, 3]}
    described["parameters"] = {"binary_data_size": len(raw)}
    fields = {"inputs": [described], "parameters": {"binary_data_output": True}}
    async with serving(identity(onnx_name(x.dtype))) as client:
        y = outputs_of(await client.infer(x=x))["y"]
        reply = await client.post(INFER, **binary_request(fields, raw))
    assert (y.dtype, raw_of(y)) == (x.dtype, raw)
    length = int(reply.headers[JSON_LENGTH])
    assert json.loads(reply.content[:length])["outputs"] == [described | {"name": "y"}]
    assert reply.content[length:] == raw


async def test_health_and_metadata():
    async with serving({"m": lookup(), "c": centre()}) as client:
        paths = "", "/health/live", "/health/ready", "/models/m", "/models/m/versions/1/ready"
        server, live, ready, model, own = [(await client.get(f"/v2{p}")).json() for p in paths]
        merged, apart = [(await client.get(f"/v2/models/{n}/config")).json() for n in "mc"]
        index = (await client.post("/v2/repository/index")).json()
    assert (server["name"], server["version"]) == ("flowrt", flowrt.__version__)
    assert (live, ready, own) == ({"live": True}, {"ready": True}, {"name": "m", "ready": True})
    assert model == {
        "name": "m",
        "versions": ["1"],
        "platform": "onnx_onnxv1",
        "inputs": [{"name": "ids", "datatype": "INT64", "shape": [-1, -1]}],
        "outputs": [{"name": "y", "datatype": "FP32", "shape": [-1, -1, 4]}],
    }
    assert (merged["max_batch_size"], merged["output"][0]["dims"]) == (64, [-1, 4])
    assert (apart["max_batch_size"], apart["output"][0]["dims"]) == (0, [-1, 2])
    assert "dynamic_batching" in merged and "dynamic_batching" not in apart
    assert index == [{"name": name, "version": "1", "state": "READY"} for name in "mc"]


async def test_metadata_corrects_a_wrongly_declared_output():
    async with serving(parse("g (float[b, 2] x) => (float[1, 2] y) { y = Neg(x) }")) as client:
        [output] = (await client.get("/v2/models/m")).json()["outputs"]
    assert output["shape"] == [-1, 2]


async def test_nested_data_and_the_id():
    fields = {"id": "7", "inputs": [tensor("ids", [[1, 2]]) | {"data": [[1, 2]]}]}
    async with serving(lookup()) as client:
        reply = await client.post(INFER, json=fields)
    assert reply.json().items() >= {"id": "7", "model_name": "m", "model_version": "1"}.items()
    np.testing.assert_array_equal(outputs_of(reply)["y"], TABLE[[[1, 2]]])


async def test_an_output_overrides_the_requests_choice_of_binary():
    outputs = [{"name": "abs", "parameters": {"binary_data": False}}, {"name": "neg"}]
    fields = body_of(x=np.float32([-2])) | {"parameters": {"binary_data_output": True}}
    async with serving(parse(TWO_OUTPUTS)) as client:
        reply = await client.post(INFER, json=fields | {"outputs": outputs})
        inner = await client.post(INFER, json=fields | {"outputs": [{"name": "t"}]})
    first, second = json.loads(reply.content[:-4])["outputs"]
    assert (first["name"], first["data"], second["name"]) == ("abs", [2], "neg")
    assert reply.content[-4:] == np.float32(2).tobytes()
    assert inner.status_code == 400 and "no output is named 't'" in inner.json()["error"]


@pytest.mark.parametrize("encoding", ["gzip", "deflate"])
async def test_the_length_of_compressed_json_counts_plain_bytes(encoding):
    described = {"name": "ids", "datatype": "INT64", "shape": [1, 1]}
    fields = {"inputs": [described | {"parameters": {"binary_data_size": 8}}]}
    request = binary_request(fields, np.int64(3).tobytes())
    content = (gzip if encoding == "gzip" else zlib).compress(request["content"])
    headers = request["headers"] | {"Content-Encoding": encoding}
    async with serving(lookup()) as client:
        reply = await client.post(INFER, content=content, headers=headers)
    np.testing.assert_array_equal(outputs_of(reply)["y"], TABLE[[[3]]])


async def test_a_body_saved_with_a_byte_order_mark():
    async with serving(lookup()) as client:
        reply = await client.post(INFER, content=json.dumps(body_of(ids=[[3]])).encode("utf-8-sig"))
    np.testing.assert_array_equal(outputs_of(reply)["y"], TABLE[[[3]]])


async def test_no_rows():
    async with serving(lookup()) as client:
        assert outputs_of(await client.infer(ids=np.zeros((0, 3), int)))["y"].shape == (0, 3, 4)


async def test_the_newest_version_is_the_default():
    def adding(version):
        model = parse("g (int64[b] x) => (int64[b] y) { y = Add(x, v) }", v=version)
        return ModelEntry("m", flowrt.InferenceSession(model), version=version)

    async with serving([adding(10), adding(9)]) as client:
        assert outputs_of(await client.infer(x=[0]))["y"] == [10]
        assert outputs_of(await client.infer("m/versions/9", x=[0]))["y"] == [9]
        assert (await client.get("/v2/models/m")).json()["versions"] == ["9", "10"]
        missing = await client.infer("m/versions/3", x=[0])
    assert missing.status_code == 404
    assert missing.json() == {"error": "'m' has no version '3'; it has 9, 10"}


async def test_maps_travel_as_json_texts():
    model = parse("""g (map(string, float) x) => (seq(map(int64, float)) y) {
        v = ai.onnx.ml.DictVectorizer <string_vocabulary = ["a", "b"]> (x)
        y = ai.onnx.ml.ZipMap <classlabels_int64s = [5, 6]> (v) }""")
    async with serving(model) as client:
        described = (await client.get("/v2/models/m")).json()
        reply = await client.infer(x=np.array(['{"b": 0.5}'], object))
    assert described["outputs"] == [{"name": "y", "datatype": "BYTES", "shape": [-1]}]
    assert [*map(json.loads, outputs_of(reply)["y"])] == [{"5": 0, "6": 0.5}]


async def test_types_that_the_protocol_lacks_travel_as_float32_if_exact():
    async with serving(identity("int4")) as client:
        exact, inexact = [await client.infer(x=np.float32([[x]])) for x in (-8, 9)]
    assert outputs_of(exact)["y"].tolist() == [[-8]]
    assert "int4 cannot hold exactly" in inexact.json()["error"]


@pytest.mark.parametrize("name", ["", "a/b", "..", "a\n"])
def test_a_name_must_fit_in_a_url(name):
    with pytest.raises(InvalidArgument, match="one part of a URL"):
        create_app({name: flowrt.InferenceSession(lookup())})

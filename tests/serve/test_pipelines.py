"""Pipelines over OpenAI's embeddings, /rerank, the route of columns, and tensors."""

import asyncio
import base64
import io
import json

import numpy as np
import pytest
from PIL import Image

import flowrt
from flowrt.cli.serve import _example
from flowrt.errors import InvalidArgument
from flowrt.serve import Limits
from tests.pipelines.folders import (
    embeddings_of,
    encoder,
    image_folder,
    sentences,
    text_folder,
)
from tests.serve.support import (
    TABLE,
    Gate,
    batch_of,
    binary_request,
    lookup,
    outputs_of,
    serving,
    until,
)
from tests.support import parse

pytestmark = pytest.mark.anyio


def embedder(folder, threads=1):
    options = flowrt.SessionOptions()
    options.intra_op_num_threads = threads
    return flowrt.pipeline("embed", folder, options)


@pytest.fixture
def embed(tmp_path):
    return embedder(text_folder(tmp_path / "embed"))


def embedding(client, text, **fields):
    return client.post("/v1/embeddings", json={"input": text, **fields})


def vectors_of(reply):
    assert reply.status_code == 200, reply.text
    return np.array([item["embedding"] for item in reply.json()["data"]])


def png(colour):
    Image.new("RGB", (4, 4), colour).save(file := io.BytesIO(), "png")
    return file.getvalue()


async def test_embeddings(embed):
    texts = ["the cat sleeps", "a dog"]
    async with serving(embed) as client:
        plain = await embedding(client, texts, model="m")
        packed = await embedding(client, texts[0], encoding_format="base64")
        short = vectors_of(await embedding(client, texts, dimensions=3))
        long = await embedding(client, ["cat " * 500, "cat"])
    wanted = embeddings_of(texts)
    np.testing.assert_allclose(vectors_of(plain), wanted, atol=1e-5)
    assert plain.json()["usage"] == {"prompt_tokens": 9, "total_tokens": 9}
    assert [item["index"] for item in plain.json()["data"]] == [0, 1]
    raw = base64.b64decode(packed.json()["data"][0]["embedding"])
    np.testing.assert_allclose(np.frombuffer(raw, "<f4"), wanted[0], atol=1e-5)
    np.testing.assert_allclose(
        short * np.linalg.norm(wanted[:, :3], axis=1)[:, None], wanted[:, :3], atol=1e-5
    )
    assert long.headers["Flowrt-Truncated-Rows"] == "1"
    assert "Flowrt-Truncated-Rows" not in plain.headers


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"input": [[1, 2]]}, 400, "check_embedding_ctx_length=False"),
        ({"input": [1, 2]}, 400, "not token ids"),
        ({"input": []}, 400, "at least one string"),
        ({"input": ["a"] * 2049}, 413, "2,049 rows"),
        ({"input": "a", "model": "x"}, 404, "no model is named 'x'; the server has 'm', 't'"),
        ({"input": "a", "model": "t"}, 400, "'t' cannot embed; those that can embed are 'm'"),
    ],
)
async def test_errors_have_openais_form(embed, fields, status, cause):
    async with serving({"m": embed, "t": lookup()}) as client:
        reply = await client.post("/v1/embeddings", json=fields)
    assert reply.status_code == status and cause in reply.json()["error"]["message"]


async def test_texts_of_different_lengths_merge_and_a_bad_one_fails_alone(embed):
    texts = sentences(31)
    async with serving(embed) as client:
        calls = [embedding(client, text) for text in texts]
        *replies, bad = await Gate(embed.session).together(
            client, embedding(client, "a"), [*calls, embedding(client, "a", dimensions=99)]
        )
    assert min(map(batch_of, replies[:16])) == 16
    got = np.concatenate([*map(vectors_of, replies)])
    np.testing.assert_allclose(got, embeddings_of(texts), atol=1e-5)
    assert bad.status_code == 400 and "dimensions is 99" in bad.text


async def test_texts_merge_up_to_a_budget_of_tokens(embed):
    async with serving(embed, limits=Limits(batch_tokens=25)) as client:
        calls = [embedding(client, "cat " * words) for words in (10, 20, 10, 4)]
        replies = await Gate(embed.session).together(client, embedding(client, "a"), calls)
    assert [*map(batch_of, replies)] == [3, 1, 3, 3]


async def test_a_crowd_of_texts_is_divided_among_the_cores(tmp_path):
    embed, texts = embedder(text_folder(tmp_path), threads=2), sentences(12)

    async def two_are_running():
        return len(gate.feeds) == 2

    async with serving(embed) as client:
        gate = Gate(embed.session)
        calls = [await gate.hold(embedding(client, texts[0]))]
        calls += [asyncio.create_task(embedding(client, text)) for text in texts[1:3]]
        await client.until_waiting(2)
        assert len(gate.feeds) == 1
        calls.append(asyncio.create_task(embedding(client, texts[3])))
        await until(two_are_running)
        calls += [asyncio.create_task(embedding(client, text)) for text in texts[4:]]
        await client.until_waiting(9)
        gate.opened.set()
        replies = await asyncio.gather(*calls)
    sizes = [*map(batch_of, replies)]
    assert sizes[:3] == [1, 2, 2] and max(sizes) in (5, 6)
    got = np.concatenate([*map(vectors_of, replies)])
    np.testing.assert_allclose(got, embeddings_of(texts), atol=1e-5)


async def test_a_pipeline_whose_rows_interact_is_never_merged(tmp_path):
    model = encoder(
        edit=lambda text: text.replace("Tanh(products)", "Softmax <axis = 0> (products)")
    )
    embed = embedder(text_folder(tmp_path, files={"onnx/model.onnx": model}))
    texts = ["a cat", "the dog", "a sofa"]
    alone = np.concatenate([embed([text])["embedding"] for text in texts])
    async with serving(embed) as client:
        calls = [embedding(client, text) for text in texts]
        replies = await Gate(embed.session).together(client, embedding(client, "a"), calls)
    assert [*map(batch_of, replies)] == [1] * 3
    np.testing.assert_array_equal(np.concatenate([*map(vectors_of, replies)]), alone)


async def test_a_large_request_is_prepared_in_parts(embed):
    embed.rows_at_once, texts = 4, sentences(10)
    async with serving(embed) as client:
        reply = await embedding(client, texts)
        bad = await client.post("/pipelines/m", json={"text": [*texts[:9], 5]})
    np.testing.assert_allclose(vectors_of(reply), embeddings_of(texts), atol=1e-5)
    assert reply.json()["usage"]["total_tokens"] == sum(len(t.split()) + 2 for t in texts)
    assert bad.json()["error"].startswith("counting from row 8: row 1:")


async def test_rerank(tmp_path):
    rerank = flowrt.pipeline("rerank", text_folder(tmp_path, "score"))
    fields = {"query": "a cat", "texts": ["the dog runs", "a cat sleeps on the sofa", "sofa"]}
    scores = rerank({"query": "a cat", "text": fields["texts"]})["score"]
    async with serving(rerank, limits=Limits(body_bytes=10_000)) as client:
        ranks = (await client.post("/rerank", json=fields)).json()
        asked = {"raw_scores": True, "return_text": True, "top_n": 1}
        [best] = (await client.post("/rerank", json=fields | asked)).json()
        long = {"query": "cat " * 500, "texts": ["a"], "truncate": False}
        uncut = await client.post("/rerank", json=long)
        repeated = await client.post("/rerank", json=long | {"texts": ["a"] * 6})
    order = np.argsort(-scores)
    assert ranks == [{"index": i, "score": pytest.approx(scores[i], abs=1e-6)} for i in order]
    assert best["text"] == fields["texts"][order[0]]
    assert 1 / (1 + np.exp(-best["score"])) == pytest.approx(scores.max(), abs=1e-6)
    assert uncut.status_code == 400 and "too long for the model" in uncut.text
    assert repeated.status_code == 413


async def test_rerank_takes_no_sigmoid_of_a_probability(tmp_path):
    model = parse("""g (int64[b, n] input_ids) => (float[b, 1] logits) <int64[1] axes = {1}> {
        ids = Cast <to = 1> (input_ids)  least = ReduceMin(ids, axes)  logits = Sigmoid(least) }""")
    rerank = flowrt.pipeline("rerank", text_folder(tmp_path, "score", {"onnx/model.onnx": model}))
    [score] = rerank({"query": "a cat", "text": ["a dog"]})["score"]
    fields = {"query": "a cat", "texts": ["a dog"], "raw_scores": False}
    async with serving(rerank) as client:
        [rank] = (await client.post("/rerank", json=fields)).json()
    assert rank["score"] == pytest.approx(score)


async def test_images_come_as_base64_or_as_binary_tensors(tmp_path):
    red, green, blue = (base64.b64encode(png(c)).decode() for c in ("red", "green", "blue"))
    images = [red, f"data:image/png;base64,{green}", {"b64": blue}]
    raw = len(png("blue")).to_bytes(4, "little") + png("blue")
    described = {"name": "image", "datatype": "BYTES", "shape": [1, 1]}
    described["parameters"] = {"binary_data_size": len(raw)}
    async with serving(flowrt.pipeline("classify", image_folder(tmp_path))) as client:
        columns = await client.post("/pipelines/m", json={"image": images})
        request = binary_request({"inputs": [described], "parameters": {"top_k": None}}, raw)
        tensors = outputs_of(await client.post("/v2/models/m/infer", **request))
        broken = await client.post("/pipelines/m", json={"image": [red, red[:40]]})
    assert columns.json()["label"] == ["red", "green", "blue"]
    assert tensors["label"].tolist() == ["blue"]
    assert tensors["score"] == pytest.approx(columns.json()["score"][2:])
    assert broken.status_code == 400 and broken.json()["error"].startswith("row 1:")


async def test_a_models_own_input_may_be_named_image(tmp_path):
    model = parse("""g (float[b, 3, h, w] image) => (float[b, 3] logits) <int64[2] axes = {2, 3}>
        { logits = ReduceMean <keepdims = 0> (image, axes) }""")

    class Scaled(flowrt.Pipeline):
        def preprocess(self, columns):
            return {"image": np.float32(columns["image"]) / 2}

    classify = flowrt.pipeline("classify", image_folder(tmp_path, files={"model.onnx": model}))
    green = np.array([base64.b64encode(png("green")).decode()], object)
    pixels = np.uint8([2, 4, 6]).reshape(1, 3, 1, 1)
    async with serving({"m": classify, "s": Scaled(model)}) as client:
        [described] = (await client.get("/v2/models/m")).json()["inputs"]
        assert outputs_of(await client.infer(image=green))["label"].tolist() == ["green"]
        assert outputs_of(await client.infer("s", image=pixels))["logits"].tolist() == [[1, 2, 3]]
        numbers = await client.post("/pipelines/s", json={"image": pixels.tolist()})
        names = await client.post("/pipelines/s", json={"image": [[["a.png"]]]})
    assert described["datatype"] == "BYTES"
    assert numbers.json() == {"logits": [[1, 2, 3]]}
    assert names.status_code == 400 and "opens no path" in names.text


def test_an_example_holds_images_as_a_request_does(tmp_path):
    classify, file = flowrt.pipeline("classify", image_folder(tmp_path)), tmp_path / "first.json"
    classify.allow_paths = False
    file.write_text(json.dumps({"image": [base64.b64encode(png("blue")).decode()]}))
    assert classify(_example(classify, str(file), Limits()))["label"] == ["blue"]
    file.write_text('{"image": ["cat.png"]}')
    with pytest.raises(InvalidArgument, match=r"first\.json: 'image' takes .* base64"):
        _example(classify, str(file), Limits())


async def test_bytes_in_a_reply_are_the_usual_base64():
    class Files(flowrt.Pipeline):
        def postprocess(self, outputs, inputs):
            return {"file": [b"\xfb\xff\xfe"], "parts": [{"all": [b"\xfb\xff\xfe"]}]}

    async with serving(Files(lookup())) as client:
        columns = (await client.post("/pipelines/m", json={"ids": [[1]]})).json()
        tensors = outputs_of(await client.infer(ids=[[1]]))
    assert columns == {"file": ["+//+"], "parts": [{"all": ["+//+"]}]}
    assert (tensors["file"][0], json.loads(tensors["parts"][0])) == ("+//+", {"all": ["+//+"]})


async def test_a_pipelines_columns_are_its_tensors(embed):
    async with serving(embed) as client:
        described = (await client.get("/v2/models/m")).json()
        outputs = outputs_of(await client.infer(text=np.array(["a cat", "dog"], object)))
    assert described["inputs"] == [{"name": "text", "datatype": "BYTES", "shape": [-1]}]
    assert described["outputs"] == [{"name": "embedding", "datatype": "FP32", "shape": [-1, 8]}]
    np.testing.assert_allclose(outputs["embedding"], embeddings_of(["a cat", "dog"]), atol=1e-5)


class Digits(flowrt.Pipeline):
    reads, gives = ("digit",), ("sum",)

    def preprocess(self, columns):
        if not all(text.isdecimal() for text in columns["digit"]):
            raise InvalidArgument("each must be a digit")
        return {"ids": [[int(text)] for text in columns["digit"]]}

    def postprocess(self, outputs, inputs, *, scale=1):
        return {"sum": scale * outputs["y"].sum((1, 2))}


async def test_a_users_pipeline_with_settings():
    digits = Digits(lookup())

    def call(digit, **settings):
        return client.post("/pipelines/m", json={"digit": digit, "parameters": settings})

    async with serving(digits) as client:
        unknown = await call(["1"], self=2)
        calls = [call(["1", "2"]), call(["3"], scale=2), call(["x"]), call("4")]
        plain, scaled, bad, one = await Gate(digits.session).together(client, call(["0"]), calls)
    sums = TABLE.sum(1)
    assert plain.json() == {"sum": pytest.approx(sums[1:3])}
    assert scaled.json() == {"sum": pytest.approx(2 * sums[3:4])}
    assert one.json() == {"sum": pytest.approx(sums[4:5])}
    assert (bad.status_code, bad.json()) == (400, {"error": "each must be a digit"})
    assert unknown.status_code == 400 and "its settings are" in unknown.text


async def test_a_pipeline_with_its_own_loop_gets_one_request_at_a_time():
    class Counts(flowrt.Pipeline):
        def compute(self, columns):
            self.session.run(None, {"ids": np.array(columns["ids"])})
            return {"rows": [len(columns["ids"])] * len(columns["ids"])}

    counts = Counts(lookup())
    async with serving(counts) as client:
        first, *calls = [client.post("/pipelines/m", json={"ids": [[1]] * n}) for n in (1, 2, 1)]
        replies = await Gate(counts.session).together(client, first, calls)
    assert [reply.json() for reply in replies] == [{"rows": [2, 2]}, {"rows": [1]}]

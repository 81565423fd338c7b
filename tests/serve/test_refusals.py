"""What a server must refuse with its cause, and never ignore."""

import asyncio
import itertools
import re

import numpy as np
import pytest

import flowrt
from flowrt.errors import InvalidArgument
from flowrt.serve import Limits, ModelEntry, create_app
from flowrt.serve.tensors import DTYPES
from tests.pipelines.folders import image_folder, text_folder
from tests.pipelines.generation.models import genai_folder
from tests.serve.support import Gate, body_of, lookup, serving, until

pytestmark = pytest.mark.anyio

TEXT = np.array(["a cat"], object)


@pytest.fixture(scope="module")
def pipelines(tmp_path_factory):
    folder = tmp_path_factory.mktemp
    genai_folder(llm := folder("llm"))
    with flowrt.pipeline("generate", llm, max_new_tokens=2) as generate:
        yield {
            "embed": flowrt.pipeline("embed", text_folder(folder("embed"))),
            "rerank": flowrt.pipeline("rerank", text_folder(folder("rerank"), "score")),
            "classify": flowrt.pipeline("classify", text_folder(folder("classify"), "score")),
            "images": flowrt.pipeline("classify", image_folder(folder("images"))),
            "generate": generate,
        }


@pytest.mark.parametrize("path", ["/v2/models/m/infer", "/pipelines/m", "/v1/embeddings"])
async def test_a_full_queue_reads_no_body(tmp_path, path):
    embed, read = flowrt.pipeline("embed", text_folder(tmp_path)), []

    async def body():
        read.append(True)
        yield b'{"input": "a"}'

    async with serving(embed, limits=Limits(queue=1)) as client:
        gate = Gate(embed.session)
        calls = [await gate.hold(client.infer(text=TEXT))]
        calls.append(asyncio.create_task(client.infer(text=TEXT)))
        await client.until_waiting(1)
        reply = await client.post(path, content=body())
        gate.opened.set()
        await asyncio.gather(*calls)
        assert await client.metric('flowrt_requests_total{model="m",status="429"') == 1
    assert (reply.status_code, read) == (429, [])


@pytest.mark.parametrize("name", ["embed", "generate"])
async def test_a_misspelt_setting(pipelines, name):
    usual = {"binary_data_output": False, "priority": 1, "timeout": 5, "sequence_id": 0}

    def call(parameters):
        fields = body_of(text=TEXT) | {"parameters": parameters}
        return client.post("/v2/models/m/infer", json=fields)

    async with serving(pipelines[name]) as client:
        good, bad = await call(usual), await call(usual | {"dimension": 3})
    assert good.status_code == 200
    assert bad.status_code == 400 and "takes no setting 'dimension'" in bad.text


async def test_generate_is_not_ready_if_its_example_fails(pipelines, caplog):
    async def has_failed():
        return "the prompt is empty" in caplog.text or await is_ready()

    async def is_ready():
        return (await client.get("/v2/health/ready")).is_success

    entry = ModelEntry("m", pipelines["generate"], example={"text": [""]})
    async with serving([entry], ready=False) as client:
        await until(has_failed)
        assert not await is_ready()


def test_generate_takes_no_max_batch_size(pipelines):
    with pytest.raises(InvalidArgument, match="max_sequences"):
        create_app([ModelEntry("m", pipelines["generate"], max_batch_size=2)])


async def test_an_unknown_route_is_not_an_unknown_model():
    async with serving(lookup()) as client:
        replies = [await client.get(path) for path in ("/v1/responses", "/v1/models/x")]
    codes = [(reply.status_code, reply.json()["error"]["code"]) for reply in replies]
    assert codes == [(404, "unknown_url"), (404, "model_not_found")]


@pytest.mark.parametrize("name", ["embed", "rerank", "classify", "images", "generate"])
async def test_built_in_pipelines_name_a_wrong_datatype(pipelines, name):
    shapes = [(), (2,), (2, 1), (1, 0), (1, 2, 2), (1, 2, 2, 3), (1, 3, 2, 2)]
    async with serving(pipelines[name]) as client:
        choices = pipelines[name]._column_choices()
        for names, datatype, shape in itertools.product(choices, DTYPES, shapes):
            is_image = name == "images" and datatype == "UINT8" and shape in shapes[4:6]
            if datatype == "BYTES" or is_image:
                continue
            values = np.ones(shape, DTYPES[datatype])
            reply = await client.infer(**dict.fromkeys(names, values))
            assert reply.status_code == 400, (datatype, shape, reply.text)
            assert re.search("not text|image|must be|message", reply.text), (datatype, shape)

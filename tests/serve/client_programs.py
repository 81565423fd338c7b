"""Programs for Triton's and KServe's clients, which run where flowrt is not installed.

    python client_programs.py triton|kserve HOST:PORT

Each prints what it got, as JSON.
"""

import asyncio
import json
import sys

import numpy as np

IDS = np.array([[1, 2, 3], [4, 5, 6]])
TEXTS = np.array(["the cat sleeps", "a dog"], object)
HALVES = np.array([[0.5, -2]], np.float16)


def triton(address):
    from tritonclient import http, utils

    def given(name, array, **keywords):
        tensor = http.InferInput(name, array.shape, utils.np_to_triton_dtype(array.dtype))
        return [tensor.set_data_from_numpy(array, **keywords)]

    client, ids = http.InferenceServerClient(address), given("ids", IDS)
    as_json = [http.InferRequestedOutput("y", binary_data=False)]
    results = [
        client.infer("lookup", ids),
        client.infer("lookup", given("ids", IDS, binary_data=False), outputs=as_json),
        client.infer("lookup", ids, "1", request_id="a", request_compression_algorithm="gzip"),
        client.infer("lookup", ids, response_compression_algorithm="gzip"),
        client.async_infer("lookup", ids).get_result(),
    ]
    try:
        client.infer("nothing", ids)
    except utils.InferenceServerException as error:
        message = error.message()
    statistics = client.get_inference_statistics("lookup")["model_stats"]
    return {
        "health": [
            client.is_server_live(),
            client.is_server_ready(),
            client.is_model_ready("lookup"),
        ],
        "server": client.get_server_metadata()["name"],
        "input": client.get_model_metadata("lookup")["inputs"][0]["name"],
        "max_batch_size": client.get_model_config("lookup")["max_batch_size"],
        "models": [each["name"] for each in client.get_model_repository_index()],
        "counted": statistics[0]["inference_count"] >= 10,
        "lookups": [result.as_numpy("y").tolist() for result in results],
        "halves": client.infer("halves", given("x", HALVES)).as_numpy("y").tolist(),
        "embedding": client.infer("embed", given("text", TEXTS)).as_numpy("embedding").tolist(),
        "error": message,
    }


async def kserve(address):
    from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig

    client, url = InferenceRESTClient(RESTConfig(protocol="v2")), f"http://{address}"

    async def infer(model, name, datatype, array, **keywords):
        tensor = InferInput(name, list(array.shape), datatype)
        tensor.set_data_from_numpy(array, **keywords)
        reply = await client.infer(url, InferRequest(model, [tensor]), model_name=model)
        return reply.outputs[0].as_numpy().tolist()

    try:
        await infer("nothing", "ids", "INT64", IDS)
    except Exception as error:
        message = str(error)
    checks = client.is_server_live(url), client.is_server_ready(url)
    return {
        "health": [await each for each in (*checks, client.is_model_ready(url, "lookup"))],
        "lookups": [
            await infer("lookup", "ids", "INT64", IDS),
            await infer("lookup", "ids", "INT64", IDS, binary_data=False),
        ],
        "halves": await infer("halves", "x", "FP16", HALVES),
        "embedding": await infer("embed", "text", "BYTES", TEXTS),
        "error": message,
    }


if __name__ == "__main__":
    name, address = sys.argv[1:]
    print(json.dumps(triton(address) if name == "triton" else asyncio.run(kserve(address))))

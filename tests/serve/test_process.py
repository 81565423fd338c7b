"""`flowrt serve` as a real process, with the `openai` client and plain sockets."""

import http.client
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import product

import httpx
import numpy as np
import openai
import pytest

import flowrt
from tests.clusters import Cluster, eventually
from tests.pipelines.folders import embeddings_of, sentences, text_folder
from tests.pipelines.generation.models import genai_folder
from tests.ports import is_listening
from tests.serve.support import (
    TABLE,
    body_of,
    centre,
    lookup,
    outputs_of,
    save,
    server_process,
)
from tests.support import normal

# The client marks its own `completions` as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

KEY = "sesame"
MESSAGES = [{"role": "user", "content": "Hello"}]
# It notes each row, and then waits until the test lets it go on.
HELD = """
import pathlib, time, flowrt

class Held(flowrt.Pipeline):
    def preprocess(self, columns):
        for [number] in columns["ids"]:
            pathlib.Path(f"saw{number}").touch()
        while not pathlib.Path("go").exists():
            time.sleep(0.01)
        return columns
"""
# Its replies overflow a socket's buffers, and its server soon gives up on them.
LARGE = """
import flowrt.serve.server
flowrt.serve.server._SHUTDOWN_SECONDS = 1

class Large(Held):
    def postprocess(self, outputs, inputs):
        return {"text": ["a" * 2**25]}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    save(lookup(), folder / "repository/lookup/2/model.onnx")
    save(centre(), folder / "centre.onnx")
    text_folder(folder / "my-embed")
    (folder / "llm").mkdir()
    genai_folder(folder / "llm")
    models = ["repository", "centre.onnx", "my-embed", "chat=llm"]
    flags = ["--pipeline", "my-embed=embed", "--pipeline", "chat=generate", "--report"]
    flags += ["--set", "chat:max_new_tokens=12"]
    with (
        server_process(folder, *models, *flags, FLOWRT_API_KEY=KEY) as server,
        flowrt.pipeline("generate", folder / "llm", max_new_tokens=12) as server.direct,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY) as server.openai,
    ):
        server.client.headers["Authorization"] = f"Bearer {KEY}"
        yield server


def metric(server, start):
    lines = server.client.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(start))


def post(server, path, fields):
    """Send a request, and leave its reply unread."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=240)
    connection.request("POST", path, json.dumps(fields), {"Authorization": f"Bearer {KEY}"})
    return connection


def test_it_says_at_the_start_what_it_merges(server):
    log = server.log.read_text()
    assert "lookup (version 2): requests of equal shape are merged along 'b'" in log
    assert "centre: requests are never merged, because" in log
    assert "my-embed: requests are merged" in log
    assert "chat: generations join a running batch" in log


def test_openai_models_and_embeddings(server):
    client, texts = server.openai, sentences(3)
    assert {model.id for model in client.models.list()} == {"lookup", "centre", "my-embed", "chat"}
    assert client.models.retrieve("chat").id == "chat"
    reply = client.embeddings.create(model="my-embed", input=texts)
    np.testing.assert_allclose([d.embedding for d in reply.data], embeddings_of(texts), atol=1e-5)


def test_openai_errors(server):
    client = server.openai
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.NotFoundError, match="no model is named 'gpt'"):
        client.completions.create(model="gpt", prompt="a")
    with pytest.raises(openai.BadRequestError, match="context holds"):
        client.completions.create(model="chat", prompt="abc " * 1000, stream=True)
    for asked in ({"logprobs": 0}, {"echo": True}):
        with pytest.raises(openai.BadRequestError, match="is not supported"):
            client.completions.create(model="chat", prompt="a", **asked)


def test_openai_completions(server):
    asked = {"model": "chat", "prompt": ["one", "another one"], "max_tokens": 9}
    wanted = server.direct(asked["prompt"], max_new_tokens=9)["text"]
    whole = server.openai.completions.create(**asked)
    assert [choice.text for choice in whole.choices] == wanted
    streamed = ["", ""]
    for chunk in server.openai.completions.create(**asked, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == wanted
    sampled = server.openai.completions.create(model="chat", prompt="a", n=2, seed=5, temperature=2)
    alone = [server.direct(["a"], seed=seed, temperature=2)["text"][0] for seed in (5, 6)]
    assert [choice.text for choice in sampled.choices] == alone


def test_openai_chat(server):
    generation = server.direct.submit(MESSAGES)
    wanted, asked = generation.result(), {"model": "chat", "messages": MESSAGES}
    whole = server.openai.chat.completions.create(**asked)
    [choice] = whole.choices
    assert (choice.message.role, choice.message.content) == ("assistant", wanted)
    assert choice.finish_reason == generation.finish_reason
    usage = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = server.openai.chat.completions.create(**asked, **usage)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == wanted
    reasons = [chunk.choices[0].finish_reason for chunk in chunks]
    assert reasons == [None] * (len(chunks) - 1) + [generation.finish_reason]
    for counted in (whole.usage, last.usage):
        counts = counted.prompt_tokens, counted.completion_tokens
        assert counts == (generation.prompt_tokens, generation.new_tokens)
    assert last.choices == []


def test_32_callers_get_the_answers_that_they_would_alone(server):
    def infer(model, **feeds):
        # Threads that share an httpx client can close each other's idle connections.
        with closing(post(server, f"/v2/models/{model}/infer", body_of(**feeds))) as connection:
            reply = connection.getresponse()
            return outputs_of(httpx.Response(reply.status, content=reply.read()))

    def call(seed):
        random = np.random.default_rng(seed)
        ids, x = random.integers(10, size=random.integers(1, 3, 2)), normal(3, 2, seed=seed)
        np.testing.assert_array_equal(infer("lookup", ids=ids)["y"], TABLE[ids])
        np.testing.assert_allclose(infer("centre", x=x)["y"], x - x.mean(0), atol=1e-6)
        texts = sentences(1 + seed % 3, seed=seed)
        data = server.openai.embeddings.create(model="my-embed", input=texts).data
        np.testing.assert_allclose([d.embedding for d in data], embeddings_of(texts), atol=1e-5)
        return server.openai.completions.create(model="chat", prompt=f"a {texts[0][:60]}")

    with ThreadPoolExecutor(32) as pool:
        generated = [reply.choices[0].text for reply in pool.map(call, range(64))]
    prompts = [f"a {sentences(1, seed=seed)[0][:60]}" for seed in range(64)]
    assert generated == [server.direct([prompt])["text"][0] for prompt in prompts]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_its_generations(server, stream):
    made, left = (
        'flowrt_tokens_total{kind="output"',
        'flowrt_requests_total{model="chat",status="499',
    )
    before = metric(server, made), metric(server, left)
    asked = {"prompt": ["a", "b"], "n": 128, "min_tokens": 240, "max_tokens": 240, "stream": stream}
    connection = post(server, "/v1/completions", asked)
    eventually(lambda: metric(server, "nv_inference_pending_request_count"))
    busy = server.client.post("/v1/completions", json=asked)
    connection.close()
    eventually(lambda: metric(server, left) == before[1] + 1)
    assert busy.status_code == 429
    assert metric(server, made) - before[0] < 256 * 240
    assert server.openai.completions.create(model="chat", prompt="a", n=128, max_tokens=1)


def test_the_report_covers_pipelines(server):
    server.openai.embeddings.create(model="my-embed", input="a cat")
    server.openai.completions.create(model="chat", prompt="a")
    for name in ("my-embed", "chat"):
        assert f"{name}: the last" in server.client.get(f"/report/{name}").text


@pytest.mark.linux
def test_sigterm_finishes_the_requests_of_clients_that_stayed(tmp_path):
    save(lookup(), tmp_path / "m.onnx")
    (tmp_path / "held.py").write_text(HELD)

    with server_process(tmp_path, "m.onnx", "--pipeline", "held:Held") as server:
        running = post(server, "/pipelines/m", {"ids": [[1]]})
        eventually((tmp_path / "saw1").exists)
        leaving, waiting = (post(server, "/pipelines/m", {"ids": [[i]]}) for i in (2, 3))
        eventually(lambda: metric(server, "nv_inference_pending_request_count") == 2)
        leaving.close()
        eventually(lambda: metric(server, "nv_inference_pending_request_count") == 1)
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: not is_listening(server.port))
        (tmp_path / "go").touch()
        for connection, i in ((running, 1), (waiting, 3)):
            assert json.load(connection.getresponse()) == {"y": TABLE[[[i]]].tolist()}
            connection.close()
        assert server.process.wait(240) == 0
    assert not (tmp_path / "saw2").exists()
    assert "Traceback" not in server.log.read_text()


@pytest.mark.linux
def test_clients_that_are_slow_to_send_or_never_read(tmp_path):
    save(lookup(), tmp_path / "m.onnx")
    (tmp_path / "held.py").write_text(HELD + LARGE)
    flags = "--pipeline", "held:Large", "--limit", "queue=1"
    with server_process(tmp_path, "m.onnx", *flags) as server, ExitStack() as stack:
        stack.enter_context(closing(post(server, "/pipelines/m", {"ids": [[1]]})))
        eventually((tmp_path / "saw1").exists)
        unread = stack.enter_context(closing(post(server, "/pipelines/m", {"ids": [[2]]})))
        eventually(lambda: metric(server, "nv_inference_pending_request_count") == 1)
        for wish, sent in product(("keep-alive", "close"), (0, 2**25)):
            with closing(
                http.client.HTTPConnection("127.0.0.1", server.port, timeout=240)
            ) as sender:
                headers = {"Connection": wish, "Content-Length": str(2**25)}
                sender.request("POST", "/pipelines/m", bytes(sent), headers)
                assert "queue is full" in json.load(sender.getresponse())["error"]
        (tmp_path / "go").touch()
        assert stack.enter_context(unread.getresponse()).status == 200
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(240) == 0


def test_a_cluster_runs_all_but_generation(tmp_path):
    save(lookup(), tmp_path / "m.onnx")
    text_folder(tmp_path / "e")
    for name in ("g", "cluster"):
        (tmp_path / name).mkdir()
    genai_folder(tmp_path / "g")
    flags = ["--pipeline", "e=embed", "--pipeline", "g=generate"]
    with closing(Cluster(tmp_path / "cluster")) as cluster:
        [worker] = cluster.add_workers()
        flags += ["--scheduler", cluster.address, "--worker-wait", 5]
        with server_process(tmp_path, "m.onnx", "e", "g", *flags) as server:
            before = len(cluster.client.get_task_stream())
            reply = server.client.post("/v2/models/m/infer", json=body_of(ids=[[3]]))
            np.testing.assert_array_equal(outputs_of(reply)["y"], TABLE[[[3]]])
            reply = server.client.post("/pipelines/e", json={"text": ["a cat"]})
            np.testing.assert_allclose(
                reply.json()["embedding"], embeddings_of(["a cat"]), atol=1e-5
            )
            assert len(cluster.client.get_task_stream()) >= before + 2
            cluster.kill(worker)
            assert server.client.post("/pipelines/g", json={"text": ["a"]}).status_code == 200
            away = server.client.post("/v2/models/m/infer", json=body_of(ids=[[3]]))
            assert away.status_code == 503 and cluster.address not in away.text

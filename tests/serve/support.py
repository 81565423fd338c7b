"""Small models, requests to an app in this process, and real server processes."""

import asyncio
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import asynccontextmanager, contextmanager
from types import SimpleNamespace

import httpx
import numpy as np
import onnx

import flowrt
from flowrt.serve import create_app
from flowrt.serve.tensors import DATATYPES, DTYPES
from tests.clusters import eventually
from tests.support import normal, parse

JSON_LENGTH = "Inference-Header-Content-Length"
TABLE = normal(10, 4)


def lookup():
    """Its rows are separate, and an id above 9 makes it fail."""
    return parse(
        "g (int64[b, n] ids) => (float[b, n, 4] y) { y = Gather(table, ids) }", table=TABLE
    )


def centre():
    """Its rows interact."""
    return parse("""g (float[b, 2] x) => (float[b, 2] y) <int64[1] axes = {0}>
        { mean = ReduceMean(x, axes)  y = Sub(x, mean) }""")


def identity(kind):
    return parse(f"g ({kind}[b, n] x) => ({kind}[b, n] y) {{ y = Identity(x) }}", opset=21)


def save(model, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return path


def tensor(name, array):
    array = np.asarray(array)
    fields = {"name": name, "datatype": DATATYPES[array.dtype], "shape": list(array.shape)}
    return fields | {"data": array.ravel().tolist()}


def body_of(**arrays):
    return {"inputs": [tensor(name, array) for name, array in arrays.items()]}


def binary_request(fields, *raw):
    head = json.dumps(fields).encode()
    return {"content": b"".join([head, *raw]), "headers": {JSON_LENGTH: str(len(head))}}


def outputs_of(reply):
    assert reply.status_code == 200, reply.text
    return {
        out["name"]: np.array(out["data"], DTYPES[out["datatype"]]).reshape(out["shape"])
        for out in reply.json()["outputs"]
    }


def batch_of(reply):
    """How many requests ran together with this one, itself included."""
    return int(re.search(r"batch;desc=(\d+)", reply.headers["Server-Timing"])[1])


async def until(condition):
    async with asyncio.timeout(240):
        while not await condition():
            await asyncio.sleep(0.005)


class Client(httpx.AsyncClient):
    async def infer(self, name="m", /, **arrays):
        return await self.post(f"/v2/models/{name}/infer", content=json.dumps(body_of(**arrays)))

    async def metric(self, name):
        lines = (await self.get("/metrics")).text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))

    async def until_waiting(self, count):
        async def reached():
            return await self.metric("nv_inference_pending_request_count") == count

        await until(reached)


@asynccontextmanager
async def serving(models, *, ready=True, **keywords):
    """A client of an app for these models. A lone one is named "m"."""
    if not isinstance(models, dict | list):
        models = {"m": models}
    if isinstance(models, dict):
        models = {
            name: flowrt.InferenceSession(model) if isinstance(model, onnx.ModelProto) else model
            for name, model in models.items()
        }
    app = create_app(models, **keywords)
    client = Client(transport=httpx.ASGITransport(app), base_url="http://test")

    async def is_ready():
        return not ready or (await client.get("/v2/health/ready")).is_success

    async with app.router.lifespan_context(app), client:
        await until(is_ready)
        yield client


class Gate:
    """Holds up a session's runs, so that a test decides which requests wait together."""

    def __init__(self, session):
        self.opened, self.entered = threading.Event(), threading.Event()
        self.feeds, self.options = [], []
        run = session.run

        def gated(names, feeds, options=None):
            self.feeds.append(feeds)
            self.options.append(options)
            self.entered.set()
            assert self.opened.wait(240)
            return run(names, feeds, options)

        session.run = gated

    async def hold(self, call):
        """Start a request, and return its task once the model is busy with it."""
        task = asyncio.create_task(call)
        assert await asyncio.to_thread(self.entered.wait, 240)
        return task

    async def together(self, client, first, calls):
        """The replies to `calls`, which all wait, in this order, while `first` runs."""
        held, tasks = await self.hold(first), []
        for call in calls:
            tasks.append(asyncio.create_task(call))
            await client.until_waiting(len(tasks))
        self.opened.set()
        assert (await held).status_code == 200
        return await asyncio.gather(*tasks)


@contextmanager
def server_process(folder, *arguments, **environment):
    """`flowrt serve` on a free port of 127.0.0.1, once it is ready."""
    log = folder / "server.log"
    command = [sys.executable, "-m", "flowrt", "serve", *map(str, arguments), "--port", "0"]
    with log.open("w") as file:
        process = subprocess.Popen(command, stderr=file, cwd=folder, env=os.environ | environment)

    def address():
        assert process.poll() is None, log.read_text()
        return re.search(r"Listening on (http://127\.0\.0\.1:(\d+))\n", log.read_text())

    try:
        url, port = eventually(address).groups()
        with httpx.Client(base_url=url, timeout=240, trust_env=False) as client:
            eventually(lambda: client.get("/v2/health/ready").is_success)
            yield SimpleNamespace(url=url, port=int(port), client=client, process=process, log=log)
    finally:
        process.kill()
        process.wait()

"""`flowrt serve` on MiniLM, with sentences of mixed lengths, one to a request.

    python examples/benchmarks/serve.py throughput   # 16 callers, against Triton and Starlette
    python examples/benchmarks/serve.py lone         # what HTTP and the queue add to one request
    python examples/benchmarks/serve.py overload     # a minute at five times the capacity

Triton needs NumPy 1. Install it in another environment, and set TRITON_PYTHON to its Python:

    pip install nvidia-pytriton onnxruntime "tokenizers<1" "numpy<2"

Each peer runs twice: with all cores for one batch, and with a one-thread instance for each core.
All servers listen on 127.0.0.1, take turns, and share the cores with the callers.
"""

import argparse
import asyncio
import base64
import json
import os
import re
import socket
import struct
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import numpy as np
import psutil
import uvloop
from huggingface_hub import hf_hub_download

import flowrt
from flowrt_kernels.cores import available_cores

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
PEERS = Path(__file__).with_name("serve_peers.py")
CALLERS = 16
MOST_CONNECTIONS = 900
# onnxruntime reports its use to Microsoft, and Triton's AWS SDK may look for a cloud's metadata.
OFFLINE = {"ORT_DISABLE_TELEMETRY": "1", "AWS_EC2_METADATA_DISABLED": "true"}


def sentences(count: int) -> list[str]:
    """Common words, 3 to 100 of them. The lengths are log-normal, as real sentences' are."""
    tokenizer = json.loads(Path(hf_hub_download(REPOSITORY, "tokenizer.json")).read_bytes())
    words = [word for word in tokenizer["model"]["vocab"] if re.fullmatch("[a-z]{2,}", word)]
    random = np.random.default_rng(0)
    lengths = random.lognormal(np.log(18), 0.6, count).clip(3, 100).astype(int)
    return [" ".join(words[i] for i in random.integers(5000, size=n)) + "." for n in lengths]


@dataclass
class Server:
    name: str
    port: int
    process: subprocess.Popen

    def request(self, text: str, path: str = "/v1/embeddings") -> bytes:
        """What the `openai` client sends, or for Triton what tritonclient does."""
        body = json.dumps({"model": "minilm", "input": text, "encoding_format": "base64"}).encode()
        headers = ""
        if self.name.startswith("triton"):
            raw = struct.pack("<I", len(text)) + text.encode()
            tensor = {"name": "text", "datatype": "BYTES", "shape": [1, 1]}
            tensor["parameters"] = {"binary_data_size": len(raw)}
            head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}})
            path, body = "/v2/models/minilm/infer", head.encode() + raw
            headers = f"Inference-Header-Content-Length: {len(head)}\r\n"
        start = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
        return f"{start}{headers}\r\n".encode() + body

    def vector(self, reply: bytes) -> np.ndarray:
        if self.name.startswith("triton"):
            return np.frombuffer(reply[-384 * 4 :], np.float32)
        encoded = json.loads(reply)["data"][0]["embedding"]
        return np.frombuffer(base64.b64decode(encoded), np.float32)


class Connection:
    """As little HTTP as will do, so that the callers take little of the cores."""

    @classmethod
    async def open(cls, server: Server) -> "Connection":
        self = cls()
        self.reader, self.writer = await asyncio.open_connection("127.0.0.1", server.port)
        return self

    async def ask(self, request: bytes) -> tuple[int, bytes, float]:
        started = time.perf_counter()
        self.writer.write(request)
        head = await self.reader.readuntil(b"\r\n\r\n")
        length = re.search(rb"(?i)\ncontent-length: (\d+)", head)
        body = await self.reader.readexactly(int(length[1]))
        return int(head[9:12]), body, time.perf_counter() - started

    async def seconds(self, request: bytes) -> float:
        status, body, seconds = await self.ask(request)
        if status != 200:
            raise RuntimeError(f"status {status}: {body[:200]}")
        return seconds


@contextmanager
def started(name: str, instances: int = 1) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    if name == "flowrt":
        command = [sys.executable, "-m", "flowrt", "serve", f"minilm=hf://{REPOSITORY}"]
        command += ["--pipeline", "embed", "--port", port]
    else:
        python = os.environ["TRITON_PYTHON"] if name == "triton" else sys.executable
        files = [hf_hub_download(REPOSITORY, n) for n in ("onnx/model.onnx", "tokenizer.json")]
        threads = available_cores() // instances
        command = [python, PEERS, name, *files, port, instances, threads]
        name = f"{name} {instances}x{threads}"
    process = subprocess.Popen(
        [*map(str, command)], stdout=subprocess.DEVNULL, env=os.environ | OFFLINE
    )
    try:
        yield Server(name, port, process)
    finally:
        children = psutil.Process(process.pid).children(True) if process.poll() is None else []
        process.terminate()
        process.wait()
        for child in psutil.wait_procs(children, timeout=5)[1]:
            child.kill()


async def wait_until_ready(server: Server) -> None:
    path = "/v2/models/minilm/ready" if server.name.startswith("triton") else "/v2/health/ready"
    while server.process.poll() is None:
        try:
            connection = await Connection.open(server)
            status, *_ = await connection.ask(f"GET {path} HTTP/1.1\r\nHost: a\r\n\r\n".encode())
            connection.writer.close()
            if status == 200:
                return
        except (OSError, asyncio.IncompleteReadError):
            pass
        await asyncio.sleep(0.2)
    raise RuntimeError(f"{server.name} did not start")


async def closed_loop(server: Server, texts: list[str]) -> tuple[float, list[float], np.ndarray]:
    """Each caller asks again once answered. Gives requests a second, latencies and vectors."""
    requests = enumerate([server.request(text) for text in texts])
    replies = [None] * len(texts)

    async def call(connection: Connection) -> None:
        for index, request in requests:
            replies[index] = await connection.ask(request)
        connection.writer.close()

    connections = [await Connection.open(server) for _ in range(CALLERS)]
    start = time.perf_counter()
    await asyncio.gather(*map(call, connections))
    rate = len(texts) / (time.perf_counter() - start)
    vectors = np.array([server.vector(body) for _, body, _ in replies])
    return rate, [seconds for *_, seconds in replies], vectors


async def throughput(stack: ExitStack, arguments: argparse.Namespace) -> None:
    peers = ["starlette", "triton"] if "TRITON_PYTHON" in os.environ else ["starlette"]
    servers = [stack.enter_context(started("flowrt"))]
    for peer in peers:
        servers += [stack.enter_context(started(peer, n)) for n in sorted({1, available_cores()})]
    for server in servers:
        await wait_until_ready(server)
    size = arguments.requests
    texts = sentences(size * (arguments.rounds + 1))
    rates, latencies = {s.name: [] for s in servers}, {s.name: [] for s in servers}
    for number in range(arguments.rounds + 1):
        expected = None
        for server in servers[:: 1 if number % 2 else -1]:
            rate, seconds, vectors = await closed_loop(server, texts[number * size :][:size])
            expected = vectors if expected is None else expected
            np.testing.assert_allclose(vectors, expected, 0, 1e-4 * np.abs(expected).max())
            if number:  # The first round warms up.
                rates[server.name].append(rate)
                latencies[server.name] += seconds
            await asyncio.sleep(0.1)  # Lets spinning threads go to sleep.
    print(f"{'server':16}{'requests/s':>11}{'p50 ms':>8}{'p99 ms':>8}   flowrt's ratio (range)")
    for name, own in rates.items():
        ratios = [ours / theirs for ours, theirs in zip(rates["flowrt"], own, strict=True)]
        p50, p99 = np.percentile(latencies[name], [50, 99]) * 1e3
        spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{name:16}{median(own):11.0f}{p50:8.1f}{p99:8.1f}   {spread}")
    if "triton" not in peers:
        print("Triton was left out, because TRITON_PYTHON is not set.")


async def lone(stack: ExitStack, arguments: argparse.Namespace) -> None:
    server, plain = (stack.enter_context(started(name)) for name in ("flowrt", "starlette"))
    embed = stack.enter_context(flowrt.pipeline("embed", f"hf://{REPOSITORY}"))
    for each in (server, plain):
        await wait_until_ready(each)
    to_flowrt, to_plain = await Connection.open(server), await Connection.open(plain)

    async def direct(text: str) -> float:
        start = time.perf_counter()
        embed([text])
        return time.perf_counter() - start

    ways = {
        "flowrt serve": lambda text: to_flowrt.seconds(server.request(text)),
        "direct call": direct,
        "empty route": lambda text: to_plain.seconds(plain.request(text, "/empty")),
    }
    texts, times = sentences(50), {name: [] for name in ways}
    for _ in range(3 * arguments.rounds + 1):
        for name, way in ways.items():
            times[name].append([await way(text) for text in texts])
            await asyncio.sleep(0.1)
    each = {name: np.median(rounds[1:], axis=0) * 1e3 for name, rounds in times.items()}
    each["added"] = each["flowrt serve"] - each["direct call"] - each["empty route"]
    for name, milliseconds in each.items():
        print(f"{name:14}{np.median(milliseconds):6.2f} ms")


async def overload(stack: ExitStack, arguments: argparse.Namespace) -> None:
    server = stack.enter_context(started("flowrt"))
    await wait_until_ready(server)
    texts = sentences(1000)
    await closed_loop(server, texts)
    capacity, *_ = await closed_loop(server, texts)
    requests = cycle([server.request(text) for text in texts])
    process = psutil.Process(server.process.pid)
    idle = [await Connection.open(server) for _ in range(MOST_CONNECTIONS)]
    probe, statuses, refusals, tasks = idle.pop(), Counter(), [], set()
    before = median([await probe.seconds(server.request(text)) for text in texts[:20]])

    async def call(connection: Connection, request: bytes) -> None:
        status, _, seconds = await connection.ask(request)
        statuses[status] += 1
        if status == 429:
            refusals.append(seconds)
        idle.append(connection)

    print(f"capacity {capacity:.0f} requests/s; sending {5 * capacity:.0f} a second")
    start, sent, shown = time.perf_counter(), 0, 0
    while (now := time.perf_counter() - start) < arguments.seconds:
        for request in islice(requests, min(int(5 * capacity * now) - sent, len(idle))):
            tasks.add(task := asyncio.create_task(call(idle.pop(), request)))
            task.add_done_callback(tasks.discard)
            sent += 1
        if now >= shown:
            print(f"{shown:3} s  {process.memory_info().rss / 2**20:5.0f} MiB  {dict(statuses)}")
            shown += 10
        await asyncio.sleep(0.005)
    stopped = time.perf_counter()
    await asyncio.gather(*tasks)
    drained = time.perf_counter() - stopped
    print(f"end    {process.memory_info().rss / 2**20:5.0f} MiB  {dict(statuses)}")
    after = median([await probe.seconds(server.request(text)) for text in texts[:20]])
    p50, p99 = np.percentile(refusals, [50, 99]) * 1e3
    print(f"sent {sent / now:.0f} a second; a refusal took {p50:.1f} ms (p99 {p99:.1f} ms)")
    print(f"the queue was empty {drained:.2f} s after the load stopped")
    print(f"a lone request took {before * 1e3:.1f} ms before, and {after * 1e3:.1f} ms right after")


def main() -> None:
    benchmarks = {each.__name__: each for each in (throughput, lone, overload)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("benchmarks", nargs="+", choices=benchmarks)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--requests", type=int, default=400, help="for each server in each round")
    parser.add_argument("--seconds", type=float, default=60, help="of overload")
    arguments = parser.parse_args()
    for name in arguments.benchmarks:
        with ExitStack() as stack:
            uvloop.run(benchmarks[name](stack, arguments))


if __name__ == "__main__":
    main()

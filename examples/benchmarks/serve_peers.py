"""The servers that serve.py compares with. Both tokenize, run onnxruntime and take the mean.

    python serve_peers.py starlette|triton MODEL.onnx tokenizer.json PORT INSTANCES THREADS

It does not import flowrt, since Triton needs NumPy 1 and so an environment of its own.
"""

import asyncio
import base64
import os
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
from tokenizers import Tokenizer


def embedder(model: str, tokenizer_file: str, threads: int):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options)
    tokenizer = Tokenizer.from_file(tokenizer_file)
    if hasattr(tokenizer, "compile"):  # tokenizers 1.0
        tokenizer.padding = None
        tokenizer = tokenizer.compile()
    else:
        tokenizer.no_padding()

    def embed(texts: list[str]) -> np.ndarray:
        rows = [tokenizer.encode(text).ids for text in texts]
        ids = np.zeros((len(rows), max(map(len, rows))), np.int64)
        for padded, row in zip(ids, rows, strict=True):
            padded[: len(row)] = row
        mask = (ids != 0).astype(np.int64)
        feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        weights = (mask / mask.sum(1, keepdims=True)).astype(np.float32)
        return (weights[:, None] @ session.run(None, feeds)[0])[:, 0]

    return embed


def serve_starlette(embed, port: int, instances: int) -> None:
    import uvicorn
    from starlette.applications import Starlette
    from starlette.responses import JSONResponse
    from starlette.routing import Route

    pool = ThreadPoolExecutor(instances)

    async def embeddings(request):
        text = (await request.json())["input"]
        [vector] = await asyncio.get_running_loop().run_in_executor(pool, embed, [text])
        return JSONResponse({"data": [{"embedding": base64.b64encode(vector).decode()}]})

    async def empty(request):
        return JSONResponse({})

    routes = [Route("/v1/embeddings", embeddings, methods=["POST"])]
    routes += [Route("/empty", empty, methods=["POST"]), Route("/v2/health/ready", empty)]
    app = Starlette(routes=routes)
    uvicorn.run(app, host="127.0.0.1", port=port, log_level="warning", timeout_keep_alive=600)


def serve_triton(embed, port: int, instances: int, max_batch_size: int) -> None:
    from pytriton.decorators import batch
    from pytriton.model_config import DynamicBatcher, ModelConfig, Tensor
    from pytriton.triton import Triton, TritonConfig

    def instance():
        @batch
        def infer(text):
            return {"embedding": embed([item.decode() for item in text[:, 0]])}

        return infer

    # Triton embeds Python, and must load this interpreter's library and not the system's.
    os.environ["LD_LIBRARY_PATH"] = sysconfig.get_config_var("LIBDIR")
    config = TritonConfig(
        http_address="127.0.0.1",
        http_port=port,
        allow_grpc=False,
        allow_metrics=False,
        allow_sagemaker=False,
        allow_vertex_ai=False,
    )
    with Triton(config=config) as triton:
        triton.bind(
            model_name="minilm",
            infer_func=[instance() for _ in range(instances)],
            inputs=[Tensor(name="text", dtype=bytes, shape=(1,))],
            outputs=[Tensor(name="embedding", dtype=np.float32, shape=(-1,))],
            config=ModelConfig(max_batch_size=max_batch_size, batcher=DynamicBatcher()),
        )
        triton.serve()


if __name__ == "__main__":
    peer, model, tokenizer_file = sys.argv[1:4]
    port, instances, threads = map(int, sys.argv[4:7])
    embed = embedder(model, tokenizer_file, threads)
    if peer == "starlette":
        serve_starlette(embed, port, instances)
    else:
        serve_triton(embed, port, instances, max_batch_size=16)

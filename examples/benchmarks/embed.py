"""Time MiniLM from raw sentences of mixed lengths to unit vectors, beside its peers.

    pip install ".[heavy,text]"
    python examples/benchmarks/embed.py [--threads 2] [--sentences 1000] [--rounds 3]

The sentences are those of Python's own manual. Each round draws other ones, so that no engine
has met its batches before, and gives them to every engine in turn, forwards or backwards. The
peers get them sorted by length, in batches of 32. A ratio is the median over the rounds.
"""

import argparse
import os
import re
import statistics
import time
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download

import flowrt

ONNX, ORIGINAL = "Xenova/all-MiniLM-L6-v2", "sentence-transformers/all-MiniLM-L6-v2"
MAX_LENGTH, BATCH = 256, 32


def manual_sentences() -> list[str]:
    paragraphs = [" ".join(p.split()) for text in topics.values() for p in text.split("\n\n")]
    found = {s for paragraph in paragraphs for s in re.split(r"(?<=[.?!]) (?=[A-Z])", paragraph)}
    return sorted(s for s in found if s[:1].isupper() and s.endswith(".") and " " in s)


def with_flowrt(threads: int, precision: str = "float32"):
    options = flowrt.SessionOptions(num_threads=threads, precision=precision)
    options.log_severity_level = 3
    settings = {"pooling": "mean", "normalize": True, "max_length": MAX_LENGTH}
    embed = flowrt.pipeline("embed", f"hf://{ONNX}", options, **settings)
    return lambda texts: embed(texts)["embedding"]


def with_onnxruntime(threads: int, file: str = "model.onnx"):
    import onnxruntime
    import tokenizers

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX, f"onnx/{file}"), options)
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(ONNX, "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # from tokenizers 1.0
        tokenizer.padding, tokenizer.truncation = None, tokenizers.Truncation(MAX_LENGTH)
        tokenizer = tokenizer.compile()
    else:
        tokenizer.no_padding()
        tokenizer.enable_truncation(MAX_LENGTH)
    encode = getattr(tokenizer, "encode_batch_fast", tokenizer.encode_batch)

    def embed(texts):
        rows = [encoding.ids for encoding in encode(texts)]
        order = np.argsort([-len(row) for row in rows])
        vectors = np.empty((len(rows), 384), np.float32)
        for batch in np.split(order, range(BATCH, len(order), BATCH)):
            ids = np.zeros((len(batch), len(rows[batch[0]])), np.int64)
            for target, index in zip(ids, batch, strict=True):
                target[: len(rows[index])] = rows[index]
            mask = (ids != 0).astype(np.int64)
            feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
            [states] = session.run(None, feeds)
            vectors[batch] = np.einsum("rt,rts->rs", mask.astype(np.float32), states)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


def with_sentence_transformers(threads: int):
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    return partial(SentenceTransformer(ORIGINAL, device="cpu").encode, batch_size=BATCH)


def with_fastembed(threads: int):
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    source = ModelSource(hf=ONNX)
    TextEmbedding.add_custom_model(ONNX, PoolingType.MEAN, True, source, 384, "onnx/model.onnx")
    for name in ("config", "tokenizer", "tokenizer_config", "special_tokens_map"):
        folder = str(Path(hf_hub_download(ONNX, f"{name}.json")).parent)
    model = TextEmbedding(ONNX, threads=threads, specific_model_path=folder)
    model.model.tokenizer.enable_truncation(MAX_LENGTH)
    model.model.tokenizer.enable_padding()  # to the batch's longest, and not to the file's 128

    def embed(texts):
        order = np.argsort([len(text) for text in texts])
        vectors = np.array(list(model.embed([texts[i] for i in order], batch_size=BATCH)))
        return vectors[np.argsort(order)]

    return embed


ENGINES = {
    "onnxruntime": with_onnxruntime,
    "flowrt": with_flowrt,
    "flowrt-int8": partial(with_flowrt, precision="int8"),
    "onnxruntime-quantized": partial(with_onnxruntime, file="model_quantized.onnx"),
    "sentence-transformers": with_sentence_transformers,
    "fastembed": with_fastembed,
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Time embedding sentences, beside the peers.")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--sentences", type=int, default=1000, help="in each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    arguments = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    engines = {}
    for name in dict.fromkeys(["onnxruntime", *arguments.engines]):
        try:
            engines[name] = ENGINES[name](arguments.threads)
        except ModuleNotFoundError as error:
            if name == "onnxruntime":
                raise
            print(f"{name} is left out: {error}")
    sentences, random = manual_sentences(), np.random.default_rng(0)
    for embed in engines.values():
        embed(random.choice(sentences, 2 * BATCH).tolist())
    seconds, cosines = {name: [] for name in engines}, dict.fromkeys(engines, 1.0)
    for turn in range(arguments.rounds):
        texts, vectors = random.choice(sentences, arguments.sentences).tolist(), {}
        for name in list(engines)[:: -1 if turn % 2 else 1]:
            time.sleep(0.2)  # The last engine's threads may still be spinning.
            start = time.perf_counter()
            vectors[name] = engines[name](texts)
            seconds[name].append(time.perf_counter() - start)
        for name in engines:
            least = (vectors[name] * vectors["onnxruntime"]).sum(1).min()
            cosines[name] = min(cosines[name], least)
    print(f"{'':24}{'sentences/s':>12}{'x onnxruntime':>15}{'least cosine':>14}")
    for name, times in seconds.items():
        ratio = statistics.median(np.divide(seconds["onnxruntime"], times))
        rate = arguments.sentences / statistics.median(times)
        print(f"{name:24}{rate:12,.0f}{ratio:15.2f}{cosines[name]:14.5f}")


if __name__ == "__main__":
    main()

"""onnxruntime-genai and llama.cpp, for `generate.py`, which runs this in the peers' environment.

Each line of input is JSON for `[engine, prompts, new tokens]`. The answer has the seconds until
every prompt has its first token, and the greedy tokens a second from then on.
"""

import ctypes
import json
import logging
import math
import os
import sys
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


class Genai:
    def __init__(self, folder: str, threads: int) -> None:
        import onnxruntime_genai

        self.library, config = onnxruntime_genai, onnxruntime_genai.Config(folder)
        decoder = {"session_options": {"intra_op_num_threads": threads}}
        config.overlay(json.dumps({"model": {"decoder": decoder}}))
        self.model = onnxruntime_genai.Model(config)

    def steps(self, prompts: list[list[int]], new: int) -> Iterator[None]:
        parameters, length = self.library.GeneratorParams(self.model), len(prompts[0]) + new
        parameters.set_search_options(max_length=length, min_length=length, batch_size=len(prompts))
        generator = self.library.Generator(self.model, parameters)
        yield
        generator.append_tokens(np.array(prompts, np.int32))
        for _ in range(new):
            generator.generate_next_token()
            yield


class LlamaCpp:
    """Through its C interface, as llama-batched-bench calls it."""

    def __init__(self, file: str, threads: int, flash_attention: bool) -> None:
        import llama_cpp as llama

        self.llama, self.threads, self.flash_attention = llama, threads, flash_attention
        logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
        llama.llama_backend_init()
        self.model = llama.llama_model_load_from_file(
            self.quantized(Path(file)), llama.llama_model_default_params()
        )
        self.vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.model))
        self.batch = llama.llama_batch_init(2048, 0, 1)

    def quantized(self, original: Path) -> bytes:
        target = original.with_suffix(".q4_0.gguf")
        if not target.exists():
            parameters = self.llama.llama_model_quantize_default_params()
            parameters.ftype = self.llama.LLAMA_FTYPE_MOSTLY_Q4_0
            self.llama.llama_model_quantize(
                bytes(original), bytes(target), ctypes.byref(parameters)
            )
        return bytes(target)

    def steps(self, prompts: list[list[int]], new: int) -> Iterator[None]:
        parameters = self.llama.llama_context_default_params()
        parameters.n_threads = parameters.n_threads_batch = self.threads
        parameters.n_seq_max, parameters.flash_attn_type = len(prompts), self.flash_attention
        parameters.n_ctx = len(prompts) * 256 * math.ceil((len(prompts[0]) + new) / 256)
        context = self.llama.llama_init_from_model(self.model, parameters)
        self.decode(context, [prompt[:2] for prompt in prompts], 0)
        self.llama.llama_memory_clear(self.llama.llama_get_memory(context), False)
        yield
        tokens, start = prompts, 0
        for _ in range(new):
            tokens, start = self.decode(context, tokens, start), start + len(tokens[0])
            yield
        self.llama.llama_free(context)

    def decode(self, context: object, tokens: list[list[int]], start: int) -> list[list[int]]:
        batch, length = self.batch, len(tokens[0])
        batch.n_tokens = len(tokens) * length
        for index in range(batch.n_tokens):
            sequence, place = divmod(index, length)
            batch.token[index], batch.pos[index] = tokens[sequence][place], start + place
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
            batch.logits[index] = place == length - 1
        if status := self.llama.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        logits = self.llama.llama_get_logits(context)
        return (
            np.ctypeslib.as_array(logits, (len(tokens), self.vocabulary))
            .argmax(1)[:, None]
            .tolist()
        )


def main(folder: str, gguf: str, threads: str) -> None:
    @cache
    def engine(name: str) -> Genai | LlamaCpp:
        if name == "onnxruntime-genai":
            return Genai(folder, int(threads))
        return LlamaCpp(gguf, int(threads), "flash" in name)

    for line in sys.stdin:
        name, prompts, new = json.loads(line)
        start, first, *later = (time.perf_counter() for _ in engine(name).steps(prompts, new))
        rate = len(later) * len(prompts) / (later[-1] - first) if later else 0
        print(json.dumps([first - start, rate]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Time generation on int4 SmolLM2 against onnxruntime-genai and llama.cpp, in alternating rounds.

    python examples/benchmarks/generate.py smollm2-int4/ smollm2-f16.gguf

The peers run in the Python that GENAI_PYTHON names. With DIR a snapshot of
HuggingFaceTB/SmolLM2-135M-Instruct, prepare them there:

    CMAKE_ARGS=-DGGML_NATIVE=ON pip install llama-cpp-python onnxruntime-genai
    python -m onnxruntime_genai.models.builder -i DIR -o smollm2-int4 -p int4 -e cpu
    python llama.cpp/convert_hf_to_gguf.py DIR --outtype f16 --outfile smollm2-f16.gguf

The GGUF file is quantized to Q4_0 on the first run. Every prompt is new, so no prefix is reused.
flowrt is timed through its pipeline, from text to text, and the peers from tokens to tokens.
"""

import argparse
import gc
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import flowrt
from flowrt.pipelines.generation import Generate
from flowrt_kernels.simd.kernels.peaks import memory_bytes_per_second
from flowrt_kernels.simd.kernels.products.block_weights import PackedBlocks

PEERS = "onnxruntime-genai", "llama.cpp", "llama.cpp, flash attention"
# Sequences, tokens in each prompt, and new tokens.
CASES = {
    "prompt of 512": (1, 512, 1),
    "decoding after 32": (1, 32, 65),
    "decoding after 1,024": (1, 1024, 65),
    "16 sequences at once": (16, 32, 33),
}


def time_flowrt(chat: Generate, texts: list[str], new: int) -> tuple[float, float]:
    """The seconds until every text has its first token, and the tokens a second from then on."""
    start = time.perf_counter()
    running = [chat.submit(text, max_new_tokens=new, min_new_tokens=new) for text in texts]
    next(iter(running[-1]), None)
    first, before = time.perf_counter(), sum(each.new_tokens for each in running)
    for each in running:
        each.result()
    rate = (new * len(texts) - before) / (time.perf_counter() - first)
    if any(each.cached_tokens > 1 or each.new_tokens != new for each in running):
        raise RuntimeError("a prefix was reused, or a text ended early")
    return first - start, rate


def measure(chat: Generate, peers: subprocess.Popen, case: str, rounds: int) -> dict[str, list]:
    """Tokens a second in each round. A first round, which warms up, is left out."""
    sequences, length, new = CASES[case]
    words = [chat.tokenizer.decode([token]) for token in range(1000, 9000)]
    words = [word for word in words if word[0] == " " and word[1:].isalpha()]
    engines, random = ["flowrt", *PEERS], np.random.default_rng(CASES[case])
    rates = {name: [] for name in engines}
    for number in range(rounds + 1):
        texts = ["".join(row) for row in random.choice(words, (sequences, length))]
        prompts = [chat.tokenizer.encode(text) for text in texts]
        if {len(prompt) for prompt in prompts} != {length}:
            raise RuntimeError("a word is not one token")
        for name in engines[number % len(engines) :] + engines[: number % len(engines)]:
            time.sleep(0.1)  # The last engine's idle threads stop spinning.
            if name == "flowrt":
                seconds, rate = time_flowrt(chat, texts, new)
            else:
                print(json.dumps([name, prompts, new]), file=peers.stdin, flush=True)
                seconds, rate = json.loads(peers.stdout.readline())
            rates[name].append(rate if new > 1 else length / seconds)
    return {name: measured[1:] for name, measured in rates.items()}


def bytes_for_a_token(chat: Generate, held: int) -> int:
    """The weights as packed, which is less than their file, and the cache of `held` tokens."""
    packed = [each for each in gc.get_objects() if type(each) is PackedBlocks]
    weights = sum(array.nbytes for each in packed for array in each.arrays)
    return weights + held * sum(4 * n.heads * (n.depth + n.width) for n in chat._layout.layers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="onnxruntime-genai's int4 export")
    parser.add_argument("gguf", type=Path, help="the same model as a float16 GGUF file")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    python = os.environ.get("GENAI_PYTHON", sys.executable)
    command = [python, Path(__file__).with_name("generate_peers.py"), arguments.folder]
    command += [arguments.gguf, str(arguments.threads)]
    bandwidth = memory_bytes_per_second(arguments.threads)
    print(f"Memory on {arguments.threads} threads: {bandwidth / 1e9:.1f} GB/s\n")
    columns = "tokens a second", "flowrt", *PEERS, "against the fastest", "share of bandwidth"
    print(f"| {' | '.join(columns)} |\n|---{'|--:' * (len(columns) - 1)}|")
    options = flowrt.SessionOptions(num_threads=arguments.threads)
    with (
        flowrt.pipeline("generate", arguments.folder, options) as chat,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as peers,
    ):
        for case in arguments.only:
            rates = measure(chat, peers, case, arguments.rounds)
            medians = {name: statistics.median(measured) for name, measured in rates.items()}
            fastest, (sequences, length, new) = max(PEERS, key=medians.get), CASES[case]
            ratios = np.divide(rates["flowrt"], rates[fastest])
            read = bytes_for_a_token(chat, length + new // 2) * medians["flowrt"]
            cells = [case, *(f"{rate:,.0f}" for rate in medians.values())]
            cells.append(f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})")
            cells.append(f"{read / bandwidth:.0%}" if sequences == 1 and new > 1 else "")
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

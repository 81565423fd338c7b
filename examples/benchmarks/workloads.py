"""What `compare.py` times: a model, and a way to keep one runtime busy with it."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

Feeds = dict[str, np.ndarray]
Run = Callable[[Feeds], list]


@dataclass(frozen=True)
class Workload:
    model: str
    feeds: Callable[[], Feeds]
    """The input on which outputs are checked. Unless there is a `job`, it is timed too."""
    job: Callable[[Run, Feeds], Iterator[None]] | None = None
    """Takes `calls` calls at each step. Every runtime takes the same steps."""
    calls: int = 1
    answer: Callable[[Run, Feeds], list] = lambda run, feeds: run(feeds)
    """The results that are checked."""
    original: str | None = None
    """For a quantized model, the float32 one that it was made from."""
    precision: str = "float32"
    """With another, flowrt quantizes `original` itself, and only the peers read `model`."""


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def images(name: str, *shape: int) -> Callable[[], Feeds]:
    return lambda: {name: normal(*shape)}


def text(batch: int, length: int) -> Feeds:
    tokens = np.random.default_rng(0).integers(1000, 20_000, (batch, length))
    ones = np.ones_like(tokens)
    return {"input_ids": tokens, "attention_mask": ones, "token_type_ids": 0 * ones}


def speech_chunk() -> Feeds:
    state = np.zeros((1, 1, 128), np.float32)
    return {"input": normal(1, 576) / 10, "h": state, "c": state}


def prompt() -> Feeds:
    tokens = np.random.default_rng(0).integers(1000, 20_000, (1, 16))
    nothing = np.zeros((1, 12, 0, 64), np.float32)
    past = {f"past_key_values.{i}.{part}": nothing for i in range(6) for part in ("key", "value")}
    mask, positions = np.ones_like(tokens), np.arange(16)[None]
    return {"input_ids": tokens, "attention_mask": mask, "position_ids": positions} | past


def smollm_prompt(length: int, cache_dtype: type = np.float32) -> Feeds:
    """The cache is in the order of the model's outputs: all keys, and then all values."""
    tokens, nothing = text(1, length), np.zeros((1, 3, 0, 64), cache_dtype)
    past = {f"past_key_values.{i}.{part}": nothing for part in ("key", "value") for i in range(30)}
    return {name: tokens[name] for name in ("input_ids", "attention_mask")} | past


def phonemes() -> Feeds:
    """Eight made-up words. In Kokoro's vocabulary 0 ends a text, 16 is a space and 50 is "h"."""
    words = np.random.default_rng(0).integers(50, 69, (8, 5))
    words[:, -1] = 16
    tokens = np.pad(words.ravel(), 1)[None]
    return {"input_ids": tokens, "style": normal(1, 256) / 50, "speed": np.ones(1, np.float32)}


def spectrogram(run: Run, feeds: Feeds) -> list:
    """The log power in 8 stretches of the speech and 32 bands.

    Samples cannot be compared, since rounding changes their phase and even their number.
    """
    samples = run(feeds)[0].ravel()
    frames = np.lib.stride_tricks.sliding_window_view(samples, 512)[::128]
    power = np.abs(np.fft.rfft(frames * np.hanning(512))[:, 1:]) ** 2
    bands = power.reshape(len(frames), 32, -1).mean(axis=2)
    return [np.log([stretch.mean(axis=0) for stretch in np.array_split(bands, 8)])]


SHAPES_PER_STEP, TOKENS_PER_STEP = 8, 12
# Few, so that the cache stays near the prompt's length: 12 rounds add 96 tokens to it.
SMOLLM_TOKENS_PER_STEP = 4


def random_shapes(run: Run, _: Feeds) -> Iterator[None]:
    """Batches of 1 to 8 and lengths of 8 to 128, none of them twice."""
    shapes = list(itertools.product(range(1, 9), range(8, 129)))
    np.random.default_rng(0).shuffle(shapes)
    batches = [text(*shape) for shape in shapes]
    for number, feeds in enumerate(itertools.cycle(batches), 1):
        run(feeds)
        if number % SHAPES_PER_STEP == 0:
            yield


def decode(run: Run, feeds: Feeds) -> Iterator[None]:
    """One greedy text, so every token brings a cache of a new length. It ends at 1,024."""
    names = [name for name in feeds if name.startswith("past")]
    while True:
        logits, *cache = run(feeds)
        for position in range(feeds["input_ids"].shape[1], 1024):
            step = {
                "input_ids": logits[:, -1:].argmax(-1),
                "attention_mask": np.ones((1, position + 1), np.int64),
                "position_ids": np.array([[position]]),
            }
            logits, *cache = run(step | dict(zip(names, cache, strict=True)))
            if position % TOKENS_PER_STEP == 3:
                yield


def continuation(run: Run, feeds: Feeds) -> Iterator[np.ndarray]:
    """The logits of each token after the prompt.

    Every runtime gets the same tokens and its own last cache, so no length comes twice.
    """
    names = [name for name in feeds if name.startswith("past")]
    cache, tokens = run(feeds)[1:], itertools.cycle(text(1, 1000)["input_ids"].T[::-1])
    for length, token in enumerate(tokens, feeds["input_ids"].shape[1] + 1):
        step = {"input_ids": token[None], "attention_mask": np.ones((1, length), np.int64)}
        logits, *cache = run(step | dict(zip(names, cache, strict=True)))
        yield logits


def centred(logits: np.ndarray) -> np.ndarray:
    """Quantizing shifts all of a token's logits together, which changes no probability."""
    return logits - logits.mean(axis=-1, keepdims=True, dtype=np.float32)


def prompt_logits(run: Run, feeds: Feeds) -> list:
    return [centred(run(feeds)[0])]


def token_logits(run: Run, feeds: Feeds) -> list:
    return [centred(np.concatenate(list(itertools.islice(continuation(run, feeds), 16))))]


def token_steps(run: Run, feeds: Feeds) -> Iterator[None]:
    """The prompt falls in the first step, which is not timed."""
    for number, _ in enumerate(continuation(run, feeds), 1):
        if number % SMOLLM_TOKENS_PER_STEP == 0:
            yield


def prompt_of(length: int, model: str, cache_dtype: type = np.float32) -> Workload:
    feeds = partial(smollm_prompt, length, cache_dtype)
    return Workload(model, feeds, answer=prompt_logits, original="smollm2")


def token_after(length: int, model: str, cache_dtype: type = np.float32) -> Workload:
    feeds = partial(smollm_prompt, length, cache_dtype)
    original = None if model == "smollm2" else "smollm2"
    return Workload(model, feeds, token_steps, SMOLLM_TOKENS_PER_STEP, token_logits, original)


IMAGE, SENTENCE = images("pixel_values", 1, 3, 224, 224), partial(text, 1, 128)

WORKLOADS = {
    "resnet18": Workload("resnet18", IMAGE),
    "resnet50": Workload("resnet50", IMAGE),
    "resnet50-8": Workload("resnet50", images("pixel_values", 8, 3, 224, 224)),
    "minilm-1x16": Workload("minilm", partial(text, 1, 16)),
    "minilm-1x128": Workload("minilm", SENTENCE),
    "minilm-32x128": Workload("minilm", partial(text, 32, 128)),
    "vit": Workload("vit", IMAGE),
    "whisper-encoder": Workload("whisper-encoder", images("input_features", 1, 80, 3000)),
    "minilm-random": Workload("minilm", partial(text, 3, 7), random_shapes, SHAPES_PER_STEP),
    "distilgpt2-token": Workload("distilgpt2", prompt, decode, TOKENS_PER_STEP),
    "minilm-int8": Workload("minilm-int8", SENTENCE, original="minilm"),
    "ocr-detector": Workload("ocr-detector", images("x", 1, 3, 736, 736)),
    "ocr-recognizer": Workload("ocr-recognizer", images("x", 6, 3, 48, 320)),
    "lightgbm": Workload("lightgbm", images("features", 10_000, 50)),
    "silero": Workload("silero", speech_chunk),
    "resnet50-qdq": Workload("resnet50-qdq", IMAGE, original="resnet50"),
    "resnet50-qdq-unsigned": Workload("resnet50-qdq-unsigned", IMAGE, original="resnet50"),
    "resnet50-qoperator": Workload("resnet50-qoperator", IMAGE, original="resnet50"),
    "efficientnet-b0": Workload("efficientnet-b0", IMAGE),
    "smollm2-int4-prompt": prompt_of(128, "smollm2-int4"),
    "smollm2-int4-token-64": token_after(64, "smollm2-int4"),
    "smollm2-int4-token-1024": token_after(1024, "smollm2-int4"),
    "smollm2-q4f16-prompt": prompt_of(128, "smollm2-q4f16", np.float16),
    "smollm2-q4f16-token-64": token_after(64, "smollm2-q4f16", np.float16),
    "smollm2-q4f16-token-1024": token_after(1024, "smollm2-q4f16", np.float16),
    "smollm2-token-1024": token_after(1024, "smollm2"),
    "minilm-vnni": Workload("minilm-vnni", SENTENCE, original="minilm"),
    "kokoro-int8": Workload("kokoro-int8", phonemes, answer=spectrogram, original="kokoro"),
    "minilm-precision-int8": Workload("minilm-vnni", SENTENCE, original="minilm", precision="int8"),
    "vit-precision-int8": Workload("vit-int8", IMAGE, original="vit", precision="int8"),
}

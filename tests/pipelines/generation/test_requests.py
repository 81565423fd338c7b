"""Settings, streaming, cancelling, and requests that share a batch without affecting each other."""

import asyncio
import gc
import json
import pickle
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from flowrt.errors import Fail, FlowrtError, InvalidArgument
from flowrt.pipelines.generation import Generate
from flowrt.pipelines.generation.settings import checked_settings
from flowrt_kernels.ops.internal.paged_attention import PAGE
from tests.pipelines.generation.models import (
    CONTEXT,
    END,
    LONGEST,
    START,
    as_text,
    genai_folder,
    reference_logits,
    reference_tokens,
)

PROMPT = "Once upon a time"
TOKENS = reference_tokens(PROMPT, 40)


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    with Generate(genai_folder(tmp_path_factory.mktemp("model")), max_new_tokens=40) as opened:
        yield opened


def finished(generation):
    generation.result()
    return generation


def test_streams_give_the_whole_text(chat):
    async def read():
        return [piece async for piece in chat.submit(PROMPT)]

    pieces = list(chat.stream(PROMPT))
    assert "".join(pieces) == as_text(TOKENS)
    assert all(pieces)
    assert asyncio.run(read()) == pieces


def test_messages_get_the_chat_template(chat):
    tokens = [START, *b"user: Hi", END, START, *b"assistant: "]
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    generation = finished(chat.submit(parts, max_new_tokens=1))
    assert generation.prompt_tokens == len(tokens)
    assert generation.tokens == [reference_logits(tokens).argmax()]
    plain = [{"role": "user", "content": "Hi"}]
    assert chat({"messages": [plain]}) == {"text": ["".join(chat.stream(parts))]}
    assert chat([{"messages": plain}]) == chat([plain])


def test_stop_tokens_and_the_least_length(chat):
    first = TOKENS.index(TOKENS[5])
    stopped = finished(chat.submit(PROMPT, stop_tokens=[TOKENS[5]]))
    assert (stopped.result(), stopped.finish_reason) == (as_text(TOKENS[:first]), "stop")
    assert stopped.new_tokens == first + 1
    longer = finished(chat.submit(PROMPT, stop_tokens=[TOKENS[5]], min_new_tokens=20))
    assert TOKENS[5] not in longer.tokens[:20]
    assert longer.tokens[:first] == TOKENS[:first]


def test_the_folder_names_the_stop_token(tmp_path):
    file = genai_folder(tmp_path) / "genai_config.json"
    file.write_text(file.read_text().replace(json.dumps([END, END + 1]), str(TOKENS[0])))
    with Generate(tmp_path) as chat:
        assert chat([PROMPT]) == {"text": [""]}


def test_stop_strings(chat):
    text = as_text(TOKENS)
    generation = chat.submit(PROMPT, stop=["never", text[20:23]])
    assert generation.result() == text[: text.index(text[20:23])]
    assert generation.finish_reason == "stop"
    assert chat([PROMPT], stop=text[-2:] + "never")["text"] == [text]


def test_lengths(chat):
    assert chat([]) == {"text": []}
    assert chat([PROMPT], max_new_tokens=0) == {"text": [""]}
    generation = finished(chat.submit("a" * (CONTEXT - 3), max_new_tokens=10**30))
    assert (generation.new_tokens, generation.finish_reason) == (3, "length")


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("", "empty"),
        (None, "got null"),
        (7, "got int"),
        ("a" * CONTEXT, "256 tokens, but the model's context holds 256"),
        ("word " * 210_000, "over 512 tokens in its 1,050,000 characters"),
        ("\ud800", "surrogate"),
        ([], "empty"),
        ({"role": "user", "content": "Hi"}, r"one conversation as \[messages\]"),
        (["Hi"], "message 0 must be a mapping"),
        ([{"role": "user"}], "content of message 0"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "content of message 0"),
        ([{"role": "user", "content": "Hi", "more": object()}], "JSON"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_prompt_names_its_row_and_cause(chat, prompt, cause):
    with pytest.raises(InvalidArgument, match=f"row 1: .*{cause}"):
        chat({"text": ["fine", prompt]})
    assert chat.pending == 0


@pytest.mark.parametrize(
    "settings",
    [
        *({"max_new_tokens": value} for value in (-1, 1.5, True, "3")),
        *({"temperature": value} for value in (-1, float("nan"), float("inf"), 10**400)),
        *({"stop": value} for value in ("", [3], ["a"] * 65)),
        *({"top_p": 1.1}, {"repetition_penalty": 0}, {"stop_tokens": ["a"]}, {"beams": 2}),
    ],
)
def test_a_bad_setting_is_refused_at_once(chat, settings):
    with pytest.raises(InvalidArgument, match=next(iter(settings)).split("_")[0]):
        chat.stream(PROMPT, **settings)


def test_a_bad_setting_fails_a_job_and_not_its_rows(chat, tmp_path):
    (source := tmp_path / "prompts.jsonl").write_text('{"text": "Hi"}\n')
    with pytest.raises(InvalidArgument, match=r"^temperature must be"):
        chat.map_dataset(source, tmp_path / "answers.jsonl", temperature=-1, on_error="skip")


def test_many_callers_each_get_what_they_would_alone(tmp_path):
    def ask(number):
        sampling = {"temperature": 0.9, "seed": number, "top_p": 0.9} if number % 2 else {}
        prompt = "A shared start, " * 5 + str(number) * number
        return chat([prompt], max_new_tokens=3 + number % 7, **sampling)["text"][0]

    with Generate(genai_folder(tmp_path, weights="int4"), max_sequences=5) as chat:
        with ThreadPoolExecutor(16) as callers:
            together = list(callers.map(ask, range(24)))
        assert together == list(map(ask, range(24)))
        assert len(set(together)) > 12


def test_the_cache_grows_under_running_requests(tmp_path):
    prompts = [f"{n:02}" + "x" * (2 * PAGE - 4) for n in range(30)]
    with Generate(genai_folder(tmp_path), max_sequences=30, max_new_tokens=20) as chat:
        texts = chat(prompts)["text"]
        assert len(chat._batch._decoder._cache._pages) > 64
    assert texts[::29] == [as_text(reference_tokens(prompt, 20)) for prompt in prompts[::29]]


def test_a_request_that_fails_in_the_batch_leaves_the_others(tmp_path):
    """The folder overstates the context, so one runs off the table of rotary angles."""
    with Generate(genai_folder(tmp_path, context=2 * LONGEST), max_new_tokens=40) as chat:
        chat(["a" * (LONGEST - 3)], max_new_tokens=1)
        settings = checked_settings(chat.settings)
        good, bad = (chat._request(text, settings) for text in (PROMPT, "a" * (LONGEST - 3)))
        chat._batch.add([good, bad])
        with pytest.raises(FlowrtError, match="out of range"):
            bad.generation.result()
        assert (bad.generation.finish_reason, bad.generation.new_tokens) == ("error", 4)
        assert good.generation.result() == as_text(TOKENS)


def test_cancelling_frees_a_place_and_closing_ends_the_rest(tmp_path, monkeypatch):
    with Generate(genai_folder(tmp_path), max_sequences=1) as chat:
        decoder, entered, allowed = chat._batch._decoder, threading.Event(), threading.Event()

        def run(*arguments, real=decoder.run):
            entered.set()
            allowed.wait()
            return real(*arguments)

        monkeypatch.setattr(decoder, "run", run)
        running, dropped, last = (chat.submit(PROMPT, max_new_tokens=40) for _ in range(3))
        entered.wait()
        assert chat.pending == 3
        running.cancel()
        with dropped:
            pass
        assert (list(running), running.finish_reason, chat.pending) == ([], "cancelled", 1)
        allowed.set()
        assert last.result() == as_text(TOKENS)
        assert (running.new_tokens <= 1, dropped.new_tokens) == (True, 0)
        pieces = chat.stream(PROMPT)
        next(pieces)
        del pieces
        assert chat.pending == 0
        unfinished = [chat.submit(PROMPT, max_new_tokens=200) for _ in range(200)]
    assert unfinished[-1].finish_reason == "cancelled"
    with pytest.raises(Fail, match="closed"):
        chat.submit(PROMPT)


@pytest.mark.parametrize("streams", [False, True])
def test_closing_during_a_call_gives_no_partial_text(tmp_path, monkeypatch, streams):
    with Generate(genai_folder(tmp_path)) as chat, ThreadPoolExecutor(1) as caller:
        batch, entered = chat._batch, threading.Event()

        def run(*arguments, real=batch._decoder.run):
            entered.set()
            batch._running[0].generation._finished.wait(60)
            return real(*arguments)

        monkeypatch.setattr(batch._decoder, "run", run)
        call = caller.submit(lambda: list(chat.stream(PROMPT)) if streams else chat([PROMPT]))
        assert entered.wait(60)
        chat.close()
        with pytest.raises(Fail, match="closed before the text was complete"):
            call.result()


def test_closing_frees_the_cache(tmp_path):
    with Generate(genai_folder(tmp_path)) as chat:
        chat([PROMPT], max_new_tokens=1)
        cache = weakref.ref(chat._batch._decoder._cache)
    assert (cache(), chat.pending) == (None, 0)


def test_a_pickled_pipeline_gives_the_same(chat):
    messages = [[{"role": "user", "content": "Hi"}]]
    wanted = chat(messages)
    assert pickle.loads(pickle.dumps(chat))(messages) == wanted


def test_memory_stays_flat_over_many_requests(chat):
    def blocks_after(numbers):
        chat([f"{n * 7919 % 10_000:04} tell me" for n in numbers], max_new_tokens=2)
        gc.collect()
        return sys.getallocatedblocks(), len(chat._batch._decoder._cache._pages)

    before, capacity = blocks_after(range(500))
    after, same_capacity = blocks_after(range(500, 10_500))
    assert capacity == same_capacity
    assert after - before < 1000

"""Greedy decoding with a key-value cache. Each runtime reads only the cache that it wrote."""

import numpy as np
import onnxruntime
import pytest

import flowrt
from tests.models import samples
from tests.support import assert_match, run, run_onnxruntime

pytestmark = pytest.mark.heavy


def empty_cache(session, batch):
    return {
        arg.name: np.zeros((batch, arg.shape[1], 0, arg.shape[3]), np.float32)
        for arg in session.get_inputs()
        if arg.name.startswith("past_key_values")
    }


def step(session, feeds):
    """The logits, and the new cache under the names of its inputs."""
    logits, *cache = session.run(None, feeds)
    names = [arg.name.replace("present", "past_key_values") for arg in session.get_outputs()[1:]]
    return logits, dict(zip(names, cache, strict=True))


def continue_text(session, ids, mask, count):
    cache, steps = empty_cache(session, len(ids)), []
    for _ in range(count):
        positions = np.maximum(mask.cumsum(axis=1) - 1, 0)[:, -ids.shape[1] :]
        feeds = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
        logits, cache = step(session, feeds | cache)
        steps.append(logits[:, -1])
        ids = logits[:, -1:].argmax(axis=-1)
        mask = np.pad(mask, [(0, 0), (0, 1)], constant_values=1)
    return np.stack(steps, axis=1)


def transcribe(session, encoded, prompt, end):
    ids, cache, steps = np.array([prompt]), empty_cache(session, 1), []
    while ids[0, -1] != end and len(steps) < 30:
        cached = np.array([bool(steps)])
        feeds = {"input_ids": ids, "encoder_hidden_states": encoded, "use_cache_branch": cached}
        logits, new = step(session, feeds | cache)
        # Only the first step computes the keys and values of the audio.
        cache |= {name: value for name, value in new.items() if not steps or "decoder" in name}
        steps.append(logits[0, -1])
        ids = logits[:, -1:].argmax(axis=-1)
    return np.stack(steps)


def test_distilgpt2_gives_the_same_twenty_tokens(model_path):
    from transformers import AutoTokenizer

    path = model_path("distilgpt2")
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    sessions = flowrt.InferenceSession(path), onnxruntime.InferenceSession(path)
    for prompts in (["The history of the bicycle begins"], ["Once upon a time there was", "Why"]):
        given = tokenizer(prompts, padding=True, return_tensors="np")
        ours, theirs = (
            continue_text(session, given.input_ids, given.attention_mask, 20)
            for session in sessions
        )
        np.testing.assert_array_equal(ours.argmax(axis=-1), theirs.argmax(axis=-1))
        assert_match([ours], [theirs])


def test_whisper_hears_the_same_words(model_path):
    import torch
    from transformers import WhisperModel, WhisperProcessor

    processor = WhisperProcessor.from_pretrained("openai/whisper-tiny")
    audio = samples.speech(model_path("piper"))
    features = dict(processor(audio, sampling_rate=16_000, return_tensors="np"))
    encoder, decoder = model_path("whisper-encoder"), model_path("whisper-decoder")
    our_encoding, their_encoding = run(encoder, features), run_onnxruntime(encoder, features)
    # Any float32 runtime is off by about half the tolerance here, so two may differ by all of it.
    exact = WhisperModel.from_pretrained("openai/whisper-tiny").encoder.double()
    with torch.no_grad():
        [wanted] = exact(torch.tensor(features["input_features"]).double()).values()
    assert_match(our_encoding, [wanted.float().numpy()])

    marks = ["startoftranscript", "en", "transcribe", "notimestamps", "endoftext"]
    *prompt, end = processor.tokenizer.convert_tokens_to_ids([f"<|{mark}|>" for mark in marks])
    ours = transcribe(flowrt.InferenceSession(decoder), our_encoding[0], prompt, end)
    theirs = transcribe(onnxruntime.InferenceSession(decoder), their_encoding[0], prompt, end)
    assert_match([ours], [theirs])
    assert (
        processor.decode(ours.argmax(axis=-1), skip_special_tokens=True).strip() == samples.SPOKEN
    )

"""Each layout gives the tokens of the model in plain NumPy, alone, batched and after a prefix."""

import json
from functools import partial

import numpy as np
import onnx
import pytest

import flowrt
from flowrt.errors import InvalidArgument, NoSuchFile
from flowrt.pipelines.generation import Generate
from flowrt.pipelines.generation.decoder import CHUNK
from flowrt.pipelines.generation.settings import Settings
from tests.pipelines.generation.models import (
    VOCABULARY,
    Form,
    as_text,
    genai_folder,
    optimum_folder,
    reference_tokens,
)

T5, BART = Form("relative", cross=True), Form("counted", cross=True)
# The model's form, its files, whether its cache is paged, and whether lengths mix in a batch.
CASES = {
    "genai": (Form(), None, True, True),
    "optimum": (Form(), "one", True, True),
    "positions from the past's length": (Form("counted"), "one", True, False),
    "relative positions": (Form("relative"), "one", True, True),
    "merged": (Form(), "merged", True, True),
    "pair": (Form(), "pair", True, True),
    "no cache": (Form(), "no cache", False, False),
    "unknown attention": (Form(capped=True), "one", False, True),
    "merged unknown attention": (Form("counted", capped=True), "merged", False, False),
    "t5": (T5, "merged", True, True),
    "t5 pair": (T5, "pair", True, True),
    "t5 without a cache": (T5, "no cache", False, False),
    "t5 with unknown attention": (Form("relative", True, True), "merged", False, False),
    "bart": (BART, "merged", True, False),
}
PROMPTS = ["A", "Once upon a time", "Once upon a hill, " + "far away " * 5, "naïve café"]


def spy_on_runs(chat, monkeypatch):
    """Gathers each run's (lengths before it, tokens added)."""
    decoder, runs = chat._batch._decoder, []

    def run(slots, tokens, real=decoder.run):
        runs.append(([len(slot.tokens) for slot in slots], len(tokens[0])))
        return real(slots, tokens)

    monkeypatch.setattr(decoder, "run", run)
    return runs


@pytest.mark.parametrize("case", CASES)
def test_greedy_tokens(case, tmp_path, monkeypatch, caplog):
    form, files, paged, mixes = CASES[case]
    folder = optimum_folder(tmp_path, form, files=files) if files else genai_folder(tmp_path)
    wanted = [reference_tokens(prompt, 6, form) for prompt in PROMPTS]
    with flowrt.pipeline("generate", folder, max_sequences=3) as chat:
        assert bool(chat._layout.layers) == paged
        assert ("slower than it could be" in caplog.text) != (paged and mixes)
        runs = spy_on_runs(chat, monkeypatch)
        # The first ends early, so that the last joins a batch that is under way.
        lengths = [2, 6, 6, 6]
        settings = [Settings(n) for n in lengths]
        requests = list(map(chat._request, PROMPTS, settings))
        chat._batch.add(requests)
        for request, tokens, length in zip(requests, wanted, lengths, strict=True):
            assert request.generation.result() == as_text(tokens[:length])
            assert request.generation.tokens == tokens[:length]
        assert any(len(set(before)) > 1 for before, _ in runs) == mixes
        assert max(len(before) for before, _ in runs) <= 3
        assert chat(PROMPTS[2:3], max_new_tokens=6) == {"text": [as_text(wanted[2])]}


@pytest.mark.parametrize("make", [genai_folder, optimum_folder])
def test_a_long_prompt_goes_in_chunks_and_is_not_computed_again(make, tmp_path, monkeypatch):
    prompt = "".join(np.random.default_rng(1).choice(list("abc def"), CHUNK + 70))
    with Generate(make(tmp_path, context=1024), max_new_tokens=2) as chat:
        runs = spy_on_runs(chat, monkeypatch)
        for text, cached in [(prompt, 0), (prompt[:200] + "XY", 200), (prompt, len(prompt) - 1)]:
            generation = chat.submit(text)
            generation.result()
            assert generation.tokens == reference_tokens(text, 2)
            assert generation.cached_tokens == cached
        assert [added for _, added in runs] == [CHUNK, 70, 1, 2, 1, 1, 1]


@pytest.mark.parametrize("make", [genai_folder, optimum_folder])
def test_the_cache_is_written_in_place_and_logits_are_for_the_last_token(make, tmp_path):
    with Generate(make(tmp_path)) as chat:
        seen, real = [], chat.session._run

        def run(names, feeds, options, targets):
            logits, pages = results = real(names, feeds, options, targets)
            seen.append((logits.shape, pages is targets["new_cache_pages"]))
            return results

        chat.session._run = run
        chat(["several tokens"], max_new_tokens=2)
        assert seen == [((1, 1, VOCABULARY), True)] * 2


def test_quantized_logits_do_not_depend_on_the_batch_or_on_what_was_cached(tmp_path):
    tokens = np.random.default_rng(2).integers(0, 256, 150).tolist()
    with Generate(genai_folder(tmp_path, weights="int4")) as chat:
        decoder = chat._batch._decoder
        whole = decoder.run([decoder.start(tokens, [], [])], [tokens])
        slot, other = (decoder.start(tokens, [], []) for _ in range(2))
        decoder.run([other], [tokens[:9]])
        for part in (tokens[:61], tokens[61:64], tokens[64:140]):
            decoder.run([slot], [part])
        for token in tokens[140:]:
            stepped = decoder.run([other, slot], [[7], [token]])
        np.testing.assert_array_equal(stepped[1], whole[0])


def test_dynamic_quantization_keeps_requests_apart(tmp_path, monkeypatch, caplog):
    with Generate(optimum_folder(tmp_path, weights="dynamic"), max_new_tokens=4) as chat:
        runs = spy_on_runs(chat, monkeypatch)
        assert chat(PROMPTS)["text"] == [chat([prompt])["text"][0] for prompt in PROMPTS]
    assert {len(before) for before, _ in runs} == {1}
    assert "dynamic quantization" in caplog.text


@pytest.mark.parametrize(
    "fields", [{"kernels": "numpy"}, {"disabled_rewrites": {"fuse_attention"}}, {"stages": 2}]
)
@pytest.mark.parametrize("make", [genai_folder, partial(optimum_folder, files="merged")])
def test_session_options(make, fields, tmp_path):
    with Generate(make(tmp_path), flowrt.SessionOptions(**fields), max_new_tokens=3) as chat:
        assert chat(PROMPTS[1:3])["text"] == [as_text(reference_tokens(p, 3)) for p in PROMPTS[1:3]]


def test_genai_names_its_own_inputs(tmp_path):
    with Generate(genai_folder(tmp_path, past="cache_%d")) as chat:
        assert chat(["Hi"], max_new_tokens=3)["text"] == [as_text(reference_tokens("Hi", 3))]


def test_a_suffix_picks_the_matching_files_in_an_onnx_folder(tmp_path):
    (optimum_folder(tmp_path, T5, files="merged") / "onnx").mkdir()
    for file in tmp_path.glob("*.onnx"):
        file.rename(tmp_path / "onnx" / f"{file.stem}_q4.onnx")
    with Generate(tmp_path / "onnx" / "decoder_model_merged_q4.onnx") as chat:
        assert chat(["Hi"], max_new_tokens=3)["text"] == [as_text(reference_tokens("Hi", 3, T5))]


def test_what_a_folder_lacks_is_named(tmp_path):
    folder = optimum_folder(tmp_path, T5, files="merged")
    with pytest.raises(InvalidArgument, match="not a language model's decoder"):
        (folder / "other.onnx").write_bytes((folder / "encoder_model.onnx").read_bytes())
        Generate(folder / "other.onnx")
    (folder / "config.json").write_text(json.dumps({"eos_token_id": "end"}))
    with pytest.raises(InvalidArgument, match=r"'eos_token_id' in config\.json"):
        Generate(folder)
    (folder / "config.json").write_text("{}")
    with pytest.raises(InvalidArgument, match="no decoder_start_token_id"):
        Generate(folder)
    (folder / "encoder_model.onnx").unlink()
    with pytest.raises(NoSuchFile, match=r"encoder_model\.onnx"):
        Generate(folder)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(NoSuchFile, match=r"no tokenizer\.json"):
        Generate(folder)


def test_an_unknown_input_is_refused(tmp_path):
    path = optimum_folder(tmp_path) / "model.onnx"
    model = onnx.load(path)
    model.graph.input.append(onnx.helper.make_tensor_value_info("pixel_values", 1, [1]))
    onnx.save(model, path)
    with pytest.raises(InvalidArgument, match="what to feed to 'pixel_values'"):
        Generate(tmp_path)


@pytest.mark.parametrize("part", ["decoder_model_merged", "encoder_model"])
def test_a_file_named_with_its_folder_gets_the_parts_of_its_own_kind(tmp_path, part):
    folder = optimum_folder(tmp_path, T5, files="merged")
    with Generate(folder, max_new_tokens=2) as chat:
        wanted = chat(["Hi"])
    (folder / "onnx").mkdir()
    for path in list(folder.glob("*.onnx")):
        path.rename(folder / "onnx" / f"{path.stem}_q4.onnx")
    (folder / "onnx" / "encoder_model.onnx").write_text("another kind")
    with Generate(folder, file=f"onnx/{part}_q4.onnx", max_new_tokens=2) as chat:
        assert chat(["Hi"]) == wanted

"""Real models give the same 64 greedy tokens as transformers, alone and in a batch."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

import flowrt

pytestmark = pytest.mark.heavy

SMOLLM, GPT2, T5 = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilbert/distilgpt2",
    "google-t5/t5-small",
)
PROMPTS = [
    "The",
    "translate English to German: The house is wonderful, and the café is near.",
    "summarize: " + "The river rose all night, and by morning the lower fields were a lake. " * 20,
    "Once upon a time, there was a",
]
MESSAGES = [{"role": "user", "content": "What is gravity?"}]
LENGTHS = {"max_new_tokens": 64, "min_new_tokens": 64}


def export(repository, exporter, folder):
    if exporter == "genai":
        from huggingface_hub import snapshot_download

        python = os.environ.get("GENAI_PYTHON", sys.executable)
        command = [python, "-m", "onnxruntime_genai.models.builder", "-p", "fp32", "-e", "cpu"]
        original = snapshot_download(repository, allow_patterns=["*.json", "*.safetensors"])
        command += ["-i", original, "-o", folder, "-c", folder / "cache"]
        subprocess.run([*command, "--extra_options", "hf_token=false"], check=True)
    else:
        from optimum.exporters.onnx import main_export

        task = "text2text-generation" if repository == T5 else "text-generation"
        main_export(repository, folder, task=f"{task}-with-past", do_validation=False)


@cache
def reference(repository):
    """The prompts, and the tokens and texts that transformers gives for each alone."""
    from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(repository)
    kind = AutoModelForSeq2SeqLM if repository == T5 else AutoModelForCausalLM
    original, tokens = kind.from_pretrained(repository).float(), []
    prompts = [*PROMPTS, MESSAGES] if tokenizer.chat_template else PROMPTS
    for prompt in prompts:
        if not isinstance(prompt, str):
            prompt = tokenizer.apply_chat_template(
                prompt, tokenize=False, add_generation_prompt=True
            )
        given = tokenizer(prompt, return_tensors="pt")
        tokens.append(original.generate(**given, **LENGTHS, do_sample=False)[0, -64:].tolist())
    texts = tokenizer.batch_decode(
        tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    return prompts, list(zip(texts, tokens, strict=True))


def outcome(generation):
    return generation.result(), generation.tokens


@pytest.mark.parametrize(
    ("repository", "exporter"),
    [(GPT2, "optimum"), (T5, "optimum"), (SMOLLM, "genai"), (SMOLLM, "optimum")],
)
def test_the_same_tokens_as_transformers(repository, exporter, model_folder):
    prompts, wanted = reference(repository)
    folder = model_folder(repository, exporter)
    with flowrt.pipeline("generate", folder, **LENGTHS) as chat:
        assert not chat._layout.notices
        assert list(map(outcome, [chat.submit(prompt) for prompt in prompts])) == wanted
    with flowrt.pipeline("generate", folder, **LENGTHS) as chat:
        assert [outcome(chat.submit(prompt)) for prompt in prompts] == wanted


@pytest.fixture
def model_folder():
    """Exports are kept beside the other tests' models."""
    root = Path(os.environ["FLOWRT_TEST_MODELS"])

    def get(repository, exporter):
        folder = root / f"{repository.partition('/')[2]}-{exporter}"
        if not folder.exists():
            export(
                repository, exporter, unfinished := folder.with_name(f"{folder.name}.unfinished")
            )
            unfinished.replace(folder)
        return folder

    return get

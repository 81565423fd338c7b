"""Real models give the same 64 greedy tokens as transformers, alone and in a batch."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from platformdirs import user_cache_path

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


def export(repository, exporter, folder):
    if exporter == "genai":
        from huggingface_hub import snapshot_download

        python = os.environ.get("GENAI_PYTHON", sys.executable)
        command = [python, "-m", "onnxruntime_genai.models.builder", "-p", "fp32", "-e", "cpu"]
        command += ["-i", snapshot_download(repository), "-o", folder, "-c", folder / "cache"]
        subprocess.run([*command, "--extra_options", "hf_token=false"], check=True)
    else:
        from optimum.exporters.onnx import main_export

        task = "text2text-generation" if repository == T5 else "text-generation"
        main_export(repository, folder, task=f"{task}-with-past", do_validation=False)


@pytest.mark.parametrize(
    ("repository", "exporter"),
    [(SMOLLM, "genai"), (SMOLLM, "optimum"), (GPT2, "optimum"), (T5, "optimum")],
)
def test_the_same_tokens_as_transformers(repository, exporter, model_folder):
    from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(repository)
    kind = AutoModelForSeq2SeqLM if repository == T5 else AutoModelForCausalLM
    original, wanted = kind.from_pretrained(repository).float(), []
    prompts = [*PROMPTS, [{"role": "user", "content": "What is gravity?"}]]
    prompts = prompts if tokenizer.chat_template else PROMPTS
    lengths = {"max_new_tokens": 64, "min_new_tokens": 64}
    for prompt in prompts:
        if not isinstance(prompt, str):
            prompt = tokenizer.apply_chat_template(
                prompt, tokenize=False, add_generation_prompt=True
            )
        given = tokenizer(prompt, return_tensors="pt")
        wanted.append(original.generate(**given, **lengths, do_sample=False)[0, -64:].tolist())
    texts = tokenizer.batch_decode(wanted, True, False)
    folder = model_folder(repository, exporter)
    with flowrt.pipeline("generate", folder, **lengths) as chat:
        assert chat._layout.layers
        assert chat._layout.batching == "any length"
        together = [chat.submit(prompt) for prompt in prompts]
        assert [each.result() for each in together] == texts
        assert [each.tokens for each in together] == wanted
    with flowrt.pipeline("generate", folder, **lengths) as chat:
        assert [chat([prompt])["text"][0] for prompt in prompts] == texts


@pytest.fixture
def model_folder():
    """Exports are kept beside the other tests' models."""
    root = Path(os.environ.get("FLOWRT_TEST_MODELS", user_cache_path("flowrt-models")))

    def get(repository, exporter):
        folder = root / f"{repository.partition('/')[2]}-{exporter}"
        if not folder.exists():
            export(
                repository, exporter, unfinished := folder.with_name(f"{folder.name}.unfinished")
            )
            unfinished.replace(folder)
        return folder

    return get

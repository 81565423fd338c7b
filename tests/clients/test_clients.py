"""Unmodified packages give the same answers through the alias as on onnxruntime."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.models import samples
from tests.support import assert_match

pytestmark = pytest.mark.heavy

PROGRAMS = Path(__file__).with_name("programs.py")


@pytest.fixture
def answers(tmp_path):
    """`answers(program, *arguments)` gives flowrt's answer and onnxruntime's."""

    def answer(runtime, launcher, program, arguments):
        file = tmp_path / f"{runtime}.pickle"
        command = [sys.executable, *launcher, PROGRAMS, program, file, *arguments]
        offline = os.environ | {"HF_HUB_OFFLINE": "1"}
        done = subprocess.run(command, env=offline, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stderr
        runtimes, result = pickle.loads(file.read_bytes())
        assert runtimes == {runtime}
        return result

    return lambda program, *arguments: (
        answer("flowrt", ["-m", "flowrt.as_onnxruntime"], program, arguments),
        answer("onnxruntime", [], program, arguments),
    )


@pytest.fixture(scope="module")
def minilm_folder(tmp_path_factory, model_path):
    from huggingface_hub import snapshot_download

    folder = tmp_path_factory.mktemp("minilm") / "onnx"  # the name that chromadb looks for
    snapshot_download(samples.MINILM, allow_patterns=["*.json", "vocab.txt"], local_dir=folder)
    shutil.copyfile(model_path("minilm"), folder / "model.onnx")
    return folder


@pytest.fixture(scope="module")
def recording(tmp_path_factory, model_path):
    path = tmp_path_factory.mktemp("speech") / "speech.npy"
    np.save(path, samples.speech(model_path("piper")))
    return path


def test_magika(answers):
    root = Path(__file__).parents[2]
    files = [PROGRAMS, root / "pyproject.toml", root / "docs" / "reference/models.md"]
    (labels, scores), (their_labels, their_scores) = answers("magika", *files)
    assert labels == their_labels == ["python", "toml", "markdown"]
    assert scores == pytest.approx(their_scores, abs=1e-4)


def test_rapidocr(answers, tmp_path):
    np.save(tmp_path / "page.npy", samples.printed_page())
    ours, theirs = answers("rapidocr", tmp_path / "page.npy")
    assert ours[0] == theirs[0] == samples.PRINTED
    np.testing.assert_array_equal(ours[1], theirs[1])
    assert ours[2] == pytest.approx(theirs[2], abs=1e-4)


def test_faster_whispers_voice_detector(answers, recording):
    (spans, chances), (their_spans, their_chances) = answers("voice_detector", recording)
    assert spans == their_spans
    assert [span["start"] / 16_000 for span in spans] == pytest.approx([2], abs=0.5)
    assert_match([chances], [their_chances])


@pytest.mark.parametrize("package", ["fastembed", "chromadb"])
def test_embedders(answers, minilm_folder, package):
    ours, theirs = answers(package, minilm_folder, *samples.SENTENCES)
    assert_match([ours], [theirs])
    cat, kitten, rates = ours
    assert cat @ kitten > 0.5 > cat @ rates


def test_optimum_extracts_features_with_and_without_io_binding(answers, minilm_folder):
    assert_match(*answers("optimum_features", minilm_folder, *samples.SENTENCES))


def test_optimum_generates_text_with_and_without_io_binding(answers, model_path):
    folder = model_path("distilgpt2").with_name("distilgpt2")
    ours, theirs = answers("optimum_text", folder, "The history of the bicycle begins")
    assert ours == theirs
    assert len(ours[0].split()) > 10


def test_optimum_transcribes(answers, model_path, recording):
    folder = model_path("whisper-decoder").with_name("whisper-tiny")
    assert answers("optimum_speech", folder, recording) == (samples.SPOKEN, samples.SPOKEN)

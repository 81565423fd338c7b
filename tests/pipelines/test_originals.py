"""Real models on real text and photographs, against the libraries that they were made with."""

import os
import re
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import psutil
import pytest
from PIL import Image

from flowrt.pipelines import pipeline
from flowrt.pipelines.folder import ModelFolder
from flowrt.pipelines.pixels import PixelInputs
from flowrt.pipelines.tokenizer import Tokenizer
from flowrt_kernels.specs import Spec
from tests.pipelines.folders import write

pytestmark = pytest.mark.heavy

MANUAL = " ".join(topics["exceptions"].split())
TEXTS = [
    *re.split(r"(?<=\.) ", MANUAL)[:12],
    " ".join(topics["types"].split())[:20_000],
    "",
    "  Spaces around it.\n",
    "Ça coûte 5 € à Zürich, 東京 🙂",
    "What a wonderful, moving film!",
    "A dull story with [SEP] in it.",
]


@pytest.fixture(scope="module")
def exported():
    """`exported(repository, task)` is optimum's export, with the repository's own settings."""
    from huggingface_hub import snapshot_download
    from optimum.exporters.onnx import main_export

    root = Path(os.environ["FLOWRT_TEST_MODELS"])

    def export(repository, task):
        folder = root / "pipelines" / repository.partition("/")[2]
        if not folder.exists():
            unfinished = folder.with_name(f"{folder.name}.unfinished")
            settings = {"library_name": "transformers", "do_validation": False}
            main_export(repository, unfinished / "onnx", task=task, **settings)
            source = Path(snapshot_download(repository, allow_patterns="*.json"))
            for file in source.rglob("*.json"):
                write(unfinished, {str(file.relative_to(source)): file.read_bytes()})
            shutil.move(unfinished, folder)
        return folder

    return export


@pytest.fixture(scope="module")
def photographs(tmp_path_factory):
    """A temple, a dahlia, and the temple as a camera held upright saves it."""
    from sklearn.datasets import load_sample_images

    paths = load_sample_images().filenames
    turned, exif = tmp_path_factory.mktemp("photos") / "turned.jpg", Image.Exif()
    exif[0x0112] = 6
    Image.open(paths[0]).crop((90, 0, 403, 427)).rotate(90, expand=True).save(turned, exif=exif)
    return [*map(str, paths), str(turned)]


def assert_same_directions(actual, expected):
    lengths = [np.linalg.norm(each, axis=1) for each in (actual, expected)]
    assert ((actual * expected).sum(1) / lengths[0] / lengths[1]).min() > 0.9999
    np.testing.assert_allclose(*lengths, rtol=1e-4)


@pytest.mark.parametrize(
    ("repository", "prompt"),
    [("sentence-transformers/all-MiniLM-L6-v2", None), ("intfloat/e5-small-v2", "query: ")],
)
def test_embed_agrees_with_sentence_transformers(exported, repository, prompt):
    from sentence_transformers import SentenceTransformer

    embed = pipeline("embed", exported(repository, "feature-extraction"))
    expected = SentenceTransformer(repository).encode(TEXTS, prompt=prompt)
    assert embed.defaults == []
    assert_same_directions(embed(TEXTS, prompt=prompt)["embedding"], expected)


def test_optimums_usual_export_has_the_pooling_built_in_and_loses_the_length(tmp_path):
    from huggingface_hub import snapshot_download
    from optimum.exporters.onnx import main_export
    from sentence_transformers import SentenceTransformer

    repository = "sentence-transformers/all-MiniLM-L6-v2"
    main_export(repository, tmp_path, do_validation=False)
    assert pipeline("embed", tmp_path).defaults == ["max_length=512"]
    snapshot_download(repository, allow_patterns="*.json", local_dir=tmp_path)
    embed = pipeline("embed", tmp_path)
    assert (embed.output_names, embed.defaults) == (["sentence_embedding"], [])
    assert_same_directions(embed(TEXTS)["embedding"], SentenceTransformer(repository).encode(TEXTS))


@pytest.mark.parametrize(
    "repository",
    [
        "sentence-transformers/all-mpnet-base-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "FacebookAI/roberta-base",
        "google-bert/bert-base-cased",
    ],
)
def test_other_kinds_of_tokenizer_agree_with_transformers(repository):
    from transformers import AutoTokenizer

    ours = Tokenizer(ModelFolder.open(f"hf://{repository}"))
    theirs = AutoTokenizer.from_pretrained(repository)
    for pairs in (None, TEXTS[3:] + TEXTS[:3]):
        expected = theirs(TEXTS, pairs, truncation=True, max_length=48, return_token_type_ids=True)
        rows = ours.encode_rows(TEXTS, pairs, 48)
        assert [row.ids for row in rows] == expected["input_ids"]
        assert [row.type_ids for row in rows] == expected["token_type_ids"]


def test_memory_stays_flat_over_10_000_calls():
    embed = pipeline("embed", "hf://Xenova/all-MiniLM-L6-v2", pooling="mean", normalize=True)
    random, words, sizes = np.random.default_rng(0), MANUAL.split(), []
    for _ in range(5):
        for _ in range(2000):
            lengths = random.geometric(0.2, random.geometric(0.7))
            embed([" ".join(random.choice(words, length)) for length in lengths])
        sizes.append(psutil.Process().memory_info().rss / 2**20)
    assert sizes[-1] - sizes[0] < 16, sizes


def test_a_repository_without_settings_takes_them_from_the_caller():
    from sentence_transformers import SentenceTransformer

    embed = pipeline("embed", "hf://Xenova/all-MiniLM-L6-v2", max_length=256, normalize=True)
    expected = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").encode(TEXTS)
    assert_same_directions(embed(TEXTS)["embedding"], expected)


def test_rerank_agrees_with_the_cross_encoder(exported):
    from sentence_transformers import CrossEncoder

    repository = "cross-encoder/ms-marco-MiniLM-L6-v2"
    pairs = [("How are errors handled?", text) for text in TEXTS if text]
    pairs += [(MANUAL * 2, MANUAL * 3), (MANUAL * 3, MANUAL), (MANUAL * 2, "Errors.")]
    scores = pipeline("rerank", exported(repository, "text-classification"))(pairs)["score"]
    np.testing.assert_allclose(scores, CrossEncoder(repository).predict(pairs), atol=1e-3)


def test_classify_agrees_with_transformers_on_text(exported):
    import transformers

    repository = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    expected = transformers.pipeline("text-classification", repository)(TEXTS, truncation=True)
    result = pipeline("classify", exported(repository, "text-classification"))(TEXTS)
    assert result["label"] == [row["label"] for row in expected]
    np.testing.assert_allclose(result["score"], [row["score"] for row in expected], atol=1e-4)


@pytest.mark.parametrize("repository", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_classify_agrees_with_transformers_on_photographs(exported, photographs, repository):
    import transformers

    original = transformers.pipeline("image-classification", repository, use_fast=False)
    expected = original(photographs, top_k=3)
    classify = pipeline("classify", exported(repository, "image-classification"))
    result = classify(photographs, top_k=3)
    assert result["label"] == [[each["label"] for each in row] for row in expected]
    scores = [[each["score"] for each in row] for row in expected]
    np.testing.assert_allclose(result["score"], scores, atol=1e-4)


@pytest.mark.parametrize("saved", [{}, {"size": 201}, {"size": 400}])
@pytest.mark.parametrize(
    "family",
    "ViT Siglip DeiT Beit CLIP ChineseCLIP Bit ConvNext Levit PoolFormer MobileNetV1 MobileNetV2 "  # noqa: SIM905
    "MobileViT EfficientNet Segformer".split(),
)
def test_pixels_agree_with_each_image_processor(tmp_path, photographs, family, saved):
    import transformers

    name = f"{family}ImageProcessor"
    if family in ("Siglip", "ChineseCLIP"):  # transformers fails on any other form of their size
        saved = {"size": dict.fromkeys(["height", "width"], saved.get("size", 224))}
    folder = write(tmp_path, {"preprocessor_config.json": saved | {"image_processor_type": name}})
    step = PixelInputs(ModelFolder.open(folder), Spec(np.dtype("f4")), {}, [])
    image = Image.open(photographs[0])
    for each in (image, image.rotate(90, expand=True)):
        [expected] = getattr(transformers, name)(**saved)(each)["pixel_values"]
        np.testing.assert_allclose(step(each), expected, atol=1e-5)

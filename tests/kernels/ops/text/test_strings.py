"""Operators on text, and on encoded images."""

import io
import sys

import numpy as np
import pytest
from PIL import Image

from flowrt.errors import FlowrtError
from tests.kernels.ops.nodes import Node, evaluate


def strings(values):
    return np.array(values, object)


def test_concat_broadcasts_and_keeps_scalars_tensors():
    Node("StringConcat", strings([["a"], ["é"]]), strings(["", "c"])).matches_each()
    Node("StringConcat", strings("a"), strings("b")).matches_each()


@pytest.mark.parametrize("settings", [{}, {"maxsplit": 1}, {"delimiter": ",", "maxsplit": 2}])
def test_split(settings):
    x = strings([[" a  b c", "a,,b,c"], [",", "é"]])
    Node("StringSplit", x, outputs=2, **settings).matches_each()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"case_change_action": "UPPER"}, ["THE", "GRÜßE", "IT"]),
        ({"case_change_action": "LOWER", "stopwords": ["THE"]}, ["grüße", "it"]),
        ({"case_change_action": "UPPER", "locale": "tr_TR"}, ["THE", "GRÜßE", "İT"]),
        ({"is_case_sensitive": 1, "stopwords": ["THE", "it"]}, ["The", "Grüße"]),
        ({"stopwords": ["the", "GRÜßE", "it"]}, [""]),
    ],
)
def test_normalizer(settings, expected):
    got = evaluate("StringNormalizer", strings([["The", "Grüße", "it"]]), **settings)
    assert got.tolist() == [expected]


@pytest.mark.parametrize("pattern", [r"\w+", r"\pL+", "[[:digit:]]+", r"\Qa.\E", "a$", "(a+)+b"])
def test_patterns_are_re2(pattern):
    x = strings(["é", "12", "a.", "a\n", "a" * 60, ""])
    Node("RegexFullMatch", x, pattern=pattern).matches_each()


def test_refuses_a_pattern_that_re2_lacks():
    with pytest.raises(FlowrtError, match="not valid RE2"):
        evaluate("RegexFullMatch", strings(["a"]), pattern="(?=a)a")


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize(("shortest", "longest", "skips"), [(1, 3, 0), (1, 2, 2), (2, 3, 20)])
def test_n_grams(mode, shortest, longest, skips):
    x = np.random.default_rng(0).integers(0, 3, (3, 12))
    pool = [0, 2, 0, 1, 1, 1, 2, 0, 1]
    settings = {
        "mode": mode,
        "min_gram_length": shortest,
        "max_gram_length": longest,
        "max_skip_count": skips,
        "ngram_counts": [0, 2, 6],
        "ngram_indexes": range(5),
        "weights": [0.5, 2.0, 3.0, 4.0, 5.0],
    }
    Node("TfIdfVectorizer", x, pool_int64s=pool, **settings).matches_each()
    words = x[0].astype(str).astype(object)
    Node("TfIdfVectorizer", words, pool_strings=[*map(str, pool)], **settings).matches_each()


def test_a_weight_belongs_to_its_n_gram_and_not_to_its_column():
    got = evaluate(
        "TfIdfVectorizer",
        np.array([7, 7, 8]),
        mode="TFIDF",
        min_gram_length=1,
        max_gram_length=1,
        max_skip_count=0,
        ngram_counts=[0],
        ngram_indexes=[2, 0],
        pool_int64s=[7, 8],
        weights=[10.0, 3.0],
    )
    assert got.tolist() == [3, 0, 20]


def png(pixels):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "PNG")
    return np.frombuffer(stream.getvalue(), np.uint8)


def test_images_come_out_with_the_channels_asked_for():
    rgba = png(np.uint8([[[1, 2, 3, 4]]]))
    assert evaluate("ImageDecoder", rgba, pixel_format="BGR").tolist() == [[[3, 2, 1]]]
    deep = png(np.uint16([[0x1234, 0xFFFF]]))
    assert evaluate("ImageDecoder", deep, pixel_format="Grayscale").tolist() == [[[0x12], [0xFF]]]


@pytest.mark.parametrize("kept", [0, 5, 60])
def test_a_damaged_image_is_empty(kept):
    whole = png(np.random.default_rng(0).integers(0, 256, (9, 9), np.uint8))
    assert evaluate("ImageDecoder", whole[:kept]).shape == (0, 0, 3)


def test_says_how_to_get_pillow(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(FlowrtError, match="pip install pillow"):
        evaluate("ImageDecoder", np.zeros(4, np.uint8))

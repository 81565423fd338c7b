"""`embed`, `classify` and `rerank` on text, against the tiny encoder in plain NumPy."""

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

from flowrt.errors import InvalidArgument, NoSuchFile
from flowrt.pipelines import pipeline
from flowrt.pipelines.steps import prepare
from tests.pipelines.folders import (
    LABELS,
    POSITIONS,
    SIZE,
    WEIGHTS,
    embeddings_of,
    encoder,
    modules,
    sentences,
    states_of,
    text_folder,
    unit,
)
from tests.support import normal

TEXTS = ["the cat sleeps on the sofa", "", "a dog", "a dog runs", "the cat runs on the sofa"]
PROMPTS = {"prompts": {"query": "query : ", "passage": "passage "}}


def assert_close(actual, expected):
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, expected, atol=2e-5, rtol=2e-5)


@pytest.fixture
def opened(tmp_path):
    def open_pipeline(name="embed", files=None, **settings):
        head = {"embed": "tokens", "classify": "labels", "rerank": "score"}[name]
        return pipeline(name, text_folder(tmp_path, head, files), **settings)

    return open_pipeline


@pytest.fixture(scope="module")
def embed(tmp_path_factory):
    files = {"config_sentence_transformers.json": PROMPTS}
    return pipeline("embed", text_folder(tmp_path_factory.mktemp("embed"), files=files))


def test_mixed_lengths_come_back_in_order_with_little_padding(embed, monkeypatch, caplog):
    texts, masks, step = sentences(300), [], embed.postprocess
    monkeypatch.setattr(embed, "batch_tokens", 512)
    monkeypatch.setattr(
        embed, "postprocess", lambda *a: masks.append(a[1]["attention_mask"]) or step(*a)
    )
    assert_close(embed(texts)["embedding"], embeddings_of(texts))
    assert 0.9 < sum(m.sum() for m in masks) / sum(m.size for m in masks) < 1
    assert max(mask.size for mask in masks) <= 512
    assert len(masks) < 30
    assert caplog.messages == []


@pytest.mark.parametrize(
    "form",
    [
        tuple,
        iter,
        np.array,
        pd.Series,
        lambda texts: {"id": 3, "text": texts},
        lambda texts: [{"text": text} for text in texts],
        lambda texts: pd.DataFrame({"text": texts}, index=[9, 8, 7, 6, 5]),
    ],
)
def test_every_form_of_input(embed, form):
    assert_close(embed(form(TEXTS))["embedding"], embeddings_of(TEXTS))


def test_one_text_and_none(embed):
    assert_close(embed("a dog")["embedding"], embeddings_of(["a dog"]))
    assert_close(embed([])["embedding"], np.empty((0, SIZE)))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (["a", None], "row 1: 'text' is null"),
        (pd.DataFrame({"text": ["a", "a", None]}), "row 2: 'text' is null"),
        (["a"] * 2050 + [b"a"], "row 2050: 'text' is bytes, not text"),
        (["\ud800"], "row 0: 'text' has a lone surrogate"),
        ({"body": ["a"]}, "reads 'text', and got 'body'"),
    ],
)
def test_a_bad_row_is_named(embed, data, message):
    with pytest.raises(InvalidArgument, match=message):
        embed(data)


def test_long_texts_are_cut_and_counted(embed, caplog):
    fits = "cat " * (POSITIONS - 2)
    result = embed([fits, fits + "dog", "cat " * 250_000, " " * 10_000 + fits])
    assert_close(result["embedding"], embeddings_of([fits] * 4))
    assert caplog.messages == ["2 of 4 texts were cut short to fit the model"]


@pytest.mark.parametrize(
    ("files", "settings", "kept"),
    [
        ({"tokenizer_config.json": {"model_max_length": 6}}, {}, "the cat sleeps on"),
        ({"tokenizer_config.json": {"model_max_length": 1e30}}, {}, TEXTS[0]),
        ({"tokenizer_config.json": {"truncation_side": "left"}}, {"max_length": 4}, "the sofa"),
        ({"sentence_bert_config.json": {"max_seq_length": 4}}, {}, "the cat"),
        ({"sentence_bert_config.json": {"max_seq_length": 4}}, {"max_length": 3}, "the"),
        ({"config.json": {"model_type": "roberta", "max_position_embeddings": 6}}, {}, "the cat"),
    ],
)
def test_the_longest_input(opened, files, settings, kept):
    assert_close(opened(files=files, **settings)(TEXTS[0])["embedding"], embeddings_of([kept]))


POOLED = {
    "cls": lambda x: x[0],
    "max": lambda x: x.max(0),
    "mean": lambda x: x.mean(0),
    "mean_sqrt_len_tokens": lambda x: x.sum(0) / len(x) ** 0.5,
    "weightedmean": lambda x: np.average(x, 0, np.arange(len(x)) + 1),
    "lasttoken": lambda x: x[-1],
}


@pytest.mark.parametrize(
    ("config", "settings", "modes"),
    [
        ({"pooling_mode": list(POOLED)}, {}, POOLED),
        (
            {"pooling_mode_lasttoken": True, "pooling_mode_cls_token": True},
            {},
            ["cls", "lasttoken"],
        ),
        ({"pooling_mode": "cls"}, {"pooling": "max"}, ["max"]),
    ],
)
def test_pooling(opened, config, settings, modes):
    files = {"1_Pooling/config.json": config, "modules.json": modules("Pooling")}
    expected = [np.concatenate([POOLED[m](states_of(text)) for m in modes]) for text in TEXTS]
    assert_close(opened(files=files, **settings)(TEXTS)["embedding"], expected)


def test_a_silent_folder_gets_the_usual_settings_and_says_so(opened, caplog):
    embed = opened(files=dict.fromkeys(["modules.json", "1_Pooling/config.json", "config.json"]))
    assert_close(embed(TEXTS)["embedding"], [states_of(text).mean(0) for text in TEXTS])
    [notice] = caplog.messages
    assert notice.endswith("using max_length=512, pooling='mean', normalize=False")


def test_an_export_without_its_modules_says_which_length_it_takes(opened):
    settings = {"files": {"modules.json": None}, "normalize": True}
    assert opened(**settings).defaults == [f"max_length={POSITIONS}"]
    assert opened(**settings, max_length=9).defaults == []


def test_a_dense_module(opened):
    weights = {"linear.weight": normal(5, SIZE), "linear.bias": normal(5)}
    files = {
        "modules.json": modules("Pooling", "Dense", "Normalize"),
        "2_Dense/config.json": {"activation_function": "torch.nn.modules.activation.Tanh"},
        "2_Dense/model.safetensors": safetensors.numpy.save(weights),
    }
    means = np.array([states_of(text).mean(0) for text in TEXTS])
    expected = unit(np.tanh(means @ weights["linear.weight"].T + weights["linear.bias"]))
    assert_close(opened(files=files)(TEXTS)["embedding"], expected)


def test_prompts_and_dimensions_for_one_call(embed):
    expected = embeddings_of([f"query : {text}" for text in TEXTS])
    assert_close(embed(TEXTS, prompt_name="query")["embedding"], expected)
    assert_close(embed(TEXTS, prompt="query:  ", dimensions=3)["embedding"], expected[:, :3])
    cut = embed(TEXTS, dimensions=3, normalize=True, prompt=None)["embedding"]
    assert_close(cut, unit(embeddings_of(TEXTS)[:, :3]))


def test_a_default_prompt_may_stay_out_of_the_pooling(opened):
    files = {
        "config_sentence_transformers.json": PROMPTS | {"default_prompt_name": "query"},
        "1_Pooling/config.json": {"pooling_mode": "mean", "include_prompt": False},
        "sentence_bert_config.json": {"do_lower_case": True},
    }
    embed, loud = opened(files=files), [text.upper() for text in TEXTS]
    expected = unit([states_of(f"query : {text}")[3:].mean(0) for text in TEXTS])
    assert_close(embed(loud)["embedding"], expected)
    assert_close(embed(TEXTS, prompt="")["embedding"], embeddings_of(TEXTS))


def without_mask(text):
    text = text.replace("int64[b, n] attention_mask, ", "")
    return text.replace("mask = Cast <to = 1> (attention_mask)", "mask = Slice(ones, zero, one)")


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace("[b, n", "[2, 16"),
        lambda text: text.replace("[b, n", "[1, n"),
        lambda text: text.replace("int64[b, n]", "int32[b, n]"),
        lambda text: without_mask(text).replace("float unit", "float[1, 1] ones = {1}, float unit"),
    ],
    ids=["fixed sizes", "batch of one", "int32", "no mask"],
)
def test_other_exports_of_the_model(opened, edit):
    embed = opened(files={"onnx/model.onnx": encoder(edit=edit)})
    assert_close(embed(TEXTS)["embedding"], embeddings_of(TEXTS))


@pytest.mark.parametrize(
    ("files", "settings", "error", "message"),
    [
        ({"tokenizer.json": None}, {}, NoSuchFile, "has no tokenizer.json"),
        ({"tokenizer.json": {"model": 3}}, {}, InvalidArgument, "cannot load tokenizer.json"),
        ({"modules.json": modules("LSTM")}, {}, InvalidArgument, "lists 'LSTM'"),
        ({"modules.json": modules("Dense")}, {}, NoSuchFile, "1_Dense/model.safetensors"),
        ({"onnx/model.onnx": encoder("labels")}, {}, InvalidArgument, "gives only logits"),
        ({"config.json": {"pad_token_id": "0"}}, {}, InvalidArgument, "must be a whole number"),
        ({}, {"max_length": 65}, InvalidArgument, "the model takes 64"),
        ({}, {"max_length": 2}, InvalidArgument, "no room for text"),
        ({}, {"pooling": "sum"}, InvalidArgument, "pooling must be"),
        ({}, {"prompt_name": "query"}, InvalidArgument, "no prompt named 'query'"),
        ({}, {"dimensions": 9}, InvalidArgument, "the model has 8"),
        ({}, {"polling": "cls"}, InvalidArgument, "no setting 'polling'.*max_length.*pooling"),
    ],
)
def test_refusals(opened, files, settings, error, message):
    with pytest.raises(error, match=message):
        opened(files=files, **settings)(TEXTS)


def test_the_tokenizer_may_come_from_another_folder(opened, tmp_path):
    embed = opened(files={"tokenizer.json": None}, tokenizer=text_folder(tmp_path / "other"))
    assert_close(embed(TEXTS)["embedding"], embeddings_of(TEXTS))


def test_classify(opened):
    logits = np.array([states_of(text)[0] for text in TEXTS]) @ WEIGHTS["labels"]
    shares = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    classify = opened("classify")
    result, ranked = classify(TEXTS), classify(TEXTS, top_k=9, activation="none")
    assert result["label"] == [LABELS[index] for index in logits.argmax(1)]
    assert_close(result["score"], shares.max(1))
    assert ranked["label"] == [[LABELS[index] for index in row] for row in np.argsort(-logits)]
    assert_close(ranked["score"], -np.sort(-logits))

    files = {"config.json": {"problem_type": "multi_label_classification"}}
    result = opened("classify", files, labels=["x", "y", "z"])(TEXTS)
    assert result["label"] == ["xyz"[index] for index in logits.argmax(1)]
    assert_close(result["score"], 1 / (1 + np.exp(-logits.max(1))))
    with pytest.raises(InvalidArgument, match="2 labels for 3 scores"):
        opened("classify", labels=["x", "y"])(TEXTS)


def test_a_model_that_gives_probabilities_gets_no_second_softmax(opened):
    ending = "z = MatMul(cls, labels)\np = Softmax(z)\nlogits = Flatten(p)"
    model = encoder("labels", lambda text: text.replace("logits = MatMul(cls, labels)", ending))
    expected = opened("classify")(TEXTS)["score"]
    assert_close(opened("classify", {"onnx/model.onnx": model})(TEXTS)["score"], expected)


def logit(query, text):
    return (states_of(query, text)[0] @ WEIGHTS["score"])[0]


def test_rerank(opened):
    logits = np.array([logit("a cat", text) for text in TEXTS])
    rerank = opened("rerank")
    assert_close(rerank({"query": "a cat", "text": TEXTS})["score"], 1 / (1 + np.exp(-logits)))
    pairs = [("a cat", text) for text in TEXTS]
    assert_close(rerank(pairs, activation="none")["score"], logits)
    config = {"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"}}
    assert_close(opened("rerank", {"config.json": config})(pairs)["score"], logits)
    with pytest.raises(InvalidArgument, match=r"each row must be a tuple \(query, text\)"):
        rerank(["ab", "cd"])


def test_type_ids_are_zero_if_the_tokenizer_does_not_name_them(opened):
    files = {"tokenizer_config.json": {"model_input_names": ["input_ids", "attention_mask"]}}
    named, unnamed = (prepare(opened("rerank", each), [("a", "a")]) for each in (None, files))
    assert list(named.inputs["token_type_ids"][0]) == [0, 0, 0, 1, 1]
    assert list(unnamed.inputs["token_type_ids"][0]) == [0] * 5


def test_the_longer_of_a_pair_is_cut_first(opened):
    rerank = opened("rerank", max_length=10, activation="none")
    given, kept = [(2, 9), (9, 2), (8, 9), (9, 8), (9, 9)], [(2, 5), (5, 2), (3, 4), (4, 3), (3, 4)]
    scores = rerank([("cat " * a, "dog " * b) for a, b in given])["score"]
    assert_close(scores, [logit("cat " * a, "dog " * b) for a, b in kept])

"""Tiny model folders, laid out as exporters lay them out, and their results in plain NumPy."""

import json
import string

import numpy as np
import onnx

from tests.support import normal, parse

WORDS = "the a cat dog sleeps runs on sofa query passage".split()  # noqa: SIM905
LETTERS = [*string.ascii_lowercase, *string.digits]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", ".", ":", *WORDS, *LETTERS[1:]]
VOCABULARY += [f"##{letter}" for letter in LETTERS]
PAD, UNK, CLS, SEP = range(4)
SIZE, POSITIONS = 8, 64
LABELS = ["red", "green", "blue"]

WEIGHTS = {
    "words": normal(len(VOCABULARY), SIZE, seed=1),
    "types": normal(2, SIZE, seed=2),
    "places": normal(POSITIONS, SIZE, seed=3),
    "labels": normal(SIZE, len(LABELS), seed=4),
    "score": normal(SIZE, 1, seed=5),
}

# One layer of attention, so that a token's state depends on its neighbours and on the mask.
ENCODER = """
    g (int64[b, n] input_ids, int64[b, n] attention_mask, int64[b, n] token_type_ids) => ({output})
    <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64 first = {{0}}, float unit = {{1}},
     float far = {{-10000}}>
    {{
        length = Shape <start = 1> (input_ids)
        at = Slice(places, zero, length)
        word = Gather(words, input_ids)
        kind = Gather(types, token_type_ids)
        both = Add(word, kind)
        x = Add(both, at)
        keys = Transpose <perm = [0, 2, 1]> (x)
        products = MatMul(x, keys)
        mask = Cast <to = 1> (attention_mask)
        hidden = Sub(unit, mask)
        penalty = Mul(hidden, far)
        bias = Unsqueeze(penalty, one)
        squashed = Tanh(products)
        masked = Add(squashed, bias)
        shares = Softmax(masked)
        mixed = MatMul(shares, x)
        last_hidden_state = Add(x, mixed)
        {tail}
    }}
"""
LOGITS = "cls = Gather <axis = 1> (last_hidden_state, first)\nlogits = MatMul(cls, {head})"


def write(folder, files):
    """Models, bytes, and anything else as JSON."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, onnx.ModelProto):
            content = content.SerializeToString()
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        (folder / name).write_bytes(data)
    return folder


def tokenizer_json():
    """BERT's kind. Like real ones, it asks for padding and truncation that are not the model's."""

    def part(name, type_id):
        return {"SpecialToken" if "[" in name else "Sequence": {"id": name, "type_id": type_id}}

    single = [part("[CLS]", 0), part("A", 0), part("[SEP]", 0)]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    special = dict(enumerate(VOCABULARY[:4]))
    return {
        "version": "1.0",
        "truncation": {"max_length": 5, "strategy": "LongestFirst", "stride": 0},
        "padding": {"strategy": {"Fixed": 5}, "direction": "Right", "pad_to_multiple_of": None}
        | {"pad_id": PAD, "pad_type_id": 0, "pad_token": "[PAD]"},
        "added_tokens": [
            {"id": i, "content": t, "special": True} | flags for i, t in special.items()
        ],
        "normalizer": None,
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, part("B", 1), part("[SEP]", 1)],
            "special_tokens": {t: {"id": t, "ids": [i], "tokens": [t]} for i, t in special.items()},
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {token: index for index, token in enumerate(VOCABULARY)},
        },
    }


def modules(*kinds):
    listed = enumerate(["Transformer", *kinds])
    return [{"path": f"{i}_{k}", "type": f"sentence_transformers.models.{k}"} for i, k in listed]


def encoder(head="tokens", edit=lambda text: text):
    if head == "tokens":
        text = ENCODER.format(output=f"float[b, n, {SIZE}] last_hidden_state", tail="")
    else:
        output = f"float[b, {WEIGHTS[head].shape[1]}] logits"
        text = ENCODER.format(output=output, tail=LOGITS.format(head=head))
    return parse(edit(text), **{name: w for name, w in WEIGHTS.items() if name in text})


def text_folder(path, head="tokens", files=None):
    """`head` is "tokens" to embed, "labels" to classify, or "score" to rerank.

    `files` are added, or with None left out.
    """
    config = {"model_type": "bert", "max_position_embeddings": POSITIONS, "pad_token_id": PAD}
    usual = {"onnx/model.onnx": encoder(head), "tokenizer.json": tokenizer_json()}
    usual["config.json"] = config | {"id2label": dict(enumerate(LABELS))}
    if head == "tokens":
        usual["modules.json"] = modules("Pooling", "Normalize")
        usual["1_Pooling/config.json"] = {"pooling_mode_mean_tokens": True}
    if head == "score":
        usual["config.json"] = config | {"sbert_ce_default_activation_function": "torch.nn.Sigmoid"}
    return write(path, {n: c for n, c in (usual | (files or {})).items() if c is not None})


def ids_of(text):
    """For a text of the vocabulary's own words."""
    return [VOCABULARY.index(word) for word in text.split()]


def states_of(first, second=None):
    """The encoder's output for one row, with no padding."""
    ids, types = [CLS, *ids_of(first), SEP], [0] * (len(ids_of(first)) + 2)
    if second is not None:
        ids, types = [*ids, *ids_of(second), SEP], types + [1] * (len(ids_of(second)) + 1)
    x = WEIGHTS["words"][ids] + WEIGHTS["types"][types] + WEIGHTS["places"][: len(ids)]
    shares = np.exp(np.tanh(x @ x.T))
    return x + shares / shares.sum(1, keepdims=True) @ x


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def embeddings_of(texts):
    return unit(np.array([states_of(text).mean(0) for text in texts]))


def sentences(count, longest=40, seed=0):
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(WORDS, random.integers(longest))) for _ in range(count)]


def image_folder(path, head="labels", files=None):
    """With "labels" it names an image's strongest colour. With "pixels" it gives its own input."""
    bodies = {
        "labels": """(float[b, 3] logits) <int64[2] axes = {2, 3}>
            { logits = ReduceMean <keepdims = 0> (pixel_values, axes) }""",
        "pixels": "(float[b, size] image_embeds) { image_embeds = Flatten(pixel_values) }",
    }
    usual = {
        "model.onnx": parse(f"g (float[b, 3, h, w] pixel_values) => {bodies[head]}"),
        "config.json": {"id2label": dict(enumerate(LABELS))},
        "preprocessor_config.json": {"image_processor_type": "ViTImageProcessor", "size": 8},
    }
    return write(path, {n: c for n, c in (usual | (files or {})).items() if c is not None})

"""One tiny language model in each exporter's layout, and the same model in plain NumPy.

Its tokens are bytes, followed by three special ones. Its weights are random.
"""

import json
from dataclasses import dataclass
from itertools import count

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

HIDDEN, HEADS, KEY_HEADS, WIDTH, LAYERS, CONTEXT = 32, 4, 2, 8, 2, 256
START, END, PAD, VOCABULARY = 256, 257, 258, 264
SPECIAL = {"<start>": START, "<end>": END, "<pad>": PAD}
LONGEST = 1024
CAP = 4.0
TEMPLATE = (
    "{% for m in messages %}<start>{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant: {% endif %}"
)
FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64


def _weights():
    random, keys = np.random.default_rng(0), KEY_HEADS * WIDTH
    shapes = {"head": (HIDDEN, VOCABULARY), "encode": (HIDDEN, HIDDEN)}
    for n in range(LAYERS):
        shapes |= {f"{name}{n}": (HIDDEN, keys) for name in "kv"}
        square = "q", "o", "up", "down", "cross_q", "cross_k", "cross_v"
        shapes |= {f"{name}{n}": (HIDDEN, HIDDEN) for name in square}
    weights = {name: random.normal(0, 0.3, shape) for name, shape in shapes.items()}
    weights["head"][:, START:] = 0  # So that no text ends by itself.
    angles = np.arange(LONGEST)[:, None] * 100.0 ** -np.linspace(0, 1, WIDTH // 2)
    weights |= {"cos": np.cos(angles), "sin": np.sin(angles)}
    weights |= {"embed": random.normal(size=(VOCABULARY, HIDDEN))}
    weights |= {"distance": random.normal(size=(16, HEADS))}
    return {name: value.astype(np.float32) for name, value in weights.items()}


W = _weights()


@dataclass(frozen=True)
class Form:
    positions: str = "fed"
    """Rotary by position_ids ("fed") or by the past's length ("counted"), or a "relative" bias."""
    capped: bool = False
    """Scores are capped by spelled-out nodes, which no rewrite knows as attention."""
    cross: bool = False


def reference_logits(tokens, form=Form(), source=()):
    """For the token after these, in float64 and without a cache."""

    def norm(x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)

    def heads(x):
        return x.reshape(len(x), -1, WIDTH).swapaxes(0, 1)

    def turn(x):
        (a, b), cos, sin = np.split(x, 2, -1), W["cos"][: len(tokens)], W["sin"][: len(tokens)]
        return np.concatenate([a * cos - b * sin, a * sin + b * cos], -1)

    def attend(q, k, v, bias, capped=False):
        k, v = (x.repeat(HEADS // len(x), 0) for x in (k, v))
        scores = q @ k.swapaxes(1, 2) / np.sqrt(WIDTH)
        scores = (np.tanh(scores / CAP) * CAP if capped else scores) + bias
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(-1, HIDDEN)

    x = W["embed"][tokens].astype(np.float64)
    back = np.arange(len(tokens))[:, None] - np.arange(len(tokens))
    bias = np.where(back < 0, -np.inf, 0)
    if form.positions == "relative":
        bias = bias + W["distance"][back.clip(0, 15)].transpose(2, 0, 1)
    for n in range(LAYERS):
        q, k, v = (heads(norm(x) @ W[f"{name}{n}"]) for name in "qkv")
        q, k = (q, k) if form.positions == "relative" else (turn(q), turn(k))
        x = x + attend(q, k, v, bias, form.capped) @ W[f"o{n}"]
        if form.cross:
            encoded = np.tanh(W["embed"][source] @ W["encode"])
            k, v = (heads(encoded @ W[f"cross_{name}{n}"]) for name in "kv")
            x = x + attend(heads(norm(x) @ W[f"cross_q{n}"]), k, v, 0)
        x = x + np.tanh(norm(x) @ W[f"up{n}"]) @ W[f"down{n}"]
    return norm(x[-1]) @ W["head"]


def reference_tokens(prompt, new, form=Form()):
    source = list(prompt.encode())
    tokens = [START] if form.cross else list(source)
    for _ in range(new):
        tokens.append(int(reference_logits(tokens, form, source).argmax()))
    return tokens[-new:]


def as_text(tokens):
    return bytes(token for token in tokens if token < START).decode(errors="replace")


class _Net:
    """`net.Add(a, b)` adds a node. Arrays and numbers become constants."""

    def __init__(self, outer=None):
        self.nodes = []
        self.constants, self.numbers = (outer.constants, outer.numbers) if outer else ({}, count())

    def __getattr__(self, op):
        def add(*inputs, outputs=1, **attributes):
            results = [f"t{next(self.numbers)}" for _ in range(outputs)]
            self.nodes.append(helper.make_node(op, map(self.named, inputs), results, **attributes))
            return results[0] if outputs == 1 else results

        return add

    def named(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        name = next((n for n, w in W.items() if w is value), f"c{next(self.numbers)}")
        self.constants[name] = numpy_helper.from_array(array, name)
        return name

    def norm(self, x):
        mean = self.ReduceMean(self.Mul(x, x), axes=[-1])
        return self.Div(x, self.Sqrt(self.Add(mean, 1e-5)))

    def size(self, x, axis):
        return self.Gather(self.Shape(x), axis)

    def save(self, path, inputs, outputs):
        self.nodes += [helper.make_node("Identity", [v], [name]) for name, v in outputs.items()]
        declared = [helper.make_tensor_value_info(name, *spec) for name, spec in inputs.items()]
        results = [helper.make_tensor_value_info(name, FLOAT, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "tiny", declared, results, self.constants.values())
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)


def _product(net, x, weight, kind="float"):
    if kind == "float":
        return net.MatMul(x, weight)
    (depth, columns), scale = weight.shape, np.float32(0.1 if kind == "int4" else 0.01)
    if kind == "dynamic":
        codes, step, zero = net.DynamicQuantizeLinear(x, outputs=3)
        sums = net.MatMulInteger(codes, np.rint(weight / scale).clip(-127, 127).astype("i1"), zero)
        return net.Mul(net.Cast(sums, to=FLOAT), net.Mul(step, scale))
    codes = (np.rint(weight.T / scale).clip(-8, 7) + 8).astype(np.uint8).reshape(columns, 1, -1)
    sizes = {"K": depth, "N": columns, "bits": 4, "block_size": 32, "accuracy_level": 4}
    packed, scales = codes[..., ::2] | codes[..., 1::2] << 4, np.full(columns, scale)
    return net.MatMulNBits(x, packed, scales, domain="com.microsoft", **sizes)


def _feed_forward(net, x, n, kind="float"):
    inner = net.Tanh(_product(net, net.norm(x), W[f"up{n}"], kind))
    return net.Add(x, _product(net, inner, W[f"down{n}"], kind))


def _byte_characters():
    """GPT-2 writes each byte as a printable character."""
    plain, others = [*range(33, 127), *range(161, 173), *range(174, 256)], count(256)
    return [chr(byte if byte in plain else next(others)) for byte in range(256)]


def _write_folder(path, **files):
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    vocabulary = {character: byte for byte, character in enumerate(_byte_characters())}
    files["tokenizer"] = {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": t, "special": True} | flags for t, i in SPECIAL.items()
        ],
        "pre_tokenizer": byte_level | {"use_regex": True},
        "decoder": byte_level | {"use_regex": True},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    files["tokenizer_config"] = {"eos_token": "<end>", "chat_template": TEMPLATE}
    path.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (path / f"{name}.json").write_text(json.dumps(content))


def genai_folder(path, *, weights="float", context=CONTEXT, past="past_key_values.%d"):
    """As onnxruntime-genai's builder writes it. `weights` may be "int4"."""
    net, outputs = _Net(), {}
    inputs = {"input_ids": (INT64, ["b", "new"]), "attention_mask": (INT64, ["b", "total"])}
    last = net.Cast(net.Sub(net.ReduceSum("attention_mask", [1], keepdims=0), 1), to=6)
    total = net.Cast(net.size("attention_mask", 1), to=6)
    x = net.Gather(W["embed"], "input_ids")
    for n in range(LAYERS):
        pasts = [f"{past % n}.{part}" for part in ("key", "value")]
        inputs |= dict.fromkeys(pasts, (FLOAT, ["b", KEY_HEADS, "past", "kv_cache_dim"]))
        packed = _product(net, net.norm(x), np.hstack([W[f"{p}{n}"] for p in "qkv"]), weights)
        y, outputs[f"present.{n}.key"], outputs[f"present.{n}.value"] = net.GroupQueryAttention(
            *(packed, "", "", *pasts, last, total, W["cos"], W["sin"]),
            outputs=3,
            domain="com.microsoft",
            num_heads=HEADS,
            kv_num_heads=KEY_HEADS,
            do_rotary=1,
        )
        x = _feed_forward(net, net.Add(x, _product(net, y, W[f"o{n}"], weights)), n, weights)
    decoder = {
        "filename": "model.onnx",
        "head_size": WIDTH,
        "num_hidden_layers": LAYERS,
        "inputs": {f"past_{part}_names": f"{past}.{part}" for part in ("key", "value")},
    }
    model = {"context_length": context, "eos_token_id": [END, PAD], "decoder": decoder}
    _write_folder(path, genai_config={"model": model})
    logits = _product(net, net.norm(x), W["head"], weights)
    net.save(path / "model.onnx", inputs, {"logits": logits} | outputs)
    return path


def _cache_names(form):
    kinds = ("decoder.", "encoder.") if form.cross else ("",)
    return [f"{n}.{kind}{p}" for n in range(LAYERS) for kind in kinds for p in ("key", "value")]


def _decoder(net, form, *, past, causal=True, weights="float"):
    """Spelled out, as PyTorch exports it. Gives the logits and the presents by name."""

    def heads(x, weight):
        parted = net.Reshape(net.MatMul(x, weight), [0, 0, weight.shape[1] // WIDTH, WIDTH])
        return net.Transpose(parted, perm=[0, 2, 1, 3])

    def turn(x):
        a, b = net.Split(x, outputs=2, axis=-1)
        cos, sin = (net.Unsqueeze(net.Gather(W[name], places), [-3]) for name in ("cos", "sin"))
        first = net.Sub(net.Mul(a, cos), net.Mul(b, sin))
        return net.Concat(first, net.Add(net.Mul(a, sin), net.Mul(b, cos)), axis=-1)

    def repeated(x):
        spread = net.Expand(net.Unsqueeze(x, [2]), [1, 1, HEADS // KEY_HEADS, 1, 1])
        sizes = net.size(x, [0]), [HEADS], net.size(x, [2]), [WIDTH]
        return net.Reshape(spread, net.Concat(*sizes, axis=0))

    def attend(q, k, v, bias, capped=False):
        scores = net.Mul(net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2])), WIDTH**-0.5)
        scores = net.Mul(net.Tanh(net.Div(scores, CAP)), CAP) if capped else scores
        y = net.MatMul(net.Softmax(net.Add(scores, bias), axis=-1), v)
        return net.Reshape(net.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, HIDDEN])

    def hiding(shown):
        return net.Where(shown, 0.0, float(np.finfo(np.float32).min))

    def padding(mask):
        return net.Unsqueeze(net.Cast(mask, to=TensorProto.BOOL), [1, 2])

    own, outputs = "decoder." * form.cross, {}
    held = net.size(f"past_key_values.0.{own}key", 2) if past else 0
    total = net.Add(held, net.size("input_ids", 1))
    counted = net.Range(held, total, 1)
    places = "position_ids" if form.positions == "fed" else counted
    back = net.Sub(net.Unsqueeze(counted, [1]), net.Range(0, total, 1))
    shown = net.GreaterOrEqual(back, 0 if causal else -LONGEST)
    bias = hiding(shown if form.cross else net.And(shown, padding("attention_mask")))
    if form.positions == "relative":
        by_head = net.Gather(W["distance"], net.Clip(back, 0, 15))
        bias = net.Add(bias, net.Transpose(by_head, perm=[2, 0, 1]))
    x = net.Gather(W["embed"], "input_ids")
    for n in range(LAYERS):
        q, k, v = (heads(net.norm(x), W[f"{name}{n}"]) for name in "qkv")
        q, k = (q, k) if form.positions == "relative" else (turn(q), turn(k))
        if past:
            k = net.Concat(f"past_key_values.{n}.{own}key", k, axis=2)
            v = net.Concat(f"past_key_values.{n}.{own}value", v, axis=2)
        outputs |= {f"present.{n}.{own}key": k, f"present.{n}.{own}value": v}
        y = attend(q, repeated(k), repeated(v), bias, form.capped)
        x = net.Add(x, net.MatMul(y, W[f"o{n}"]))
        if form.cross:
            k, v = (f"past_key_values.{n}.encoder.{part}" for part in ("key", "value"))
            kept = [net.Identity(np.zeros((0, HEADS, 1, WIDTH), np.float32)) for _ in "kv"]
            if not past:  # Later steps give only those placeholders.
                k, v = kept = [heads("encoder_hidden_states", W[f"cross_{p}{n}"]) for p in "kv"]
            outputs[f"present.{n}.encoder.key"], outputs[f"present.{n}.encoder.value"] = kept
            q = heads(net.norm(x), W[f"cross_q{n}"])
            x = net.Add(x, attend(q, k, v, hiding(padding("encoder_attention_mask"))))
        x = _feed_forward(net, x, n, weights)
    return {"logits": _product(net, net.norm(x), W["head"], weights)} | outputs


def optimum_folder(path, form=Form(), *, files="one", weights="float", context=CONTEXT):
    """`files` is "one" decoder, one with "no cache", a "pair", or that pair "merged" by an If."""
    config = {"n_positions": context, "eos_token_id": END, "decoder_start_token_id": START}
    _write_folder(path, config=config)
    tokens = INT64, ["batch_size", "sequence_length"]
    inputs = {"input_ids": tokens} | ({"position_ids": tokens} if form.positions == "fed" else {})
    if form.cross:
        net = _Net()
        states = net.Tanh(net.MatMul(net.Gather(W["embed"], "input_ids"), W["encode"]))
        given = {"input_ids": tokens, "attention_mask": tokens}
        net.save(path / "encoder_model.onnx", given, {"last_hidden_state": states})
        inputs["encoder_hidden_states"] = FLOAT, ["batch_size", "source", HIDDEN]
        inputs["encoder_attention_mask"] = INT64, ["batch_size", "source"]
    else:
        inputs["attention_mask"] = INT64, ["batch_size", "past_sequence_length + 1"]
    pasts = {}
    for name in _cache_names(form):
        sizes = (HEADS, "source_out") if "encoder" in name else (KEY_HEADS, "past_sequence_length")
        pasts[f"past_key_values.{name}"] = FLOAT, ["batch_size", *sizes, WIDTH]
    net = _Net()
    if files == "one":
        net.save(
            path / "model.onnx", inputs | pasts, _decoder(net, form, past=True, weights=weights)
        )
    elif files == "no cache":
        logits = _decoder(net, form, past=False)["logits"]
        net.save(path / "decoder_model.onnx", inputs, {"logits": logits})
    elif files == "pair":
        net.save(path / "decoder_model.onnx", inputs, _decoder(net, form, past=False))
        net = _Net()
        outputs = _decoder(net, form, past=True, causal=False)
        outputs = {name: value for name, value in outputs.items() if "encoder" not in name}
        inputs.pop("encoder_hidden_states", None)
        net.save(path / "decoder_with_past_model.onnx", inputs | pasts, outputs)
    else:
        branches = {}
        # The branch with a past was traced on one token, so it has no causal mask.
        for name, past in (("then_branch", True), ("else_branch", False)):
            outputs = _decoder(branch := _Net(net), form, past=past, causal=not past)
            declared = [helper.make_tensor_value_info(v, FLOAT, None) for v in outputs.values()]
            branches[name] = helper.make_graph(branch.nodes, name, [], declared)
        results = net.If("use_cache_branch", outputs=len(outputs), **branches)
        inputs |= pasts | {"use_cache_branch": (TensorProto.BOOL, [1])}
        net.save(
            path / "decoder_model_merged.onnx", inputs, dict(zip(outputs, results, strict=True))
        )
    return path

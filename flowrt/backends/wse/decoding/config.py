"""Build a decoder's graph, without weights, from the sizes in a Hugging Face config.json."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flowrt.backends.wse.decoding.rules import shape_only
from flowrt.errors import InvalidArgument, NoSuchFile
from flowrt.graph import Graph, Node, Weight
from flowrt.graph.model import Model
from flowrt_kernels import sizes
from flowrt_kernels.dtypes import FLOAT32, INT64
from flowrt_kernels.registry import require_operator
from flowrt_kernels.specs import Spec

# Their layers are Llama's, apart from biases and small norms.
_FAMILY = ("llama", "mistral", "qwen2", "qwen3", "phi3")
_MAX_FILE_BYTES = 2**20
_MAX_LAYERS = 256
_MAX_SIZE = 2**20


class _Sizes(NamedTuple):
    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    vocab_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int


def model_from_config(path: Path) -> Model:
    if not path.is_file():
        raise NoSuchFile(f"the config {str(path)!r} is not a file")
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise ValueError("it is larger than 1 MB")
        return _llama(_sizes(json.loads(path.read_bytes())))
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"config {str(path)!r}: {error}") from error


def _sizes(config: Any) -> _Sizes:
    if not isinstance(config, dict):
        raise ValueError("it must hold a JSON object")
    if (family := config.get("model_type", "llama")) not in _FAMILY:
        raise ValueError(
            f"model_type must be one of {', '.join(_FAMILY)}, got {family!r}; "
            "export any other decoder to ONNX, and place that with --decode"
        )

    def size(key: str, default: int | None = None, most: int = _MAX_SIZE) -> int:
        value = default if config.get(key) is None else config[key]
        if type(value) is not int or not 1 <= value <= most:
            raise ValueError(f"{key} must be a whole number from 1 to {most:,}, got {value!r}")
        return value

    hidden, heads = size("hidden_size"), size("num_attention_heads")
    key_heads = size("num_key_value_heads", heads)
    width = size("head_dim", hidden // heads, most=4096)
    if heads % key_heads or width % 2:
        raise ValueError(
            "num_key_value_heads must divide num_attention_heads, and head_dim must be even, "
            f"got {key_heads}, {heads} and {width}"
        )
    layers = size("num_hidden_layers", most=_MAX_LAYERS)
    inner, tokens = size("intermediate_size"), size("vocab_size")
    return _Sizes(layers, hidden, inner, tokens, heads, key_heads, width)


def _llama(given: _Sizes) -> Model:
    layers, hidden, inner, tokens, heads, key_heads, width = given
    graph = Graph("decoder")
    inputs = {"input_ids": Spec(INT64, (1, 1)), "position": Spec(np.dtype(np.int32), (1,))}
    graph.constants["length"] = Weight.of(np.array(1, np.int32))

    def weight(name: str, *shape: int) -> str:
        graph.constants[name] = shape_only(name, shape)
        return name

    def add(name: str, op: str, *operands: str, **attributes: Any) -> str:
        domain, _, kind = op.rpartition(".")
        operator, place = require_operator(kind, domain), len(graph)
        graph.add(
            Node(name, operator, operands, (name,), attributes, origins=(name,), position=place)
        )
        return name

    def linear(name: str, x: str, *shape: int) -> str:
        return add(name, "MatMul", x, weight(f"{name}.weight", *shape))

    def norm(name: str, x: str) -> str:
        return add(name, "RMSNormalization", x, weight(f"{name}.weight", hidden))

    # Only a row's length matters, since the host looks one up.
    angles = weight("cos", 1, width // 2), weight("sin", 1, width // 2)
    x = add("embed_tokens", "Gather", weight("embedding", tokens, hidden), "input_ids")
    for layer in (f"layers.{number}" for number in range(layers)):
        past = f"past.{layer}.key", f"past.{layer}.value"
        inputs |= dict.fromkeys(past, Spec(FLOAT32, (1, key_heads, sizes.symbol("past"), width)))
        y = norm(f"{layer}.input_layernorm", x)
        y = linear(f"{layer}.qkv_proj", y, hidden, (heads + 2 * key_heads) * width)
        y = add(
            *(f"{layer}.attention", "com.microsoft.GroupQueryAttention"),
            *(y, "", "", *past, "position", "length", *angles),
            num_heads=heads,
            kv_num_heads=key_heads,
            do_rotary=1,
        )
        x = add(f"{layer}.add", "Add", x, linear(f"{layer}.o_proj", y, heads * width, hidden))
        y = norm(f"{layer}.post_attention_layernorm", x)
        gate = add(f"{layer}.silu", "Swish", linear(f"{layer}.gate_proj", y, hidden, inner))
        y = add(f"{layer}.mul", "Mul", gate, linear(f"{layer}.up_proj", y, hidden, inner))
        x = add(f"{layer}.add_1", "Add", x, linear(f"{layer}.down_proj", y, inner, hidden))
    graph.inputs, graph.outputs = list(inputs), [linear("lm_head", norm("norm", x), hidden, tokens)]
    return Model(graph, inputs, {"logits": Spec(FLOAT32, (1, 1, tokens))})

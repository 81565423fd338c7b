"""What a folder's genai_config.json, generation_config.json and config.json say of its model."""

from dataclasses import dataclass
from typing import Any

from flowrt.errors import InvalidArgument
from flowrt.pipelines.folder import ModelFolder, setting
from flowrt.pipelines.generation import names
from flowrt.pipelines.tokenizer import Tokenizer

_GENAI, _GENERATION, _MODEL = "genai_config.json", "generation_config.json", "config.json"
_CONTEXT_KEYS = "max_position_embeddings", "n_positions", "n_ctx", "max_seq_len", "seq_length"
# transformers writes a huge `model_max_length` where it knows of no limit.
_NO_LIMIT = 10**9
_MOST_LAYERS = 4096


@dataclass(frozen=True)
class Config:
    decoder_file: str | None
    names: dict[str, str]
    """The usual name for each input or output that the model may call something else."""
    head_size: int | None
    context_length: int | None
    stop_tokens: tuple[int, ...]
    banned_tokens: tuple[int, ...]
    start_tokens: tuple[int, ...]
    """What the decoder of an encoder-decoder begins with."""


def read_config(folder: ModelFolder, tokenizer: Tokenizer) -> Config:
    genai = setting(folder.json(_GENAI), "model", dict, folder.where(_GENAI)) or {}
    decoder = setting(genai, "decoder", dict, folder.where(_GENAI)) or {}
    model = folder.json(_MODEL)
    model = (setting(model, "text_config", dict, folder.where(_MODEL)) or {}) | model
    files = {_GENAI: genai, _GENERATION: folder.json(_GENERATION), _MODEL: model}

    def tokens(key: str) -> tuple[int, ...]:
        """From the first file that has them."""
        for file, values in files.items():
            if (found := values.get(key)) is not None:
                return _token_list(found, f"{key!r} in {folder.where(file)}")
        return ()

    lengths = [
        setting(genai, "context_length", int, folder.where(_GENAI)),
        *(setting(model, key, int, folder.where(_MODEL)) for key in _CONTEXT_KEYS),
        tokenizer.config.get("model_max_length"),
    ]
    end = tokenizer.token_id(tokenizer.special_token("eos_token") or "")
    start = tokens("decoder_start_token_id") or tokens("bos_token_id")
    return Config(
        decoder_file=setting(decoder, "filename", str, folder.where(_GENAI)),
        names=_usual_names(decoder, folder.where(_GENAI)),
        head_size=setting(decoder, "head_size", int, folder.where(_GENAI)),
        context_length=next((n for n in lengths if type(n) is int and 0 < n < _NO_LIMIT), None),
        stop_tokens=tokens("eos_token_id") or (() if end is None else (end,)),
        banned_tokens=tokens("suppress_tokens"),
        start_tokens=start and start + tokens("forced_bos_token_id"),
    )


def _token_list(value: Any, where: str) -> tuple[int, ...]:
    items = value if isinstance(value, list) else [value]
    if any(type(item) is not int for item in items):
        raise InvalidArgument(f"{where} must be a token's number or a list of them")
    return tuple(item for item in items if item >= 0)


def _usual_names(decoder: dict[str, Any], where: str) -> dict[str, str]:
    """genai states each name, with `%d` for the layer in those of the cache."""
    stated: dict[str, str] = {}
    for side in ("inputs", "outputs"):
        given = setting(decoder, side, dict, where) or {}
        stated |= {role: setting(given, role, str, where) or role for role in given}
    roles = names.INPUT_IDS, names.MASK, names.POSITIONS, names.LOGITS
    usual = {stated[role]: role for role in roles if role in stated}
    layers = min(setting(decoder, "num_hidden_layers", int, where) or 0, _MOST_LAYERS)
    for time, prefix in (("past", "past_key_values"), ("present", "present")):
        for part in ("key", "value"):
            for layer in range(layers if (pattern := stated.get(f"{time}_{part}_names")) else 0):
                usual[str(pattern).replace("%d", str(layer))] = f"{prefix}.{layer}.{part}"
    return usual

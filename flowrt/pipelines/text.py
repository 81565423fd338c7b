"""The step before a text encoder: check the texts, tokenize them, and cut them to length."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flowrt.api.options import whole_number
from flowrt.errors import InvalidArgument
from flowrt.pipelines.batching import TOKENS, TRUNCATED
from flowrt.pipelines.columns import BadRow, Columns
from flowrt.pipelines.folder import ModelFolder, setting
from flowrt.pipelines.tokenizer import Tokenizer
from flowrt_kernels.specs import Spec

_USUAL_LENGTH = 512
# transformers writes 1e30 for a tokenizer that has no limit.
_UNLIMITED = 10**9
# These number their positions from 2.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "camembert", "mpnet", "longformer")
_PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_CACHE = "past_key_values."


class TextInputs:
    """`defaults` gets a sentence for each choice that the folder left open."""

    def __init__(
        self,
        folder: ModelFolder,
        tokenizer: Tokenizer,
        specs: Mapping[str, Spec],
        max_length: int | None,
        defaults: list[str],
    ) -> None:
        if unknown := [n for n in specs if n not in _PER_TOKEN and not n.startswith(_CACHE)]:
            raise InvalidArgument(
                f"the model has the input {unknown[0]!r}, which a tokenizer does not give; "
                "name the encoder's own .onnx file, or subclass flowrt.Pipeline"
            )
        self.tokenizer, self._names = tokenizer, list(specs)
        config = folder.json("config.json")
        config |= setting(config, "text_config", dict, "config.json") or {}
        own = folder.json("sentence_bert_config.json")
        self._lower = bool(setting(own, "do_lower_case", bool, "sentence_bert_config.json"))
        stated = (specs["input_ids"].shape or (None,))[-1]
        self._is_fixed = isinstance(stated, int)
        limit = _least(stated, _positions(config))
        if max_length is not None:
            max_length = whole_number("max_length", max_length, least=1)
            if limit and max_length > limit:
                raise InvalidArgument(f"max_length is {max_length}, and the model takes {limit}")
        saved = setting(own, "max_seq_length", int, "sentence_bert_config.json")
        length = _least(max_length or saved or tokenizer.config.get("model_max_length"), limit)
        self.max_length = length or _USUAL_LENGTH
        self.is_tokenizers_length = bool(length and not (max_length or saved or self._is_fixed))
        """Whether only the tokenizer or the positions gave it. An embedder's is often shorter."""
        if length is None:
            defaults.append(f"max_length={_USUAL_LENGTH}")
        self._pad_id = _pad_id(config, tokenizer)
        # SigLIP has no mask, and was trained on texts that are all padded to the longest.
        self._fills = str(config.get("model_type")).startswith("siglip")
        # transformers passes only the inputs that the tokenizer names, and a model assumes zeros.
        named = setting(tokenizer.config, "model_input_names", list, "tokenizer_config.json")
        self._has_types = named is None or "token_type_ids" in named
        self._caches = {n: _empty_cache(n, s) for n, s in specs.items() if n.startswith(_CACHE)}

    def padding(self, *, pooled_by_model: bool) -> dict[str, int]:
        """Rows are padded on the right, and only where that cannot change their results."""
        from_left = self.tokenizer.config.get("padding_side") == "left"
        finds_last_token = pooled_by_model and (from_left or self._pad_id is None)
        if not self._is_fixed and (finds_last_token or "attention_mask" not in self._names):
            return {}
        return dict.fromkeys(_PER_TOKEN, 0) | {"input_ids": self._pad_id or 0}

    def __call__(self, columns: Columns, prompt: str = "") -> Columns:
        """One column of texts, or two for pairs. The prompt goes before the first."""
        first, *second = (self._checked(name, texts) for name, texts in columns.items())
        if prompt:
            first = [self._cased(prompt) + text for text in first]
        rows = self.tokenizer.encode_rows(first, second[0] if second else None, self.max_length)
        lengths = [len(row.ids) for row in rows]
        if 0 in lengths:
            raise BadRow("the text has no tokens, and the model needs one", lengths.index(0))
        inputs: Columns = {TOKENS: lengths, TRUNCATED: [row.truncated for row in rows]}
        for row in rows if self._fills else ():
            row.ids.extend([self._pad_id or 0] * (self.max_length - len(row.ids)))
        inputs["input_ids"] = [row.ids for row in rows]
        if "attention_mask" in self._names:
            inputs["attention_mask"] = [[1] * len(row.ids) for row in rows]
        if "token_type_ids" in self._names:
            types = [row.type_ids if self._has_types else [0] * len(row.ids) for row in rows]
            inputs["token_type_ids"] = types
        if "position_ids" in self._names:
            inputs["position_ids"] = [range(len(row.ids)) for row in rows]
        return inputs | {name: empty.repeat(len(rows), 0) for name, empty in self._caches.items()}

    def prompt_length(self, prompt: str) -> int:
        """How many of a row's first tokens are the prompt's, with the special ones before it."""
        text = self._cased(prompt)
        ids, plain = self.tokenizer.encode(text), self.tokenizer.encode(text, special=False)
        return len(ids) - (ids[-1:] != plain[-1:])

    def _cased(self, text: str) -> str:
        return text.lower() if self._lower else text

    def _checked(self, name: str, texts: Sequence[Any]) -> list[str]:
        for row, text in enumerate(texts):
            if not isinstance(text, str):
                # pandas has NaN or NA for a missing text.
                is_null = text is None or repr(text) in ("nan", "<NA>", "np.float64(nan)")
                got = "null" if is_null else f"{type(text).__name__}, not text"
                raise BadRow(f"{name!r} is {got}", row)
            if not text.isascii():
                try:
                    text.encode()
                except UnicodeEncodeError:
                    raise BadRow(f"{name!r} has a lone surrogate, so is not Unicode", row) from None
        return [*map(self._cased, texts)]


def _least(*limits: Any) -> int | None:
    real = [n for n in limits if isinstance(n, int | float) and 0 < n < _UNLIMITED]
    return int(min(real)) if real else None


def _positions(config: Mapping[str, Any]) -> int | None:
    count = setting(config, "max_position_embeddings", int, "config.json")
    if count is None and config.get("model_type") == "gpt2":
        count = setting(config, "n_positions", int, "config.json")
    return count - 2 if count and config.get("model_type") in _OFFSET_POSITIONS else count


def _pad_id(config: Mapping[str, Any], tokenizer: Tokenizer) -> int | None:
    """The model's own comes first: a decoder finds its last token by it."""
    if (own := setting(config, "pad_token_id", int, "config.json")) is not None and own >= 0:
        return own
    names = filter(None, [tokenizer.special_token("pad_token"), "[PAD]", "<pad>"])
    return next((found for found in map(tokenizer.token_id, names) if found is not None), None)


def _empty_cache(name: str, spec: Spec) -> Any:
    """A decoder that was exported with its key-value cache starts from an empty one."""
    match spec.shape:
        case (_, int(heads), _, int(size)):
            return np.zeros((1, heads, 0, size), spec.dtype)
    raise InvalidArgument(f"the cache {name!r} is {spec}, not [batch, heads, past, head size]")

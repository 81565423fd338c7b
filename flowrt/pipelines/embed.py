"""`embed`: one vector for each text or image."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flowrt.api.options import SessionOptions, whole_number
from flowrt.errors import InvalidArgument
from flowrt.pipelines.base import PipelineModel
from flowrt.pipelines.batching import TOKENS
from flowrt.pipelines.columns import Columns
from flowrt.pipelines.encoder import Encoder
from flowrt.pipelines.folder import setting
from flowrt.pipelines.pooling import Modules, pool, pooling_modes, unit_length
from flowrt_kernels.dtypes import Array

_FILE = "config_sentence_transformers.json"
_PROMPT_TOKENS = "flowrt.prompt_tokens"
_POOLED = ("sentence_embedding", "text_embeds", "image_embeds")
_STATES = ("token_embeddings", "last_hidden_state")
# Their checkpoints have no trained pooler, so an export has one with random weights.
_UNTRAINED_POOLERS = ("vit", "deit")
_WITHOUT_CLASS_TOKEN = ("swin", "siglip")


class Embed(Encoder):
    """Reads `text` or `image`, and gives `embedding`. docs/guides/pipelines.md has the settings."""

    gives = ("embedding",)

    def __init__(
        self,
        model: PipelineModel,
        options: SessionOptions | None = None,
        *,
        pooling: str | Sequence[str] | None = None,
        prompts: Mapping[str, str] | None = None,
        output: str | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(model, options, **settings)
        modules, config = Modules(self.folder), self.folder.json("config.json")
        self._pools_prompt = modules.pools_prompt
        self._read_prompts(prompts)
        # Exports leave out sentence-transformers' files, and with them the model's own length.
        if self._text and self._text.is_tokenizers_length and not modules.is_listed:
            self.defaults.append(f"max_length={self._text.max_length}")
        usual = [*_POOLED, *_STATES]
        if pooling or not modules.pools_prompt:
            usual = [*_STATES, *_POOLED]
        elif not self._text and config.get("model_type") not in _UNTRAINED_POOLERS:
            usual = [*_POOLED, "pooler_output", *_STATES]
        name = self._output(output, usual)
        if name == "logits" and not output:
            raise InvalidArgument(
                "the model gives only logits; export it for feature-extraction, "
                "or pass output='logits' to embed with them"
            )
        ranks = {arg.name: len(arg.shape) for arg in self.session.get_outputs()}
        is_pooled = name in (*_POOLED, "pooler_output") or ranks.get(name) == 2
        if is_pooled and pooling:
            raise InvalidArgument(f"pooling does not apply: the model's {name!r} is already pooled")
        self.pooling = pooling_modes(pooling) if pooling else modules.pooling
        if self.pooling is None:
            self.pooling = [self._usual_pooling(config, ranks.get(name))]
            self.defaults += [] if is_pooled else [f"pooling={self.pooling[0]!r}"]
        self._layers = [] if is_pooled else modules.layers(self.folder)
        self._normalizes = modules.normalizes
        if not (modules.is_listed or name == "sentence_embedding" or "normalize" in self.settings):
            self.defaults.append("normalize=False")
        self._use(name, pooled_by_model=is_pooled)

    def _read_prompts(self, given: Mapping[str, str] | None) -> None:
        saved = self.folder.json(_FILE)
        if not isinstance(given, Mapping | None):
            raise InvalidArgument(f"prompts must map names to texts, got {given!r}")
        self.prompts = {**(setting(saved, "prompts", dict, _FILE) or {}), **(given or {})}
        self._dimensions = setting(saved, "truncate_dim", int, _FILE)
        usual = setting(saved, "default_prompt_name", str, _FILE)
        # A call's prompt_name must win over the constructor's prompt.
        chosen = self.settings.pop("prompt", None), self.settings.pop("prompt_name", None)
        self._usual_prompt = self.prompts.get(usual, "") if usual else ""
        self._usual_prompt = self._prompt(*chosen)

    def _usual_pooling(self, config: Mapping[str, Any], rank: int | None) -> str:
        if self._text:
            return "lasttoken" if "ForCausalLM" in str(config.get("architectures")) else "mean"
        is_plain = rank == 4 or str(config.get("model_type")).startswith(_WITHOUT_CLASS_TOKEN)
        return "mean" if is_plain else "cls"

    def _prompt(self, prompt: Any, name: Any) -> str:
        if prompt is not None and name is not None:
            raise InvalidArgument("give prompt or prompt_name, not both")
        if name is not None and not (isinstance(name, str) and name in self.prompts):
            known = ", ".join(map(repr, self.prompts)) or "none; pass prompts={NAME: TEXT}"
            raise InvalidArgument(f"there is no prompt named {name!r}; the model has {known}")
        if prompt is None:
            prompt = self._usual_prompt if name is None else self.prompts[name]
        if not isinstance(prompt, str) or (prompt and not self._text):
            raise InvalidArgument(f"a prompt must be text, for a text model; got {prompt!r}")
        return prompt

    def preprocess(
        self,
        columns: Columns,
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
    ) -> Columns:
        """It also checks the settings of `postprocess`, so that a bad one costs no run."""
        if dimensions is not None:
            whole_number("dimensions", dimensions, least=1)
        if normalize not in (None, True, False):
            raise InvalidArgument(f"normalize must be true or false, got {normalize!r}")
        prompt = self._prompt(prompt, prompt_name)
        if not self._text:
            return super().preprocess(columns)
        inputs = self._text(columns, prompt)
        if prompt and not self._pools_prompt:
            inputs[_PROMPT_TOKENS] = self._text.prompt_length(prompt)
        return inputs

    def postprocess(
        self,
        outputs: Columns,
        inputs: Columns,
        *,
        dimensions: int | None = None,
        normalize: bool | None = None,
    ) -> Columns:
        """As in sentence-transformers, `normalize=True` comes after the cut to `dimensions`."""
        [states] = outputs.values()
        vectors = self._pooled(np.asarray(states, np.float32), inputs)
        for layer in self._layers:
            vectors = layer(vectors)
        if self._normalizes and normalize is None:
            vectors = unit_length(vectors)
        if dimensions and dimensions > vectors.shape[1]:
            raise InvalidArgument(f"dimensions is {dimensions}; the model has {vectors.shape[1]}")
        vectors = vectors[:, : dimensions or self._dimensions]
        return {"embedding": unit_length(vectors) if normalize else vectors}

    def _pooled(self, states: Array, inputs: Columns) -> Array:
        if states.ndim == 4 and not self._text:
            states = states.reshape(*states.shape[:2], -1).transpose(0, 2, 1)
        if states.ndim == 2:
            return states
        if states.ndim != 3:
            shape = list(states.shape)
            raise InvalidArgument(f"the model's output {shape} is not vectors; choose with output=")
        stops = np.array(inputs[TOKENS]) if self._text else np.full(len(states), states.shape[1])
        starts = np.minimum(inputs.get(_PROMPT_TOKENS, 0), stops - 1)
        return pool(self.pooling or (), states, starts, stops)

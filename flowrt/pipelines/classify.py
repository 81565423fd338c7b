"""`classify` and `rerank`: a model's logits as labels and scores."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from flowrt.api.options import SessionOptions, whole_number
from flowrt.errors import InvalidArgument
from flowrt.graph import Graph
from flowrt.pipelines.base import PipelineModel
from flowrt.pipelines.columns import Columns
from flowrt.pipelines.encoder import Encoder
from flowrt.pipelines.folder import setting
from flowrt.pipelines.pooling import ACTIVATIONS, activation_named
from flowrt_kernels.dtypes import Array

_BY_PROBLEM = {"regression": "none", "multi_label_classification": "sigmoid"}


class Classify(Encoder):
    """Reads `text` or `image`, and gives the likeliest `label` with its `score`."""

    gives = ("label", "score")

    def __init__(
        self,
        model: PipelineModel,
        options: SessionOptions | None = None,
        *,
        labels: Sequence[str] | None = None,
        output: str | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(model, options, **settings)
        config = self.folder.json("config.json")
        if isinstance(labels, str | Mapping) or not isinstance(labels, Iterable | None):
            raise InvalidArgument(f"labels must be a list, in the model's order; got {labels!r}")
        self.labels = _saved_labels(config) if labels is None else [*map(str, labels)]
        if not self.labels:
            self.defaults.append("labels=['LABEL_0', 'LABEL_1', ...]")
        self._activation = _BY_PROBLEM.get(str(config.get("problem_type")))
        name = self._output(output, ["logits"])
        if _gives_probabilities(self.session._engine.model.graph, name):
            self._activation = "none"
        self._use(name)

    def postprocess(
        self,
        outputs: Columns,
        inputs: Columns,
        *,
        top_k: int | None = None,
        activation: str | None = None,
    ) -> Columns:
        """With `top_k`, each row has that many labels and scores, likeliest first."""
        logits = _logits(outputs)
        count = logits.shape[1]
        if self.labels and len(self.labels) != count:
            raise InvalidArgument(f"there are {len(self.labels)} labels for {count} scores")
        usual = self._activation or ("sigmoid" if count == 1 else "softmax")
        scores = ACTIVATIONS[activation_named(activation or usual)](logits)
        wanted = 1 if top_k is None else whole_number("top_k", top_k, least=1)
        best = np.argsort(-logits, axis=1, kind="stable")[:, :wanted]
        labels = [[self.labels[i] if self.labels else f"LABEL_{i}" for i in row] for row in best]
        scores = np.take_along_axis(scores, best, axis=1)
        if top_k is None:
            return {"label": [label for [label] in labels], "score": scores[:, 0]}
        return {"label": labels, "score": scores}


class Rerank(Encoder):
    """Reads `query` and `text`, and gives a cross-encoder's `score` of how well they match."""

    reads = ("query", "text")
    gives = ("score",)

    def __init__(
        self,
        model: PipelineModel,
        options: SessionOptions | None = None,
        *,
        output: str | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(model, options, **settings)
        if not self._text:
            raise InvalidArgument("rerank needs a model that reads text, and this one reads images")
        config = self.folder.json("config.json")
        # Each is where some release of sentence-transformers keeps it, newest first.
        saved = (
            self.folder.json("config_sentence_transformers.json").get("activation_fn")
            or (setting(config, "sentence_transformers", dict, "config.json") or {}).get(
                "activation_fn"
            )
            or config.get("sbert_ce_default_activation_function")
        )
        name = self._output(output, ["logits"])
        self._is_probability = _gives_probabilities(self.session._engine.model.graph, name)
        if self._is_probability:
            saved = "none"
        if not saved and "activation" not in self.settings:
            self.defaults.append("activation='sigmoid'")
        self.activation = activation_named(self.settings.get("activation") or saved or "sigmoid")
        self._use(name)

    def postprocess(
        self, outputs: Columns, inputs: Columns, *, activation: str | None = None
    ) -> Columns:
        logits = _logits(outputs)
        if logits.shape[1] > 2:
            raise InvalidArgument(f"a reranker gives one score a row, not {logits.shape[1]}")
        scores = logits[:, -1]
        if logits.shape[1] == 2 and not self._is_probability:
            scores = scores - logits[:, 0]  # Its sigmoid is the second label's probability.
        if (name := activation_named(activation or self.activation)) == "softmax":
            raise InvalidArgument("softmax does not apply to a single score; use sigmoid")
        return {"score": ACTIVATIONS[name](scores)}


def _gives_probabilities(graph: Graph, output: str) -> bool:
    node = graph.producer(output)
    while node is not None and node.operator.kind == "view":
        node = graph.producer(node.inputs[0])
    return node is not None and node.op in ("Softmax", "Sigmoid")


def _logits(outputs: Columns) -> Array:
    """As [rows, labels]. Convolutional models may leave further axes of length 1."""
    [(name, value)] = outputs.items()
    logits = np.asarray(value, np.float32)
    if any(size != 1 for size in logits.shape[2:]):
        raise InvalidArgument(
            f"the model's {name!r} is {list(logits.shape)}, and not a score for each label; "
            "it needs a classification head"
        )
    return logits.reshape(len(logits), -1)


def _saved_labels(config: Mapping[str, Any]) -> list[str]:
    if isinstance(listed := config.get("label_names"), list):  # timm's
        return [*map(str, listed)]
    labels = setting(config, "id2label", dict, "config.json") or {}
    try:
        return [str(labels[str(index)]) for index in range(len(labels))]
    except KeyError as error:
        raise InvalidArgument(f"'id2label' in config.json has no label {error}") from None

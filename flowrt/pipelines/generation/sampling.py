"""Choose a sequence's next token from its logits."""

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from flowrt.errors import Fail
from flowrt.pipelines.generation.settings import Settings
from flowrt_kernels.dtypes import Array


class Sampler:
    """Applies penalties, temperature, top-k and top-p in that order, as transformers does.

    Each sequence has its own random generator, so no other request changes what it draws.
    """

    def __init__(self, settings: Settings, prompt: Sequence[int]) -> None:
        self._settings = settings
        self._seen = set(prompt) if settings.repetition_penalty != 1 else set()
        self._counts = Counter[int]()
        if settings.temperature:
            seed = settings.seed
            self._random = np.random.default_rng(None if seed is None else seed % 2**64)

    def choose(self, logits: Array, banned: Collection[int] = ()) -> int:
        """It may overwrite `logits`."""
        scores = logits.astype(np.float32, copy=False)
        self._penalize(scores)
        if banned:
            scores[[token for token in banned if token < len(scores)]] = -np.inf
        token = int(scores.argmax())
        if not np.isfinite(scores[token]):
            raise Fail(f"no token can be chosen, because the largest logit is {scores[token]}")
        if self._settings.temperature:
            token = self._draw(scores - scores[token])
        self._seen.add(token)
        self._counts[token] += 1
        return token

    def _penalize(self, scores: Array) -> None:
        settings = self._settings
        if (penalty := settings.repetition_penalty) != 1:
            seen = np.fromiter(self._seen, np.int64)
            scores[seen] = np.where(
                scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty
            )
        if settings.presence_penalty or settings.frequency_penalty:
            counts = np.fromiter(self._counts.values(), np.float32)
            penalties = settings.presence_penalty + settings.frequency_penalty * counts
            scores[list(self._counts)] -= penalties

    def _draw(self, scores: Array) -> int:
        """The largest score is 0. Tokens that tie with the last of the top k or p stay in."""
        top_k, top_p, tokens = self._settings.top_k, self._settings.top_p, None
        if 0 < top_k < len(scores):
            tokens = np.flatnonzero(scores >= np.partition(scores, -top_k)[-top_k])
            scores = scores[tokens]
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp(scores / max(self._settings.temperature, 1e-30))
        if top_p < 1:
            # Sorting the values alone is many times quicker than finding their order.
            ranked = np.sort(weights)[::-1]
            totals = ranked.cumsum(dtype=np.float64)
            weights[weights < ranked[totals.searchsorted(top_p * totals[-1])]] = 0
        totals = weights.cumsum(dtype=np.float64)
        index = totals.searchsorted(self._random.random() * totals[-1], side="right")
        return int(index if tokens is None else tokens[index])

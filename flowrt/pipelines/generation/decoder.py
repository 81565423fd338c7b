"""Run a decoder on sequences' new tokens, and keep finished ones for the prefixes they share."""

from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np

from flowrt.api.session import InferenceSession
from flowrt.pipelines.generation import names
from flowrt.pipelines.generation.caches import Cache, CopiedCache, PagedCache, Slot, stack
from flowrt.pipelines.generation.layouts import Layout
from flowrt_kernels.dtypes import Array
from flowrt_kernels.specs import Spec

CHUNK = 256
"""The prompt tokens in one run: enough to be bound by arithmetic, and soon over for the others."""

_MOST_KEPT = 8
# A run of one token takes about as long as this many tokens of a prompt.
_TOKENS_PER_STEP = 16


class Decoder:
    """For one thread at a time."""

    def __init__(
        self,
        layout: Layout,
        session: InferenceSession,
        first: InferenceSession | None,
        encoder: InferenceSession | None,
    ) -> None:
        self._layout, self._first, self._encoder = layout, first, encoder
        self._inputs = _inputs(session)
        self._cache: Cache = (
            PagedCache(session, layout.layers)
            if layout.layers
            else CopiedCache(session, layout.pasts)
        )
        self._kept: list[Slot] = []
        self._stacked: tuple[Sequence[Slot], dict[str, Array]] = (), {}

    def start(self, prompt: Sequence[int], source: Sequence[int], running: Iterable[Slot]) -> Slot:
        """A slot that holds as much of the prompt as is known already, short of its last token."""
        if self._encoder is not None:
            return Slot(encoded=self._encode(self._encoder, prompt, source))
        wanted = prompt[:-1]
        candidates = [*running, *self._kept] if self._layout.reuses_prefixes else []
        shared = {slot: _shared_length(slot.tokens, wanted) for slot in candidates}
        count = max(shared.values(), default=0)
        # The first graph reads a whole prompt at once, but only one token at a time can follow.
        if not count or (self._first and (len(wanted) - count) * _TOKENS_PER_STEP > len(prompt)):
            return Slot()
        return self._cache.fork(max(shared, key=shared.__getitem__), count)

    def finish(self, slot: Slot) -> None:
        self._stacked = (), {}
        if self._encoder is not None or not self._layout.reuses_prefixes:
            self._cache.release(slot)
            return
        covered = [old for old in self._kept if old.tokens == slot.tokens[: len(old.tokens)]]
        self._kept.append(slot)
        for old in covered or self._kept[:-_MOST_KEPT]:
            self._forget(old)

    def _forget(self, slot: Slot) -> None:
        self._kept.remove(slot)
        self._cache.release(slot)

    def next_chunk(self, slot: Slot, prompt: Sequence[int]) -> Sequence[int]:
        sizes = {"chunks": CHUNK, "tokens": 1, "whole": len(prompt)}
        size = len(prompt) if self._reads_first(slot) else sizes[self._layout.prompts]
        return prompt[len(slot.tokens) :][:size]

    def _reads_first(self, slot: Slot) -> bool:
        return self._first is not None and self._encoder is None and not slot.tokens

    def group(self, slot: Slot) -> Hashable:
        """Equal for the slots that may share a run."""
        if self._layout.batching == "none":
            return slot
        length = len(slot.tokens) if self._layout.batching == "equal length" else None
        if names.ENCODER_MASK in self._inputs:
            return length
        return length, *(x.shape for x in slot.encoded.values())

    def run(self, slots: Sequence[Slot], tokens: Sequence[Sequence[int]]) -> Array:
        """Add equally many tokens to each slot, and give the logits that follow, a row for each."""
        added = len(tokens[0])
        while len(self._kept) > 1 and not self._cache.has_room(slots, added):
            self._forget(self._kept[0])
        if self._first is not None and self._reads_first(slots[0]):
            outputs = _run(self._first, _token_feeds(_inputs(self._first), tokens, [0]))
            self._cache.store(slots[0], outputs, added)
            logits = outputs[names.LOGITS]
        else:
            if self._layout.layers or self._layout.pasts:
                feeds = _token_feeds(self._inputs, tokens, [len(slot.tokens) for slot in slots])
            else:
                feeds = _token_feeds(self._inputs, [[*slots[0].tokens, *tokens[0]]], [0])
            logits = self._cache.run(slots, feeds | self._encoded(slots), added)
        for slot, new in zip(slots, tokens, strict=True):
            slot.tokens += new
        return logits[:, -1]

    def _encode(
        self, encoder: InferenceSession, prompt: Sequence[int], source: Sequence[int]
    ) -> dict[str, Array]:
        states = encoder.run(None, _token_feeds(_inputs(encoder), [source], [0]))[0]
        known = {names.ENCODED: states, names.ENCODER_MASK: np.ones((1, len(source)))}
        if self._first is not None:
            inputs = _inputs(self._first)
            presents = _run(
                self._first, _token_feeds(inputs, [prompt], [0]) | _taken(inputs, known)
            )
            known |= {n: presents[names.present_name(n)] for n in self._inputs if names.is_cross(n)}
        return _taken(self._inputs, known)

    def _encoded(self, slots: Sequence[Slot]) -> dict[str, Array]:
        """The slots' encoder results as one batch, which is kept while the same slots run."""
        if self._stacked[0] == slots:
            return self._stacked[1]
        feeds = {name: stack([slot.encoded[name] for slot in slots]) for name in slots[0].encoded}
        if len(slots) > 1:
            self._stacked = slots, feeds
        return feeds


def _shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    differences = (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def _inputs(session: InferenceSession) -> Mapping[str, Spec]:
    return session._engine.model.inputs


def _run(session: InferenceSession, feeds: Mapping[str, Array]) -> dict[str, Array]:
    return dict(zip(session._engine.model.outputs, session.run(None, feeds), strict=True))


def _taken(inputs: Mapping[str, Spec], values: Mapping[str, Array]) -> dict[str, Array]:
    """Those of the values that a model takes, in the types that it takes them in."""
    return {n: np.asarray(x, inputs[n].dtype) for n, x in values.items() if n in inputs}


def _token_feeds(
    inputs: Mapping[str, Spec], tokens: Sequence[Sequence[int]], starts: Sequence[int]
) -> dict[str, Array]:
    """The mask pads the shorter sequences on the left."""
    ids, first = np.array(tokens), np.array(starts)[:, None]
    positions, longest = first + np.arange(ids.shape[1]), max(starts)
    values = {names.INPUT_IDS: ids, names.POSITIONS: positions, names.CACHE_POSITION: positions[0]}
    if names.MASK in inputs:
        values[names.MASK] = np.arange(longest + ids.shape[1]) >= longest - first
    return _taken(inputs, values)

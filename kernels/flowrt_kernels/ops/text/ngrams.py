"""TfIdfVectorizer: count a fixed pool of n-grams in rows of tokens."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from flowrt_kernels.dtypes import FLOAT32, INT64, STRING, Array
from flowrt_kernels.ops.common.operands import require_choice
from flowrt_kernels.ops.common.row_rules import before_last
from flowrt_kernels.registry import Call, op
from flowrt_kernels.specs import Spec, describe

Token = str | int
Gram = tuple[Token, ...]


def _infer(call: Call) -> Spec:
    shape, width = call[0].shape, max(call.attributes["ngram_indexes"], default=-1) + 1
    return Spec(FLOAT32, None if shape is None else (*shape[:-1], width))


@op("TfIdfVectorizer", since=9, infer=_infer, prepared=True, rows=before_last)
def tf_idf_vectorizer(
    constant: Array | None,
    /,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Callable[[Array], Array]:
    require_choice("mode", mode, ("TF", "IDF", "TFIDF"))
    if not 1 <= min_gram_length <= max_gram_length or max_skip_count < 0:
        raise ValueError(
            "it needs 1 <= min_gram_length <= max_gram_length and max_skip_count >= 0, "
            f"got {min_gram_length}, {max_gram_length} and {max_skip_count}"
        )
    if bool(pool_int64s) == bool(pool_strings):
        raise ValueError("exactly one of pool_int64s and pool_strings is required")
    pool = _read_pool(pool_strings or pool_int64s, ngram_counts)
    columns = np.array(ngram_indexes, INT64)
    scales = np.array(weights, FLOAT32) if weights and mode != "TF" else np.ones(len(pool), FLOAT32)
    if not len(pool) == len(columns) == len(scales) or columns.min() < 0:
        raise ValueError(
            f"each of {len(pool)} n-grams needs a non-negative index and a weight, "
            f"got {len(columns)} indexes and {len(scales)} weights"
        )
    numbers = {gram: number for number, gram in enumerate(pool)}
    lengths = range(min_gram_length, min(max_gram_length, len(ngram_counts)) + 1)
    width = int(columns.max()) + 1

    def vectorize(x: Array) -> Array:
        if x.ndim not in (1, 2) or (x.dtype == STRING) != bool(pool_strings):
            wanted = "strings" if pool_strings else "integers"
            raise ValueError(f"the input must be {wanted} of rank 1 or 2, got {describe(x)}")
        rows = np.atleast_2d(x).tolist()
        result = np.zeros((len(rows), width), FLOAT32)
        for vector, row in zip(result, rows, strict=True):
            found = [numbers[g] for g in _grams(row, lengths, max_skip_count) if g in numbers]
            present, counts = np.unique(np.array(found, INT64), return_counts=True)
            np.add.at(vector, columns[present], scales[present] * (1 if mode == "IDF" else counts))
        return result.reshape(*x.shape[:-1], width)

    return vectorize


def _read_pool(tokens: Sequence[Token], starts: Sequence[int]) -> list[Gram]:
    """`starts` says where the 1-grams begin, then the 2-grams, and so on."""
    pool: list[Gram] = []
    for length, (start, end) in enumerate(pairwise([*starts, len(tokens)]), 1):
        if not 0 <= start <= end <= len(tokens) or (end - start) % length:
            raise ValueError(
                f"ngram_counts {list(starts)} does not cut a pool of {len(tokens)} "
                f"into whole {length}-grams"
            )
        pool += [tuple(tokens[at : at + length]) for at in range(start, end, length)]
    return pool


def _grams(row: Sequence[Token], lengths: range, max_skip_count: int) -> Iterator[Gram]:
    for length in lengths:
        # A 1-gram has nothing to skip, and counts once.
        skips = 0 if length == 1 else min(max_skip_count, len(row))
        for stride in range(1, skips + 2):
            yield from zip(*(row[place * stride :] for place in range(length)), strict=False)

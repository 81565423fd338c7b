"""Operators that scikit-learn's text vectorizers and feature hashers are converted to."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from flowrt_kernels import sizes
from flowrt_kernels.dtypes import STRING, Array, DType
from flowrt_kernels.ops.common.row_rules import first_input
from flowrt_kernels.ops.microsoft.domain import microsoft_op
from flowrt_kernels.ops.text.strings import compile_pattern
from flowrt_kernels.registry import Call
from flowrt_kernels.specs import Spec, describe

_START_OF_TEXT, _END_OF_TEXT = "\x02", "\x03"


def _infer_tokenizer(call: Call) -> Spec:
    shape = call[0].shape
    return Spec(STRING, None if shape is None else (*shape, sizes.unknown()))


@microsoft_op("Tokenizer", infer=_infer_tokenizer, prepared=True)
def tokenizer(
    _: Array | None,
    /,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
) -> Callable[[Array], Array]:
    """Each string's tokens along a new last axis, padded to the most that any string has."""
    tokenize = _token_finder(separators, tokenexp, mincharnum)

    def run(x: Array) -> Array:
        if x.ndim not in (1, 2) or x.dtype != STRING:
            raise ValueError(f"the input must be strings of rank 1 or 2, got {describe(x)}")
        rows = [tokenize(text) for text in x.flat]
        if mark and any(rows):
            rows = [[_START_OF_TEXT, *row, _END_OF_TEXT] for row in rows]
        width = max(map(len, rows), default=0)
        padded = [row + [pad_value] * (width - len(row)) for row in rows]
        return np.array(padded, STRING).reshape(*x.shape, width)

    return run


def _token_finder(
    separators: Sequence[str], tokenexp: str, shortest: int
) -> Callable[[str], list[str]]:
    if not separators and not tokenexp:
        raise ValueError("it needs either separators or tokenexp")
    by_character = list(separators) == [""] if separators else tokenexp == "."
    if shortest < 1 or (by_character and shortest > 1):
        raise ValueError(f"mincharnum must be positive, and 1 for characters, got {shortest}")
    if by_character:
        return list
    patterns = [compile_pattern(text, longest=True) for text in separators or [tokenexp]]
    if not separators:
        return lambda text: list(_matches(patterns[0], text.encode(), shortest))

    def split(text: str) -> list[str]:
        tokens = [text]
        for pattern in patterns:
            parts = (part for token in tokens for part in _between(pattern, token))
            tokens = [part for part in parts if len(part) >= shortest]
        return tokens

    return split


def _matches(pattern: Any, text: bytes, shortest: int) -> Iterator[str]:
    """Search in bytes, because RE2 would encode a string again for each search."""
    position = 0
    while position < len(text) and (match := pattern.search(text, position)):
        token = match.group().decode()
        if len(token) >= shortest:
            yield token
            position = match.end()
        else:
            position = match.start() + max(len(token[:1].encode()), 1)


def _between(pattern: Any, text: str) -> Iterator[str]:
    position = 0
    for match in pattern.finditer(text):
        yield text[position : match.start()]
        position = max(match.end(), match.start() + 1)
    yield text[position:]


def _hash_type(positive: int) -> DType:
    return np.dtype(np.uint32 if positive else np.int32)


def _infer_hash(call: Call) -> Spec:
    return Spec(_hash_type(call.attributes["positive"]), call[0].shape)


@microsoft_op("MurmurHash3", infer=_infer_hash, rows=first_input, kind="elementwise")
def murmur_hash(x: Array, /, *, positive: int = 1, seed: int = 0) -> Array:
    """The 32-bit hash of each string's UTF-8, or of each number's bytes."""
    if x.dtype == STRING:
        keys = [text.encode() for text in x.flat]
        lengths = np.array([len(key) for key in keys], np.int64)
        words = np.frombuffer(b"".join(key + bytes(4 - len(key) % 4) for key in keys), "<u4")
    else:
        lengths = np.full(x.size, x.itemsize)
        words = np.pad(x.reshape(-1, 1).copy().view("<u4"), ((0, 0), (0, 1))).ravel()
    return _murmur(words, lengths, seed).view(_hash_type(positive)).reshape(x.shape)


def _murmur(words: Array, lengths: Array, seed: int) -> Array:
    """Hash all keys at once. A key is its whole words, then one word with its remaining bytes."""
    whole = lengths // 4
    tails = np.cumsum(whole + 1) - 1
    mixed = _rotated(words * np.uint32(0xCC9E2D51), 15) * np.uint32(0x1B873593)
    hashes = np.full(len(lengths), seed % 2**32, np.uint32)
    going = np.arange(len(lengths))
    for word in range(whole.max(initial=0)):
        going = going[whole[going] > word]
        state = hashes[going] ^ mixed[tails[going] - whole[going] + word]
        hashes[going] = _rotated(state, 13) * np.uint32(5) + np.uint32(0xE6546B64)
    hashes ^= mixed[tails] ^ lengths.astype(np.uint32)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        hashes = (hashes ^ hashes >> shift) * np.uint32(factor)
    return hashes


def _rotated(words: Array, bits: int) -> Array:
    return words << bits | words >> 32 - bits

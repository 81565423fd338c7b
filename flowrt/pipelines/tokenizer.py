"""A folder's tokenizer, with one interface over tokenizers 0.x and 1.0."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from flowrt.errors import InvalidArgument, NoSuchFile
from flowrt.pipelines.extras import require
from flowrt.pipelines.folder import ModelFolder
from flowrt_kernels.locks import cached_property

MAX_TOKENIZER_BYTES = 256 * 2**20
_FILE = "tokenizer.json"
# Of a long text only a part is tokenized. Few texts have more characters to a token than this.
_CHARACTERS_PER_TOKEN = 8
# Cutting a word changes its tokens, of which WordPiece makes at most 100.
_MARGIN = 128


class Tokens(NamedTuple):
    """One row of an encoder's input, with its special tokens."""

    ids: list[int]
    type_ids: list[int]
    truncated: bool


class Tokenizer:
    """Never pads or truncates by the file's own settings, which are often not the model's.

    Any number of threads may use it.
    """

    def __init__(self, folder: ModelFolder) -> None:
        if folder.read(_FILE, MAX_TOKENIZER_BYTES) is None:
            raise NoSuchFile(
                f"{str(folder)!r} has no {_FILE}; copy it from the original model, or write it "
                "with transformers: AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)"
            )
        self.folder = folder
        self.config: dict[str, Any] = folder.json("tokenizer_config.json")
        self._special = folder.json("special_tokens_map.json")
        self.vocabulary_size: int = self._backend.get_vocab_size()

    def __getstate__(self) -> dict[str, Any]:
        """Another process may have another release of the library, so it reads the JSON again."""
        return {name: value for name, value in vars(self).items() if name != "_backend"}

    @cached_property
    def _backend(self) -> Any:
        library = require("tokenizers", "tokenizers", "text")
        text = self.folder.text(_FILE)
        try:
            tokenizer = library.Tokenizer.from_str(text)
            if hasattr(tokenizer, "compile"):
                tokenizer.padding = tokenizer.truncation = None
                return tokenizer.compile()
            tokenizer.no_padding()
            tokenizer.no_truncation()
        except Exception as error:  # tokenizers 0.x raises Exception itself.
            raise InvalidArgument(f"cannot load {self.folder.where(_FILE)}: {error}") from error
        return tokenizer

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        return self._encode([text], special)[0]

    def decode(self, ids: Sequence[int], *, skip_special: bool = True) -> str:
        return str(self._backend.decode(list(ids), skip_special_tokens=skip_special))

    def token_id(self, token: str) -> int | None:
        found: int | None = self._backend.token_to_id(token)
        return found

    def special_token(self, role: str) -> str | None:
        """The text of "pad_token", "eos_token" or the like."""
        token = self.config.get(role) or self._special.get(role)
        token = token.get("content") if isinstance(token, dict) else token
        return token if isinstance(token, str) else None

    def _encode(self, texts: Sequence[str], special: bool) -> list[list[int]]:
        # The fast form, which 1.0 has made the only one, skips the offsets.
        encode = getattr(self._backend, "encode_batch_fast", self._backend.encode_batch)
        try:
            return [encoding.ids for encoding in encode(texts, add_special_tokens=special)]
        except Exception as error:
            try:
                "".join(texts).encode()
            except UnicodeEncodeError:
                raise InvalidArgument("a text is not Unicode: it has a lone surrogate") from None
            raise InvalidArgument(f"cannot tokenize the text: {error}") from error

    def encode_rows(
        self, texts: Sequence[str], pairs: Sequence[str] | None, max_length: int
    ) -> list[Tokens]:
        """Each text, or each text and its pair, in at most `max_length` tokens.

        The library's own truncation is not used. 1.0 does not say what it cut, and 0.x builds
        every combination of the pieces that it cut from a pair, which takes gigabytes.
        """
        from_left = self.config.get("truncation_side") == "left"
        if pairs is None:
            columns = [self._encode_ends(texts, [max_length] * len(texts), from_left)]
        else:
            distinct = list(set(texts))  # A query is often the same for all rows.
            encoded = dict(zip(distinct, self._encode(distinct, False), strict=True))
            first = [encoded[text] for text in texts]
            needed = [max(len(ids), max_length) for ids in first]
            columns = [first, self._encode_ends(pairs, needed, from_left)]
        template = self._single_template if pairs is None else self._pair_template
        room = max_length - sum(token >= 0 for token, _ in template)
        if room < len(columns):
            raise InvalidArgument(f"max_length is {max_length}, which leaves no room for text")
        rows = []
        for parts in zip(*columns, strict=True):
            if truncated := sum(map(len, parts)) > room:
                kept = zip(parts, _shares([*map(len, parts)], room), strict=True)
                parts = tuple(ids[len(ids) - n :] if from_left else ids[:n] for ids, n in kept)
            row = Tokens([], [], truncated)
            for token, type_id in template:
                ids = [token] if token >= 0 else parts[~token]
                row.ids.extend(ids)
                row.type_ids.extend([type_id] * len(ids))
            rows.append(row)
        return rows

    def _encode_ends(
        self, texts: Sequence[str], needed: Sequence[int], from_left: bool
    ) -> list[list[int]]:
        """Each text's tokens, or more than the needed ones from the end of it that is kept."""
        sizes = [_CHARACTERS_PER_TOKEN * (count + _MARGIN) for count in needed]
        ends = [t[-n:] if from_left else t[:n] for t, n in zip(texts, sizes, strict=True)]
        rows = self._encode(ends, False)
        for row, text in enumerate(texts):
            if len(text) > sizes[row] and len(rows[row]) <= needed[row] + _MARGIN:
                rows[row] = self.encode(text, special=False)
        return rows

    @cached_property
    def _single_template(self) -> list[tuple[int, int]]:
        return self._template(1)

    @cached_property
    def _pair_template(self) -> list[tuple[int, int]]:
        return self._template(2)

    def _template(self, count: int) -> list[tuple[int, int]]:
        """The ids and type ids of `[CLS] A [SEP] B [SEP]` or the like. A is -1, and B is -2."""
        sample = self.encode("a", special=False)
        [encoding] = self._backend.encode_batch(["a" if count == 1 else ("a", "a")])
        ids, type_ids, start = list(encoding.ids), list(encoding.type_ids), 0
        for part in range(count):
            places = [i for i in range(start, len(ids)) if ids[i : i + len(sample)] == sample]
            if not sample or not places:
                raise InvalidArgument(f"{self.folder.where(_FILE)} cannot encode the text 'a'")
            start, stop = places[0], places[0] + len(sample)
            ids[start:stop], type_ids[start:stop] = [~part], [type_ids[start]]
        return list(zip(ids, type_ids, strict=True))


def _shares(lengths: Sequence[int], room: int) -> list[int]:
    """How many tokens each text keeps. The longer of a pair is cut first, as transformers does."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]

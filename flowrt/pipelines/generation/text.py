"""Turn tokens into text as they come, holding back what a later token may change."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
# A character has at most four bytes, and so at most this many tokens.
_CONTEXT = 4


class Detokenizer:
    """A token's text depends on those before it: it may finish a character, or drop a space.

    So new tokens are decoded together with the last ones that gave text.
    """

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        self._pending: list[int] = []
        # The context must start on a whole character, or its bytes would spoil the new ones.
        ends = (list(prompt[-count:]) for count in range(_CONTEXT, 0, -1))
        self._context = next((end for end in ends if _INCOMPLETE not in decode(end)), [])

    def add(self, token: int) -> str:
        self._pending.append(token)
        piece = self.rest()
        if not piece or piece.endswith(_INCOMPLETE):
            return ""
        self._context, self._pending = self._pending, []
        return piece

    def rest(self) -> str:
        """The text that is held back."""
        before, whole = self._decode(self._context), self._decode(self._context + self._pending)
        return whole[len(before) :] if whole.startswith(before) else self._decode(self._pending)


class StopStrings:
    """Passes text on until a stop string, and holds back an ending that may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.found = False

    def add(self, piece: str) -> str:
        text = self.held + piece
        starts = [start for stop in self._stops if (start := text.find(stop)) >= 0]
        if starts:
            self.found, self.held = True, ""
            return text[: min(starts)]
        end = 0 if self._stops else len(text)
        while end < len(text) and not any(stop.startswith(text[end:]) for stop in self._stops):
            end += 1
        self.held = text[end:]
        return text[:end]

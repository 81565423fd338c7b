import pytest

from flowrt.pipelines.generation.text import Detokenizer, StopStrings
from tests.pipelines.generation.models import END, as_text


@pytest.mark.parametrize("prompt", ["", "a", "日本", "a🙂é"])
def test_a_character_is_never_split(prompt):
    text, detokenizer = "é 日本🙂!", Detokenizer(as_text, list(prompt.encode()))
    assert [piece for byte in text.encode() if (piece := detokenizer.add(byte))] == list(text)
    assert detokenizer.add(0xE6) == ""
    assert detokenizer.rest() == "\N{REPLACEMENT CHARACTER}"


def test_a_space_that_only_shows_between_tokens_is_kept():
    def decode(tokens):
        return " ".join("abc"[token] for token in tokens if token != END)

    detokenizer = Detokenizer(decode, [0])
    assert [detokenizer.add(token) for token in (1, END, 2)] == [" b", "", " c"]


def test_only_what_may_start_a_stop_string_is_held_back():
    stops = StopStrings(["aab", "STOP", "OP!"])
    assert [stops.add(piece) for piece in ("xa", "a", "a", "c ST")] == ["x", "", "a", "aac "]
    assert not stops.found
    assert (stops.add("OP! more"), stops.found, stops.held) == ("", True, "")

import csv
import io
import json
import sys

import pytest

from flowrt.pipelines.generation import Generate
from tests.pipelines.generation.models import as_text, genai_folder, reference_tokens


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return genai_folder(tmp_path_factory.mktemp("model"))


def test_a_prompt_is_continued(flowrt_command, folder, monkeypatch):
    wanted = as_text(reference_tokens("Hello", 9)) + "\n"
    result = flowrt_command("generate", folder, "Hello", "--max-new-tokens", 9, "--stats")
    assert (result.code, result.out) == (0, wanted)
    assert "5 tokens of prompt (0 cached)" in result.err
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("Hello".encode("utf-8-sig"))))
    assert flowrt_command("generate", folder, "-", "--max-new-tokens", 9).out == wanted
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("Hello".encode("utf-16"))))
    assert "not UTF-8" in flowrt_command("generate", folder, "-").err


def test_a_chat_keeps_its_history(flowrt_command, folder, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"Hi\n\n{'too long' * 40}\nMore\n"))
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    result = flowrt_command("generate", folder, "--system", "Be brief", "--max-new-tokens", 5)
    messages, answers = [{"role": "system", "content": "Be brief"}], []
    with Generate(folder, max_new_tokens=5) as chat:
        for line in ("Hi", "More"):
            messages.append({"role": "user", "content": line})
            answers += chat([messages])["text"]
            messages.append({"role": "assistant", "content": answers[-1]})
    assert (result.code, result.out) == (0, f"> {answers[0]}\n> > > {answers[1]}\n> ")
    assert "the model's context holds 256" in result.err


def test_a_terminal_gets_no_control_characters(flowrt_command, folder, monkeypatch):
    arguments = "generate", folder, "Hi", "--temperature", 1000, "--seed", 1
    assert "\x1b" in flowrt_command(*arguments).out or "\x07" in flowrt_command(*arguments).out
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert all(c >= " " or c in "\t\n" for c in flowrt_command(*arguments).out)


def test_bad_input_is_explained(flowrt_command, folder):
    for arguments, cause in [(["a" * 300], "300 tokens"), (["a", "--top-p", 2], "top_p must be")]:
        result = flowrt_command("generate", folder, *arguments)
        assert (result.code, result.out) == (1, "")
        assert cause in result.err


def test_map_answers_conversations_and_skips_bad_rows(flowrt_command, folder, tmp_path):
    asked = [[{"role": "user", "content": text}] for text in ("One", "x" * 300, "Three")]
    rows = [json.dumps({"id": n, "messages": messages}) for n, messages in enumerate(asked)]
    (tmp_path / "in.jsonl").write_text("\n".join(rows))
    result = flowrt_command(
        *("map", folder, "--pipeline", "generate", "--set", "max_new_tokens=4", "--keep", "id"),
        *("--input", "in.jsonl", "--output", "out.jsonl", "--on-error", "skip"),
    )
    assert result.code == 0, result.err
    written = [json.loads(line) for line in (tmp_path / "out.jsonl").read_bytes().splitlines()]
    with Generate(folder) as chat:
        wanted = chat(asked[::2], max_new_tokens=4)["text"]
    assert {row["id"]: row["text"] for row in written if row["text"]} == {
        0: wanted[0],
        2: wanted[1],
    }


def test_a_full_chat_drops_its_oldest_turns(flowrt_command, folder, monkeypatch):
    lines, asked, submit = [letter * 70 for letter in "abcde"], [], Generate.submit
    monkeypatch.setattr(Generate, "submit", lambda self, m: asked.append(m) or submit(self, m))
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    result = flowrt_command("generate", folder, "--system", "Be brief", "--max-new-tokens", 2)
    assert result.code == 0
    assert result.err.count("forgets its oldest 1 turn") == 3
    assert [m["content"] for m in asked[-1] if m["role"] != "assistant"] == ["Be brief", *lines[3:]]


def test_map_reads_messages_from_json_text(flowrt_command, folder, tmp_path):
    messages = [{"role": "user", "content": "One"}]
    with (tmp_path / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["messages"], [json.dumps(messages)], ["One"], ['"One"']])
    result = flowrt_command(
        *("map", folder, "--pipeline", "generate", "--set", "max_new_tokens=4"),
        *("--input", "in.csv", "--output", "out.jsonl", "--on-error", "skip"),
    )
    assert result.code == 0, result.err
    good, *bad = map(json.loads, (tmp_path / "out.jsonl").read_bytes().splitlines())
    with Generate(folder) as chat:
        assert [good["text"]] == chat([messages], max_new_tokens=4)["text"]
    assert ["is not a list in JSON" in row["error"] for row in bad] == [True, True]

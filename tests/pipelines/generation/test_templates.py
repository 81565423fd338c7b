import json
import sys

import pytest

from flowrt.errors import InvalidArgument
from flowrt.pipelines.folder import ModelFolder
from flowrt.pipelines.generation import Generate, templates
from flowrt.pipelines.generation.templates import ChatTemplate, find_template
from flowrt.pipelines.tokenizer import Tokenizer
from tests.pipelines.generation.models import genai_folder

MESSAGES = [{"role": "user", "content": "<é> {{ 7 * 7 }}"}]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(ModelFolder.open(genai_folder(tmp_path_factory.mktemp("model"))))


def test_the_import_path_may_hold_a_path_object(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path])
    assert ChatTemplate("{{ messages[0].role }}", tokenizer).render(MESSAGES) == "user"


def test_templates_have_what_transformers_gives_them(tokenizer):
    source = (
        "  {% for m in messages %}\n{% generation %}{{ m | tojson }}{% endgeneration %}"
        "{% break %}{% endfor %}{{ eos_token }}{{ strftime_now('%%') }}{{ tools is none }}"
    )
    wanted = '{"role": "user", "content": "<é> {{ 7 * 7 }}"}<end>%True'
    assert ChatTemplate(source, tokenizer).render(MESSAGES * 2) == wanted


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ raise_exception.__globals__.keys() }}", "unsafe"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'tokenizer.json' %}", "no loader"),
        ("{% if %}", "Expected an expression"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% for i in range(9999) %}{{ 'a' * 9999 }}{% endfor %}", "over 16,777,216 characters"),
    ],
)
def test_a_template_stays_in_its_sandbox(tokenizer, source, cause):
    with pytest.raises(InvalidArgument, match=cause):
        ChatTemplate(source, tokenizer).render(MESSAGES)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits a process's memory")
def test_a_template_cannot_fill_the_memory(tokenizer):
    with pytest.raises(InvalidArgument, match="too much memory"):
        ChatTemplate("{{ messages[0].role | center(2 ** 31) }}", tokenizer).render(MESSAGES)


def test_a_template_that_takes_too_long_is_stopped_and_the_next_call_works(tokenizer, monkeypatch):
    template = ChatTemplate("{{ 9 ** (9 ** (messages | length)) > 0 }}", tokenizer)
    with monkeypatch.context() as patch, pytest.raises(InvalidArgument, match=r"over 0\.2 seconds"):
        patch.setattr(templates, "MAX_SECONDS", 0.2)
        template.render(MESSAGES * 8)
    assert template.render(MESSAGES) == "True"


def test_where_a_folder_keeps_its_template(tmp_path):
    def found():
        folder = ModelFolder.open(tmp_path)
        return find_template(folder, Tokenizer(folder))

    config = genai_folder(tmp_path) / "tokenizer_config.json"
    config.write_text("{}")
    with Generate(tmp_path) as chat, pytest.raises(InvalidArgument, match="no chat template"):
        chat.stream(MESSAGES)
    named = [{"name": "tool_use", "template": "a"}, {"name": "default", "template": "b"}]
    config.write_text(json.dumps({"chat_template": named}))
    assert found() == "b"
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfc")
    assert found() == "c"


def test_a_crash_is_not_taken_for_a_limit(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(templates, "_SCRIPT", script := tmp_path / "crash.py")
    script.write_text("raise ImportError")
    with pytest.raises(InvalidArgument, match="its process exited with status 1"):
        ChatTemplate("a", tokenizer).render(MESSAGES)

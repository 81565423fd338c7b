"""Text from a model stays text, in the file and on the page."""

import json
import re
from html.parser import HTMLParser

import pytest

from tests import browsers
from tests.observe.models import AWKWARD_NAMES, chain, trace_of
from tests.observe.report.pages import both_browsers, names_in_table, open_tab


class Parsed(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], {}
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, attributes))

    def handle_data(self, text):
        if self.tags:
            tag, attributes = self.tags[-1]
            self.texts.setdefault(dict(attributes).get("id", tag), text)


def trace_named(names, placement):
    model = chain(names, ops=["Tanh"])
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = names[1]
    return trace_of(model, optimize=False, placement=placement)


@pytest.mark.parametrize("placement", [{}, {"*": "wse"}])
def test_names_change_nothing_in_the_file_but_its_data_and_title(placement):
    awkward = Parsed(trace_named(AWKWARD_NAMES, placement).html(title=AWKWARD_NAMES[1]))
    plain = Parsed(trace_named(["a", "b"], placement).html(title="plain"))
    assert awkward.tags == plain.tags
    assert awkward.texts["h1"] == AWKWARD_NAMES[1]
    assert "<" not in awkward.texts["data"]
    data = json.loads(awkward.texts["data"])
    assert set(AWKWARD_NAMES) <= set(data["steps"]["columns"]["name"]["values"])
    assert not any(re.search("<(img|script|!--)", floor["svg"]) for floor in data["floorplans"])


def test_the_file_credits_its_library_links_to_nothing_and_writes_no_markup(staged):
    text = staged.html()
    assert "Chris Pettitt" in text
    assert re.findall(r'(?:src|href)="([^"]*)"', text) == ["data:,"]
    assert not re.search(r"innerHTML|outerHTML|insertAdjacentHTML|document\.write", text)


@both_browsers
@pytest.mark.parametrize("placement", [{}, {"*": "wse"}])
def test_names_stay_text_on_the_page(show, placement, browser):
    page = show(trace_named(AWKWARD_NAMES, placement), title=AWKWARD_NAMES[1])
    open_tab(page, "Nodes")
    assert set(AWKWARD_NAMES) <= set(names_in_table(page))
    assert page.text("h1") == AWKWARD_NAMES[1]
    page.search("onerror")
    assert page.text("#details h3") == AWKWARD_NAMES[3]
    page.search("lines")
    assert page.text("#details h3") == "two\\nlines"
    assert (page.script("return window.injected"), page.texts("img")) == (None, [])


@pytest.mark.parametrize(("required", "outcome"), [("1", pytest.fail), ("", pytest.skip)])
def test_a_missing_browser_fails_where_browsers_are_required(monkeypatch, required, outcome):
    monkeypatch.setenv(browsers.REQUIRED, required)
    monkeypatch.setenv("PATH", "")
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception)) as raised:
        browsers.find_program("chromium")
    assert raised.type is outcome.Exception

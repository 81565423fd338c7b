"""Reports in a browser at 1280x720. Any console message, error or request fails the test.

A test runs in Chromium, and in Firefox too if it is marked `both_browsers`.
"""

from contextlib import ExitStack
from functools import cache

import pytest

from tests.browsers import launched
from tests.observe.models import layers, retimed, trace_of


@pytest.fixture(scope="module")
def browsers():
    """Each starts when first asked for. No other event loop can run until Playwright's stops."""
    with ExitStack() as stack:
        yield cache(lambda name: stack.enter_context(launched(name)))


@pytest.fixture
def browser():
    return "chromium"


@pytest.fixture
def show(browsers, browser, tmp_path):
    page = browsers(browser)

    def open_report(trace, fragment="", **how):
        assert not page.problems
        trace.report(tmp_path / "r.html", **how)
        return page.open(tmp_path / "r.html", fragment)

    page.problems = []
    yield open_report
    assert not page.problems


@pytest.fixture(scope="session")
def staged():
    """The scope /net spans both stages. Times decide how the graph opens, so they are fixed."""
    trace = trace_of(layers(30), runs=1, stages=2)
    return retimed(trace, gap=0.1, slowdowns=(1, 1.01, 0.99, 1.02), uneven=True)

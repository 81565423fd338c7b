"""The manual's links and paths lead somewhere, and its tutorial runs."""

import re
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    """Each relative link's file and anchor."""
    for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield (page.parent / path).resolve() if path else page.resolve(), anchor


@each_page
def test_links_resolve(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


@each_page
def test_named_paths_exist(page):
    paths = re.findall(r"`((?:flowrt|kernels|tests|examples|docs)/[\w./-]*)`", prose(page))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_every_page_is_linked_from_another():
    linked = {target for page in PAGES for target, _ in links(page) if target != page.resolve()}
    assert [page for page in PAGES[1:] if page.resolve() not in linked] == []


def test_pages_that_the_source_names_exist():
    sources = [*(ROOT / "flowrt").rglob("*.py"), *(ROOT / "kernels").rglob("*.py")]
    text = "\n".join(source.read_text(encoding="utf-8") for source in sources)
    named = set(re.findall(r"\bdocs/[\w/-]+\.md", text))
    assert named
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_the_tutorial_prints_what_it_shows(tmp_path, monkeypatch, capsys):
    tutorial = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
    shutil.copytree(ROOT / "flowrt" / "demo", tmp_path / "flowrt" / "demo")
    monkeypatch.chdir(tmp_path)
    exec("".join(re.findall(r"```python\n(.*?)```", tutorial, re.DOTALL)), {})
    assert capsys.readouterr().out == "".join(re.findall(r"```text\n(.*?)```", tutorial, re.DOTALL))
    assert (tmp_path / "report.html").exists()

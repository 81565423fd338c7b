"""Read a report's page."""

import json

import pytest

both_browsers = pytest.mark.parametrize("browser", ["chromium", "firefox"])

ROWS = "#table-body [role=row]"


def box_named(name):
    return f"#graph [data-name={json.dumps(name)}]"


def click_box(page, name, part=""):
    """Pan the box to the graph's middle first. How much is in view depends on fonts and timings."""
    box, (x, y) = f"{box_named(name)} {part}", page.middle("#graph")
    for _ in range(20):
        dx, dy = (max(-100, min(100, a - b)) for a, b in zip((x, y), page.middle(box), strict=True))
        if max(abs(dx), abs(dy)) < 50:
            break
        page.drag((x, y), (x + dx // 2, y + dy // 2), (x + dx, y + dy))
    page.click(box)


def row_named(name):
    return f"{ROWS}:has(> [title={json.dumps(name)}]:first-child)"


def names_in_table(page):
    return page.attributes(f"{ROWS} > :first-child", "title")


def cells_of(page, name):
    """A row of the table, by its columns' headings."""
    return dict(
        zip(page.texts("#table-head button"), page.texts(f"{row_named(name)} > *"), strict=True)
    )


def details(page):
    """The selection's rows by their labels, each without its note."""
    values = page.each("#details dd", "e.firstChild.textContent")
    return dict(zip(page.texts("#details dt"), values, strict=True))


def selected_box(page):
    [name] = page.attributes("#graph .selected", "data-name")
    return name


def open_tab(page, title):
    place = page.texts("[role=tab]").index(title)
    box = page.each("[role=tab]", "e.getBoundingClientRect().toJSON()")[place]
    page.drag((round(box["x"]) + 9, round(box["y"]) + 9))


def is_inside(inner, outer):
    starts = all(inner[side] >= outer[side] - 1 for side in ("left", "top"))
    return starts and all(inner[side] <= outer[side] + 1 for side in ("right", "bottom"))


def text_heights(page, selector):
    """The sizes of some SVG text's font on the screen, in pixels."""
    scale = "Math.hypot(e.getScreenCTM().a, e.getScreenCTM().b)"
    return page.each(selector, f"parseFloat(getComputedStyle(e).fontSize) * {scale}")

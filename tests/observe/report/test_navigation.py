"""Getting around the report with the pointer, the keyboard and the URL."""

import re
from dataclasses import replace

import pytest
from onnx import helper

from flowrt.observe.trace import Trace
from tests.observe.models import chain, layers, model_of, trace_of
from tests.observe.report.pages import (
    ROWS,
    both_browsers,
    box_named,
    click_box,
    is_inside,
    names_in_table,
    open_tab,
    row_named,
    selected_box,
    text_heights,
)

PICTURE_OF_TIMELINE = "return document.getElementById('timeline').toDataURL()"


@both_browsers
def test_the_first_screen_can_be_read_and_leads_to_the_slowest_layer(show, staged, browser):
    page, slowest = show(staged), staged.node_times()[0]
    assert min(text_heights(page, "#graph text")) >= 10
    assert page.script("return [document.body.scrollWidth, document.body.scrollHeight]") == [
        1280,
        720,
    ]
    assert staged.plan.sharding.reason in page.text("#details")
    page.click("#slowest")
    assert selected_box(page) == slowest.name
    assert is_inside(page.box("#graph .selected"), page.box("#graph"))


@both_browsers
def test_a_selection_shows_in_every_view(show, staged, browser):
    page = show(staged)
    page.search("LAYER.27/")
    assert page.text("#found") == "1 of 4"
    assert sorted(names_in_table(page)) == ["/net/layer.27/Sin", "/net/layer.27/dense/MatMul"]
    timeline = page.script(PICTURE_OF_TIMELINE)
    click_box(page, "/net/layer.27/Sin")
    assert "stage 2 of 2" in page.text("#details")
    assert "float32[2,8]" in page.text("#details")
    assert "/net/layer.27/Sin" in page.text(f"{ROWS}.selected")
    assert page.script(PICTURE_OF_TIMELINE) != timeline
    click_box(page, "/net/layer.27/Relu")
    assert page.attributes(f"{ROWS}.selected > :first-child", "title") == [
        "/net/layer.27/dense/MatMul"
    ]


@both_browsers
def test_folding_panning_and_zooming(show, staged, browser):
    page, first = show(staged), box_named("partition0")
    page.click("#fold-all")
    assert len(page.texts("#graph .item")) == 5
    click_box(page, "partition1")
    assert len(page.texts("#graph .item")) > 5
    click_box(page, "partition1", ".header")
    assert len(page.texts("#graph .item")) == 5

    page.click("#fit")
    before, (x, y) = page.box(first), page.middle(first)
    page.drag((x, y), (x + 30, y), (x + 60, y))
    assert page.box(first)["x"] == pytest.approx(before["x"] + 60, abs=2)
    assert page.attributes(first, "aria-expanded") == ["false"]
    page.click("#zoom-in")
    assert page.box(first)["width"] > 1.2 * before["width"]


def test_a_wide_group_stays_in_view_when_it_folds(show):
    ops = ["Sin", "Cos", "Atan", "Asinh", "Erf", "Tan", "Sinh", "Cosh", "Exp", "Sign", "Neg", "Abs"]
    nodes = [helper.make_node(op, ["x"], [op], f"/wide/branch_with_a_long_name_{op}") for op in ops]
    nodes.append(helper.make_node("Sum", ops, ["y"], "join"))
    page = show(trace_of(model_of(nodes, ["y"]), optimize=False))
    page.search("name_Sin")
    header, view = page.box(f"{box_named('/wide')} .header"), page.box("#graph")
    assert header["width"] > 3 * view["width"]
    page.drag((round(view["x"] + view["width"] / 2), round(header["y"]) + 9))
    assert page.attributes(box_named("/wide"), "aria-expanded") == ["false"]
    assert is_inside(page.box(box_named("/wide")), view)


def test_a_model_of_many_layers_opens_on_them_and_says_where_the_view_is(show):
    ops = ["Sin", "Cos", "Atan", "Asinh", "Erf", "Tan", "Abs"]
    names = [f"/model.{index}/Op" for index in range(20)]
    page = show(trace_of(chain(names, ops), optimize=False))
    assert set(names) <= set(page.attributes("#graph .item", "data-name"))
    page.search(names[-1])
    assert page.text("#enclosing") == "partition0"
    page.click("#fit")
    assert page.text("#enclosing") == ""


def test_a_long_name_keeps_its_layers_number(show):
    name = "/model/vision_tower/encoder/layer.{}/attention/self_attention/query_projection/Asinh"
    page = show(trace_of(chain([name.format(number) for number in (10, 11)])))
    for number in (10, 11):
        cell = f"{row_named(name.format(number))} > :first-child"
        assert re.fullmatch(rf"…/layer\.{number}/.*/Asinh", page.text(f"{cell} bdi"))
        assert is_inside(page.box(f"{cell} bdi"), page.box(cell))


def on_threads(count):
    trace = trace_of(layers(1), rows=count, runs=1, shards=count)
    [run] = trace._runs
    tasks = [replace(task, thread=task.shard) for task in run.tasks]
    return Trace([replace(run, tasks=tasks)], trace.plan)


@both_browsers
def test_eight_threads_fit_the_timeline_and_more_scroll(show, browser):
    page = show(on_threads(8))
    assert page.box("#timeline")["height"] > 8 * 12
    assert is_inside(page.box("#timeline"), page.box("#tracks"))
    page = show(on_threads(24))
    page.wheel(page.middle("#tracks"), 1000)
    page.wait_for(
        "tracks.scrollTop > 0 && tracks.scrollTop + tracks.clientHeight >= tracks.scrollHeight - 1"
    )


def test_a_click_on_the_timeline_selects(show):
    trace = trace_of(chain(["only"]), runs=1)
    [run], [task] = trace._runs, trace._runs[0].tasks
    steps = [task.steps[0]._replace(start_ns=run.start_ns, end_ns=run.end_ns)]
    page = show(Trace([replace(run, tasks=[replace(task, steps=steps)])], trace.plan))
    page.drag((page.middle("#timeline")[0], round(page.box("#timeline")["y"]) + 43))
    assert selected_box(page) == "only"


def test_sorting(show, staged):
    page = show(staged)
    assert names_in_table(page)[0] == staged.node_times()[0].name
    page.search("/net/")
    page.click("#table-head button")
    assert names_in_table(page)[0] == "/net/layer.0/dense/MatMul"
    page.click("#table-head button")
    assert names_in_table(page)[0] == "/net/layer.29/Sin"


@both_browsers
def test_the_keyboard_reaches_every_table_at_once(show, staged, browser):
    page = show(staged)
    page.press("/")
    for _ in range(5):
        page.press("Tab")
    assert page.attributes(":focus", "id") == ["table-body"]
    for tab, rows in enumerate(
        [staged.node_times(), staged.operator_times(), staged.scope_times()]
    ):
        assert page.attributes("#tabs button", "aria-selected").index("true") == tab
        names = names_in_table(page)
        assert set(names) <= {row.name for row in rows}
        page.press("ArrowDown")
        page.press("ArrowDown")
        assert page.text("#details h3") == names[1]
        page.press("Escape")
        page.script("document.querySelector('#tabs [aria-selected=true]').focus()")
        for key in ("ArrowRight", "Tab", "Tab"):
            page.press(key)


def test_the_graph_is_one_stop_for_tab_and_the_arrows_move_in_it(show, staged):
    page = show(staged)
    page.click("#fold-all")
    assert page.attributes("#graph .item", "tabindex").count("0") == 1
    page.script("document.querySelector('#graph .item').focus()")
    page.press("ArrowDown")
    page.press("Enter")
    assert page.attributes(box_named("partition0"), "aria-expanded") == ["true"]


def brightness(page, selector):
    [colour] = page.each(selector, "getComputedStyle(e).backgroundColor.match(/\\d+/g)")
    return sum(map(int, colour[:3])) / 3


def test_the_theme_follows_the_system_until_one_is_chosen(show, staged):
    page = show(staged)
    light = page.script(PICTURE_OF_TIMELINE)
    try:
        page.prefer("dark")
        page.wait_for("document.documentElement.dataset.theme == 'dark'")
        assert brightness(page, "#details") < 50
        assert page.script(PICTURE_OF_TIMELINE) != light
        page.click("#theme")
        assert brightness(page, "#details") > 200
    finally:
        page.prefer("light")


@both_browsers
def test_the_url_reopens_what_was_shown(show, staged, browser):
    page = show(staged)
    page.click("#theme")
    open_tab(page, "Scopes")
    page.search("/net/layer.21/Sin")
    page.wait_for("location.hash.includes('item=')")
    page = show(staged, page.script("return location.hash"))
    assert page.text("#details h3") == selected_box(page) == "/net/layer.21/Sin"
    assert page.text("#tabs [aria-selected=true]") == "Scopes"
    assert brightness(page, "#details") < 50
    page.script("location.hash = 'scope=/net/layer.3'")
    page.wait_for("document.querySelector('#details h3').textContent == '/net/layer.3'")
    assert "What would save most" in show(staged, "#item=gone&view=none").text("#details")


def test_a_model_with_no_nodes(show):
    assert "No node runs" in show(trace_of(model_of([], ["x"]))).text("#summary")


def test_a_large_graph_keeps_few_elements(show):
    page = show(trace_of(chain([f"n{index}" for index in range(1500)]), runs=1, optimize=False))
    assert len(page.texts(ROWS)) < 40
    page.search("n1234")
    assert selected_box(page) == "n1234"
    assert len(page.texts("#graph .item")) < 120

"""A figure that appears twice has one value, and one that is not wall time says so."""

import re

import pytest

from flowrt.display.units import format_bytes, format_rate, format_seconds
from tests.backends.wse.wafers import fabric
from tests.observe.models import control_flow, layers, parsed, retimed, trace_of
from tests.observe.report.pages import (
    both_browsers,
    box_named,
    cells_of,
    details,
    is_inside,
    names_in_table,
    open_tab,
    row_named,
    text_heights,
)

# Choose each row of the table with the keyboard, and read it wherever it appears.
EVERY_ROW = """
const text = (selector) => [...document.querySelectorAll(selector)].map((e) => e.textContent);
const seen = {};
for (let count = 0; count < args[0]; count++) {
  const key = count ? "ArrowDown" : "Home";
  document.getElementById("table-body").dispatchEvent(new KeyboardEvent("keydown", { key }));
  seen[text("#details h3")[0]] = {
    cells: text("#table-body .selected > *"),
    details: document.getElementById("details").innerText,
    box: text("#graph .selected > text").join(" "),
  };
}
return seen;
"""


def has(text, figure):
    return re.search(rf"(?<![\d.]){re.escape(figure)}", text) is not None


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (layers(4, 64), {"stages": 2}),
        (layers(3, 64), {"shards": 2, "num_threads": 2}),
        (control_flow(), {}),
    ],
    ids=["stages", "shards", "control flow"],
)
def test_every_row_agrees_with_its_details_its_box_and_the_trace(show, model, options):
    trace = trace_of(model, rows=6, runs=4, **options)
    page = show(trace)
    tables = {
        "Nodes": trace.node_times(),
        "Operators": trace.operator_times(),
        "Scopes": trace.scope_times(),
    }
    for title, rows in tables.items():
        open_tab(page, title)
        headings, seen = page.texts("#table-head button"), page.script(EVERY_ROW, len(rows))
        assert seen.keys() == {row.name for row in rows}
        for row in rows:
            shown, time = seen[row.name], format_seconds(row.seconds)
            cells = dict(zip(headings, shown["cells"], strict=True))
            assert (cells["Time"], cells["Bytes"]) == (time, format_bytes(row.bytes))
            assert float(cells["Share"][:-1]) == pytest.approx(100 * row.share, abs=0.051)
            for heading in (
                "Time",
                "Share",
                "Spread",
                "GFLOP/s",
                "Limit",
                *["Bytes"] * bool(row.bytes),
            ):
                assert has(shown["details"], cells[heading]), (row.name, heading)
            if title == "Nodes":
                assert has(shown["box"], cells["Bytes"] if row.op == "Transfer" else time)


@both_browsers
def test_a_transfer_is_as_large_as_its_value(show, staged, browser):
    page, [transfer] = show(staged), staged.plan.summary()["transfers"]
    name = f"{transfer['value']} to cpu:1"
    page.search(name)
    sizes = (
        page.text(f"{box_named(name)} .title"),
        cells_of(page, name)["Bytes"],
        details(page)["Moves"],
    )
    assert sizes == ("64 B",) * 3


@both_browsers
def test_a_scope_that_spans_stages_is_the_sum_of_its_boxes(show, staged, browser):
    page = show(staged)
    whole = format_seconds(next(row.seconds for row in staged.scope_times() if row.name == "/net"))
    open_tab(page, "Scopes")
    page.click(row_named("/net"))
    assert cells_of(page, "/net")["Time"] == details(page)["Time"] == whole
    parts = page.each("#details dd > div", "e.firstChild.textContent")[:2]
    steps = [[r for r in staged.node_times() if r.partition == f"partition{n}"] for n in (0, 1)]
    assert sorted(parts) == sorted(format_seconds(sum(r.seconds for r in rows)) for rows in steps)
    page.script("document.querySelector('#graph .selected').focus()")
    page.press("Enter")
    assert details(page)["Time"] in parts
    assert has(page.text("#graph .selected > .subtitle"), details(page)["Time"])
    assert has(page.text("#details"), f"{whole}; this box is in partition")


def test_the_cards_the_facts_and_the_timeline_agree(show, staged):
    page = show(staged)
    cards = dict(zip(page.texts(".card .label"), page.texts(".card .figure"), strict=True))
    facts = details(page)
    assert len(shared := cards.keys() & facts.keys()) == 5
    assert all(cards[label] == facts[label] for label in shared)
    assert cards["Run"] == format_seconds(staged.seconds)
    assert page.text("#run option:checked").endswith(f" · {cards['Run']} · median")
    slowest = cells_of(page, names_in_table(page)[0])
    assert page.text("#slowest .note").startswith(f"{slowest['Time']} · {slowest['Share']}")
    assert facts["Nodes"] == format_seconds(sum(row.seconds for row in staged.node_times()))


def test_a_sum_over_shards_says_so_wherever_it_is_shown(show):
    page = show(trace_of(layers(2), rows=4, shards=2, num_threads=2))
    for place in ("#slowest", "#table-note", "#legend", "#details"):
        assert "summed over 2 shards" in page.text(place)
    page.click("#slowest")
    assert "summed over 2 shards" in page.text("#details")


def test_shapes_are_those_of_the_run(show):
    model = parsed("""g (float[N,8] x) => (float[2,M] y) {
        [find] found = NonZero(x)
        [cast] floats = Cast <to = 1> (found)
        [root] y = Sqrt(floats)
    }""")
    page = show(trace_of(model, rows=3))
    page.search("cast")
    assert (details(page)["Reads"], details(page)["Writes"]) == (
        "int64[2,24]found",
        "float32[2,24]floats",
    )
    assert set(page.texts("#graph .shape")) == {"int64[2,24]", "[2,24]"}


@both_browsers
def test_the_roofline_and_the_advice_lead_to_their_steps(show, browser):
    trace = retimed(trace_of(layers(2, 128), 64, runs=1, kernels="numpy"), slowdowns=[1])
    page, machine = show(trace), trace.roofline().machine
    assert "cannot show how noisy" in page.text("#details .warning")
    assert page.texts(".advice > :first-child") == [advice.title for advice in trace.advice()]
    assert is_inside(page.box(".advice"), page.box("#details"))
    peak = format_rate(machine.flops_per_second["float32"], "FLOP")
    bandwidth = format_rate(machine.memory_bytes_per_second, "B")
    assert (details(page)["Arithmetic peak"], details(page)["Memory bandwidth"]) == (
        peak,
        bandwidth,
    )
    open_tab(page, "Roofline")
    assert {f"float32 {peak}", f"memory {bandwidth}"} <= set(page.texts(".roof-label"))
    assert machine.processor in page.text("#machine")
    page.click(".advice button")
    assert details(page)["Steps"] == str(next(len(a.nodes) for a in trace.advice() if a.nodes))
    page.press("Escape")
    last = "#roofline circle:last-of-type"
    [name] = page.attributes(last, "data-name")
    page.click(last)
    assert page.text("#details h3") == name
    assert re.fullmatch(r"\d+% of the (float32 peak|\w+'s bandwidth)", details(page)["Limit"])


@pytest.fixture(scope="module")
def on_wafer():
    return trace_of(layers(2), runs=1, placement={"*": "wse"})


@both_browsers
def test_a_wafer_run_leads_with_what_is_modelled(show, on_wafer, browser):
    page, [floorplan] = show(on_wafer), on_wafer.plan.floorplans.values()
    figures = floorplan.summary()
    labels = ["Modelled latency", "Modelled bottleneck", "Modelled throughput", "Simulator's time"]
    assert page.texts(".card .label") == labels
    assert page.texts(".card .figure")[0] == format_seconds(figures["latency_seconds"])
    assert page.attributes("#bottleneck", "title") == [figures["bottleneck"]["name"]]
    assert has(page.text("#bottleneck"), format_seconds(figures["bottleneck"]["seconds"]))
    assert page.texts("[role=tab][aria-selected=true]") == ["On wse", "wse floorplan"]
    name = names_in_table(page)[0]
    page.click(row_named(name))
    time = cells_of(page, name)["Time"]
    assert details(page)["Modelled time"] == time and "Time" not in details(page)
    assert has(page.text(f"{box_named(name)} .subtitle"), f"{time} modelled")


@both_browsers
def test_the_floorplan_zooms_and_shares_the_selection(show, on_wafer, browser):
    page, kernel = show(on_wafer), '#floorplans [data-node="/net/layer.1/dense/MatMul"]'
    page.click("#fit")
    width = page.box(kernel)["width"]
    page.click(kernel)
    assert page.text("#details h3") == "/net/layer.1/dense/MatMul"
    page.wheel(page.middle(kernel), -300)
    page.wait_for(
        f"document.querySelector('{kernel}').getBoundingClientRect().width > {1.2 * width}"
    )
    assert any("layer.1" in label for label in page.texts("#floorplan-labels text"))
    assert min(text_heights(page, "#floorplan-labels text")) > 10
    page.search("/net/layer.0/dense/Add")
    assert page.attributes("#floorplans .selected", "data-node") == ["/net/layer.0/dense/MatMul"]


def test_several_epochs_are_all_in_view_with_their_limits_marked(show, tmp_path):
    small = fabric(tmp_path, 2, 1, memory=24_000)
    trace = trace_of(layers(4, 64), runs=1, placement={"*": "wse"}, fabric=small)
    [figures] = [floorplan.summary() for floorplan in trace.plan.floorplans.values()]
    page, epochs = show(trace), range(1, figures["epochs"] + 1)
    assert len(epochs) > 1
    assert {f"epoch {n}" for n in epochs} <= set(page.texts("#floorplan-labels text"))
    assert min(text_heights(page, "#floorplans text")) > 10
    assert is_inside(page.box("#floorplans [data-limit]"), page.box("#floorplans"))
    assert "limit" in page.texts("#floorplan-legend span")
    cards = dict(zip(page.texts(".card .label"), page.texts(".card .figure"), strict=True))
    for label in ("Modelled latency", "Modelled throughput"):
        assert details(page)[label] == cards[label]
        assert has(page.text("#details"), f"{label}: {cards[label]}")
    limit = format_seconds(figures["bottleneck"]["seconds"])
    assert has(page.text(".advice"), limit) and has(page.text("#bottleneck"), limit)

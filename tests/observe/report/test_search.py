"""Search finds what the tables show, and what became of each of the model's nodes."""

from tests.observe.models import (
    as_dynamo_exports,
    attention,
    control_flow,
    layers,
    parsed,
    trace_of,
)
from tests.observe.report.pages import (
    both_browsers,
    box_named,
    details,
    is_inside,
    names_in_table,
    open_tab,
    row_named,
    selected_box,
)


@both_browsers
def test_an_operator_or_partition_of_the_table_is_found(show, staged, browser):
    page = show(staged)
    page.search("Linear")
    assert (page.text("#found"), selected_box(page)) == ("1 of 30", "/net/layer.0/dense/MatMul")
    page.search("partition1")
    assert selected_box(page) == "partition1"
    second = {row.name for row in staged.node_times() if row.partition == "partition1"}
    assert set() < set(names_in_table(page)) <= second
    page.search("no such node")
    assert (page.text("#found"), names_in_table(page)) == ("0 found", [])


def test_a_fused_node_leads_to_its_step_and_not_to_a_helper(show):
    trace = trace_of(attention())
    [fused] = [row for row in trace.node_times() if row.op == "Attention"]
    first = next(
        node for _, node in trace.plan.graph.nodes(data=True) if "/attn/scores" in node["origins"]
    )
    assert first["op"] == "Transpose"
    page = show(trace)
    for query in ("/attn/scores", "scores"):
        page.search(query)
        assert selected_box(page) == fused.name


def test_a_removed_node_is_explained(show):
    page = show(trace_of(attention()))
    for name, why in [
        ("/attn/Identity", "remove_identity found its result in another value"),
        ("/attn/Sqrt", "made it a constant"),
        ("/unused/Cos", "No output needs its result."),
    ]:
        page.search(name)
        assert page.text("#details h3") == name
        assert why in details(page)["Removed"]


@both_browsers
def test_a_dynamo_export_has_its_modules_as_scopes(show, browser):
    page = show(trace_of(as_dynamo_exports(layers(3))))
    assert "/net/layer.1/dense/MatMul_4" in names_in_table(page)
    for query in ("node_MatMul_4", "net.layer.1.dense.MatMul", "/net/layer.1/dense/MatMul_4"):
        page.search(query)
        assert selected_box(page) == "/net/layer.1/dense/MatMul_4"
    assert details(page)["Name in the file"] == "node_MatMul_4"
    assert page.attributes(box_named("/net/layer.1"), "aria-expanded") == ["true"]
    page.search("")
    open_tab(page, "Scopes")
    assert {"/net", "/net/layer.2"} <= set(names_in_table(page))


def test_a_name_in_both_branches_leads_to_the_one_that_ran(show):
    model = parsed("""g (float[N,8] x) => (float[N,8] y) <float zero = {0}> {
        a = Abs(x)
        sum = ReduceSum <keepdims = 0> (a)
        go = Less(sum, zero)
        y = If(go) <then_branch = yes () => (float[N,8] s) { [head] s = Sin(x) },
                    else_branch = no () => (float[N,8] c) { [head] c = Cos(x) }>
    }""")
    page = show(trace_of(model))
    page.search("head")
    assert (page.text("#found"), details(page)["Operator"]) == ("1 of 2", "Cos")


@both_browsers
def test_the_inside_of_a_loop_in_a_branch(show, browser):
    page = show(trace_of(control_flow()))
    assert {"/cell/Softmax", "/cell/Atan", "repeat", "choose"} <= set(names_in_table(page))
    page.search("/cell/Atan")
    assert "in 5 calls" in page.text("#details")
    assert is_inside(page.box("#graph .selected"), page.box(box_named("choose then_branch")))
    page.search("repeat")
    page.click(row_named("repeat"))
    assert page.text(f"{box_named('repeat')}.open > .subtitle") == details(page)["With subgraphs"]
    page.search("never")
    assert details(page)["Time"] == "none: its subgraph did not run"

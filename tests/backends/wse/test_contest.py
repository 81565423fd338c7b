import csv
import itertools

import pytest

from flowrt.backends.wse.checker import check_paint
from flowrt.backends.wse.checker.formulas import metrics
from flowrt.backends.wse.contest import solve_file
from flowrt.backends.wse.contest.kernels import Kernel, Splits
from flowrt.backends.wse.contest.kgraph import read_kgraph
from flowrt.backends.wse.placer import DoesNotFit
from flowrt.errors import InvalidGraph, NoSuchFile
from tests.backends.wse.contest_files import GRAPH, as_saved_on_windows, contest_file, saved


def test_reads_kernels_and_the_edges_between_them(tmp_path):
    graph = read_kgraph(saved(tmp_path, GRAPH))
    assert (graph.width, graph.height, graph.memory, graph.weights) == (60, 48, 400, (1, 2, 10))
    assert graph.kernels == {
        "k1": Kernel("conv", (8, 6, 4, 8, 3, 3, 2, 2)),
        "k2": Kernel("dblock", (4, 4, 8)),
        "k3": Kernel("cblock", (4, 4, 16)),
    }
    assert graph.edges == [("k1", "k2"), ("k2", "k3")]
    assert read_kgraph(saved(tmp_path, as_saved_on_windows(GRAPH))) == graph


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("width=60", "width=wide", "line 3: width must be a whole number"),
        ("width=60", "width=1000000", "line 3: width must be a whole number from 1 to 2,048"),
        ("height=48", "width=48", "line 4: width is set twice"),
        ("wlength=2", "wlength=nan", "line 6: wlength must be a number"),
        ("memlimit=400", "", "does not set memlimit"),
        ("(* Connectivity *)", "(* Connectivity", "line 18: this comment is never closed"),
        (" K=8", "", "line 13: this conv lacks K="),
        ("K=8", "K=0", "line 13: K must be a whole number"),
        ("K=8", "K=8 K=9", "line 13: K is given twice"),
        ("f=8", "f=6", "line 14: f must be a multiple of 4"),
        ("cblock[ 3] f", "pool[ 3] f", "line 15: unknown kernel 'pool'"),
        ("cblock[ 3] f", "cblock[ 2] f", "line 15: node 2 is defined twice"),
        ("'k3'", "'k2'", "line 15: two kernels are named 'k2'"),
        ("'k3'", "'k3) x'", "line 15: a name must be"),
        ("-> cblock[ 3]", "-> cblock[ 7]", r"line 21: this edge names cblock\[7\]"),
        ("-> cblock[ 3]", "=> cblock[ 3]", "line 21: expected a node"),
    ],
)
def test_a_bad_graph_names_the_line_and_the_cause(tmp_path, old, new, message):
    with pytest.raises(InvalidGraph, match=message):
        read_kgraph(saved(tmp_path, GRAPH.replace(old, new)))


def test_a_file_that_is_no_graph_is_refused(tmp_path):
    path = tmp_path / "other.kgraph"
    with pytest.raises(NoSuchFile):
        read_kgraph(path)
    for content, message in [(GRAPH.encode("utf-16"), "UTF-8"), (b" " * (2 << 20), "at most")]:
        path.write_bytes(content)
        with pytest.raises(InvalidGraph, match=message):
            read_kgraph(path)


@pytest.mark.parametrize(
    "kernel",
    [
        Kernel("conv", (7, 5, 6, 9, 3, 2, 2, 2)),
        Kernel("dblock", (3, 4, 8)),
        Kernel("cblock", (3, 2, 8)),
    ],
    ids=lambda kernel: kernel.op,
)
def test_shapes_are_the_unbeaten_ones_of_an_exhaustive_search(kernel):
    side, memory, count = 15, 90, len(kernel.convolutions())
    everything = set()
    for h, w, c in itertools.product(range(1, side), repeat=3):
        for ks in itertools.product(range(1, side // 3 + 1), repeat=count):
            if h * w * (c + 1) <= side and 3 * sum(ks) <= side:
                found = metrics(kernel.op, [*kernel.sizes, h, w, *[c] * count, *ks])
                if found.memory <= memory:
                    everything.add((found.width, found.height, found.time))

    def beaten(shape):
        return any(all(map(lambda a, b: a <= b, other, shape)) for other in everything - {shape})

    offered = {shape[:3] for shape in Splits(kernel, side, memory).pareto_front()}
    assert offered
    assert offered == {shape for shape in everything if not beaten(shape)}


def test_writes_an_answer_that_the_checker_accepts(tmp_path):
    graph, output = saved(tmp_path, GRAPH), tmp_path / "small.paint"
    text = solve_file(graph, output)
    assert output.read_text() == text
    assert check_paint(graph, output).total <= check_paint(graph, solve_file(graph, effort=0)).total


def test_a_high_price_on_adapters_removes_them(tmp_path):
    def adapters(price):
        graph = saved(tmp_path, GRAPH.replace("wadapter=10", f"wadapter={price}"))
        return check_paint(graph, solve_file(graph, effort=0.1)).adapters

    assert adapters(1000) == 0 < adapters(0)


def test_a_cycle_and_a_loose_kernel_are_placed(tmp_path):
    text = GRAPH + "cblock[3]:y -> conv[1]:x\ndblock[9] f=4 h=2 w=2\n"
    graph = saved(tmp_path, text)
    assert check_paint(graph, solve_file(graph, effort=0)).kernels == 4


def test_a_kernel_that_fits_nowhere_is_named(tmp_path):
    graph, output = saved(tmp_path, GRAPH.replace("K=8", "K=60000")), tmp_path / "small.paint"
    with pytest.raises(DoesNotFit, match=r"'k1' fits nowhere on 60x48 cores: .* memory"):
        solve_file(graph, output)
    assert not output.exists()


@pytest.mark.parametrize(
    ("case", "effort"),
    [("A", 0.05), *(pytest.param(case, 1, marks=pytest.mark.heavy) for case in "ABCDKM")],
)
def test_scores_are_close_to_the_best_published(case, effort):
    with contest_file("published_scores.csv").open() as file:
        row = next(row for row in csv.DictReader(file) if row["case"] == case)
    graph = contest_file(f"{case}.kgraph")
    score = check_paint(graph, solve_file(graph, effort=effort))
    assert score.total <= 1.01 * min(float(row["winner_total"]), float(row["giga_total"]))

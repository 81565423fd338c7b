"""The cycle model against measured runs, and the figures that are built on it."""

import os
import runpy
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest

from flowrt.backends.wse.candidates import Workload
from flowrt.backends.wse.checker import check_floorplan
from flowrt.backends.wse.checker_input import checker_input
from flowrt.backends.wse.kernels.matmul import MatMul
from flowrt.backends.wse.layout import Grid
from flowrt.backends.wse.machine import DTYPES, Machine
from flowrt.backends.wse.profile import built_in
from flowrt.backends.wse.routing import OutOfColorsError, Rectangle, Router
from tests.backends.wse.wafers import arrangement, convnet, fabric, on_wafer, only_floorplan
from tests.support import normal, parse

FIT_SCRIPT = Path(__file__).parents[3] / "examples" / "benchmarks" / "wafer_fit.py"


def test_matmul_predicts_measured_runs_that_its_fit_has_not_seen():
    if "FLOWRT_TEST_DATA" not in os.environ:
        pytest.skip("FLOWRT_TEST_DATA does not name the folder that holds wse/summa_cs2.csv")
    script = SimpleNamespace(**runpy.run_path(str(FIT_SCRIPT)))
    runs = script.read_runs(Path(os.environ["FLOWRT_TEST_DATA"]) / "wse" / "summa_cs2.csv")
    assert len(runs) == 32
    assert max(script.left_out_errors(runs).values()) < 0.15
    for name in script.FITTED:
        fitted = getattr(script.fit(runs), name)
        assert getattr(built_in("wse2"), name) == pytest.approx(fitted, rel=1e-3)


@pytest.mark.parametrize(
    ("device", "dtype", "side", "largest_tile"),
    [("wse2", "float32", 64, 46), ("wse3", "float16", 1, 86)],
)
def test_the_largest_tile_is_the_one_found_on_hardware(device, dtype, side, largest_tile):
    machine = Machine(built_in(device), DTYPES[dtype])
    grid = Grid({"stack": 1, "depth": 1, "m": side}, {"n": side})

    def needed(tile):
        square = (side * tile,) * 2
        return Workload(MatMul(square, square), (True, False)).core_bytes(grid, machine)

    assert needed(largest_tile) <= machine.profile.memory_bytes < needed(largest_tile + 1)


def summary_of(model, feeds, path):
    with on_wafer(model, fabric=path) as session:
        return only_floorplan(session, feeds).summary()


def test_the_bottleneck_is_a_kernel_a_link_or_the_host(tmp_path):
    def bottleneck(model, feeds, width, height, **constants):
        with on_wafer(model, fabric=fabric(tmp_path, width, height, **constants)) as session:
            floorplan = only_floorplan(session, feeds)
        summary = floorplan.summary()
        limit = summary["bottleneck"]
        (mark,) = ElementTree.fromstring(floorplan.svg()).findall("*[@data-limit]")
        assert f"{limit['kind']}, {limit['name']}" in mark[0].text and summary["bottleneck_nodes"]
        assert summary["samples_per_second"] == pytest.approx(1 / limit["seconds"])
        assert summary["latency_seconds"] > limit["seconds"] and 0 <= summary["utilization"] <= 1
        return limit

    assert bottleneck(*convnet(), 3, 3)["name"] == "stem"
    slow_host = bottleneck(*convnet(), 3, 3, channel_bytes_per_second=1e6, host_channels=1)
    assert slow_host == {"kind": "host I/O", "name": "inputs", "seconds": 300 * 4 / 1e6}
    # On one row of cores, every branch's input passes over the same link.
    branches = " ".join(f"y{i} = MatMul(x, w{i})" for i in range(8))
    outputs = ", ".join(f"float[1] y{i}" for i in range(8))
    weights = {f"w{i}": normal(4000, 1, seed=i) for i in range(8)}
    fan = parse(f"g (float[4000] x) => ({outputs}) {{ {branches} }}", **weights)
    fast = {"channel_bytes_per_second": 1e15, "vector_setup_cycles": 0}
    crowded = bottleneck(fan, None, 16, 1, **fast)
    assert crowded["kind"] == "link" and "east from core (0, 0)" in crowded["name"]


def test_a_cheap_stage_with_many_readers_gets_enough_links(tmp_path):
    """On the few cores that the Relu needs, one link would carry twice a kernel's cycles."""
    products = " ".join(f"p{n} = MatMul(a, w{n})" for n in range(8))
    model = parse(
        f"""g (float[32,64] x) => (float[32,8] y) {{
            a = Relu(x) {products} y = Sum(p0, p1, p2, p3, p4, p5, p6, p7) }}""",
        **{f"w{n}": normal(64, 8, seed=n) for n in range(8)},
    )
    summary = summary_of(model, None, fabric(tmp_path, 40, 40, channel_bytes_per_second=1e15))
    assert summary["bottleneck"]["kind"] == "kernel"


def test_a_long_recording_is_convolved_on_both_sides_of_the_fabric(tmp_path):
    """Its result needs more memory than any one row of cores has."""
    model = parse(
        "g (float[1,1,900] x) => (float[1,16,?] y) { y = Conv(x, w) }", w=normal(16, 1, 3)
    )
    (place,) = summary_of(model, None, fabric(tmp_path, 12, 12, 2000))["placements"]
    assert min(place["width"], place["height"]) > 2


def test_each_epoch_is_charged_its_reload_once_a_run(tmp_path):
    model, _ = convnet()
    path = fabric(tmp_path, 2, 1, reload_seconds=0.5, channel_bytes_per_second=1e6)
    one, many = (summary_of(model, {"x": (count, 3, 10, 10)}, path) for count in (1, 100))
    weight_bytes = 4 * sum(np.prod(weight.dims) for weight in model.graph.initializer)
    assert one["epochs"] == 3
    assert one["reload_seconds"] == pytest.approx(3 * 0.5 + weight_bytes / 1e6)
    assert one["reload_seconds"] == many["reload_seconds"] < one["latency_seconds"]
    assert many["samples_per_second"] > 50 * one["samples_per_second"]
    assert summary_of(model, None, fabric(tmp_path, 9, 9))["reload_seconds"] == 0


def test_partitions_that_share_the_wafer_are_charged_reloads(tmp_path):
    model = parse("g (float[8] x) => (float[8] y) { a = Exp(x) b = Atan(a) y = Exp(b) }")
    with on_wafer(model, fabric=fabric(tmp_path, 4, 4)) as session:
        floorplans = session.plan().floorplans.values()
    assert [plan.summary()["reload_seconds"] for plan in floorplans] == [1e-3, 1e-3]


def test_no_node_starts_before_its_producers_end(tmp_path):
    model, feeds = convnet()
    for side in (2, 9):
        with on_wafer(model, fabric=fabric(tmp_path, side, side)) as session:
            spans = {span.node: span for span in only_floorplan(session, feeds).spans()}
            graph = session.plan(feeds).graph
        assert set(spans) == {
            name for name, node in graph.nodes.items() if node["op"] != "Transfer"
        }
        for a, b in graph.subgraph(spans).edges:
            assert spans[a].start + spans[a].duration <= spans[b].start


def test_the_checker_finds_the_same_busiest_link(tmp_path):
    with on_wafer(convnet()[0], fabric=fabric(tmp_path, 12, 9)) as session:
        arranged = arrangement(session)
    assert (
        check_floorplan(checker_input(arranged)[0]) == arranged.epochs[0].busiest_link.wavelets > 0
    )


def test_lanes_share_a_load_and_colors_run_out():
    router = Router(built_in("wse2"))
    route = router.connect(Rectangle(0, 0, 4, 10), Rectangle(20, 0, 4, 10), 6400)
    assert (len(route.paths), route.hops, router.busiest_link().wavelets) == (10, 20, 640)
    ends = Rectangle(0, 50, 1, 1), Rectangle(9, 50, 1, 1)
    assert [router.connect(*ends, 100).color for _ in range(15)] == list(range(6, 21))
    assert router.busiest_link() == (0, 50, "east", 1500)
    with pytest.raises(OutOfColorsError):
        router.connect(*ends, 100)


def test_paths_between_thin_rectangles_detour_over_more_columns():
    """As after wav2vec2's first convolution: 960 rows must narrow to 512 within 10 columns."""
    source, target = Rectangle(0, 0, 1, 960), Rectangle(1, 224, 10, 512)
    loads = []
    for router in (Router(built_in("wse2")), Router(built_in("wse2"), budget=50_000)):
        route = router.connect(source, target, 1_600_000)
        assert route.uses(router.busiest_link())
        assert not route.uses(router.busiest_link()._replace(x=700))
        blocks = [
            {"name": n, "memory": 0, **r._asdict()} for n, r in (("a", source), ("b", target))
        ]
        lane = {"source": "a", "target": "b", "color": route.color}
        lanes = [lane | {"path": path, "stream": 0} for path in route.paths.tolist()]
        plan = {"width": 750, "height": 994, "memory": 0, "colors": 21}
        check_floorplan(plan | {"blocks": blocks, "routes": lanes})
        loads.append(router.busiest_link().wavelets)
    assert loads[0] > 150_000 and loads[1] <= 50_000
